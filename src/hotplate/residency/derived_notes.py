"""What a report says about derived weights that have given way."""

from collections import Counter

from hotplate.weights.derived import Setback

_ANEW = "converts {count} of its weights anew in every call, because "
_NOTES = {
    Setback.ALLOWANCE: "runs {count} of its layers with a slower algorithm, because {limit} has no "
    "room for the weights that the fastest derives",
    Setback.RAM: _ANEW + "RAM is short; free some, or pass memory= to keep them in a file",
    Setback.DISK: _ANEW + "the disk is full; free some space, or pass another cache_dir",
}


def derived_notes(setbacks: Counter[Setback], has_budget: bool) -> list[str]:
    limit = "the budget" if has_budget else "half of RAM"
    return [
        _NOTES[each].format(count=setbacks[each], limit=limit) for each in Setback if setbacks[each]
    ]
