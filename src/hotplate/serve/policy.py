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

    A full batch goes before one that can still grow, since the next checkpoint's copy hides behind
    the running call. Among equals, the same checkpoint and then the same LoRAs go first. That may
    pass a ticket over for `max_wait` seconds; from then on only older ones begin a batch before it.
    """
    groups: dict[Hashable, list[int]] = {}
    for position, ticket in enumerate(waiting):
        groups.setdefault((ticket.model, ticket.loras, ticket.call), []).append(position)
    batches = [group[: waiting[group[0]].largest_batch] for group in groups.values()]
    if not batches:
        return []
    if now - waiting[0].arrived >= max_wait:
        return batches[0]

    def cost(batch: list[int]) -> tuple[bool, int]:
        leader = waiting[batch[0]]
        return len(batch) < leader.largest_batch, _switching_cost(latest, leader)

    return min(batches, key=cost)


def _switching_cost(latest: Ticket | None, ticket: Ticket) -> int:
    if latest is None or ticket.model != latest.model:
        return 2
    return int(ticket.loras != latest.loras)
