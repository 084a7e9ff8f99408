"""Features compose: after any sequence of uses, an image equals a fresh pipeline's."""

import functools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.torch import load_file
from standin import DEVICE

import hotplate

# For each family, a layer to edit and one to interrupt in.
LAYERS = {
    "sd15": ("mid_block.attentions.0.transformer_blocks.0.attn2.to_v", "up_blocks.1.resnets.0"),
    "flux": ("transformer_blocks.1.attn.to_v", "single_transformer_blocks.1"),
}
pipelines, names = st.integers(0, 2), st.sampled_from("ab")


@dataclass
class Story:
    """All that should decide a pipeline's images."""

    family: str
    seed: int
    interval: int = 1
    edits: int = 0
    scales: dict = field(default_factory=dict)


@functools.cache
def lora(family, name):
    with tempfile.TemporaryDirectory() as folder:
        how = {"rank": 2, "text_encoder": True} if name == "a" else {"rank": 5, "seed": 1}
        file = tiny.write_lora(tiny.pipeline(family), Path(folder, "lora.safetensors"), **how)
        return {key: value.clone() for key, value in load_file(file).items()}


def edit(pipe, story):
    tiny.denoiser(pipe).get_submodule(LAYERS[story.family][0]).weight.data[0] += 0.5


def scale(pipe, story):
    if story.scales:
        pipe.set_adapters(list(story.scales), list(story.scales.values()))


def machine_on(device, folder):
    class Machine(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.stories = [
                Story("sd15", 0),
                Story("sd15", 1, interval=2),
                Story("flux", 0, interval=2),
            ]
            self.pipes = list(map(self.fresh, self.stories))

        def fresh(self, story):
            pipe = tiny.pipeline(story.family, story.seed)
            for _ in range(story.edits):
                edit(pipe, story)
            for name in story.scales:
                pipe.load_lora_weights(lora(story.family, name), name)
            scale(pipe, story)
            return hotplate.accelerate(pipe, device=device, cache_interval=story.interval)

        def check(self, index, **call):
            call = {"height": 32, "width": 32, "steps": 5} | call
            image = tiny.generate(self.pipes[index], **call)
            assert np.array_equal(image, tiny.generate(self.fresh(self.stories[index]), **call))

        @rule(index=pipelines, batch=st.integers(1, 3), side=st.sampled_from([32, 48, 80]))
        def generate(self, index, batch, side):
            self.check(index, prompt=["a fox"] * batch, height=side)

        @rule(index=pipelines)
        def park(self, index):
            self.pipes[index].to("cpu")
            self.check(index)

        @rule(index=pipelines)
        def swap(self, index):
            self.pipes[index - 1].to("cpu")
            self.pipes[index].to(device)
            self.check(index)

        @rule(
            index=pipelines, memory=st.sampled_from([None, "2MiB" if device == "cpu" else "14MiB"])
        )
        def budget(self, index, memory):
            hotplate.accelerate(self.pipes[index], memory=memory)
            self.check(index)

        @rule(index=pipelines, name=names, weight=st.sampled_from([0.0, 0.6, 1.0]))
        def load_or_scale(self, index, name, weight):
            story = self.stories[index]
            if name not in story.scales:
                self.pipes[index].load_lora_weights(lora(story.family, name), name)
            story.scales[name] = weight
            scale(self.pipes[index], story)
            self.check(index)

        @precondition(lambda self: any(story.scales for story in self.stories))
        @rule(everything=st.booleans())
        def drop(self, everything):
            index = next(i for i, story in enumerate(self.stories) if story.scales)
            story, pipe = self.stories[index], self.pipes[index]
            if everything or len(story.scales) == 1:
                pipe.unload_lora_weights()
                story.scales.clear()
            else:
                pipe.delete_adapters(story.scales.popitem()[0])
            self.check(index)

        @rule(index=pipelines)
        def edit_a_weight(self, index):
            edit(self.pipes[index], self.stories[index])
            self.stories[index].edits += 1
            self.check(index)

        @rule(index=pipelines)
        def interrupt(self, index):
            def stop(*_):
                raise KeyboardInterrupt

            block = tiny.denoiser(self.pipes[index]).get_submodule(
                LAYERS[self.stories[index].family][1]
            )
            with block.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
                tiny.generate(self.pipes[index], height=32, width=32)
            self.check(index)

        @rule(index=pipelines)
        def save_and_load(self, index):
            hotplate.save(self.pipes[index], folder / str(index))
            self.pipes[index] = hotplate.load(folder / str(index), device=device)
            self.pipes[index].set_progress_bar_config(disable=True)
            self.check(index)

    return Machine


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_any_sequence_gives_a_fresh_pipelines_image(device, tmp_path):
    quick = settings(
        max_examples=int(os.environ.get("HOTPLATE_TEST_SEQUENCES", 3)),
        stateful_step_count=14,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with torch.no_grad():
        run_state_machine_as_test(machine_on(device, tmp_path), settings=quick)
