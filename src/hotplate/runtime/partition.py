"""Finding blocks and units of residency from a model's structure, whatever its family."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import nn

from hotplate.programs.replica import named_children
from hotplate.torch_private import CHILDREN, PARAMETERS
from hotplate.weights.flatten import flatten
from hotplate.weights.group import memory_of
from hotplate.weights.layout import lay_out
from hotplate.weights.tables import Slot, slots_of

REST = ""
STACK = "transformer_blocks"
# A layer between blocks that is this large moves alone, as a text encoder's embedding should.
LARGE_LAYER_BYTES = 64 << 20


@dataclass
class Structure:
    modules: dict[str, nn.Module] = field(default_factory=dict)  # all that is ours but the root
    group_of: dict[str, str] = field(default_factory=dict)  # module's name -> unit's name
    slots: dict[str, list[Slot]] = field(default_factory=lambda: {REST: []})
    weighted: set[str] = field(default_factory=set)  # the modules with a weight inside
    blocks: list[str] = field(default_factory=list)  # the units that are worth a program
    joints: list[str] = field(default_factory=list)  # layers between them that are, too
    shells: list[str] = field(default_factory=list)  # modules with layers around a stack of them


def survey(root: nn.Module, is_ours: Callable[[nn.Module], bool], whole: bool) -> Structure:
    """Give every weight to exactly one unit. With `whole`, that is the same one for all."""
    found = Structure()
    owners: dict[Hashable, set[str]] = {}
    slots: list[tuple[Hashable, Slot]] = []
    seen: set[nn.Module] = set()

    def visit(name: str, module: nn.Module, group: str, is_member: bool) -> None:
        if name and not is_ours(module):
            return
        if name and group == REST and module not in seen:
            is_block = is_member and _layers(module) and not _holds_blocks(module)
            if is_block and all(map(is_ours, module.modules())):
                if _layers(module) > 1:
                    found.blocks.append(name)
                elif named_children(module):
                    found.joints.append(name)
            elif _is_shell(module):
                found.shells.append(name)
            elif _normalizes_maps(module) and name.rpartition(".")[0] not in found.shells:
                found.joints.append(name)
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
        for child_name, child in named_children(module):
            callable_member = is_list and not isinstance(child, nn.ModuleList | nn.ModuleDict)
            visit(f"{name}.{child_name}".lstrip("."), child, group, callable_member)

    visit("", root, REST, False)
    for memory, slot in slots:
        # What two units share must be there for both, as the rest always is.
        (group,) = owners[memory] if len(owners[memory]) == 1 else (REST,)
        found.slots.setdefault(group, []).append(slot)
    return found


def least_bytes(root: nn.Module) -> int:
    """The weights that must be on the device at once: the rest, and the largest block."""
    sizes = {}
    for name, slots in survey(root, lambda module: True, whole=False).slots.items():
        leaves: list[torch.Tensor] = []
        for tensor in {memory_of(table[key]): table[key] for table, key in slots}.values():
            flatten(tensor, leaves)
        sizes[name] = lay_out(leaves)[1]
    return sizes.pop(REST) + max(sizes.values(), default=0)


def _own_bytes(module: nn.Module) -> int:
    weights = () if vars(module)[CHILDREN] else vars(module)[PARAMETERS].values()
    return sum(each.numel() * each.element_size() for each in weights if each is not None)


def _layers(module: nn.Module) -> int:
    """How many products or convolutions `module` has. One with an adapter still counts once."""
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
    """A group norm, or a video VAE's RMS norm, whose gain is shaped to broadcast over pixels."""
    gain = vars(module)[PARAMETERS].get("gamma")
    return type(module) is nn.GroupNorm or (gain is not None and gain.ndim > 2)


def _is_shell(module: nn.Module) -> bool:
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
    """The class of a weight whose data we cannot reach, such as those of bitsandbytes and GGUF."""
    for tensor in (*root.parameters(), *root.buffers()):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
        if not is_plain and not hasattr(tensor, "__tensor_flatten__"):
            return type(tensor).__name__
    return None
