"""The smoke test: build, run, stream, capture and swap one kind of block, each against eager.

`hotplate doctor` and `pytest -m gpu` start it as a process of its own, through `smoke_process`.
"""

import copy
import faulthandler
import gc
import json
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import hotplate
from hotplate.cli.smoke_process import MARK
from hotplate.errors import HotplateWarning
from hotplate.loading import default_dtype
from hotplate.options import build_timeout
from hotplate.programs.agreement import disagreement
from hotplate.reports import Report
from hotplate.residency.manager import manager_for
from hotplate.sizes import format_bytes

_DEPTH, _HEAD_WIDTH = 8, 64
# At this width a block has 26 MiB in 16 bits, so that a copy is still under way when it is needed.
_GPU_WIDTH = 1024
_SIZE = (2, 16, 16)  # batch, height and width


class CheckFailed(Exception):
    """A check ran, and saw something wrong."""


class _Block(nn.Module):
    """It needs each kind of kernel: a convolution, attention, matmuls and the compiler's own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(8, width), nn.Conv2d(width, width, 3, padding=1)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = self.conv(F.silu(self.norm(x))).movedim(1, -1)
        tokens = pixels.flatten(1, 2)
        heads = self.qkv(tokens).unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(*heads.chunk(3, 1)).transpose(1, 2).flatten(2)
        return x + self.out(tokens + attended).view(pixels.shape).movedim(-1, 1)


class _Model(nn.Module):
    """A stack of the smoke test's blocks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(width) for _ in range(_DEPTH))

    def forward(self, x: torch.Tensor, delay: int = 0) -> torch.Tensor:
        sum(range(delay))  # work for the host alone
        for block in self.blocks:
            x = block(x)
        return x


class SmokeTest:
    """The checks: each public method returns what it saw, or raises. They share only `cache`."""

    def __init__(
        self, device: torch.device, cache: Path, compile: bool = True, width: int = _HEAD_WIDTH
    ) -> None:
        self._device, self._cache, self._compile, self._width = device, cache, compile, width
        self._dtype = default_dtype(device)
        self._manager = manager_for(device)

    def build(self) -> str:
        plain, model = self._model_pair()
        report = self._compare(model, self._examples(plain, [_SIZE]))
        if not report.programs_built:
            raise CheckFailed("no program was built")
        return f"built for {self._device} in {report.build_seconds:.1f} s, and matches plain torch"

    def run(self) -> str:
        plain, model = self._model_pair()
        report = self._compare(model, self._examples(plain, [_SIZE, (1, 8, 8), (3, 17, 19)]))
        if report.programs_built:
            raise CheckFailed("another size needed another build")
        return "one program serves three sizes, and matches plain torch"

    def stream(self) -> str:
        plain, model = self._model_pair()
        examples = self._examples(plain, [_SIZE] * 3)
        self._limit(model, share=0.7)
        streamed = self._compare(model, examples).streamed_bytes_per_step
        if not streamed:
            raise CheckFailed("nothing was streamed under a budget smaller than the weights")
        return f"copies {format_bytes(streamed)} a step, and matches plain torch"

    def capture(self) -> str:
        plain, model = self._model_pair()
        # A pass is captured only if the device has to wait for the host.
        report = self._compare(model, self._examples(plain, [(1, 8, 8)] * 6), delay=1_000_000)
        if not report.cuda_graphs:
            raise CheckFailed("; ".join(["no graph was kept", *report.notes]))
        return "replays a graph on new inputs, and matches plain torch"

    def swap(self) -> str:
        pairs = [self._model_pair(seed) for seed in range(2)]
        turns = [(model, self._examples(plain, [_SIZE])) for plain, model in pairs]
        self._limit(turns[0][0], share=1.3)
        for model, examples in turns * 2:
            self._compare(model, examples)
        (idle,) = hotplate.report(turns[0][0]).plan.values()
        if idle.device_bytes >= idle.weight_bytes:
            raise CheckFailed("an idle model kept its place under a budget for one")
        return "two models take turns on the device, and match plain torch"

    def _model_pair(self, seed: int = 0) -> tuple[nn.Module, nn.Module]:
        """Return a plain model and an accelerated copy."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            plain = _Model(self._width).eval().requires_grad_(False).to(self._dtype)
        options = {"cache_dir": self._cache, "compile": self._compile, "memory": None}
        return plain, hotplate.accelerate(copy.deepcopy(plain), device=self._device, **options)

    def _examples(
        self, plain: nn.Module, sizes: Sequence[tuple[int, int, int]]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return random inputs with their eager outputs on the device, all kept on the host."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(batch, self._width, *sides) for batch, *sides in sizes]
        inputs = [torch.randn(shape, generator=generator).to(self._dtype) for shape in shapes]
        eager = copy.deepcopy(plain).to(self._device)
        return [(x, eager(x.to(self._device)).cpu()) for x in inputs]

    def _limit(self, model: nn.Module, share: float) -> None:
        """Set a budget that holds a pass's activations and this share of the model's weights."""
        x = torch.zeros(_SIZE[0], self._width, *_SIZE[1:], dtype=self._dtype)
        gc.collect()  # or an earlier check's graph would count, and then make room
        memory = self._manager.backend.memory()
        others = memory.allocated - self._manager.held_bytes() if memory else 0
        weights = int(share * hotplate.report(model).weight_bytes)
        activations = 16 * x.nbytes + self._manager.backend.workspace_bytes
        hotplate.accelerate(model, memory=others + weights + activations)

    @torch.no_grad()
    def _compare(
        self, model: nn.Module, examples: list[tuple[torch.Tensor, torch.Tensor]], delay: int = 0
    ) -> Report:
        for x, expected in examples:
            if how := disagreement([model(x.to(self._device), delay)], [expected], [x]):
                raise CheckFailed(f"differs from plain torch {how}")
        report = hotplate.report(model)
        if self._compile and report.eager_blocks:  # a fallback would pass for nothing
            raise CheckFailed(next(iter(report.eager_blocks.values())))
        return report


def _seconds_for(name: str) -> float:
    """Return the time after which a check counts as hung. A build's own limit comes first."""
    return 180 + (build_timeout() if name == "build" else 0)


def main(device_name: str, cache: str, mode: str, *names: str) -> None:
    """Print a line of JSON for each check. Stop at a failure, which may have spoilt the device."""
    warnings.simplefilter("always", HotplateWarning)
    faulthandler.enable(all_threads=False)
    device = torch.device(device_name)
    width = _GPU_WIDTH if device.type in ("cuda", "xpu") else _HEAD_WIDTH
    for name in names:
        faulthandler.dump_traceback_later(_seconds_for(name), exit=True)
        try:
            check = getattr(SmokeTest(device, Path(cache), mode == "compiled", width), name)
            has_passed, detail = True, check()
        except CheckFailed as error:
            has_passed, detail = False, str(error)
        except Exception as error:  # whatever stops a check is the finding
            traceback.print_exc()
            has_passed, detail = False, f"{type(error).__name__}: {error}"
        result = json.dumps([has_passed, detail.strip().partition("\n")[0]])
        print(f"\n{MARK}{result}", flush=True)
        if not has_passed:
            break


if __name__ == "__main__":
    main(*sys.argv[1:])
