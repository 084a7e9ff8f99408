"""Saving a model's configuration, and constructing a model without weights from it."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from diffusers import ModelMixin
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from hotplate import forks, hf_private
from hotplate.bundle import classes, values
from hotplate.bundle.refusals import Unsavable
from hotplate.bundle.values import Record

# The first is a path on the saving machine, and the second would quantize on loading.
_DROPPED = (hf_private.NAME_OR_PATH, "quantization_config")
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal}
_DRAWS |= {torch.Tensor.normal_, torch.Tensor.uniform_}
_lock = forks.Lock()


class _PrivateGenerator(torch.overrides.TorchFunctionMode):
    """Makes this thread's random draws on the CPU use a generator of their own.

    Some constructors draw initial values. Restoring the global generator afterwards would make
    other threads repeat their draws, and a dispatch mode would double the time to construct.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()
        # With a fixed seed a random attribute could equal the user's, and go unrecorded.
        self._generator.seed()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            is_method = bool(args) and torch.is_tensor(args[0])
            device = args[0].device if is_method else kwargs.get("device")
            if torch.device(device or torch.get_default_device()).type == "cpu":
                kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


@contextlib.contextmanager
def constructing() -> Iterator[None]:
    """Construct empty layers one thread at a time, leaving the global generator alone.

    accelerate, transformers and peft make such layers by patching torch for the whole process.
    Two threads that overlapped would restore each other's patches, and leave them on for good.
    """
    with _lock, _PrivateGenerator():
        yield


def config_of(model: Any) -> Record:
    """Return the content of the model's config.json."""
    if isinstance(model, PreTrainedModel):
        text = model.config.to_json_string(use_diff=False)
    else:
        text = model.to_json_string()
    return {name: value for name, value in json.loads(text).items() if name not in _DROPPED}


def describe(model: Any) -> Record:
    """Return what `build` needs besides `config_of`."""
    record: Record = {"class": classes.name_of(type(model))}
    if not isinstance(model, PreTrainedModel | ModelMixin):
        raise Unsavable(f"a {type(model).__name__}, which has no configuration")
    config: Any = model.config
    if isinstance(model, PreTrainedModel):
        parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
        record["attention"] = {
            name: getattr(part, hf_private.ATTN_IMPLEMENTATION)
            for name, part in parts.items()
            if part is not None
        }
        if remote := _hub_kernel(config):
            raise Unsavable(f"an attention kernel from the Hub, {remote}")
        if generation := getattr(model, "generation_config", None):
            record["generation"] = json.loads(generation.to_json_string())
    return record


def edit(config: Any, record: Record) -> None:
    """Apply the assignments to a configuration that hotplate 0.1.0 saved under "edited"."""
    edits = values.decode_all(record.get("edited", {}))
    vars(config).update({name: value for name, value in edits.items() if name in config})


def build(record: Record, config: Record) -> nn.Module:
    """Construct the model in eval mode, with its parameters on the meta device."""
    cls = classes.named(record["class"], (ModelMixin, PreTrainedModel))
    # Not the meta device as a whole: some models keep tables that are neither weight nor buffer.
    with constructing(), init_empty_weights(include_buffers=False), no_init_weights():
        if issubclass(cls, ModelMixin):
            model = cls.from_config(dict(config))
            edit(model.config, record)
            return model.eval()
        own = cls.config_class.from_dict(json.loads(json.dumps(config), object_hook=_as_float))
        setattr(own, hf_private.ATTN_IMPLEMENTATION, record["attention"])
        if remote := _hub_kernel(own):
            raise ValueError(f"it names {remote}, which is code from the Hub")
        model = cls(own)
    if "generation" in record:
        model.generation_config = transformers.GenerationConfig.from_dict(record["generation"])
    return model.eval()


def _as_float(entry: Record) -> Any:
    """Undo transformers' tagging of infinities, which only its own file readers do."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _hub_kernel(config: Any) -> str | None:
    """Return the name of a Hub kernel that `config` or one of its parts selects, if any."""
    for name in classes.KERNEL_SETTINGS:
        if classes.names_hub_kernel(name, kernel := getattr(config, name, None)):
            return kernel
    parts = filter(None, (getattr(config, name) for name in config.sub_configs))
    return next(filter(None, map(_hub_kernel, parts)), None)
