"""A pipeline's side of acceleration: its options, its stats, and which models it has.

Everything else is on the models' runners, so a plain pipeline that shares them is right too.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn

from hotplate import forks
from hotplate.hf import model_methods, offload_hooks
from hotplate.hf.library import HuggingFaceLibrary
from hotplate.hf.model_state import model_state_of
from hotplate.options import Options
from hotplate.residency.backends import backend_class
from hotplate.residency.executor import Offload
from hotplate.residency.manager import manager_for
from hotplate.runtime.calls import CallScope, call_scope
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.runtime.stats import Stats
from hotplate.torch_private import uncompiled

STATE = "_hotplate"  # the attribute of a pipeline that holds its state


def pipeline_state_of(target: Any) -> "PipelineState | None":
    """Return an accelerated pipeline's state. A lone model has its runner under that name."""
    return None if isinstance(target, nn.Module) else vars(target).get(STATE)


def models_of(target: Any) -> dict[str, nn.Module]:
    """Return the models of a pipeline by name, or a lone model under the name ""."""
    found = {"": target} if isinstance(target, nn.Module) else target.components
    models: dict[str, nn.Module] = {}
    for name, value in found.items():
        if isinstance(value, nn.Module):
            models |= _members(name, uncompiled(value))
    return models


def _members(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """Open up a list of ControlNets, which is new in each pipeline while its members are shared."""
    children = dict(module.named_children())
    if len(children) == 1 and not list(module.parameters(recurse=False)):
        ((attribute, members),) = children.items()
        if isinstance(members, nn.ModuleList) and all(isinstance(m, ModelMixin) for m in members):
            return {f"{name}.{attribute}.{i}".lstrip("."): m for i, m in enumerate(members)}
    return {name: module}


def adopt_model(name: str, model: nn.Module, options: Options, afresh: bool = False) -> ModelRunner:
    """Return `model`'s runner, new if it has none. `afresh` applies `options` to an old one."""
    runner = runner_of(model)
    if runner is None:
        offload_hooks.take_over(model)
        return ModelRunner(model, name, options, HuggingFaceLibrary())
    runner.sync_structure()
    if afresh:
        keeps_name = not name and model_state_of(model).pipelines
        runner.configure(options, runner.name if keeps_name else name)
    return runner


class PipelineState:
    """What an accelerated pipeline has that a plain one lacks."""

    def __init__(self, pipe: Any, options: Options) -> None:
        self._pipe = weakref.ref(pipe)
        self.options = options
        self.stats = Stats()
        self.is_parked = False
        self._offloading: Offload | None = None  # for the models that it is given later
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def pipe(self) -> Any:
        return self._pipe()

    @property
    def device(self) -> torch.device:
        assert isinstance(self.options.device, torch.device)
        return self.options.device

    def configure(self, options: Options) -> None:
        """Apply `options` to the pipeline and to all its models."""
        self.options = options
        self.adopt(afresh=True)

    def adopt(self, afresh: bool = False) -> dict[str, ModelRunner]:
        """Take on the models that the pipeline has now, all on its device. Return their runners."""
        pipe = self.pipe
        for name, value in pipe.components.items():
            if isinstance(value, nn.Module) and uncompiled(value) is not value:
                setattr(pipe, name, uncompiled(value))
        models, runners = models_of(pipe), {}
        for name, model in models.items():
            is_new = runner_of(model) is None
            runners[name] = adopt_model(name, model, self.options, afresh)
            if is_new:
                runners[name].executor.set_offload(self._offloading)
            model_state_of(model).pipelines.add(self)
        for model in set(self._models).difference(models.values()):
            model_state_of(model).pipelines.discard(self)
        self._models = weakref.WeakSet(models.values())
        self._agree_on_device(runners.values())
        return runners

    def _agree_on_device(self, runners: Collection[ModelRunner]) -> None:
        # `pipe.unet.to("cuda")`, or offloading it there, takes a pipeline off the CPU. Any other
        # difference is left by a pipeline on another device that shares the model.
        for runner in runners:
            is_selected = backend_class(self.device).is_selected_by_moving
            is_moved = not is_selected and runner.device != self.device
            if is_moved and set(model_state_of(runner.model).pipelines) == {self}:
                self.options = self.options.updated(device=runner.device)
        for runner in runners:
            runner.move_to(self.device)

    @forks.contextmanager
    def calling(self, own_bytes: int = 0) -> Iterator[tuple[CallScope, dict[str, ModelRunner]]]:
        """Hold the device for a call. `own_bytes` is what its own code may allocate there."""
        sharers = [each for model in self._models for each in model_state_of(model).pipelines]
        with contextlib.ExitStack() as held:
            # Always in one order: a shared model is about to move from its device to ours.
            for device in sorted({self.device, *(each.device for each in sharers)}, key=str):
                held.enter_context(manager_for(device).lock)
            runners = self.adopt()
            call = held.enter_context(call_scope(manager_for(self.device), self.stats, own_bytes))
            models = [runner.model for runner in runners.values()]
            self.is_parked, failed = False, True
            try:
                yield call, runners
                failed = False
            finally:
                for model in models:
                    model_state_of(model).casts.end_call(model, failed)

    def activate(self, device: torch.device) -> None:
        """Compute on `device`, and start copying the models there in the order of their use."""
        self.options, self.is_parked = self.options.updated(device=device), False
        sequence = (self.pipe.model_cpu_offload_seq or "").split("->")
        places = {name: place for place, name in enumerate(sequence)}
        runners = self.adopt()
        for name in sorted(runners, key=lambda name: places.get(name, 0)):
            model_methods.activate(runners[name].model, device)

    def park(self) -> None:
        """Free the device memory of the models that no active pipeline shares."""
        self.is_parked = True
        for runner in self.adopt().values():
            if all(each.is_parked for each in model_state_of(runner.model).pipelines):
                model_methods.park(runner.model)

    def offload(self, device: Any, kind: Offload, excluded: Collection[str] = ()) -> None:
        self.options = self.options.updated(device=model_methods.destination(self.device, device))
        self._offloading = kind
        for name, runner in self.adopt().items():
            if name.partition(".")[0] not in excluded:
                model_methods.offload(runner.model, self.device, kind)

    def stop_offloading(self) -> None:
        for runner in self.adopt().values():
            runner.executor.set_offload(None)
        self._offloading = None
