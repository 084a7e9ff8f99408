"""The class of an accelerated pipeline: a subclass of the same name, with some methods redefined.

A call runs inside a `CallScope`. Moving, offloading and LoRA methods keep their meaning.
"""

import contextlib
import copyreg
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from diffusers import DiffusionPipeline

from hotplate import hf_private
from hotplate.errors import BudgetError, OptionError
from hotplate.hf import (
    bundle_guards,
    calibration,
    conventions,
    minimum_budget,
    model_methods,
    precompile,
)
from hotplate.hf.pipeline_state import STATE, PipelineState, models_of, pipeline_state_of
from hotplate.lora import loading
from hotplate.options import Options
from hotplate.programs.scan.libraries import library_code, release_of
from hotplate.residency.backends import backend_class
from hotplate.residency.executor import Offload
from hotplate.residency.manager import manager_for
from hotplate.runtime.calls import StepWrapper, freeing_the_device
from hotplate.runtime.runner import ModelRunner
from hotplate.step_cache import registry as step_caches
from hotplate.step_cache import session
from hotplate.torch_private import uncompiled


def adopt_pipeline(pipe: DiffusionPipeline, options: Options) -> PipelineState:
    """Accelerate `pipe` and its models with `options`, and return its state."""
    state = pipeline_state_of(pipe) or PipelineState(pipe, options)
    if "_plain_class" not in vars(type(pipe)):
        plain: Any = type(pipe)
        pipe.__class__ = _subclass(plain)
    # What diffusers keeps for its own offloading would install the hooks again.
    vars(pipe).update({STATE: state, hf_private.ALL_HOOKS: [], "hf_device_map": None})
    state.configure(options)
    return state


@functools.cache
def _subclass(cls: Any) -> type:
    members: dict[str, Any] = {"_plain_class": cls, "__module__": cls.__module__}
    members |= {"__doc__": cls.__doc__, "__qualname__": cls.__qualname__}
    members |= {"__reduce_ex__": _reduce, "__setattr__": _setattr}
    members["__call__"] = _call_method(cls.__call__)
    for name in ("device", hf_private.EXECUTION_DEVICE):
        members[name] = _device_property(getattr(cls, name))
    for name, replacement in _METHODS.items():
        if hasattr(cls, name):
            members[name] = _overriding(getattr(cls, name), replacement)
    return type(cls)(cls.__name__, (cls,), members)


# Calling


def _call_method(plain: Any) -> Callable[..., Any]:
    """Return the `__call__` of an accelerated pipeline, around the `plain` one."""

    @functools.wraps(plain)
    def call_pipeline(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        # `type(pipe).from_pretrained` makes instances that were never accelerated.
        if (state := pipeline_state_of(pipe)) is None:
            return plain(pipe, *args, **kwargs)
        bound, denoisers = functools.partial(plain, pipe), conventions.denoisers_in(models_of(pipe))
        options = step_caches.options_of_call(state.options, denoisers, bound, kwargs)
        try:
            with (
                freeing_the_device(manager_for(state.device)),
                _prepared_call(state, options, bound, args, kwargs),
            ):
                return bound(*args, **kwargs)
        except BudgetError as error:
            if not error.needed:
                raise
            needed = error.needed
        raise minimum_budget.of_whole_call(state, needed, args, kwargs)

    return call_pipeline


@contextlib.contextmanager
def _prepared_call(
    state: PipelineState, options: Options, plain: Callable[..., Any], args: Any, kwargs: Any
) -> Iterator[None]:
    """Hold the device, calibrate and build what is due, and start the step caches."""
    with state.calling(conventions.pipeline_bytes(args, kwargs)) as (call, runners):
        call.has_callback |= conventions.has_callback(kwargs)  # a callback may call its pipeline
        call.is_stock = functools.cache(lambda: _is_stock(state.pipe, runners))
        calibration.before_pipeline_call(state.pipe, runners, plain, args, kwargs)
        precompile.build_for(state, call, runners.values(), args, kwargs)
        with call.caching_steps(_step_caches(state.pipe, options, runners)):
            yield


def _step_caches(
    pipe: Any, options: Options, runners: Mapping[str, ModelRunner]
) -> dict[torch.nn.Module, StepWrapper]:
    """Return a step cache for each denoiser that `options` give one."""
    caches: dict[torch.nn.Module, StepWrapper] = {}
    for runner in (each for name, each in runners.items() if conventions.is_denoiser(name)):
        note = functools.partial(runner.resources.notices.note, "step cache")
        cache = session.start(runner.model, options, getattr(pipe, "scheduler", None), note)
        note(cache.note if cache else "", warn=False)
        if cache:
            caches[runner.model] = cache
    return caches


def _is_stock(pipe: Any, runners: Mapping[str, ModelRunner]) -> bool:
    """Whether, callbacks aside, a call of `pipe` runs only the libraries' code."""
    parts = [part for part in pipe.components.values() if part is not None]
    scheduler = vars(pipe).get("scheduler")
    attributes = (*vars(pipe).values(), *getattr(scheduler, "__dict__", {}).values())
    others = (value for value in attributes if id(value) not in map(id, parts))
    between_steps = (*type(pipe).__mro__, *type(scheduler).__mro__)
    return (
        all(release_of(type(each)) for each in (pipe, *parts))
        and not any(release_of(cls) is None or library_code(cls).patches for cls in between_steps)
        and not any(map(callable, others))  # such as a replaced `progress_bar` or `step`
        and all(runner.resources.inspector.current().is_stock for runner in runners.values())
    )


# Other methods. Each replacement is given the pipeline's state and the plain method.


def _overriding(plain: Any, replacement: Callable[..., Any]) -> Any:
    @functools.wraps(plain)
    def method(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := pipeline_state_of(pipe)) is None:
            return plain(pipe, *args, **kwargs)
        return replacement(state, functools.partial(plain, pipe), *args, **kwargs)

    return method


def _device_property(plain: Any) -> property:
    return property(
        lambda pipe: state.device if (state := pipeline_state_of(pipe)) else plain.fget(pipe)
    )


def _setattr(pipe: Any, name: str, value: Any) -> None:
    if isinstance(value, torch.nn.Module) and pipeline_state_of(pipe):
        value = uncompiled(value)
    pipe._plain_class.__setattr__(pipe, name, value)


def _reduce(pipe: Any, protocol: int) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(pipe).items() if name != STATE}
    return copyreg._reconstructor, (pipe._plain_class, object, None), state  # type: ignore[attr-defined]


def _encode_prompt(
    state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Encode without gradients. diffusers leaves them on, which would keep every weight there."""
    with state.calling() as (_, runners):
        encoders = [runner for name, runner in runners.items() if "text_encoder" in name]
        is_training = any(runner.model.training for runner in encoders)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(is_training and torch.is_grad_enabled()))
            for runner in encoders:
                stack.enter_context(runner.adapters.keeping_scales())
            return plain(*args, **kwargs)


def _to(state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("silence_dtype_warnings", None)
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    dtype = next((value for value in given if isinstance(value, torch.dtype)), None)
    device = next((value for value in given if not isinstance(value, torch.dtype)), None)
    if device is not None and torch.device(device).type == "meta":
        return plain(*args, **kwargs)
    target = None if device is None else model_methods.destination(state.device, device)
    if dtype is not None:
        bundle_guards.check_cast(state.pipe, dtype)
        plain(dtype=dtype, silence_dtype_warnings=True)
    if target is not None and backend_class(target).is_selected_by_moving:
        state.activate(target)
    elif target is not None:
        state.park()
    return state.pipe


def _offload(
    kind: Offload,
    state: PipelineState,
    plain: Callable[..., Any],
    /,
    gpu_id: int | None = None,
    device: Any = None,
) -> None:
    device = torch.device(state.device.type if device is None else device)
    if gpu_id is not None and device.index is not None:
        raise OptionError(f"gpu_id={gpu_id} and device={str(device)!r} both name a GPU; give one")
    state.offload(device if gpu_id is None else torch.device(device.type, gpu_id), kind)


def _offload_groups(
    state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    excluded = given.get("exclude_modules") or []
    excluded = [excluded] if isinstance(excluded, str) else excluded
    state.offload(given["onload_device"], Offload.BLOCKS, excluded)


def _remove_all_hooks(state: PipelineState, plain: Callable[..., Any], /) -> None:
    state.stop_offloading()


def _load_lora_weights(
    state: PipelineState,
    plain: Callable[..., Any],
    /,
    pretrained_model_name_or_path_or_dict: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    with manager_for(state.device).lock:
        loading.load(state.pipe, plain, pretrained_model_name_or_path_or_dict, *args, **kwargs)


def _between_calls(
    state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Wait for running calls, since another thread's image must not change halfway."""
    with manager_for(state.device).lock:
        return plain(*args, **kwargs)


def _remove_loras(
    state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Remove LoRAs, and free their memory now and not at the next call."""
    with manager_for(state.device).lock:
        plain(*args, **kwargs)
        for runner in state.adopt().values():
            runner.merge_loras()


def _needing_floats(
    what: str, state: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    names = inspect.signature(plain).bind(*args, **kwargs).arguments.get("components")
    bundle_guards.check_floats(state.pipe, what, names)
    with manager_for(state.device).lock:
        state.adopt()  # so that new adapters' layers keep what unfusing needs
        return plain(*args, **kwargs)


_ADAPTER_METHODS = (
    *("set_adapters", "disable_lora", "enable_lora", "unfuse_lora"),
    *("load_ip_adapter", "set_ip_adapter_scale", "unload_ip_adapter"),
)
_METHODS: dict[str, Callable[..., Any]] = {
    "encode_prompt": _encode_prompt,
    "to": _to,
    "enable_model_cpu_offload": functools.partial(_offload, Offload.MODEL),
    "enable_sequential_cpu_offload": functools.partial(_offload, Offload.BLOCKS),
    "enable_group_offload": _offload_groups,
    "remove_all_hooks": _remove_all_hooks,
    "load_lora_weights": _load_lora_weights,
    "delete_adapters": _remove_loras,
    "unload_lora_weights": _remove_loras,
    **dict.fromkeys(_ADAPTER_METHODS, _between_calls),
    **{name: functools.partial(_needing_floats, name) for name in ("fuse_lora", "save_pretrained")},
}
