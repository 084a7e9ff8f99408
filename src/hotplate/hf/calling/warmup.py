"""Warm-up: the calls after which a pipeline has the programs for any other call."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from PIL import Image

from hotplate.errors import BudgetError
from hotplate.hf.calling import guidance, image_sizes
from hotplate.hf.calling.arguments import (
    GenerationRequest,
    batch_arguments,
    call_arguments,
    can_batch,
)
from hotplate.hf.calling.pipelines import BATCH_SIZES, Task, defaults_of, denoiser_name, takes
from hotplate.hf.calling.running import explaining_refusals
from hotplate.lora.layers import adapter_layers

_STEPS = 2
_SHORT = "a red fox"
# Encoders drop their mask when nothing is padded, and the last prompt fills any of them.
_BATCHES = ([_SHORT], [_SHORT, "a red fox in the deep snow"], ["a red fox. " * 400])
_ADAPTER = "hotplate_warm_up"


def blank_inputs(task: Task, size: tuple[int, int]) -> GenerationRequest:
    """Return the image and the mask that a request for this task needs."""
    image = None if task is Task.TEXT_TO_IMAGE else Image.new("RGB", size, "grey")
    return {"image": image, "mask": Image.new("L", size, 255) if task is Task.INPAINTING else None}


class WarmUp:
    """Runs the warm-up calls of one model, in stages, since not every caller needs them all.

    The calls really run: only a real call autotunes between a program's candidates.

    Args:
        pipelines: As `task_pipelines` returns them.
        usual: The size to run at, and the guidance scale that most calls will have.
        batches: False if every call will be for one image.
        max_pixels: As for `call_arguments`.
        skips_oversized: Leave out a later call that does not fit in memory, and do not raise.
    """

    def __init__(
        self,
        pipelines: Mapping[Task, Any],
        usual: GenerationRequest,
        *,
        batches: bool = True,
        max_pixels: int | None = None,
        skips_oversized: bool = False,
    ) -> None:
        self._pipelines, self._usual, self._max_pixels = pipelines, usual, max_pixels
        self._task, self._pipe = next(iter(pipelines.items()))
        self._batches = [prompts for prompts in _BATCHES if batches or len(prompts) == 1]
        self._skipped = (BudgetError, torch.OutOfMemoryError) if skips_oversized else ()

    def run_first(self) -> torch.Tensor:
        """Draw and return one image, which packs the weights, calibrates and builds the most."""
        with explaining_refusals(self._pipe):
            return self._pipe(**next(self._calls()) | _output_type(self._pipe, True))[0][0]

    def run_variants(self) -> None:
        """Run the calls that may need other programs: batches, prompts, guidance and an edit."""
        _, *others = self._calls()
        for index, arguments in enumerate(others):
            # The VAE's programs differ only between one image and several.
            self._run(self._pipe, arguments, decode=index == 0 and len(self._batches[1]) > 1)
        # An edit adds the VAE's encoder. Inpainting runs the same blocks.
        editor = self._pipelines.get(Task.IMAGE_TO_IMAGE)
        if editor is not None and editor is not self._pipe:
            scale = self._scales()[0]
            for prompts in self._batches[:-1]:
                if edit := self._arguments(Task.IMAGE_TO_IMAGE, prompts, scale):
                    self._run(editor, edit)

    def run_vae_encoder(self, image: torch.Tensor) -> None:
        """Encode one image or video and two, where no pipeline of diffusers has done so."""
        vae, editor = getattr(self._pipe, "vae", None), self._pipelines.get(Task.IMAGE_TO_IMAGE)
        if vae is None or not hasattr(vae, "encode") or (editor and takes(editor, "strength")):
            return
        image = image.movedim(0, 1) if image.ndim == 4 else image  # frames follow channels
        with torch.no_grad(), explaining_refusals(self._pipe):
            for count in (1, 2):
                vae.encode(torch.stack([image] * count).to(vae.dtype))

    def run_with_lora(self, quantized_layers: Iterable[str]) -> None:
        """Build the programs in which a LoRA runs beside quantized layers. One serves every LoRA.

        A float layer needs none, since a LoRA is merged into it.
        """
        if not (quantized_layers := list(quantized_layers)):
            return
        name = denoiser_name(self._pipe)
        model, prefix = getattr(self._pipe, name), f"{name}."
        layers = [each.removeprefix(prefix) for each in quantized_layers if each.startswith(prefix)]
        if layers and hasattr(self._pipe, "load_lora_weights") and not any(adapter_layers(model)):
            with _placeholder_lora(model, layers):
                for arguments in self._calls():
                    self._run(self._pipe, arguments)

    def _run(self, pipe: Any, arguments: dict[str, Any], decode: bool = False) -> None:
        with explaining_refusals(pipe), contextlib.suppress(*self._skipped):
            pipe(**arguments | _output_type(pipe, decode))

    def _calls(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments for each batch of prompts, with guidance and without."""
        # Without prompts, the last batch would repeat the first.
        batches = self._batches if takes(self._pipe, "prompt") else self._batches[:-1]
        for scale in self._scales():
            calls = (self._arguments(self._task, prompts, scale) for prompts in batches)
            yield from (arguments for arguments in calls if arguments is not None)

    def _scales(self) -> list[float | None]:
        """Return the guidance scales to run. The usual kind is first, since autotuning uses it."""
        if not guidance.switches_cfg(self._pipe):
            return [None]
        if (usual := self._usual.get("guidance_scale")) is None:
            usual = defaults_of(self._pipe)[guidance.scale_name(self._pipe)] or 0
        return [4.0, 1.0] if usual > 1 else [1.0, 4.0]

    def _arguments(
        self, task: Task, prompts: list[str], scale: float | None
    ) -> dict[str, Any] | None:
        """Return the arguments of one call, or None if the pipeline cannot run such a batch."""
        pipe, request = self._pipelines[task], self._usual.copy()
        request["steps"] = _STEPS if takes(pipe, "num_inference_steps") else None
        request["guidance_scale"] = scale
        if task is not Task.TEXT_TO_IMAGE:
            width, height = image_sizes.default_size(pipe)
            size = request.get("width") or width, request.get("height") or height
            request.update(blank_inputs(task, size))
            request["width"], request["height"] = size
            request["strength"] = 1 if takes(pipe, "strength") else None
        if not takes(pipe, "prompt"):
            request["batch_size"] = len(prompts) if takes(pipe, *BATCH_SIZES) else None
            return call_arguments(pipe, defaults=request)
        calls = [
            call_arguments(pipe, defaults=request, max_pixels=self._max_pixels, prompt=prompt)
            for prompt in prompts
        ]
        return batch_arguments(calls) if len(calls) == 1 or can_batch(pipe, calls[0]) else None


def _output_type(pipe: Any, decode: bool) -> dict[str, str]:
    if not takes(pipe, "output_type"):
        return {}
    return {"output_type": "pt" if decode or not hasattr(pipe, "vae") else "latent"}


@contextlib.contextmanager
def _placeholder_lora(model: Any, layers: list[str]) -> Iterator[None]:
    from peft import LoraConfig

    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.add_adapter(LoraConfig(target_modules="|".join(map(re.escape, layers))), _ADAPTER)
    try:
        yield
    finally:
        model.unload_lora()
        for weight, flag in flags:  # peft froze them
            weight.requires_grad_(flag)
