"""Pipelines from one checkpoint file, in the layout of their original trainers."""

import inspect
import re
import warnings
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.loaders import single_file, single_file_model, single_file_utils

from hotplate import hf_private
from hotplate.errors import HotplateError, HotplateWarning
from hotplate.loading import checks
from hotplate.loading.pretrained import WHAT_A_MODEL_IS, cause_of, hub_fault, model_classes
from hotplate.loading.scaled_fp8 import apply_scales

_PREDICTION_TYPES = {"v": "v_prediction", "epsilon": "epsilon"}
_REMEDY = "give a checkpoint that holds every component, or the model's Hub id or folder"


def load_single_file(path: Path, dtype: torch.dtype) -> Any:
    """Load the models from tensors whose scales are applied, and leave the rest to diffusers."""
    tensors, family = _read(path)
    repo = single_file_utils.fetch_diffusers_config(tensors)["pretrained_model_name_or_path"]
    try:
        index = diffusers.DiffusionPipeline.load_config(repo)
    except OSError as error:
        raise HotplateError(
            f"{path} holds only weights, and its configuration comes from {repo!r}: "
            f"{hub_fault(repo, error)}"
        ) from error
    name = index[hf_private.CLASS_NAME]
    pipeline_class: Any = getattr(diffusers, name, None)
    if not hasattr(pipeline_class, "from_single_file"):
        raise HotplateError(f"diffusers cannot load a {name} from one file like {path}; {_REMEDY}")
    settings = _scheduler_settings(tensors, tensors.metadata, family, path)
    apply_scales(tensors, tensors.metadata, dtype, path)
    try:
        models = {
            part: _load_model(kind, part, tensors, repo, dtype, f"the {part} of {path}")
            for part, kind in model_classes(index).items()
            if part not in single_file.SINGLE_FILE_OPTIONAL_COMPONENTS
        }
        pipe = pipeline_class.from_single_file(str(path), config=repo, dtype=dtype, **models)
    except HotplateError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else cause_of(error)
        raise HotplateError(f"cannot load {path} as {name}: {cause}; {_REMEDY}") from error
    _configure_scheduler(pipe, settings)
    return checks.checked(pipe, str(path))


def _read(path: Path) -> tuple[Any, str]:
    """Return the checkpoint's tensors, and the family that their names suggest."""
    try:
        tensors = single_file_utils.load_single_file_checkpoint(str(path))
        family = single_file_utils.infer_diffusers_model_type(tensors)
    except Exception as error:
        raise HotplateError(
            f"{path} is damaged or is not a checkpoint; download it again, or {WHAT_A_MODEL_IS}"
        ) from error
    # diffusers takes whatever it does not know, such as a LoRA, for Stable Diffusion 1.
    if family == "v1" and not any(key.startswith("model.diffusion_model.") for key in tensors):
        raise HotplateError(
            f"{path} holds no pipeline that diffusers knows; "
            "give a whole checkpoint, not a LoRA or a single component"
        )
    return tensors, family


def _load_model(
    kind: Any, part: str, tensors: Any, repo: str, dtype: torch.dtype, label: str
) -> torch.nn.Module:
    if issubclass(kind, diffusers.FromOriginalModelMixin):
        converted = _converted(kind, kind.load_config(repo, subfolder=part), tensors, label)
        return kind.from_single_file(converted, config=repo, subfolder=part, dtype=dtype)
    model = single_file.load_single_file_sub_model(
        kind.__module__, kind.__name__, part, tensors, None, False, repo, torch_dtype=dtype
    )
    if missing := checks.unfilled(model):  # a file may hold T5's embeddings under either name
        model.tie_weights(missing_keys=missing)
    return model


def _converted(kind: Any, config: dict[str, Any], tensors: Any, label: str) -> dict[str, Any]:
    """Return one model's tensors under diffusers' names, checked, as diffusers names no fault."""
    with init_empty_weights():
        model = kind.from_config(config)
    wanted = model.state_dict()
    mapped = hf_private.single_file_class_name(kind)
    convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[mapped]["checkpoint_mapping_fn"]
    found = {k: v for k, v in convert(checkpoint=tensors, config=config).items() if v is not None}
    if not found:
        raise HotplateError(f"{label} is missing; {_REMEDY}")
    checks.check_keys(
        model,
        label,
        missing=wanted.keys() - found.keys(),
        mismatched=[key for key in wanted.keys() & found if wanted[key].shape != found[key].shape],
        unused=[key for key in found.keys() - wanted.keys() if not _is_spare(model, key)],
    )
    return {key: found[key] for key in wanted}


def _is_spare(model: Any, key: str) -> bool:
    return any(re.search(each, key) for each in getattr(model, hf_private.IGNORED_ON_LOAD) or ())


def _scheduler_settings(
    keys: Container[str], metadata: Mapping[str, str], family: str, path: Path
) -> dict[str, Any]:
    """Return the scheduler's settings that the file records, as marker tensors or metadata.

    diffusers ignores them, and assumes those of the family's base model.
    """
    if "edm_vpred.sigma_max" in keys:
        raise HotplateError(
            f"{path} has the key 'edm_vpred.sigma_max', and needs an EDM scheduler that it does "
            "not describe; give the model's folder in diffusers' layout"
        )
    settings: dict[str, Any] = {}
    stated = "v" if "v_pred" in keys else metadata.get("modelspec.prediction_type", "")
    if stated in _PREDICTION_TYPES:
        settings["prediction_type"] = _PREDICTION_TYPES[stated]
    elif family == "v2":
        message = (
            f"{path} does not say which Stable Diffusion 2 it is, so it runs as the 768-pixel "
            "one, with v-prediction; for a 512-pixel base model, give its folder or Hub id"
        )
        warnings.warn(message, HotplateWarning, stacklevel=2)
    if "ztsnr" in keys:  # only the last timestep has no signal, and other spacings skip it
        settings |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return settings


def _configure_scheduler(pipe: Any, settings: Mapping[str, Any]) -> None:
    if not settings or not hasattr(pipe, "unet"):  # some trainers write "epsilon" for flows too
        return
    kind = type(pipe.scheduler)
    if settings.keys() - inspect.signature(kind.__init__).parameters.keys():
        kind = diffusers.EulerDiscreteScheduler  # PNDM would ignore a zero terminal SNR
    pipe.scheduler = kind.from_config(pipe.scheduler.config, **settings)
