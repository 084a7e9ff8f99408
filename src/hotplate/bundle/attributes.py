"""Recording how an object's attributes differ from those of a copy rebuilt from saved files.

Every difference is recorded or refused by name, except for the bookkeeping listed here.
"""

import re
from collections import OrderedDict
from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from torch import nn

from hotplate import hf_private
from hotplate.bundle import values
from hotplate.bundle.call_state import call_state
from hotplate.bundle.classes import names_hub_kernel
from hotplate.bundle.comparison import Pairs, are_alike
from hotplate.bundle.refusals import Unsavable, join, naming
from hotplate.hf.offload_hooks import DeviceMarker
from hotplate.torch_private import CHILDREN, MODULE_BOOKKEEPING, WEIGHTS

Change = dict[str, Any]

_IGNORED = {
    # Saved or checked in another way.
    *MODULE_BOOKKEEPING,
    *("peft_config", "extra_repr"),
    *(hf_private.PEFT_CONFIG_LOADED, hf_private.DIFFUSERS_HOOK, hf_private.CONFIG_IS_FROZEN),
    # Where it came from, and how it was loaded.
    *hf_private.PROVENANCE,
    *hf_private.LOADING_RECORDS,
    *("name_or_path", "transformers_version"),
    *("hf_quantizer", "is_quantized", "quantization_method", "quantization_config"),
    # Specific to the machine.
    *hf_private.MACHINE_SETTINGS,
    "hf_device_map",
}
# transformers opens whatever these settings of a tokenizer or a processor name, wherever it is.
NAMES_FILES = re.compile(r".*_files?|.*name_or_path|init_inputs|audio_tokenizer")
# What a tokenizer was constructed from, and its caches.
_TOKENIZERS_RECORDS = (
    "init_kwargs",
    *hf_private.TOKENIZER_SOURCES,
    "deprecation_warnings",
    "cache",
)
# What peft made a layer from.
_PEFTS_RECORDS = ("kwargs", "get_apply_tensor_subclass")
_ABSENT = object()


def _is_setting(owner: Any, name: str) -> bool:
    """Whether an attribute of `owner` affects results, and so belongs in a bundle."""
    if name in _IGNORED or name.startswith(("_hotplate", "__")):
        return False
    if type(owner).__module__.startswith("peft."):
        return name not in _PEFTS_RECORDS
    if isinstance(owner, nn.Module | DiffusionPipeline) or not hasattr(owner, "save_pretrained"):
        return True
    return not (NAMES_FILES.fullmatch(name) or name in _TOKENIZERS_RECORDS)


def _has_settings(value: Any) -> bool:
    """Whether `value` is a library's object with settings inside, such as a configuration."""
    is_library = type(value).__module__.startswith(("diffusers.", "transformers.", "peft."))
    return is_library and hasattr(value, "__dict__") and not isinstance(value, nn.Module | type)


def _settings(owner: Any) -> dict[str, Any]:
    """Return the attributes to compare. A module's empty slots count, as None."""
    found = dict(vars(owner))
    if isinstance(owner, nn.Module):
        tables = (found[table] for table in (CHILDREN, *WEIGHTS))
        found |= {name: None for table in tables for name in table if table[name] is None}
        if not found.get("gradient_checkpointing"):
            found.pop(hf_private.CHECKPOINTING_FUNCTION, None)
    return {
        name: value
        for name, value in found.items()
        if _is_setting(owner, name) and not _is_transparent(owner, name, value)
    }


def _is_transparent(owner: Any, name: str, value: Any) -> bool:
    """Whether `value` is hotplate's, or the class's own method that a removed hook has left."""
    if isinstance(value, MethodType):
        return value.__self__ is owner and value.__func__ is getattr(type(owner), name, None)
    return hasattr(type(value), "is_transparent") or isinstance(value, DeviceMarker)


def differences(
    live: Any, rebuilt: Any, place: str, pairs: Pairs, skip: Collection[str] = ()
) -> Change:
    """Return the change that `apply` must make to `rebuilt` so that it equals `live`.

    `place` names `live` in error messages. `pairs` gains the objects that are compared on the way.
    """
    pairs.add((id(live), id(rebuilt)))
    ours, theirs = _settings(live), _settings(rebuilt)
    change = _between(live, ours, theirs, place, pairs, skip)
    if isinstance(live, nn.Module) and "deleted" in change:  # unless it is a layer or weight now
        members = {*vars(live), *(n for table in (CHILDREN, *WEIGHTS) for n in vars(live)[table])}
        change["deleted"] = [name for name in change["deleted"] if name not in members]
    if isinstance(live, dict):  # diffusers' configurations have each value twice
        ours, theirs = ({k: v for k, v in d.items() if _is_setting(d, k)} for d in (live, rebuilt))
        change["entries"] = _between(live, ours, theirs, place, pairs, skip)
    return {key: value for key, value in change.items() if value}


def _between(
    owner: Any,
    ours: dict[str, Any],
    theirs: dict[str, Any],
    place: str,
    pairs: Pairs,
    skip: Collection[str],
) -> Change:
    """Return the change that turns the settings `theirs` into `ours`."""
    changed, inner = {}, {}
    for name, value in ours.items():
        other = theirs.get(name, _ABSENT)
        if value is other or name in skip or (id(value), id(other)) in pairs:
            continue
        inside = join(place, name.replace(hf_private.CONFIG_DICT, "config"))
        if _has_settings(value) and type(value) is type(other) and not isinstance(owner, dict):
            if not (found := differences(value, other, inside, pairs, skip)):
                continue
            if values.is_processor(type(value)):  # layers may share one, so it is replaced
                pairs.remove((id(value), id(other)))
                with naming(inside):
                    changed[name] = values.encode(value)
            else:
                inner[name] = found
            continue
        with naming(inside):
            if not are_alike(value, other, pairs) and not _is_call_state(owner, name, value):
                changed[name] = _encode(owner, name, value, other)
    deleted = [name for name in theirs if name not in ours and name not in skip]
    change = {"attributes": changed, "inner": inner, "deleted": deleted}
    return {key: value for key, value in change.items() if value}


def _is_call_state(owner: Any, name: str, value: Any) -> bool:
    """Whether each call sets this attribute anew, so that a bundle leaves it out.

    A model's call may switch a public setting off for a while, so those are always kept.
    """
    is_simple = isinstance(value, bool | int | float | str | None)
    is_setting = is_simple and not name.startswith("_") and not isinstance(owner, SchedulerMixin)
    return not is_setting and name in call_state(owner.__class__)


def _encode(owner: Any, name: str, value: Any, other: Any) -> Any:
    if callable(value) and callable(getattr(type(owner), name, None)):
        raise Unsavable(f"a replaced {name}")
    if names_hub_kernel(name, value):
        raise Unsavable(f"an attention kernel from the Hub, {value}")
    # The constructor makes this table on the CPU, so the class's code expects it there.
    if isinstance(value, torch.Tensor) and isinstance(other, torch.Tensor) and not value.is_meta:
        value = value.cpu()
    return values.encode(value)


def apply(target: Any, change: Change) -> None:
    """Make a recorded change. It is untrusted, so it may only set settings, to plain data."""
    _update(target, vars(target), change)
    if "entries" in change:
        _update(target, entries := dict(target), change["entries"])
        OrderedDict.clear(target)
        OrderedDict.update(target, entries)
    for name, inner in change.get("inner", {}).items():
        if not _is_setting(target, name) or not _has_settings(vars(target)[name]):
            raise ValueError(f"it changes {name}, which is not a setting")
        apply(vars(target)[name], inner)


def _update(owner: Any, table: dict[str, Any], change: Change) -> None:
    changed, deleted = values.decode_all(change.get("attributes", {})), change.get("deleted", ())
    for name in (*changed, *deleted):
        if not _is_setting(owner, name) or names_hub_kernel(name, changed.get(name)):
            raise ValueError(f"it sets {name}, which is not a setting")
    for name in deleted:
        table.pop(name, None)
    table.update(changed)


def first_place(place: str, change: Change) -> str:
    """Return the dotted name of one of the differences in `change`, for an error message."""
    for name, inner in change.get("inner", {}).items():
        return first_place(join(place, name), inner)
    change = change.get("entries", change)
    return join(place, next(iter([*change.get("attributes", ()), *change.get("deleted", ())]), ""))
