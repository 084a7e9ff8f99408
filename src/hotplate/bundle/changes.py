"""How a model or a pipeline differs from a new one with the same configuration.

Tiling, FreeU, attention processors, fused projections and IP-Adapters are all such changes. Each
is recorded or refused by name, so none needs code of its own and none is lost.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from hotplate.bundle import classes, values
from hotplate.bundle.classes import Unsavable
from hotplate.errors import BundleError
from hotplate.pipeline import conventions
from hotplate.programs.state import has_own_forward
from hotplate.torch_private import CHILDREN, FORWARD_HOOKS, PARAMETERS, WEIGHTS

# Other private attributes are caches and the libraries' bookkeeping.
_PRIVATE_SETTINGS = {"_attention_backend", "_chunk_size", "_chunk_dim", "_merged_adapters"}
_PRIVATE_SETTINGS |= {"_overwritten_params", "_transformer_norm_layers"}
# Saved in another way, or only a record of how the model was loaded.
_IGNORED = {"config", "generation_config", "peft_config", "forward", "extra_repr", "name_or_path"}
_IGNORED |= {"hf_device_map", "hf_quantizer", "is_quantized", "quantization_method"}

Change = dict[str, Any]


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except Unsavable as error:
        raise BundleError(
            f"a bundle cannot hold {place}: it is or has {error}; "
            "remove that before saving, and add it again after hotplate.load"
        ) from None


def modules_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Parents first, with LoRA layers seen through, and a shared module under each of its names."""
    module = conventions.without_adapters(module)
    yield path, module
    for name, child in vars(module)[CHILDREN].items():
        if child is not None:
            yield from modules_of(child, join(path, name))


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _is_setting(name: str) -> bool:
    return name in _PRIVATE_SETTINGS or not (name.startswith("_") or name in _IGNORED)


def of_attributes(live: Any, fresh: Any, place: str, skip: Collection[str] = ()) -> Change:
    changed = {}
    for name, value in vars(live).items():
        is_ours = hasattr(type(value), "is_transparent")
        is_setting = _is_setting(name) and name not in skip and not is_ours
        if is_setting and not (name in vars(fresh) and values.are_alike(value, vars(fresh)[name])):
            with naming(join(place, name)):
                changed[name] = values.encode(value)
    return changed


def set_attributes(target: Any, changed: Change) -> None:
    if strays := [name for name in changed if not _is_setting(name)]:
        raise ValueError(f"it sets {strays[0]}, which is not a setting")
    vars(target).update(values.decode_all(changed))


def refuse_hooks(module: nn.Module, fresh: nn.Module | None = None) -> None:
    def hooks(each: nn.Module) -> int:
        found = (hook for kind in FORWARD_HOOKS for hook in vars(each)[kind].values())
        return sum(not conventions.captures_outputs(hook) for hook in found)

    if names := list(getattr(vars(module).get("_diffusers_hook"), "hooks", ())):
        raise Unsavable(f"a hook of diffusers, {names[0]}")
    if hooks(module) != (hooks(fresh) if fresh is not None else 0):
        raise Unsavable("a forward hook")
    if not has_own_forward(module):
        raise Unsavable("a replaced forward")


def of_model(model: nn.Module, fresh: nn.Module, label: str) -> dict[str, Change]:
    """For each module that differs, what `apply` must do. This uses `fresh` up."""
    changes = {}
    for path, module in modules_of(model):
        place, change = join(label, path), Change()
        parent, _, name = path.rpartition(".")
        twin = vars(fresh.get_submodule(parent))[CHILDREN].get(name) if path else fresh
        with naming(place):
            if type(twin) is not type(module):
                change["class"] = classes.name_of(type(module), classes.LAYERS)
                change["parameters"] = list(vars(module)[PARAMETERS])  # even a bias that is None
                twin = _graft(fresh, path, change["class"])
            refuse_hooks(module, twin)
        change["attributes"] = of_attributes(module, twin, place)
        change["removed"] = [
            name
            for table in (CHILDREN, *WEIGHTS)
            for name, member in vars(twin)[table].items()
            if member is not None and vars(module)[table].get(name) is None
        ]
        if change := {key: value for key, value in change.items() if value}:
            changes[path] = change
    return changes


def apply(model: nn.Module, changes: dict[str, Change]) -> None:
    for path, change in changes.items():
        is_new = "class" in change
        module = _graft(model, path, change["class"]) if is_new else model.get_submodule(path)
        for name in change.get("removed", ()):
            if name in vars(module)[CHILDREN]:
                delattr(module, name)
            else:
                setattr(module, name, None)
        set_attributes(module, change.get("attributes", {}))
        for name in change.get("parameters", ()):
            module.register_parameter(name, None)


def _graft(model: nn.Module, path: str, class_name: str) -> nn.Module:
    """Put an empty module at `path`. No constructor runs, since its arguments are not known."""
    module = object.__new__(classes.named(class_name, nn.Module, classes.LAYERS))
    nn.Module.__init__(module)
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module.eval())
    return module
