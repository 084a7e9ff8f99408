"""The runner of one accelerated model. `ModelRunner.forward` is the path of every call."""

import functools
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from hotplate import forks
from hotplate.errors import BudgetError
from hotplate.lora.manager import LoraManager
from hotplate.options import Options
from hotplate.quantize.quantizer import BaseQuantizer
from hotplate.residency.backends import resolve_device
from hotplate.residency.executor import Executor
from hotplate.residency.manager import Manager
from hotplate.runtime import held_weights, hooks, origins, patches, prepare, reporting
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.autograd import AutogradContext, records_gradients
from hotplate.runtime.calls import CallScope, call_scope, current_call, freeing_the_device
from hotplate.runtime.context import ContextSlot, ForwardContext, PlainContext, replay_early
from hotplate.runtime.fallbacks import Fallback
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import ModelLibrary
from hotplate.runtime.partition import REST
from hotplate.runtime.retry import Retries
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.weights.group import WeightGroup


class _Unscaled(NamedTuple):
    """A step's keyword arguments without its LoRA scale, and that scale."""

    kwargs: dict[str, Any]
    scale: float


def runner_of(model: nn.Module) -> "ModelRunner | None":
    return vars(model).get(hooks.RUNNER)


class ModelRunner(patches.Attachment):
    """Runs one model, and follows what the user does to it between calls.

    It is attached to the model and not to a pipeline, so any pipeline that holds the model is
    right. Other code reads its attributes and calls its methods, but never assigns to it.
    """

    resources: Resources
    prepared: PreparedModel

    def __init__(
        self, model: nn.Module, name: str, options: Options, library: ModelLibrary
    ) -> None:
        self.name = name  # in the pipeline that adopted it, or "" for a lone module
        self.slot = ContextSlot(model, self.enter, hooks.owner_of(model))
        self.adapters = LoraManager()
        self.quantizer: BaseQuantizer | None = None
        self._model = weakref.ref(model, self._dissolve)
        self._synced_in: CallScope | None = None  # the latest call that has looked for every change
        with patches.undone_on_error(model):  # our methods on it would find no runner
            self._set_up(prepare.resources_for(model, options, library, None), groups={})
            vars(model)[hooks.RUNNER] = self
        forks.in_child(self, ModelRunner._abandon_forward)

    # The path of a call

    @torch.compiler.disable(reason="hotplate has compiled this model already")  # type: ignore[untyped-decorator]
    def enter(self, hook: hooks.Hook, args: Any, kwargs: Any) -> Any:
        """Take a call from outside the model to `forward`, through a step cache if it has one."""
        if self.slot.current():  # only Dynamo has sent it here
            return hook(*args, **kwargs)
        model = self.model
        invocation = hook.invocation(model, args, kwargs)
        origins.check(model)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._run_plainly(invocation, "it is being exported")
        if isinstance(invocation.module, ParametrizationList):  # `layer.weight`, read on the host
            with self.manager.lock:
                return self._run_plainly(invocation, "")
        call = current_call(self.manager)
        cache = call.step_caches.get(model) if call and invocation.is_step else None
        try:
            with freeing_the_device(self.manager):
                if cache is None or torch.is_grad_enabled():
                    return self.forward(invocation)
                return cache(functools.partial(self._forward_with, invocation), args, kwargs)
        finally:
            origins.verify(model)

    def forward(self, invocation: Invocation) -> Any:
        """Follow what the user has changed, and then run the model until an attempt succeeds."""
        unscaled = self._unscaled(invocation)
        with self.manager.lock:
            replay_early(invocation, unscaled.kwargs, self.prepared, self.resources)
            self.sync_structure()  # which may move the model to another device
        with call_scope(self.manager) as call:
            self._sync(call)  # edited weights, LoRA settings, new hooks
            with_gradients = self._records_gradients(invocation)
            if not with_gradients:
                self._calibrate(invocation, unscaled, call)
                if call.dry_run:  # the pipeline only asks what this forward would need
                    invocation = self._adapt(invocation, unscaled, call)
                    return call.dry_run(Estimator(invocation, self.prepared, self.resources))
            with Retries(invocation, self.prepared, self.resources) as retries:
                while True:
                    context = self._context(invocation, unscaled, call, retries, with_gradients)
                    try:
                        return context.run()  # plan memory; replay a graph or run the model
                    except (RuntimeError, BudgetError) as error:
                        if not retries.accept(error, context.planner):
                            raise
                    retries.clear_away(context.planner)
                    self._sync_decisions()
                    unscaled = self._unscaled(invocation)  # the attempt may have written to it

    def _forward_with(self, invocation: Invocation, args: Any, kwargs: Any) -> Any:
        return self.forward(invocation._replace(args=args, kwargs=kwargs))

    def _run_plainly(self, invocation: Invocation, reason: str) -> Any:
        reason = self.resources.eager_reason or reason
        return PlainContext(self.slot, invocation, self.prepared.blocks, reason).run()

    def _records_gradients(self, invocation: Invocation) -> bool:
        return self.resources.inspector.latest().enables_gradients or records_gradients(
            invocation, self.prepared.groups.values(), self.adapters.groups
        )

    def _unscaled(self, invocation: Invocation) -> _Unscaled:
        if not invocation.is_step:
            return _Unscaled(invocation.kwargs, 1.0)
        library = self.resources.library
        return _Unscaled(*library.take_lora_scale(invocation.model, invocation.kwargs))

    def _calibrate(self, invocation: Invocation, unscaled: _Unscaled, call: CallScope) -> None:
        """Calibrate a model that is called on its own. A pipeline does so as its call begins."""
        if self.quantizer and invocation.is_step and not call.is_pipeline_call:
            self.resources.library.calibrate(invocation.model, invocation.args, unscaled.kwargs)
            self._sync_decisions()

    def _context(
        self,
        invocation: Invocation,
        unscaled: _Unscaled,
        call: CallScope,
        retries: Retries,
        with_gradients: bool,
    ) -> ForwardContext | AutogradContext:
        """Return the context for the next attempt."""
        slot, resources = self.slot, self.resources
        if with_gradients:
            loras = self.adapters.groups
            return AutogradContext(slot, invocation, self.prepared, resources, retries, loras)
        held = held_weights.nbytes(self._groups_in_use())
        resources.notices.note("held", held_weights.note(held))
        invocation = self._adapt(invocation, unscaled, call)
        return ForwardContext(slot, invocation, self.prepared, resources, retries, call, held > 0)

    def _adapt(self, invocation: Invocation, unscaled: _Unscaled, call: CallScope) -> Invocation:
        """Merge the LoRAs at this call's scale, and return the call as the model is to get it."""
        library, model, kwargs = self.resources.library, invocation.model, unscaled.kwargs
        # peft must scale unmerged layers itself, and foreign code may look for the scale.
        if self.adapters.unmerged or self.resources.inspector.latest().sees_arguments:
            kwargs = invocation.kwargs
        if call.is_pipeline_call and not invocation.name:
            kwargs = library.without_unused_outputs(model, kwargs)
        self.executor.adapt(self.adapters.adaptations(unscaled.scale))
        return invocation._replace(kwargs=kwargs)

    # Following the user's changes

    def sync_structure(self) -> None:
        """Follow modules and weights that were replaced, compiled or given offloading hooks."""
        if not self.prepared.watch.changed():
            return self._sync_decisions()
        if offloading := self.resources.library.take_over_offloading(self.model):
            self.move_to(resolve_device(offloading[0]))
            self.executor.set_offload(offloading[1])
        return self._prepare_again()

    def _sync_decisions(self) -> None:
        """Follow our own decisions: a fallback that was taken, or layers that were quantized."""
        revision = self.quantizer.revision if self.quantizer else 0
        prepared, taken = self.prepared, self.resources.fallbacks.taken
        if prepared.fallbacks != taken or prepared.quantizer_revision != revision:
            self._prepare_again()

    def _sync(self, call: CallScope) -> None:
        """Follow weights, LoRAs and code. The slow checks run only if the user's code has."""
        is_first = self._synced_in is not call
        code_may_differ = is_first or call.has_callback
        hashes = is_first or held_weights.may_be_written(self._groups_in_use(), call)
        self._sync_weights(hashes, code_may_differ)
        self.resources.inspector.expire()
        if code_may_differ or self.adapters.layers:
            self._sync_code()
        self._synced_in = call

    def _sync_weights(self, hashes: bool = False, code_may_differ: bool = False) -> None:
        """Follow edits and the LoRAs' settings. `hashes` also finds writes that torch misses."""
        adapters = self.adapters
        if (adapters.follow_settings() or code_may_differ) and adapters.insides_changed():
            self._prepare_again()
        self.executor.refresh(thoroughly=hashes)
        for factors in adapters.active_groups if hashes else ():
            factors.refresh(thoroughly=True)

    def _sync_code(self) -> None:
        """Give up channels-last maps and merged LoRAs where hooks or custom code could tell."""
        inspection, layers = self.resources.inspector.current(), self.adapters.all_layers
        if inspection.depends_on_layout:
            self.resources.fallbacks.take(self.prepared.possible_fallbacks & {Fallback.LAYOUT})
        obstacle = inspection.obstacle_to_merging(layers) if layers else ""
        if obstacle != self.adapters.obstacle:
            self.adapters.obstacle = obstacle
            self._prepare_again()
        elif inspection.depends_on_layout:
            self._sync_decisions()

    def _groups_in_use(self) -> tuple[WeightGroup, ...]:
        return *self.prepared.groups.values(), *self.adapters.active_groups

    # Preparing

    def _set_up(self, resources: Resources, groups: dict[str, WeightGroup]) -> None:
        with resources.manager.lock:
            self.resources = resources
            if self.quantizer or resources.options.quantize:
                groups = {}  # they hold what the earlier settings made of the weights
            self.quantizer = prepare.quantizer_for(self.model, self.name, resources)
            self._prepare(groups, None)
            resources.manager.add(resources.executor)

    def _prepare_again(self) -> None:
        self._prepare(self.prepared.groups, self.prepared)

    def _prepare(self, groups: dict[str, WeightGroup], earlier: PreparedModel | None) -> None:
        self.prepared = prepare.prepare_model(
            self.slot, self.resources, self.adapters, self.quantizer, groups, earlier
        )

    # What the user can ask for

    def configure(self, options: Options, name: str | None = None) -> None:
        """Apply `options`, whose device is resolved, and read the weights afresh."""
        earlier, kept = self.resources, (self.name, self.quantizer)
        try:
            self.name = self.name if name is None else name
            self._leave_device(options.device)
            resources = prepare.resources_for(self.model, options, earlier.library, earlier)
            self._set_up(resources, self.prepared.groups)
            self.executor.set_offload(earlier.executor.offload)
        except BaseException:  # the model goes on as it was, and under its budget
            self.manager.remove(self.executor)
            with earlier.manager.lock:
                self.resources, (self.name, self.quantizer) = earlier, kept
                self._prepare_again()
                earlier.manager.add(earlier.executor)
            raise

    def _leave_device(self, destination: object) -> None:
        """Drop the device copies, and take the model out of its device's budget."""
        earlier = self.resources
        with earlier.manager.lock:
            if destination != earlier.device:
                earlier.executor.park()
            earlier.executor.forget_copies()
            earlier.manager.remove(earlier.executor)

    def move_to(self, device: torch.device) -> None:
        """Compute on `device` from now on. Nothing is copied yet."""
        if device != self.device:
            self.configure(self.options.updated(device=device))

    def preload(self) -> None:
        """Start copying the weights to the device, if they fit beside what is there."""
        with self.manager.lock, self.resources.backend.current():
            self._sync_between_calls()
            executor = self.executor
            self.manager.preload(executor, [executor.rest, *(executor.order or executor.groups)])

    def park(self) -> None:
        """Free the device memory that the weights take."""
        with self.manager.lock:
            self.sync_structure()
            self.manager.park(self.executor)

    def min_weight_bytes(self) -> int:
        """Return the bytes of weights that must be on the device at once, LoRAs included."""
        self._sync_between_calls()
        blocks = [group for name, group in self.groups.items() if name != REST]
        return self.executor.weight_sizes(blocks).min_bytes

    def _sync_between_calls(self) -> None:
        self.sync_structure()
        self._sync_weights()
        self.merge_loras()

    def merge_loras(self) -> None:
        """Take up the active LoRAs now, which frees what removed ones held on the device."""
        self.executor.adapt(self.adapters.adaptations())

    def summary(self) -> reporting.ModelSummary:
        """Return this model's part of a report."""
        return reporting.summarize(
            self.model, self.prepared, self.resources, self.adapters.unmerged, self.quantizer
        )

    # Shorthands

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    @property
    def options(self) -> Options:
        return self.resources.options

    @property
    def device(self) -> torch.device:
        return self.resources.device

    @property
    def manager(self) -> Manager:
        return self.resources.manager

    @property
    def executor(self) -> Executor:
        return self.resources.executor

    @property
    def groups(self) -> dict[str, WeightGroup]:
        return self.prepared.groups

    # The end of a model, and of a thread

    def _dissolve(self, _: object) -> None:
        """Break the cycles through our hooks, so that a dropped model is freed at once."""
        self.slot.enter = hooks.run_unhooked
        hooked = self.prepared.structure.modules.values() if "prepared" in vars(self) else ()
        for module in (*hooked, *self.adapters.layers.values()):
            if hooks.owner_of(module) is self.slot:
                patches.remove(module)
        if "resources" in vars(self):
            self.resources.inspector.reset({})
        vars(self).clear()

    def _abandon_forward(self) -> None:
        """After a fork, leave the forward of a thread that the child lacks."""
        context = self.slot.context if vars(self) else None  # a dissolved runner is empty
        if context is not None and context.thread != threading.get_ident():
            self.slot.context = None
            if self.manager.lock.survives:
                for group in (*self.groups.values(), *self.adapters.groups):
                    group.unbind()
