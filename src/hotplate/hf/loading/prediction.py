"""What a single file's UNet predicts. diffusers assumes that of the family's base model."""

import inspect
import warnings
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import diffusers

from hotplate.errors import HotplateError, HotplateWarning

_STATED = {"v": "v_prediction", "epsilon": "epsilon"}


def stated_settings(
    keys: Container[str], metadata: Mapping[str, str], family: str, path: Path
) -> dict[str, Any]:
    """The scheduler's settings that trainers record in a file, as marker tensors or metadata."""
    if "edm_vpred.sigma_max" in keys:
        raise HotplateError(
            f"{path} has the key 'edm_vpred.sigma_max', and needs an EDM scheduler that it does "
            "not describe; give the model's folder in diffusers' layout"
        )
    settings: dict[str, Any] = {}
    stated = "v" if "v_pred" in keys else metadata.get("modelspec.prediction_type", "")
    if stated in _STATED:
        settings["prediction_type"] = _STATED[stated]
    elif family == "v2":
        message = (
            f"{path} does not say which Stable Diffusion 2 it is, so it runs as the 768-pixel "
            "one, with v-prediction; for a 512-pixel base model, give its folder or Hub id"
        )
        warnings.warn(message, HotplateWarning, stacklevel=2)
    if "ztsnr" in keys:  # only the last timestep has no signal, and other spacings skip it
        settings |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return settings


def configure_scheduler(pipe: Any, settings: Mapping[str, Any]) -> None:
    if not settings or not hasattr(pipe, "unet"):  # some trainers write "epsilon" for flows too
        return
    kind = type(pipe.scheduler)
    if settings.keys() - inspect.signature(kind.__init__).parameters.keys():
        kind = diffusers.EulerDiscreteScheduler  # PNDM would ignore a zero terminal SNR
    pipe.scheduler = kind.from_config(pipe.scheduler.config, **settings)
