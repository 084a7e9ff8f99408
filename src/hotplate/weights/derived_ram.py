"""The process's one account of the RAM that derived weights take. They give way to all else."""

import itertools
import weakref
from typing import Protocol

from hotplate.weights import host

# With less than this in all, reading the state of RAM before each pass is not worth its time.
_WORTH_WATCHING = 256 << 20

_passes = itertools.count(1)


class Tenant(Protocol):
    """A derived weight in RAM."""

    nbytes: int
    last_used: int  # the number of a pass
    is_granted: bool  # within its allowance, and not only kept because there was room

    def drop(self) -> None: ...


tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()


def most() -> int:
    """Return the most that all derived weights may take. No other process can change it."""
    return host.ram()[1] // 2


def next_pass() -> int:
    return next(_passes)


def make_room(nbytes: int, is_granted: bool, idle_before: int) -> bool:
    """Drop other forms until `nbytes` more fit, if that can be done. Return whether they fit.

    Only those give way that no pass has used since `idle_before`, or models that take turns would
    drop each other's. To a form that `is_granted`, those that are not give way too.
    """
    held = list(tenants)
    lacking = nbytes - min(host.spare_ram(), most() - _total(held))
    if lacking > 0:
        weaker = [t for t in held if t.last_used < idle_before or is_granted > t.is_granted]
        if _total(weaker) < lacking:
            return False
        _drop(weaker, lacking)
    return True


def relieve(idle_before: int) -> None:
    """Give RAM back if others have taken from its reserve: idle forms, and past half of it any."""
    if _total(held := list(tenants)) >= _WORTH_WATCHING and (lacking := -host.spare_ram()) > 0:
        lacking = _drop([each for each in held if each.last_used < idle_before], lacking)
        held.clear()
        _drop(list(tenants), lacking - host.reserve_of(host.ram()[1]) // 2)


def _total(held: list[Tenant]) -> int:
    return sum([each.nbytes for each in held])


def _drop(held: list[Tenant], nbytes: int) -> int:
    """Free `nbytes`, the least recently used first, and return what is still owed."""
    for tenant in sorted(held, key=lambda each: (each.last_used, each.is_granted)):
        if nbytes > 0:
            nbytes -= tenant.nbytes
            tenants.discard(tenant)
            tenant.drop()
    return nbytes
