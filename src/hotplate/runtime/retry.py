"""Deciding whether a forward that failed is run again, and what changes before it is.

| Failure                              | Before the next attempt                  |
|--------------------------------------|------------------------------------------|
| The device ran out of memory         | More weights leave the device            |
| The budget cannot hold the forward   | The next variant, such as a sliced VAE   |
| The model's code rejects our layout  | A fallback is taken                      |

Every repeat starts from the same arguments and random generators. A forward whose effects cannot
be undone is never repeated; `op_retry` covers those.
"""

from typing import Self

from hotplate.errors import BudgetError
from hotplate.programs.failures import is_surely_out_of_memory
from hotplate.runtime.autograd import AutogradContext
from hotplate.runtime.context import ForwardContext
from hotplate.runtime.fallbacks import Fallback, Fallbacks
from hotplate.runtime.inspection import Inspector
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.state import Resources
from hotplate.runtime.values import RewindPoint

Attempt = ForwardContext | AutogradContext

_OUT_OF_MEMORY = (
    "{} ran out of memory, and the forward cannot be repeated: its hooks, step cache or custom "
    "code would act twice. Call again, and hotplate will make more room"
)
_NEEDS_A_FALLBACK = (
    "hotplate's layout or placement of weights may be the cause. The forward was not repeated, "
    "since hooks or custom code would have run twice; call again, and hotplate will work around it."
)


class Retries:
    """What the failed attempts at one forward have shown. Make it before the first."""

    def __init__(
        self,
        invocation: Invocation,
        resources: Resources,
        inspector: Inspector,
        fallbacks: Fallbacks,
        may_fall_back: bool,
    ) -> None:
        self._module, self._device = invocation.module, resources.device
        self._inspector, self._fallbacks = inspector, fallbacks
        self._start: RewindPoint | None = None
        # A step that nothing could cure need not pay for saving the generators.
        if resources.backend.counts_activations or may_fall_back or not invocation.is_step:
            self._start = RewindPoint(invocation.args, invocation.kwargs, resources.device)
        self._too_small: list[BudgetError] = []  # one for each variant that has failed
        self._on_trial: frozenset[Fallback] = frozenset()
        self._is_short = False
        self.shortages = 0  # how often memory has run out under the current variant

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:  # so those fallbacks were no cure
            self._fallbacks.withdraw(self._on_trial)

    @property
    def variant(self) -> int:
        """The index of the variant to try."""
        return len(self._too_small)

    @property
    def has_plain_arguments(self) -> bool:
        """Whether the arguments can be rewound. An object such as a key-value cache cannot."""
        return self._start is not None and self._start.is_complete

    def is_repeatable(self) -> bool:
        """Whether running the model's code a second time would leave no trace."""
        if not self.has_plain_arguments:
            return False
        self._inspector.expire()
        modules = self._module.modules()
        learns = any(m.training and getattr(m, "track_running_stats", False) for m in modules)
        return self._inspector.current().is_stock and not learns

    def accept(self, error: RuntimeError | BudgetError, attempt: Attempt) -> bool:
        """Rewind a failed attempt and choose a cure, or return False if `error` must stand."""
        self._is_short = False
        if isinstance(error, BudgetError):
            if not self._rewind(attempt):
                return False
            self._give_up_variant(error)
        elif attempt.planner.note_failure(error, self.shortages):
            if not self._rewind(attempt):
                if is_surely_out_of_memory(error):
                    raise BudgetError(_OUT_OF_MEMORY.format(self._device)) from error
                return False
            self._is_short = True
            self.shortages += 1
        elif cures := attempt.fallbacks_for(error):
            if not self._rewind(attempt):
                self._fallbacks.note_failure()
                error.add_note(_NEEDS_A_FALLBACK)
                return False
            self._fallbacks.take(cures)
            self._on_trial |= cures
            self._too_small, self.shortages = [], 0  # the model needs other amounts now
        else:
            return False
        return True

    def clear_away(self, attempt: Attempt) -> None:
        """Free what a failed attempt has left. Raise if there is nothing else to try.

        Call it after the `except` block, whose traceback keeps the attempt's tensors alive.
        """
        if self._is_short:
            try:
                attempt.planner.clear_away()
            except BudgetError as error:
                self._give_up_variant(error)
        if self.variant >= attempt.variant_count:
            raise min(self._too_small, key=lambda error: error.needed)

    def _give_up_variant(self, error: BudgetError) -> None:
        self._too_small.append(error.with_traceback(None))
        self.shortages = 0

    def _rewind(self, attempt: Attempt) -> bool:
        if not attempt.planner.has_started:
            return True
        return self._start is not None and self.is_repeatable() and self._start.rewind()
