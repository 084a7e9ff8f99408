"""CUDA's headers and driver, wherever they are installed, laid out as the toolkit of a build."""

import ctypes
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

# CUDA's half-precision headers include <nv/target>, which no wheel that torch installs carries.
# They use it to choose between device and host code, and Inductor compiles host code alone.
_HOST_ONLY_TARGET_HEADER = """\
#pragma once
#define NV_IF_ELSE_TARGET(on_device, device_code, ...) { __VA_ARGS__ }
#define NV_IF_TARGET(on_device, device_code, ...) { __VA_ARGS__ }
"""


@dataclass(frozen=True)
class Headers:
    """The folders of CUDA's headers, which wheels spread over several packages."""

    runtime: Path  # holds cuda.h and cuda_runtime.h
    crt: Path


def major_version() -> str:
    return (torch.version.cuda or "").partition(".")[0]


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def _include_folders() -> list[Path]:
    """Where CUDA's headers may be. Wheels come first, since torch runs on the libraries in them."""
    wheels = (f"cu{major_version()}", "cuda_runtime", "cuda_nvcc")
    homes = [folder / wheel for folder in package_folders("nvidia") for wheel in wheels]
    homes += [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    homes += [Path(sys.prefix), Path("/usr/local/cuda")]
    homes += [folder / "backends" / "nvidia" for folder in package_folders("triton")]
    # conda keeps its headers under targets/.
    layouts = ("include", "targets/*/include")
    return [found.absolute() for home in homes for path in layouts for found in home.glob(path)]


def find_headers() -> Headers | None:
    folders = _include_folders()
    runtime = next(filter(_matches_torch, folders), None)
    if runtime is None:
        return None
    # The runtime's wheel leaves out crt/. Host code takes only macros from it, so any will do.
    for folder in (runtime, *folders):
        if (folder / "crt" / "host_config.h").is_file():
            return Headers(runtime, folder / "crt")
    return None


def _matches_torch(folder: Path) -> bool:
    """Headers of another major version name functions that torch's CUDA runtime does not have."""
    if not all((folder / name).is_file() for name in ("cuda.h", "cuda_runtime.h")):
        return False
    version = re.search(rb"#define\s+CUDA_VERSION\s+(\d+)", (folder / "cuda.h").read_bytes())
    return version is not None and str(int(version[1]) // 1000) == major_version()


def find_driver() -> Path | None:
    """Ask the dynamic loader, which alone knows every place where a driver may be."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    mapped = (Path(region.path) for region in psutil.Process().memory_maps())
    return next((path for path in mapped if path.name.startswith("libcuda.so")), None)


def assemble(headers: Headers, driver: Path, scratch: Path) -> Path:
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
