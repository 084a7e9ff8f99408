"""Load a pipeline that a user names, and call it without knowing its family."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import numpy as np
import torch
import transformers
from diffusers.loaders import single_file_utils

from hotplate.bundle import hub, manifest
from hotplate.errors import HotplateError, OptionError, summary

_CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt")
_VARIANT_FILE = re.compile(r"[^.]+\.([^.]+?)(-\d+-of-\d+)?\.(safetensors|bin)")
_WHAT_A_MODEL_IS = "give a Hub id, a pipeline's folder, or a .safetensors or .ckpt file"
_FRAME_COUNTS = ("num_frames", "video_length")


def hide_progress_bars() -> None:
    """Of the libraries' bars only those of downloads say anything."""
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()  # transformers switches them off with its own


def default_dtype(device: torch.device) -> torch.dtype:
    """16 bits where they are fast; bf16 where there is a choice, as large models overflow fp16."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native else torch.float16
    return {"xpu": torch.bfloat16, "mps": torch.float16}.get(device.type, torch.float32)


def load_pipeline(
    model: str, *, dtype: torch.dtype, variant: str | None = None, trust_programs: bool = False
) -> Any:
    """Load a Hub id, a pipeline's folder or a single checkpoint file into host memory.

    A bundle comes back accelerated, in the dtypes that it was saved with.
    """
    try:
        path = Path(model).expanduser()
        is_bundle = manifest.is_in(path)
    except (OSError, RuntimeError) as error:  # the second for an unknown ~user
        raise HotplateError(
            f"model {model!r} cannot be reached: {summary(error)}; "
            "check the path and its permissions"
        ) from error
    if model and is_bundle:
        return _load_bundle(model, variant, trust_programs)
    if model and path.is_dir():
        return _load_folder(path, dtype, variant)
    if path.is_file():
        if variant is not None:
            raise OptionError(f"{path} is a single file, which has no variants; drop --variant")
        return _load_single_file(path, dtype)
    if model.endswith(_CHECKPOINT_SUFFIXES) or not hub.is_id(model):
        raise HotplateError(f"model {model!r} does not exist; {_WHAT_A_MODEL_IS}")
    try:
        folder = diffusers.DiffusionPipeline.download(model, variant=variant)
    except Exception as error:
        if hub.has_bundle(model):
            return _load_bundle(model, variant, trust_programs)
        if variant is not None and isinstance(error, ValueError) and "variant" in str(error):
            raise OptionError(f"{model} has no variant {variant!r}; drop --variant") from error
        raise HotplateError(f"cannot load {model!r}: {_hub_fault(model, error)}") from error
    return _from_pretrained(Path(folder), model, dtype, variant)


def _load_bundle(model: str, variant: str | None, trust_programs: bool) -> Any:
    from hotplate.bundle.reader import load  # which imports the whole runtime

    if variant is not None:
        raise OptionError(f"{model} is a bundle, which has no variants; drop --variant")
    pipe = load(model, trust_programs=trust_programs)
    if not isinstance(pipe, diffusers.DiffusionPipeline):
        raise HotplateError(
            f"{model} holds a lone {type(pipe).__name__} and no pipeline; "
            "load it from Python with hotplate.load"
        )
    return pipe


def require_dtype(pipe: Any, dtype: torch.dtype) -> None:
    """For a dtype that the user named. A bundle has its own, which its programs are built for."""
    from hotplate.pipeline.bundled import origin_of

    models = [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]
    dtypes = {weight.dtype for model in filter(origin_of, models) for weight in model.parameters()}
    if dtypes and dtype not in dtypes:
        raise OptionError(
            f"the bundle was built in {' and '.join(sorted(map(str, dtypes)))}, not in {dtype}; "
            "drop --dtype, or build it again from the checkpoint"
        )


def _load_folder(folder: Path, dtype: torch.dtype, variant: str | None) -> Any:
    if not (folder / "model_index.json").is_file():
        raise HotplateError(
            f"{folder} is not a diffusers pipeline, as it has no model_index.json; "
            f"{_WHAT_A_MODEL_IS}"
        )
    weights = [*folder.glob("*/*.safetensors"), *folder.glob("*/*.bin")]
    present = {match[1] if (match := _VARIANT_FILE.fullmatch(f.name)) else None for f in weights}
    if present and variant not in present:
        lacks = "only variants of its weights" if variant is None else f"no variant {variant!r}"
        remedies = sorted(f"pass --variant {v}" if v else "drop --variant" for v in present)
        raise OptionError(f"{folder} has {lacks}; {', or '.join(remedies)}")
    return _from_pretrained(folder, str(folder), dtype, variant)


def _from_pretrained(folder: Path, name: str, dtype: torch.dtype, variant: str | None) -> Any:
    try:
        return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, variant=variant)
    except Exception as error:  # every file format and component has errors of its own
        raise HotplateError(
            f"cannot load {name}: {summary(error)}; check that its files are complete, that "
            f"diffusers {diffusers.__version__} supports it, and whether it needs a --variant"
        ) from error


def _load_single_file(path: Path, dtype: torch.dtype) -> Any:
    repo = _config_repo(path)
    try:
        name = diffusers.DiffusionPipeline.load_config(repo)["_class_name"]
    except OSError as error:
        raise HotplateError(
            f"{path} holds only weights, and its configuration comes from {repo!r}: "
            f"{_hub_fault(repo, error)}"
        ) from error
    remedy = "give a checkpoint that holds every component, or the model's Hub id or folder"
    pipeline_class = getattr(diffusers, name, None)
    if not hasattr(pipeline_class, "from_single_file"):
        raise HotplateError(f"diffusers cannot load a {name} from one file like {path}; {remedy}")
    try:
        return getattr(diffusers, name).from_single_file(str(path), config=repo, dtype=dtype)
    except Exception as error:
        raise HotplateError(f"cannot load {path} as {name}: {summary(error)}; {remedy}") from error


def _config_repo(path: Path) -> str:
    """The Hub repository whose configuration fits the checkpoint, going by its tensors' names."""
    try:
        checkpoint = single_file_utils.load_single_file_checkpoint(str(path))
        kind = single_file_utils.infer_diffusers_model_type(checkpoint)
    except Exception as error:
        raise HotplateError(
            f"{path} is damaged or is not a checkpoint; download it again, or {_WHAT_A_MODEL_IS}"
        ) from error
    # diffusers takes whatever it does not know, such as a LoRA, for Stable Diffusion 1.
    if kind == "v1" and not any(key.startswith("model.diffusion_model.") for key in checkpoint):
        raise HotplateError(
            f"{path} holds no pipeline that diffusers knows; "
            "give a whole checkpoint, not a LoRA or a single component"
        )
    return single_file_utils.fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]


def _hub_fault(repo: str, error: BaseException) -> str:
    lacking = f"it is not a diffusers pipeline, as it has no model_index.json; {_WHAT_A_MODEL_IS}"
    return hub.fault(repo, error, lacking) or f"{summary(error)}; {_WHAT_A_MODEL_IS}"


class OwnLoras:
    """The LoRAs that a bundle has active are part of its model, and others run beside them."""

    def __init__(self, pipe: Any) -> None:
        models = (m for m in pipe.components.values() if isinstance(m, torch.nn.Module))
        layers: Iterator[Any] = (x for m in models for x in m.modules() if hasattr(x, "base_layer"))
        self._active = {x: list(x.active_adapters) for x in layers if not x.disable_adapters}

    def restore(self) -> None:
        """Call after `set_adapters` or `disable_lora`, which switch them off but keep scales."""
        for layer, own in self._active.items():
            others = [] if layer.disable_adapters else layer.active_adapters
            layer.set_adapter(list(dict.fromkeys([*own, *others])))
            layer.enable_adapters(True)


def takes(pipe: Any, *names: str) -> bool:
    """Whether a call of `pipe` has a parameter with any of these names."""
    return any(name in inspect.signature(pipe.__call__).parameters for name in names)


def makes_video(pipe: Any) -> bool:
    return takes(pipe, *_FRAME_COUNTS)


def denoiser_name(pipe: Any) -> str:
    for name in ("transformer", "unet"):
        if isinstance(getattr(pipe, name, None), torch.nn.Module):
            return name
    raise HotplateError(f"{type(pipe).__name__} has no transformer or unet; give another --model")


class _FirstStep(Exception):
    """Ends a pipeline's call, and carries the arguments of its first step."""


def run_to_first_step(pipe: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Call `pipe` until it reaches its denoiser, and return that call's `(args, kwargs)`."""

    def stop(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _FirstStep(args, kwargs)

    with getattr(pipe, denoiser_name(pipe)).register_forward_pre_hook(stop, with_kwargs=True):
        try:
            pipe(**arguments)
        except _FirstStep as step:
            return step.args
    raise HotplateError(f"{type(pipe).__name__} never calls its denoiser; give another --model")


@contextlib.contextmanager
def explaining_refusals(pipe: Any) -> Iterator[None]:
    try:
        yield
    except HotplateError:
        raise
    except ValueError as error:  # how pipelines refuse a size or a number of steps
        raise HotplateError(f"{type(pipe).__name__} refused the request: {error}") from error
    except (IndexError, RuntimeError, MemoryError) as error:  # and where they do not check
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise HotplateError(
            f"{type(pipe).__name__} failed ({cause}); check that the model supports this size and "
            "number of steps, or pass --verbose to see where"
        ) from error


def call_arguments(
    pipe: Any,
    *,
    prompt: str | None = None,
    negative_prompt: str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    guidance_scale: float | None = None,
) -> dict[str, Any]:
    """Return keyword arguments for one call of `pipe`. `None` leaves the pipeline's default.

    What the pipeline would ignore is refused. A seed becomes a generator, which one call uses up.
    """
    family = type(pipe).__name__
    parameters = inspect.signature(pipe.__call__).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    if "prompt" in parameters and prompt is None:
        raise OptionError(f"{family} needs a prompt; pass --prompt")
    if negative_prompt is not None and defaults.get("true_cfg_scale") == 1:
        raise OptionError(f"{family} is distilled and ignores --negative-prompt; drop it")
    if (height is None) != (width is None) and hasattr(pipe, "unet") and hasattr(pipe, "vae"):
        # Stable Diffusion goes back to its default for both when one is missing.
        side = np.broadcast_to(pipe.unet.config.sample_size, 2) * pipe.vae_scale_factor
        height, width = height or int(side[0]), width or int(side[1])
    guidance = "guidance_scale"
    if "true_cfg_scale" in parameters and defaults.get("guidance_scale") is None:
        # Qwen-Image ignores `guidance_scale`, and guides only when it has a negative prompt.
        guidance = "true_cfg_scale"
        if guidance_scale is not None and negative_prompt is None:
            negative_prompt = " "

    generator = None if seed is None else torch.Generator().manual_seed(seed)
    arguments = {}
    for flag, value, names in (
        ("--prompt", prompt, ("prompt",)),
        ("--negative-prompt", negative_prompt, ("negative_prompt",)),
        ("--seed", generator, ("generator",)),
        ("--steps", steps, ("num_inference_steps",)),
        ("--height", height, ("height",)),
        ("--width", width, ("width",)),
        ("--frames", frames, _FRAME_COUNTS),
        ("--guidance-scale", guidance_scale, (guidance,)),
    ):
        if value is None:
            continue
        name = next((name for name in names if name in parameters), None)
        if name is None:
            raise OptionError(f"{family} takes no {flag}; drop it")
        arguments[name] = value

    for name, parameter in parameters.items():
        named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if named and parameter.default is parameter.empty and name not in arguments:
            raise HotplateError(
                f"{family} needs {name!r}, which the command line cannot give; "
                "call it from Python after hotplate.accelerate(pipe)"
            )
    return arguments
