"""What a model's own methods for moving, offloading and compiling mean once it is accelerated."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hotplate.residency.device import resolve_device
from hotplate.residency.executor import Offload
from hotplate.runtime import bundled, hooks
from hotplate.runtime.calls import in_pipeline_call
from hotplate.runtime.hooks import DeviceMarker, Gate, Patch, call_method
from hotplate.torch_private import parse_to

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

# Pipelines never call a VAE's `forward`.
_ENTRIES = ("forward", "encode", "decode")


def patch_root(component: "ModelRunner", root: nn.Module) -> list[str]:
    """Return the names of the attributes that are now ours."""
    attributes = vars(root)
    attributes["_hotplate"] = component
    if isinstance(attributes.get("_hf_hook"), DeviceMarker):
        del attributes["_hf_hook"]
    if component.device.type != "cpu":
        attributes.setdefault("_hf_hook", DeviceMarker(component.device))
    replacements: dict[str, Any] = {
        "to": _to,
        "cpu": functools.partial(_to_type, "cpu"),
        "cuda": functools.partial(_to_type, "cuda"),
        "xpu": functools.partial(_to_type, "xpu"),
        "compile": _compile,
        "compile_repeated_blocks": _compile,
        "enable_group_offload": _enable_group_offload,
        "fuse_lora": _fuse_lora,
        "enable_lora_hotswap": _enable_lora_hotswap,
    }
    patches = [Gate(component, "", root, method) for method in _ENTRIES]
    patches += [Patch(root, method, run) for method, run in replacements.items()]  # type: ignore[misc]
    patches = [patch for patch in patches if callable(getattr(type(root), patch.method, None))]
    for patch in patches:
        hooks.install(root, patch)
    return ["_hf_hook", *(patch.method for patch in patches)]


def _component(root: nn.Module) -> "ModelRunner":
    return vars(root)["_hotplate"]


def park(component: "ModelRunner") -> None:
    with component.manager.lock:
        # diffusers' offloading removes hooks, parks, and then expects to find none.
        is_unhooked = "_hf_hook" not in vars(component.root)
        component.follow_changes()
        if is_unhooked:
            vars(component.root).pop("_hf_hook", None)
        if not component.manager.in_place:
            component.executor.park()


def activate(component: "ModelRunner", device: torch.device) -> None:
    component.move_to(device)
    with component.manager.lock, component.manager.device.current():
        component.follow_changes()
        executor = component.executor
        component.follow_weights(thoroughly=False)
        executor.adapt(component.adapters.adaptations())
        component.manager.preload(executor, [executor.rest, *(executor.order or executor.groups)])


def destination(component_device: torch.device, device: Any) -> torch.device:
    """`.to("cuda")` means the GPU that was chosen, not the first one."""
    wanted = torch.device(device)
    if wanted.index is None and wanted.type == component_device.type:
        return component_device
    return resolve_device(wanted)


def _to(root: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    component = _component(root)
    device, dtype, memory_format = parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return call_method("to", root, *args, **kwargs)
    target = None if device is None else destination(component.device, device)
    with component.manager.lock:
        if dtype is not None:
            bundled.check_enclosing_cast(dtype)
            component.casts.cast(root, dtype, keep=in_pipeline_call(component.manager))
        if memory_format is not None:
            call_method("to", root, memory_format=memory_format)
    if target is not None and target.type == "cpu":
        park(component)
    elif target is not None:
        activate(component, target)
    return root


def _to_type(kind: str, root: nn.Module, device: int | torch.device | None = None) -> nn.Module:
    return _to(root, torch.device(kind, device) if isinstance(device, int) else device or kind)


def _compile(root: nn.Module, *args: Any, **kwargs: Any) -> None:
    """There is nothing left to do, unless compiling was off."""
    component = _component(root)
    if not component.options.compile:
        component.configure(component.options.updated(compile=True))


def _fuse_lora(root: nn.Module, *args: Any, **kwargs: Any) -> None:
    with (component := _component(root)).manager.lock:
        component.follow_changes()  # so that new adapters' layers keep what unfusing needs
        bundled.check_fusing(root, "fusing")
        call_method("fuse_lora", root, *args, **kwargs)


def _enable_lora_hotswap(
    root: nn.Module, target_rank: int = 128, check_compiled: Any = None
) -> None:
    """peft would take our gates for torch.compile's, and refuse."""
    call_method("enable_lora_hotswap", root, target_rank, check_compiled="ignore")


def offload(component: "ModelRunner", device: Any, kind: Offload) -> None:
    component.move_to(destination(component.device, device))
    component.executor.offload = kind
    park(component)
    component.manager.device.release()


def _enable_group_offload(root: nn.Module, onload_device: Any, *args: Any, **kwargs: Any) -> None:
    offload(_component(root), onload_device, Offload.BLOCKS)
