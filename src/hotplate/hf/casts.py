"""Making a repeated cast free. fp16 SDXL casts its VAE to fp32 and back in every call."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from hotplate.weights.aliases import Held
from hotplate.weights.edits import Snapshot, exposures, reachable
from hotplate.weights.tables import held_in, install_tables, slots_of


class Casts:
    """Keeps the data from before and after a widening cast, which loses nothing either way.

    That is only for weights that no other code has had, since a cast parts them from any alias.
    """

    def __init__(self) -> None:
        self._narrow: Snapshot | None = None
        self._wide: Snapshot | None = None
        self._dtype: torch.dtype | None = None
        self._exposures: list[int | None] = []
        self.widened_from: torch.dtype | None = None  # by the pipeline call that is running

    @torch.inference_mode(False)
    def cast(self, module: nn.Module, dtype: torch.dtype, keep: bool) -> None:
        """Cast `module`. With `keep`, the cast is likely to be undone and repeated."""
        parameters = Held(module.parameters())
        dtypes = {parameter.dtype for parameter in parameters}
        has_buffers = any(buffer.is_floating_point() for buffer in module.buffers())
        is_widening = keep and dtype == torch.float32 and dtypes == {torch.float16}
        self.widened_from = torch.float16 if is_widening else None
        keep = keep and all(p.is_cpu and not p.is_inference() for p in parameters)
        if (
            not keep
            or has_buffers
            or len(dtypes) != 1
            or dtypes == {dtype}
            or self._is_held(module)
        ):
            self._narrow = self._wide = None
        elif dtype == torch.float32 and parameters[0].element_size() < 4:
            if self._narrow and self._wide and self._narrow.is_of(parameters):
                return self._wide.restore(parameters)
            self._narrow, self._wide, self._dtype = _snapshot(parameters), None, *dtypes
        elif self._narrow and dtype == self._dtype and self._is_unedited(parameters):
            # By now the wide data has moved into a flat buffer, which the next call should find.
            self._wide = _snapshot(parameters)
            return self._narrow.restore(parameters)
        else:
            self._narrow = self._wide = None
        cls: Any = type(module)
        cls.to(module, dtype=dtype)
        return None

    def _is_held(self, module: nn.Module) -> bool:
        """Whether other code holds a weight. If it has fetched one, the kept data is forgotten."""
        slots = [slot for each in module.modules() for slot in slots_of(install_tables(each))]
        if (now := exposures(slots)) != self._exposures:
            self._narrow, self._wide, self._exposures = None, None, now
        weights = Held(held_in(slots))
        return bool(reachable(weights, Counter(map(id, weights))))

    def end_call(self, module: nn.Module, failed: bool) -> None:
        """Cast back for a pipeline that failed while it decoded. Its next call would fail too."""
        if failed and self.widened_from:
            self.cast(module, self.widened_from, keep=True)
        self.widened_from = None

    def _is_unedited(self, parameters: list[nn.Parameter]) -> bool:
        assert self._narrow is not None
        if self._wide:
            return self._wide.is_of(parameters)
        pairs = zip(parameters, self._narrow.data, strict=False)
        return len(parameters) == len(self._narrow.data) and all(
            torch.equal(wide.to(narrow.device, narrow.dtype), narrow) for wide, narrow in pairs
        )


def _snapshot(parameters: list[nn.Parameter]) -> Snapshot:
    return Snapshot(parameters, hashed=False)
