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
# The folders and files whose code a trace runs, or that decide what is compiled.
_TRACED = (
    "programs",
    "quantize/formats",
    "quantize/stored.py",
    "quantize/tensor.py",
    "torch_private",
    "lora/low_rank.py",
    "weights/eight_bit.py",
    "weights/layout.py",
    "runtime/blocks/conditioning.py",
    "runtime/blocks/halves.py",
)
# The x86 flags that a compiler acts on. The others come and go with kernels and hypervisors.
_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|fma|bmi|sha|3dnow).*|pni|f16c|abm|popcnt|movbe|adx|gfni|v?aes|v?pclmulqdq"
    r"|cx16|lahf_lm|xop|tbm"
)
# Strings are matched in order to be kept whole. Parsing the files would slow every start.
_STRING_OR_COMMENT = re.compile(
    r'("""(?:[^"\\]+|\\.|"(?!""))*+"""|"(?:[^"\\\n]+|\\.)*+"'
    r"""|'(?:[^'\\\n]+|\\.)*+'|#[^\n]*)""",
    re.DOTALL,
)


@functools.cache
def target(device: torch.device) -> str:
    """Return a digest that is equal wherever the same programs can run."""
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
    """Return a digest of the hardware's model and driver, for which a first-use check holds.

    A host's name would change with every container.
    """
    if device.type != "cuda":
        return digest(_cpu_info("model name|CPU part"), _processor())[:12]
    driver = Path("/proc/driver/nvidia/version")
    return digest(torch.cuda.get_device_name(device), driver.exists() and driver.read_text())[:12]


def compiles_on_device(device: torch.device) -> bool:
    """Whether a build process runs kernels on `device`, and so holds memory there."""
    return device.type != "cpu"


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
    """Digest all of our code that shapes a program."""
    paths = [_PACKAGE / name for name in _TRACED]
    files = [f for path in paths for f in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return digest([bare_code(file.read_text("utf-8")) for file in files])


def bare_code(source: str) -> str:
    """Return `source` without comments, docstrings and blank lines."""
    # A module's docstring follows a colon too, with this one in front.
    code, *rest = _STRING_OR_COMMENT.split(f":\n{source}\n")
    kept: list[str] = []
    for text, following in zip(rest[::2], rest[1::2], strict=True):
        if text[0] == "#" or (text[:3] == '"""' and _is_docstring(code, following)):
            code += following
        else:
            kept += _without_blank_lines(code), text
            code = following
    return "".join([*kept, _without_blank_lines(code)])[1:].strip()


def _is_docstring(before: str, after: str) -> bool:
    is_alone = before.rstrip(" ").endswith("\n") and after.lstrip(" ").startswith("\n")
    return is_alone and before.rstrip().endswith(":")


def _without_blank_lines(code: str) -> str:
    """Strip code that lies between two strings, and so may begin and end in mid-line."""
    if "\n" not in code:
        return code
    first, *lines, last = code.split("\n")
    return "\n".join([first.rstrip(), *filter(None, map(str.rstrip, lines)), last])
