"""Gathers calibration samples: the inputs that a pipeline gives its models for fixed prompts."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hotplate.errors import HotplateError
from hotplate.hf.conventions import quiet_copy
from hotplate.quantize.calibration.measure import Sample
from hotplate.quantize.calibration.model import CalibrationModel
from hotplate.quantize.calibration.randomness import OwnRandomness
from hotplate.torch_private import CALL_SLOT, dispatching, tree_map_only, without_dispatch_modes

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
_PERSONAL = re.compile(
    r"^(negative_|pooled_)*prompt|^callback|^generator$|^latents$|attention_kwargs$"
)


def gather(
    pipe: Any,
    shadows: Mapping[str, CalibrationModel],
    given: Mapping[str, Any],
    prompts: Sequence[str],
) -> dict[str, list[Sample]]:
    """Run a copy of `pipe` on `shadows`, and keep early, middle and late calls of each of them."""
    stand_in = quiet_copy(pipe, pipe._plain_class)
    vars(stand_in).pop("_hotplate", None)
    models = {name: m for name, m in pipe.components.items() if isinstance(m, nn.Module)}
    vars(stand_in).update({name: _unobserved(model) for name, model in models.items()})
    vars(stand_in).update(
        {name: shadow.module for name, shadow in shadows.items() if "." not in name}
    )

    samples: dict[str, list[Sample]] = defaultdict(list)
    for index, prompt in enumerate(prompts or PROMPTS):
        calls: dict[str, list[Sample]] = {name: [] for name in shadows}
        for name, shadow in shadows.items():
            shadow.on_call = _recorder(calls[name])
        own = _own_arguments(stand_in, given, prompt)
        randomness = OwnRandomness(_FIRST_SEED + index)
        try:
            with dispatching(randomness):
                stand_in(**_needed(stand_in, given) | own)
        except (HotplateError, torch.OutOfMemoryError):
            raise
        except Exception:  # its conditioning depends on other arguments, or it has its own rules
            for seen in calls.values():
                seen.clear()
            rest = {name: value for name, value in given.items() if not _PERSONAL.search(name)}
            fixed = {name: own[name] for name in ("prompt", "output_type") if name in own}
            with dispatching(randomness):
                stand_in(**rest | _needed(stand_in, given) | fixed)
        for name, seen in calls.items():
            last = SAMPLES_PER_PROMPT - 1
            picks = {round(i * (len(seen) - 1) / last) for i in range(last + 1)} if seen else ()
            samples[name] += [seen[pick] for pick in sorted(picks)]
    return samples


def _unobserved(model: nn.Module) -> nn.Module:
    """Return a proxy that calls a model, such as a VAE, outside calibration's dispatch mode.

    Under the mode it would run eagerly.
    """

    def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with without_dispatch_modes():
            return method(*args, **kwargs)

    proxy = object.__new__(type(model))
    methods = {name: getattr(model, name) for name in ("encode", "decode") if hasattr(model, name)}
    entries = methods | {CALL_SLOT: model}
    vars(proxy).update(vars(model) | {n: functools.partial(call, m) for n, m in entries.items()})
    return proxy


def on_host(args: Any, kwargs: Any) -> Sample:
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), (args, kwargs))


def _recorder(calls: list[Sample]) -> Any:
    return lambda args, kwargs: calls.append(on_host(args, kwargs))


def lacks_encoders(pipe: Any, given: Mapping[str, Any]) -> bool:
    """Whether the caller's embeddings must stand in for prompts."""
    encoders = [model for name, model in pipe.components.items() if name.startswith("text_encoder")]
    return None in encoders and given.get("prompt_embeds") is not None


def _needed(pipe: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Pick from the user's call the size, and what the pipeline cannot run without."""
    parameters = inspect.signature(pipe.__call__).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty} - {"prompt"}
    if lacks_encoders(pipe, given):
        required |= {
            name for name in given if "prompt_embeds" in name or "prompt_attention" in name
        }
    return {k: v for k, v in given.items() if k in _SIZES or k in required or _is_conditioning(k)}


def _own_arguments(pipe: Any, given: Mapping[str, Any], prompt: str) -> dict[str, Any]:
    """Calibration's own settings, as far as the pipeline takes them."""
    own: dict[str, Any] = {
        "num_inference_steps": STEPS,
        "strength": 1.0,  # or image-to-image would show only late steps
        "output_type": "latent" if "vae" in pipe.components else "pt",
        "batch_size": _UNCONDITIONAL_BATCH,
    }
    if not lacks_encoders(pipe, given):
        batch = given.get("prompt") or given.get("prompt_embeds")
        # Conditioning images come one for each prompt.
        is_batched = not isinstance(batch, str | None) and any(map(_is_conditioning, given))
        own["prompt"] = [prompt] * len(batch) if is_batched else prompt  # type: ignore[arg-type]
    parameters = inspect.signature(pipe.__call__).parameters
    return {name: value for name, value in own.items() if name in parameters}


def _is_conditioning(name: str) -> bool:
    return bool(_CONDITIONING.fullmatch(name)) and "prompt" not in name
