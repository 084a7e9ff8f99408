"""A module's second face, which runs its own code inside a module of ours that can be traced."""

from collections import OrderedDict

from torch import nn

from hotplate.programs.replica import WAYS_IN
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN, FORWARD_HOOKS


def view_of(module: nn.Module) -> nn.Module:
    """Has `module`'s attributes and layers, but not its hooks, which run outside."""
    view = object.__new__(type(module))
    attributes = vars(view)
    attributes |= {name: value for name, value in vars(module).items() if name not in WAYS_IN}
    attributes |= {kind: OrderedDict() for kind in FORWARD_HOOKS}
    attributes[CHILDREN] = dict(attributes[CHILDREN])
    return view


def watch_for_views(module: nn.Module) -> Watch:
    """Changes when a view of `module` is out of date."""
    watch = Watch()
    for each in (module, *(m for m in module.children() if isinstance(m, nn.ModuleList))):
        watch.table(vars(each))
        watch.table(vars(each)[CHILDREN])
    watch.classes_of([module])
    return watch.start()
