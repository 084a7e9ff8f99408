"""`hotplate bench`: compare hotplate's options, and other tools, on one model."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import signal
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hotplate.bench.results import Results
from hotplate.bench.settings import ENCODERS, RANDOM_MODELS, SUITES, Settings, Suite
from hotplate.cli import flags, serve
from hotplate.errors import OptionError
from hotplate.options import OPTIONS, Options
from hotplate.quantize_options import Quantize
from hotplate.sizes import parse_size

if TYPE_CHECKING:
    import torch

# What version 0.1.0 had here, and the project's own benchmarks have now.
_MOVED_SUITES = ("interfaces", "scale", "soak")
_MOVED_FLAGS = ("--draws", "--rank-correlation", "--swaps")
_MOVED_CONTENDERS = tuple(
    f"hotplate-{name}" for name in ("random", "streamed", "int8", "lora", "bundle", "all")
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bench_flags(parser, SUITES)
    for flag in _MOVED_FLAGS:
        parser.add_argument(flag, nargs="?", action=_MovedFlag, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    return run_suites(args, SUITES)


def add_bench_flags(parser: argparse.ArgumentParser, suites: Mapping[str, Suite]) -> None:
    """Add the flags for `suites`. One that is not typed is None, and `Settings` has its default."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n".join(
        [
            "suites:",
            *(f"  {name:<14}{suite.summary}" for name, suite in suites.items()),
            "\n--model also takes flux, sdxl, sd15 and vae, which are full-size with random",
            "weights; a lone VAE, such as stabilityai/sd-vae-ft-mse, whose step is a decode;",
            f"and an encoder: {', '.join(ENCODERS)}, or a transformers folder.",
            "It takes no bundle, since the other tools could not run one.",
        ]
    )
    flags.add_model_flags(parser)

    def add_count(flag: str, help: str) -> None:
        default = getattr(Settings, flag[2:].replace("-", "_"))
        help += f" (default: {default})" if default else ""
        group.add_argument(flag, type=flags.count, metavar="N", help=help)

    def add_names(flag: str, names: list[str], help: str) -> None:
        def checked(name: str) -> str:
            if name not in names and name in _MOVED_SUITES + _MOVED_CONTENDERS:
                raise argparse.ArgumentTypeError(_moved(name))
            return name

        group.add_argument(flag, nargs="+", type=checked, choices=names, metavar="NAME", help=help)

    group = parser.add_argument_group("what to compare")
    add_names("--suites", list(suites), "see below (default: speed, or image with --compare)")
    group.add_argument(
        "--compare",
        nargs="+",
        action="extend",
        metavar="OPTIONS",
        help="a row of whole images for each, such as quantize=int8 memory=8GiB,cache_interval=3",
    )
    contenders = list(dict.fromkeys(name for each in suites.values() for name in each.contenders))
    add_names(
        "--contenders",
        contenders,
        f"the rows to run (default: all, or plain and hotplate with --compare): "
        f"{', '.join(contenders)}",
    )
    flags.add_option_flag(group, "device")
    autotuning = "autotune the GPU rewrites in hotplate's rows"
    flags.add_option_flag(group, "compile", choices=["max"], help=autotuning)
    group.add_argument(
        "--memory", nargs="+", metavar="SIZE", help="budgets to try (default: half the weights)"
    )
    add_count("--cache-interval", "of the hotplate-cached row")
    default = "of the hotplate-quantized row (default: fp8 where the device has it, else int8)"
    flags.add_quantize_flags(parser, "--quality-level", help=default)

    group = parser.add_argument_group("workload")
    add_count("--height", "default: the pipeline's; 512 for sd15 and a lone VAE; else 1024")
    add_count("--width", "as --height")
    add_count("--batch", "default: 2 for sdxl and sd15, else 1")
    add_count("--steps", "of a whole image")
    add_count("--depth", "most blocks in a stack, for flux and sdxl (default: all)")
    group.add_argument("--prompt", help="for a pipeline that takes one")
    group.add_argument("--scheduler", metavar="NAME", help="such as ddim (default: the pipeline's)")
    group.add_argument(
        "--weights",
        choices=("float", "float8", "int8"),
        help="torchao's float8 or weight-only int8, for every contender (default: float)",
    )

    group = parser.add_argument_group("measurement")
    add_count("--rounds", "timings behind each median")
    add_count("--round-steps", "steps in one timing")
    add_count("--samples", "images or inputs that quality is measured on")
    add_count("--requests", "for the server (default: 96 in each round of serve)")
    add_count("--clients", "requests in flight at once")
    add_count("--timeout", "seconds for each process")
    add = group.add_argument
    add("--work-dir", type=Path, metavar="FOLDER", help="keep compiler caches and workers.log here")
    add(
        "--skip-cold",
        nargs="*",
        choices=contenders,
        metavar="NAME",
        help="use the caches and converted models in --work-dir as they are, of all rows or these",
    )
    add("--json", type=Path, metavar="FILE", help="write the results here too, after every row")


def _moved(name: str) -> str:
    return (
        f"{name} has moved to the project's own benchmarks; in a clone of hotplate, run "
        "`python -m benchmarks` with the same flags"
    )


class _MovedFlag(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError(_moved(self.option_strings[0]))


def run_suites(
    args: argparse.Namespace,
    suites: Mapping[str, Suite],
    settings_class: type[Settings] = Settings,
    results_class: type[Results] = Results,
) -> int:
    """Run the suites that the flags choose, print their tables, and return the exit status."""
    names = args.suites or ["image" if args.compare else "speed"]
    chosen = {name: suites[name] for name in names}
    _check_flags(args, chosen, suites)
    contenders = {name: _contenders(args, name, suite) for name, suite in chosen.items()}
    settings = _settings(args, chosen, settings_class)
    from hotplate.bench.harness import Harness

    with _work_folder(args) as folder, _terminating_as_ctrl_c():
        harness = Harness(settings, folder)
        harness.preflight()
        results = results_class(settings, harness.facts, args.json)
        print(results.heading())
        results.save()
        for name, suite in chosen.items():
            try:
                for row in importlib.import_module(suite.module).run(harness, contenders[name]):
                    results.add(name, row)
            finally:  # an interrupted suite still shows what it has
                results.save()
                print(f"\n{results.as_text(name)}", flush=True)
        results.save(complete=True)
    return int(results.has_failed)


def _check_flags(
    args: argparse.Namespace, chosen: Mapping[str, Suite], suites: Mapping[str, Suite]
) -> None:
    """Refuse a flag that no chosen suite would use, or that one of them cannot honour."""

    def is_given(flag: str) -> bool:
        return flags.value_of(args, flag) not in (None, "float")  # that is the default --weights

    for flag in filter(is_given, (flag for suite in suites.values() for flag in suite.takes)):
        takers = [name for name, suite in suites.items() if flag in suite.takes]
        if chosen.keys().isdisjoint(takers):
            raise OptionError(f"{flag} is only for {', '.join(takers)}; add --suites {takers[0]}")
    for name, suite in chosen.items():
        for flag in filter(is_given, suite.refuses):
            raise OptionError(f"the {name} suite takes no {flag}; drop {flag}")
        if suite.starts_server:
            serve.require_extra()
    if is_given("--weights") and importlib.util.find_spec("torchao") is None:
        raise OptionError(f"--weights {args.weights} needs torchao; pip install 'hotplate[bench]'")


def _contenders(args: argparse.Namespace, name: str, suite: Suite) -> list[str]:
    compares = args.compare and "--compare" in suite.takes
    wanted = args.contenders or (("plain", "hotplate") if compares else suite.contenders)
    contenders = [each for each in suite.contenders if each in wanted]
    if not contenders:
        names = ", ".join(suite.contenders)
        raise OptionError(f"--contenders leaves {name} with none; add one of {names}")
    return contenders


def _settings(
    args: argparse.Namespace, chosen: Mapping[str, Suite], settings_class: type[Settings]
) -> Settings:
    from hotplate.bench import autoencoders

    names = {field.name for field in dataclasses.fields(settings_class)} - {"is_lone_vae"}
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    if args.model not in RANDOM_MODELS + ENCODERS:
        given["is_lone_vae"] = autoencoders.is_autoencoder(args.model)
    if args.skip_cold is not None:
        given["skip_cold"] = tuple(args.skip_cold) or True
    given["memory"] = tuple(parse_size(size, "--memory") for size in args.memory or ())
    given["compare"] = {text: _parse_options(text) for text in args.compare or ()}
    given["device"] = flags.chosen_device(args)
    given["dtype"] = flags.chosen_dtype(args, given["device"])
    if any("--quantize" in suite.takes for suite in chosen.values()):
        given["quantize"] = _quantize(args, given["device"])
    settings = settings_class(**given)

    unused = ["depth"] if settings.is_pipeline else ["prompt", "variant", "scheduler"]
    unused = ["depth", "prompt", "scheduler"] if settings.is_lone_vae else unused
    for name in unused + (["depth", "height", "width", "batch"] if settings.is_encoder else []):
        if name in given:
            raise OptionError(f"--model {args.model} takes no --{name}; drop it")
    for name, suite in chosen.items():
        if settings.model_kind not in suite.models:
            kinds = ("a whole pipeline" if kind == "pipeline" else kind for kind in suite.models)
            raise OptionError(f"the {name} suite needs {' or '.join(kinds)}; give that as --model")
    return settings


def _parse_options(text: str) -> dict[str, Any]:
    """Read one value of `--compare` as keyword arguments of `accelerate`, and check them."""
    options = {}
    for pair in text.split(","):
        name, equals, value = (part.strip() for part in pair.partition("="))
        name = name.replace("-", "_")
        if not equals:
            raise OptionError(
                f"--compare {text!r} is not understood; give NAME=VALUE, or several with commas "
                "between them, as in quantize=int8,cache_interval=3"
            )
        if name in ("device", "cache_dir"):
            raise OptionError(f"--compare cannot change {name}; use --device or --work-dir")
        options[name] = OPTIONS[name].from_text(value) if name in OPTIONS else value
    Options().updated(**options)
    return options


def _quantize(args: argparse.Namespace, device: "torch.device") -> Quantize | None:
    from hotplate.quantize.formats import best_format

    return flags.chosen_quantize(args, args.quantize or best_format(device))


@contextlib.contextmanager
def _work_folder(args: argparse.Namespace) -> Iterator[Path]:
    """Make the run's folder, and check that the JSON file can be written, before any work."""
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
        yield folder


@contextlib.contextmanager
def _terminating_as_ctrl_c() -> Iterator[None]:
    """Let a time limit end the run as Ctrl-C does, with its worker stopped and its rows shown."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
