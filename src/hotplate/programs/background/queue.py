"""Orders the programs that are missing, and takes them into use between images."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hotplate.digests import digest
from hotplate.programs.background.orders import Order, Reply, Switcher, detached
from hotplate.programs.background.process import HelperProcess
from hotplate.programs.builder import trace_request
from hotplate.programs.guards import Guards
from hotplate.programs.program import (
    BuildStats,
    NativeProgram,
    NoProgram,
    Pending,
    Program,
    Request,
)
from hotplate.programs.program_cache import ProgramCache
from hotplate.programs.trace import Traced, TraceFailed
from hotplate.programs.variants import TOO_MANY_VARIANTS, Variants

# A number that changes at every step adds orders until its family is closed.
_MAX_ORDERS = 512


@dataclass(eq=False)
class _Ticket:
    """The caller's record of an order."""

    number: int
    request: Request  # detached
    traced: Traced | None  # if the caller has traced it
    owners: list[BuildStats] = field(default_factory=list)  # of those who wait for it
    reply: Reply | None = None

    def credit(self, builds: BuildStats) -> None:
        for stats in self.owners:
            stats.add_builds(builds)


class BuildQueue:
    """Answers requests at once, with `Pending` where `programs` would have to build.

    Hold the device's lock to use it.
    """

    def __init__(self, programs: ProgramCache, process: HelperProcess, switcher: Switcher) -> None:
        self._programs, self._process, self._switcher = programs, process, switcher
        self._pending = Pending()
        self._numbers = itertools.count()
        self._open: dict[str, _Ticket] = {}  # by all that guards could tell requests apart by
        self._unanswered: dict[int, _Ticket] = {}
        self._held: set[str] = set()  # the keys whose new programs must wait for the next image
        self._adopted: dict[str, list[Guards]] = defaultdict(list)  # by key, as are the failures
        self._failures: dict[str, list[NoProgram]] = defaultdict(list)
        self._traced_here: set[str] = set()  # the keys that the helper cannot trace
        self._untraced: dict[str, list[BuildStats]] = {}  # those that no call has met since
        self._variants = Variants()
        self._closed_families: set[str] = set()

    # During an image

    def obtain(self, request: Request, builds: BuildStats, owners: Sequence[BuildStats]) -> Program:
        """Return a program that was there when this image began, or order one for `owners`."""
        key = request.key
        may_look = key not in self._held or any(map(request.fits, self._adopted[key]))
        if may_look and (program := self._find(request, builds)):
            return program
        if failure := next((f for f in self._failures[key] if request.fits(f.guards)), None):
            return failure
        if request.family in self._closed_families:
            return TOO_MANY_VARIANTS
        name = digest(key, request.call.sizes, request.state.values)
        if name not in self._open and len(self._open) < _MAX_ORDERS:
            traced = self._trace(request) if key in self._traced_here else None
            if isinstance(traced, NoProgram):
                return traced
            self._open[name] = self._order(request, traced)
        if ticket := self._open.get(name):
            ticket.owners += [each for each in owners if not _is_among(each, ticket.owners)]
        self._held.add(key)
        return self._pending

    def _find(self, request: Request, builds: BuildStats) -> Program | None:
        program, adopted = self._programs.find(request, builds), self._adopted[request.key]
        if program and program.guards not in adopted:
            adopted.append(program.guards)
        return program

    def _order(self, request: Request, traced: Traced | None) -> _Ticket:
        ticket = _Ticket(next(self._numbers), detached(request), traced)
        with contextlib.suppress(Exception):  # whatever pickling an attribute of the user's raises
            order = (
                Order(ticket.request, traced) if traced else Order.to_trace(request, self._switcher)
            )
            self._process.send(ticket.number, order.dumps())
            self._unanswered[ticket.number] = ticket
            return ticket
        ticket.reply = Reply(ticket.number)
        return ticket

    def _trace(self, request: Request) -> Traced | NoProgram:
        """Trace what the helper cannot. It takes about a second, but never of the first image."""
        self._untraced.pop(request.key, None)
        for ticket in self._open.values():
            traced = ticket.traced
            if traced and ticket.request.key == request.key and request.fits(traced.guards):
                return traced
        try:
            traced = trace_request(request, False)
        except TraceFailed as error:
            return self._fail(request, NoProgram(error.guards, str(error)))
        if not self._variants.admit(request, traced.guards):
            return self._fail(request, TOO_MANY_VARIANTS)
        return traced

    def _fail(self, request: Request, failure: NoProgram) -> NoProgram:
        if failure.reason == TOO_MANY_VARIANTS.reason:
            self._closed_families.add(request.family)
            return failure
        if not request.fits(failure.guards):  # or it would be tried again without end
            failure = NoProgram(Guards.exactly(request.call.sizes), failure.reason)
        self._failures[request.key].append(failure)
        return failure

    # Between images

    def adopt(self) -> None:
        """Load the programs that have appeared, whoever built them, and have blocks ask again."""
        if not self._open and not self._unanswered:
            return
        self._take_replies()
        closed = [name for name, ticket in self._open.items() if self._close(ticket)]
        if closed:
            self._pending.expired.set()
            self._pending = Pending()
        for name in closed:
            if self._process.withdraw(number := self._open.pop(name).number):
                del self._unanswered[number]
        self._held = {ticket.request.key for ticket in self._open.values()}

    def _close(self, ticket: _Ticket) -> bool:
        """Act on the outcome of an order, and return whether it has one."""
        request, builds = ticket.request, BuildStats()
        if program := self._find(request, builds):
            ticket.credit(builds)
            is_native = isinstance(program, NativeProgram)
            if is_native and not self._variants.admit(request, program.guards):
                self._closed_families.add(request.family)
        elif ticket.reply is None:
            return False
        elif ticket.reply.failure:
            self._fail(request, ticket.reply.failure)
        elif ticket.traced:
            reason = "its program could not be built in the background; compile=True builds it"
            self._fail(request, NoProgram(ticket.traced.guards, reason))
        else:
            self._traced_here.add(request.key)
            self._untraced.setdefault(request.key, []).extend(ticket.owners)
        return True

    def _take_replies(self) -> None:
        for reply in self._process.take_replies():
            if ticket := self._unanswered.pop(reply.number, None):
                ticket.reply = reply
                ticket.credit(BuildStats(built=reply.built, build_seconds=reply.seconds))

    # At any time

    def pending_for(self, owner: BuildStats) -> frozenset[str]:
        """Return the keys of the programs for `owner` that the helper has yet to finish."""
        self._take_replies()
        tickets = (each for each in self._open.values() if each.reply is None)
        return frozenset(each.request.key for each in tickets if _is_among(owner, each.owners))

    def awaits_a_call(self, owner: BuildStats) -> bool:
        """Whether `owner` needs a program whose build only another call of its block can start."""
        return any(_is_among(owner, owners) for owners in self._untraced.values())


def _is_among(stats: BuildStats, others: Sequence[BuildStats]) -> bool:
    return any(each is stats for each in others)  # equal counts make equal stats
