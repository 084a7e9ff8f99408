"""The start suite, with the times of `import hotplate` and of `hotplate --help`."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from hotplate.bench import meters
from hotplate.bench.harness import Harness
from hotplate.bench.results import Row
from hotplate.bench.suites import start

_COMMANDS = {"import_s": ("-c", "import hotplate"), "help_s": ("-m", "hotplate", "--help")}


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    cpu, rounds = torch.device("cpu"), harness.settings.rounds
    for row in start.run(harness, contenders):
        for name, arguments in _COMMANDS.items() if row.label == "hotplate" else ():
            command = [sys.executable, *arguments]
            process = partial(subprocess.run, command, check=True, capture_output=True)
            row.figures[name] = meters.median_seconds(cpu, process, rounds)
        yield row
