"""Telling kinds of failure apart, and saying in one line, for the report, what went wrong."""

import re

import torch

from hotplate.programs.arguments import Uncompilable

_OUT_OF_MEMORY = re.compile(
    r"out of memory|not enough .*memory|ALLOC(ATION)?_FAILED|can(no|')t allocate memory|bad_alloc",
    re.IGNORECASE,
)
# What cuDNN and cuBLAS say when they get no memory for a handle or a workspace, among other causes.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"CU(DNN|BLAS)_STATUS_(INTERNAL_ERROR|NOT_INITIALIZED)"
    r"|unable to find (an engine to execute|a valid cuDNN algorithm)",
    re.IGNORECASE,
)


def reason_for(error: BaseException, stage: str) -> str:
    if isinstance(error, Uncompilable):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{stage} failed with {type(error).__name__}: {first_line[:200]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether more free memory may cure `error`."""
    return is_surely_out_of_memory(error) or bool(_PERHAPS_OUT_OF_MEMORY.search(str(error)))


def is_surely_out_of_memory(error: BaseException) -> bool:
    """Native code passes the allocator's error on as a plain one."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or bool(_OUT_OF_MEMORY.search(str(error)))
