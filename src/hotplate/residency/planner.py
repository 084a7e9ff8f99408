"""Divides a device's memory for one forward pass: activations, resident weights and the ring.

`decide` is a pure function. The manager gathers its inputs and carries out its result.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from hotplate.residency.budget import UNLIMITED, Activations, DeviceState, room
from hotplate.residency.plan import Plan, plan, smallest_budget


class WeightSizes(NamedTuple):
    """The device memory that one model's forward pass takes."""

    rest: int  # the weights outside all blocks, which stay for the whole pass
    blocks: Sequence[int]  # in the order of their use
    reserve: int = 0  # for activations, as it was last planned

    @property
    def min_bytes(self) -> int:
        """The weights that must be on the device at once."""
        return self.rest + smallest_budget(self.blocks)

    @property
    def optional_bytes(self) -> int:
        """What keeping every block takes on top of `min_bytes`."""
        return sum(self.blocks) - smallest_budget(self.blocks)


class Demand(NamedTuple):
    """What the model that is about to run asks of the device."""

    weight_sizes: WeightSizes
    activations: Activations = Activations()
    lora_bytes: int = 0  # LoRA factors that pass through the device to be merged
    slots: int = 3  # the most that its ring can use
    seldom: Collection[int] = ()  # positions of blocks that only some steps run
    offloads_blocks: bool = False  # the user asked for no more blocks than the ring holds


class Occupants(NamedTuple):
    """Who else has weights on the device."""

    running: int = 0  # bytes of models in the middle of a pass, which cannot leave
    evictable: int = 0  # bytes of idle models, and of this model's groups that the pass leaves out
    partners: Sequence[WeightSizes] = ()  # models that take turns with this one in every step


class CurrentPlan(NamedTuple):
    """The plan that the model follows now."""

    plan: Plan
    block_room: int  # what it was made for
    has_same_order: bool = True


class Decision(NamedTuple):
    """How the pass runs, and what has to leave first."""

    plan: Plan  # the current one itself, if that is kept
    block_room: int
    reserve: int  # for activations
    excess: int  # bytes to evict, if positive


class Shortfall(NamedTuple):
    """The pass does not fit, even with every block streamed and every idle model evicted."""

    needed: int  # the room that it takes


def decide(
    state: DeviceState, demand: Demand, occupants: Occupants, current: CurrentPlan | None
) -> Decision | Shortfall:
    """Set memory aside for activations, and plan the blocks within what is left."""
    own = demand.weight_sizes
    min_weights = occupants.running + own.min_bytes
    needed = min_weights + demand.activations.needed
    if room(state, reusable=UNLIMITED) < needed:
        return Shortfall(needed)

    # A pass that goes on with its plan fits in the gaps that it left the last time.
    with_gaps = room(state, reusable=own.reserve if current else 0)
    total = max(min(with_gaps, state.ceiling), needed)
    reserve = _reserve(state, demand, total - min_weights)
    block_room = _block_room(demand, occupants.partners, total - occupants.running, reserve)

    if current and not _is_outdated(current, block_room, gaps=with_gaps - room(state)):
        chosen = current.plan
    else:
        chosen = plan(own.blocks, block_room, demand.slots, demand.seldom)
    weights = occupants.running + occupants.evictable + own.rest + chosen.device_bytes
    return Decision(chosen, block_room, reserve, excess=weights + reserve - total)


def _reserve(state: DeviceState, demand: Demand, most: int) -> int:
    """Return the bytes for activations, of the `most` that streaming every block would leave."""
    activations = demand.activations
    wanted = max(activations.wanted, state.caller_bytes) + state.workspace_bytes + demand.lora_bytes
    beside_slots = most - (activations.slots - 1) * smallest_budget(demand.weight_sizes.blocks)
    return min(wanted, beside_slots if beside_slots >= activations.needed else most)


def _block_room(demand: Demand, partners: Sequence[WeightSizes], total: int, reserve: int) -> int:
    """Return the bytes for this model's resident blocks and ring."""
    own = demand.weight_sizes
    for_weights = total - reserve
    if partners and (share := _share(own._replace(reserve=reserve), partners, total)):
        for_weights = min(for_weights, share)
    if demand.offloads_blocks:
        return min(for_weights - own.rest, demand.slots * smallest_budget(own.blocks))
    return for_weights - own.rest


def _share(own: WeightSizes, partners: Sequence[WeightSizes], total: int) -> int | None:
    """Return this model's share of the room for weights, or None if sharing is of no use.

    Models that take turns each stream within a share, in proportion to their sizes. Evicting one
    another in every step would copy twice as much.
    """
    models = [own, *partners]
    left = total - max(each.reserve for each in models) - sum(each.min_bytes for each in models)
    optional = sum(each.optional_bytes for each in models)
    return own.min_bytes + left * own.optional_bytes // optional if 0 <= left < optional else None


def _is_outdated(current: CurrentPlan, block_room: int, gaps: int) -> bool:
    """Tell whether to plan anew. That moves blocks, so a little more room is not worth it."""
    if not current.has_same_order or current.plan.device_bytes > block_room:
        return True
    gained = block_room - gaps - current.block_room
    return bool(current.plan.streamed) and gained > max(current.plan.slot_bytes, block_room // 16)


def bytes_to_allocate(decision: Decision, missing: int) -> int:
    """Return what a new plan allocates, if `missing` bytes of its weights are not on the device."""
    return missing - decision.plan.streamed_bytes + decision.plan.ring_bytes + decision.reserve


def has_leaner_plan(latest: Plan | None, held_by_others: int) -> bool:
    """Tell whether more weights could leave the device than under the `latest` plan."""
    return held_by_others > 0 or bool(latest and (latest.resident_bytes or latest.slots > 1))
