"""Building the programs of all of a pipeline's components in one round, before its first call.

Otherwise each component builds in its turn, with few cores busy, and beside the weights of those
before it. Whatever the dry run misses is still built in that way.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from hotplate.digests import digest
from hotplate.hf.dry_run import blanks, dry_run
from hotplate.hf.pipeline_state import PipelineState
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.code import library_code
from hotplate.programs.compile_pool import bytes_for_workers
from hotplate.programs.program_cache import BuildStats, ProgramCache, Request, Submit
from hotplate.programs.rewrites import autotunes
from hotplate.residency.manager import manager_for
from hotplate.runtime.calls import Call
from hotplate.runtime.fake_run import FakeRun, rehearse, requests_of
from hotplate.runtime.hooks import Gate
from hotplate.runtime.runner import ModelRunner
from hotplate.torch_private import tensors_in


def build_for(
    holder: PipelineState, call: Call, components: Mapping[str, ModelRunner], args: Any, kwargs: Any
) -> None:
    """Once for each architecture and cache, so that a warm start pays for no dry run."""
    libraries = {each.library for each in components.values() if each.library}
    libraries = {library for library in libraries if autotunes(library.device)}
    if not libraries:
        return
    pipe = holder.pipe
    groups = (group for each in components.values() for group in each.groups.values())
    # A unit's own record lags behind a cast, as that of fp16 SDXL's VAE does after every call.
    forms = [(len(u.places), [(t.dtype, t.shape) for t in u.payloads[:1]]) for u in groups]
    name = digest(type(pipe).__name__, forms)
    if not (cold := [library for library in libraries if library.is_new(name)]):
        return
    classes = (*pipe._plain_class.__mro__, *type(getattr(pipe, "scheduler", None)).__mro__)
    if not call.is_stock() or any(library_code(cls).patches for cls in classes):
        return  # the user's code must not run twice
    manager_for(holder.device).free_for_others(bytes_for_workers(), None)
    waiting, gpus = BuildStats(), {each.device for each in cold if each.device.type == "cuda"}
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

    def __init__(self, submitters: dict[ProgramCache, Submit]) -> None:
        self._submitters = submitters
        self._rehearsals: dict[Any, FakeRun] = {}
        self.passes: list[tuple[ModelRunner, ProgramCache, list[Request], BuildStats]] = []

    def __call__(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        component = gate.component
        key = gate, *kwargs, *((t.dtype, t.shape) for t in tensors_in((args, kwargs)))
        if key not in self._rehearsals:
            rehearsal = self._rehearsals[key] = rehearse(gate, args, kwargs)
            if (library := component.library) and library in self._submitters:
                # Traced now, while the pipeline's casts and modes are those of the real pass.
                requests, tally = requests_of(rehearsal, gate, args, kwargs), BuildStats()
                self.passes.append((component, library, requests, tally))
                self._submitters[library](requests, tally)
        if not self._rehearsals[key].is_complete:
            raise Uncompilable(f"{component.label} cannot be rehearsed")
        return blanks(self._rehearsals[key].output, component.device)
