"""The dtype that a pipeline is loaded in."""

from typing import Any

import torch

from hotplate.errors import OptionError


def default_dtype(device: torch.device) -> torch.dtype:
    """16 bits where they are fast; bf16 where there is a choice, as large models overflow fp16."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native else torch.float16
    return {"xpu": torch.bfloat16, "mps": torch.float16}.get(device.type, torch.float32)


def require_dtype(pipe: Any, dtype: torch.dtype) -> None:
    """For a dtype that the user named. A bundle has its own, which its programs are built for."""
    from hotplate.runtime.bundled import origin_of

    models = [model for model in pipe.components.values() if isinstance(model, torch.nn.Module)]
    dtypes = {weight.dtype for model in filter(origin_of, models) for weight in model.parameters()}
    if dtypes and dtype not in dtypes:
        raise OptionError(
            f"the bundle was built in {' and '.join(sorted(map(str, dtypes)))}, not in {dtype}; "
            "drop --dtype, or build it again from the checkpoint"
        )
