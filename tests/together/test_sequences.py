"""Features compose: after any sequence of uses, an image equals a fresh pipeline's."""

import functools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import background
import numpy as np
import pytest
import tiny
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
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
from hotplate.programs.program import PENDING

# For each family, a layer to edit, one to interrupt in, and one to edit through numpy.
LAYERS = {
    "sd15": (
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_v",
        "up_blocks.1.resnets.0",
        "mid_block.resnets.0.conv2",
    ),
    "flux": (
        "transformer_blocks.1.attn.to_v",
        "single_transformer_blocks.1",
        "single_transformer_blocks.0.proj_mlp",
    ),
}
PROCESSORS = {"default": AttnProcessor2_0, "classic": AttnProcessor}
pipelines, names = st.integers(0, 2), st.sampled_from("ab")


@dataclass
class Story:
    """All that should decide a pipeline's images."""

    family: str
    seed: int
    interval: int = 1
    edits: int = 0
    scales: dict = field(default_factory=dict)
    attention: str | float = "default"  # a processor, or the scale of an IP-Adapter
    is_quantized: bool = False
    has_floats: bool = True  # not once it has been through a quantized bundle


@functools.cache
def lora(family, name):
    with tempfile.TemporaryDirectory() as folder:
        how = {"rank": 2, "text_encoder": True} if name == "a" else {"rank": 5, "seed": 1}
        file = tiny.write_lora(tiny.pipeline(family), Path(folder, "lora.safetensors"), **how)
        return {key: value.clone() for key, value in load_file(file).items()}


def small_budget(device):
    return "2MiB" if device == "cpu" else "14MiB"


def edit(pipe, story):
    first, _, second = map(tiny.denoiser(pipe).get_submodule, LAYERS[story.family])
    first.weight.data[0] += 0.5
    second.weight.detach().numpy()[:] *= -1


def scale(pipe, story):
    if story.scales:
        pipe.set_adapters(list(story.scales), list(story.scales.values()))


def attend(pipe, story, before="default"):
    was_prompted = isinstance(before, float)
    if story.attention in PROCESSORS:
        if was_prompted:
            pipe.unload_ip_adapter()
        pipe.unet.set_attn_processor(PROCESSORS[story.attention]())
        return
    if not was_prompted:
        pipe.unet.set_attn_processor(PROCESSORS["default"]())
        pipe.load_ip_adapter(tiny.ip_adapter(pipe.unet), "", "", image_encoder_folder=None)
    pipe.set_ip_adapter_scale(story.attention)


def machine_on(device, folder):
    def quantize(story):
        settings = hotplate.Quantize("int8", 0, prompts="a", cache_dir=folder / "calibration")
        return settings if story.is_quantized else None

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
            if story.attention != "default":
                attend(pipe, story)
            options = {"cache_interval": story.interval, "quantize": quantize(story)}
            return hotplate.accelerate(pipe, device=device, **options)

        def image(self, pipe, index, **call):
            if isinstance(self.stories[index].attention, float):
                call["ip_adapter_image_embeds"] = [tiny._noise((2, 1, 16), "image")]
                call["prompt"], call["num_images_per_prompt"] = "a", len(call.get("prompt", "a"))
            return tiny.generate(pipe, **call)

        def check(self, index, **call):
            call = {"height": 32, "width": 32, "steps": 5} | call
            image = self.image(self.pipes[index], index, **call)
            if PENDING in hotplate.report(self.pipes[index]).eager_blocks.values() or any(
                helper.has_orders for helper in background.helpers()
            ):
                background.build()
                image = self.image(self.pipes[index], index, **call)
            assert np.array_equal(image, self.image(self.fresh(self.stories[index]), index, **call))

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

        @rule(index=pipelines, memory=st.sampled_from([None, small_budget(device)]))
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
            if self.stories[index].has_floats:
                edit(self.pipes[index], self.stories[index])
                self.stories[index].edits += 1
            self.check(index)

        @rule(index=st.integers(0, 1), attention=st.sampled_from([*PROCESSORS, 0.0, 0.4, 1.0]))
        def change_attention(self, index, attention):
            story = self.stories[index]
            before, story.attention = story.attention, attention
            attend(self.pipes[index], story, before)
            self.check(index)

        @precondition(lambda _: device == "cpu")  # the stand-in has no backward pass to calibrate
        @rule(index=pipelines)
        def quantize_or_go_back(self, index):
            story = self.stories[index]
            if story.has_floats:
                story.is_quantized = not story.is_quantized
                hotplate.accelerate(self.pipes[index], quantize=quantize(story))
            self.check(index)

        @rule(index=pipelines)
        def build_in_the_background(self, index):
            empty = tempfile.mkdtemp(dir=folder)
            hotplate.accelerate(self.pipes[index], compile="background", cache_dir=empty)
            self.check(index)

        @rule(index=pipelines)
        def interrupt(self, index):
            def stop(*_):
                raise KeyboardInterrupt

            block = tiny.denoiser(self.pipes[index]).get_submodule(
                LAYERS[self.stories[index].family][1]
            )
            with block.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
                self.image(self.pipes[index], index, height=32, width=32)
            self.check(index)

        @rule(index=pipelines)
        def save_and_load(self, index):
            hotplate.save(self.pipes[index], folder / str(index))
            self.pipes[index] = hotplate.load(folder / str(index), device=device)
            self.pipes[index].set_progress_bar_config(disable=True)
            self.stories[index].has_floats = not self.stories[index].is_quantized
            self.check(index)

    return Machine


@pytest.fixture(params=["cpu", DEVICE], ids=str)
def device(request, monkeypatch):
    monkeypatch.setattr("hotplate.hf.calibration_samples.STEPS", 2)
    monkeypatch.setattr("hotplate.quantize.quantizer._BACKWARD_PASSES", 1)
    with torch.no_grad():
        yield request.param


@pytest.mark.slow
def test_any_sequence_gives_a_fresh_pipelines_image(device, tmp_path):
    quick = settings(
        max_examples=int(os.environ.get("HOTPLATE_TEST_SEQUENCES", 3)),
        stateful_step_count=14,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine_on(device, tmp_path), settings=quick)


@pytest.mark.slow
def test_every_rule_on_top_of_the_others(device, tmp_path):
    """A few random sequences leave rules out, and seldom apply many to one pipeline."""
    machine = machine_on(device, tmp_path)()
    machine.start()
    machine.load_or_scale(1, "a", 0.6)
    machine.build_in_the_background(1)
    machine.change_attention(1, 0.4)
    machine.budget(1, small_budget(device))
    if device == "cpu":
        machine.quantize_or_go_back(1)
    machine.generate(1, batch=2, side=48)
    machine.edit_a_weight(1)
    machine.interrupt(1)
    machine.swap(2)
    machine.save_and_load(1)
    machine.load_or_scale(1, "b", 1.0)
    machine.park(1)
    machine.drop(everything=False)
    machine.change_attention(1, "classic")
    machine.budget(1, None)
