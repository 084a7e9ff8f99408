"""Arrangements of ours that some models' own code cannot live with, and that they then lose."""

import enum


class Concession(enum.Enum):
    """Each is known by a phrase in torch's error, and has a note for the report."""

    LAYOUT = (
        "view size is not compatible",
        "keeps its convolutions' layout, since its code calls .view on their output",
    )
    WHOLE = (
        "to be on the same device",
        "moves as a whole, since its code reads weights outside the block that has them",
    )

    def __init__(self, symptom: str, note: str) -> None:
        self.symptom, self.note = symptom, note


def concessions_for(error: RuntimeError) -> set[Concession]:
    return {each for each in Concession if each.symptom in str(error)}
