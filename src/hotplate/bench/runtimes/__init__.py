"""OpenVINO and ncnn: peers that convert a model to a file of their own, and run that on a CPU.

Each has a module here, with `convert` and `load`. A model is converted for the exact shapes of
its inputs, which is the fastest way for both.
"""

import dataclasses
import functools
import importlib
import importlib.util
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.bench import workload
from hotplate.bench.settings import RUNTIMES, BenchJob, Settings
from hotplate.torch_private import tree_leaves, tree_map_only

_PACKAGES = {"openvino": ("openvino",), "ncnn": ("ncnn", "pnnx")}


def why_skipped(contender: str, settings: Settings) -> str | None:
    packages = _PACKAGES[RUNTIMES[contender]]
    if settings.device != workload.HOST:
        return "is compared on a CPU only"
    if settings.weights != "float":
        return "cannot convert torchao's weights"
    if not all(map(importlib.util.find_spec, packages)):
        # OpenVINO's dependencies include a telemetry package, which is why no extra lists it.
        return f"needs `pip install --no-deps {' '.join(packages)}`"
    return None


def streams(contender: str, batch: int, threads: int) -> int:
    """The number of equal parts of a batch that run side by side, each on threads of its own."""
    return math.gcd(batch, threads) if contender.endswith("-streams") else 1


class ConvertedModel:
    """A contender's converted denoiser, in its cache folder. The first step loads it."""

    def __init__(self, job: BenchJob) -> None:
        self._runtime: Any = importlib.import_module(f"{__name__}.{RUNTIMES[job.contender]}")
        self._folder, self._dtype = job.cache_folder / "converted", job.settings.dtype
        arguments = workload.load_inputs(job)
        tensors = [_portable(x) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        batch = workload.batch_size(arguments)
        count = streams(job.contender, batch, torch.get_num_threads())
        self._parts = [
            [(x.chunk(count)[part] if len(x) == batch else x).numpy() for x in tensors]
            for part in range(count)
        ]

    def convert(self, work: workload.Workload) -> None:
        """Write the files. This uses up `work`, whose weights may be gone afterwards."""
        self._folder.mkdir(parents=True, exist_ok=True)
        inputs = tuple(map(torch.from_numpy, self._parts[0]))
        self._runtime.convert(_FlatStep(work).eval(), inputs, self._folder)

    def step(self) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(self._model.run(self._parts)))

    def notes(self) -> Iterator[str]:
        if len(self._parts) > 1:
            yield f"{len(self._parts)} streams"
        if self._model.dtype != self._dtype:
            yield f"computes in {str(self._model.dtype).removeprefix('torch.')} on this processor"

    @functools.cached_property
    def _model(self) -> Any:
        threads = torch.get_num_threads()
        return self._runtime.load(self._folder, self._dtype, len(self._parts), threads)


class _FlatStep(nn.Module):
    """A step as a converter needs it: tensors in, one tensor out, and all in float32.

    Every tensor is an input, so that no converter can compute a timestep's embedding in advance.
    A runtime rounds to 16 bits itself, as it loads the model.
    """

    def __init__(self, work: workload.Workload) -> None:
        super().__init__()
        self.denoiser, self._work = nn.Module.float(work.denoiser), work

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        given = iter(tensors)
        arguments = tree_map_only(torch.Tensor, lambda _: next(given), self._work.arguments)
        return dataclasses.replace(self._work, arguments=arguments).step()


def _portable(tensor: torch.Tensor) -> torch.Tensor:
    """Convert to what both runtimes take. ncnn has no scalars, which a timestep often is."""
    if tensor.ndim == 0:
        return tensor.float()[None]
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()
