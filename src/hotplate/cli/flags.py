"""Flags that several commands share: the model, and the options of `accelerate`."""

import argparse
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hotplate.errors import HotplateWarning, OptionError
from hotplate.garbage import without_collections
from hotplate.options import DTYPES, Options
from hotplate.quantize_options import DEFAULT_LEVEL, FORMATS, HIGHEST_LEVEL, Quantize

if TYPE_CHECKING:
    import torch


def number(
    kind: Callable[[str], float], lowest: float, limit: float, wanted: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if lowest <= (value := kind(text)) < limit:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


count = number(int, 1, math.inf, "a whole number of at least 1")


def prompt(text: str) -> str:
    """Python passes on bytes that it cannot decode, and tokenizers then fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{text!a} is not UTF-8, so convert it") from None
    return text


def _word(text: str) -> str:
    return text.strip().lower()


def _flag(sets: str, help: str, **how: Any) -> tuple[list[str], dict[str, Any]]:
    return sets.split(), {"help": help, **how}


_NUMBER = {"type": float, "metavar": "X"}
_PATTERNS = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
# Each flag, with the fields of `Quantize` that it sets. Of two that set one, the later row wins.
QUANTIZE_FLAGS = {
    "--quality-level": _flag(
        "quality_level",
        f"0 quantizes everything, {HIGHEST_LEVEL} is the most careful (default: {DEFAULT_LEVEL})",
        type=int,
        metavar="N",
    ),
    "--include": _flag("include", "layers to consider (default: the denoiser's)", **_PATTERNS),
    "--exclude": _flag("exclude", "layers to keep in float", **_PATTERNS),
    "--compute-density-threshold": _flag(
        "conv_compute_density_threshold linear_compute_density_threshold",
        "keep layers with fewer operations per element moved in float",
        **_NUMBER,
    ),
    "--conv-compute-density-threshold": _flag(
        "conv_compute_density_threshold", "the same for convolutions alone", **_NUMBER
    ),
    "--linear-compute-density-threshold": _flag(
        "linear_compute_density_threshold", "the same for linears alone", **_NUMBER
    ),
    "--conv-mae-threshold": _flag(
        "conv_mae_threshold", "keep convolutions with more error (0 to 1) in float", **_NUMBER
    ),
    "--linear-mae-threshold": _flag("linear_mae_threshold", "the same for linears", **_NUMBER),
    "--calibration-prompts": _flag(
        "prompts",
        "default: built-in ones",
        type=prompt,
        nargs="+",
        action="extend",
        metavar="PROMPT",
    ),
    "--calibration-dir": _flag(
        "cache_dir", "where calibrations are kept (default: in the cache)", metavar="FOLDER"
    ),
    "--plot-calibrate-info": _flag(
        "plot_calibrate_info", "plot beside the kept calibration", action="store_true", default=None
    ),
    "--calibration-json": _flag("", "write each layer's figures here", metavar="FILE"),
    "--calibration-plot": _flag("", "plot error against density here, as HTML", metavar="FILE"),
}


_REUSE_FLAGS = (
    ("--cache-interval", 1, "run the whole denoiser only every N steps (default: 1, always)"),
    ("--cache-layer-id", 0, "the UNet's down block at which the steps between turn back"),
    ("--cache-block-id", 0, "the layer in that block (default: 0 for both)"),
)


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        required=required,
        help="a Hub id, a pipeline's folder, a bundle, or a .safetensors or .ckpt file",
    )
    add_trust_flag(group)
    group.add_argument("--variant", help="which weight files to load, such as fp16")
    group.add_argument(
        "--dtype",
        type=_word,
        choices=[*DTYPES, *DTYPES.values()],
        metavar="{fp32,bf16,fp16}",
        help="default: fp32 on a CPU, 16 bits on a GPU",
    )


def add_trust_flag(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--trust-programs",
        action="store_true",
        default=None,
        help="run the native code of a bundle that another user saved (default: build it again)",
    )


def add_size_flags(group: "argparse._ActionsContainer") -> None:
    group.add_argument("--height", type=count, metavar="PIXELS")
    group.add_argument("--width", type=count, metavar="PIXELS")
    group.add_argument("--frames", type=count, metavar="N", help="length of a video")


def add_device_flag(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1 (default: the best present)")


def add_cache_flag(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--cache-dir",
        metavar="FOLDER",
        help="for programs and calibrations (default: $HOTPLATE_CACHE, else your cache folder)",
    )


def add_accelerate_flags(parser: argparse.ArgumentParser, *, compiles: bool = True) -> None:
    group = parser.add_argument_group("acceleration")
    add_device_flag(group)
    group.add_argument(
        "--memory",
        metavar="SIZE",
        help="budget for the device, such as 8GiB or 50%% (default: what is free)",
    )
    add_cache_flag(group)
    if compiles:
        for flag, lowest, help in _REUSE_FLAGS:
            whole = number(int, lowest, math.inf, f"a whole number of at least {lowest}")
            group.add_argument(flag, type=whole, metavar="N", help=help)
        add = group.add_mutually_exclusive_group().add_argument
        add(
            "--compile",
            type=_word,
            choices=["max"],
            default=True,
            help="also build and time the GPU rewrites; later runs use the winners unasked",
        )
        add("--no-compile", dest="compile", action="store_false", help="run without a compiler")
    else:
        parser.set_defaults(compile=False)


def add_quantize_flags(
    parser: argparse.ArgumentParser,
    *only: str,
    required: bool = False,
    help: str = "quantize the layers whose measured error is small",
) -> None:
    """Add `--quantize`, and the flags that refine it: all of them, or `only` some."""
    add = parser.add_argument_group("quantization").add_argument
    add("--quantize", type=_word, choices=FORMATS, required=required, help=help)
    for flag in only or QUANTIZE_FLAGS:
        add(flag, **QUANTIZE_FLAGS[flag][1])


def value_of(args: argparse.Namespace, flag: str) -> Any:
    """None if the flag was not given, or if the command has no such flag."""
    return getattr(args, flag.removeprefix("--").replace("-", "_"), None)


def typed_quantize(args: argparse.Namespace, format: str | None) -> Quantize | None:
    given = {flag: v for flag in QUANTIZE_FLAGS if (v := value_of(args, flag)) is not None}
    if format is None:
        if given:
            raise OptionError(
                f"{next(iter(given))} does nothing without --quantize; "
                f"add --quantize with one of {', '.join(FORMATS)}"
            )
        return None
    quantize = Quantize(format)
    for flag, value in given.items():
        for field in QUANTIZE_FLAGS[flag][0]:
            try:
                quantize = dataclasses.replace(quantize, **{field: value})
            except OptionError as error:
                raise OptionError(str(error).replace(f"{field}=", f"{flag} ", 1)) from error
    return quantize


def chosen_quantize(args: argparse.Namespace, format: str | None) -> Quantize | None:
    """As typed, and checked against the device that the flags choose."""
    if quantize := typed_quantize(args, format):
        with without_collections():
            from hotplate.quantize.formats import require_format

        require_format(quantize.format, chosen_device(args))
    return quantize


def accelerate_options(args: argparse.Namespace) -> dict[str, Any]:
    """Check the flags, and return them as keyword arguments of `accelerate`.

    Those that were not typed are left out, so that a bundle's own hold.
    """
    options = Options().updated(memory=args.memory, cache_dir=args.cache_dir, compile=args.compile)
    reuse = {flag[2:].replace("-", "_"): value_of(args, flag) for flag, _, _ in _REUSE_FLAGS}
    options = options.updated(**reuse)
    options.cache_folder()  # checks $HOTPLATE_CACHE
    quantize = chosen_quantize(args, args.quantize)
    chosen, defaults = {**vars(options), "quantize": quantize}, vars(Options())
    typed = {n: v for n, v in chosen.items() if v != defaults[n] or reuse.get(n) is not None}
    return typed | {"memory": options.memory, "device": chosen_device(args)}


def chosen_device(args: argparse.Namespace) -> "torch.device":
    with without_collections():
        from hotplate.residency.device import best_device, resolve_device

    return best_device() if args.device is None else resolve_device(args.device)


def chosen_dtype(args: argparse.Namespace, device: "torch.device") -> "torch.dtype":
    import torch

    from hotplate.hf.loading import default_dtype

    if args.dtype is None:
        return default_dtype(device)
    return getattr(torch, DTYPES.get(args.dtype, args.dtype))


def load_model(args: argparse.Namespace, device: "torch.device") -> Any:
    """Load the pipeline that the flags name into host memory, in the dtype for `device`."""
    from hotplate.hf.loading import dropped_text, load_pipeline, require_dtype, takes

    dtype, is_trusted = chosen_dtype(args, device), bool(args.trust_programs)
    pipe = load_pipeline(args.model, dtype=dtype, variant=args.variant, trust_programs=is_trusted)
    if args.dtype is not None:
        require_dtype(pipe, dtype)
    if args.calibration_prompts and not takes(pipe, "prompt"):
        raise OptionError(f"{type(pipe).__name__} takes no --calibration-prompts; drop it")
    for text in args.calibration_prompts or ():
        for note in dropped_text(pipe, {"prompt": text}):
            warnings.warn(f"in calibration, {note}", HotplateWarning, stacklevel=1)
    return pipe
