"""Pipelines from one checkpoint file, in the layout of their original trainers."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils

from hotplate.errors import HotplateError, summary
from hotplate.loading.pretrained import WHAT_A_MODEL_IS, hub_fault


def load_single_file(path: Path, dtype: torch.dtype) -> Any:
    repo = _config_repo(path)
    try:
        name = diffusers.DiffusionPipeline.load_config(repo)["_class_name"]
    except OSError as error:
        raise HotplateError(
            f"{path} holds only weights, and its configuration comes from {repo!r}: "
            f"{hub_fault(repo, error)}"
        ) from error
    remedy = "give a checkpoint that holds every component, or the model's Hub id or folder"
    pipeline_class: Any = getattr(diffusers, name, None)
    if not hasattr(pipeline_class, "from_single_file"):
        raise HotplateError(f"diffusers cannot load a {name} from one file like {path}; {remedy}")
    try:
        return pipeline_class.from_single_file(str(path), config=repo, dtype=dtype)
    except Exception as error:
        raise HotplateError(f"cannot load {path} as {name}: {summary(error)}; {remedy}") from error


def _config_repo(path: Path) -> str:
    """The Hub repository whose configuration fits the checkpoint, going by its tensors' names."""
    try:
        checkpoint = single_file_utils.load_single_file_checkpoint(str(path))
        kind = single_file_utils.infer_diffusers_model_type(checkpoint)
    except Exception as error:
        raise HotplateError(
            f"{path} is damaged or is not a checkpoint; download it again, or {WHAT_A_MODEL_IS}"
        ) from error
    # diffusers takes whatever it does not know, such as a LoRA, for Stable Diffusion 1.
    if kind == "v1" and not any(key.startswith("model.diffusion_model.") for key in checkpoint):
        raise HotplateError(
            f"{path} holds no pipeline that diffusers knows; "
            "give a whole checkpoint, not a LoRA or a single component"
        )
    return single_file_utils.fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
