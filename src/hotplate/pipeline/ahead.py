"""Building the programs of all of a pipeline's components in one round, before its first call.

Otherwise each component builds in its turn, with few cores busy, and beside the weights of those
before it. Whatever the dry run misses is still built in that way.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from hotplate.digests import digest
from hotplate.pipeline.calls import Call
from hotplate.pipeline.component import Component
from hotplate.pipeline.dry_run import blanks, dry_run
from hotplate.pipeline.gates import Gate
from hotplate.pipeline.holder import Holder
from hotplate.pipeline.rehearsal import Rehearsal, rehearse, requests_of
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.code import library_code
from hotplate.programs.library import Library, Request, Submit, Tally
from hotplate.programs.rewrites import holds_trials
from hotplate.programs.workers import bytes_for_workers
from hotplate.residency.manager import manager_for
from hotplate.torch_private import tensors_in


def build_for(
    holder: Holder, call: Call, components: Mapping[str, Component], args: Any, kwargs: Any
) -> None:
    """Once for each architecture and cache, so that a warm start pays for no dry run."""
    libraries = {each.library for each in components.values() if each.library}
    libraries = {library for library in libraries if holds_trials(library.device)}
    if not libraries:
        return
    pipe = holder.pipe
    units = (unit for each in components.values() for unit in each.units.values())
    # A unit's own record lags behind a cast, as that of fp16 SDXL's VAE does after every call.
    forms = [(len(u.places), [(t.dtype, t.shape) for t in u.payloads[:1]]) for u in units]
    name = digest(type(pipe).__name__, forms)
    if not (cold := [library for library in libraries if library.is_new(name)]):
        return
    classes = (*pipe._plain_class.__mro__, *type(getattr(pipe, "scheduler", None)).__mro__)
    if not call.is_stock() or any(library_code(cls).patches for cls in classes):
        return  # the user's code must not run twice
    manager_for(holder.device).free_for_others(bytes_for_workers(), None)
    waiting, gpus = Tally(), {each.device for each in cold if each.device.type == "cuda"}
    with contextlib.ExitStack() as rounds:
        rehearser = _Rehearser(
            {each: rounds.enter_context(each.building(waiting)) for each in cold}
        )
        try:
            call.rehearser = rehearser
            # A few pipelines draw from the global generators whatever they are given. Blanks can
            # upset a pipeline, and bad arguments are for the real call to refuse.
            with torch.random.fork_rng(gpus), contextlib.suppress(Exception), holder.calling():
                dry_run(pipe, args, kwargs)
        finally:
            call.rehearser = None
    for component, library, requests, tally in rehearser.passes:
        for request in requests:
            library.find(request, tally)  # it counts as used, and so goes into a bundle
        tally.build_seconds = waiting.build_seconds / len(rehearser.passes)
        component.credit(call, tally)
        library.remember(name)


class _Rehearser:
    """Stands in for each pass of the dry run."""

    def __init__(self, submitters: dict[Library, Submit]) -> None:
        self._submitters = submitters
        self._rehearsals: dict[Any, Rehearsal] = {}
        self.passes: list[tuple[Component, Library, list[Request], Tally]] = []

    def __call__(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        component = gate.component
        key = gate, *kwargs, *((t.dtype, t.shape) for t in tensors_in((args, kwargs)))
        if key not in self._rehearsals:
            rehearsal = self._rehearsals[key] = rehearse(gate, args, kwargs)
            if (library := component.library) and library in self._submitters:
                # Traced now, while the pipeline's casts and modes are those of the real pass.
                requests, tally = requests_of(rehearsal, gate, args, kwargs), Tally()
                self.passes.append((component, library, requests, tally))
                self._submitters[library](requests, tally)
        if not self._rehearsals[key].is_complete:
            raise Uncompilable(f"{component.label} cannot be rehearsed")
        return blanks(self._rehearsals[key].output, component.device)
