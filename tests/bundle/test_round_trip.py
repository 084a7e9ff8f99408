"""What was saved comes back: the same image bit for bit, with nothing built or calibrated."""

import copy
import cProfile
import math
import pstats
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
import torch
from helpers import assert_same_image, distance, rows
from standin import DEVICE

import hotplate
from hotplate.quantize import formats
from hotplate.quantize.sources import Sources

SMALL = {"height": 32, "width": 32, "steps": 2}
INT8 = hotplate.Quantize("int8", quality_level=0, prompts=["a fox"])


@pytest.fixture
def round_trip(tmp_path, new_machine):
    def run(pipe, **call):
        image = tiny.generate(pipe, **SMALL | call)
        before = hotplate.report(pipe)
        hotplate.save(pipe, tmp_path / "bundle")
        cache = new_machine()
        loaded = hotplate.load(tmp_path / "bundle")
        loaded.set_progress_bar_config(disable=True)
        np.testing.assert_array_equal(tiny.generate(loaded, **SMALL | call), image)
        after = hotplate.report(loaded)
        assert after.programs_built == 0 and all(x.name == "checks" for x in cache.iterdir())
        assert (after.compiled_blocks, after.quantized) == (
            before.compiled_blocks,
            before.quantized,
        )
        assert type(loaded).__name__ == type(pipe).__name__
        return loaded

    return run


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_a_compiled_pipeline(family, round_trip):
    options = {"cache_interval": 2} if family == "sdxl" else {}
    loaded = round_trip(hotplate.accelerate(tiny.pipeline(family), **options), steps=3)
    assert hotplate.report(loaded).programs_loaded > 0
    assert not hotplate.report(loaded).eager_blocks


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd3", "qwen", "wan"])
def test_other_families_with_mixed_dtypes_ties_and_hidden_buffers(family, round_trip):
    dtype = torch.bfloat16 if family == "wan" else torch.float32
    pipe = hotplate.accelerate(tiny.pipeline(family, dtype=dtype), compile=False)
    loaded = round_trip(pipe)
    for name, model in pipe.components.items():
        if isinstance(model, torch.nn.Module):
            twin = getattr(loaded, name)
            assert list(twin.state_dict()) == list(model.state_dict())
            for kind in ("named_parameters", "named_buffers"):  # these list a tied weight once
                ours, theirs = (dict(getattr(each, kind)()) for each in (twin, model))
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
def test_loras_keep_their_names_scales_and_state(round_trip, tmp_path):
    from peft import LoraConfig

    plain, pipe = tiny.pipeline("sd15"), hotplate.accelerate(tiny.pipeline("sd15"), compile=False)
    files = {
        name: tiny.write_lora(plain, tmp_path / f"{name}.safetensors", **how)
        for name, how in {"a": {"text_encoder": True}, "b": {"rank": 6, "seed": 1}}.items()
    }
    for each in (plain, pipe):
        for name, file in files.items():
            each.load_lora_weights(file, adapter_name=name)
        torch.manual_seed(0)
        dora = LoraConfig(r=2, lora_alpha=5, target_modules=["to_v", "conv1"], use_dora=True)
        dora.init_lora_weights = False
        each.unet.add_adapter(dora, "c")
        each.set_adapters(["a", "c"], [0.6, 0.9])
    loaded = round_trip(pipe)
    assert loaded.get_list_adapters() == pipe.get_list_adapters()
    assert sorted(loaded.get_active_adapters()) == ["a", "c"]
    image = assert_same_image(plain, loaded, **SMALL)
    for change in (lambda p: p.set_adapters(["b", "c"], [0.5, 2]), lambda p: p.disable_lora()):
        change(plain), change(loaded)
        image, earlier = assert_same_image(plain, loaded, **SMALL), image
        assert distance(image, earlier) > 1e-3

    loaded = round_trip(loaded)  # disabled
    for each in (plain, loaded):
        each.enable_lora()
        each.fuse_lora(lora_scale=0.7, components=["unet"])
    loaded = round_trip(loaded)
    assert loaded.fused_loras == plain.fused_loras
    for change in (lambda p: p.unfuse_lora(), lambda p: p.unload_lora_weights()):
        change(plain), change(loaded)
        assert_same_image(plain, loaded, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_controlnets(count, round_trip):
    base = tiny.pipeline("sd15")
    nets = [tiny.controlnet(base, seed) for seed in range(count)]
    pipe = diffusers.StableDiffusionControlNetPipeline(
        **base.components, controlnet=nets if count > 1 else nets[0], requires_safety_checker=False
    )
    image = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    hotplate.accelerate(pipe, compile=False).set_progress_bar_config(disable=True)
    round_trip(pipe, image=[image] * count if count > 1 else image)


@pytest.mark.slow
def test_an_ip_adapter_freeu_tiling_and_another_scheduler(round_trip):
    pipe, noise = hotplate.accelerate(tiny.pipeline("sd15")), tiny._noise
    pipe.load_ip_adapter(tiny.ip_adapter(pipe.unet), "", "", image_encoder_folder=None)
    pipe.set_ip_adapter_scale(0.4)
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    pipe.vae.enable_slicing()
    pipe.vae.to(memory_format=torch.channels_last)
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    pipe.scheduler.config.prediction_type = "v_prediction"
    loaded = round_trip(pipe, ip_adapter_image_embeds=[noise((2, 1, 16), "image")])
    assert loaded.vae.use_slicing
    assert loaded.vae.decoder.conv_in.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight"])
def test_torchao_weights(config, round_trip):
    from torchao import quantization

    pipe = tiny.pipeline("flux")
    how = getattr(quantization, f"{config}Config")(set_inductor_config=False)
    quantization.quantize_(pipe.transformer, how)
    loaded = round_trip(hotplate.accelerate(pipe, compile=config == "Int8WeightOnly"))
    assert isinstance(loaded.transformer.proj_out.weight, quantization.Int8Tensor)


@pytest.mark.slow
def test_a_quantized_bundle(round_trip, tmp_path, monkeypatch):
    pipe = hotplate.accelerate(tiny.pipeline("flux"), quantize=INT8)
    image = tiny.generate(pipe, **SMALL)
    lora = tiny.write_lora(pipe, tmp_path / "lora.safetensors")
    pipe.load_lora_weights(lora)
    with_lora = tiny.generate(pipe, **SMALL)
    pipe.unload_lora_weights()
    assert distance(image, with_lora) > 1e-3
    for work in ("content", "quantized"):
        monkeypatch.delattr(Sources, work)
    loaded = round_trip(pipe)
    floats = sum(weight.nbytes for weight in pipe.transformer.parameters())
    assert (tmp_path / "bundle/transformer/weights.safetensors").stat().st_size < 0.5 * floats

    loaded.load_lora_weights(lora)
    model = loaded.transformer
    for what, refused in {
        "fuse_lora": loaded.fuse_lora,
        "fusing": model.fuse_lora,
        "save_pretrained": lambda: loaded.save_pretrained(tmp_path / "plain"),
        "changing quantize": lambda: hotplate.accelerate(loaded, quantize="int4"),
        "quantize": lambda: hotplate.accelerate(loaded, quantize=None),
        "casting": lambda: loaded.to(torch.bfloat16),
        "float16": model.half,
        "load_state_dict": lambda: model.load_state_dict(model.state_dict()),
        "editing": lambda: model.transformer_blocks[0].attn.add_q_proj.weight.data.mul_(2),
        "gradients": lambda: model.transformer_blocks[0].ff(torch.ones(1, 2, 64)),
    }.items():
        with pytest.raises(hotplate.BundleError, match=f"{what}.* float weights"):
            refused()
    assert not (tmp_path / "plain").exists()
    np.testing.assert_array_equal(tiny.generate(loaded, **SMALL), with_lora)
    assert hotplate.report(loaded).programs_built == 0

    loaded = round_trip(loaded)  # with its LoRA
    loaded.unload_lora_weights()
    hotplate.accelerate(loaded, memory="700KiB", quantize=INT8)
    np.testing.assert_array_equal(tiny.generate(loaded, **SMALL), image)
    assert hotplate.report(loaded).plan["transformer"].streamed_blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "saved_in_8_bits"), [("int8", True), ("int8", False), ("fp8", True)]
)
def test_weights_run_where_8_bit_abilities_differ(
    format, saved_in_8_bits, small, tmp_path, monkeypatch
):
    monkeypatch.setattr("hotplate.quantize.formats.int8.has_int8_instructions", lambda: True)
    monkeypatch.setattr(formats, "has_fast_matmul", lambda *_: saved_in_8_bits)
    settings = hotplate.Quantize(format, quality_level=0)
    pipe = hotplate.accelerate(small.pipeline(), quantize=settings, compile=False)
    hotplate.save(pipe, tmp_path / "bundle")  # which calibrates
    image = small.draw(pipe)
    monkeypatch.setattr(formats, "has_fast_matmul", lambda *_: not saved_in_8_bits)
    loaded = hotplate.load(tmp_path / "bundle")
    assert 0 < distance(small.draw(loaded), image) < 0.02
    report = hotplate.report(loaded)
    assert report.quantized and any("in float" in n for n in report.notes) == saved_in_8_bits

    monkeypatch.setattr(formats, "has_fast_matmul", lambda *_: False)
    expected = small.draw(hotplate.accelerate(loaded))
    twin = hotplate.accelerate(copy.deepcopy(loaded), compile=False)
    assert torch.equal(small.draw(twin), expected)
    for _ in range(3):  # from the file, and then from RAM
        torch.testing.assert_close(small.draw(hotplate.accelerate(loaded, device=DEVICE)), expected)
        loaded.to("cpu")


@pytest.mark.slow
def test_lone_models_work_in_a_plain_pipeline(tmp_path):
    reference, host = tiny.pipeline("sd15"), tiny.pipeline("sd15")
    host.unet, host.vae = tiny.pipeline("sd15", seed=1).unet, tiny.pipeline("sd15", seed=1).vae
    assert distance(tiny.generate(host, **SMALL), tiny.generate(reference, **SMALL)) > 1e-2
    for name in ("unet", "vae"):
        model = hotplate.accelerate(copy.deepcopy(getattr(reference, name)), compile=False)
        setattr(host, name, hotplate.load(hotplate.save(model, tmp_path / name)))
    np.testing.assert_array_equal(tiny.generate(host, **SMALL), tiny.generate(reference, **SMALL))


def test_what_components_share_stays_shared(round_trip):
    pipe = tiny.pipeline("sdxl")
    embedding = pipe.text_encoder.get_input_embeddings()
    pipe.text_encoder_2.get_input_embeddings().weight = embedding.weight
    loaded = round_trip(hotplate.accelerate(pipe, compile=False))
    first, second = (m.get_input_embeddings() for m in (loaded.text_encoder, loaded.text_encoder_2))
    assert first.weight is second.weight


def test_fused_projections_and_a_safety_checker_in_half_precision(round_trip):
    import transformers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {"num_attention_heads": 2, **tiny.LAYERS}
    vision = {"image_size": 16, "patch_size": 8, **sizes}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=vision, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config).eval()
    checker.concept_embeds_weights.data += 1  # so that it never blacks the image out
    cropper = transformers.CLIPImageProcessor(size=16, crop_size=16)
    parts = tiny.pipeline("sd15").components
    pipe = diffusers.StableDiffusionPipeline(
        **parts | {"safety_checker": checker, "feature_extractor": cropper}
    ).to(torch.bfloat16)
    pipe.fuse_qkv_projections()
    loaded = round_trip(hotplate.accelerate(pipe, compile=False))
    assert loaded.unet.mid_block.attentions[0].transformer_blocks[0].attn1.fused_projections
    assert loaded.feature_extractor.to_dict() == cropper.to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_quantized_model_in_a_pipeline_that_does_not_quantize(is_copy, tmp_path):
    pipe = hotplate.load(Path(__file__).with_name("version_1"), compile=False)
    plain = copy.deepcopy(pipe)
    hotplate.accelerate(plain, compile=False)
    if not is_copy:
        plain.unet = pipe.unet
    loaded = hotplate.load(hotplate.save(plain, tmp_path / "bundle"))
    assert np.array_equal(tiny.generate(loaded, steps=1), tiny.generate(plain, steps=1))
    with pytest.raises(hotplate.BundleError, match="changing quantize"):
        hotplate.accelerate(loaded, quantize="int4")


@pytest.mark.parametrize("is_from_0_1_0", [False, True])
def test_a_layer_that_was_widened_by_hand(is_from_0_1_0, small, reseal, tmp_path):
    unet = small.pipeline().unet
    unet.conv_in.weight = torch.nn.Parameter(unet.conv_in.weight.repeat(1, 2, 1, 1))
    folder = hotplate.save(hotplate.accelerate(unet, compile=False), tmp_path / "bundle")
    if is_from_0_1_0:
        reseal(folder, "model/model.json", lambda record: record.pop("reshaped"))
    sample = rows(1, 6, 8, 8)
    assert torch.equal(hotplate.load(folder)(sample, 1).sample, unet(sample, 1).sample)


def test_an_infinite_number_in_an_encoders_configuration(tmp_path):
    encoder = hotplate.accelerate(tiny.pipeline("sd15").text_encoder, compile=False)
    encoder.config.limits = [-math.inf, math.inf]
    loaded = hotplate.load(hotplate.save(encoder, tmp_path / "bundle"))
    assert loaded.config.limits == [-math.inf, math.inf]


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_work_grows_no_faster_than_the_number_of_loras(tmp_path):
    from peft import LoraConfig

    def calls_to_save_and_load(count):
        sizes = {"attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8}
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
        for index in range(count):
            model.add_adapter(LoraConfig(r=1, target_modules=["to_q", "to_v"]), f"lora_{index}")
        hotplate.accelerate(model, compile=False)
        with cProfile.Profile() as profile:
            hotplate.load(hotplate.save(model, tmp_path / "bundle"))
        return pstats.Stats(profile).total_calls

    _, few, more, many = map(calls_to_save_and_load, (1, 1, 4, 16))  # the first imports
    assert (many - more) / 12 < 1.1 * (more - few) / 3
