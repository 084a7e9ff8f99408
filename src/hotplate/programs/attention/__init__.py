"""The attention kernels among which autotuning chooses.

To add one, write a file with a class that fits `AttentionKernel`, and list it in `KERNELS`.
docs/internals/attention-kernels.md has an example.
"""

from torch.nn.attention import SDPBackend

from hotplate.programs.attention.protocol import AttentionCall, AttentionKernel
from hotplate.programs.attention.sdpa import SdpaKernel

# A graph refers to its kernel by name, which the build process looks up here again.
KERNELS: dict[str, AttentionKernel] = {
    "cudnn": SdpaKernel(SDPBackend.CUDNN_ATTENTION),
    "flash": SdpaKernel(SDPBackend.FLASH_ATTENTION),
    "efficient": SdpaKernel(SDPBackend.EFFICIENT_ATTENTION),
}

__all__ = ["KERNELS", "AttentionCall", "AttentionKernel"]
