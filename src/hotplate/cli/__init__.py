"""The `hotplate` command. Commands import torch only when they run, so that `--help` is quick."""

import argparse
import atexit
import contextlib
import gc
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import hotplate
from hotplate.cli import bench, build, calibrate, doctor, generate, serve
from hotplate.errors import HotplateError, HotplateWarning, OptionError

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
        with _plain_messages(show_libraries=verbose):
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


@contextlib.contextmanager
def _plain_messages(*, show_libraries: bool) -> Iterator[None]:
    """Print each `HotplateWarning` as one line, and hide other warnings unless asked."""
    from tqdm import tqdm

    show_in_full = warnings.showwarning

    # A filter would not do: libraries put their own in front of it when they are imported.
    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, HotplateWarning):
            tqdm.write(f"hotplate: warning: {' '.join(str(message).split())}", file=sys.stderr)
        elif show_libraries:
            show_in_full(message, category, *where, **more)

    disabled = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.showwarning = show
        if not show_libraries:
            logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(disabled)
