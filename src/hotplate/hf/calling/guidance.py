"""Which of a call's guidance arguments take effect. Pipelines accept and ignore the others."""

from collections.abc import Mapping
from typing import Any

from hotplate import hf_private
from hotplate.errors import OptionError
from hotplate.hf.calling.pipelines import defaults_of

SCALES = ("guidance_scale", "true_cfg_scale")
_ON, _OFF = 2.0, 0.0


class IgnoredArgument(OptionError):
    """The pipeline would ignore `argument`. Raising the scale `unless`, if any, changes that."""

    def __init__(self, argument: str, unless: str | None = None) -> None:
        super().__init__(argument, unless)
        self.argument, self.unless = argument, unless


def scale_name(pipe: Any) -> str:
    """Return the parameter that a guidance scale goes to. Qwen-Image has only `true_cfg_scale`."""
    defaults = defaults_of(pipe)
    has_no_other = defaults.get("guidance_scale") is None and not _embeds_guidance(pipe)
    return "true_cfg_scale" if "true_cfg_scale" in defaults and has_no_other else "guidance_scale"


def switches_cfg(pipe: Any) -> bool:
    """Whether the guidance scale turns classifier-free guidance on and off."""
    name = scale_name(pipe)
    return name in defaults_of(pipe) and _runs_cfg_with(pipe, name)


def _uses_scale(pipe: Any, name: str) -> bool:
    """Whether this scale changes the image. A step-distilled model takes one and ignores it."""
    if name not in defaults_of(pipe):
        return False
    is_embedded = name == "guidance_scale" and _embeds_guidance(pipe)
    return is_embedded or _runs_cfg_with(pipe, name)


def guidance_arguments(pipe: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given`, complete enough to take effect, or raise `IgnoredArgument`.

    A scale up to 1 and a blank negative prompt ask for no guidance, which any model can do.
    """
    arguments, defaults = dict(given), defaults_of(pipe)
    for name in SCALES:
        if name in defaults and given.get(name, 0) > 1 and not _uses_scale(pipe, name):
            raise IgnoredArgument(name)
    if "negative_prompt" in defaults:
        if given.get("true_cfg_scale", 0) > 1:  # which guides only if there is a negative prompt
            arguments.setdefault("negative_prompt", " ")
        if given.get("negative_prompt", "").strip() and not _runs_cfg(pipe, given):
            scales = (name for name in SCALES if name in defaults)
            raise IgnoredArgument(
                "negative_prompt",
                next((n for n in scales if _runs_cfg_with(pipe, n)), None),
            )
    return arguments


def _embeds_guidance(pipe: Any) -> bool:
    """Whether the denoiser takes the scale as an input, as FLUX.1-dev's and LCM's do."""
    configs = (getattr(getattr(pipe, name, None), "config", {}) for name in ("transformer", "unet"))
    return any(each.get("guidance_embeds") or each.get("time_cond_proj_dim") for each in configs)


def _runs_cfg_with(pipe: Any, scale: str) -> bool:
    scales = {name: _ON if name == scale else _OFF for name in SCALES if name in defaults_of(pipe)}
    return _runs_cfg(pipe, scales)


def _runs_cfg(pipe: Any, given: Mapping[str, Any]) -> bool:
    """Whether a call with these arguments does classifier-free guidance."""
    arguments = {name: v for name, v in {**defaults_of(pipe), **given}.items() if v is not None}
    if hasattr(pipe, "guider"):
        return pipe.guider is not None and getattr(pipe.guider, hf_private.GUIDER_ENABLED)
    rule = getattr(type(pipe), "do_classifier_free_guidance", None)
    if isinstance(rule, property) and rule.fget and "guidance_scale" in arguments:
        return bool(rule.fget(_PipelineInCall(pipe, arguments)))
    return arguments.get("true_cfg_scale", arguments.get("guidance_scale", _ON)) > 1


class _PipelineInCall:
    """A pipeline as its properties see it in a call, which stores each scale as `_name`."""

    def __init__(self, pipe: Any, arguments: Mapping[str, Any]) -> None:
        self._pipe, self._arguments = pipe, arguments

    def __getattr__(self, name: str) -> Any:
        if name.endswith("guidance_scale"):  # a further scale that is unset follows the main one
            return self._arguments.get(name.lstrip("_"), self._arguments["guidance_scale"])
        return getattr(self._pipe, name)
