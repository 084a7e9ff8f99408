"""A device copy of one weight for foreign code, such as a hook, whose writes reach the original."""

import torch

from hotplate.weights.aliases import Held
from hotplate.weights.edits import reachable
from hotplate.weights.flatten import leaves_of, like, with_leaves


class Mirror:
    """Detects writes by comparing with an untouched copy, so it sees those through any alias."""

    def __init__(self, data: torch.Tensor, weight: torch.Tensor) -> None:
        """`data` is only read. The mirror is a parameter if `weight` is one."""
        self._held, self._before = Held([like(weight, cloned(data))]), data.detach()

    @property
    def tensor(self) -> torch.Tensor:
        return self._held[0]

    @property
    def is_held(self) -> bool:
        """Whether foreign code still has it, or an alias of it."""
        return bool(reachable(self._held))

    @property
    def is_written(self) -> bool:
        pairs = zip(leaves_of(self.tensor), leaves_of(self._before), strict=True)
        return not all(a.dtype == b.dtype and a.device == b.device and a.equal(b) for a, b in pairs)

    def mark_clean(self) -> None:
        self._before = cloned(self.tensor.detach())

    def update(self, source: torch.Tensor) -> None:
        assign(self.tensor, source)
        self.mark_clean()


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    return with_leaves(tensor, torch.Tensor.clone)


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy `value` into `target`, in place if dtype and shape allow, so that its aliases follow."""
    for leaf, new in zip(leaves_of(target), leaves_of(value), strict=True):
        if (leaf.dtype, leaf.shape) != (new.dtype, new.shape):
            leaf.data = new.detach().to(leaf.device, copy=True)
            continue
        with torch.inference_mode():  # the only mode in which any tensor may be written
            leaf.copy_(new)
