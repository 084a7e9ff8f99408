"""Private tensor operations, and the switches that choose kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

_HAS_AMX = torch.cpu._is_amx_tile_supported()


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been written in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return `version` of each tensor, as a rule without running Python for each."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version, tensors))


class WeakData:
    """Where a tensor's data is, without keeping it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = StorageWeakRef(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> torch.Tensor | None:
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            return None
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, *self._geometry)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors and other storages keep `storage` alive, its Python object included."""
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_users(tensor: torch.Tensor) -> int:
    """How many references native code has to `tensor`, its Python object included."""
    return tensor._use_count()  # type: ignore[attr-defined]


def base_of(view: torch.Tensor) -> Any:
    return view._base


def can_set_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return torch._has_compatible_shallow_copy_type(tensor, data)


def wrapper_tensor(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no storage of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


without_torch_function = torch._C.DisableTorchFunctionSubclass


def int8_matmul(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(rows, columns)


def float8_matmul(rows: torch.Tensor, columns: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Scales for whole tensors select the fastest kernel. Ours are applied to its result.
    one = torch.ones((), dtype=torch.float32, device=rows.device)
    return torch._scaled_mm(rows, columns, one, one, out_dtype=dtype, use_fast_accum=True)


FUSED_ATTENTION = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{name}")
    for name in (
        "cudnn_attention",
        "efficient_attention",
        "flash_attention",
        "flash_attention_for_cpu",
    )
]
FUSED_RMS_NORM = torch.ops.aten._fused_rms_norm
CAST, UNTRACKED_VIEW = torch.ops.aten._to_copy, torch.ops.aten._unsafe_view


def is_operator(value: Any) -> bool:
    """Whether `value` is one of torch's own tensor operations, as `torch.cat` is."""
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(value).startswith(("aten.", "prims."))
    name = str(getattr(value, "__name__", None))
    return getattr(torch._C._VariableFunctions, name, None) is value and name != "from_file"


def argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


def written_by(operation: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that this call of an ATen operation writes into."""
    if not is_mutating(operation):
        return []
    declared = operation._schema.arguments
    given = dict(zip(argument_names(operation), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    )


def is_mutating(operation: Any) -> bool:
    return operation._schema.is_mutable


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Around a capture: cuBLAS takes its workspace from the graph's pool, for that graph alone.

    Otherwise the graphs of a stream share one, and from torch 2.13 on dropping any graph frees it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def has_int8_instructions() -> bool:
    """Without AVX-512 VNNI, `int8_matmul` falls back to a plain loop."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()


def cpu_rounding(operation: str) -> str:
    """Return "bf16" or "tf32" if oneDNN may round a float32 "conv" or "matmul" to that, else ""."""
    if not _HAS_AMX:  # on x86, nothing else makes use of the permission
        return ""
    precision = torch._C._get_fp32_precision_getter("mkldnn", operation)
    return "" if precision in ("none", "ieee") else precision


def numerics(device_type: str) -> tuple[Any, ...]:
    """The process-wide switches that choose kernels or precision while a block is traced."""
    c = torch._C
    # A default device is a function mode, but hotplate's own modes must not change the result.
    default = torch.get_default_device() if c._len_torch_function_stack() else None
    return (
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch.get_default_dtype(),
        default is not None and default.type != "cpu" and default,
        c._get_deterministic_algorithms(),
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        c._get_math_sdp_enabled(),
        c._get_cudnn_enabled(),
        c._get_mkldnn_enabled(),
        cpu_rounding("conv") if _HAS_AMX and device_type == "cpu" else "",
    )


@contextlib.contextmanager
def using_numerics(device_type: str, wanted: tuple[Any, ...]) -> Iterator[None]:
    """Set the switches to what `numerics` has returned in another process."""
    c, (autocast, dtype, device, *flags) = torch._C, wanted
    _, own_dtype, _, *own_flags = numerics(device_type)
    setters: list[Any] = [
        torch.set_default_dtype,
        torch.use_deterministic_algorithms,
        c._set_sdp_use_flash,
        c._set_sdp_use_mem_efficient,
        c._set_sdp_use_cudnn,
        c._set_sdp_use_math,
        c._set_cudnn_enabled,
        c._set_mkldnn_enabled,
        lambda rounding: c._set_fp32_precision_setter("mkldnn", "conv", rounding or "ieee"),
    ]
    with contextlib.ExitStack() as stack:
        for setter, own, value in zip(
            setters, [own_dtype, *own_flags], [dtype, *flags], strict=True
        ):
            if value != own:
                stack.callback(setter, own)
                setter(value)
        if autocast:
            stack.enter_context(torch.autocast(device_type, autocast, cache_enabled=False))
        if device:
            stack.enter_context(device)
        yield


def library_numerics() -> tuple[Any, ...]:
    """The switches that libraries read as they run, which only a captured graph freezes."""
    cuda = torch.backends.cuda.matmul
    return (
        cuda.fp32_precision,
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        cuda.allow_fp16_reduced_precision_reduction,
        cuda.allow_bf16_reduced_precision_reduction,
        cuda.allow_fp16_accumulation,
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
    )


def gather_unchecked(tensor: torch.Tensor, *indices: torch.Tensor | None) -> torch.Tensor:
    """Index `tensor`, where None takes a whole dimension. Compiled code checks no bounds."""
    return torch.ops.aten._unsafe_index(tensor, list(indices))
