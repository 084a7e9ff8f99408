"""A model's configuration, and a model without weights that is made from it."""

import json
from typing import Any

import transformers
from accelerate import init_empty_weights
from diffusers import ModelMixin
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from hotplate import forks
from hotplate.bundle import classes, values

Record = dict[str, Any]
# The first is a path on the saving machine, and the second would quantize on loading.
_DROPPED = ("_name_or_path", "quantization_config")
# accelerate, transformers and peft make empty layers by patching torch for the whole process. Two
# threads that overlapped would restore each other's patches, and leave them on for good.
CONSTRUCTING = forks.Lock()


def config_of(model: Any) -> Record:
    if isinstance(model, PreTrainedModel):
        text = model.config.to_json_string(use_diff=False)
    else:
        text = model.to_json_string()
    return {name: value for name, value in json.loads(text).items() if name not in _DROPPED}


def describe(model: Any) -> Record:
    """What `build` needs besides `config_of`."""
    record: Record = {"class": classes.name_of(type(model))}
    if not isinstance(model, PreTrainedModel | ModelMixin):
        raise classes.Unsavable(f"a {type(model).__name__}, which has no configuration")
    config: Any = model.config
    if isinstance(model, PreTrainedModel):
        parts = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
        record["attention"] = {n: c._attn_implementation for n, c in parts.items() if c is not None}
        if remote := _hub_kernel(config):
            raise classes.Unsavable(f"an attention kernel from the Hub, {remote}")
        if generation := getattr(model, "generation_config", None):
            record["generation"] = json.loads(generation.to_json_string())
    return record


def edit(config: Any, record: Record) -> None:
    """Bundles of hotplate 0.1.0 have the assignments to a configuration under this key."""
    edits = values.decode_all(record.get("edited", {}))
    vars(config).update({name: value for name, value in edits.items() if name in config})


def build(record: Record, config: Record) -> nn.Module:
    cls = classes.named(record["class"], (ModelMixin, PreTrainedModel))
    # Not the meta device as a whole: some models keep tables that are neither weight nor buffer.
    with CONSTRUCTING, init_empty_weights(include_buffers=False), no_init_weights():
        if issubclass(cls, ModelMixin):
            model = cls.from_config(dict(config))
            edit(model.config, record)
            return model.eval()
        own = cls.config_class.from_dict(json.loads(json.dumps(config), object_hook=_as_float))
        own._attn_implementation = record["attention"]
        if remote := _hub_kernel(own):
            raise ValueError(f"it names {remote}, which is code from the Hub")
        model = cls(own)
    if "generation" in record:
        model.generation_config = transformers.GenerationConfig.from_dict(record["generation"])
    return model.eval()


def _as_float(entry: Record) -> Any:
    """transformers tags infinities as it writes, and only its readers of files undo that."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _hub_kernel(config: Any) -> str | None:
    """transformers would download and run it."""
    named = [getattr(config, f"_{kind}_implementation", None) for kind in ("attn", "experts")]
    parts = filter(None, (getattr(config, name) for name in config.sub_configs))
    return next((name for name in (*named, *map(_hub_kernel, parts)) if "/" in str(name)), None)
