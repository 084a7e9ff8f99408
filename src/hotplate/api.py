"""`accelerate` and `report`: checking what the user gives, and handing it to `hf`."""

from typing import Any, TypeVar

import torch
from diffusers import DiffusionPipeline
from torch import nn

from hotplate.errors import HotplateError
from hotplate.hf import bundle_guards, calibration, conventions
from hotplate.hf.offload_hooks import offloading_of
from hotplate.hf.pipeline import adopt_pipeline
from hotplate.hf.pipeline_state import adopt_model, models_of, pipeline_state_of
from hotplate.options import Options
from hotplate.programs.program_cache import program_cache_for
from hotplate.reports import Report
from hotplate.residency.backends import backend_class, best_device, resolve_device
from hotplate.residency.manager import Manager, manager_for
from hotplate.runtime import origins, partition
from hotplate.runtime.reporting import report_on
from hotplate.runtime.runner import runner_of
from hotplate.runtime.stats import Stats
from hotplate.step_cache import registry as step_caches
from hotplate.torch_private import uncompiled

Target = TypeVar("Target")


def accelerate(target: Target, /, **options: Any) -> Target:
    """Accelerate a diffusers pipeline or a lone module in place, and return it.

    Args:
        device: Where to compute. Default: the pipeline's accelerator, else the best one present.
        memory: The device's budget, for the whole process: bytes, "8GiB" or "50%". Default: what
            is free.
        quantize: "fp8", "int8", "int4" or a `Quantize`. The first call chooses the layers.
        cache_interval: Run the whole denoiser only every so many steps. Default: 1, every step.
        cache_layer_id, cache_block_id: The branch of a UNet that runs in the steps between.
        cache_dir: Where programs are kept. Default: $HOTPLATE_CACHE, else the user's cache folder.
        compile: False keeps all else, and needs no compiler. "background" runs blocks eagerly
            while their programs build. "max" also autotunes the GPU rewrites.

    A later call changes the options that it names, adopts new components and reads the weights
    afresh. If an error is raised, nothing has changed.
    """
    target = uncompiled(target)
    models = checked_models(target, "accelerate")
    chosen = _earlier_options(target, models).updated(**options)
    device = _default_device(models) if chosen.device is None else resolve_device(chosen.device)
    chosen = chosen.updated(device=device)
    manager = manager_for(device)
    budget = manager.in_bytes(chosen.memory) if "memory" in options else manager.budget
    if "quantize" in options:
        bundle_guards.check_quantize(chosen.quantize, models)
    _check(models, chosen, manager, budget)

    with manager.lock:
        if isinstance(target, nn.Module):
            for model in models.values():
                runner = adopt_model("", model, chosen, afresh=True)
                if "memory" in options:  # a budget takes the place of offloading
                    runner.executor.set_offload(None)
        else:
            state = adopt_pipeline(target, chosen)
            if "memory" in options:
                state.stop_offloading()
        manager.set_budget(budget)
    return target


def report(target: Any, /) -> Report:
    """Say what has been built and loaded, what runs eagerly and why, and where the weights are."""
    target = uncompiled(target)
    models = checked_models(target, "report")
    runners = {name: runner for name, model in models.items() if (runner := runner_of(model))}
    state = pipeline_state_of(target)
    if state is None and not runners:
        raise HotplateError(
            f"this {type(target).__name__} has not been accelerated; call hotplate.accelerate first"
        )
    manager = manager_for(state.device) if state else next(iter(runners.values())).manager
    with manager.lock:
        if state:
            runners, stats = state.adopt(), state.stats
        # First, since a summary brings the counts of background builds up to date.
        summaries = {runner: runner.summary() for runner in set(runners.values())}
        if not state:
            stats = Stats()
            for runner in runners.values():
                stats.add_builds(runner.resources.stats)
                stats.add_peak(runner.resources.stats.peak_device_bytes)
        return report_on({name: summaries[each] for name, each in runners.items()}, stats, manager)


def checked_models(target: Any, function: str) -> dict[str, nn.Module]:
    """Return the models of `target`, or raise if `function` cannot take it."""
    if not isinstance(target, DiffusionPipeline | nn.Module):
        raise HotplateError(
            f"{function} takes a diffusers pipeline or an nn.Module, not a "
            f"{type(target).__name__}; load the model first, as with from_pretrained"
        )
    return models_of(target)


def _earlier_options(target: Any, models: dict[str, nn.Module]) -> Options:
    """Return the options to start from. A new pipeline of accelerated models takes theirs."""
    if state := pipeline_state_of(target):
        return state.options
    runners = filter(None, map(runner_of, models.values()))
    options = next((runner.options for runner in runners), Options())
    # Steps are a pipeline's, whose own options keep this.
    return step_caches.switched_off(options) if isinstance(target, nn.Module) else options


def _default_device(models: dict[str, nn.Module]) -> torch.device:
    for model in models.values():
        if offloading := offloading_of(model):
            return resolve_device(offloading[0])
    for weight in (weight for model in models.values() for weight in model.parameters()):
        if not weight.is_meta and backend_class(weight.device).is_selected_by_moving:
            return weight.device
    return best_device()


def _min_weight_bytes(model: nn.Module, manager: Manager) -> int:
    """Return what must be on the device at once. Only a runner on it knows what LoRAs add."""
    runner = runner_of(model)
    if not runner or runner.manager is not manager or runner.quantizer or offloading_of(model):
        return partition.min_weight_bytes(model)
    with manager.lock:
        return runner.min_weight_bytes()


def _check(
    models: dict[str, nn.Module], options: Options, manager: Manager, budget: int | None
) -> None:
    """Raise what can be foreseen of `options`, before anything has changed."""
    for name, model in models.items():
        if any(weight.is_meta for weight in model.parameters()) and not offloading_of(model):
            raise HotplateError(
                f"{name or type(model).__name__} has weights on the meta device, which hold no "
                "data; load its weights first"
            )
    step_caches.check(options, conventions.denoisers_in(models))
    if options.quantize:
        if not any(origins.is_calibrated_for(options.quantize, model) for model in models.values()):
            calibration.check(options.quantize, models, manager.backend.torch_device)
    # With activations the smallest budget depends on the image size, so the first call names it.
    elif budget is not None and not manager.backend.counts_activations:
        needed = max((_min_weight_bytes(model, manager) for model in models.values()), default=0)
        if budget < needed:
            raise manager.budget_error(needed, budget)
    # A bundle has to start anywhere, so what it cannot build runs eagerly.
    is_bundled = any(map(origins.origin_of, models.values()))
    if options.compile and manager.backend.compiles and not is_bundled:
        program_cache_for(options.cache_folder(), manager.backend.torch_device).check()
