"""Taking over from the offloading hooks of diffusers and accelerate."""

from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, ModelHook, remove_hook_from_module
from diffusers.hooks import group_offloading
from torch import nn

from hotplate.hf_private import DIFFUSERS_HOOK, HF_HOOK, group_offload_hook_names
from hotplate.residency.executor import Offload
from hotplate.residency.manager import manager_for
from hotplate.runtime.patches import Attachment

_GROUP_HOOKS = group_offload_hook_names()


class DeviceMarker(ModelHook, Attachment):
    """Tells any pipeline, accelerated or not, where a model's inputs should go."""

    def __init__(self, device: torch.device) -> None:
        self.execution_device = device


def mark_device(model: nn.Module, device: torch.device) -> None:
    """Give `model` a marker for `device`, unless pipelines can go by its weights on the host."""
    attributes = vars(model)
    if isinstance(attributes.get(HF_HOOK), DeviceMarker):
        del attributes[HF_HOOK]
    if not manager_for(device).backend.can_read(torch.device("cpu")):
        attributes.setdefault(HF_HOOK, DeviceMarker(device))


def take_over(model: nn.Module) -> tuple[torch.device, Offload] | None:
    """Remove `model`'s offloading hooks, and return what `offloading_of` said of them."""
    if offloading := offloading_of(model):
        _remove_offloading(model)
    return offloading


def _hooks(module: nn.Module) -> list[Any]:
    hook, registry = vars(module).get(HF_HOOK), vars(module).get(DIFFUSERS_HOOK)
    found = [*getattr(hook, "hooks", [hook]), registry and registry.get_hook(_GROUP_HOOKS[0])]
    kinds = AlignDevicesHook | CpuOffload | group_offloading.GroupOffloadingHook
    return [hook for hook in found if isinstance(hook, kinds)]


def offloading_of(root: nn.Module) -> tuple[torch.device, Offload] | None:
    """Return the device that `root`'s hooks compute on, and what they keep there."""
    for hook in (hook for module in root.modules() for hook in _hooks(module)):
        if isinstance(hook, group_offloading.GroupOffloadingHook):
            return torch.device(hook.config.onload_device), Offload.BLOCKS
        if hook.execution_device is not None:
            kind = Offload.MODEL if isinstance(hook, CpuOffload) else Offload.BLOCKS
            return torch.device(hook.execution_device), kind
    return None


def _remove_offloading(root: nn.Module) -> None:
    """Leave plain modules that hold their real weights."""
    for module in root.modules():
        for hook in _hooks(module):
            if isinstance(hook, group_offloading.GroupOffloadingHook):
                if hook.group.offload_to_disk_path is not None:
                    _read_back(hook.group)
            else:
                _restore_to_host(hook)
                remove_hook_from_module(module)
        if registry := vars(module).get(DIFFUSERS_HOOK):
            for name in _GROUP_HOOKS:
                registry.remove_hook(name, recurse=False)


def _restore_to_host(hook: Any) -> None:
    """Send weights that were loaded straight to disk to the host, and not back to "meta"."""
    devices = getattr(hook, "original_devices", {})
    devices |= {name: torch.device("cpu") for name, was in devices.items() if was.type == "meta"}


def _read_back(group: Any) -> None:
    """Load a group from disk. While it is there, its parameters hold uninitialised memory."""
    group.onload_device, group.stream, group.record_stream = torch.device("cpu"), None, False
    group.onload_()
