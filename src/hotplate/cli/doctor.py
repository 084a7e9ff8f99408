"""`hotplate doctor`: check this machine, and say how to fix what is missing."""

import argparse

from hotplate.cli import flags
from hotplate.options import Options

_LABEL_WIDTH = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_option_flag(parser, "device")
    flags.add_option_flag(parser, "cache_dir")


def run(args: argparse.Namespace) -> int:
    cache = Options(**flags.typed_options(args)).cache_folder()
    device = flags.chosen_device(args)

    from hotplate.cli.checks import check_machine

    failed = []
    for check in check_machine(device, cache):
        status = "FAIL" if check.remedy else "ok"
        _print_row(status, check.name, check.detail)
        if check.remedy:
            _print_row("", "  remedy", check.remedy)
            failed.append(check.name)
    print(f"\nto fix: {', '.join(failed)}" if failed else f"\nhotplate is ready to run on {device}")
    return 1 if failed else 0


def _print_row(status: str, label: str, text: str) -> None:
    start = f"{status:<4}  {label:<{_LABEL_WIDTH}}  "
    print(start + text.replace("\n", "\n" + " " * len(start)), flush=True)
