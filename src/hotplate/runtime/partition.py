"""Finding blocks and weight groups from a model's structure, whatever its family.

A block is a member of a list of modules that holds no list of blocks itself. Nothing here changes
the model or touches a device.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import nn

from hotplate.programs.shadow import named_children
from hotplate.torch_private import CHILDREN, PARAMETERS
from hotplate.weights.aliases import memory_of
from hotplate.weights.flatten import flatten
from hotplate.weights.layout import lay_out
from hotplate.weights.tables import Slot, slots_of

REST = ""  # the group of all weights outside the others, which is bound for a whole forward
STACK = "transformer_blocks"
# A layer between blocks that is this large moves alone, as a text encoder's embedding should.
LARGE_LAYER_BYTES = 64 << 20


@dataclass
class Structure:
    """A model's parts, by their names in it."""

    modules: dict[str, nn.Module] = field(default_factory=dict)  # all that is ours but the model
    group_of: dict[str, str] = field(default_factory=dict)  # module's name -> group's name
    slots: dict[str, list[Slot]] = field(default_factory=lambda: {REST: []})
    weighted: set[str] = field(default_factory=set)  # the modules with a weight inside
    blocks: list[str] = field(default_factory=list)  # the groups that are worth a program
    between: list[str] = field(default_factory=list)  # layers between them that are, too
    stack_holders: list[str] = field(default_factory=list)  # with layers around a stack of them


def find_structure(root: nn.Module, is_ours: Callable[[nn.Module], bool], whole: bool) -> Structure:
    """Give every weight to exactly one group. With `whole`, that is the same one for all."""
    found = Structure()
    owners: dict[Hashable, set[str]] = {}
    slots: list[tuple[Hashable, Slot]] = []
    seen: set[nn.Module] = set()
    # Not by an inner function, whose cycle would make the weights look held until a collection.
    pending = [("", root, REST, False)]
    while pending:
        name, module, group, is_member = pending.pop()
        if name and not is_ours(module):
            continue
        if name and group == REST and module not in seen:
            is_block = bool(is_member and _layers(module) and not _holds_blocks(module))
            if is_block and all(map(is_ours, module.modules())):
                if _layers(module) > 1:
                    found.blocks.append(name)
                elif named_children(module):
                    found.between.append(name)
            elif _is_stack_holder(module):
                found.stack_holders.append(name)
            elif _normalizes_maps(module) and name.rpartition(".")[0] not in found.stack_holders:
                found.between.append(name)
            if is_block or _own_bytes(module) >= LARGE_LAYER_BYTES:
                group = name
        for slot in slots_of(module):
            memory = memory_of(slot.table[slot.name])
            owners.setdefault(memory, set()).add(REST if whole else group)
            found.weighted.update(name.rsplit(".", up)[0] for up in range(name.count(".") + 1))
            if module not in seen:
                slots.append((memory, slot))
        if name and module not in seen:
            found.modules[name], found.group_of[name] = module, group
        seen.add(module)
        is_list = isinstance(module, nn.ModuleList) or _is_stack(module)
        for child_name, child in reversed(named_children(module)):
            callable_member = is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            pending.append((f"{name}.{child_name}".lstrip("."), child, group, callable_member))
    for memory, slot in slots:
        # What two groups share must be there for both, as the rest always is.
        (group,) = owners[memory] if len(owners[memory]) == 1 else (REST,)
        found.slots.setdefault(group, []).append(slot)
    return found


def min_weight_bytes(root: nn.Module) -> int:
    """Return the bytes that must be on the device at once: the rest, and the largest block."""
    sizes = {}
    for name, slots in find_structure(root, lambda module: True, whole=False).slots.items():
        leaves: list[torch.Tensor] = []
        for tensor in {memory_of(table[key]): table[key] for table, key in slots}.values():
            flatten(tensor, leaves)
        sizes[name] = lay_out(leaves)[1]
    return sizes.pop(REST) + max(sizes.values(), default=0)


def _own_bytes(module: nn.Module) -> int:
    weights = () if vars(module)[CHILDREN] else vars(module)[PARAMETERS].values()
    return sum(each.numel() * each.element_size() for each in weights if each is not None)


def _layers(module: nn.Module) -> int:
    """Count the matmuls and convolutions in `module`. One with an adapter still counts once."""
    children, weight = vars(module)[CHILDREN], vars(module)[PARAMETERS].get("weight")
    if "base_layer" in children:
        return 1
    inside = sum(map(_layers, module.children())) if children else 0
    return (weight is not None and weight.ndim > 1) + inside


def _is_stack(module: nn.Module) -> bool:
    """Whether `module` lists blocks: modules of one class, with several layers each."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return False
    members = list(module.children())
    return len(set(map(type, members))) == 1 and all(_layers(member) > 1 for member in members)


def _normalizes_maps(module: nn.Module) -> bool:
    """Whether it is a group norm, or a video VAE's RMS norm, whose gain broadcasts over pixels."""
    gain = vars(module)[PARAMETERS].get("gamma")
    return type(module) is nn.GroupNorm or (gain is not None and gain.ndim > 2)


def _is_stack_holder(module: nn.Module) -> bool:
    others = dict(named_children(module))
    stack = others.pop(STACK, None)
    if stack is None or not _is_stack(stack) or any(map(_holds_blocks, stack.children())):
        return False
    lists = (
        m for other in others.values() for m in other.modules() if isinstance(m, nn.ModuleList)
    )
    return any(map(_layers, others.values())) and next(lists, None) is None


def _holds_blocks(module: nn.Module) -> bool:
    children = vars(module)[CHILDREN]
    if not children or "base_layer" in children:
        return False
    return _is_stack(module) or any(map(_holds_blocks, module.children()))


def unsupported_weight(root: nn.Module) -> str | None:
    """Return the class of a weight whose data we cannot reach, as with bitsandbytes and GGUF."""
    for tensor in (*root.parameters(), *root.buffers()):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
        if not is_plain and not hasattr(tensor, "__tensor_flatten__"):
            return type(tensor).__name__
    return None
