"""Time hotplate beside plain diffusers, torch.compile and other offloaders."""

import argparse
import contextlib
import dataclasses
import importlib.util
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hotplate.bench.settings import CONTENDERS, ENCODERS, SERVER_SUITES, SUITES, Settings
from hotplate.cli import flags, serve
from hotplate.errors import OptionError
from hotplate.quantize_options import Quantize
from hotplate.sizes import parse_size

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--model flux, sdxl and vae are full-size denoisers and a decoder with random weights. "
        f"{' and '.join(ENCODERS)} are trained encoders."
    )
    flags.add_model_flags(parser)

    add = parser.add_argument_group("workload").add_argument
    add(
        "--depth", type=flags.count, help="most blocks in a stack, for flux and sdxl (default: all)"
    )
    add("--height", type=flags.count, help="default: 1024 for flux and sdxl, else the pipeline's")
    add("--width", type=flags.count, help="as --height")
    add("--batch", type=flags.count, help="default: 2 for sdxl, else 1")
    add("--prompt", help="for a pipeline that takes one")
    add("--steps", type=flags.count, default=20, help="of a whole image (default: 20)")
    add(
        "--weights",
        choices=("float", "float8", "int8"),
        default="float",
        help="torchao's float8 or weight-only int8, for every contender (default: float)",
    )

    group = parser.add_argument_group("measurement")
    add = group.add_argument
    flags.add_device_flag(group)
    add("--suites", nargs="+", choices=SUITES, default=["speed"], help="default: speed")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all")
    add("--memory", nargs="+", default=[], help="budgets to stream in (default: half the weights)")
    add("--no-compile", dest="compile", action="store_false", help="run hotplate uncompiled")
    add("--skip-cold", action="store_true", help="use the caches in --work-dir as they are")
    add("--rounds", type=flags.count, default=5, help="timings behind each median (default: 5)")
    add("--round-steps", type=flags.count, default=5, help="steps in one timing (default: 5)")
    add("--swaps", type=flags.count, default=200, help="to watch host RAM over (default: 200)")
    add(
        "--cache-interval", type=flags.count, default=3, help="in reuse and interfaces (default: 3)"
    )
    add("--requests", type=flags.count, help="default: 96 in each round of serve, 2000 in soak")
    add("--clients", type=flags.count, default=16, help="requests in flight at once (default: 16)")
    add(
        "--timeout", type=flags.count, default=1800, help="seconds for each process (default: 1800)"
    )
    add("--work-dir", type=Path, help="keep the contenders' caches and workers.log here")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after every row")

    default = "the format of the quantize suite (default: fp8 where the device has it, else int8)"
    flags.add_quantize_flags(parser, "--quality-level", help=default)
    add = parser.add_argument_group("quality, in the quantize suite").add_argument
    add("--samples", type=flags.count, default=4, help="images or inputs to compare (default: 4)")
    add("--draws", type=flags.count, default=3, help="random choices of layers (default: 3)")
    add(
        "--rank-correlation",
        type=flags.count,
        nargs="?",
        const=4,
        metavar="N",
        help="also quantize each layer alone, on N of calibration's samples (default: 4; slow)",
    )


def run(args: argparse.Namespace) -> int:
    """A missed target or a peer that cannot run is a result. Only our own failure is status 1."""
    settings = _settings(args)
    from hotplate.bench.suites import run_suites

    with contextlib.ExitStack() as stack:
        try:
            parent = args.work_dir or stack.enter_context(tempfile.TemporaryDirectory())
            # A folder of our own, because a cold build deletes caches in it.
            folder = Path(parent).expanduser().absolute() / "hotplate-bench"
            folder.mkdir(parents=True, exist_ok=True)
            if args.json is not None:
                args.json.open("a").close()
        except OSError as error:
            raise OptionError(
                f"cannot write {error.filename}: {error.strerror}; "
                "give --json and --work-dir paths that can be written"
            ) from error
        # A time limit ends the run as Ctrl-C does, with its worker stopped and its rows shown.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        rows = run_suites(list(dict.fromkeys(args.suites)), settings, folder, args.json)
    return int(any(row.contender.startswith("hotplate") and row.reason for row in rows))


def _settings(args: argparse.Namespace) -> Settings:
    for suite in args.suites:
        if not set(SUITES[suite]) & set(args.contenders):
            names = ", ".join(SUITES[suite])
            raise OptionError(f"--contenders leaves {suite} with none; add one of {names}")
    if args.memory and not {"stream", "start", "interfaces"} & set(args.suites):
        raise OptionError("only stream, start and interfaces take --memory; add --suites stream")
    if "start" in args.suites and args.weights != "float":
        raise OptionError("the start suite loads float checkpoints; drop --weights")
    if args.weights != "float" and importlib.util.find_spec("torchao") is None:
        raise OptionError(f"--weights {args.weights} needs torchao; pip install 'hotplate[bench]'")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    given["memory"] = tuple(parse_size(size, "--memory") for size in args.memory)
    given["contenders"] = tuple(args.contenders)
    given["device"] = flags.chosen_device(args)
    given["dtype"] = flags.chosen_dtype(args, given["device"])
    given["quantize"] = _quantize(args, given["device"])
    settings = Settings(**given)
    unused = ["depth"] if settings.is_pipeline else ["prompt", "variant"]
    for flag in unused + (["depth", "height", "width", "batch"] if settings.is_encoder else []):
        if getattr(args, flag) is not None:
            raise OptionError(f"--model {args.model} takes no --{flag}; drop it")
    for suite in ("image", "reuse", "interfaces"):
        if suite in args.suites and not settings.is_pipeline:
            raise OptionError(f"the {suite} suite needs a whole pipeline; give one as --model")
    if "scale" in args.suites and (args.model, args.weights) != ("flux", "float"):
        raise OptionError(
            "the scale suite narrows the random FLUX; give --model flux, and no --weights"
        )
    _check_server_suites(settings, [suite for suite in args.suites if suite in SERVER_SUITES])
    return settings


def _check_server_suites(settings: Settings, suites: list[str]) -> None:
    if settings.requests is not None and not {"serve", "soak"} & set(suites):
        raise OptionError("only serve and soak take --requests; add one to --suites")
    if not suites:
        return
    serve.require_extra()
    if not settings.is_pipeline and settings.model != "sdxl":
        raise OptionError(f"the {suites[0]} suite needs a whole pipeline; give one, or sdxl")
    if settings.batch is not None or settings.weights != "float":
        raise OptionError(f"the {suites[0]} suite takes no --batch or --weights; drop them")


def _quantize(args: argparse.Namespace, device: "torch.device") -> Quantize | None:
    from hotplate.quantize.formats import best_format

    if "quantize" not in args.suites:
        for flag in ("--quantize", "--quality-level", "--rank-correlation"):
            if flags.value_of(args, flag) is not None:
                raise OptionError(f"only the quantize suite takes {flag}; add --suites quantize")
        return None
    if args.weights != "float":
        raise OptionError("the quantize suite starts from float weights; drop --weights")
    return flags.chosen_quantize(args, args.quantize or best_format(device))
