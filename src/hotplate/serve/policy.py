"""Which waiting images run next. A pure function of plain data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ticket:
    """All that the policy knows of one image."""

    arrived: float
    model: str
    loras: Hashable
    call: Hashable  # what else the images of one pipeline call have in common
    largest_batch: int


def next_batch(
    waiting: Sequence[Ticket], latest: Ticket | None, now: float, max_wait: float
) -> list[int]:
    """The positions in `waiting`, which is in order of arrival, that run together after `latest`.

    Staying with the same checkpoint, and then with the same LoRAs, saves a swap. That may pass a
    ticket over for `max_wait` seconds; from then on only older ones begin a batch before it.
    """
    if not waiting:
        return []
    leader = waiting[0]
    if latest is not None and now - leader.arrived < max_wait:
        leader = min(waiting, key=lambda ticket: _switching_cost(latest, ticket))
    alike = [i for i, ticket in enumerate(waiting) if _can_share_a_call(leader, ticket)]
    return alike[: leader.largest_batch]


def _switching_cost(latest: Ticket, ticket: Ticket) -> int:
    return 2 if ticket.model != latest.model else int(ticket.loras != latest.loras)


def _can_share_a_call(first: Ticket, second: Ticket) -> bool:
    return (first.model, first.loras, first.call) == (second.model, second.loras, second.call)
