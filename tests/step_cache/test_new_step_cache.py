"""A new step cache is one class and one line in the registry. This is the docs' example."""

import inspect
from pathlib import Path

import tiny
import torch
from helpers import assert_same_image, distance, pipelines
from torch.utils._pytree import tree_map_only

import hotplate
from hotplate.step_cache import registry

SMALL = {"height": 32, "width": 32, "steps": 5}


class RepeatOutput:
    """Repeats a FLUX transformer's last output between full steps."""

    option_names = ("cache_interval",)
    note = "repeats its output between full steps, which changes the image"

    def __init__(self, interval):
        self._interval, self._output = interval, None

    @classmethod
    def create(cls, model, options):
        is_flux = type(model).__name__ == "FluxTransformer2DModel"
        return cls(options.cache_interval) if is_flux and options.cache_interval > 1 else None

    def __call__(self, step):
        if step.index % self._interval == 0:
            self._output = step.run()
        return tree_map_only(torch.Tensor, torch.clone, self._output)


def test_a_registered_step_cache_takes_effect(monkeypatch):
    monkeypatch.setattr(registry, "STEP_CACHES", [RepeatOutput, *registry.STEP_CACHES])
    plain, pipe = pipelines("flux", compile=False, cache_interval=2)
    exact, outputs = tiny.generate(plain, **SMALL), []

    def repeat(module, args, output):
        outputs.append(outputs[-1] if len(outputs) % 2 else output)
        return outputs[-1]

    plain.transformer.register_forward_hook(repeat)
    assert distance(assert_same_image(plain, pipe, **SMALL), exact) > 1e-4
    assert any(RepeatOutput.note in note for note in hotplate.report(pipe).notes)


def test_the_docs_show_this_example():
    page = Path(__file__).parents[2] / "docs/internals/step-caches.md"
    assert inspect.getsource(RepeatOutput) in page.read_text("utf-8")
