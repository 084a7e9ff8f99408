"""A stand-in accelerator: a real torch device, backed by CPU memory, that punishes mistakes.

Its tensors are plain `torch.Tensor`s on the PrivateUse1 backend, whose storages point into CPU
memory. Every kernel is the CPU's, run on an alias of that memory. Memory that nothing may read
(fresh, freed, or the target of an unfinished upload) holds 0xFF bytes, which is NaN.

Importing this module registers the backend for the rest of the process. It has no backward pass,
no generator and no C++ allocator: `torch.UntypedStorage(n, device=DEVICE)` crashes the interpreter.
"""

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import standin_autocast
import torch
from standin_allocator import CachingAllocator
from torch.utils import backend_registration, dlpack

from hotplate.residency.backends import GraphKind
from hotplate.residency.backends.allocator import Allocator
from hotplate.residency.backends.streaming import StreamingBackend
from hotplate.residency.budget import Memory

# Like DirectML, the backend keeps torch's default name. Renaming it would make it the process's
# `torch.accelerator`, in place of a real GPU.
TYPE = "privateuseone"
DEVICE, SECOND = torch.device(TYPE, 0), torch.device(TYPE, 1)
POISON = 0xFF

aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_lock = threading.RLock()  # reentrant, since the garbage collector frees storages at any moment


@dataclass(eq=False)
class Model:
    """The settings and counters of one device."""

    capacity: int = 1 << 34
    taken: int = 0  # by another process
    refuse_pin: bool = False
    refuse_dtype_views: bool = False
    fails_after: float = math.inf  # that many more allocations succeed, and then one fails
    cache: CachingAllocator | None = None  # without one, any free byte serves any tensor

    allocated: int = 0
    peak: int = 0
    failed_allocations: int = 0
    uploads: int = 0  # through `Streaming.upload`
    finished_uploads: int = 0  # as far as the host knows: `wait` only orders the device's work
    uploaded_bytes: int = 0
    copies: int = 0  # plain ones from the CPU: `.to`, `copy_`, `torch.tensor`
    copied_bytes: int = 0
    downloaded_bytes: int = 0
    pinned_bytes: int = 0
    captures: int = 0
    replays: int = 0
    faults: list[str] = field(default_factory=list)

    _live: set["_Block"] = field(default_factory=set, repr=False)
    _pending: deque["_Upload"] = field(default_factory=deque, repr=False)
    _pinned: set[range] = field(default_factory=set, repr=False)

    @property
    def available(self) -> int:
        """What the driver has left."""
        reserved = self.cache.reserved if self.cache else self.allocated
        return max(0, self.capacity - self.taken - reserved)

    def cache_allocations(self, scale: int) -> None:
        """From now on allocate as CUDA does, with its sizes divided by `scale`."""
        self.cache = CachingAllocator(lambda: self.available, scale)

    def stats(self) -> dict[str, int]:
        """As `torch.accelerator.memory_stats`."""
        exact = {f"{name}_bytes.all.current": self.allocated for name in ("allocated", "reserved")}
        with _lock:
            current = self.cache.stats() if self.cache else exact
        return current | {"allocated_bytes.all.peak": self.peak}


models = (Model(), Model())  # by device index
model = models[0]


def reset() -> None:
    """Restore the settings and zero the counters. Older tensors still work, but count no more."""
    with _lock:
        for each in models:
            each.__init__()


# Memory


class _Block:
    """One allocation. Holding it keeps the CPU memory valid, but not the device's storage alive."""

    def __init__(self, memory: torch.UntypedStorage, device: torch.device) -> None:
        graph = _thread.graph
        self.memory, self.size, self.model = memory, memory.nbytes(), models[device.index]
        self.freed, self.span, self.counted = False, None, self.size
        with _lock:
            self.model.fails_after -= 1
            fits = self.size <= self.model.available
            if self.model.fails_after == -1:
                fits = False
            elif self.model.cache and self.size:
                self.span = self.model.cache.allocate(self.size, graph and graph.spans)
                fits, self.counted = bool(self.span), self.span.size if self.span else 0
            if not fits:
                self.model.failed_allocations += 1
                raise torch.OutOfMemoryError(
                    f"{device} out of memory. Tried to allocate {self.size} bytes; "
                    f"{self.model.available} of {self.model.capacity} are free."
                )
            self.model._live.add(self)
            self.model.allocated += self.counted
            self.model.peak = max(self.model.peak, self.model.allocated)

    def poison(self) -> None:
        # Not a torch operation: a storage may die under any dispatch mode.
        ctypes.memset(self.memory.data_ptr(), POISON, self.size)

    def free(self) -> None:
        with _lock:
            self.freed = True
            self.poison()
            if self in self.model._live:
                self.model._live.remove(self)
                self.model.allocated -= self.counted
                if self.span:
                    self.model.cache.free(self.span)
            if any(upload.block is self for upload in tuple(self.model._pending)):
                self.model.faults.append(f"{self.size} bytes were freed under a pending upload")


_blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _adopt(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Hand a fresh CPU tensor's memory to `device`, and return the same tensor there."""
    block = _Block(host.untyped_storage(), device)
    raw = torch.empty(0, dtype=torch.uint8).set_(block.memory)
    raw.numpy()  # forbids resizing, which would leave the device's storage dangling
    # DLPack is the only way for Python to give memory a device of its choice, index included.
    capsule = dlpack.to_dlpack(raw)
    label = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    label[:] = dlpack.DLDeviceType.kDLExtDev, device.index  # DLTensor.device
    tensor = aten.view.dtype.redispatch(_CPU_KERNEL, torch._C._from_dlpack(capsule), host.dtype)
    storage = tensor.untyped_storage()  # torch keeps this object for as long as any view lives
    storage.block = _blocks[storage.data_ptr()] = block
    # `deepcopy` clones storages through the backend's C++ allocator, and would crash without one.
    storage.clone = lambda: _adopt(raw.clone(), device).untyped_storage()
    weakref.finalize(storage, block.free).atexit = False
    if _thread.graph:
        _thread.graph.pool.add(block)
    return aten.as_strided.default.redispatch(_CPU_KERNEL, tensor, *_layout(host))


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _block(tensor: torch.Tensor) -> _Block:
    storage = tensor.untyped_storage()  # or a slice of the one that `_adopt` made
    return getattr(storage, "block", None) or _blocks[storage.data_ptr()]


def _host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor on the same memory."""
    if not tensor.numel():  # resizable, as an `out=` argument must be
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    shape, stride, offset = _layout(tensor)
    host = torch.empty(0, dtype=tensor.dtype).set_(_block(tensor).memory, offset, shape, stride)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


# Kernels

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ALLOCATING = {aten.empty, aten.empty_strided}
_SYNCHRONIZING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _map(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    return function(value) if torch.Tensor in type(value).__mro__ else value  # isinstance is slow


def _tensors(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, value)
    return found


@functools.cache
def _writes(op: Any) -> list[tuple[int, str]]:
    return [(i, each.name) for i, each in enumerate(op._schema.arguments) if each.is_write]


@functools.cache
def _takes_tensors(op: Any) -> set[int]:
    """The positions at which `op` takes a tensor and no number."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return set()
    return {i for i, a in enumerate(op._schema.arguments) if isinstance(a.type, torch.TensorType)}


def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    return _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in _writes(op)])


def _common_device(op: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> torch.device:
    """Return the device that `op` runs on. Refuse the mixtures that CUDA refuses."""
    if op is aten.copy_.default:
        return next(tensor.device for tensor in args[:2] if not tensor.is_cpu)
    if op.overloadpacket in _INDEXING:
        args = (args[0], [i for i in _tensors(args[1]) if not i.is_cpu], *args[2:])
    devices = {t.device for t in _tensors((args, kwargs)) if t.ndim or not t.is_cpu}
    devices |= {tensor.device for tensor in written}
    if generator := kwargs.get("generator"):
        devices.add(generator.device)
    if device := kwargs.get("device"):
        devices.add(torch.device(TYPE, device.index or 0))
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, devices)))}! (in {op})"
        )
    (device,) = devices
    if device.type != TYPE or device.index >= len(models):
        raise RuntimeError(f"invalid device {device} for {op}")
    return device


def _wrap_numbers(op: Any, args: Any) -> Any:
    """Undo torch's unwrapping of the 2 in `x % 2`, which few operations take back as a number."""
    positions = _takes_tensors(op)
    return [
        torch.tensor(value, dtype=torch.result_type(_tensors(args)[0], value))
        if position in positions and isinstance(value, (int, float, complex))
        else value
        for position, value in enumerate(args)
    ]


def _compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel on the device's memory."""
    args = _wrap_numbers(op, args)
    written = _written(op, args, kwargs)
    device = _common_device(op, args, kwargs, written)
    inputs = _tensors((args, kwargs))
    if graph := _thread.graph:
        graph.admit(op, args, inputs, written)
    # A graph freezes the value of a CPU scalar.
    hosts = {id(t): (t.clone() if graph else t) if t.is_cpu else _host(t) for t in inputs}
    host_args, host_kwargs = _map(lambda tensor: hosts[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = "cpu"
    call = functools.partial(op, *host_args, **host_kwargs)
    result = call()

    for tensor in written:
        if (host := hosts[id(tensor)]).shape != tensor.shape:
            resized = tensor if tensor.numel() else _adopt(host, device)
            shape, stride, offset = _layout(host)
            aten.set_.source_Storage_storage_offset.redispatch(
                _CPU_KERNEL, tensor, resized.untyped_storage(), offset, shape, stride
            )
    given = {id(hosts[id(tensor)]): tensor for tensor in written}
    output = _map(lambda t: given[id(t)] if id(t) in given else _adopt(t, device), result)
    if op.overloadpacket in _ALLOCATING:
        _block(output).poison()
    elif graph:
        graph.steps.append((call, result))
    return output


def _copy(op: Any, destination: Any, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return destination.fill_(source)
    _compute(op, destination, source)
    with _lock:
        if source.is_cpu:
            models[destination.device.index].copies += 1
            models[destination.device.index].copied_bytes += destination.nbytes
        elif destination.is_cpu:
            models[source.device.index].downloaded_bytes += source.nbytes
    return destination


def _to_copy(op: Any, tensor: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    # A non-blocking download would ask for a pinned allocator, which Python cannot provide.
    return op.redispatch(_CPU_KERNEL, tensor, **kwargs | {"non_blocking": False})


def _alias(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operation that touches no data, for which the CPU's kernel suits any device."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def _view_dtype(op: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if models[tensor.device.index].refuse_dtype_views and dtype != tensor.dtype:
        raise RuntimeError(f"{tensor.device} cannot view {tensor.dtype} as {dtype}")
    return _alias(op, tensor, dtype)


def _attention(op, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **kwargs):
    """Use the fused kernel where the CPU would. torch gives unknown devices the unfused one."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    choice = aten._fused_sdp_choice.default.redispatch(_CPU_KERNEL, *arguments, **kwargs)
    if choice != torch.nn.attention.SDPBackend.FLASH_ATTENTION.value:
        return op.decompose(*arguments, **kwargs)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=kwargs.get("scale")
    )[0]


def _can_set_data(op: Any, *tensors: torch.Tensor) -> bool:
    """Allow `.data =` between devices, as CUDA does, so that `Module.to` keeps weights tied."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", TYPE) for t in tensors)


def _kernel(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A kernel in C++ would be out of the reach of `__torch_function__` too.
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


class _BackendModule(backend_registration._DummyBackendModule):
    def is_available(self) -> bool:
        return False  # or libraries that look for an accelerator would choose this one

    def device_count(self) -> int:
        return len(models)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _register() -> list[torch.library.Library]:
    backend_registration._setup_privateuseone_for_python_backend(backend_module=_BackendModule())
    kernels = {}
    # The fallback alone would lose to torch's generic decompositions, which round differently.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            kernels[op] = _alias if op.is_view or packet in ("set_", "is_set_to") else _compute
    kernels |= {
        aten.set_.default: lambda op, tensor: tensor.set_(tensor.new_empty(0)),
        aten.convolution.default: _compute,
        aten.convolution_backward.default: _compute,
        aten.copy_.default: _copy,
        aten._to_copy.default: _to_copy,
        aten.view.dtype: _view_dtype,
    }
    composites = {
        aten.scaled_dot_product_attention.default: _attention,
        aten._has_compatible_shallow_copy_type.default: _can_set_data,
    }
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op, function in (kernels | composites).items():
        library.impl(op, functools.partial(_kernel, function, op), "PrivateUse1")
    for op, function in composites.items():
        library.impl(op, functools.partial(_kernel, function, op), "AutogradPrivateUse1")
    others.fallback(functools.partial(_kernel, _compute), "PrivateUse1")
    return [library, others, *standin_autocast.register()]


# Streams and graphs


class _Upload:
    """A copy that happens as late as a stream allows."""

    def __init__(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        self.block, self.into, self.source = _block(destination), _host(destination), source
        self.number = self.block.model.uploads + 1

    def poison(self) -> None:
        self.into.unsqueeze(-1).view(torch.uint8).fill_(POISON)

    def wait(self) -> None:
        _refuse_in_capture("waiting for an upload")
        pending = self.block.model._pending
        # The hardware copies, so no mode sees it, and no interrupt in a mode's code can drop it.
        with _lock, torch.inference_mode(), torch._C.DisableTorchFunction():
            while self in pending:
                first = pending.popleft()
                first.into.copy_(first.source)
                first.into = first.source = None  # an event keeps no memory alive
                # A later upload to the same place may have begun already.
                for later in tuple(pending):
                    if later.block is first.block:
                        later.poison()

    def synchronize(self) -> None:
        self.wait()
        self.block.model.finished_uploads = max(self.block.model.finished_uploads, self.number)


class _Graph:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: list[tuple[Callable[[], Any], Any]] = []
        self.pool: set[_Block] = set()  # allocated during the capture
        self.used: set[_Block] = set()
        self.originals: dict[_Block, torch.UntypedStorage] = {}
        self.spans = model.cache and model.cache.graph_pool()
        if self.spans:
            weakref.finalize(self, setattr, self.spans, "has_graph", False)

    def admit(self, op: Any, args: Any, inputs: list[Any], written: list[Any]) -> None:
        """Refuse what CUDA cannot capture, and note the memory that `op` touches."""
        if op.overloadpacket in _INDEXING:
            synchronizes = any(i.is_cpu or i.dtype == torch.bool for i in _tensors(args[1]))
        else:
            synchronizes = not _SYNCHRONIZING.isdisjoint(op.tags)
        if synchronizes or (op is aten.copy_.default and any(t.is_cpu for t in inputs)):
            _refuse_in_capture(f"{op}, which involves the host,")
        self.used.update(_block(tensor) for tensor in inputs if not tensor.is_cpu)
        for block in map(_block, written):
            if block not in self.pool and block not in self.originals:
                self.originals[block] = block.memory.clone()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _thread.graph = self
        try:
            yield
        finally:
            _thread.graph = None
            # A real capture computes nothing. This one had to, to learn the shapes.
            while self.originals:
                block, original = self.originals.popitem()
                block.memory.copy_(original)
            for block in self.pool:
                block.poison()

    def replay(self) -> None:
        _refuse_in_capture("replaying a graph")
        self.model.replays += 1
        if any(block.freed for block in self.used - self.pool):
            self.model.faults.append("a graph was replayed on memory that has been freed")
        with torch.inference_mode():
            for call, result in self.steps:
                for old, new in zip(_tensors(result), _tensors(call()), strict=True):
                    old.copy_(new)


class _Thread(threading.local):
    graph: _Graph | None = None


def _refuse_in_capture(what: str) -> None:
    if _thread.graph:
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")


class Streaming(StreamingBackend):
    """Drives the stand-in as `CudaBackend` drives a GPU."""

    graph_kind = GraphKind.DEVICE

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self.model = models[torch_device.index or 0]
        self._allocator = Allocator(self.model.stats)

    def memory(self) -> Memory:
        return self._allocator.memory(self.model.available, self.model.capacity)

    def release(self) -> None:
        with _lock:
            if self.model.cache:
                self.model.cache.release()

    def reset_peak(self) -> None:
        self.model.peak = self.model.allocated

    def failed_allocations(self) -> int:
        return self.model.failed_allocations

    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> _Upload:
        _refuse_in_capture("an upload")
        if destination.device.type != TYPE or _block(destination).model is not self.model:
            raise RuntimeError(f"{self.torch_device} cannot upload to {destination.device}")
        if destination.shape != source.shape:
            raise RuntimeError(f"cannot upload {source.shape} to {destination.shape}")
        upload = _Upload(destination, source)
        torch.autograd.graph.increment_version(destination)  # as `copy_` does
        with _lock:
            upload.poison()
            self.model._pending.append(upload)
            self.model.uploads += 1
            self.model.uploaded_bytes += destination.nbytes
        return upload

    def synchronize(self) -> None:
        _refuse_in_capture("synchronizing")
        with _lock:
            if self.model._pending:
                self.model._pending[-1].wait()
            self.model.finished_uploads = self.model.uploads

    def pin(self, buffer: torch.Tensor) -> Callable[[], None] | None:
        model, pinned = self.model, self.model._pinned
        span = range(buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes)
        with _lock:
            # CUDA refuses a range that overlaps one that is pinned.
            overlaps = any(s.start < span.stop and span.start < s.stop for s in tuple(pinned))
            if model.refuse_pin or overlaps:
                return None
            pinned.add(span)
            model.pinned_bytes += len(span)

        def unpin() -> None:
            with _lock:
                if pinned is model._pinned:  # not so after `reset`
                    self.synchronize()
                    pinned.remove(span)
                    model.pinned_bytes -= len(span)

        return unpin

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        self.synchronize()
        run()  # `CudaBackend.capture` warms up too, so side effects happen once
        graph = _Graph(self.model)
        self.release()
        with self._allocator.capturing(graph), graph.recording():
            outputs = run()
        self.model.captures += 1
        return graph.replay, outputs


_thread = _Thread()
_libraries = _register()  # kernels stay registered for as long as these live
