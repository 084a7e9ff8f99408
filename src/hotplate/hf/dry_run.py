"""A pipeline call that computes nothing. Its components are rehearsed, and return blanks."""

import copy
import inspect
from typing import Any

import torch

from hotplate.runtime.values import map_outputs
from hotplate.torch_private import FakeTensor, tree_map_only


def dry_run(pipe: Any, args: Any, kwargs: Any) -> None:
    """It runs on a twin, and leaves the pipeline, its arguments and its generators alone."""
    twin = object.__new__(type(pipe))
    schedulers = {n: copy.deepcopy(s) for n, s in pipe.components.items() if "scheduler" in n}
    vars(twin).update(vars(pipe) | schedulers)
    twin.set_progress_bar_config(disable=True)
    call = pipe._plain_class.__call__
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.clone, (args, kwargs))
    given = inspect.signature(call).bind(twin, *args, **kwargs)
    for name in [name for name in given.arguments if name.startswith(("callback", "generator"))]:
        del given.arguments[name]
    own: dict[str, Any] = {"generator": torch.Generator()}
    if not {"timesteps", "sigmas", "strength"} & given.arguments.keys():
        own["num_inference_steps"] = 4  # enough to fill a scheduler's history
    given.arguments |= {name: own[name] for name in own.keys() & given.signature.parameters.keys()}
    call(*given.args, **given.kwargs)


def blanks(output: Any, device: torch.device) -> Any:
    """Zeros in the place of a rehearsal's `output`."""

    def blank(fake: torch.Tensor) -> torch.Tensor:
        return torch.zeros(fake.shape, dtype=fake.dtype, device=device)

    return map_outputs(FakeTensor, blank, output)
