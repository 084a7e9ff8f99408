"""The `hotplate` command. Commands import torch only when they run, so that `--help` is quick."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

import hotplate
from hotplate.cli import bench, build, calibrate, doctor, generate, serve
from hotplate.cli.terminal import plain_messages
from hotplate.errors import HotplateError, OptionError

_COMMANDS = {
    "generate": (generate, "write an image or a video"),
    "build": (build, "write a bundle, from which a new process starts at once"),
    "calibrate": (calibrate, "choose the layers to quantize, ahead of the first image"),
    "serve": (serve, "serve checkpoints and LoRAs over the OpenAI images API"),
    "doctor": (doctor, "check this machine, and say how to fix what is missing"),
    "bench": (bench, "time hotplate beside diffusers and torch.compile"),
}
_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    # Or Python spends a second of its exit searching torch and diffusers for garbage.
    atexit.register(gc.freeze)
    verbose = False
    try:
        args, unknown = _parser().parse_known_args(argv)
        if unknown:
            raise OptionError(
                f"unknown arguments: {' '.join(unknown)}; see `hotplate {args.command} --help`"
            )
        verbose = args.verbose
        command, _ = _COMMANDS[args.command]
        with plain_messages(show_libraries=verbose):
            return command.run(args)
    except HotplateError as error:
        if verbose:
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"hotplate: {error}", file=sys.stderr)
        return _BAD_USAGE if isinstance(error, OptionError) else _FAILED
    except KeyboardInterrupt:
        print("hotplate: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hotplate", description="Run diffusers pipelines compiled, under any memory budget."
    )
    parser.add_argument("--version", action="version", version=f"hotplate {hotplate.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (command, summary) in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.add_argument(
            "--verbose", action="store_true", help="show libraries' warnings, and tracebacks"
        )
    return parser
