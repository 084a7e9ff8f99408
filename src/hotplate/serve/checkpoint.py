"""A served model: its pipelines for each task, which share their weights and LoRAs."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from PIL import Image

import hotplate
from hotplate.errors import HotplateError, OptionError
from hotplate.hf import loading
from hotplate.hf.loading import image_sizes
from hotplate.residency.backends import best_device, resolve_device
from hotplate.residency.manager import manager_for
from hotplate.serve import images
from hotplate.serve.adapters import Adapters
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.images import Canvas
from hotplate.serve.request import ImageRequest, check_pixels
from hotplate.serve.tasks import Drawing, Task

GENERATE, EDIT, INPAINT = "text to image", "image to image", "inpainting"
_DERIVED = {EDIT: "AutoPipelineForImage2Image", INPAINT: "AutoPipelineForInpainting"}
_WARM_UP_SIDE = 256


def device_of(config: Config) -> torch.device:
    named = config.options.get("device")
    return best_device() if named is None else resolve_device(named)


def load_checkpoint(name: str, config: Config) -> "Checkpoint":
    """For the device's thread: loading changes torch's default dtype for the whole process."""
    model, device = config.models[name], device_of(config)
    dtype = model.dtype or config.dtype
    is_trusted = config.trust_programs if model.trust_programs is None else model.trust_programs
    pipe = loading.load_pipeline(
        model.path,
        dtype=getattr(torch, dtype) if dtype else loading.default_dtype(device),
        variant=model.variant or config.variant,
        trust_programs=is_trusted,
    )
    if dtype:
        loading.require_dtype(pipe, getattr(torch, dtype))
    if loading.makes_video(pipe) or not loading.takes(pipe, "prompt"):
        raise HotplateError(
            f"the model {name!r} is a {type(pipe).__name__}, which does not draw images from "
            "prompts; serve another, and run this one with `hotplate generate`"
        )
    hotplate.accelerate(pipe, **config.options | {"device": device})
    checkpoint = Checkpoint(name, pipe, config)
    if config.warm_up:
        checkpoint.warm_up()
    return checkpoint


class Checkpoint:
    def __init__(self, name: str, pipe: Any, config: Config) -> None:
        self.name, self._pipe, self._config = name, pipe, config
        self._model = config.models[name]
        self.device: torch.device = pipe.device
        self.is_parked = False
        self.adapters = Adapters(pipe, config.limits.loras)
        self.takes_loras = hasattr(pipe, "load_lora_weights")
        most_pixels = config.limits.pixels
        self.tasks = {task: Task(each, most_pixels) for task, each in _pipelines(pipe).items()}
        self._multiple = image_sizes.size_multiple(pipe)
        self._size = self._model.size or image_sizes.default_size(pipe)
        self._least_size = (0, 0)
        if image_sizes.resizes_its_output(pipe):
            self._least_size = image_sizes.default_size(pipe)
        try:
            self._check_size(self._size)
            plain = ImageRequest.model_validate({"prompt": "", "model": name})
            next(iter(self.tasks.values())).drawing(plain, self._model, self._size, None)
        except ApiError as error:  # the settings' fault, which no client should be told is theirs
            raise OptionError(error.message) from error

    def prepare(self, request: ImageRequest) -> tuple[Task, Drawing, tuple[int, int]]:
        """Turn a request into arguments and a size. This touches no device."""
        limits, canvas, size = self._config.limits, None, request.size
        if size is not None:
            self._check_size(size)
        if request.image is not None:
            canvas = images.read_canvas(request.image, request.mask, limits.upload_pixels)
            usual = max(image_sizes.USUAL_SIDE**2, math.prod(self._size))
            most_pixels = min(limits.pixels, usual)
            size = size or images.nearest_size(canvas.image.size, self._multiple, most_pixels)
        size = size or self._size
        check_pixels(self.working_size(size), limits)
        images.check_encodable(size, request.output_format)
        kind = GENERATE if canvas is None else EDIT if canvas.mask is None else INPAINT
        if kind not in self.tasks:
            message = f"{self.name!r} cannot do {kind}; it does {' and '.join(self.tasks)}"
            raise ApiError(400, message, "model")
        if request.lora and not self.takes_loras:
            raise ApiError(400, f"{self.name!r} takes no LoRAs; drop lora", "lora")
        task = self.tasks[kind]
        return task, task.drawing(request, self._model, size, canvas and canvas.fitted(size)), size

    def working_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size whose work an image takes: some models draw a small one at their own size."""
        return max(size, self._least_size, key=math.prod)

    def _check_size(self, size: tuple[int, int]) -> None:
        step = self._multiple
        if any(side % step for side in size):
            near = "x".join(str(image_sizes.nearest_side(side, step)) for side in size)
            message = f"{self.name!r} draws sides that are multiples of {step}; use size {near}"
            raise ApiError(400, message, "size")

    def warm_up(self) -> None:
        """Build or load every program, and pack the weights, before anyone waits for that."""
        # Programs serve every size, but calibration and a GPU's trials measure at the first call's.
        side = _WARM_UP_SIDE // self._multiple * self._multiple
        measures = self._config.options.get("quantize") or self.device.type != "cpu"
        is_whole = measures or min(self._size) <= side
        size = self._size if is_whole else (side, side)
        for kind, task in self.tasks.items():
            mask = Image.new("L", size, 255) if kind == INPAINT else None
            canvas = None if kind == GENERATE else Canvas(Image.new("RGB", size, "grey"), mask)
            fields = {"prompt": "a red fox", "model": self.name, "num_inference_steps": 2}
            fields |= {"strength": 1} if "strength" in task.defaults else {}
            drawing = task.drawing(ImageRequest.model_validate(fields), self._model, size, canvas)
            is_first = task.pipe is self._pipe
            batches = (1, 2) if self._config.max_batch > 1 and task.can_batch(drawing) else (1,)
            with loading.explaining_refusals(task.pipe):
                for count in batches if is_first else (1,):
                    task.draw([drawing] * count, lambda done: None)
            if kind == EDIT:  # inpainting runs the same blocks
                break

    def bring_in(self, running: "Checkpoint", idle: Sequence["Checkpoint"]) -> bool:
        """Start copying the weights to the device, and say whether any were copied.

        Moving a pipeline in evicts nothing, so as many of `idle` are parked as that takes.
        """
        manager = manager_for(self.device)
        if not manager.loader.prefetches:
            return False
        own, busy = (hotplate.report(each._pipe).plan.values() for each in (self, running))
        missing = sum(max(0, part.weight_bytes - part.device_bytes) for part in own)
        wanted = missing + max(part.activation_bytes for part in (*own, *busy))
        # Read once, since the manager walks every checkpoint to tell.
        lacking = wanted - manager.spare_bytes(manager.backend.memory()) if missing else 0
        to_park = (each for each in idle if not each.is_parked)
        while lacking > 0:
            if (each := next(to_park, None)) is None:
                return False
            lacking -= each._park()
        self.is_parked, held = False, manager.held_bytes()
        self._pipe.to(self.device)
        return manager.held_bytes() > held

    def _park(self) -> int:
        """Return the bytes that this frees on the device."""
        self.is_parked = True
        held = sum(part.device_bytes for part in hotplate.report(self._pipe).plan.values())
        for task in self.tasks.values():  # shared weights stay until all their pipelines are parked
            task.pipe.to("cpu")
        return held

    def reports(self) -> Sequence[hotplate.Report]:
        """Each pipeline counts the programs that its own calls built. The loaded one is first."""
        return [hotplate.report(task.pipe) for task in self.tasks.values()]


def _pipelines(pipe: Any) -> dict[str, Any]:
    if loading.takes(pipe, "mask_image"):  # its denoiser may take the mask as input
        found = {INPAINT: pipe}
    else:
        found = {EDIT if loading.takes(pipe, "strength") else GENERATE: pipe}
        for task, auto in _DERIVED.items():
            with contextlib.suppress(ValueError):  # diffusers has no such pipeline for the family
                if task not in found:
                    # Unlike `DiffusionPipeline.from_pipe`, these leave the modules' dtypes alone.
                    found[task] = getattr(diffusers, auto).from_pipe(pipe)
    for each in found.values():
        each.set_progress_bar_config(disable=True)
        if each is not pipe:
            hotplate.accelerate(each)
    return found
