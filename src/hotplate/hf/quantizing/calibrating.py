"""When components are calibrated: at the start of the first call that needs it."""

import contextlib
import difflib
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm.auto import tqdm

from hotplate.errors import BundleError, HotplateError, OptionError
from hotplate.hf.quantizing import converting, sampling
from hotplate.hf.quantizing.loan import Loan
from hotplate.hf.quantizing.quantizer import is_cast_layerwise, quantizable
from hotplate.quantize.formats import require_format
from hotplate.quantize.measure import Sample
from hotplate.quantize_options import Quantize, matches
from hotplate.runtime.partition import survey

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner


def is_reachable(name: str, model: nn.Module) -> bool:
    """Calibration goes through the `forward` of a pipeline's own attribute, and so not a VAE's."""
    return not hasattr(model, "decode") and "." not in name


def can_be_quantized(name: str, model: nn.Module) -> bool:
    return is_reachable(name, model) and not is_cast_layerwise(model.parameters())


def check(settings: Quantize, models: Mapping[str, nn.Module], device: torch.device) -> None:
    require_format(settings.format, device)
    layers = [
        (component, layer)
        for component, model in models.items()
        if can_be_quantized(component, model)
        for _, layer, _ in quantizable(survey(model, lambda module: True, whole=False))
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


def before_pipeline_call(
    pipe: Any,
    components: Mapping[str, "ModelRunner"],
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> None:
    if any(component.quantizer for component in components.values()):
        _for_pipeline(pipe, components, inspect.signature(call).bind(*args, **kwargs).arguments)


def _for_pipeline(
    pipe: Any, components: Mapping[str, "ModelRunner"], given: Mapping[str, Any]
) -> None:
    on_callers_input = sampling.lacks_encoders(pipe, given)
    for component in components.values():
        if component.quantizer:
            component.executor.refresh(thoroughly=True)
    due = {name: c for name, c in components.items() if _needs_measuring(c, on_callers_input)}
    if due:
        usable = {name: c for name, c in components.items() if can_be_quantized(name, c.root)}
        prompts = next(c.quantizer.settings.prompts for c in due.values() if c.quantizer)
        _calibrate(due, usable, lambda loans: sampling.gather(pipe, loans, given, prompts))


def before_module_call(component: "ModelRunner", args: Any, kwargs: Any) -> None:
    """A model that is called outside its pipeline, as by `from_pipe`'s, still calibrates in it."""
    holder = next(iter(component.holders), None)
    if holder is None:
        if _needs_measuring(component, on_callers_input=True):
            samples = {"": [sampling.on_host(args, kwargs)]}
            _calibrate({"": component}, {"": component}, lambda _: samples)
    elif component.quantizer and component.quantizer.is_due:
        _for_pipeline(holder.pipe, holder.adopt(), {})


def before_saving(components: Mapping[str, "ModelRunner"]) -> None:
    """A bundle holds the weights quantized, so a model that was never called is calibrated now."""
    for component in components.values():
        if not (component.quantizer and component.quantizer.is_due):
            continue
        refusal = BundleError(
            f"{component.label} has not been calibrated, and needs real inputs for that; "
            "call it once before saving"
        )
        holder = next(iter(component.holders), None)
        if holder is None and _needs_measuring(component, on_callers_input=True):
            raise refusal
        try:
            if holder is not None:
                _for_pipeline(holder.pipe, holder.adopt(), {})
        except (TypeError, ValueError, AttributeError) as error:  # it wants an image, say
            raise refusal from error


def _needs_measuring(component: "ModelRunner", on_callers_input: bool) -> bool:
    quantizer = component.quantizer
    return bool(quantizer and quantizer.is_due and not quantizer.recall(on_callers_input))


def _calibrate(
    due: Mapping[str, "ModelRunner"],
    needed: Mapping[str, "ModelRunner"],
    gather: Callable[[dict[str, Loan]], Mapping[str, list[Sample]]],
) -> None:
    started = time.perf_counter()
    quantizers = {
        name: component.quantizer for name, component in due.items() if component.quantizer
    }
    for quantizer in quantizers.values():
        quantizer.require_writable()
    first = next(iter(due.values()))
    added = sum(quantizer.added_bytes() for quantizer in quantizers.values())
    converting.require_room(first, added + converting.bytes_to_lend(needed.values()))

    def measure(slots: int) -> None:
        loans = {name: Loan(component, slots) for name, component in needed.items()}
        samples = gather(loans)
        for name, quantizer in quantizers.items():
            bench = (
                quantizer.bench(loans[name], samples[name], bar.update) if samples[name] else None
            )
            quantizer.calibrate(bench)

    with isolated(first.device), tqdm(desc="calibrating", unit="pass", leave=False) as bar:
        has_fitted = False
        with contextlib.suppress(torch.OutOfMemoryError):
            measure(slots=2)
            has_fitted = True
        if not has_fitted:  # the activations may fit in the second slot's place
            first.executor.forget_plan()
            first.manager.device.release()
            measure(slots=1)
    for quantizer in quantizers.values():
        quantizer.finish(started)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keep the user's modes apart from calibration. Each of them belongs to this thread alone."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext(),
    ):
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise HotplateError(
                f"{device} ran out of memory while calibrating; calibrate at a smaller image size, "
                "which serves for larger ones too"
            ) from error
