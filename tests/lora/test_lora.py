"""LoRAs through diffusers' own methods, against plain diffusers."""

import copy
import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
from helpers import assert_same_image, assert_takes_effect, distance, pipelines
from safetensors.torch import load_file
from standin import DEVICE, model

import hotplate
from hotplate.quantize import formats

SMALL = {"height": 32, "width": 32, "steps": 2}


def load(pipes, folder, name, **how):
    file = tiny.write_lora(tiny.pipeline(how.pop("family")), folder / f"{name}.safetensors", **how)
    for pipe in pipes:
        pipe.load_lora_weights(file, adapter_name=name)


def weights(pipe):
    models = (m for m in pipe.components.values() if isinstance(m, torch.nn.Module))
    named = (item for m in models for item in m.state_dict().items())
    return [value.clone() for name, value in named if "lora_" not in name]


def are_equal(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


@pytest.mark.quick("flux-options2", "sd3-options3")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sdxl", {}),
        ("sd15", {"device": DEVICE, "offload": True}),
        ("flux", {"device": DEVICE}),
        ("sd3", {"compile": False}),
    ],
)
def test_every_method_means_what_it_means_in_diffusers(family, options, tmp_path):
    is_offloaded = options.pop("offload", False)
    plain, pipe = pipes = pipelines(family, **options)
    if is_offloaded:
        pipe.enable_sequential_cpu_offload(device=DEVICE)
    assert_same_image(plain, pipe, **SMALL)
    first, sources = tiny.generate(pipe, **SMALL), weights(pipe)
    built = hotplate.report(pipe).programs_built
    load(pipes, tmp_path, "a", family=family, rank=1, text_encoder=True)
    load(pipes, tmp_path, "b", family=family, rank=7, seed=1)
    images = [first]
    for change in (
        lambda p: p.set_adapters("a"),
        lambda p: p.set_adapters(["a", "b"], [0.6, -0.5]),
        lambda p: p.disable_lora(),
        lambda p: p.enable_lora(),
        lambda p: p.delete_adapters("b"),
    ):
        for each in pipes:
            change(each)
        images.append(assert_same_image(plain, pipe, **SMALL))
        assert distance(*images[-2:]) > 1e-3
    keyword = (
        "cross_attention_kwargs" if "sd15" in family or "xl" in family else "joint_attention_kwargs"
    )
    for scale in (0.3, 0.0):
        images.append(assert_same_image(plain, pipe, **SMALL, **{keyword: {"scale": scale}}))
        assert distance(*images[-2:]) > 5e-4
    assert are_equal(weights(pipe), sources)
    pipe.unload_lora_weights()
    assert np.array_equal(tiny.generate(pipe, **SMALL), first)
    report = hotplate.report(pipe)
    assert report.programs_built == built and not any("unmerged" in n for n in report.notes)
    assert not report.eager_blocks or options == {"compile": False}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", "wan"])
def test_adapters_from_before_accelerate_are_merged(family, tmp_path):
    pipes = [tiny.pipeline(family) for _ in range(2)]
    before = tiny.generate(pipes[0], **SMALL)
    load(pipes, tmp_path, "a", family=family)
    hotplate.accelerate(pipes[1])
    image = assert_same_image(*pipes, **SMALL, attention_kwargs={"scale": 0.8})
    assert distance(image, before) > 1e-3
    assert not hotplate.report(pipes[1]).eager_blocks


@pytest.mark.slow
def test_weights_for_single_blocks_and_a_change_in_mid_call(tmp_path):
    pipes = pipelines("sd15", device=DEVICE)
    load(pipes, tmp_path, "a", family="sd15")
    blockwise = {"unet": {"down": 0.2, "mid": 0.0, "up": {"block_1": [1.0, 0.3]}}}
    assert_takes_effect(lambda pipe: pipe.set_adapters("a", blockwise), *pipes, **SMALL)

    def weaken(pipe, step, timestep, tensors):
        pipe.set_adapters("a", 1 / (step + 1))
        return tensors

    assert_same_image(*pipes, **SMALL | {"steps": 6}, callback_on_step_end=weaken)


def test_a_switch_keeps_the_captured_graph(tmp_path):
    pipes = pipelines("flux", device=DEVICE)
    load(pipes, tmp_path, "a", family="flux")
    load(pipes, tmp_path, "b", family="flux", seed=1)
    assert_same_image(*pipes, **SMALL | {"steps": 4})
    captures = model.captures
    for name in "aba":
        replays = model.replays
        for pipe in pipes:
            pipe.set_adapters(name)
        assert_same_image(*pipes, **SMALL | {"steps": 4})
        assert model.replays - replays >= 3
    assert model.captures == captures == 1


def test_cycles_in_bf16_leave_no_residue(tmp_path):
    pipe = hotplate.accelerate(tiny.pipeline("flux", dtype=torch.bfloat16), compile=False)
    call = SMALL | {"steps": 1, "output_type": "latent"}
    first, sources = tiny.generate(pipe, **call), weights(pipe)
    load([pipe], tmp_path, "a", family="flux")
    adapted = tiny.generate(pipe, **call)
    for _ in range(10):
        pipe.fuse_lora(lora_scale=1.0)
        assert not are_equal(weights(pipe), sources)
        pipe.unfuse_lora()
        assert torch.equal(tiny.generate(pipe, **call), adapted)
    pipe.unload_lora_weights()
    assert are_equal(weights(pipe), sources)
    assert torch.equal(tiny.generate(pipe, **call), first) and not torch.equal(first, adapted)


@pytest.mark.slow
def test_a_fused_lora_survives_unloading_and_is_saved(tmp_path):
    plain, pipe = pipes = pipelines("sd15", device=DEVICE)
    before = assert_same_image(*pipes, **SMALL)
    load(pipes, tmp_path, "a", family="sd15", text_encoder=True)
    for each in pipes:
        each.fuse_lora(lora_scale=0.7)
    assert_same_image(*pipes, **SMALL)
    for each in pipes:
        each.unload_lora_weights()
    assert distance(assert_same_image(*pipes, **SMALL), before) > 1e-3
    pipe.save_pretrained(tmp_path / "fused")
    assert are_equal(weights(type(plain).from_pretrained(tmp_path / "fused")), weights(plain))


def test_an_edit_between_fusing_and_unfusing_is_kept(tmp_path):
    pipes = pipelines("flux", compile=False)
    load(pipes, tmp_path, "a", family="flux")
    for pipe in pipes:
        pipe.fuse_lora()
        pipe.transformer.transformer_blocks[0].attn.to_v.base_layer.weight.data += 0.1
        pipe.unfuse_lora()
    assert_same_image(*pipes, **SMALL)


def test_edited_and_hotswapped_factors_take_effect(tmp_path):
    pipes = pipelines("flux", device=DEVICE)
    load(pipes, tmp_path, "a", family="flux")
    other = tiny.write_lora(tiny.pipeline("flux"), tmp_path / "other.safetensors", seed=3)

    def edit(pipe):
        pipe.transformer.transformer_blocks[1].ff.net[2].lora_B["a"].weight.data *= 9

    assert_takes_effect(edit, *pipes, **SMALL)
    assert_takes_effect(lambda p: p.load_lora_weights(other, "a", hotswap=True), *pipes, **SMALL)


@pytest.mark.slow
def test_a_hooked_adapter_runs_unmerged_and_says_so(tmp_path):
    pipes = pipelines("flux")
    load(pipes, tmp_path, "a", family="flux")

    def hook(pipe):
        up = pipe.transformer.transformer_blocks[0].ff.net[2].lora_B["a"]
        up.register_forward_hook(lambda module, args, output: 9 * output)

    with pytest.warns(hotplate.HotplateWarning, match="hook"):
        assert_takes_effect(hook, *pipes, **SMALL, joint_attention_kwargs={"scale": 0.5})
    assert any("unmerged" in note for note in hotplate.report(pipes[1]).notes)


@pytest.mark.filterwarnings("ignore:.*hook:hotplate.HotplateWarning")
def test_a_hook_on_an_idle_adapter_acts_once_a_callback_wakes_it(tmp_path):
    pipes = pipelines("flux", compile=False)
    for seed, name in enumerate("ab"):
        load(pipes, tmp_path, name, family="flux", seed=seed)
    assert_same_image(*pipes, **SMALL)
    for pipe in pipes:
        up = pipe.transformer.transformer_blocks[0].ff.net[2].lora_B["a"]
        up.register_forward_hook(lambda module, args, output: 9 * output)

    def wake(pipe, step, timestep, tensors):
        pipe.set_adapters("a")
        return tensors

    assert_same_image(*pipes, **SMALL | {"steps": 3}, callback_on_step_end=wake)


def test_gradients_reach_the_factors_and_copies_are_plain(tmp_path):
    pipes = pipelines("sd15", compile=False)
    load(pipes, tmp_path, "a", family="sd15")
    tiny.generate(pipes[1], **SMALL)
    inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 7, tiny.WIDTH)
    unets = [pipes[0].unet, pipes[1].unet, copy.deepcopy(pipes[1].unet)]
    for unet in unets:
        unet(*inputs, cross_attention_kwargs={"scale": 0.5}).sample.square().sum().backward()
    found = [{n: p.grad for n, p in unet.named_parameters() if "lora_" in n} for unet in unets]
    torch.testing.assert_close(found[1], found[0])
    torch.testing.assert_close(found[2], found[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4", "torchao"])
def test_a_weak_lora_keeps_its_strength_on_quantized_weights(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "has_fast_matmul", lambda *_: False)  # rounds weights alone
    _, pipe = pipes = [tiny.pipeline("flux") for _ in range(2)]
    if kind == "torchao":
        from hotplate.bench.peers import torchao_quantize

        torchao_quantize(pipe.transformer, "int8-weights")
    wanted = hotplate.Quantize(kind, quality_level=0, prompts="a") if kind != "torchao" else None
    hotplate.accelerate(pipe, quantize=wanted)
    call = SMALL | {"steps": 1, "output_type": "latent"}
    bases = [tiny.generate(each, **call) for each in pipes]
    counts = [hotplate.report(pipe)]
    for name, rank in (("a", 2), ("b", 40)):
        load(pipes, tmp_path, name, family="flux", rank=rank)
        for each in pipes:
            each.set_adapters(name, 0.002)
        wanted, got = (
            (tiny.generate(e, **call) - b).flatten() for e, b in zip(pipes, bases, strict=True)
        )
        assert got @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.1)
        counts.append(hotplate.report(pipe))
    programs = [report.programs_built + report.programs_loaded for report in counts]
    assert np.diff(programs).tolist() == [2, 0] and not counts[-1].eager_blocks
    pipe.unload_lora_weights()
    assert torch.equal(tiny.generate(pipe, **call), bases[1])


def test_a_lora_that_was_fused_and_deleted_survives_anothers_unfusing(tmp_path):
    pipes = pipelines("flux", compile=False)
    before = assert_same_image(*pipes, **SMALL)
    for seed, name in enumerate("ab"):
        load(pipes, tmp_path, name, family="flux", seed=seed)
        for pipe in pipes:
            pipe.set_adapters(name)
            pipe.fuse_lora()
            pipe.delete_adapters("a") if name == "a" else pipe.unfuse_lora()
    for pipe in pipes:
        pipe.unload_lora_weights()
    assert distance(assert_same_image(*pipes, **SMALL), before) > 1e-3


def test_a_hotswap_takes_the_new_files_rank_and_alpha(tmp_path):
    plain, pipe = pipelines("flux", compile=False)
    pipe.enable_lora_hotswap(target_rank=8)
    load([pipe], tmp_path, "a", family="flux")
    tensors = load_file(tiny.write_lora(plain, tmp_path / "other.safetensors", rank=2, seed=1))
    layers = {key.removesuffix(".lora_A.weight") for key in tensors if "lora_A" in key}
    tensors |= {f"{layer}.alpha": torch.tensor(6.0) for layer in layers}
    plain.load_lora_weights(dict(tensors), "a")
    pipe.load_lora_weights(tensors, "a", hotswap=True)
    assert_takes_effect(lambda each: each.set_adapters("a", 0.5), plain, pipe, **SMALL)


def test_an_error_in_the_text_encoder_leaves_no_scale_behind_and_unloading_frees(tmp_path):
    pipe = hotplate.accelerate(tiny.pipeline("sd15"), compile=False)
    load([pipe], tmp_path, "a", family="sd15", text_encoder=True)
    image = tiny.generate(pipe, **SMALL)
    with (
        pipe.text_encoder.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        tiny.generate(pipe, **SMALL, cross_attention_kwargs={"scale": 0.1})
    assert np.array_equal(tiny.generate(pipe, **SMALL), image)
    factor = weakref.ref(next(p for name, p in pipe.unet.named_parameters() if "lora_" in name))
    pipe.unload_lora_weights()
    gc.collect()
    assert factor() is None
