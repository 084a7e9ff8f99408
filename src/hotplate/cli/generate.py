"""`hotplate generate`: write an image or a video."""

import argparse
import math
import secrets
import warnings
from typing import TYPE_CHECKING, Any

import hotplate
from hotplate.cli import flags, loras, output
from hotplate.cli.output import CalibrationOutput
from hotplate.errors import HotplateError, HotplateWarning, OptionError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    seed = flags.number(int, 0, 2**64, "a whole number from 0 to 2^64 - 1")
    scale = flags.number(float, 0, math.inf, "a number of at least 0")
    rate = flags.number(float, 0.1, 1000, "a rate from 0.1 to under 1000")
    flags.add_model_flags(parser)
    group = parser.add_argument_group("generation", "defaults are the model's own")
    group.add_argument("--prompt", type=flags.prompt, help="needed if the model takes one")
    group.add_argument(
        "--negative-prompt", type=flags.prompt, metavar="PROMPT", help="what to steer away from"
    )
    group.add_argument("--seed", type=seed, metavar="N", help="default: random, and printed")
    group.add_argument("--steps", type=flags.count, metavar="N", help="denoising steps")
    flags.add_size_flags(group)
    group.add_argument("--guidance-scale", type=scale, metavar="SCALE")
    loras.add_lora_flag(group)
    group = parser.add_argument_group("output")
    group.add_argument(
        "--output",
        metavar="FILE",
        help="its suffix chooses the format (default: output.png, or output.mp4 for a video)",
    )
    group.add_argument("--fps", type=rate, help="frame rate of a video (default: 16)")
    flags.add_accelerate_flags(parser)
    flags.add_quantize_flags(parser)


def run(args: argparse.Namespace) -> int:
    path = output.checked_path("output.png" if args.output is None else args.output)
    options = flags.accelerate_options(args)
    files = CalibrationOutput.checked(args, path)
    pipe = flags.load_model(args, options["device"])

    from hotplate.hf import calling

    seed = secrets.randbits(32) if args.seed is None else args.seed
    arguments = calling.call_arguments(
        pipe,
        defaults=flags.typed_size(args),
        prompt=args.prompt,
        negative_prompt=args.negative_prompt,
        seed=seed,
        steps=args.steps,
        guidance_scale=args.guidance_scale,
    )
    video = calling.makes_video(pipe) and args.frames != 1
    if video and args.output is None:
        path = path.with_suffix(".mp4")
    output.require_format(path, video=video)
    if args.fps is not None and not video:
        raise OptionError("--fps does nothing for an image; drop it")
    for note in calling.dropped_text(pipe, arguments):
        warnings.warn(note, HotplateWarning, stacklevel=1)

    pipe = hotplate.accelerate(pipe, **options)
    if args.lora:
        loras.load_loras(pipe, args.lora)
    pipe.set_progress_bar_config(desc="generating", unit="step")
    frames = _generate(pipe, arguments)
    output.write(frames, path, args.fps or 16)

    count, height, width, _ = frames.shape
    for name, drawn in {"frames": count, "height": height, "width": width}.items():
        if (asked := getattr(args, name)) not in (None, drawn):
            message = f"{type(pipe).__name__} cannot draw --{name} {asked}, and drew {drawn}"
            warnings.warn(message, HotplateWarning, stacklevel=1)
    length = f", {count} frames" if video else ""
    print(report := hotplate.report(pipe))
    files.write(report.calibration)
    if report.programs_pending:
        print("pending builds end here; later runs continue them, and one without --compile waits")
    print(f"wrote {path} ({width}x{height}{length}) with seed {seed}")
    return 0


def _generate(pipe: Any, arguments: dict[str, Any]) -> "NDArray[Any]":
    """Return 8-bit frames of shape (frames, height, width, channels)."""
    import torch

    from hotplate.hf import calling

    with calling.explaining_refusals(pipe):
        # Pipelines without a VAE fail to convert bf16 to any other output type.
        result = pipe(**arguments, output_type="pt")
    if calling.flagged_images(result):
        raise HotplateError(
            "the model's safety checker replaced the image with a black one; "
            "change the prompt or the seed"
        )
    pixels = result[0][0]
    if not isinstance(pixels, torch.Tensor) or pixels.ndim not in (3, 4):
        raise HotplateError(
            f"{type(pipe).__name__} returned neither an image nor a video; "
            "call it from Python after hotplate.accelerate(pipe)"
        )
    if not pixels.isfinite().all():
        raise HotplateError(
            f"the model's output is not finite in {pipe.dtype}; "
            "if it overflowed, pass --dtype bf16 or fp32, and otherwise check its weights"
        )
    return calling.to_uint8(pixels.reshape(-1, *pixels.shape[-3:]).cpu())
