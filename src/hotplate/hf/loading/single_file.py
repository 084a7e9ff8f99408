"""Pipelines from one checkpoint file, in the layout of their original trainers."""

import re
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.loaders import single_file, single_file_model, single_file_utils

from hotplate.errors import HotplateError
from hotplate.hf.loading import checks, prediction
from hotplate.hf.loading.pretrained import WHAT_A_MODEL_IS, cause_of, hub_fault, model_classes
from hotplate.hf.loading.scales import apply_scales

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
    name = index["_class_name"]
    pipeline_class: Any = getattr(diffusers, name, None)
    if not hasattr(pipeline_class, "from_single_file"):
        raise HotplateError(f"diffusers cannot load a {name} from one file like {path}; {_REMEDY}")
    settings = prediction.stated_settings(tensors, tensors.metadata, family, path)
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
    prediction.configure_scheduler(pipe, settings)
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
    """One model's tensors under diffusers' names, checked here since diffusers names no fault."""
    with init_empty_weights():
        model = kind.from_config(config)
    wanted = model.state_dict()
    mapped = single_file_model._get_single_file_loadable_mapping_class(kind)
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
    return any(re.search(each, key) for each in model._keys_to_ignore_on_load_unexpected or ())
