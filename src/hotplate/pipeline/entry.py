"""Entering a component from outside: catching up with changes, and then running one pass.

Only autograd and export cannot use a pass, since they keep the weights that they have seen.
"""

import functools
import threading
from typing import TYPE_CHECKING, Any

import torch

from hotplate.pipeline import bundled, conventions
from hotplate.pipeline.calls import Call, boundary
from hotplate.pipeline.concessions import concessions_for
from hotplate.pipeline.gates import Gate
from hotplate.pipeline.passes import Pass
from hotplate.pipeline.quantizing import calibrating
from hotplate.pipeline.structure import REST
from hotplate.pipeline.values import on_device, tensors_in

if TYPE_CHECKING:
    from hotplate.pipeline.component import Component

_AUTOGRAD = "gradients are being recorded; call it under torch.no_grad()"


@torch.compiler.disable(reason="hotplate has compiled this model already")  # type: ignore[untyped-decorator]
def enter(component: "Component", gate: Gate, args: Any, kwargs: Any) -> Any:
    if component.thread == threading.get_ident():
        return gate(*args, **kwargs)
    bundled.check(component.root)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return _run_plain(gate, args, kwargs, "it is being exported")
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
        component.follow_weights(thoroughly=component.checked_in is not call)
        component.checked_in = call
        if torch.is_grad_enabled() and _wants_gradients(component, args, kwargs):
            return _run_with_gradients(gate, args, given)
        if component.quantizer and not call.ledger and gate.is_step:
            calibrating.before_module_call(component, args, kwargs)
        kwargs = given if component.adapters.unmerged else kwargs  # peft must scale those itself
        if call.ledger and not gate.name:
            kwargs = conventions.without_key_value_cache(gate.module, kwargs)
        return _run_conceding(call, gate, args, kwargs, scale)


def _run_conceding(call: Call, gate: Gate, args: Any, kwargs: Any, scale: float) -> Any:
    component = gate.component
    component.executor.adapt(component.adapters.adaptations(scale))
    earlier = component.concessions
    try:
        component.thread = threading.get_ident()
        return Pass(call, gate, args, kwargs).run()
    except RuntimeError as error:
        if not (new := concessions_for(error) - earlier):
            raise
    finally:
        component.thread = None
    component.concede(earlier | new)
    try:
        return _run_conceding(call, gate, args, kwargs, scale)
    except BaseException:
        component.concede(earlier)  # so that was not the cause
        raise


def _wants_gradients(component: "Component", args: Any, kwargs: Any) -> bool:
    units = (*component.units.values(), *component.adapters.units)
    sources = (source for unit in units for source in unit.sources)
    return any(tensor.requires_grad for tensor in (*tensors_in((args, kwargs)), *sources))


def _run_with_gradients(gate: Gate, args: Any, kwargs: Any) -> Any:
    component = gate.component
    reached = [component.units[REST], *component.orders.of(gate)]
    units = [*(reached if gate.name else component.units.values()), *component.adapters.units]
    component.executor.adapt({})
    try:
        for unit in units:
            unit.refresh()
            unit.bind([source.to(component.device) for source in unit.sources])
        return _run_plain(gate, *on_device(component.device, args, kwargs), _AUTOGRAD)
    finally:
        for unit in units:
            unit.unbind()


def _run_plain(gate: Gate, args: Any, kwargs: Any, reason: str) -> Any:
    component = gate.component
    try:
        component.thread, component.plain_reason = threading.get_ident(), reason
        return gate.proceed(args, kwargs)
    finally:
        component.thread, component.plain_reason = None, ""
