"""Building the programs of all of a pipeline's models in one round, before its first call.

Otherwise each model builds in its turn, with few cores busy, and beside the weights of those before
it. Whatever the dry run misses is still built in that way.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import nn

from hotplate.digests import digest
from hotplate.hf.dry_run import blank_output, dry_run
from hotplate.hf.pipeline_state import PipelineState
from hotplate.programs.builder import Submit
from hotplate.programs.compile_pool import bytes_for_workers
from hotplate.programs.effects import RandomStates
from hotplate.programs.program import BuildStats, Request
from hotplate.programs.program_cache import ProgramCache
from hotplate.programs.rewrites import autotunes
from hotplate.programs.scan.libraries import library_code
from hotplate.residency.manager import manager_for
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.calls import CallScope
from hotplate.runtime.fake_run import FakeRun
from hotplate.runtime.runner import ModelRunner
from hotplate.torch_private import tensors_in


def build_for(
    state: PipelineState, call: CallScope, runners: Collection[ModelRunner], args: Any, kwargs: Any
) -> None:
    """Build once for each architecture and cache, so that a warm start pays for no dry run."""
    blocking = (runner.resources for runner in runners if not runner.resources.background)
    caches = {resources.programs for resources in blocking if resources.programs}
    caches = {programs for programs in caches if autotunes(programs.device)}
    if not caches:
        return
    pipe = state.pipe
    groups = (group for runner in runners for group in runner.groups.values())
    # A group's own record lags behind a cast, as that of fp16 SDXL's VAE does after every call.
    forms = [(len(g.places), [(t.dtype, t.shape) for t in g.payloads[:1]]) for g in groups]
    name = digest(type(pipe).__name__, forms)
    if not (cold := [programs for programs in caches if programs.needs_precompile(name)]):
        return
    classes = (*pipe._plain_class.__mro__, *type(getattr(pipe, "scheduler", None)).__mro__)
    if not call.is_stock() or any(library_code(cls).patches for cls in classes):
        return  # the user's code must not run twice
    manager_for(state.device).free_for_others(bytes_for_workers(), None)
    waiting = BuildStats()
    with contextlib.ExitStack() as rounds:
        submitter = _Submitter(
            {each: rounds.enter_context(each.building(waiting)) for each in cold}
        )
        # A few pipelines draw from the global generators whatever they are given.
        rounds.callback(RandomStates(state.device).restore)
        # Blanks can upset a pipeline, and bad arguments are for the real call to refuse.
        with contextlib.suppress(Exception), state.calling():
            dry_run(pipe, call, submitter, args, kwargs)
    stats_of = {runner.model: runner.resources.stats for runner in runners}
    for model, programs, requests, builds in submitter.submitted:
        for request in requests:
            programs.find(request, builds)  # it counts as used, and so goes into a bundle
        builds.build_seconds = waiting.build_seconds / len(submitter.submitted)
        for stats in filter(None, (stats_of.get(model), state.stats)):
            stats.add_builds(builds)
        programs.mark_precompiled(name)


class _Submitter:
    """Stands in for each forward of the dry run, and submits the builds that it needs."""

    def __init__(self, submitters: dict[ProgramCache, Submit]) -> None:
        self._submitters = submitters
        self._runs: dict[Any, FakeRun] = {}
        self.submitted: list[tuple[nn.Module, ProgramCache, list[Request], BuildStats]] = []

    def __call__(self, estimator: Estimator) -> Any:
        invocation, programs = estimator.invocation, estimator.resources.programs
        forms = ((t.dtype, t.shape) for t in tensors_in((invocation.args, invocation.kwargs)))
        key = invocation.module, invocation.method, *invocation.kwargs, *forms
        if key not in self._runs:
            self._runs[key] = estimator.fake_run()
            if programs and programs in self._submitters:
                # Traced now, while the pipeline's casts and modes are those of the real forward.
                requests, builds = estimator.requests(), BuildStats()
                self.submitted.append((invocation.model, programs, requests, builds))
                self._submitters[programs](requests, builds)
        return blank_output(self._runs[key], estimator.resources.device)
