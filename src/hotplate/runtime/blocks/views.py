"""Views of a module, which let its own code run inside a module of ours that can be traced."""

from collections import OrderedDict

from torch import nn

from hotplate.programs.shadow import ENTRY_POINTS
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN, FORWARD_HOOKS


def view_of(module: nn.Module) -> nn.Module:
    """Return a module with the same attributes and layers, but no hooks: those run outside."""
    view = object.__new__(type(module))
    attributes = vars(view)
    attributes |= {name: value for name, value in vars(module).items() if name not in ENTRY_POINTS}
    attributes |= {kind: OrderedDict() for kind in FORWARD_HOOKS}
    attributes[CHILDREN] = dict(attributes[CHILDREN])
    return view


def watch_for_views(module: nn.Module) -> Watch:
    """Return a watch that changes when a view of `module` is out of date."""
    watch = Watch()
    for each in (module, *(m for m in module.children() if isinstance(m, nn.ModuleList))):
        watch.table(vars(each))
        watch.table(vars(each)[CHILDREN])
    watch.classes_of([module])
    return watch.start()
