"""Saying in one line, for the report, what went wrong."""

import re

import torch

from hotplate.programs.arguments import Uncompilable

_OUT_OF_MEMORY = re.compile(r"out of memory|not enough .*memory|ALLOC_FAILED", re.IGNORECASE)


def reason_for(error: BaseException, stage: str) -> str:
    if isinstance(error, Uncompilable):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{stage} failed with {type(error).__name__}: {first_line[:200]}"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Native code passes the allocator's error on as a plain one."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
