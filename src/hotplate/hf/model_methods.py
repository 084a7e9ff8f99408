"""What a model's own methods for moving, offloading and compiling mean once it is accelerated."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotplate.hf import bundle_guards
from hotplate.hf.model_state import model_state_of
from hotplate.hf_private import HF_HOOK
from hotplate.residency.backends import backend_class, resolve_device
from hotplate.residency.executor import Offload
from hotplate.runtime import patches
from hotplate.runtime.calls import current_call
from hotplate.runtime.patches import Patch, call_method
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.torch_private import parse_to


def install(model: nn.Module) -> list[str]:
    """Patch the methods that `model` has, and return their names."""
    names = [name for name in _METHODS if callable(getattr(type(model), name, None))]
    for name in names:
        patches.install(model, Patch(model, name, _METHODS[name]))
    return names


def destination(current: torch.device, device: Any) -> torch.device:
    """Resolve `device`, where a bare "cuda" means the GPU that was chosen and not the first."""
    wanted = torch.device(device)
    if wanted.index is None and wanted.type == current.type:
        return current
    return resolve_device(wanted)


def activate(model: nn.Module, device: torch.device) -> None:
    """Do what `to(device)` means for an accelerator: compute there, and start copying."""
    runner = _runner(model)
    runner.move_to(device)
    runner.preload()


def park(model: nn.Module) -> None:
    """Do what `to("cpu")` means: free the device's memory, and return there at the next call."""
    runner = _runner(model)
    with runner.manager.lock:
        # diffusers' offloading removes hooks, parks, and then expects to find none.
        is_unhooked = HF_HOOK not in vars(model)
        runner.park()
        if is_unhooked:
            vars(model).pop(HF_HOOK, None)


def offload(model: nn.Module, device: Any, kind: Offload) -> None:
    """Do what diffusers' offloading to `device` would, without its hooks."""
    runner = _runner(model)
    runner.move_to(destination(runner.device, device))
    runner.executor.set_offload(kind)
    park(model)
    runner.manager.backend.release()


def _runner(model: nn.Module) -> ModelRunner:
    runner = runner_of(model)
    assert runner is not None
    return runner


def _to(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    runner = _runner(model)
    device, dtype, memory_format = parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return call_method("to", model, *args, **kwargs)
    target = None if device is None else destination(runner.device, device)
    with runner.manager.lock:
        if dtype is not None:
            bundle_guards.check_enclosing_cast(dtype)
            call = current_call(runner.manager)
            is_passing = call is not None and call.is_pipeline_call
            model_state_of(model).casts.cast(model, dtype, keep=is_passing)
        if memory_format is not None:
            call_method("to", model, memory_format=memory_format)
    if target is not None and backend_class(target).is_selected_by_moving:
        activate(model, target)
    elif target is not None:
        park(model)
    return model


def _to_type(kind: str, model: nn.Module, device: int | torch.device | None = None) -> nn.Module:
    return _to(model, torch.device(kind, device) if isinstance(device, int) else device or kind)


def _compile(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Turn compiling on if it was off. Otherwise there is nothing left to do."""
    runner = _runner(model)
    if not runner.options.compile:
        runner.configure(runner.options.updated(compile=True))


def _enable_group_offload(model: nn.Module, onload_device: Any, *args: Any, **kwargs: Any) -> None:
    offload(model, onload_device, Offload.BLOCKS)


def _fuse_lora(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    runner = _runner(model)
    with runner.manager.lock:
        runner.sync_structure()  # so that new adapters' layers keep what unfusing needs
        bundle_guards.check_fusing(model, "fusing")
        call_method("fuse_lora", model, *args, **kwargs)


def _enable_lora_hotswap(
    model: nn.Module, target_rank: int = 128, check_compiled: Any = None
) -> None:
    """Skip peft's check, which would take our hooks for torch.compile's and refuse."""
    call_method("enable_lora_hotswap", model, target_rank, check_compiled="ignore")


_METHODS: dict[str, Callable[..., Any]] = {
    "to": _to,
    **{kind: functools.partial(_to_type, kind) for kind in ("cpu", "cuda", "xpu")},
    "compile": _compile,
    "compile_repeated_blocks": _compile,
    "enable_group_offload": _enable_group_offload,
    "fuse_lora": _fuse_lora,
    "enable_lora_hotswap": _enable_lora_hotswap,
}
