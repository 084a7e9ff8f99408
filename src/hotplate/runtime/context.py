"""The state of one forward, and the slot through which the hooks on a model find it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hotplate.programs import cpu_graph
from hotplate.programs.block import BlockRunner
from hotplate.programs.failures import Uncompilable
from hotplate.programs.graphs import Graphs
from hotplate.programs.program import PENDING, BuildStats, Program, Request
from hotplate.programs.shadow import refuse_in_fake_mode
from hotplate.programs.state import State
from hotplate.residency.executor import Executor
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.activations.planner import ActivationPlanner
from hotplate.runtime.blocks.between import HARMLESS_REASONS
from hotplate.runtime.blocks.block import Block
from hotplate.runtime.calls import CallScope
from hotplate.runtime.fallbacks import Fallback
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import Role
from hotplate.runtime.op_retry import OperationRetry
from hotplate.runtime.retry import Retries
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.runtime.values import contiguous, lent_to, restore_layout
from hotplate.step_cache import skips
from hotplate.step_cache.skips import Skips
from hotplate.torch_private import FORWARD_HOOKS
from hotplate.weights.derived import DerivedWeights
from hotplate.weights.group import WeightGroup

_PRE_HOOKS, _HOOKS = FORWARD_HOOKS
_AS_IT_IS = contextlib.nullcontext()


class ContextSlot:
    """All that the hooks on a model know of its runner: the running forward, and a way in."""

    def __init__(
        self,
        model: nn.Module,
        enter: Callable[[Any, Any, Any], Any],
        lender: "ContextSlot | None",
    ) -> None:
        self.model = weakref.ref(model)
        self.enter = enter  # given a hook and its arguments, it runs a forward
        self.lender = lender  # of a larger accelerated model that this one is a part of
        self.context: ForwardContext | PlainContext | None = None

    def current(self) -> "ForwardContext | PlainContext | None":
        """Return the context that this thread is inside, or None if it must `enter`."""
        if torch.compiler.is_dynamo_compiling():
            return None  # `enter` is where Dynamo stops tracing
        refuse_in_fake_mode()
        context = self.context
        return context if context is not None and context.thread == threading.get_ident() else None


class PlainContext:
    """A call that runs the model's own code on the weights that it has, as an export needs."""

    def __init__(
        self,
        slot: ContextSlot,
        invocation: Invocation,
        blocks: Mapping[str, Block],
        eager_reason: str,
    ) -> None:
        self._slot, self._invocation = slot, invocation
        self.blocks, self.eager_reason = blocks, eager_reason
        self.thread = threading.get_ident()

    def run(self) -> Any:
        try:
            self._slot.context = self
            return self._run_model(self._invocation.args, self._invocation.kwargs)
        finally:
            self._slot.context = None

    def _run_model(self, args: Any, kwargs: Any) -> Any:
        return self._invocation.run(*args, **kwargs)


class ForwardContext:
    """One attempt at a forward, with weights on the device and blocks as programs.

    All state of the attempt is here. Hooks ask it for weights, and blocks for programs.
    """

    def __init__(
        self,
        slot: ContextSlot,
        invocation: Invocation,
        prepared: PreparedModel,
        resources: Resources,
        retries: Retries,
        call: CallScope,
        user_holds_weights: bool,
    ) -> None:
        self.invocation, self.prepared, self.resources = invocation, prepared, resources
        self._slot, self._retries, self._call = slot, retries, call
        self._user_holds_weights = user_holds_weights
        library, estimator = resources.library, Estimator(invocation, prepared, resources)
        self._variant = retries.begin(invocation, prepared, estimator.variants())
        self.planner = ActivationPlanner(estimator, retries.oom_count, call.stop_building)
        pipelines = [call.stats] if call.stats else library.pipeline_stats(invocation.model)
        self._stats = [resources.stats, *pipelines]
        self._turns_maps = Fallback.LAYOUT in prepared.possible_fallbacks
        self._op_retry: OperationRetry | None = None
        self._has_built = self._lacks_programs = False
        # What hooks and blocks read.
        self.thread = threading.get_ident()
        self.blocks, self.group_of = prepared.blocks, prepared.group_of
        self.library, self.eager_reason = library, resources.eager_reason
        self.has_step_cache = library.has_step_cache(invocation.model)
        self.skips: Skips | None = None  # set if a step cache asks for it

    # Running

    def run(self) -> Any:
        """Plan the device's memory, and then replay a graph or run the model."""
        invocation, resources = self.invocation, self.resources
        if resources.background:
            resources.background.before_forward()
        with self._variant.applied_to(invocation.module):
            self.planner.plan()
            try:
                with contextlib.ExitStack() as stack:
                    args, kwargs = self._activate(stack)
                    if (graphs := self._graphs()) is None:
                        result = self._run_model(*args, **kwargs)
                    else:
                        result = graphs.run(
                            invocation.module,
                            self._run_model,
                            args,
                            kwargs,
                            resources.library.switches(),
                            self._may_capture,
                            self._call,
                        )
                    stack.close()  # an interrupt just as the `with` ends would skip its exit
            finally:
                # Not in a function, whose entry Ctrl-C could strike. This thread's next call would
                # then run inside this context, and follow no change.
                self._slot.context = self.skips = None
                if self._op_retry:
                    resources.fallbacks.take(self._op_retry.needed)
            peak_bytes = self.planner.finish(result)
        for stats in self._stats:
            stats.add_peak(peak_bytes)
        resources.notices.note(invocation.method, self._variant.note)
        return result

    def _activate(self, stack: contextlib.ExitStack) -> tuple[Any, Any]:
        """Enter all that holds while the model runs, and return its arguments on the device."""
        invocation, resources, inspector = self.invocation, self.resources, self.resources.inspector
        runs_other_code = not (self._user_holds_weights and inspector.current().is_stock)
        leaks_weights = inspector.latest().leaks_weights
        self._op_retry = self._retries.operation_retry(self.planner)
        self._slot.context = self
        if self._op_retry:
            stack.enter_context(self._op_retry)
        stack.enter_context(resources.executor.running_a_pass(runs_other_code, leaks_weights))
        stack.enter_context(_without_autocast_cache())
        return stack.enter_context(lent_to(resources.device, invocation.args, invocation.kwargs))

    def _run_model(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own code. This is what a graph captures."""
        invocation, prepared, rest = self.invocation, self.prepared, self.resources.executor.rest
        self.skips = skips.read(kwargs)
        kwargs.pop(skips.KEYWORD, None)
        if prepared.is_convolutional and args and getattr(args[0], "ndim", 0) == 4:
            args = self.resources.backend.conv_input(args[0]), *args[1:]
        self.acquire(rest)
        if invocation.method == "__call__":
            self.show_to_hooks(invocation.module, (args, kwargs))
        result = invocation.run(*args, **kwargs)
        self.release(rest)
        if prepared.channels_last and not self._feeds_the_denoiser():
            result = contiguous(result)
        if self._op_retry:
            self._op_retry.stop_making_room()
        return self.skips.attach(result) if self.skips else result

    def _feeds_the_denoiser(self) -> bool:
        is_control = self.resources.role is Role.CONTROL and not self.invocation.name
        return is_control and self._call.is_pipeline_call

    # Graphs

    def _graphs(self) -> Graphs | None:
        """Return the model's graphs, if this forward may replay or capture one."""
        for block in self.prepared.scaled_blocks:  # a replay would not call them
            block.follow_scales()
        graphs = _graphs_for(self.invocation, self.prepared, self.resources)
        if graphs is not None and not self.resources.executor.has_current_copies:
            graphs.expect_other_weights()
            return None
        return graphs

    def _may_capture(self) -> bool:
        resources = self.resources
        reasons = {block.reason for block in self.blocks.values()}
        if not resources.executor.is_replayable or reasons - {None, "", *HARMLESS_REASONS}:
            return False
        if self._lacks_programs:  # a graph would go on running those blocks eagerly
            return False
        if self._retries.unproven:  # not in this forward; if in none, `Graphs` goes on to say why
            return resources.inspector.current().is_unpredictable
        assert resources.graphs is not None
        graphs_so_far = resources.graphs.device_graphs
        return resources.manager.has_room_for_graph(resources.executor, graphs_so_far)

    # For hooks

    def acquire(self, group: WeightGroup) -> None:
        """Bind the device copies of `group`'s weights, and prefetch the next ones."""
        self._move(self.planner.acquire, Executor.fetch, group)

    def release(self, group: WeightGroup) -> None:
        self._move(self.resources.executor.release, Executor.put_back, group)

    def _move(
        self, move: Callable[[WeightGroup], None], replayed: Callable[..., Any], group: WeightGroup
    ) -> None:
        """Call `move`. A CPU graph records `replayed` for it, so that pages still come and go."""
        executor, recording = self.resources.executor, cpu_graph.current_recording()
        if recording and executor.moves_pages:
            recording.add_step(replayed, weakref.proxy(executor), group)  # which holds the graphs
        with cpu_graph.paused() if recording and executor.moves_pages else _AS_IT_IS:
            if self._op_retry:
                self._op_retry.run(move, (group,), {})
            else:
                move(group)

    def show_to_hooks(self, module: nn.Module, value: Any) -> bool:
        """Give the feature maps in `value` their plain layout, and return True, if hooks see them.

        The layout decides whether a hook's `reshape` copies, and so where its writes go.
        """
        if not self._turns_maps or not (vars(module)[_PRE_HOOKS] or vars(module)[_HOOKS]):
            return False
        restore_layout(value, but=(self.invocation.args, self.invocation.kwargs))
        return True

    # For blocks

    def launch(
        self, name: str, runner: BlockRunner, args: Any, kwargs: Any, state: State | None = None
    ) -> Any:
        """Run the program that `runner`'s guards choose for the block `name`."""
        runner.derived = self.derived(name)
        with cpu_graph.paused():
            state = state or runner.state(self.library.is_inert)
            given = (state, args, kwargs, self.library.switches(), self._obtain)
            try:
                if self._op_retry:
                    return self._op_retry.run(runner.run, given, {})
                return runner.run(*given)
            except Uncompilable as error:
                self._lacks_programs |= str(error) == PENDING
                raise

    def derived(self, name: str) -> DerivedWeights | None:
        """Return what keeps the derived forms of a block's weights, if the device has any."""
        executor = self.resources.executor
        return executor.derived(self.group_of.get(name, executor.rest))

    def _obtain(self, request: Request) -> Program:
        """Find or build a program. The first miss builds all that the forward lacks at once."""
        programs, builds = self.resources.programs, BuildStats()
        assert programs is not None
        try:
            if self.resources.background and not self._call.finds_all_programs:
                return self.resources.background.queue.obtain(request, builds, self._stats)
            program = programs.find(request, builds)
            if program is None or (self._call.finds_all_programs and not self._has_built):
                self._call.building.add(programs)
                with self.planner.lending_to_builds():
                    if program is None:
                        programs.start_worker()
                    coming = [] if self._has_built else self.planner.estimator.requests()
                    programs.build([request, *coming], builds)
                self._has_built = True
                program = programs.find(request, builds)
        finally:
            for stats in self._stats:
                stats.add_builds(builds)
        assert program is not None
        return program


def replay_early(
    invocation: Invocation, kwargs: dict[str, Any], prepared: PreparedModel, resources: Resources
) -> None:
    """Start a graph's replay, so that the device works while the host looks for changes.

    `kwargs` are those of `invocation`, without a LoRA scale.
    """
    graphs = _graphs_for(invocation, prepared, resources)
    if graphs is not None and graphs.device_graphs:
        with resources.backend.current():
            graphs.launch_early(invocation.args, kwargs, resources.library.switches())


def _graphs_for(
    invocation: Invocation, prepared: PreparedModel, resources: Resources
) -> Graphs | None:
    """Return the graphs that may serve `invocation`. They need weights that stay where they are."""
    weights_move = resources.executor.offload or prepared.borrows
    return resources.graphs if invocation.is_step and not weights_move else None


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Keep autocast from holding on to its casts of weights until its `with` ends.

    Those of streamed weights would pile up, and a graph would go on reading them once freed.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
