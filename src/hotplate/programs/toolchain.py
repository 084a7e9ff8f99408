"""What a build needs from the machine, and the environment that points Inductor at it."""

import ctypes
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from hotplate.errors import ToolchainError

# CUDA's half-precision headers include <nv/target>, which no wheel that torch installs carries.
# They use it to choose between device and host code, and Inductor compiles host code alone.
_HOST_ONLY_TARGET_HEADER = """\
#pragma once
#define NV_IF_ELSE_TARGET(on_device, device_code, ...) { __VA_ARGS__ }
#define NV_IF_TARGET(on_device, device_code, ...) { __VA_ARGS__ }
"""


@dataclass(frozen=True)
class Requirement:
    """One thing that a build needs."""

    name: str
    detail: str  # what was found, or why nothing was
    remedy: str | None = None  # None when the requirement is met


@dataclass(frozen=True)
class _CudaHeaders:
    runtime: Path  # holds cuda.h and cuda_runtime.h
    crt: Path


def requirements(device_type: str) -> list[Requirement]:
    """Check everything that building a program for `device_type` needs."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    needed = [_compiler("C++ compiler", "CXX", default)]
    if device_type == "cuda":
        # Triton compiles its kernel launcher as a Python extension.
        default = "clang" if shutil.which("clang") and not shutil.which("gcc") else "gcc"
        needed += [_triton(), _compiler("C compiler", "CC", default), _python_headers()]
        needed += [_cuda_headers(), _cuda_driver()]
    return needed


def build_environment(device_type: str, scratch: Path) -> dict[str, str]:
    """Return the variables to add to a build worker's environment. They may point into `scratch`.

    Processes may share a `scratch`, and the same one gives the same variables again.
    """
    missing = [needed for needed in requirements(device_type) if needed.remedy]
    if missing:
        causes = "; ".join(f"{m.name}: {m.detail}, so {m.remedy}" for m in missing)
        raise ToolchainError(
            f"cannot build programs for {device_type}. {causes}. "
            "To run without a compiler, pass compile=False (--no-compile on the command line)"
        )
    if device_type == "cuda" and (headers := _find_cuda_headers()) and (driver := _find_driver()):
        home = _assemble_cuda_home(headers, driver, scratch.absolute())
        return {"CUDA_HOME": str(home), "CUDA_INC_PATH": str(home / "extra")}
    return {}


def _compiler(name: str, variable: str, default: str) -> Requirement:
    command = os.environ.get(variable, default)
    try:
        # MSVC has no --version, and prints its banner when it is given nothing.
        words = [command] if sys.platform == "win32" else [*shlex.split(command), "--version"]
        banner = subprocess.check_output(words, stderr=subprocess.STDOUT, errors="replace")
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        fault = "was not found" if isinstance(error, FileNotFoundError) else "does not run"
        if variable in os.environ:
            remedy = f"set {variable} to a working compiler, or unset it"
            return Requirement(name, f"{variable}={command!r} {fault}", remedy)
        install = {
            "darwin": "run `xcode-select --install`",
            "win32": "install Visual Studio's C++ tools and use its developer prompt",
        }.get(sys.platform, f"install it (Debian, Ubuntu: `apt install {default}`)")
        return Requirement(name, f"{default} {fault}", f"{install}, or set {variable} to another")
    return Requirement(name, banner.strip().partition("\n")[0] or command)


def _triton() -> Requirement:
    if folders := _package_folders("triton"):
        return Requirement("Triton", str(folders[0]))
    # Each release of torch works with one release of Triton.
    pins = (line.partition(";")[0].strip() for line in importlib.metadata.requires("torch") or [])
    pin = next((pin for pin in pins if "triton" in pin), "triton")
    return Requirement("Triton", "not installed", f"run `pip install '{pin}'`")


def _python_headers() -> Requirement:
    folder = Path(sysconfig.get_path("include"))
    if (folder / "Python.h").is_file():
        return Requirement("Python headers", str(folder))
    package = f"python{sysconfig.get_python_version()}-dev"
    remedy = f"install them (Debian, Ubuntu: `apt install {package}`)"
    return Requirement("Python headers", f"Python.h is not in {folder}", remedy)


def _cuda_headers() -> Requirement:
    if headers := _find_cuda_headers():
        return Requirement("CUDA headers", str(headers.runtime))
    major = _cuda_major()
    wheels = "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
    if major != "12":
        wheels = f"'nvidia-cuda-runtime=={major}.*' 'nvidia-cuda-crt=={major}.*'"
    remedy = f"run `pip install {wheels}`, or set CUDA_HOME to a CUDA {major} toolkit"
    return Requirement("CUDA headers", f"none were found for CUDA {major}", remedy)


def _cuda_driver() -> Requirement:
    if driver := _find_driver():
        return Requirement("CUDA driver", str(driver))
    remedy = "install NVIDIA's Linux driver, or start the container with `--gpus all`"
    return Requirement("CUDA driver", "libcuda.so.1 does not load", remedy)


def _cuda_major() -> str:
    return (torch.version.cuda or "").partition(".")[0]


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def _include_folders() -> list[Path]:
    """Where CUDA's headers may be. Wheels come first, since torch runs on the libraries in them."""
    wheels = (f"cu{_cuda_major()}", "cuda_runtime", "cuda_nvcc")
    homes = [folder / wheel for folder in _package_folders("nvidia") for wheel in wheels]
    homes += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    homes += [Path(sys.prefix), Path("/usr/local/cuda")]
    homes += [folder / "backends" / "nvidia" for folder in _package_folders("triton")]
    # conda keeps its headers under targets/.
    layouts = ("include", "targets/*/include")
    return [found.absolute() for home in homes for path in layouts for found in home.glob(path)]


def _find_cuda_headers() -> _CudaHeaders | None:
    folders = _include_folders()
    runtime = next(filter(_matches_torch, folders), None)
    if runtime is None:
        return None
    # The runtime's wheel leaves out crt/. Host code takes only macros from it, so any will do.
    for folder in (runtime, *folders):
        if (folder / "crt" / "host_config.h").is_file():
            return _CudaHeaders(runtime, folder / "crt")
    return None


def _matches_torch(folder: Path) -> bool:
    """Headers of another major version name functions that torch's CUDA runtime does not have."""
    if not all((folder / name).is_file() for name in ("cuda.h", "cuda_runtime.h")):
        return False
    version = re.search(rb"#define\s+CUDA_VERSION\s+(\d+)", (folder / "cuda.h").read_bytes())
    return version is not None and str(int(version[1]) // 1000) == _cuda_major()


def _find_driver() -> Path | None:
    """Ask the dynamic loader, which alone knows every place where a driver may be."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    mapped = (Path(region.path) for region in psutil.Process().memory_maps())
    return next((path for path in mapped if path.name.startswith("libcuda.so")), None)


def _assemble_cuda_home(headers: _CudaHeaders, driver: Path, scratch: Path) -> Path:
    """Lay the parts out as the toolkit that Inductor expects. It needs no nvcc and no libcudart."""
    # Inductor links with -lcuda, and a driver may install nothing but libcuda.so.1.
    links = {"include": headers.runtime, "extra/crt": headers.crt, "lib64/libcuda.so": driver}
    home = scratch / f"cuda-{zlib.crc32(repr(links).encode()):08x}"
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        draft = Path(temporary) / home.name
        (draft / "extra" / "nv").mkdir(parents=True)
        (draft / "extra" / "nv" / "target").write_text(_HOST_ONLY_TARGET_HEADER)
        (draft / "lib64").mkdir()
        for name, target in links.items():
            (draft / name).symlink_to(target)
        try:
            draft.rename(home)
        except OSError:
            if not home.is_dir():  # else an earlier call, or another process, made the same one
                raise
    return home
