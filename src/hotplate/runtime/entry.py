"""Entering a component from outside: catching up with changes, and then running one pass.

Only autograd and export cannot use a pass, since they keep the weights that they have seen.
"""

import functools
import gc
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.parametrize import ParametrizationList

from hotplate.errors import BudgetError
from hotplate.hf import calibration, conventions
from hotplate.programs.failures import is_out_of_memory
from hotplate.runtime import bundled, held
from hotplate.runtime.calls import Call, boundary
from hotplate.runtime.context import Pass
from hotplate.runtime.fallbacks import Repairs, concessions_for
from hotplate.runtime.hooks import Gate
from hotplate.runtime.partition import REST
from hotplate.runtime.values import lent_to
from hotplate.torch_private import tensors_in
from hotplate.weights.group import WeightGroup

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

_AUTOGRAD = "gradients are being recorded; call it under torch.no_grad()"
_NOT_REPEATED = (
    "hotplate's layout or placement of weights may be the cause. The pass was not repeated, since "
    "hooks or custom code would have run twice; call again, and hotplate will work around it."
)
_REMEMBERED_PASSES = 256


@torch.compiler.disable(reason="hotplate has compiled this model already")  # type: ignore[untyped-decorator]
def enter(component: "ModelRunner", gate: Gate, args: Any, kwargs: Any) -> Any:
    if component.thread == threading.get_ident():
        return gate(*args, **kwargs)
    bundled.check(component.root)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return _run_plain(gate, args, kwargs, "it is being exported")
    if isinstance(gate.module, ParametrizationList):  # `layer.weight`, which belongs on the host
        with component.manager.lock:
            return _run_plain(gate, args, kwargs, "")
    reuse = component.reuse if gate.is_step and not torch.is_grad_enabled() else None
    try:
        if reuse and reuse.thread == threading.get_ident():
            return reuse(functools.partial(_enter, gate), args, kwargs)
        return _enter(gate, args, kwargs)
    finally:
        bundled.verify(component.root)


def _enter(gate: Gate, args: Any, given: Any) -> Any:
    component = gate.component
    kwargs, scale = (
        conventions.take_lora_scale(gate.module, given) if gate.is_step else (given, 1.0)
    )
    with component.manager.lock:
        if (graphs := component.graphs_for(gate)) is not None:
            with component.manager.device.current():
                graphs.launch_early(args, kwargs, conventions.switches())
        component.follow_changes()
    with boundary(component.manager) as call:
        component.follow_weights(component.checked_in is not call, held.are_due(component, call))
        component.follow_code(thoroughly=component.checked_in is not call or call.has_callback)
        held.prepare_pass(component)
        component.checked_in = call
        inspection = component.inspector.latest()
        if inspection.enables_gradients or _wants_gradients(component, args, kwargs):
            return _run_with_gradients(gate, args, given)
        if component.quantizer and not call.ledger and gate.is_step:
            calibration.before_module_call(component, args, kwargs)
        if component.adapters.unmerged or inspection.sees_arguments:
            kwargs = given  # peft must scale those itself
        if call.ledger and not gate.name:
            kwargs = conventions.without_key_value_cache(gate.module, kwargs)
        return _run_conceding(call, gate, args, kwargs, scale)


def _run_conceding(call: Call, gate: Gate, args: Any, kwargs: Any, scale: float) -> Any:
    """Run a pass, and give up an arrangement that the model's code turns out not to bear."""
    component = gate.component
    component.executor.adapt(component.adapters.adaptations(scale))
    if call.rehearser:
        return call.rehearser(gate, args, kwargs)
    earlier, possible = component.concessions, component.possible_concessions
    repairs = _repairs_for(gate, args, kwargs)
    try:
        component.thread = threading.get_ident()
        return Pass(call, gate, args, kwargs, repairs).run()
    except RuntimeError as error:
        if repairs or not (new := concessions_for(error) & possible):
            raise
        component.inspector.expire()
        if not component.inspector.current().is_stock:
            component.survived.clear()
            error.add_note(_NOT_REPEATED)
            raise
    finally:
        component.thread = None
        if repairs and repairs.needed:
            component.concede(earlier | repairs.needed)
    component.concede(earlier | new)
    try:
        return _run_conceding(call, gate, args, kwargs, scale)
    except BaseException:
        component.concede(earlier)  # so that was not the cause
        raise


def _repairs_for(gate: Gate, args: Any, kwargs: Any) -> Repairs | None:
    """A pass that must not be repeated is guarded, unless one like it has been run before."""
    component = gate.component
    if not component.possible_concessions or component.inspector.latest().is_stock:
        return None
    inspection = component.inspector.current()
    shapes = [tensor.shape for tensor in tensors_in((args, kwargs))]
    kind = (inspection.state.code, gate.name, gate.method, *kwargs, *shapes)
    if kind in component.survived and not inspection.is_unpredictable:
        return None
    if len(component.survived) > _REMEMBERED_PASSES:
        component.survived.clear()
    component.survived.add(kind)
    return Repairs(component.possible_concessions, component.device)


def _wants_gradients(component: "ModelRunner", args: Any, kwargs: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    groups = (*component.groups.values(), *component.adapters.groups)
    sources = (source for group in groups for source in group.sources)
    return any(tensor.requires_grad for tensor in (*tensors_in((args, kwargs)), *sources))


def _run_with_gradients(gate: Gate, args: Any, kwargs: Any) -> Any:
    """Autograd keeps all activations, whose size is unknown: idle models give way if they must."""
    component, manager = gate.component, gate.component.manager
    reached = [component.groups[REST], *component.orders.of(gate)]
    groups = [*(reached if gate.name else component.groups.values()), *component.adapters.groups]
    component.executor.adapt({})
    if not manager.device.is_host and component.inspector.current().is_stock:
        try:
            manager.make_room(sum(group.nbytes for group in groups), but=component.executor)
            return _run_on_copies(groups, gate, args, kwargs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # the failed pass's tensors hang on its frames
    manager.evict_idle()
    try:
        return _run_on_copies(groups, gate, args, kwargs)
    except RuntimeError as error:
        if manager.device.is_host or not is_out_of_memory(error):
            raise
    raise BudgetError(
        f"{component.device} has too little memory for {component.label} while gradients are "
        "recorded, which keeps all its weights and activations; call it under torch.no_grad()"
    )


def _run_on_copies(groups: list[WeightGroup], gate: Gate, args: Any, kwargs: Any) -> Any:
    device = gate.component.device
    try:
        for group in groups:
            group.refresh()
            group.bind([source.to(device) for source in group.sources])
        with lent_to(device, args, kwargs) as moved:
            return _run_plain(gate, moved[0], moved[1], _AUTOGRAD)
    finally:
        for group in groups:
            group.unbind()


def _run_plain(gate: Gate, args: Any, kwargs: Any, reason: str) -> Any:
    component = gate.component
    try:
        component.thread, component.plain_reason = threading.get_ident(), reason
        return gate.proceed(args, kwargs)
    finally:
        component.thread, component.plain_reason = None, ""
