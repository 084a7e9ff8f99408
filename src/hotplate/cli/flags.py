"""Flags that several commands share, and what they mean: the model, and `accelerate`'s options."""

import argparse
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from hotplate.errors import HotplateWarning, OptionError
from hotplate.garbage import without_collections
from hotplate.options import OPTIONS, Options, parse_dtype
from hotplate.quantize_options import DEFAULT_LEVEL, FORMATS, HIGHEST_LEVEL, Quantize

if TYPE_CHECKING:
    import torch

    from hotplate.hf.calling import GenerationRequest

Group = argparse._ActionsContainer  # a parser, or a group of its flags


def number(
    kind: Callable[[str], float], lowest: float, limit: float, wanted: str
) -> Callable[[str], float]:
    """Return an argparse type for numbers from `lowest` to under `limit`."""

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
    """Refuse bytes that Python could not decode, on which tokenizers fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"{text!a} is not UTF-8, so convert it") from None
    return text


def _dtype(text: str) -> str:
    try:
        return parse_dtype(text, "dtype")
    except OptionError as error:  # argparse would drop its message
        raise argparse.ArgumentTypeError(str(error)) from error


class _QuantizeFlag(NamedTuple):
    fields: list[str]  # of `Quantize`, which it sets
    details: dict[str, Any]  # for `add_argument`


def _flag(fields: str, help: str, **details: Any) -> _QuantizeFlag:
    return _QuantizeFlag(fields.split(), {"help": help, **details})


_NUMBER = {"type": float, "metavar": "X"}
_PATTERNS = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
# Of two flags that set one field, the later row wins.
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


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        required=True,
        help="a Hub id, a pipeline's folder, a bundle, or a .safetensors or .ckpt file",
    )
    add_loading_flags(group)


def add_loading_flags(group: Group) -> None:
    """Add the flags that say how a model is loaded."""
    group.add_argument(
        "--trust-programs",
        action="store_true",
        default=None,
        help="run the native code of a bundle that another user saved (default: build it again)",
    )
    group.add_argument("--variant", help="which weight files to load, such as fp16")
    group.add_argument(
        "--dtype",
        type=_dtype,
        metavar="{fp32,bf16,fp16}",
        help="default: fp32 on a CPU, 16 bits on a GPU",
    )


def add_size_flags(group: Group) -> None:
    group.add_argument("--height", type=count, metavar="PIXELS")
    group.add_argument("--width", type=count, metavar="PIXELS")
    group.add_argument("--frames", type=count, metavar="N", help="length of a video")


def typed_size(args: argparse.Namespace) -> "GenerationRequest":
    """Return the part of a request that `add_size_flags` sets."""
    return {"height": args.height, "width": args.width, "frames": args.frames}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_option_flag(group: Group, name: str, **overrides: Any) -> None:
    """Add the flag of one of `accelerate`'s options. Its value is None unless it is typed."""
    spec = OPTIONS[name]
    flag, off_flag, help = flag_of(name), flag_of(f"no_{name}"), spec.help.replace("%", "%%")
    if isinstance(spec.default, bool) and not spec.choices:
        switch = off_flag if spec.default else flag
        group.add_argument(
            switch, dest=name, action="store_const", const=not spec.default, help=help
        )
        return
    if spec.off_help:
        group = group.add_mutually_exclusive_group()
    details: dict[str, Any] = {"choices": spec.choices, "metavar": spec.metavar, "help": help}
    group.add_argument(flag, type=spec.from_text, **details | overrides)
    if spec.off_help:
        group.add_argument(
            off_flag, dest=name, action="store_const", const=False, help=spec.off_help
        )


def add_accelerate_flags(parser: argparse.ArgumentParser, *, only_local: bool = False) -> None:
    """Add a flag for every option, or only for those about the machine. `--quantize` is apart."""
    group = parser.add_argument_group("acceleration")
    for name, spec in OPTIONS.items():
        if name != "quantize" and (spec.is_local or not only_local):
            add_option_flag(group, name)


def add_quantize_flags(parser: argparse.ArgumentParser, *only: str, **overrides: Any) -> None:
    """Add `--quantize`, and the flags that refine it: all of them, or `only` some."""
    group = parser.add_argument_group("quantization")
    add_option_flag(group, "quantize", **overrides)
    for flag in only or QUANTIZE_FLAGS:
        group.add_argument(flag, **QUANTIZE_FLAGS[flag].details)


def value_of(args: argparse.Namespace, flag: str) -> Any:
    """Return a flag's value: None if it was not given, or if the command has no such flag."""
    return getattr(args, flag.removeprefix("--").replace("-", "_"), None)


def typed_quantize(args: argparse.Namespace, format: str | None) -> Quantize | None:
    """Return the `Quantize` that `format` and the refining flags describe."""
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
        for field in QUANTIZE_FLAGS[flag].fields:
            try:
                quantize = dataclasses.replace(quantize, **{field: value})
            except OptionError as error:
                raise OptionError(str(error).replace(f"{field}=", f"{flag} ", 1)) from error
    return quantize


def chosen_quantize(args: argparse.Namespace, format: str | None) -> Quantize | None:
    """Return the typed `Quantize`, checked against the device that the flags choose."""
    if quantize := typed_quantize(args, format):
        with without_collections():
            from hotplate.quantize.formats import require_format

        require_format(quantize.format, chosen_device(args))
    return quantize


def typed_options(args: argparse.Namespace) -> dict[str, Any]:
    """Check and return the options that flags name, so that a file's or a bundle's others hold."""
    options = {
        name: spec.checked(value, flag_of(name))
        for name, spec in OPTIONS.items()
        if (value := getattr(args, name, None)) is not None
    }
    if quantize := typed_quantize(args, getattr(args, "quantize", None)):
        options["quantize"] = quantize
    return options


def accelerate_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `accelerate`, checked against this machine."""
    options = typed_options(args)
    Options(**options).cache_folder()  # checks $HOTPLATE_CACHE before the model loads
    chosen_quantize(args, args.quantize)
    return {"memory": None} | options | {"device": chosen_device(args)}


def chosen_device(args: argparse.Namespace) -> "torch.device":
    with without_collections():
        from hotplate.residency.backends import best_device, resolve_device

    return best_device() if args.device is None else resolve_device(args.device)


def chosen_dtype(args: argparse.Namespace, device: "torch.device") -> "torch.dtype":
    import torch

    from hotplate.loading import default_dtype

    if args.dtype is None:
        return default_dtype(device)
    return getattr(torch, args.dtype)


def load_model(args: argparse.Namespace, device: "torch.device") -> Any:
    """Load the pipeline that the flags name into host memory, in the dtype for `device`."""
    from hotplate.hf.calling import dropped_text, takes
    from hotplate.loading import load_for_device

    is_trusted = bool(args.trust_programs)
    pipe = load_for_device(
        args.model, device, dtype=args.dtype, variant=args.variant, trust_programs=is_trusted
    )
    if args.calibration_prompts and not takes(pipe, "prompt"):
        raise OptionError(f"{type(pipe).__name__} takes no --calibration-prompts; drop it")
    for text in args.calibration_prompts or ():
        for note in dropped_text(pipe, {"prompt": text}):
            warnings.warn(f"in calibration, {note}", HotplateWarning, stacklevel=1)
    return pipe
