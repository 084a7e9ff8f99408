"""Taking over from the offloading hooks of diffusers and accelerate."""

from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, remove_hook_from_module
from diffusers.hooks import group_offloading
from torch import nn

from hotplate.hf_private import DIFFUSERS_HOOK, HF_HOOK, group_offload_hook_names
from hotplate.residency.executor import Offload

_GROUP_HOOKS = group_offload_hook_names()


def _hooks(module: nn.Module) -> list[Any]:
    hook, registry = vars(module).get(HF_HOOK), vars(module).get(DIFFUSERS_HOOK)
    found = [*getattr(hook, "hooks", [hook]), registry and registry.get_hook(_GROUP_HOOKS[0])]
    kinds = AlignDevicesHook | CpuOffload | group_offloading.GroupOffloadingHook
    return [hook for hook in found if isinstance(hook, kinds)]


def offloading_of(root: nn.Module) -> tuple[torch.device, Offload] | None:
    """The device that `root`'s hooks compute on, and what they keep there."""
    for hook in (hook for module in root.modules() for hook in _hooks(module)):
        if isinstance(hook, group_offloading.GroupOffloadingHook):
            return torch.device(hook.config.onload_device), Offload.BLOCKS
        if hook.execution_device is not None:
            kind = Offload.MODEL if isinstance(hook, CpuOffload) else Offload.BLOCKS
            return torch.device(hook.execution_device), kind
    return None


def remove_offloading(root: nn.Module) -> None:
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
    """Weights that were loaded straight to disk came from the meta device, and would stay there."""
    devices = getattr(hook, "original_devices", {})
    devices |= {name: torch.device("cpu") for name, was in devices.items() if was.type == "meta"}


def _read_back(group: Any) -> None:
    """While a group is on disk its parameters hold uninitialised memory."""
    group.onload_device, group.stream, group.record_stream = torch.device("cpu"), None, False
    group.onload_()
