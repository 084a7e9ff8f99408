"""fp16 SDXL casts its VAE to fp32 and back in every call. The second time on, that is free."""

from typing import Any

import torch
from torch import nn

from hotplate.weights.edits import Snapshot


class Casts:
    """Keeps the data from before and after a widening cast, which loses nothing either way."""

    def __init__(self) -> None:
        self._narrow: Snapshot | None = None
        self._wide: Snapshot | None = None
        self._dtype: torch.dtype | None = None
        self.widened_from: torch.dtype | None = None  # by the pipeline call that is running

    @torch.inference_mode(False)
    def cast(self, module: nn.Module, dtype: torch.dtype, keep: bool) -> None:
        parameters = list(module.parameters())
        dtypes = {parameter.dtype for parameter in parameters}
        has_buffers = any(buffer.is_floating_point() for buffer in module.buffers())
        is_widening = keep and dtype == torch.float32 and dtypes == {torch.float16}
        self.widened_from = torch.float16 if is_widening else None
        keep = keep and all(p.is_cpu and not p.is_inference() for p in parameters)
        if not keep or has_buffers or len(dtypes) != 1 or dtypes == {dtype}:
            self._narrow = self._wide = None
        elif dtype == torch.float32 and parameters[0].element_size() < 4:
            if self._narrow and self._wide and self._narrow.is_of(parameters):
                return _assign(parameters, self._wide)
            self._narrow, self._wide, self._dtype = Snapshot(parameters), None, *dtypes
        elif self._narrow and dtype == self._dtype and self._is_unedited(parameters):
            # By now the wide data has moved into a pack, which is what the next call should find.
            self._wide = Snapshot(parameters)
            return _assign(parameters, self._narrow)
        else:
            self._narrow = self._wide = None
        cls: Any = type(module)
        cls.to(module, dtype=dtype)
        return None

    def end_call(self, module: nn.Module, failed: bool) -> None:
        """A pipeline that fails while it decodes never casts back, and its next call would fail."""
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


def _assign(parameters: list[nn.Parameter], version: Snapshot) -> None:
    for parameter, data in zip(parameters, version.data, strict=True):
        parameter.data = data
