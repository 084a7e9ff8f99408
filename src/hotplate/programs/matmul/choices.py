"""What follows from this CPU's measured speeds: the format and the algorithm of each matmul."""

from collections.abc import Iterable

import torch

from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.matmul import speeds
from hotplate.programs.matmul.algorithms import StrassenMatmul

NARROW_FLOATS = (torch.bfloat16, torch.float16)

# The speeds that a format has to reach. Only float32 has Strassen's and Winograd's algorithms, and
# int8 has to round its inputs.
_FOR_MATMULS, _FOR_CONVOLUTIONS, _FOR_INT8 = 1.15, 3.0, 1.25
_STRASSEN_SHARE = 0.96  # of the direct time, to be worth its memory
# Narrower weights, as a UNet has, gain nothing once they have to be read from memory.
_NARROWEST_FOR_STRASSEN = 2400


def computes_in_float32(dtype: torch.dtype, convolves: bool) -> bool:
    """Whether a block in this 16-bit float is faster in float32."""
    needed = _FOR_CONVOLUTIONS if convolves else _FOR_MATMULS
    return has_onednn(torch.float32) and _speed_of(dtype) < needed


def has_fast_7_bit_matmul() -> bool:
    """Whether `IntegerMatmul` is worth its rounding."""
    return speeds.speed("int8") >= _FOR_INT8


def strassen_pays(outputs: int, inputs: int) -> bool:
    """Whether its sums, whose share falls as a weight gets wider, cost less than it saves."""
    width = 2 / (1 / outputs + 1 / inputs)
    if width < _NARROWEST_FOR_STRASSEN or not StrassenMatmul.can_split(outputs, inputs):
        return False
    speed = speeds.speed("strassen")
    return (
        speed > 0 and 7 / 8 + (1 / speed - 7 / 8) * speeds.STRASSEN_WIDTH / width < _STRASSEN_SHARE
    )


def notes_on(device: torch.device, dtypes: Iterable[torch.dtype], compiles: bool) -> list[str]:
    """What the report says of a model whose weights have these dtypes."""
    if device.type != "cpu":
        return []
    notes = []
    for dtype in sorted(set(dtypes).intersection(NARROW_FLOATS), key=str):
        if _speed_of(dtype) < 1:
            note = f"is in {_name_of(dtype)}, which this CPU computes more slowly than float32"
            if compiles and has_onednn(torch.float32):
                note += ": its programs compute in float32, but the layers outside them do not"
            notes.append(f"{note}; load it in float32 if there is room")
    return notes


def _speed_of(dtype: torch.dtype) -> float:
    return speeds.speed(_name_of(dtype))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
