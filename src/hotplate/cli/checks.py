"""What `hotplate doctor` examines."""

import importlib.metadata
import platform
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

import hotplate
from hotplate.errors import CacheError, HotplateWarning, OptionError
from hotplate.options import cache_limit
from hotplate.programs.store import Store
from hotplate.programs.toolchain import Requirement, requirements
from hotplate.residency.device import DRIVERS, Device
from hotplate.sizes import format_bytes

_PACKAGES = ("hotplate", "torch", "diffusers", "transformers", "accelerate")
_OPTIONAL_PACKAGES = ("triton", "torchao")
_WIDTH = 64


def check_machine(device: torch.device, cache: Path) -> Iterator[Requirement]:
    """Yield each finding as soon as it is known, since the last one takes a while."""
    yield from _versions()
    yield from _devices()
    yield _cache(cache)
    if not DRIVERS.get(device.type, Device).compiles:
        yield Requirement("test build", f"skipped: {device} runs without a compiler")
        return
    tools = requirements(device.type)
    yield from tools
    if not any(tool.remedy for tool in tools):
        yield _test_build(device)


def _versions() -> Iterator[Requirement]:
    yield Requirement("Python", f"{platform.python_version()} on {platform.platform(terse=True)}")
    for name in (*_PACKAGES, *_OPTIONAL_PACKAGES):
        try:
            # Only torch's own version tells a CPU build from a CUDA one.
            version = torch.__version__ if name == "torch" else importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if name in _PACKAGES:
                yield Requirement(name, "not installed", f"run `pip install {name}`")
        else:
            yield Requirement(name, version)


def _devices() -> Iterator[Requirement]:
    ram = psutil.virtual_memory()
    instructions = torch.backends.cpu.get_cpu_capability()
    free = f"{format_bytes(ram.available)} free of {format_bytes(ram.total)}"
    yield Requirement("cpu", f"{torch.get_num_threads()} threads, {instructions}, {free}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        for index in range(torch.accelerator.device_count()):
            yield Requirement(f"{accelerator.type}:{index}", _describe(accelerator.type, index))
    elif shutil.which("nvidia-smi"):
        # Not a failure: the container may have been given no GPU on purpose.
        advice = (
            "install a CUDA build of torch"
            if torch.version.cuda is None
            else (
                f"check that `nvidia-smi` lists a GPU and CUDA {torch.version.cuda} or later, "
                "and that CUDA_VISIBLE_DEVICES does not hide it"
            )
        )
        yield Requirement("cuda", f"torch sees no GPU; to use one, {advice}")


def _describe(device_type: str, index: int) -> str:
    if device_type not in ("cuda", "xpu"):
        return "present"
    properties = torch.get_device_module(device_type).get_device_properties(index)
    return f"{properties.name}, {format_bytes(properties.total_memory)}"


def _cache(folder: Path) -> Requirement:
    try:
        limit = format_bytes(cache_limit())
        store = Store(folder)
        store.require_writable()
    except (CacheError, OptionError) as error:
        cause, _, remedy = str(error).rpartition("; ")
        return Requirement("cache", cause or str(folder), remedy)
    count, size = store.usage()
    held = f"{count} program{'' if count == 1 else 's'} in {format_bytes(size)} of {limit}"
    return Requirement("cache", f"{folder}, writable, {held}")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.down = nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(hidden)))


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([_Block(), _Block()])

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


@torch.no_grad()
def _test_build(device: torch.device) -> Requirement:
    """Build a program in an empty cache, run it, and compare it with plain torch."""
    remedy = "set HOTPLATE_BUILD_LOG=1 to see the build, or run with compile=False (--no-compile)"
    model, hidden = _Model().eval(), torch.randn(2, 16, _WIDTH)
    expected = model(hidden)
    try:
        with tempfile.TemporaryDirectory(prefix="hotplate-") as cache, warnings.catch_warnings():
            warnings.simplefilter("ignore", HotplateWarning)  # the report has the same reason
            hotplate.accelerate(model, device=device, cache_dir=cache)
            actual = model(hidden.to(device)).cpu()
            report = hotplate.report(model)
    except Exception as error:  # whatever stops a build is the finding
        origin = traceback.extract_tb(error.__traceback__)[-1]
        return Requirement("test build", f"{error!r} at {origin.filename}:{origin.lineno}", remedy)
    if report.eager_blocks or not report.programs_built:
        reason = next(iter(report.eager_blocks.values()), "no program was built")
        return Requirement("test build", reason, remedy)
    difference = (actual - expected).abs().max().item()
    if not difference < 1e-2:  # wide enough for TF32, and false for NaN
        return Requirement("test build", f"differs from plain torch by {difference:.1e}", remedy)
    built = f"built for {device} in {report.build_seconds:.1f} s"
    return Requirement("test build", f"{built}, and matches plain torch")
