"""Which of a component's modules run as programs, and as what kind of block."""

from typing import TYPE_CHECKING

from torch import nn

from hotplate.hf import conventions
from hotplate.runtime.blocks.blocks import Block, ScaledBlock
from hotplate.runtime.blocks.conditioning import image_prompters
from hotplate.runtime.blocks.joints import Joint, Shell

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner


def blocks_of(component: "ModelRunner", kept: dict[str, Block]) -> dict[str, Block]:
    """Those of `kept` that still fit stay, with the programs that they have chosen."""
    blocks = {}
    for name, kind in _kinds(component).items():
        module = component.structure.modules[name]
        is_same = type(kept.get(name)) is kind and kept[name].module is module
        blocks[name] = kept[name] if is_same else kind(component, name, module)
    return blocks


def _kinds(component: "ModelRunner") -> dict[str, type[Block]]:
    structure, root = component.structure, component.root
    kinds: dict[str, type[Block]] = {}
    for name in structure.blocks:
        kinds[name] = ScaledBlock if image_prompters(structure.modules[name]) else Block
    if kinds and component.library and not conventions.is_encoder(root):
        # A CPU's own group norm takes channels last, and a GPU's turns them around twice.
        spared = nn.GroupNorm if component.manager.device.is_host else ()
        joints = (n for n in structure.joints if not isinstance(structure.modules[n], spared))
        kinds |= dict.fromkeys(joints, Joint) | dict.fromkeys(structure.shells, Shell)
    return kinds
