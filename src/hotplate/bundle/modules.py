"""Recording how a model's modules differ from those of a new one with its configuration.

Tiling, FreeU, attention processors, fused projections and IP-Adapters are all such changes. Each is
recorded or refused by name, so none needs code of its own and none is lost.
"""

from collections.abc import Iterator

from torch import nn

from hotplate import hf_private
from hotplate.bundle import attributes, classes
from hotplate.bundle.attributes import Change
from hotplate.bundle.comparison import Pairs, are_alike
from hotplate.bundle.refusals import Unsavable, join, naming
from hotplate.hf import conventions
from hotplate.torch_private import CHILDREN, MODULE_BOOKKEEPING, PARAMETERS, WEIGHTS
from hotplate.weights.base_layers import without_adapters

_HOOKS = sorted(name for name in MODULE_BOOKKEEPING if name.endswith("_hooks"))


def modules_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield modules, parents first, without peft's wrappers, and a shared one under each name."""
    module = without_adapters(module)
    yield path, module
    for name, child in vars(module)[CHILDREN].items():
        if child is not None:
            yield from modules_of(child, join(path, name))


def make_alike(model: nn.Module, rebuilt: nn.Module, label: str) -> dict[str, Change]:
    """Give `rebuilt` the modules and settings of `model`. Return those changes, for `apply`."""
    changes: dict[str, Change] = {}
    for path, module in modules_of(model):
        change = changes[path] = Change()
        parent, _, name = path.rpartition(".")
        other = vars(rebuilt.get_submodule(parent))[CHILDREN].get(name) if path else rebuilt
        if type(other) is not type(module):
            with naming(join(label, path)):
                change["class"] = classes.name_of(type(module), classes.LAYERS)
            change["parameters"] = list(vars(module)[PARAMETERS])  # even a bias that is None
        else:
            change["removed"] = [
                name
                for table in (CHILDREN, *WEIGHTS)
                for name, member in vars(other)[table].items()
                if member is not None and vars(module)[table].get(name) is None
            ]
        apply(rebuilt, {path: change})
    walk = [(path, module, rebuilt.get_submodule(path)) for path, module in modules_of(model)]
    pairs = {(id(module), id(other)) for _, module, other in walk}
    for path, module, other in walk:
        found = attributes.differences(module, other, join(label, path), pairs)
        attributes.apply(other, found)
        changes[path] = {key: value for key, value in (changes[path] | found).items() if value}
    return {path: change for path, change in changes.items() if change}


def side_by_side(
    module: nn.Module, rebuilt: nn.Module, label: str, path: str = ""
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Yield each module with its rebuilt copy, peft's too. Raise where their structures differ."""
    if without_adapters(rebuilt) is rebuilt:  # a layer that has lost all of its adapters
        module = without_adapters(module)
    ours, theirs = (
        {name: child for name, child in vars(each)[CHILDREN].items() if child is not None}
        for each in (module, rebuilt)
    )
    is_ordered = isinstance(module, nn.Sequential | nn.ModuleList)
    with naming(join(label, path)):
        if type(module) is not type(rebuilt):
            raise Unsavable(f"a {type(module).__name__}, which is rebuilt as another class")
        if ours.keys() != theirs.keys() or (is_ordered and list(ours) != list(theirs)):
            raise Unsavable("layers that are rebuilt in another arrangement")
    yield path, module, rebuilt
    for name, child in ours.items():
        yield from side_by_side(child, theirs[name], label, join(path, name))


def refuse_hooks(module: nn.Module, rebuilt: nn.Module, pairs: Pairs) -> None:
    """Raise if `module` has a hook that its constructor does not install again."""
    if names := list(getattr(vars(module).get(hf_private.DIFFUSERS_HOOK), "hooks", ())):
        raise Unsavable(f"a hook of diffusers, {names[0]}")
    for kind in _HOOKS:
        ours, theirs = (
            [hook for hook in vars(each)[kind].values() if not conventions.captures_outputs(hook)]
            for each in (module, rebuilt)
        )
        if (ours or theirs) and not are_alike(ours, theirs, pairs):
            raise Unsavable(f"a {kind.strip('_').replace('_', ' ').removesuffix('s')}")


def apply(model: nn.Module, changes: dict[str, Change]) -> None:
    """Make the changes that `make_alike` has recorded, by module path."""
    for path, change in changes.items():
        is_new = "class" in change
        module = _graft(model, path, change["class"]) if is_new else model.get_submodule(path)
        for name in change.get("removed", ()):
            if name in vars(module)[CHILDREN]:
                delattr(module, name)
            else:
                setattr(module, name, None)
        attributes.apply(module, change)
        for name in change.get("parameters", ()):
            module.register_parameter(name, None)


def _graft(model: nn.Module, path: str, class_name: str) -> nn.Module:
    """Put an empty module at `path`. No constructor runs, since its arguments are not known."""
    module = object.__new__(classes.named(class_name, nn.Module, classes.LAYERS))
    nn.Module.__init__(module)
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module.eval())
    return module
