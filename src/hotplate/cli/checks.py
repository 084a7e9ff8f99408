"""What `hotplate doctor` examines."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hotplate.cli.smoke_process import smoke_test
from hotplate.errors import CacheError, OptionError
from hotplate.options import cache_limit
from hotplate.programs.disk_cache import DiskCache
from hotplate.programs.toolchain import Requirement, requirements
from hotplate.residency.backends import backend_class
from hotplate.sizes import format_bytes
from hotplate.version import __version__

_PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "peft")
_OPTIONAL_PACKAGES = ("triton", "torchao")
# Variables that change what is built or how it runs. The list is closed, since others hold secrets.
_VARIABLES = (
    *("CC", "CXX", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "LD_PRELOAD"),
    *("LD_LIBRARY_PATH", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TRITON_PTXAS_PATH"),
)


def check_machine(device: torch.device, cache: Path) -> Iterator[Requirement]:
    """Yield each finding as soon as it is known, since the last ones take a while."""
    yield from _versions()
    yield from _devices()
    if given := [f"{name}={os.environ[name]!r}" for name in _VARIABLES if name in os.environ]:
        yield Requirement("environment", "\n".join(given))
    yield _cache(cache)
    if compiles := backend_class(device).compiles:
        tools = requirements(device.type)
        yield from tools
        compiles = not any(tool.remedy for tool in tools)
    else:
        yield Requirement("test build", f"skipped: {device} runs without a compiler")
    yield from _smoke_test(device, compiles)


def _versions() -> Iterator[Requirement]:
    yield Requirement("Python", f"{platform.python_version()} on {platform.platform(terse=True)}")
    yield Requirement("hotplate", __version__)  # an editable install's metadata goes stale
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
        if accelerator.type == "cuda" and torch.version.cuda:
            libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
            yield Requirement("cuda", f"{libraries}, driver {_driver_version()}")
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
    kind = f", sm_{properties.major}{properties.minor}" if device_type == "cuda" else ""
    return f"{properties.name}{kind}, {format_bytes(properties.total_memory)}"


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown, since nvidia-smi does not run"


def _cache(folder: Path) -> Requirement:
    try:
        limit = format_bytes(cache_limit())
        store = DiskCache(folder)
        store.require_writable()
    except (CacheError, OptionError) as error:
        cause, _, remedy = str(error).rpartition("; ")
        return Requirement("cache", cause or str(folder), remedy)
    count, size = store.usage()
    held = f"{count} program{'' if count == 1 else 's'} in {format_bytes(size)} of {limit}"
    return Requirement("cache", f"{folder}, writable, {held}")


def _smoke_test(device: torch.device, compile: bool) -> Iterator[Requirement]:
    """Run the smoke test in an empty cache, which is kept after a failure for its logs."""
    folder, has_failed = Path(tempfile.mkdtemp(prefix="hotplate-doctor-")), False
    try:
        for finding in smoke_test(device, folder, compile):
            has_failed |= bool(finding.remedy)
            yield finding
    finally:
        if not has_failed:
            shutil.rmtree(folder, ignore_errors=True)
