"""Inductor's CPU code with the Python wrapper that torch.compile uses, and what that calls."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload

from hotplate.torch_private.compiler import INDUCTOR_OPTIONS

_guards: Any = torch._C._dynamo.guards
empty_strided_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
# By their names in a wrapper. They are taken from here, since Inductor's own modules load slowly.
WRAPPER_FUNCTIONS: dict[str, Any] = {
    "reinterpret_tensor": _guards._reinterpret_tensor,
    **{
        f"extern_kernels.{name}": getattr(torch, name)
        for name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "_int_mm")
    },
}

_Key = torch._C.DispatchKey
_ABOVE_KERNELS = (
    torch._C.DispatchKeySet(_Key.AutocastCPU)
    .add(_Key.AutogradCPU)
    .add(_Key.AutogradOther)
    .add(_Key.ADInplaceOrView)
)


def run_as_native(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call `function` with no autocast, autograd or function mode, and raise only RuntimeError."""
    with torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), torch._C.DisableTorchFunction():
        try:
            return function(argument)
        except (RuntimeError, Warning):
            raise
        except Exception as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from error


def bare_operator(operator: Any) -> Any:
    """Return what calls `operator` without a Python frame."""
    return operator._op if isinstance(operator, OpOverload) else operator


class _Generated(BaseException):
    """Stops Inductor before it compiles and loads its code. It would wrap any `Exception`."""


def python_wrapper(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], more: Mapping[str, Any]
) -> str:
    """Return the module that torch.compile would run, with its C++ in strings. For workers only."""
    from unittest import mock

    from torch._functorch import config as autograd
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering

    def stop(code: str) -> None:
        raise _Generated(code)

    for name, constant in list(graph.named_buffers()):  # a buffer would become a further input
        delattr(graph, name)
        vars(graph)[name] = constant
    options = INDUCTOR_OPTIONS | {
        "fx_graph_cache": False,
        "graph_partition": False,
        "benchmark_harness": False,
        # Guards and `conform` have seen to the inputs.
        "size_asserts": False,
        "alignment_asserts": False,
    }
    try:
        with (
            mock.patch.object(GraphLowering, "save_output_code", stop),
            autograd.patch(enable_autograd_cache=False),
        ):
            compile_fx(graph, inputs, config_patches={**options, **more})
    except _Generated as generated:
        return str(generated)
    return ""  # a graph that computes nothing never reaches Inductor


def compile_library(source: Path, more: Mapping[str, Any]) -> Path:
    """Compile Inductor's C++ for this processor, with its flags. Return the shared library."""
    from torch._inductor import config
    from torch._inductor.cpp_builder import CppBuilder, CppTorchDeviceOptions
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with config.patch({**INDUCTOR_OPTIONS, **more}):
        options = CppTorchDeviceOptions(vec_isa=pick_vec_isa(), device_type="cpu")
        builder = CppBuilder(source.stem, str(source), options, str(source.parent))
        builder.build()
    return Path(builder.get_target_file_path())
