"""Tells kinds of failure apart, and says in one line, for the report, what went wrong."""

import enum
import re

import torch

_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough .*memory|ALLOC(ATION)?_FAILED|can(no|')t allocate memory|bad_alloc"
    r"|memory exhausted|MemoryError",
    re.IGNORECASE,
)
# What cuDNN and cuBLAS say when they get no memory for a handle or a workspace, among other causes.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"CU(DNN|BLAS)_STATUS_(INTERNAL_ERROR|NOT_INITIALIZED)"
    r"|unable to find (an engine to execute|a valid cuDNN algorithm)",
    re.IGNORECASE,
)
_KILLED = re.compile(r"Killed signal|: Killed$|signal.SIGKILL", re.IGNORECASE | re.MULTILINE)
_PASSING = re.compile(
    r"No space left|quota exceeded|Too many open files|temporarily unavailable|Permission denied"
    r"|Input/output error|Read-only file system|busy or unavailable|No such file or directory: '"
)


class Uncompilable(Exception):
    """A block has to run eagerly. The message says why, for the report."""


class Cause(enum.Enum):
    """Why a build failed, which decides whether it is worth trying again."""

    LASTING = enum.auto()  # this graph fails whenever these compilers build it
    CROWDING = enum.auto()  # memory ran out, or the build was killed, which is mostly for that
    PASSING = enum.auto()  # any other state of the machine


class BuildFailed(Uncompilable):
    """A build process gave no program. `output` is what it and its compilers printed."""

    def __init__(self, reason: str, cause: Cause, output: str = "") -> None:
        super().__init__(reason)
        self.cause, self.output = cause, output

    @property
    def is_lasting(self) -> bool:
        return self.cause is Cause.LASTING


def cause_in(output: str) -> Cause:
    """Classify a failed build by all that it printed, since libraries wrap one another's errors."""
    if any(each.search(output) for each in (_OUT_OF_MEMORY, _PERHAPS_OUT_OF_MEMORY, _KILLED)):
        return Cause.CROWDING
    return Cause.PASSING if _PASSING.search(output) else Cause.LASTING


def reason_for(error: BaseException, stage: str) -> str:
    """Describe `error` in one line. `stage` is what was going on, such as "tracing"."""
    if isinstance(error, Uncompilable):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{stage} failed with {type(error).__name__}: {first_line[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether more free memory may cure `error`."""
    return is_surely_out_of_memory(error) or bool(_PERHAPS_OUT_OF_MEMORY.search(str(error)))


def is_surely_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says so, by its type or, as native code passes it on, in its text."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or bool(_OUT_OF_MEMORY.search(str(error)))
