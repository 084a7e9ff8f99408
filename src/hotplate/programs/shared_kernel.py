"""Shared kernels: small programs with dynamic sizes, which our own operators call.

Some functions take far longer to compile than a block does, and are the same in every model. Each
is built once per cache, where a block's program would hold a copy for each use.
"""

import dataclasses
import pickle
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from hotplate import forks
from hotplate.errors import HotplateWarning
from hotplate.programs.guards import Guards
from hotplate.programs.job import Argument, CompileJob, Inputs, current_backends
from hotplate.torch_private import Sizes, trace_operations, tree_leaves
from hotplate.weights.layout import dense_strides, same_order

_REMEMBERED_CALLS = 1024

_Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]
_by_name: dict[str, "SharedKernel"] = {}


class SharedKernel:
    """A function of dense CPU tensors that runs as native code once that is loaded.

    Args:
        name: Names its entry in the cache.
        function: Has to be picklable. It may write into its inputs, and must hold at sizes of 1.
        arguments: Its inputs. Sizes with the same name are equal.
        examples: A typical value of each named size.
        sample: Returns small inputs, on which new native code is compared with `function`.
        options: Inductor's options, on top of those for all programs.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Argument],
        examples: Mapping[str, int],
        sample: Callable[[], Sequence[torch.Tensor]],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.function, self.sample = name, function, sample
        self._arguments, self._examples, self._options = arguments, examples, options or {}
        self._native: tuple[_Run, Guards] | None = None
        self._choices: dict[tuple[Any, ...], _Run] = {}  # by the forms of a call's tensors
        self._renew_lock()
        forks.in_child(self, SharedKernel._renew_lock)
        _by_name[name] = self

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        forms = tuple([(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors])
        with self._lock:  # loaded code has one set of buffers
            return (self._choices.get(forms) or self._choose(forms))(list(tensors))

    @property
    def key(self) -> str:
        """Its key in the disk cache. The target covers its code."""
        return key_of(self.name)

    @property
    def is_loaded(self) -> bool:
        return self._native is not None

    def use(self, native: tuple[_Run, Guards] | None) -> None:
        """From now on run this code where its guards hold. None goes back to the function."""
        with self._lock:
            self._native = native
            self._choices.clear()

    def job(self) -> "KernelJob":
        """Return what a worker needs to trace and compile it."""
        names: dict[Any, str] = {name: f"n[{i}]" for i, name in enumerate(self._examples)}
        arguments = [
            dataclasses.replace(each, shape=tuple(names.get(size, size) for size in each.shape))
            for each in self._arguments
        ]
        examples = {names[name]: size for name, size in self._examples.items()}
        inputs = Inputs(torch.device("cpu"), [], arguments, examples)
        return KernelJob(inputs, pickle.dumps(self.function), current_backends(), self._options)

    def run_function(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _outputs(self.function(*tensors))

    def sizes_of(self, forms: Sequence[Any]) -> list[int]:
        """Return the named sizes of a call. Raise for tensors that native code would misread."""
        sizes: dict[str, int] = {}
        for argument, (dtype, shape, stride) in zip(self._arguments, forms, strict=True):
            wanted = tuple(
                sizes.setdefault(size, given) if isinstance(size, str) else size
                for size, given in zip(argument.shape, shape, strict=False)
            )
            is_alike = (dtype, shape, len(shape)) == (argument.dtype, wanted, len(argument.shape))
            dense = dense_strides(shape, argument.channels_last) if is_alike else ()
            if not is_alike or not same_order(shape, stride, dense):
                raise RuntimeError(
                    f"the kernel {self.name} takes a dense {argument}, "
                    f"and was given {dtype}{list(shape)} with strides {stride}"
                )
        return [sizes[name] for name in self._examples]

    def _choose(self, forms: tuple[Any, ...]) -> _Run:
        sizes = self.sizes_of(forms)
        run: _Run = self.run_function
        if self._native and 0 not in sizes:
            native, guards = self._native
            if guards.accept_sizes(sizes):
                run = native
            else:
                message = f"the kernel {self.name} runs eagerly unless {guards.sizes} hold"
                warnings.warn(message, HotplateWarning, stacklevel=1)
        if len(self._choices) >= _REMEMBERED_CALLS:
            self._choices.clear()
        self._choices[forms] = run
        return run

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


@dataclass(frozen=True)
class KernelJob(CompileJob):
    """Holds a kernel's function in the place of nodes, so that a worker does the tracing."""

    def run_function(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return _outputs(pickle.loads(self.nodes)(*tensors))

    def lowered(self) -> tuple[fx.GraphModule, Sizes, list[torch.Tensor]]:
        sizes, mode, inputs = self.inputs.fakes()
        with mode, torch.no_grad():
            return trace_operations(lambda *x: self.run_function(*x), inputs, {}), sizes, inputs


def key_of(name: str) -> str:
    return f"kernel-{name}"


def named(name: str) -> SharedKernel:
    return _by_name[name]


def unload_all() -> None:
    """Have every kernel run its function, as in a new process."""
    for kernel in _by_name.values():
        kernel.use(None)


def _outputs(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if leaf is not None]
