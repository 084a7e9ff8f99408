"""`hotplate doctor`: check this machine, and say how to fix what is missing."""

import argparse

from hotplate.cli import flags
from hotplate.options import Options

_LABEL_WIDTH = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_device_flag(parser)
    flags.add_cache_flag(parser)


def run(args: argparse.Namespace) -> int:
    cache = Options().updated(cache_dir=args.cache_dir).cache_folder()
    device = flags.chosen_device(args)

    from hotplate.cli.checks import check_machine

    failed = []
    for check in check_machine(device, cache):
        status = "FAIL" if check.remedy else "ok"
        print(f"{status:<4}  {check.name:<{_LABEL_WIDTH}}  {check.detail}", flush=True)
        if check.remedy:
            print(f"{'':<4}  {'  remedy':<{_LABEL_WIDTH}}  {check.remedy}", flush=True)
            failed.append(check.name)
    print(f"\nto fix: {', '.join(failed)}" if failed else f"\nhotplate is ready to run on {device}")
    return 1 if failed else 0
