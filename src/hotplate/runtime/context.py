"""One pass through a component, with its weights on the device and its blocks as programs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hotplate.errors import BudgetError
from hotplate.hf import conventions, tiling
from hotplate.hf.dry_run import blanks
from hotplate.programs.program_cache import BuildStats, Program, Request
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.activations.planner import Room
from hotplate.runtime.blocks.joints import HARMLESS
from hotplate.runtime.calls import Call
from hotplate.runtime.fake_run import requests_of
from hotplate.runtime.fallbacks import Repairs
from hotplate.runtime.hooks import Gate
from hotplate.runtime.retry import Unrepeatable
from hotplate.runtime.values import contiguous, lent_to
from hotplate.step_cache import skips


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Autocast keeps its casts of weights until its `with` ends.

    Those of streamed weights would pile up, and a graph would go on reading them once freed.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class Pass:
    room: Room

    def __init__(
        self, call: Call, gate: Gate, args: Any, kwargs: Any, repairs: Repairs | None
    ) -> None:
        self._repairs = repairs
        self.call, self.gate, self.args, self.kwargs = call, gate, args, kwargs
        self.component = gate.component
        self.manager, self.executor = self.component.manager, self.component.executor
        self.branch: skips.Skips | None = None
        self.has_step_cache = conventions.has_step_cache(self.component.root)
        self._has_built = False

    def run(self) -> Any:
        """Only when streaming every weight leaves too little room does a VAE work in pieces."""
        module, given = self.gate.module, (self.gate, self.args, self.kwargs)
        forms = tiling.forms(module, self.gate.method, lambda: Estimator(*given).beyond_budget())
        errors = []
        for note, settings in forms:
            self.room = Room(*given, self.call)
            try:
                with tiling.applied(module, settings):
                    if self.call.needs is not None:
                        raise self.room.shortage()
                    result = self.room.run(self._compute, is_untried=bool(self._repairs))
            except Unrepeatable:
                raise
            except BudgetError as error:
                errors.append(error.with_traceback(None))
                continue
            self.component.record_peak(self.call, self.room.peak_bytes)
            self.component.notices.note(self.gate.method, note)
            return result
        least = min(errors, key=lambda error: error.needed)
        if self.call.needs is None or not self.room.estimator.rehearsal().is_complete:
            raise least
        # A dry run goes on with blanks, to find the budget that the whole pipeline call needs.
        self.call.needs.append(least.needed)
        return blanks(self.room.estimator.rehearsal().output, self.component.device)

    def _compute(self) -> Any:
        component, gate = self.component, self.gate
        try:
            component.current = self
            with (
                self.executor.running_a_pass(),
                _without_autocast_cache(),
                lent_to(component.device, self.args, self.kwargs) as (args, kwargs),
            ):
                for block in component.scaled_blocks:  # a graph would not call them
                    block.follow_scales()
                graphs = component.graphs_for(gate)
                if graphs is not None and self.executor.has_current_copies:
                    switches = conventions.switches()
                    return graphs.run(
                        gate.module,
                        self._forward,
                        args,
                        kwargs,
                        switches,
                        self._may_capture,
                        self.call,
                    )
                if graphs is not None:
                    graphs.expect_other_weights()
                return self._forward(*args, **kwargs)
        finally:
            component.current = None

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        rest = self.executor.rest
        self.branch = skips.read(kwargs)
        kwargs.pop(skips.KEYWORD, None)
        if self.component.convolves_on_host and args and getattr(args[0], "ndim", 0) == 4:
            # On a CPU the input decides the layout of every convolution outside the programs.
            args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
        self.room.acquire(rest)
        with self._repairs or contextlib.nullcontext():
            result = self.gate(*args, **kwargs)
        self.room.release(rest)
        is_handed_on = self.call.ledger and conventions.feeds_the_denoiser(self.gate.module)
        if self.component.channels_last and not is_handed_on:
            result = contiguous(result)
        self.room.rescue.stop()  # a capture may follow, in which no weight may move
        return self.branch.attach(result) if self.branch else result

    def _may_capture(self) -> bool:
        reasons = {block.reason for block in self.component.blocks.values()}
        if not self.executor.is_settled or reasons - {None, "", *HARMLESS}:
            return False
        if self._repairs:  # not in this pass; if in none, `Graphs` goes on to say why
            return self.component.inspector.current().is_unpredictable
        if self.manager.device.is_host:
            return True
        # Each graph keeps its own activations for as long as it lives.
        memory = self.manager.reading()
        each = self.executor.reserve or (memory.total // 16 if memory else 0)
        return self.manager.spare_bytes(memory) >= (2 + self.component.graph_count) * each

    def obtain(self, request: Request) -> Program:
        """On the first miss, build everything that the whole pass lacks, all at once."""
        library, tally = self.component.library, BuildStats()
        assert library is not None
        try:
            program = library.find(request, tally)
            if program is None:
                self.call.libraries.add(library)
                with self.room.building():
                    library.prepare()
                    library.build([request, *([] if self._has_built else self._coming())], tally)
                self._has_built = True
                program = library.find(request, tally)
        finally:
            self.component.credit(self.call, tally)
        assert program is not None
        return program

    def _coming(self) -> list[Request]:
        return requests_of(self.room.estimator.rehearsal(), self.gate, self.args, self.kwargs)
