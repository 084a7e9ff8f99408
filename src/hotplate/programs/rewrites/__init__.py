"""Passes over a traced graph. They match operations, so every family gains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from hotplate.programs.job import Inputs
from hotplate.programs.rewrites import onednn
from hotplate.programs.rewrites.group_norm import group_norm
from hotplate.programs.rewrites.onednn import Packing

# Here rewritten graphs are built beside the plain one, and the device decides which is kept.
TRIAL_DEVICES = {"cuda"}


def holds_trials(device: torch.device) -> bool:
    return device.type in TRIAL_DEVICES


def _is_tuned_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and not holds_trials(device)


def replacements(device: torch.device) -> dict[Any, Callable[..., Any]]:
    """Operations to trace as other code. That code returns NotImplemented to decline."""
    return {torch.ops.aten.native_group_norm.default: group_norm} if _is_tuned_cpu(device) else {}


def rewrite(module: fx.GraphModule, inputs: Inputs) -> list[Packing]:
    """Apply what needs no trial, in place. Return the weights that can be passed packed."""
    packings = onednn.rewrite(module.graph) if _is_tuned_cpu(inputs.device) else []
    # A write to a view has no users either, and is kept because it is marked as impure.
    module.graph.eliminate_dead_code()
    return packings
