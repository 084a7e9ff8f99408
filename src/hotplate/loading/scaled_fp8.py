"""Scaled fp8 checkpoints, as ComfyUI saves them. diffusers would load them without their scales."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from hotplate.errors import HotplateError

_WEIGHT_SCALES = ("scale_weight", "weight_scale")
_INPUT_SCALES = ("scale_input", "input_scale")  # only a matmul in fp8 needs these
_MARKER = "comfy_quant"
_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_HARMLESS_OPTIONS = {"format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"}
_QUANTIZATION_KEY = re.compile(r"(scale_weight|weight_scale|comfy_quant|quant_scale)[^.]*$")


def is_quantization_key(key: str) -> bool:
    return _QUANTIZATION_KEY.search(key) is not None


def apply_scales(
    tensors: dict[str, Any], metadata: Mapping[str, str], dtype: torch.dtype, path: Path
) -> None:
    """Multiply each scaled weight out into `dtype`, in place, and refuse any other quantization."""

    def refuse(key: str, fault: str) -> NoReturn:
        raise HotplateError(
            f"{path} is quantized in a way that cannot be loaded: {key!r} {fault}; give a "
            "checkpoint in float or in fp8 with plain scales, and pass --quantize to save memory"
        )

    try:
        markers = dict(json.loads(metadata.get("_quantization_metadata", "{}")).get("layers", {}))
        for key in [key for key in tensors if key.endswith(f".{_MARKER}")]:
            markers[key] = json.loads(bytes(tensors.pop(key).tolist()))
        for key, marker in markers.items():
            options = {name for name, value in marker.items() if value} - _HARMLESS_OPTIONS
            if marker.get("format") not in _FORMATS or options:
                refuse(key, f"has the format {marker!r}")
    except (AttributeError, TypeError, ValueError):
        refuse(_MARKER, "does not describe its layers in JSON")

    for key in list(tensors):
        layer, _, role = key.rpartition(".")
        if role in _INPUT_SCALES:
            del tensors[key]
        elif role in _WEIGHT_SCALES:
            scale, weight = tensors.pop(key), tensors.get(f"{layer}.weight")
            if weight is None or not weight.is_floating_point():
                refuse(key, "scales no weight in fp8")
            is_per_row = scale.numel() == len(weight) and scale.shape[:1] == weight.shape[:1]
            if not scale.is_floating_point() or not (scale.numel() == 1 or is_per_row):
                refuse(key, "is neither one number nor one for each row")
            rows = scale.float().reshape(-1, *[1] * (weight.ndim - 1))
            tensors[f"{layer}.weight"] = (weight.float() * rows).to(dtype)

    for key, tensor in tensors.items():
        layer, _, role = key.rpartition(".")
        weight = tensors.get(f"{layer}.weight")
        if role == "weight" and torch.is_tensor(tensor) and not tensor.is_floating_point():
            refuse(key, f"is packed as {tensor.dtype}")
        is_beside_a_byte = torch.is_tensor(weight) and weight.element_size() == 1
        if is_quantization_key(key) or (is_beside_a_byte and role not in ("weight", "bias")):
            refuse(key, "is not understood")
