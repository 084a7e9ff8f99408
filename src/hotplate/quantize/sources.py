"""Caches what is derived from the user's weights: their digests, and their quantized copies."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from hotplate.digests import digest
from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.weights.aliases import Held
from hotplate.weights.edits import Snapshot
from hotplate.weights.flatten import leaves_of

_CHUNK = 32 << 20
# Rounding holds up to eight float32 copies of each element.
_ROUNDING_BYTES, _ROUNDING_ROOM = 32, 128 << 20


class _Derived:
    """The digest and the quantized copy of one weight, which hold until it is edited."""

    def __init__(self, source: torch.Tensor) -> None:
        self._held = Held([source])
        self.snapshot = Snapshot(self._leaves())
        self.digest: str | None = None
        self.quantized: QuantizedWeight | None = None
        self.made_for: tuple[Scheme, float] | None = None

    @property
    def source(self) -> torch.Tensor:
        return self._held[0]

    def _leaves(self) -> list[torch.Tensor]:
        return leaves_of(self.source)

    @property
    def is_current(self) -> bool:
        return self.snapshot.is_of(self._leaves())

    def content(self) -> str:
        if self.digest is None:
            content = hashlib.sha256()
            for leaf in self._leaves():
                content.update(repr((leaf.dtype, tuple(leaf.shape))).encode())
                for chunk in leaf.detach().reshape(-1).split(_CHUNK):
                    content.update(chunk.cpu().contiguous().view(torch.uint8).numpy().data)
            self.digest = content.hexdigest()
        return self.digest


class Sources:
    """Hashes and rounds each weight once, for as long as it is not edited."""

    def __init__(self) -> None:
        self._derived: dict[int, _Derived] = {}

    def _of(self, source: torch.Tensor) -> _Derived:
        derived = self._derived.get(id(source))
        if derived is None or not derived.is_current:
            derived = self._derived[id(source)] = _Derived(source)
        return derived

    def content(self, weights: Mapping[str, torch.Tensor]) -> str:
        """Return a digest of every byte of `weights`, so that two checkpoints never look alike."""
        derived = {name: self._of(weights[name]) for name in sorted(weights)}
        self._derived = {id(each.source): each for each in derived.values()}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return digest(list(derived), list(pool.map(_Derived.content, derived.values())))

    def quantized(
        self,
        source: torch.Tensor,
        scheme: Scheme,
        input_range: float,
        device: torch.device,
        make_room: Callable[[int], int],
    ) -> torch.Tensor:
        """Round on `device`, as many rows at a time as fit, and keep the result on the host."""
        derived = self._of(source)
        if derived.quantized is None or derived.made_for != (scheme, input_range):
            row_bytes = _ROUNDING_BYTES * source.shape[1:].numel()
            rows = max(1, make_room(min(len(source) * row_bytes, _ROUNDING_ROOM)) // row_bytes)
            with torch.inference_mode(False), torch.no_grad():
                pieces = [
                    QuantizedWeight.of(each.to(device), scheme, input_range).map_parts(
                        torch.Tensor.cpu
                    )
                    for each in source.detach().split(rows)
                ]
                derived.quantized = QuantizedWeight.stacked(pieces)
            derived.made_for = scheme, input_range
        return derived.quantized

    def keep_only(self, quantized: set[int]) -> None:
        """Forget all weights but those with these ids, whose old memory can then be freed."""
        self._derived = {key: each for key, each in self._derived.items() if key in quantized}
