"""The class of an accelerated pipeline: the same name, with a boundary around each call."""

import contextlib
import copyreg
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import DiffusionPipeline

from hotplate import forks
from hotplate.errors import BudgetError, OptionError
from hotplate.hf import calibration, conventions, methods, minimum_budget, precompile
from hotplate.hf.pipeline_state import PipelineState, models_of, pipeline_state_of
from hotplate.lora import loading
from hotplate.options import Options
from hotplate.residency.executor import Offload
from hotplate.residency.manager import manager_for
from hotplate.runtime import bundled, held
from hotplate.step_cache import registry as step_caches
from hotplate.step_cache import session
from hotplate.torch_private import uncompiled


def adopt_class(pipe: DiffusionPipeline) -> None:
    if "_plain_class" not in vars(type(pipe)):
        plain: Any = type(pipe)
        pipe.__class__ = _subclass(plain)


@functools.cache
def _subclass(cls: type) -> type:
    members: dict[str, Any] = {"_plain_class": cls, "__module__": cls.__module__}
    members |= {"__doc__": cls.__doc__, "__qualname__": cls.__qualname__}
    members |= {"__reduce_ex__": _reduce, "__setattr__": _setattr}
    for name in ("device", "_execution_device"):
        members[name] = _device_property(getattr(cls, name))
    for name, replacement in _METHODS.items():
        if hasattr(cls, name):
            members[name] = _overriding(getattr(cls, name), replacement)
    return type(cls)(cls.__name__, (cls,), members)


def _overriding(plain: Any, replacement: Callable[..., Any]) -> Any:
    # `type(pipe).from_pretrained` makes instances that were never accelerated.
    @functools.wraps(plain)
    def method(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if (holder := pipeline_state_of(pipe)) is None:
            return plain(pipe, *args, **kwargs)
        return replacement(holder, functools.partial(plain, pipe), *args, **kwargs)

    return method


def _device_property(plain: Any) -> property:
    return property(
        lambda pipe: holder.device if (holder := pipeline_state_of(pipe)) else plain.fget(pipe)
    )


def _setattr(pipe: Any, name: str, value: Any) -> None:
    if isinstance(value, torch.nn.Module) and pipeline_state_of(pipe):
        value = uncompiled(value)
    pipe._plain_class.__setattr__(pipe, name, value)


def _reduce(pipe: Any, protocol: int) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(pipe).items() if name != "_hotplate"}
    return copyreg._reconstructor, (pipe._plain_class, object, None), state  # type: ignore[attr-defined]


def _encode_prompt(
    holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # diffusers leaves gradients on here, which would keep every weight on the device.
    with holder.calling() as (_, components):
        is_training = any(
            c.root.training for name, c in components.items() if "text_encoder" in name
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(is_training and torch.is_grad_enabled()))
            for name in (name for name in components if "text_encoder" in name):
                stack.enter_context(components[name].adapters.keeping_scales())
            return plain(*args, **kwargs)


def _call(holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    denoisers = conventions.denoisers_in(models_of(holder.pipe))
    options = step_caches.options_of_call(holder.options, denoisers, plain, kwargs)
    try:
        with holder.calling(conventions.pipeline_bytes(args, kwargs)) as (call, components):
            call.has_callback = conventions.has_callback(kwargs)
            call.is_stock = functools.cache(lambda: held.is_stock(holder.pipe, components))
            calibration.before_pipeline_call(holder.pipe, components, plain, args, kwargs)
            precompile.build_for(holder, call, components, args, kwargs)
            with _caching_steps(holder.pipe, options, components):
                return plain(*args, **kwargs)
    except BudgetError as error:
        if not error.needed:
            raise
        needed = error.needed
    raise minimum_budget.of_whole_call(holder, needed, args, kwargs)


@forks.contextmanager
def _caching_steps(pipe: Any, options: Options, runners: Any) -> Iterator[None]:
    """Give each denoiser its step cache for one call of the pipeline."""
    denoisers = [each for name, each in runners.items() if conventions.is_denoiser(name)]
    outer, scheduler = [runner.reuse for runner in denoisers], getattr(pipe, "scheduler", None)
    try:
        for runner in denoisers:
            note = functools.partial(runner.notices.note, "reuse")
            runner.reuse = session.start(runner.root, options, scheduler, note)
            note(runner.reuse.note if runner.reuse else "", warn=False)
        yield
    finally:
        for runner, earlier in zip(denoisers, outer, strict=True):
            runner.reuse = earlier


def _to(holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("silence_dtype_warnings", None)
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    dtype = next((value for value in given if isinstance(value, torch.dtype)), None)
    device = next((value for value in given if not isinstance(value, torch.dtype)), None)
    if device is not None and torch.device(device).type == "meta":
        return plain(*args, **kwargs)
    target = None if device is None else methods.destination(holder.device, device)
    if dtype is not None:
        bundled.check_cast(holder.pipe, dtype)
        plain(dtype=dtype, silence_dtype_warnings=True)
    if target is not None and target.type == "cpu":
        holder.park()
    elif target is not None:
        holder.activate(target)
    return holder.pipe


def _offload(
    kind: Offload,
    holder: PipelineState,
    plain: Callable[..., Any],
    /,
    gpu_id: int | None = None,
    device: Any = None,
) -> None:
    device = torch.device(holder.device.type if device is None else device)
    if gpu_id is not None and device.index is not None:
        raise OptionError(f"gpu_id={gpu_id} and device={str(device)!r} both name a GPU; give one")
    holder.offload(device if gpu_id is None else torch.device(device.type, gpu_id), kind)


def _offload_groups(
    holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    excluded = given.get("exclude_modules") or []
    excluded = [excluded] if isinstance(excluded, str) else excluded
    holder.offload(given["onload_device"], Offload.BLOCKS, excluded)


def _remove_all_hooks(holder: PipelineState, plain: Callable[..., Any], /) -> None:
    for component in holder.adopt().values():
        component.executor.offload = None
    holder.offloading = None


def _load_lora_weights(
    holder: PipelineState,
    plain: Callable[..., Any],
    /,
    pretrained_model_name_or_path_or_dict: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    with manager_for(holder.device).lock:
        loading.load(holder.pipe, plain, pretrained_model_name_or_path_or_dict, *args, **kwargs)


def _between_calls(
    holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Another thread's image must not change halfway."""
    with manager_for(holder.device).lock:
        return plain(*args, **kwargs)


def _remove_loras(
    holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Their memory is freed now, and not at the next call."""
    with manager_for(holder.device).lock:
        plain(*args, **kwargs)
        for component in holder.adopt().values():
            component.executor.adapt(component.adapters.adaptations())


def _needing_floats(
    what: str, holder: PipelineState, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    names = inspect.signature(plain).bind(*args, **kwargs).arguments.get("components")
    bundled.check_floats(holder.pipe, what, names)
    with manager_for(holder.device).lock:
        holder.adopt()  # so that new adapters' layers keep what unfusing needs
        return plain(*args, **kwargs)


_ADAPTER_METHODS = (
    *("set_adapters", "disable_lora", "enable_lora", "unfuse_lora"),
    *("load_ip_adapter", "set_ip_adapter_scale", "unload_ip_adapter"),
)
_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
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
