"""Bounds the builds for a block whose Python numbers keep changing, since each needs a program."""

from collections import defaultdict

from hotplate.digests import digest
from hotplate.programs.guards import Guards
from hotplate.programs.program import NoProgram, Request, without_numbers

# The most builds in one process for calls that differ in nothing but Python numbers.
MAX_VARIANTS = 4

TOO_MANY_VARIANTS = NoProgram(
    Guards({}, []), "a Python number that it reads keeps changing, and each needs a build"
)


class Variants:
    """Counts the programs that differ only in numbers."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = defaultdict(set)

    def admit(self, request: Request, guards: Guards) -> bool:
        """Count the program with these guards, and return whether it is within the bound."""
        reads = repr(sorted(guards.reads.items()))
        variants = self._seen[request.family + without_numbers(reads)]
        variants.add(digest(request.call.structure, reads))
        return len(variants) <= MAX_VARIANTS
