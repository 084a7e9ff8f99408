"""How each contender of the start suite saves a model, and how a new process loads it."""

import json
import mmap
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

import hotplate
from hotplate.bench import meters, peers, workload
from hotplate.bench.settings import BenchJob
from hotplate.bench.workload import HOST, Workload
from hotplate.errors import HotplateError
from hotplate.hf import calling

_FLASHPACK, _CLASSES = "denoiser.flashpack", "classes.json"


class SavedModel:
    """One contender's files in the run's folder."""

    def __init__(self, job: BenchJob) -> None:
        self.job, self.folder = job, job.saved_folder

    def draw(self, work: Workload) -> None:
        """Make one image. A lone model takes as many steps as an image would."""
        if work.pipe is not None:
            workload.call_pipeline(work.pipe, self.job.settings)
        for _ in range(self.job.settings.steps if work.pipe is None else 0):
            work.step()

    def save(self) -> int:
        """Do all that can be done ahead of time, and return the size of the weights."""
        contender = self.job.contender
        if contender == "flashpack" and (reason := peers.missing("flashpack")):
            raise HotplateError(reason)
        shutil.rmtree(self.folder, ignore_errors=True)
        work = workload.load(self.job, HOST, keep_pipe=True)
        size = sum(map(meters.weight_bytes, workload.models_of(work.whole)))
        if contender == "hotplate":
            work.accelerate(work.whole)
            self.draw(work)
            hotplate.save(work.whole, self.folder)
            return size
        work.whole.save_pretrained(self.folder)
        name = "" if work.pipe is None else calling.denoiser_name(work.pipe)
        classes = {"name": name, "denoiser": type(work.denoiser).__name__}
        (self.folder / _CLASSES).write_text(json.dumps(classes))
        if contender == "flashpack":
            from flashpack import pack_to_file

            pack_to_file(work.denoiser, str(self.folder / _FLASHPACK), None)
            for file in (self.folder / name).glob("*.safetensors"):
                file.unlink()
        if contender == "compile-whole":
            del work
            self.draw(self.load())  # which fills its cache
        return size

    def load(self, loaded: Any = None) -> Workload:
        """Load the model ready to run, or only wrap one that is `loaded` already."""
        settings = self.job.settings
        whole = self._load_whole() if loaded is None else loaded
        pipe = None if isinstance(whole, torch.nn.Module) else whole
        denoiser = whole if pipe is None else workload.denoiser_of(pipe)
        if pipe is not None:
            pipe.set_progress_bar_config(disable=True)
        if self.job.contender == "compile-whole":
            peers.torch_compile(denoiser, self.job.contender, settings.device)
        return Workload(self.job, denoiser, workload.load_inputs(self.job), pipe)

    def _load_whole(self) -> Any:
        settings = self.job.settings
        if self.job.contender == "hotplate":
            return hotplate.load(self.folder, **self.job.load_options)
        classes = json.loads((self.folder / _CLASSES).read_text())
        name, given = classes["name"], {}
        cls = getattr(transformers if settings.is_encoder else diffusers, classes["denoiser"])
        if self.job.contender == "flashpack":
            given[name] = self._from_flashpack(cls, self.folder / name)
        if name:
            cls = diffusers.DiffusionPipeline
        elif given:
            return given[name]
        # Straight to the device, which is faster than by way of the host.
        place = {} if settings.device == HOST else {"device_map": settings.device.type}
        return cls.from_pretrained(self.folder, dtype=settings.dtype, **given, **place)

    def _from_flashpack(self, cls: Any, folder: Path) -> torch.nn.Module:
        from flashpack import assign_from_file

        device = self.job.settings.device
        with init_empty_weights():
            if self.job.settings.is_encoder:
                model = cls(cls.config_class.from_pretrained(folder))
            else:
                model = cls.from_config(cls.load_config(folder))
        assign_from_file(model, str(self.folder / _FLASHPACK), device=device)
        return model.to(device).eval()

    def load_weights(self) -> None:
        """Load, wait until the device could use every weight, and let the model go."""
        whole, device = self._load_whole(), self.job.settings.device
        whole.to(device)
        for model in workload.models_of(whole):
            for weight in model.state_dict().values():  # a bundle's waits for its checksums
                if device == HOST:  # where everyone only maps the file
                    weight.reshape(-1)[:: mmap.PAGESIZE // weight.itemsize].clone()
        if device != HOST:
            torch.accelerator.synchronize(device)
