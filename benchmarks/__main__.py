"""`python -m benchmarks`: the flags of `hotplate bench`, and those of the project's own suites."""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.settings import SUITES, ProjectSettings
from benchmarks.targets import JudgedResults
from hotplate.cli import bench, flags
from hotplate.errors import HotplateError, OptionError


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status. A missed target is a result, and no failure."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="run hotplate's benchmarks, and judge them by the project's targets",
        allow_abbrev=False,
    )
    bench.add_bench_flags(parser, SUITES)
    add = parser.add_argument_group("the project's own").add_argument
    swaps, draws = ProjectSettings.swaps, ProjectSettings.draws
    add("--swaps", type=flags.count, metavar="N", help=f"to watch host RAM over (default: {swaps})")
    add("--draws", type=flags.count, metavar="N", help=f"of random layers (default: {draws})")
    add(
        "--rank-correlation",
        type=flags.count,
        nargs="?",
        const=4,
        metavar="N",
        help="also quantize each layer alone, on N of calibration's samples (default: 4; slow)",
    )
    try:
        return bench.run_suites(parser.parse_args(argv), SUITES, ProjectSettings, JudgedResults)
    except HotplateError as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1


if __name__ == "__main__":
    sys.exit(main())
