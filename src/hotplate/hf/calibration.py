"""Decides when a pipeline's models are calibrated: at the start of the first call that needs it.

quantize/calibration/ does the work. This module gives it the models and their sample inputs.
"""

import copy
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from hotplate.errors import BundleError, OptionError
from hotplate.hf import calibration_samples, conventions
from hotplate.hf.model_state import model_state_of
from hotplate.hf.offload_hooks import DeviceMarker
from hotplate.hf_private import DIFFUSERS_HOOK, HF_HOOK
from hotplate.quantize.calibration import run
from hotplate.quantize.calibration.measure import Sample
from hotplate.quantize.convert import ModelHandle
from hotplate.quantize.formats import require_format
from hotplate.quantize.layers import is_cast_layerwise, quantizable
from hotplate.quantize_options import Quantize, matches
from hotplate.runtime.partition import find_structure
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.runtime.values import on_device


class HuggingFace:
    """The `ShadowRules` of models from diffusers and transformers."""

    shared_types: tuple[type, ...] = (DiffusionPipeline,)
    keeps_hook = staticmethod(conventions.captures_outputs)
    used_outputs = staticmethod(conventions.used_outputs)

    def adjust(self, shadow: nn.Module, original: nn.Module) -> None:
        attributes = vars(shadow)
        attributes.pop(DIFFUSERS_HOOK, None)
        if (processor := attributes.get("processor")) is not None:
            if processor is vars(original).get("processor"):  # a library's, so not copied yet
                processor = attributes["processor"] = copy.copy(processor)
            conventions.use_native_attention(processor)
        conventions.use_native_attention(shadow)  # a processor may be a module itself

    def mark_device(self, root: nn.Module, device: torch.device) -> None:
        vars(root)[HF_HOOK] = DeviceMarker(device)

    def arguments(self, root: nn.Module, device: torch.device, args: Any, kwargs: Any) -> Sample:
        return on_device(device, args, conventions.without_key_value_cache(root, kwargs))


def is_reachable(name: str, model: nn.Module) -> bool:
    """Whether calibration sees a model's calls: those of `forward`, on a pipeline's own attribute.

    That leaves out VAEs, and ControlNets in a list.
    """
    return not hasattr(model, "decode") and "." not in name


def can_be_quantized(name: str, model: nn.Module) -> bool:
    return is_reachable(name, model) and not is_cast_layerwise(model.parameters())


def check(settings: Quantize, models: Mapping[str, nn.Module], device: torch.device) -> None:
    """Raise an `OptionError` if the format does not suit `device`, or a pattern matches nothing."""
    require_format(settings.format, device)
    layers = [
        (name, layer)
        for name, model in models.items()
        if can_be_quantized(name, model)
        for layer in _layer_names(model)
    ]
    for option in ("include", "exclude"):
        for pattern in getattr(settings, option):
            if not any(matches(pattern, *layer) for layer in layers):
                names = [".".join(layer).lstrip(".") for layer in layers]
                close = difflib.get_close_matches(pattern, names, n=1, cutoff=0)
                example = f"; names look like {close[0]!r}" if close else ""
                raise OptionError(
                    f"the {option} pattern {pattern!r} matches no float linear or convolution in "
                    f"the blocks of a denoiser or an encoder{example}"
                )
    if settings.exclude and not any(settings.covers(*layer) for layer in layers):
        raise OptionError("no layer is left to quantize; narrow exclude, or drop quantize")


def _layer_names(model: nn.Module) -> list[str]:
    structure = find_structure(model, lambda module: True, whole=False)
    blocks = {name: structure.modules[name] for name in structure.blocks}
    return [name for _, name, _ in quantizable(blocks, structure.slots)]


def before_pipeline_call(
    pipe: Any,
    runners: Mapping[str, ModelRunner],
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> None:
    """Quantize the models whose weights are new, at the size and conditioning of this call."""
    if any(runner.quantizer for runner in runners.values()):
        _update_pipeline(pipe, runners, inspect.signature(call).bind(*args, **kwargs).arguments)


def before_module_call(model: nn.Module, args: Any, kwargs: Any) -> None:
    """Quantize a model that is called directly, if its weights are new.

    One that has a pipeline, as with `from_pipe`, calibrates in it, and any other on this input.
    """
    if (runner := runner_of(model)) is None or not _is_due(runner):
        return
    if state := next(iter(model_state_of(runner.model).pipelines), None):
        _update_pipeline(state.pipe, state.adopt(), {})
        return
    models = {"": handle_of(runner)}
    if uncalibrated := run.apply_stored(models, on_callers_input=True):
        samples = {"": [calibration_samples.on_host(args, kwargs)]}
        run.calibrate(uncalibrated, models, lambda _: samples, HuggingFace())
    runner.sync_structure()


def before_saving(runners: Mapping[str, ModelRunner]) -> None:
    """Calibrate the models that were never called, since a bundle holds quantized weights."""
    for runner in filter(_is_due, runners.values()):
        refusal = BundleError(
            f"{type(runner.model).__name__} has not been calibrated, and needs real inputs for "
            "that; call it once before saving"
        )
        if state := next(iter(model_state_of(runner.model).pipelines), None):
            try:
                _update_pipeline(state.pipe, state.adopt(), {})
            except (TypeError, ValueError, AttributeError) as error:  # it wants an image, say
                raise refusal from error
        elif run.apply_stored({"": handle_of(runner)}, on_callers_input=True):
            raise refusal


def handle_of(runner: ModelRunner) -> ModelHandle:
    return ModelHandle(
        label=type(runner.model).__name__,
        root=runner.model,
        modules=runner.prepared.structure.modules,
        groups=runner.groups,
        executor=runner.executor,
        manager=runner.manager,
        host=runner.resources.host,
        quantizer=runner.quantizer,
    )


def _is_due(runner: ModelRunner) -> bool:
    return runner.quantizer is not None and runner.quantizer.is_due(runner.groups.values())


def _update_pipeline(
    pipe: Any, runners: Mapping[str, ModelRunner], given: Mapping[str, Any]
) -> None:
    """Quantize the models whose weights are new. `given` has the arguments of the user's call."""
    for runner in runners.values():
        if runner.quantizer:
            runner.executor.refresh(thoroughly=True)
    if not (due := [runner for runner in runners.values() if _is_due(runner)]):
        return
    models = {name: handle_of(r) for name, r in runners.items() if can_be_quantized(name, r.model)}
    if uncalibrated := run.apply_stored(models, calibration_samples.lacks_encoders(pipe, given)):
        prompts = next(iter(uncalibrated.values())).settings.prompts
        run.calibrate(
            uncalibrated,
            models,
            lambda shadows: calibration_samples.gather(pipe, shadows, given, prompts),
            HuggingFace(),
        )
    for runner in due:
        runner.sync_structure()
