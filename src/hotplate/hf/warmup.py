"""The calls after which a pipeline has the programs for any other."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import diffusers
import torch

import hotplate
from hotplate.hf import loading
from hotplate.hf.loading import guidance, image_sizes
from hotplate.lora.layers import adapter_layers

_STEPS = 2
# Encoders drop their mask when nothing is padded, and the last prompt fills any of them.
_PROMPTS = ("a red fox", ["a red fox", "a red fox in the deep snow"], "a red fox. " * 400)
_BATCHES = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
_ADAPTER = "hotplate_build"


def exercise(pipe: Any, **size: int | None) -> None:
    """Really run them: on a GPU, only a real call decides between a program's rewritten forms."""
    for arguments in _calls(pipe, size):
        output = pipe(**arguments)[0]
    _exercise_encoder(pipe, output[0])
    with _with_a_lora(pipe) as has_one:
        for arguments in _calls(pipe, size) if has_one else ():
            pipe(**arguments | ({"output_type": "latent"} if hasattr(pipe, "vae") else {}))


def _calls(pipe: Any, size: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """One image and two, each with guidance and without."""
    parameters = inspect.signature(pipe.__call__).parameters
    scales = [1.0, 4.0] if guidance.uses_scale(pipe, guidance.scale_name(pipe)) else [None]
    for scale in scales:
        for index, prompt in enumerate(_PROMPTS if "prompt" in parameters else (None, None)):
            own: dict[str, Any] = {"steps": _STEPS} if "num_inference_steps" in parameters else {}
            arguments = loading.call_arguments(
                pipe,
                prompt=prompt,  # type: ignore[arg-type]
                guidance_scale=scale,
                **own | size,
            )
            if isinstance(prompt, list) and "negative_prompt" in arguments:
                arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(prompt)
            if prompt is None:
                arguments |= {name: 1 + index for name in _BATCHES if name in parameters}
            yield arguments | ({"output_type": "pt"} if "output_type" in parameters else {})


def _exercise_encoder(pipe: Any, pixels: torch.Tensor) -> None:
    """Image-to-image needs the VAE's encoder, in whatever dtype its pipeline runs that."""
    if not hasattr(getattr(pipe, "vae", None), "encode"):
        return
    try:
        editor = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    except ValueError:  # diffusers has none for this family
        pixels = pixels.movedim(0, 1) if pixels.ndim == 4 else pixels  # frames follow channels
        for batch in (1, 2):
            with torch.no_grad():
                pipe.vae.encode(torch.stack([pixels] * batch).to(pipe.vae.dtype))
        return
    editor = hotplate.accelerate(editor)
    editor.set_progress_bar_config(disable=True)
    sides = image_sizes.size_arguments(editor, pixels.shape[-1], pixels.shape[-2])
    for batch in (1, 2):
        arguments = {
            "prompt": [_PROMPTS[0]] * batch,
            "image": torch.stack([pixels] * batch).float().nan_to_num().clamp(0, 1),
            "strength": 0.5,
            "num_inference_steps": _STEPS,
            "output_type": "latent",
        }
        editor(**{k: v for k, v in (arguments | sides).items() if loading.takes(editor, k)})


@contextlib.contextmanager
def _with_a_lora(pipe: Any) -> Iterator[bool]:
    """A quantized block has another program when a LoRA runs beside it. One serves every LoRA."""
    name = loading.denoiser_name(pipe)
    model, quantized = getattr(pipe, name), hotplate.report(pipe).quantized
    layers = [layer.partition(".")[2] for layer in quantized if layer.startswith(f"{name}.")]
    if not layers or not hasattr(pipe, "load_lora_weights") or any(adapter_layers(model)):
        yield False
        return
    from peft import LoraConfig

    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.add_adapter(LoraConfig(target_modules="|".join(map(re.escape, layers))), _ADAPTER)
    try:
        yield True
    finally:
        model.unload_lora()
        for weight, flag in flags:
            weight.requires_grad_(flag)
