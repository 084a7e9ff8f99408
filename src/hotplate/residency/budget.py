"""The arithmetic of a memory budget, as pure functions of a snapshot of one device.

Nothing here imports torch or reads a device, so every rule can be tested with plain numbers.
"""

import sys
from typing import NamedTuple

UNLIMITED = sys.maxsize
# 1/32 of a budget is left for the allocator's rounding and the scheduler's work between models.
_MARGIN = 32
# 1/16 of a budget is expected to hold latents, prompts and the like.
_OTHER_TENSORS = 16
_DRIVER_HEADROOM = 256 << 20


class Memory(NamedTuple):
    """One reading of a device's allocator and driver, in bytes."""

    allocated: int  # by this process, as the allocator counts it
    available: int  # what this process could allocate on top of that, in pieces of any size
    total: int
    peak: int
    fragments: int = 0  # free, but beside live tensors, so only what fits in a gap can use it
    in_graphs: int = 0  # free, but kept for the activations of captured graphs


class Activations(NamedTuple):
    """How much memory a forward pass takes beside its weights."""

    needed: int = 0  # the pass cannot run in less
    wanted: int = 0  # set aside if streaming weights can make that much room
    slots: int = 1  # ring slots that streaming keeps, even if less than `wanted` is then left


class DeviceState(NamedTuple):
    """What planning knows about a device at one moment."""

    budget: int | None = None
    memory: Memory | None = None  # None if the device reports no figures
    held: int = 0  # by the weights of all models
    counts_activations: bool = True  # if not, the budget covers weights alone
    caller_bytes: int = 0  # what the pipeline's own code needs between its models
    workspace_bytes: int = 0  # what libraries such as cuBLAS allocate in any pass
    ceiling: int = UNLIMITED  # learned by running out of memory, or set while memory is lent


def headroom(memory: Memory | None) -> int:
    """Return the bytes that are left to the driver, which allocates outside torch's allocator."""
    return min(memory.total // _MARGIN, _DRIVER_HEADROOM) if memory else 0


def other_tensors(state: DeviceState) -> int:
    """Return the bytes that this process has allocated for anything but our weights."""
    return max(0, state.memory.allocated - state.held) if state.memory else 0


def room(state: DeviceState, reusable: int = 0) -> int:
    """Return how much all weights and one pass's activations may take together.

    Fragments and the pools of graphs cannot hold just any tensor, so only `reusable` bytes of them
    count.
    """
    limit = UNLIMITED
    if memory := state.memory:
        reusable = min(reusable, memory.fragments + memory.in_graphs)
        limit = state.held + memory.available + reusable - headroom(memory)
    if state.budget is not None:
        margin = state.budget // _MARGIN if state.counts_activations else 0
        limit = min(limit, state.budget - margin - other_tensors(state))
    return limit


def spare(state: DeviceState) -> int:
    """Return how much can be allocated without evicting. It is negative over the budget."""
    return room(state) - state.held


def budget_for(state: DeviceState, nbytes: int) -> int:
    """Return a budget that just has `room` for `nbytes`."""
    if not state.counts_activations:
        return nbytes
    needed = nbytes + other_tensors(state)
    return needed + needed // (_MARGIN - 1) + 1


def fixed_limit(state: DeviceState) -> int | None:
    """Return the limit on a pass that no other process can change: the budget, or the device."""
    if not state.counts_activations:
        return None
    return state.memory.total if state.budget is None and state.memory else state.budget


def beyond_budget(state: DeviceState, nbytes: int) -> int:
    """Return by how much a pass of `nbytes` exceeds `fixed_limit`.

    This decides whether a VAE works in tiles, which changes the image. So it must not depend on
    what is free at the moment, and the pipeline's other tensors get a fixed share.
    """
    limit = fixed_limit(state) or UNLIMITED
    others = limit // _OTHER_TENSORS + state.caller_bytes + state.workspace_bytes
    return max(0, nbytes + others + limit // _MARGIN - limit)


def is_tight(memory: Memory, coming: int) -> bool:
    """Tell whether under a quarter of the device is left once `coming` more bytes are allocated."""
    return coming > before_tight(memory)


def before_tight(memory: Memory) -> int:
    """Return how much can be allocated before the device `is_tight`."""
    return memory.available - memory.total // 4


def is_crowded(state: DeviceState, missing: int, has_run_out: bool) -> bool:
    """Tell whether activations must be estimated before `missing` bytes of weights are loaded.

    An estimate may take a fake run, which a device with plenty of room can do without.
    """
    if not state.counts_activations:
        return False
    if state.budget is not None:
        return True
    return state.memory is not None and (has_run_out or is_tight(state.memory, missing))


def harmless_reserve(state: DeviceState, missing: int) -> int:
    """Return how much can be set aside for activations without streaming many more weights."""
    return max(spare(state) - missing, room(state) // 16) if state.memory or state.budget else 0


def has_room_for_graph(state: DeviceState, reserve: int, graphs: int) -> bool:
    """Tell whether one more graph fits beside `graphs` others and an ordinary pass.

    Each graph keeps its own activations, about `reserve` bytes, for as long as it lives.
    """
    if not state.counts_activations:
        return True
    each = reserve or (state.memory.total // 16 if state.memory else 0)
    return spare(state) >= (2 + graphs) * each


def lacking_for_others(memory: Memory, nbytes: int) -> int:
    """Return how much must be freed to lend other processes `nbytes`, at most half the device."""
    return min(nbytes, memory.total // 2) - memory.available


def ceiling_while_lending(state: DeviceState, nbytes: int) -> int:
    """Return the room that leaves other processes `nbytes`, whether or not they have taken it."""
    assert state.memory is not None
    return state.held - lacking_for_others(state.memory, nbytes) - headroom(state.memory)


def reserve_after_oom(state: DeviceState, reserve: int) -> int:
    """Return the next reserve to try. It at least doubles, so that retries are few."""
    return max(2 * reserve + 1, state.held // 8)


def ceiling_after_oom(state: DeviceState) -> int:
    """Return a guess at the room on a device that ran out of memory and reports no figures."""
    return state.held * 3 // 4
