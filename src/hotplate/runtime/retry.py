"""Deciding whether a forward that failed is run again, and what changes before it is.

| Failure                              | Before the next attempt                  |
|--------------------------------------|------------------------------------------|
| The device ran out of memory         | More weights leave the device            |
| The budget cannot hold the forward   | The next variant, such as a sliced VAE   |
| The model's code rejects our layout  | A fallback is taken                      |

Every repeat starts from the same arguments and random generators. A forward whose effects cannot
be undone is never repeated. It runs under an `OperationRetry` instead.
"""

from collections.abc import Hashable, Sequence
from typing import Self

from hotplate.errors import BudgetError
from hotplate.programs.failures import is_surely_out_of_memory
from hotplate.runtime import background
from hotplate.runtime.activations.planner import ActivationPlanner, AutogradPlanner
from hotplate.runtime.fallbacks import Fallback, fallbacks_for
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import Variant
from hotplate.runtime.op_retry import OperationRetry
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.runtime.values import RewindPoint
from hotplate.torch_private import tensors_in

_Planner = ActivationPlanner | AutogradPlanner

_OUT_OF_MEMORY = (
    "{} ran out of memory, and the forward cannot be repeated: its hooks, step cache or custom "
    "code would act twice. Call again, and hotplate will make more room"
)
_NEEDS_A_FALLBACK = (
    "hotplate's layout or placement of weights may be the cause. The forward was not repeated, "
    "since hooks or custom code would have run twice; call again, and hotplate will work around it."
)


class Retries:
    """Decides how each attempt at one forward runs, and whether another follows it.

    Make it before the first attempt, and run all of them inside its `with`.
    """

    def __init__(
        self, invocation: Invocation, prepared: PreparedModel, resources: Resources
    ) -> None:
        self._module, self._device = invocation.module, resources.device
        self._inspector, self._fallbacks = resources.inspector, resources.fallbacks
        self._manager = resources.manager
        self._may_run_out = resources.backend.counts_activations
        self._start: RewindPoint | None = None
        # A step that nothing could cure need not pay for saving the generators.
        if self._may_run_out or prepared.possible_fallbacks or not invocation.is_step:
            self._start = RewindPoint(invocation.args, invocation.kwargs, resources.device)
        # An object such as a key-value cache cannot be rewound.
        self._has_plain_arguments = self._start is not None and self._start.is_complete
        self._too_small: list[BudgetError] = []  # one for each variant that has failed
        self._tentative: frozenset[Fallback] = frozenset()
        self._is_short = False
        self.oom_count = 0  # how often memory has run out under the current variant
        # `begin` sets these. An attempt with gradients has neither variants nor fallbacks.
        self._variant_count = 1
        self._possible: frozenset[Fallback] = frozenset()
        self.unproven: Hashable | None = None  # its kind, if operations are watched for fallbacks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:  # so those fallbacks were no cure
            self._fallbacks.withdraw(self._tentative)
        elif self.unproven:
            self._fallbacks.prove(self.unproven)

    # Before an attempt

    def begin(
        self, invocation: Invocation, prepared: PreparedModel, variants: Sequence[Variant]
    ) -> Variant:
        """Begin an attempt without gradients, and return the variant that it is to try."""
        self._variant_count, self._possible = len(variants), prepared.possible_fallbacks
        self.unproven = self._unproven_kind(invocation)
        return variants[min(len(self._too_small), len(variants) - 1)]

    def operation_retry(self, planner: ActivationPlanner) -> OperationRetry | None:
        """Return the mode that repeats single operations, unless this attempt can do without."""
        makes_room = (
            self._may_run_out
            and not self._seems_repeatable()
            and (self.unproven or planner.is_tight or self._inspector.latest().is_unpredictable)
        )
        if not makes_room and not self.unproven:
            return None
        possible = self._possible if self.unproven else frozenset()
        return OperationRetry(self._device, planner if makes_room else None, possible)

    def _unproven_kind(self, invocation: Invocation) -> Hashable | None:
        """Return the forward's kind if it may need a fallback and cannot be repeated for one."""
        if not self._possible or self._seems_repeatable():
            return None
        inspection = self._inspector.current()
        shapes = [tensor.shape for tensor in tensors_in((invocation.args, invocation.kwargs))]
        code = inspection.state.code
        kind = (code, invocation.name, invocation.method, *invocation.kwargs, *shapes)
        return None if self._fallbacks.is_proven(kind) and not inspection.is_unpredictable else kind

    def _seems_repeatable(self) -> bool:
        """Guess what `is_repeatable` would say, which is too slow to ask at every step."""
        is_stock = self._inspector.latest().is_stock
        return is_stock and self._has_plain_arguments and not self._fallbacks.has_failed

    # After a failure

    def is_repeatable(self) -> bool:
        """Whether running the model's code a second time would leave no trace."""
        if not self._has_plain_arguments:
            return False
        self._inspector.expire()
        modules = self._module.modules()
        learns = any(m.training and getattr(m, "track_running_stats", False) for m in modules)
        return self._inspector.current().is_stock and not learns

    def accept(self, error: RuntimeError | BudgetError, planner: _Planner) -> bool:
        """Rewind a failed attempt and choose a cure, or return False if `error` must stand."""
        self._is_short = False
        if isinstance(error, BudgetError):
            if not self._rewind(planner):
                return False
            self._give_up_variant(error)
        elif planner.note_failure(error, self.oom_count):
            if not self._rewind(planner):
                if is_surely_out_of_memory(error):
                    raise BudgetError(_OUT_OF_MEMORY.format(self._device)) from error
                return False
            self._is_short = True
            self.oom_count += 1
        # In an unproven forward, the operation itself has tried the fallbacks.
        elif not self.unproven and (cures := fallbacks_for(error) & self._possible):
            if not self._rewind(planner):
                self._fallbacks.note_failure()
                error.add_note(_NEEDS_A_FALLBACK)
                return False
            self._fallbacks.take(cures)
            self._tentative |= cures
            self._too_small, self.oom_count = [], 0  # the model needs other amounts now
        else:
            return False
        return True

    def clear_away(self, planner: _Planner) -> None:
        """Free what a failed attempt has left. Raise if there is nothing else to try.

        Call it after the `except` block, whose traceback keeps the attempt's tensors alive.
        """
        if self._is_short:
            try:
                planner.clear_away()
            except BudgetError as error:
                self._give_up_variant(error)
        if len(self._too_small) >= self._variant_count:
            if not background.give_way(self._manager):
                raise min(self._too_small, key=lambda error: error.needed)
            self._too_small = []

    def _give_up_variant(self, error: BudgetError) -> None:
        self._too_small.append(error.with_traceback(None))
        self.oom_count = 0

    def _rewind(self, planner: _Planner) -> bool:
        if not planner.has_started:
            return True
        return self._start is not None and self.is_repeatable() and self._start.rewind()
