"""What a CUDA graph needs from torch's libraries."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Around a capture: cuBLAS takes its workspace from the graph's pool, for that graph alone.

    Otherwise the graphs of a stream share one, and from torch 2.13 on dropping any graph frees it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
