"""Every private torch name that hotplate uses, so that an upgrade has one file to check."""

import contextlib
import importlib
import inspect
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn
from torch._dynamo import external_utils
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.source import ConstantSource
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRangeError

_IS_BEFORE_2_13 = torch.__version__ < "2.13.dev0"

# Modules

# The slot that `Module.compile` fills. It runs outside hooks, and copies and pickles omit it.
CALL_SLOT = "_compiled_call_impl"
CHILDREN, PARAMETERS = "_modules", "_parameters"
WEIGHTS = (PARAMETERS, "_buffers")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {CALL_SLOT}
_GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{name}"] for name in FORWARD_HOOKS]

call_with_hooks: Callable[..., Any] = nn.Module._call_impl
TENSOR_DATA: Any = vars(torch._C.TensorBase)["data"]


def is_observed() -> bool:
    """Whether something expects to see every module or every operation."""
    if any(_GLOBAL_HOOKS) or torch._C._len_torch_dispatch_stack():
        return True
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


@contextlib.contextmanager
def global_hooks_off() -> Iterator[None]:
    saved = [hooks.copy() for hooks in _GLOBAL_HOOKS]
    try:
        for hooks in _GLOBAL_HOOKS:
            hooks.clear()
        yield
    finally:
        for hooks, contents in zip(_GLOBAL_HOOKS, saved, strict=True):
            hooks.update(contents)


def uncompiled(value: Any) -> Any:
    """Return what `torch.compile` was given, or `value` itself."""
    while True:
        if isinstance(value, OptimizedModule):
            value = value._orig_mod
        elif "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            value = value._torchdynamo_orig_callable
        elif getattr(value, "__globals__", None) is vars(external_utils):
            value = inspect.getclosurevars(value).nonlocals["fn"]
        else:
            return value


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """Return the device, dtype and memory format that `Module.to` would read."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


# Tensors


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` has been written in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


class WeakData:
    """Where a tensor's data is, without keeping it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = StorageWeakRef(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def __call__(self) -> torch.Tensor | None:
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        return (
            None
            if storage is None
            else torch.empty(0, dtype=self._dtype).set_(storage, *self._geometry)
        )


def can_set_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return torch._has_compatible_shallow_copy_type(tensor, data)


def wrapper_tensor(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has no storage of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


without_torch_function = torch._C.DisableTorchFunctionSubclass


def int8_product(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return torch._int_mm(rows, columns)


def float8_product(rows: torch.Tensor, columns: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Scales for whole tensors select the fastest kernel. Ours are applied to its result.
    one = torch.ones((), dtype=torch.float32, device=rows.device)
    return torch._scaled_mm(rows, columns, one, one, out_dtype=dtype, use_fast_accum=True)


def has_int8_instructions() -> bool:
    """Without AVX-512 VNNI, `int8_product` falls back to a plain loop."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()


def numerics(device_type: str) -> tuple[Any, ...]:
    """The process-wide switches that choose kernels or precision while a block is traced."""
    c = torch._C
    return (
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        torch.get_default_dtype(),
        c._len_torch_function_stack() and torch.get_default_device(),
        c._get_deterministic_algorithms(),
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        c._get_math_sdp_enabled(),
        c._get_cudnn_enabled(),
        c._get_mkldnn_enabled(),
    )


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


# Tracing


class Sizes(ShapeEnv):
    """Symbolic sizes that remember what was assumed about them."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.symbols: dict[Any, str] = {}
        self.model_branches: list[Any] = []

    def dynamic(self, name: str, example: int) -> Any:
        symbol = self.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        self.symbols[symbol] = name
        return self.create_symintnode(symbol, hint=example)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        asker = _who_asks()
        with self.suppress_guards() if asker == "cpu convolution" else contextlib.nullcontext():
            try:
                result = super().evaluate_expr(orig_expr, *args, **kwargs)
            except ValueRangeError:
                # Inductor (2.13) asks whether one padded stride divides another, which sympy turns
                # into a negative power. It names the answer that is safe when none is known.
                if kwargs.get("fallback_value") is None:
                    raise
                return kwargs["fallback_value"]
        # torch takes every size to be 2 or more, and answers `size == 1` without a guard.
        if asker == "model":
            self.model_branches.append(orig_expr if result else ~orig_expr)
        return result

    def assumptions(self) -> list[Any]:
        found = [guard.expr for guard in self.guards] + self.model_branches
        found += [
            check.expr for checks in self.deferred_runtime_asserts.values() for check in checks
        ]
        for symbol in self.symbols:
            found.append(sympy.Eq(symbol, self.replace(symbol), evaluate=False))
        return [expr for expr in found if expr.free_symbols and len(set(expr.args)) != 1]


def _who_asks() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch"):
        name, frame = frame.f_code.co_name, frame.f_back
        if name == "__bool__" and not frame.f_globals.get("__name__", "").startswith("torch."):
            return "model"
        if frame.f_code.co_name == "conv" and frame.f_code.co_filename.endswith("fake_impls.py"):
            # oneDNN and the fallback kernel are chosen by size, and lay their outputs out alike.
            on_cpu = frame.f_locals["new_kwargs"]["input"].device.type == "cpu"
            if on_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
                return "cpu convolution"
    return "torch"


def size_expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def as_python(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def trace_operations(
    function: Callable[..., Any], inputs: Sequence[Any], replacements: Any
) -> torch.fx.GraphModule:
    """Record the ATen operations that `function` performs on fake `inputs`."""
    return make_fx(function, replacements, tracing_mode="symbolic")(*inputs)


def bound_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the operation's schema, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | node.kwargs


class onednn:
    """The operations that Inductor's own CPU passes use. They exist only in builds with oneDNN."""

    convolution = getattr(
        getattr(torch.ops.mkldnn, "_convolution_pointwise", None), "default", None
    )
    linear = getattr(getattr(torch.ops.mkldnn, "_linear_pointwise", None), "default", None)

    @staticmethod
    def pack_convolution(weight: torch.Tensor, *geometry: Any) -> torch.Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, None)

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return dtype == torch.float32


# AOTInductor


def compile_program(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], scratch: Path
) -> list[Path]:
    """Return the files that `load_program` needs."""
    options = {
        "aot_inductor.package": True,
        "aot_inductor.output_path": str(scratch),
        # The wrapper only calls kernels, and optimising it takes longer than all else.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.enable_line_tables": False,
        # They take 8 s and 282 MB to make, while every worker waits, and save a build 1.5 s.
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": True,
        # Otherwise the example's size and this process's thread count decide what is parallel.
        "cpp.dynamic_threads": True,
        # Loops are merged until they could feed this many, so a batch of 1 is shared out too.
        "cpp.threads": 23,
        "cpp.min_chunk_size": 1,
        "compile_threads": 1,
        # Padded or reordered outputs would not match what eager code returns.
        "comprehensive_padding": False,
    }
    if _IS_BEFORE_2_13:
        del options["aot_inductor.enable_line_tables"]
    files = torch._inductor.aot_compile(graph, tuple(inputs), options=options)
    return [Path(str(name)) for name in files if not str(name).endswith(".cpp")]  # type: ignore[union-attr]


def import_compiler() -> None:
    """For build workers only, since this changes Inductor for the whole process."""
    importlib.import_module("torch._inductor.compile_fx")
    from torch._inductor import ir, lowering, mkldnn_ir

    if onednn.linear is not None:
        # Inductor's own lowering insists on a weight that is a constant of the graph.
        lowering.lowerings[onednn.linear] = lambda *args: ir.TensorBox.create(
            mkldnn_ir.LinearUnary.create(*args)
        )


PROGRAM_FILES = Path("data", "aotinductor", "model")


def load_program(folder: Path, device: torch.device) -> Callable[[list[Any]], list[Any]]:
    """Load native code. The function that is returned empties the list that it is given."""
    # The public loader takes a second, imports the compiler, and unpacks into the temp folder.
    index = -1 if device.index is None else device.index
    load = torch._C._aoti.AOTIModelPackageLoader
    if not _IS_BEFORE_2_13:
        return load(str(folder), "model", True, 1, index).boxed_run
    # Older loaders take only an archive (pytorch/pytorch#172436). Drop this with torch 2.12.
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for member in (folder / PROGRAM_FILES).iterdir():
                name = "program" / member.relative_to(folder)
                archive.write(member, name)
                if member.suffix == ".so":  # they find the metadata by the source's name
                    archive.writestr(name.with_suffix(".cpp").as_posix(), "")
        file.flush()
        return load(file.name, "model", True, 1, index).boxed_run
