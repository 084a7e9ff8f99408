"""Writing and mapping a safetensors file in which each weight group lies as in a flat buffer.

The library's writer sorts tensors and leaves no gaps, and its reader copies or hides where bytes
are, so the container is written and read here. The library opens these files like any other.
"""

import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hotplate.bundle.files import File
from hotplate.bundle.refusals import Unsavable
from hotplate.weights.layout import Place, lay_out
from hotplate.weights.leases import MappedFile
from hotplate.weights.mapped import map_file
from hotplate.weights.pages import address_of

_PAGE = 4096
_LENGTH = struct.Struct("<Q")
# safetensors allows no holes, so each gap is a tensor.
_PADDING = "__padding__."
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def check(tensor: torch.Tensor) -> None:
    """Raise `Unsavable` unless safetensors can hold `tensor`."""
    if tensor.dtype not in _NAMES or tensor.layout != torch.strided:
        raise Unsavable(f"a tensor that a bundle has no form for ({tensor.dtype})")


def write(path: Path, groups: Iterable[Mapping[str, torch.Tensor]]) -> None:
    """Write the groups in order. Each starts on a page, and is laid out as its flat buffer is."""
    header: dict[str, Any] = {}
    orders, pieces, end = {}, [], 0

    def add(name: str, tensor: torch.Tensor) -> None:
        nonlocal end
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        pieces.append(tensor)

    def pad(to: int) -> None:
        if to > end:
            add(f"{_PADDING}{len(pieces)}", torch.zeros(to - end, dtype=torch.uint8, device="cpu"))

    for group in groups:
        start, (places, nbytes) = end, lay_out(list(group.values()))
        placed = zip(places, group.items(), strict=True)
        for place, (name, tensor) in sorted(placed, key=lambda x: (x[0].offset, x[0].nbytes)):
            order = _order(place, tensor)
            if order != sorted(order):
                orders[name] = order
            pad(start + place.offset)
            add(name, tensor.detach().permute(order))
        pad(start + -(-nbytes // _PAGE) * _PAGE)

    metadata = {"format": "pt", "orders": json.dumps(orders)}
    text = json.dumps({"__metadata__": metadata, **header}, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _PAGE)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for piece in filter(torch.numel, pieces):
            flat = (
                piece.cpu()
                .resolve_conj()
                .resolve_neg()
                .contiguous()
                .as_strided((piece.numel(),), (1,))
            )
            file.write(flat.view(torch.uint8).numpy().data)


def _order(place: Place, tensor: torch.Tensor) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    dims = range(tensor.ndim)
    return list(dims) if tensor.is_contiguous() else sorted(dims, key=lambda d: -place.stride[d])


class WeightFile:
    """A mapped weight file. Its tensors are views of the mapping, each with its own storage."""

    def __init__(self, file: File) -> None:
        self._file = file
        (length,) = _LENGTH.unpack(file.read(0, _LENGTH.size))
        self._start = min(_LENGTH.size + length, file.nbytes)
        self._header = json.loads(file.read(_LENGTH.size, self._start))
        self._orders = json.loads((self._header.get("__metadata__") or {}).get("orders", "{}"))
        self._mapping = map_file(file.descriptor)
        self._bytes = memoryview(self._mapping)

    def protect(self, cache: Path) -> MappedFile:
        """Shield the mapping from overwrites, by a lease or a copy. A copy may go to `cache`."""
        file = self._file
        mapped = MappedFile(file.descriptor, file.path, cache, before_copy=file.verify)
        mapped.cover(self._mapping, address_of(self._mapping), len(self._mapping))
        if not (is_leased := mapped.lease()):
            mapped.make_private()
        file.distrust_if_changed()
        if not is_leased:
            file.verify()
        return mapped

    def __getitem__(self, name: str) -> torch.Tensor:
        if (entry := self._header.get(name)) is None:
            raise ValueError(f"{self._file.path} has no tensor {name}")
        dtype, shape, (start, end) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        count = math.prod(shape)
        if start < 0 or end - start != count * dtype.itemsize:
            raise ValueError(f"in {self._file.path}, the bytes of {name} do not fit its shape")
        if count:
            offset = self._start + start
            data = torch.frombuffer(self._bytes, dtype=dtype, count=count, offset=offset)
            tensor = data.view(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        order: Sequence[int] = self._orders.get(name, ())
        # With `.data` it is no view, so nothing but the tensor itself keeps its storage alive.
        return (tensor.movedim(tuple(range(len(order))), tuple(order)) if order else tensor).data
