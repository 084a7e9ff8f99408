"""What sets a model from a bundle apart: its own programs, and weights that were settled before."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from hotplate.hf import conventions
from hotplate.hf.callers import calling_pipeline
from hotplate.programs.disk_cache import DiskCache
from hotplate.programs.program_cache import ProgramCache, program_cache_for
from hotplate.quantize.quantizer import StoredQuantizer
from hotplate.quantize.stored import StoredWeight, lacks_floats, require_floats, stored_weights
from hotplate.quantize_options import Quantize
from hotplate.reports import Calibration
from hotplate.residency.device import Device
from hotplate.runtime import hooks
from hotplate.runtime.hooks import Patch, call_method
from hotplate.torch_private import APPLY
from hotplate.weights.leases import MappedFile
from hotplate.weights.mapped import checkpoints_of

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner


@dataclass(frozen=True)
class Origin:
    bundled_cache: DiskCache | None
    verify: Callable[[], None]  # waits for the checksums of the model's weights
    settings: Quantize | None
    calibration: Calibration | None
    notes: list[str]  # about its programs


_origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()
_files: weakref.WeakKeyDictionary[nn.Module, set[MappedFile]] = weakref.WeakKeyDictionary()
_quantized: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that came without floats


def origin_of(model: nn.Module) -> Origin | None:
    return _origins.get(model)


def set_origin(model: nn.Module, origin: Origin) -> None:
    """Call before `model` is accelerated."""
    _origins[model] = origin
    guards: dict[str, Callable[..., Any]] = {"state_dict": _state_dict, "__reduce_ex__": _reduce}
    guards["save_pretrained"] = _save_pretrained
    if stored := stored_weights(model):
        _quantized.add(model)
        guards["enable_layerwise_casting"] = _enable_layerwise_casting
    for method, run in guards.items():
        if hasattr(type(model), method):
            hooks.install(model, Patch(model, method, run))
    # Each module around a quantized weight would change its other weights before it met that one.
    around = {name.rsplit(".", up)[0] for name in stored for up in range(1, name.count(".") + 1)}
    for module in map(model.get_submodule, ["", *around] if stored else ()):
        for method, run in ((APPLY, _apply), ("load_state_dict", _load_state_dict)):
            hooks.install(module, Patch(module, method, run))


def mind_files(model: nn.Module, files: set[MappedFile]) -> None:
    """`check` is to raise if one of these is overwritten before its weights could be copied."""
    _files[model] = {
        file for file in files.union(_files.get(model, ())) if not file.is_safe_for_good
    }


def mind_checkpoints(component: "ModelRunner") -> None:
    """Call when it has new weights. On a GPU we go on reading them, where diffusers would not."""
    groups = (*component.groups.values(), *component.adapters.groups)
    weights = (source for group in groups for source in group.sources)
    mind_files(component.root, checkpoints_of(weights, component.options.cache_folder()))


def check(model: nn.Module) -> None:
    """Call before `model` runs. Reading a mapped file that was cut short kills the process."""
    if files := _files.get(model):
        for file in files:
            file.check()
        mind_files(model, set())


def verify(model: nn.Module) -> None:
    """Call before anything that came of `model`'s weights is handed out.

    Asking only then lets the first blocks run while the later ones are still being read.
    """
    check(model)
    if origin := _origins.get(model):
        origin.verify()


def notes(component: "ModelRunner") -> list[str]:
    origin = _origins.get(component.root)
    return origin.notes if origin and component.library else []


def library(model: nn.Module, cache: Path, driver: Device, tunes: bool) -> ProgramCache:
    origin, device = _origins.get(model), driver.torch_device
    graph_backend = driver if driver.captures else None
    return program_cache_for(
        cache, device, origin.bundled_cache if origin else None, tunes, graph_backend
    )


# Quantized weights


def portable(settings: Quantize) -> Quantize:
    """Without what only says where this machine keeps its files."""
    return dataclasses.replace(settings, cache_dir=None, plot_calibrate_info=False)


def has_settled(settings: Quantize | None, model: nn.Module) -> bool:
    """Whether `model` came with the outcome of calibrating for `settings`."""
    origin = _origins.get(model)
    return bool(settings and origin and origin.calibration) and _was_saved_with(settings, model)


def _was_saved_with(settings: Quantize | None, model: nn.Module) -> bool:
    if (origin := _origins.get(model)) is None:
        return False
    given, own = (
        each and dataclasses.replace(portable(each), quality_level=each.level)
        for each in (settings, origin.settings)
    )
    return given == own


def quantizer_for(
    model: nn.Module, settings: Quantize | None, device: torch.device
) -> StoredQuantizer | None:
    """The quantizer of a model that came quantized, or calibrated for `settings`."""
    if has_settled(settings, model) or stored_weights(model):
        origin = _origins.get(model)
        return StoredQuantizer(origin.calibration if origin else None, device)
    return None


# What needs float weights is refused before it has changed anything.


def check_quantize(settings: Quantize | None, models: Mapping[str, nn.Module]) -> None:
    for model in models.values():
        # A quantized model may have been saved as part of a pipeline that had no such option.
        if not _was_saved_with(settings, model):
            require_floats(model, "changing quantize")


def check_floats(pipe: Any, what: str, names: Collection[str] | None) -> None:
    for name, model in pipe.components.items():
        if isinstance(model, nn.Module) and (not names or name in names):
            require_floats(model, what)


def check_cast(pipe: Any, dtype: torch.dtype) -> None:
    for model in pipe.components.values():
        if isinstance(model, nn.Module):
            _check_conversion(model, functools.partial(torch.Tensor.to, dtype=dtype))


def check_enclosing_cast(dtype: torch.dtype) -> None:
    """Call before casting any model. A pipeline that asks for it will cast its others too."""
    if _quantized and (caller := calling_pipeline("to")):
        check_cast(caller[0], dtype)


def check_fusing(module: nn.Module, what: Literal["fusing", "unfusing"]) -> None:
    """Call before a model or an adapter's layer fuses or unfuses. All others will follow it."""
    if not _quantized:
        return
    owner = hooks.owner_of(module)
    models: list[Any] = [owner.root if owner else module]
    # A call unfuses the LoRAs that were disabled while fused.
    if caller := calling_pipeline("fuse_lora", "unfuse_lora", "__call__"):
        pipe, variables = caller
        models += [
            getattr(pipe, name, None) for name in variables.get("components") or pipe.components
        ]
    for model in models:
        if isinstance(model, nn.Module) and model in _quantized:
            for layer in model.modules():
                is_adapted = conventions.without_adapters(layer) is not layer
                if is_adapted and (what == "fusing" or layer.merged):
                    require_floats(layer, f"{what} a LoRA")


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
    if caller := calling_pipeline("save_pretrained"):
        check_floats(caller[0], "save_pretrained", None)
    result = call_method("save_pretrained", model, *args, **kwargs)
    verify(model)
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
    verify(model)
    return call_method("state_dict", model, *args, **kwargs)


def _reduce(model: nn.Module, protocol: int) -> Any:
    """A copy or a pickle has no origin, so nothing would check its weights later."""
    verify(model)
    return call_method("__reduce_ex__", model, protocol)
