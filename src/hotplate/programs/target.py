"""What native code depends on beyond the block: the hardware, the libraries, and hotplate."""

import functools
import platform
import re
import sys
from pathlib import Path

import torch

from hotplate.digests import digest
from hotplate.torch_private import GPU_PROGRAMS_ARE_PORTABLE

_PACKAGE = Path(__file__).parent.parent
# The x86 flags that a compiler acts on. The others come and go with kernels and hypervisors.
_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|fma|bmi|sha|3dnow).*|pni|f16c|abm|popcnt|movbe|adx|gfni|v?aes|v?pclmulqdq"
    r"|cx16|lahf_lm|xop|tbm"
)
_LONG_TEXT = r'"""(?:[^"\\]+|\\.|"(?!""))*+"""'
_TEXT = rf"""({_LONG_TEXT}|"(?:[^"\\\n]+|\\.)*+"|'(?:[^'\\\n]+|\\.)*+')"""
# Texts are matched in order to be kept whole. Parsing the files would slow every start.
_COMMENTS = re.compile(rf"{_TEXT}|#[^\n]*", re.DOTALL)
_LAYOUT = re.compile(rf"(:)\s*\n *{_LONG_TEXT}(?=\s*\n)|{_TEXT}|\s+(\n)", re.DOTALL)


@functools.cache
def target(device: torch.device) -> str:
    """Equal wherever the same programs can run."""
    parts: list[object] = [
        torch.__version__,
        torch.version.git_version,
        sys.version_info[:2],
        _own_code(),
    ]
    parts += [sys.platform, platform.machine(), platform.libc_ver(), device.type]
    # Inductor compiles for this very processor.
    parts += [] if device.type == "cuda" and GPU_PROGRAMS_ARE_PORTABLE else [_processor()]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        parts += [gpu.major, gpu.minor, torch.version.cuda, torch.backends.cudnn.version()]
    return digest(parts)[:12]


@functools.cache
def machine(device: torch.device) -> str:
    """Equal for machines on which one program behaves alike: the same model and the same driver.

    A host's name would change with every container.
    """
    if device.type != "cuda":
        return digest(_cpu_info("model name|CPU part"), _processor())[:12]
    driver = Path("/proc/driver/nvidia/version")
    return digest(torch.cuda.get_device_name(device), driver.exists() and driver.read_text())[:12]


def _processor() -> object:
    flags = _cpu_info("flags|Features").split()
    return sorted(filter(_INSTRUCTIONS.fullmatch, flags) if "sse2" in flags else flags)


def _cpu_info(field: str) -> str:
    if sys.platform != "linux":
        return platform.processor()
    with Path("/proc/cpuinfo").open() as lines:
        found = (re.match(rf"(?:{field})\s*:(.*)", line) for line in lines)
        return next((each[1] for each in found if each), platform.processor())


def _own_code() -> str:
    folders = (_PACKAGE / name for name in ("programs", "quantize", "torch_private"))
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    files += [_PACKAGE / "weights" / name for name in ("eight_bit.py", "layout.py")]
    files += [_PACKAGE / "lora" / "low_rank.py"]
    files += [_PACKAGE / "runtime" / "blocks" / name for name in ("conditioning.py", "shells.py")]
    return digest([bare_code(file.read_text("utf-8")) for file in files])


def bare_code(source: str) -> str:
    """`source` without comments, docstrings and blank lines."""
    # A module's docstring follows a colon too, with this one in front.
    return _LAYOUT.sub(r"\1\2\3", _COMMENTS.sub(r"\1", f":\n{source}\n"))[1:].strip()
