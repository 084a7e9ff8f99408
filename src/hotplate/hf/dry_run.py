"""A pipeline call that computes nothing: its models run on fake tensors, and return zeros."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hotplate.hf.conventions import quiet_copy
from hotplate.programs.failures import Uncompilable
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.calls import CallScope
from hotplate.runtime.fake_run import FakeRun
from hotplate.runtime.values import map_outputs
from hotplate.torch_private import FakeTensor, tree_map_only


def dry_run(
    pipe: Any, call: CallScope, stand_in: Callable[[Estimator], Any], args: Any, kwargs: Any
) -> None:
    """Call a copy of `pipe`, with `stand_in` in the place of every forward.

    The pipeline, its arguments and its generators are left alone.
    """
    shadow = quiet_copy(pipe, type(pipe))
    plain = pipe._plain_class.__call__
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.clone, (args, kwargs))
    given = inspect.signature(plain).bind(shadow, *args, **kwargs)
    for name in [name for name in given.arguments if name.startswith(("callback", "generator"))]:
        del given.arguments[name]
    own: dict[str, Any] = {"generator": torch.Generator()}
    if not {"timesteps", "sigmas", "strength"} & given.arguments.keys():
        own["num_inference_steps"] = 4  # enough to fill a scheduler's history
    given.arguments |= {name: own[name] for name in own.keys() & given.signature.parameters.keys()}
    with call.dry_running(stand_in):
        plain(*given.args, **given.kwargs)


def blank_output(run: FakeRun, device: torch.device) -> Any:
    """Return zeros in the form of a fake run's output. If it has none, end the dry run."""

    def blank(fake: torch.Tensor) -> torch.Tensor:
        return torch.zeros(fake.shape, dtype=fake.dtype, device=device)

    if not run.is_complete:
        raise Uncompilable("it cannot run on fake tensors")
    return map_outputs(FakeTensor, blank, run.output)
