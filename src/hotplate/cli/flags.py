"""Flags that several commands share: the model, and the options of `accelerate`."""

import argparse
from typing import TYPE_CHECKING, Any

from hotplate.options import Options

if TYPE_CHECKING:
    import torch

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        required=required,
        help="a Hub id, a pipeline's folder, or a .safetensors or .ckpt file",
    )
    group.add_argument("--variant", help="which weight files to load, such as fp16")
    group.add_argument(
        "--dtype",
        type=str.lower,
        choices=[*_DTYPES, *_DTYPES.values()],
        metavar="{fp32,bf16,fp16}",
        help="default: fp32 on a CPU, 16 bits on a GPU",
    )


def add_device_flag(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--device", help="such as cpu, cuda or cuda:1 (default: the best present)")


def add_cache_flag(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--cache-dir",
        metavar="FOLDER",
        help="where programs are kept (default: $HOTPLATE_CACHE, else your cache folder)",
    )


def add_accelerate_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("acceleration")
    add_device_flag(group)
    group.add_argument(
        "--memory",
        metavar="SIZE",
        help="budget for the device, such as 8GiB or 50%% (default: what is free)",
    )
    add_cache_flag(group)
    group.add_argument(
        "--no-compile", dest="compile", action="store_false", help="run without a compiler"
    )


def accelerate_options(args: argparse.Namespace) -> dict[str, Any]:
    """Check the flags, and return them as keyword arguments of `accelerate`."""
    options = Options().updated(memory=args.memory, cache_dir=args.cache_dir, compile=args.compile)
    options.cache_folder()  # checks $HOTPLATE_CACHE
    return {**vars(options), "device": chosen_device(args)}


def chosen_device(args: argparse.Namespace) -> "torch.device":
    from hotplate.residency.device import best_device, resolve_device

    if args.device is None:
        return best_device()
    return resolve_device(int(args.device) if args.device.isdecimal() else args.device)


def chosen_dtype(args: argparse.Namespace, device: "torch.device") -> "torch.dtype":
    import torch

    from hotplate.loading import default_dtype

    if args.dtype is None:
        return default_dtype(device)
    return getattr(torch, _DTYPES.get(args.dtype, args.dtype))


def load_model(args: argparse.Namespace, device: "torch.device") -> Any:
    """Load the pipeline that the flags name into host memory, in the dtype for `device`."""
    import diffusers
    import huggingface_hub
    import transformers

    from hotplate.loading import load_pipeline

    # Of the libraries' progress bars only those of downloads say anything, and transformers
    # switches those off with its own.
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()
    return load_pipeline(args.model, dtype=chosen_dtype(args, device), variant=args.variant)
