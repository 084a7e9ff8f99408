"""The layers between blocks."""

import warnings

import pytest
import tiny
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.upsampling import Upsample2D
from helpers import assert_same_image, assert_takes_effect, model_pair, pipelines
from standin import DEVICE

import hotplate
from hotplate.programs import block, rewrites
from hotplate.programs.inputs import InputPlan
from hotplate.programs.trace import trace


def test_samplers_and_projections_are_compiled_and_nothing_is_laid_out_anew(monkeypatch):
    plain, pipe = pipelines("sd15")
    copies, conform = [], block.conform

    def watched(tensor, stride):
        result = conform(tensor, stride)
        if tensor.ndim == 4 and result.data_ptr() != tensor.data_ptr():
            copies.append(tensor.shape)
        return result

    monkeypatch.setattr(block, "conform", watched)
    assert_same_image(plain, pipe, height=128, width=128, steps=1)
    joints = {
        n: b.reason for n, b in pipe.unet._hotplate.prepared.blocks.items() if b.is_between_blocks
    }
    assert {"down_blocks.0.downsamplers.0", "up_blocks.1.upsamplers.0"} < joints.keys()
    assert "mid_block.attentions.0" in joints and set(joints.values()) == {""}
    assert copies == []


def test_a_layer_between_blocks_that_runs_eagerly_is_in_the_report():
    plain, pipe = pipelines("sdxl")

    def hook(each):
        each.unet.mid_block.attentions[0].proj_out.register_forward_hook(lambda *call: 3 * call[2])

    assert_takes_effect(hook, plain, pipe, height=136, width=128, steps=1)
    notes = " ".join(hotplate.report(pipe).notes)
    assert "mid_block.attentions.0: a module inside it has a forward hook" in notes
    assert "do not halve evenly" in notes


@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.quick("cpu")
def test_every_step_follows_the_prompt_and_the_weights(device):
    plain, fast = models = model_pair(tiny.pipeline("sd15").unet, device=device)
    prompt = torch.randn(2, 7, tiny.WIDTH).to(device)

    def check_steps(count=1):
        for step in range(count):
            sample = torch.randn(2, 4, 8, 8)
            with torch.no_grad():
                expected = plain(sample, step, prompt.cpu(), return_dict=False)[0]
                output = fast(sample, torch.tensor(step), prompt, return_dict=False)[0]
            torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=1e-4)

    check_steps(5)
    prompt.mul_(-2)
    check_steps()
    prompt.data.mul_(-3)
    check_steps()
    prompt = torch.randn(2, 7, tiny.WIDTH).to(device)
    check_steps()
    for model in models:
        model.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight.data *= 5
    check_steps()
    with torch.inference_mode():
        for _ in range(2):
            prompt = torch.randn(2, 5, tiny.WIDTH).to(device)
            check_steps(3)


@pytest.mark.parametrize("autotuned", [False, True])
def test_an_upsampler_convolves_the_small_image(autotuned, monkeypatch):
    monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {"cpu"} if autotuned else set())
    upsampler = Upsample2D(8, use_conv=True, out_channels=4).requires_grad_(False)
    runner = block.BlockRunner(upsampler, torch.device("cpu"), channels_last=True)
    runner.state(lambda hook: True)
    traced = None
    for size in [(2, 8, 4, 6), (1, 8, 7, 5)]:
        x = torch.randn(size)
        key, tensors, leaves = runner.describe(runner._tables, (x,), {}, ())
        traced = traced or trace(upsampler, runner.call(key))
        job = traced.candidates[-1].job if autotuned else traced.job
        graph = job.lowered()[0] if autotuned else job.graph()
        assert not any("index" in str(node.target) for node in graph.graph.nodes)
        plan = InputPlan(traced.interface, runner.call(key))
        (output,) = graph(*plan.inputs(plan.weights(leaves, None), tensors))
        torch.testing.assert_close(output, upsampler(x))
        assert output.is_contiguous(memory_format=torch.channels_last)


class Remembering(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, memory=None, **kwargs):
        memory["calls"].append(1)
        return super().__call__(attn, hidden_states, **kwargs)


@pytest.mark.slow
def test_a_processor_writes_into_the_callers_own_arguments():
    memories = []
    for unet in model_pair(tiny.pipeline("sd15").unet):
        unet.set_attn_processor(Remembering())
        memories.append({"calls": []})
        options = {"cross_attention_kwargs": {"memory": memories[-1]}}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            unet(torch.ones(1, 4, 16, 16), 1, torch.ones(1, 7, tiny.WIDTH), **options)
    assert len(memories[1]["calls"]) == len(memories[0]["calls"]) > 0


@pytest.mark.slow
def test_autocast_ends_with_its_block():
    plain, fast = model_pair(tiny.pipeline("sd15").unet)
    inputs = torch.randn(2, 4, 8, 8), torch.tensor(1), torch.randn(2, 7, tiny.WIDTH)
    with torch.no_grad():
        with torch.autocast("cpu"):
            fast(*inputs)
        torch.testing.assert_close(fast(*inputs).sample, plain(*inputs).sample)
    assert not hotplate.report(fast).eager_blocks
