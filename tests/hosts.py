"""A host with little RAM, of which only weights take any."""

import weakref

import safetensors.torch
import torch

from hotplate.quantize.tensor import QuantizedWeight
from hotplate.weights import host


class Ram:
    """Counts packs, quantized weights on the heap, and the tensors that `holds` is given."""

    def __init__(self, monkeypatch, total):
        self.total, self.peak, self._heap = total, 0, {}
        stacked = QuantizedWeight.stacked

        def counted(pieces):
            weight = stacked(pieces)
            self.holds([weight.codes, weight.scale, weight.offset])
            return weight

        monkeypatch.setattr(QuantizedWeight, "stacked", counted)
        monkeypatch.setattr(host, "_regions", weakref.WeakSet())
        monkeypatch.setattr(host, "ram", lambda: (self.total - self.used(), self.total))

    def holds(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            self._heap[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._heap.pop, id(storage), None)
        self.used()

    def used(self):
        used = sum(self._heap.values()) + sum(r.nbytes for r in host._regions if not r.in_file)
        self.peak = max(self.peak, used)
        return used


def map_from_a_file(model: torch.nn.Module, path):
    """As `from_pretrained` leaves it."""
    weights = dict(model.named_parameters())
    safetensors.torch.save_file({name: weight.data for name, weight in weights.items()}, path)
    for name, data in safetensors.torch.load_file(path).items():
        weights[name].data = data
    return model
