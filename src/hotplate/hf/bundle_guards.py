"""Guards on a model that came from a bundle.

Its checksums are verified before its weights are handed out. If it came quantized, whatever needs
float weights is refused before anything has changed.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from diffusers import DiffusionPipeline
from torch import nn

from hotplate.lora.layers import adapter_layers
from hotplate.quantize.stored import StoredWeight, lacks_floats, require_floats, stored_weights
from hotplate.quantize_options import Quantize
from hotplate.runtime import hooks, origins, patches
from hotplate.runtime.patches import Patch, call_method
from hotplate.torch_private import APPLY

_quantized: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that came without floats


def install(model: nn.Module) -> None:
    """Guard a model that was just loaded. Call before it is accelerated."""
    guards: dict[str, Callable[..., Any]] = {"state_dict": _state_dict, "__reduce_ex__": _reduce}
    guards["save_pretrained"] = _save_pretrained
    if stored := stored_weights(model):
        _quantized.add(model)
        guards["enable_layerwise_casting"] = _enable_layerwise_casting
    for method, run in guards.items():
        if hasattr(type(model), method):
            patches.install(model, Patch(model, method, run))
    # Each module around a quantized weight would change its other weights before it met that one.
    around = {name.rsplit(".", up)[0] for name in stored for up in range(1, name.count(".") + 1)}
    for module in map(model.get_submodule, ["", *around] if stored else ()):
        for method, run in ((APPLY, _apply), ("load_state_dict", _load_state_dict)):
            patches.install(module, Patch(module, method, run))


def check_quantize(settings: Quantize | None, models: Mapping[str, nn.Module]) -> None:
    """Raise if `settings` would quantize a quantized model in another way."""
    for model in models.values():
        # A quantized model may have been saved as part of a pipeline that had no such option.
        if not origins.was_saved_with(settings, model):
            require_floats(model, "changing quantize")


def check_floats(pipe: Any, what: str, names: Collection[str] | None) -> None:
    """Raise if one of the components `names`, or with none any, lacks float weights."""
    for name, model in pipe.components.items():
        if isinstance(model, nn.Module) and (not names or name in names):
            require_floats(model, what)


def check_cast(pipe: Any, dtype: torch.dtype) -> None:
    """Raise if a quantized model of `pipe` cannot be cast to `dtype`."""
    for model in pipe.components.values():
        if isinstance(model, nn.Module):
            _check_conversion(model, functools.partial(torch.Tensor.to, dtype=dtype))


def check_enclosing_cast(dtype: torch.dtype) -> None:
    """Call before casting any model. A pipeline that asks for it will cast its others too."""
    if _quantized and (caller := _calling_pipeline("to")):
        check_cast(caller[0], dtype)


def check_fusing(module: nn.Module, what: Literal["fusing", "unfusing"]) -> None:
    """Call before a model or an adapter's layer fuses or unfuses. All others will follow it."""
    if not _quantized:
        return
    owner = hooks.owner_of(module)
    models: list[Any] = [owner.model() if owner else module]
    # A call unfuses the LoRAs that were disabled while fused.
    if caller := _calling_pipeline("fuse_lora", "unfuse_lora", "__call__"):
        pipe, variables = caller
        models += [
            getattr(pipe, name, None) for name in variables.get("components") or pipe.components
        ]
    for model in models:
        if isinstance(model, nn.Module) and model in _quantized:
            for _, layer in adapter_layers(model):
                if what == "fusing" or layer.merged:
                    require_floats(layer, f"{what} a LoRA")


def _calling_pipeline(*methods: str) -> tuple[Any, dict[str, Any]] | None:
    """Return the pipeline that is inside one of `methods` on this thread, and that method's locals.

    diffusers changes one component after another. `from_pipe` and the constructors make plain
    pipelines, which have no hook of ours, so only the stack tells the first component that others
    will follow.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in methods:
            variables = frame.f_locals
            if isinstance(pipe := variables.get("self"), DiffusionPipeline):
                return pipe, variables
    return None


def _check_conversion(model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for dtype in {weight.dtype for weight in stored_weights(model).values()}:
        if (other := convert(torch.empty(0, dtype=dtype)).dtype) != dtype:
            hint = f"keep the dtype (from_pipe casts unless it gets dtype={dtype}), or "
            raise lacks_floats(f"casting from {dtype} to {other}", hint)


def _apply(model: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
    _check_conversion(model, fn)
    fn(probe := torch.empty(1, device="cpu"))
    if probe.is_shared():
        raise lacks_floats("share_memory")
    for weight in list(stored_weights(model).values())[:1]:
        if not isinstance(fn(weight), StoredWeight):
            raise lacks_floats("replacing a weight's data")
    return call_method(APPLY, model, fn, *args, **kwargs)


def _save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    require_floats(model, "save_pretrained")
    if caller := _calling_pipeline("save_pretrained"):
        check_floats(caller[0], "save_pretrained", None)
    result = call_method("save_pretrained", model, *args, **kwargs)
    origins.verify(model)
    return result


def _enable_layerwise_casting(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    require_floats(model, "layerwise casting")
    return call_method("enable_layerwise_casting", model, *args, **kwargs)


def _load_state_dict(
    model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    if not assign and stored_weights(model).keys() & state_dict.keys():
        raise lacks_floats("load_state_dict")
    return call_method("load_state_dict", model, state_dict, strict=strict, assign=assign)


def _state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    origins.verify(model)
    return call_method("state_dict", model, *args, **kwargs)


def _reduce(model: nn.Module, protocol: int) -> Any:
    """Verify before a copy or a pickle, which has no origin that could be checked later."""
    origins.verify(model)
    return call_method("__reduce_ex__", model, protocol)
