"""What native code depends on beyond the block: the hardware, the libraries, and hotplate."""

import functools
import platform
import re
import sys
from pathlib import Path

import torch

from hotplate.digests import digest

_PACKAGE = Path(__file__).parent.parent


@functools.cache
def target(device: torch.device) -> str:
    """Equal wherever the same programs can run."""
    parts: list[object] = [
        torch.__version__,
        torch.version.git_version,
        sys.version_info[:2],
        _own_code(),
    ]
    # Inductor compiles for this very processor, the host side of a GPU program too.
    parts += [sys.platform, platform.machine(), platform.libc_ver(), _processor(), device.type]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        parts += [gpu.major, gpu.minor, torch.version.cuda, torch.backends.cudnn.version()]
    return digest(parts)[:12]


def _processor() -> object:
    if sys.platform != "linux":
        return platform.processor()
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return sorted(flags[1].split()) if flags else platform.processor()


def _own_code() -> str:
    folders = (_PACKAGE / name for name in ("programs", "quantize", "torch_private"))
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    files += [_PACKAGE / "weights" / name for name in ("branch.py", "eight_bit.py", "layout.py")]
    files += [
        _PACKAGE / "pipeline" / "compiled" / name for name in ("conditioning.py", "shells.py")
    ]
    return digest([file.read_bytes() for file in files])
