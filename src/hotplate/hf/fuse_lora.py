"""Patches on the `merge` and `unmerge` of peft's layers, which `fuse_lora` and `unfuse_lora` call.

They make unfusing exact, and refuse both on a quantized bundle before anything has changed.
"""

import functools
from typing import Any

from torch import nn

from hotplate.hf import bundle_guards
from hotplate.lora.fusing import FuseSnapshot
from hotplate.quantize.stored import require_floats
from hotplate.runtime import patches
from hotplate.runtime.patches import Patch, call_method


def install(layer: nn.Module) -> None:
    """Patch an adapter's layer, unless it is patched already. The patches hold its snapshot."""
    if hasattr(type(layer), "merge") and not isinstance(vars(layer).get("unmerge"), Patch):
        snapshot = FuseSnapshot()
        patches.install(layer, Patch(layer, "unmerge", functools.partial(_unmerge, snapshot)))
        patches.install(layer, Patch(layer, "merge", functools.partial(_merge, snapshot)))


def _merge(snapshot: FuseSnapshot, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    bundle_guards.check_fusing(layer, "fusing")
    require_floats(layer, "fusing a LoRA")
    snapshot.fuse(layer, lambda: call_method("merge", layer, *args, **kwargs))


def _unmerge(snapshot: FuseSnapshot, layer: Any) -> None:
    if layer.merged:
        bundle_guards.check_fusing(layer, "unfusing")
        require_floats(layer, "unfusing a LoRA")
    if not snapshot.restore(layer):
        call_method("unmerge", layer)
