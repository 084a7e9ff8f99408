"""Brings models' quantization up to date: from a stored calibration, or by calibrating."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from tqdm.auto import tqdm

from hotplate.errors import HotplateError
from hotplate.quantize import convert
from hotplate.quantize.calibration import store
from hotplate.quantize.calibration.measure import ErrorMeter, Sample
from hotplate.quantize.calibration.model import CalibrationModel, ShadowRules
from hotplate.quantize.convert import ModelHandle
from hotplate.quantize.quantizer import Quantizer, Selection

# Runs some models, and returns the inputs that each of them got.
Gather = Callable[[Mapping[str, CalibrationModel]], Mapping[str, Sequence[Sample]]]


def apply_stored(models: Mapping[str, ModelHandle], on_callers_input: bool) -> dict[str, Quantizer]:
    """Apply the stored calibration of each model whose weights are new.

    Return the quantizers of those that have none. They are left in float, ready for `calibrate`.
    """
    uncalibrated = {}
    for name, model in models.items():
        quantizer, groups = model.quantizer, model.groups.values()
        if isinstance(quantizer, Quantizer) and quantizer.is_due(groups):
            selection = quantizer.look_up(model.root, on_callers_input)
            convert.apply(model, quantizer, selection or Selection())
            if selection is None:
                uncalibrated[name] = quantizer
            else:
                quantizer.mark_applied(groups, seconds=None)
    return uncalibrated


def calibrate(
    quantizers: Mapping[str, Quantizer],
    models: Mapping[str, ModelHandle],
    gather: Gather,
    library: ShadowRules,
) -> None:
    """Measure, choose and quantize the layers of the models that `quantizers` names.

    `models` also holds those that `gather` only runs, such as text encoders.
    """
    started = time.perf_counter()
    first = models[next(iter(quantizers))]
    for quantizer in quantizers.values():
        store.require_writable(quantizer.file)
    added = sum(q.added_bytes(models[name].groups.values()) for name, q in quantizers.items())
    convert.require_host_memory(first, added + convert.flat_buffer_bytes(models.values()))

    def choose(slots: int) -> dict[str, Selection]:
        shadows = {name: CalibrationModel(model, library, slots) for name, model in models.items()}
        samples, selections = gather(shadows), {}
        for name, quantizer in quantizers.items():
            meter = None
            if samples[name]:
                meter = ErrorMeter(shadows[name], quantizer.schemes, samples[name], bar.update)
            selections[name] = quantizer.calibrate(meter)
        return selections

    with isolated(first.device), tqdm(desc="calibrating", unit="pass", leave=False) as bar:
        selections = None
        # The retry is outside a handler, whose traceback would keep the failed tensors alive.
        with contextlib.suppress(torch.OutOfMemoryError):
            selections = choose(slots=2)
        if selections is None:  # the activations may fit in the second slot's place
            first.executor.forget_plan()
            first.manager.backend.release()
            selections = choose(slots=1)
    for name, quantizer in quantizers.items():
        seconds = time.perf_counter() - started
        convert.apply(models[name], quantizer, selections[name])
        quantizer.mark_applied(models[name].groups.values(), seconds)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Turn off the caller's inference mode and autocast, and explain running out of memory.

    These modes are thread-local, so other threads are not affected.
    """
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
