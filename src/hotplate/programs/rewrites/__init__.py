"""Passes over a traced graph. They match operations, so every family gains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from hotplate.programs.job import Inputs
from hotplate.programs.rewrites import onednn
from hotplate.programs.rewrites.group_norm import group_norm
from hotplate.programs.rewrites.onednn import Packing


def replacements(device: torch.device) -> dict[Any, Callable[..., Any]]:
    """Operations to trace as other code. That code returns NotImplemented to decline."""
    return {torch.ops.aten.native_group_norm.default: group_norm} if device.type == "cpu" else {}


def rewrite(module: fx.GraphModule, inputs: Inputs) -> list[Packing]:
    """Change `module` in place. Return the weights that it can take in a packed form."""
    packings = onednn.rewrite(module.graph) if inputs.device.type == "cpu" else []
    # A write to a view has no users either, and is kept because it is marked as impure.
    module.graph.eliminate_dead_code()
    return packings
