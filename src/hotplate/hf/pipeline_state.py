"""A pipeline's side of acceleration: its options, its counts, and which components it has."""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn

from hotplate import forks
from hotplate.hf import methods
from hotplate.hf.offload_hooks import offloading_of, remove_offloading
from hotplate.options import Options
from hotplate.residency.executor import Offload
from hotplate.residency.manager import manager_for
from hotplate.runtime.calls import Call, Stats, boundary
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.torch_private import uncompiled


def pipeline_state_of(pipe: Any) -> "PipelineState | None":
    return vars(pipe).get("_hotplate")


def models_of(target: Any) -> dict[str, nn.Module]:
    """The models of a pipeline, or a lone one, by name."""
    found = {"": target} if isinstance(target, nn.Module) else target.components
    models: dict[str, nn.Module] = {}
    for name, value in found.items():
        if isinstance(value, nn.Module):
            models |= _members(name, uncompiled(value))
    return models


def _members(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """A list of ControlNets is a new object in each pipeline, but its members may be shared."""
    children = dict(module.named_children())
    if len(children) == 1 and not list(module.parameters(recurse=False)):
        ((attribute, members),) = children.items()
        if isinstance(members, nn.ModuleList) and all(isinstance(m, ModelMixin) for m in members):
            return {f"{name}.{attribute}.{i}".lstrip("."): m for i, m in enumerate(members)}
    return {name: module}


def adopt_model(name: str, model: nn.Module, options: Options, afresh: bool = False) -> ModelRunner:
    component = runner_of(model)
    if component is None:
        if offloading_of(model):
            remove_offloading(model)
        return ModelRunner(model, options, name)
    component.follow_changes()
    if afresh:
        component.name = name or (component.name if component.holders else "")
        component.configure(options)
    return component


class PipelineState:
    def __init__(self, pipe: Any, options: Options) -> None:
        self._pipe = weakref.ref(pipe)
        self.options = options
        self.ledger = Stats()
        self.is_parked = False
        self.offloading: Offload | None = None
        self._components: weakref.WeakSet[ModelRunner] = weakref.WeakSet()

    @property
    def pipe(self) -> Any:
        return self._pipe()

    @property
    def device(self) -> torch.device:
        assert isinstance(self.options.device, torch.device)
        return self.options.device

    def adopt(self, afresh: bool = False) -> dict[str, ModelRunner]:
        """Take on the components that the pipeline has now, all on its device."""
        pipe = self.pipe
        for name, value in pipe.components.items():
            if isinstance(value, nn.Module) and uncompiled(value) is not value:
                setattr(pipe, name, uncompiled(value))
        components = {}
        for name, model in models_of(pipe).items():
            is_new = runner_of(model) is None
            component = components[name] = adopt_model(name, model, self.options, afresh)
            if is_new:
                component.executor.offload = self.offloading
            component.holders.add(self)
        for component in set(self._components) - set(components.values()):
            if component.is_alive:
                component.holders.discard(self)
        self._components = weakref.WeakSet(components.values())
        self._agree_on_device(list(components.values()))
        return components

    def _agree_on_device(self, components: list[ModelRunner]) -> None:
        # `pipe.unet.to("cuda")`, or offloading it there, takes a pipeline off the CPU. Any other
        # difference is left by a pipeline on another device that shares the component.
        for component in components:
            if self.device.type == "cpu" and component.holders == weakref.WeakSet([self]):
                self.options = self.options.updated(device=component.device)
        for component in components:
            component.move_to(self.device)

    @forks.contextmanager
    def calling(self, own_bytes: int = 0) -> Iterator[tuple[Call, dict[str, ModelRunner]]]:
        """Around a call. `own_bytes` is what the pipeline's own code may allocate on the device."""
        sharers = [holder for each in self._components if each.is_alive for holder in each.holders]
        with contextlib.ExitStack() as held:
            # Always in one order: a shared component is about to move from its device to ours.
            for device in sorted({self.device, *(holder.device for holder in sharers)}, key=str):
                held.enter_context(manager_for(device).lock)
            components = self.adopt()
            call = held.enter_context(boundary(manager_for(self.device), self.ledger, own_bytes))
            self.is_parked, failed = False, True
            try:
                yield call, components
                failed = False
            finally:
                for component in components.values():
                    component.casts.end_call(component.root, failed)

    def in_order_of_use(self) -> list[ModelRunner]:
        sequence = (self.pipe.model_cpu_offload_seq or "").split("->")
        places = {name: place for place, name in enumerate(sequence)}
        components = self.adopt()
        return [components[name] for name in sorted(components, key=lambda n: places.get(n, 0))]

    def activate(self, device: torch.device) -> None:
        self.options, self.is_parked = self.options.updated(device=device), False
        for component in self.in_order_of_use():
            methods.activate(component, device)

    def park(self) -> None:
        self.is_parked = True
        for component in self.adopt().values():
            if all(holder.is_parked for holder in component.holders):
                methods.park(component)

    def offload(self, device: Any, kind: Offload, excluded: Collection[str] = ()) -> None:
        self.options = self.options.updated(device=methods.destination(self.device, device))
        self.offloading = kind
        for name, component in self.adopt().items():
            if name.partition(".")[0] not in excluded:
                methods.offload(component, self.device, kind)
