"""What a build needs from the machine, and the environment that points Inductor at it."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hotplate.digests import digest
from hotplate.errors import ToolchainError
from hotplate.programs import cuda_home


@dataclass(frozen=True)
class Requirement:
    """One thing that a build needs."""

    name: str
    detail: str  # what was found, or why nothing was
    remedy: str | None = None  # None when the requirement is met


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


def fingerprint(device_type: str) -> str | None:
    """Changes with the compilers. None where nothing can be built."""
    found = requirements(device_type)
    return None if any(each.remedy for each in found) else digest(found, os.environ.get("CXX"))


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
    if device_type != "cuda":
        return {}
    headers, driver = cuda_home.find_headers(), cuda_home.find_driver()
    assert headers and driver  # they are among the requirements
    home = cuda_home.assemble(headers, driver, scratch.absolute())
    return {"CUDA_HOME": str(home), "CUDA_INC_PATH": str(home / "extra")}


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
    if folders := cuda_home.package_folders("triton"):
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
    if headers := cuda_home.find_headers():
        return Requirement("CUDA headers", str(headers.runtime))
    major = cuda_home.major_version()
    wheels = "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"
    if major != "12":
        wheels = f"'nvidia-cuda-runtime=={major}.*' 'nvidia-cuda-crt=={major}.*'"
    remedy = f"run `pip install {wheels}`, or set CUDA_HOME to a CUDA {major} toolkit"
    return Requirement("CUDA headers", f"none were found for CUDA {major}", remedy)


def _cuda_driver() -> Requirement:
    if driver := cuda_home.find_driver():
        return Requirement("CUDA driver", str(driver))
    remedy = "install NVIDIA's Linux driver, or start the container with `--gpus all`"
    return Requirement("CUDA driver", "libcuda.so.1 does not load", remedy)
