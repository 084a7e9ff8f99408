"""Words the errors for a pass that does not fit, with the budget or the free memory it needs."""

from hotplate.errors import BudgetError
from hotplate.residency.budget import DeviceState, headroom
from hotplate.sizes import format_bytes


def budget_error(state: DeviceState, device: str, needed: int) -> BudgetError:
    """Return the error for a pass that takes a budget of `needed`.

    If the user's budget is that large already, the cause is another process.
    """
    what, advice = "the largest block", ""
    if state.counts_activations:
        what, advice = f"{what} and its activations", ", or use a smaller image or batch"
    if state.budget is not None and state.budget < needed:
        return BudgetError(
            f"memory={format_bytes(state.budget)} cannot hold {what}; "
            f"pass at least memory={format_bytes(needed)!r}{advice}",
            needed,
        )
    return BudgetError(
        f"{device} has too little free memory for {what}, which need "
        f"{format_bytes(needed + headroom(state.memory))} with headroom; "
        f"stop other programs that use it{advice}{advice_on_tiles(state)}",
        needed,
    )


def advice_on_tiles(state: DeviceState) -> str:
    """Return a sentence that suggests a budget under which a VAE works in tiles.

    Tiles change the image, so memory that another process has taken never turns them on by itself.
    """
    if not state.counts_activations:
        return ""
    memory = state.memory
    size = memory.allocated + memory.available - headroom(memory) if memory else 0
    option = f"memory={format_bytes(size)!r}" if size > 0 else "a budget (memory=)"
    return f". Under {option} a VAE may work in tiles, which changes the image slightly"
