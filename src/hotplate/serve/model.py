"""A served model: its pipelines for each task, which share their weights and LoRAs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import hotplate
from hotplate import loading
from hotplate.errors import HotplateError, OptionError
from hotplate.hf import calling
from hotplate.hf.calling import GenerationRequest, Task, image_sizes
from hotplate.hf.calling.warmup import WarmUp, blank_inputs
from hotplate.residency.backends import best_device, resolve_device
from hotplate.residency.manager import manager_for
from hotplate.serve import images
from hotplate.serve.batches import ImageCall
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.lora_cache import LoraCache
from hotplate.serve.request import ImageRequest, check_pixels

_WARM_UP_SIDE = 256
_API_FIELDS = {"width": "size", "height": "size", "mask_image": "mask"}


class _ApiWording(calling.Wording):
    """Names things in errors as a client's request does."""

    def __init__(self, name: str) -> None:
        self._name = name

    def model(self, pipe: Any) -> str:
        return repr(self._name)

    def field(self, pipe: Any, parameter: str) -> str:
        return _API_FIELDS.get(parameter, parameter)

    def size(self, sides: Mapping[str, int]) -> str:
        return f"size {sides['width']}x{sides['height']}"


def device_of(config: Config) -> torch.device:
    named = config.options.get("device")
    return best_device() if named is None else resolve_device(named)


def load_model(name: str, config: Config) -> "ServedModel":
    """Load, accelerate and warm up a model.

    Call this on the device's thread, since loading changes torch's default dtype for the process.
    """
    own, device = config.models[name], device_of(config)
    pipe = loading.load_for_device(
        own.path,
        device,
        dtype=own.dtype or config.dtype,
        variant=own.variant or config.variant,
        trust_programs=config.trust_programs if own.trust_programs is None else own.trust_programs,
    )
    if calling.makes_video(pipe) or not calling.takes(pipe, "prompt"):
        raise HotplateError(
            f"the model {name!r} is a {type(pipe).__name__}, which does not draw images from "
            "prompts; serve another, and run this one with `hotplate generate`"
        )
    hotplate.accelerate(pipe, **config.options | {"device": device})
    model = ServedModel(name, pipe, config)
    if config.warm_up:
        model.warm_up()
    return model


class ServedModel:
    """One loaded checkpoint: it turns requests into calls, and moves its weights when asked."""

    def __init__(self, name: str, pipe: Any, config: Config) -> None:
        self.name, self.pipe, self._config = name, pipe, config
        self.device: torch.device = pipe.device
        self.is_parked = False
        self.loras = LoraCache(pipe, config.limits.loras)
        self._pipelines = calling.task_pipelines(pipe, hotplate.accelerate)
        self._own = own = config.models[name]
        self._defaults = GenerationRequest(
            steps=own.num_inference_steps, guidance_scale=own.guidance_scale
        )
        self._multiple = image_sizes.size_multiple(pipe)
        self._size = own.size or image_sizes.default_size(pipe)
        self._least_size = (0, 0)
        if image_sizes.resizes_its_output(pipe):
            self._least_size = image_sizes.default_size(pipe)
        try:
            task = next(iter(self._pipelines))
            self._arguments(pipe, self._size, blank_inputs(task, self._size) | {"prompt": ""})
        except ApiError as error:  # the settings' fault, which no client should be told is theirs
            raise OptionError(error.message) from error

    def prepare(self, request: ImageRequest) -> ImageCall:
        """Turn a request into a call, or refuse it before it waits. This touches no device."""
        limits, canvas, size = self._config.limits, None, request.size
        if request.image is not None:
            canvas = images.read_canvas(request.image, request.mask, limits.upload_pixels)
            usual = max(image_sizes.USUAL_SIDE**2, math.prod(self._size))
            max_pixels = min(limits.pixels, usual)
            size = size or images.nearest_size(canvas.image.size, self._multiple, max_pixels)
        size = size or self._size
        check_pixels(self.working_size(size), limits)
        images.check_encodable(size, request.output_format)
        pipe = self._pipeline_for(canvas)
        if request.lora and not hasattr(pipe, "load_lora_weights"):
            raise ApiError(400, f"{self.name!r} takes no LoRAs; drop lora", "lora")
        fields = GenerationRequest(
            prompt=request.prompt,
            negative_prompt=request.negative_prompt,
            steps=request.num_inference_steps,
            guidance_scale=request.guidance_scale,
            true_cfg_scale=request.true_cfg_scale,
            strength=request.strength,
        )
        if canvas is not None:
            canvas = canvas.fitted(size)
            fields["image"], fields["mask"] = canvas.image, canvas.mask
        requires_size = bool(request.size or self._own.size)
        return ImageCall(
            pipe, self._arguments(pipe, size, fields), request.seed, size, requires_size
        )

    def _pipeline_for(self, canvas: images.Canvas | None) -> Any:
        task = Task.TEXT_TO_IMAGE
        if canvas is not None:
            task = Task.IMAGE_TO_IMAGE if canvas.mask is None else Task.INPAINTING
        if task not in self._pipelines:
            message = f"{self.name!r} cannot do {task}; it does {' and '.join(self._pipelines)}"
            raise ApiError(400, message, "model")
        return self._pipelines[task]

    def _arguments(
        self, pipe: Any, size: tuple[int, int], fields: GenerationRequest
    ) -> dict[str, Any]:
        if fields.get("image") is not None or calling.takes(pipe, "width"):
            fields = fields | {"width": size[0], "height": size[1]}
        try:
            return calling.call_arguments(
                pipe,
                defaults=self._defaults,
                max_pixels=self._config.limits.pixels,
                wording=_ApiWording(self.name),
                **fields,
            )
        except calling.RequestError as error:
            raise ApiError(400, str(error), error.field) from None

    def working_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size that an image is computed at. Some models scale down from their own."""
        return max(size, self._least_size, key=math.prod)

    def warm_up(self) -> None:
        """Pack the weights, and build or load the programs, before any request waits for that."""
        usual, config = self._defaults.copy(), self._config
        if calling.takes(self.pipe, "width") or Task.TEXT_TO_IMAGE not in self._pipelines:
            usual["width"], usual["height"] = self._warm_up_size()
        warm_up = WarmUp(
            self._pipelines,
            usual,
            batches=config.max_batch > 1,
            max_pixels=config.limits.pixels,
            skips_oversized=True,  # a request for it would not fit either
        )
        warm_up.run_first()
        report = hotplate.report(self.pipe)
        # While programs build in the background, requests order the others, and wait for none.
        if report.compiled_blocks and not report.programs_pending:
            warm_up.run_variants()
            if config.lora_dir is not None:
                warm_up.run_with_lora(report.quantized)

    def _warm_up_size(self) -> tuple[int, int]:
        # Programs serve every size, but calibration and autotuning measure at the first call's.
        side = _WARM_UP_SIDE // self._multiple * self._multiple
        measures = self._config.options.get("quantize") or self.device.type != "cpu"
        return self._size if measures or min(self._size) <= side else (side, side)

    def prefetch(self, running: "ServedModel", idle: Sequence["ServedModel"]) -> bool:
        """Start copying the weights to the device, and say whether any were copied.

        Moving a pipeline in evicts nothing, so as many of `idle` are parked as that takes.
        """
        manager = manager_for(self.device)
        if not manager.loader.prefetches:
            return False
        own, busy = (hotplate.report(each.pipe).plan.values() for each in (self, running))
        missing = sum(max(0, part.weight_bytes - part.device_bytes) for part in own)
        wanted = missing + max(part.activation_bytes for part in (*own, *busy))
        # Read once, since the manager walks every model to tell.
        lacking = wanted - manager.spare_bytes(manager.backend.memory()) if missing else 0
        to_park = (each for each in idle if not each.is_parked)
        while lacking > 0:
            if (each := next(to_park, None)) is None:
                return False
            lacking -= each._park()
        self.is_parked, held = False, manager.held_bytes()
        self.pipe.to(self.device)
        return manager.held_bytes() > held

    def _park(self) -> int:
        """Move the weights off the device, and return the bytes that this frees."""
        self.is_parked = True
        held = sum(part.device_bytes for part in hotplate.report(self.pipe).plan.values())
        for pipe in self._pipelines.values():  # shared weights stay until all of them are parked
            pipe.to("cpu")
        return held

    def reports(self) -> Sequence[hotplate.Report]:
        """Return each pipeline's report, the loaded one's first. Each counts its own builds."""
        return [hotplate.report(pipe) for pipe in self._pipelines.values()]
