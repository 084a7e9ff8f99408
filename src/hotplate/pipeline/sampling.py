"""Inputs to calibrate on: what a pipeline gives its models for built-in prompts and seeds."""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hotplate.pipeline.loan import Loan
from hotplate.quantize.measure import Sample
from hotplate.torch_private import tree_map_only

PROMPTS = (
    "a close-up portrait of an old sailor with a grey beard, soft window light, photograph",
    'a busy market street at night in the rain, neon signs that read "OPEN", wide angle',
    "a watercolour of mountains and a lake at dawn, a small red boat, minimal",
)
STEPS, SAMPLES_PER_PROMPT = 12, 4
_FIRST_SEED = 7_000_001
_UNCONDITIONAL_BATCH = 2
_SIZES = ("height", "width", "num_frames")
_CONDITIONING = re.compile(r"(.*_)?(image|images|video|mask|class_labels)(_embeds|_latents)?")


def gather(
    pipe: Any, loans: Mapping[str, Loan], given: Mapping[str, Any], prompts: Sequence[str]
) -> dict[str, list[Sample]]:
    """Run a twin of `pipe`, and keep early, middle and late calls of each model in `loans`."""
    twin = object.__new__(pipe._plain_class)
    vars(twin).update({name: value for name, value in vars(pipe).items() if name != "_hotplate"})
    vars(twin).update({name: loan.module for name, loan in loans.items() if "." not in name})
    schedulers = (name for name in pipe.components if "scheduler" in name)
    vars(twin).update({name: copy.deepcopy(getattr(pipe, name)) for name in schedulers})
    twin.set_progress_bar_config(disable=True)

    samples: dict[str, list[Sample]] = defaultdict(list)
    for index, prompt in enumerate(prompts or PROMPTS):
        calls: dict[str, list[Sample]] = {name: [] for name in loans}
        for name, loan in loans.items():
            loan.on_call = _recorder(calls[name])
        twin(**_arguments(twin, given, prompt, _FIRST_SEED + index))
        for name, seen in calls.items():
            last = SAMPLES_PER_PROMPT - 1
            picks = {round(i * (len(seen) - 1) / last) for i in range(last + 1)} if seen else ()
            samples[name] += [seen[pick] for pick in sorted(picks)]
    return samples


def on_host(args: Any, kwargs: Any) -> Sample:
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), (args, kwargs))


def _recorder(calls: list[Sample]) -> Any:
    return lambda args, kwargs: calls.append(on_host(args, kwargs))


def _arguments(pipe: Any, given: Mapping[str, Any], prompt: str, seed: int) -> dict[str, Any]:
    """From the user's call come only the size, and what the pipeline cannot run without."""
    parameters = inspect.signature(pipe.__call__).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty} - {"prompt"}
    arguments = {
        name: value
        for name, value in given.items()
        if name in _SIZES or name in required or _is_conditioning(name)
    }
    own: dict[str, Any] = {"num_inference_steps": STEPS, "output_type": "latent"}
    own |= {} if "vae" in pipe.components else {"output_type": "pt"}
    own |= {"generator": torch.Generator().manual_seed(seed), "batch_size": _UNCONDITIONAL_BATCH}
    encoders = [model for name, model in pipe.components.items() if name.startswith("text_encoder")]
    if encoders and all(encoder is None for encoder in encoders):
        arguments |= {name: value for name, value in given.items() if "prompt_embeds" in name}
    else:
        # Conditioning images come one for each prompt.
        batch = (
            given.get("prompt") if given.get("prompt") is not None else given.get("prompt_embeds")
        )
        is_batched = batch is not None and not isinstance(batch, str)
        has_images = any(map(_is_conditioning, arguments))
        own["prompt"] = (
            [prompt] * len(batch) if batch is not None and is_batched and has_images else prompt
        )
    return {name: value for name, value in own.items() if name in parameters} | arguments


def _is_conditioning(name: str) -> bool:
    return bool(_CONDITIONING.fullmatch(name)) and "prompt" not in name
