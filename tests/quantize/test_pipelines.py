"""`accelerate(quantize=...)`, through real pipelines."""

import copy
import json
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import DDPM, Mixed, Stack, distance, output_of, python, rows
from torchao import quantization

import hotplate
from hotplate import Quantize
from hotplate.hf import calibration_samples
from hotplate.hf.calibration import HuggingFace, handle_of
from hotplate.quantize import formats
from hotplate.quantize.calibration import run, store
from hotplate.quantize.calibration.measure import ErrorMeter
from hotplate.quantize.calibration.model import CalibrationModel
from hotplate.quantize.formats import int8
from hotplate.quantize.sources import Sources
from hotplate.quantize.tensor import QuantizedWeight

SMALL = {"height": 32, "width": 32}


@pytest.fixture(autouse=True)
def quick(monkeypatch, request):
    """The same arithmetic on every processor, and short calibration for tiny models."""
    monkeypatch.setattr(int8, "has_int8_instructions", lambda: True)
    if "trained" not in request.node.name:
        monkeypatch.setattr(calibration_samples, "PROMPTS", calibration_samples.PROMPTS[:1])
        monkeypatch.setattr(calibration_samples, "STEPS", 4)
        monkeypatch.setattr("hotplate.quantize.quantizer._BACKWARD_PASSES", 4)


@pytest.fixture
def quantized(tmp_path):
    def make(family="flux", seed=0, options=None, **settings):
        pipe = tiny.pipeline(family, seed) if isinstance(family, str) else family
        wanted = Quantize(**{"cache_dir": tmp_path} | settings)
        return hotplate.accelerate(pipe, quantize=wanted, **{"compile": False} | (options or {}))

    return make


def calibration(target):
    (found,) = hotplate.report(target).calibration.values()
    return found


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_first_image_is_quantized_and_later_ones_equal_it(quantized, family):
    expected = tiny.generate(tiny.pipeline(family), **SMALL)
    pipe = quantized(family)
    before = hotplate.report(pipe)
    first = tiny.generate(pipe, **SMALL)
    assert 1e-5 < distance(first, expected) < 0.02
    assert np.array_equal(tiny.generate(pipe, **SMALL), first)
    report, found = hotplate.report(pipe), calibration(pipe)
    assert 0 < found.error <= found.bound and set(report.quantized.values()) == {"int8"}
    assert before.weight_bytes - report.weight_bytes == pytest.approx(found.saved_bytes, rel=0.03)
    assert re.search(r"\d+ of \d+ linears in int8", str(report))

    again = quantized(family)
    assert np.array_equal(tiny.generate(again, **SMALL), first)
    assert calibration(again).seconds is None


@pytest.mark.slow
def test_a_later_process_gives_the_same_image_without_calibrating(quantized, tmp_path):
    image = tiny.generate(quantized("sd15"), **SMALL)
    script = """
        import sys, hotplate, numpy, tiny, torch
        from hotplate.quantize.formats import int8
        int8.has_int8_instructions = lambda: True
        torch.set_num_threads(1)
        wanted = hotplate.Quantize(cache_dir=sys.argv[1])
        pipe = tiny.pipeline("sd15")
        hotplate.accelerate(pipe, quantize=wanted, compile=False, device="cpu")
        numpy.save(sys.argv[1] + "/image.npy", tiny.generate(pipe, height=32, width=32))
        print(hotplate.report(pipe).calibration["unet"].seconds)
    """
    assert output_of(python(script, tmp_path)) == "None"
    assert np.array_equal(np.load(tmp_path / "image.npy"), image)


@pytest.mark.slow
def test_calibration_takes_nothing_but_the_size_from_the_call(quantized, tmp_path):
    plain = quantized(cache_dir=tmp_path / "plain")
    tiny.generate(plain, **SMALL)

    pipe, seen = tiny.pipeline("flux"), []
    pipe.load_lora_weights(tiny.write_lora(pipe, tmp_path / "lora.safetensors", text_encoder=True))
    pipe.transformer.register_forward_hook(lambda *_: seen.append("hook"))
    quantized(pipe)
    torch.manual_seed(5)
    callback = lambda pipe, step, timestep, tensors: seen.append(step) or tensors  # noqa: E731
    call = {"steps": 1, "guidance_scale": 0.0, "generator": None, "callback_on_step_end": callback}
    image = tiny.generate(pipe, ["", ""], **SMALL, **call)
    assert seen == ["hook", 0]
    assert calibration(pipe).layers == calibration(plain).layers
    assert Path(calibration(pipe).file).name == Path(calibration(plain).file).name
    torch.manual_seed(5)
    assert np.array_equal(tiny.generate(pipe, ["", ""], **SMALL, **call), image)


def test_a_lora_acts_on_quantized_layers_and_needs_no_calibration(quantized, tmp_path):
    pipe, plain = quantized(), tiny.pipeline("flux")
    before, first = tiny.generate(pipe, **SMALL), calibration(pipe)
    for each in (plain, pipe):
        each.load_lora_weights(tiny.write_lora(plain, tmp_path / "lora.safetensors"))
    image = tiny.generate(pipe, **SMALL)
    assert distance(image, tiny.generate(plain, **SMALL)) < distance(image, before) / 3
    assert calibration(pipe) is first
    pipe.unload_lora_weights()
    assert np.array_equal(tiny.generate(pipe, **SMALL), before)


@pytest.mark.slow
def test_required_conditioning_comes_from_the_call(quantized):
    base = tiny.pipeline("sd15")
    pipe = diffusers.StableDiffusionControlNetImg2ImgPipeline.from_pipe(
        base, controlnet=tiny.controlnet(base)
    )
    pipe.set_progress_bar_config(disable=True)
    images = {"image": torch.rand(2, 3, 32, 32), "control_image": torch.rand(2, 3, 32, 32)}
    expected = tiny.generate(pipe, ["a", "b"], **SMALL, **images)
    quantized(pipe, include=["unet", "controlnet"])
    assert 0 < distance(tiny.generate(pipe, ["a", "b"], **SMALL, **images), expected) < 0.02
    assert set(hotplate.report(pipe).calibration) == {"unet", "controlnet"}


@pytest.mark.slow
def test_two_checkpoints_never_share_a_calibration(quantized):
    pipe, other = quantized(), quantized(seed=1)
    files = []
    for edit in (lambda: None, lambda: pipe.transformer.proj_out.weight.data[3, 3].add_(1e-3)):
        edit()
        tiny.generate(pipe, **SMALL)
        files.append(calibration(pipe).file)
    expected = tiny.generate(other, **SMALL)
    for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
        getattr(pipe, name).load_state_dict(getattr(other, name).state_dict())
    assert np.array_equal(tiny.generate(pipe, **SMALL), expected)
    assert len({*files, calibration(other).file}) == 3


def test_the_users_weights_are_untouched_and_float_comes_back(quantized):
    plain, pipe = tiny.pipeline("flux"), quantized()
    tiny.generate(pipe, **SMALL)
    torch.testing.assert_close(
        pipe.transformer.state_dict(), plain.transformer.state_dict(), rtol=0, atol=0
    )
    hotplate.accelerate(pipe, quantize=None)
    assert np.array_equal(tiny.generate(pipe, **SMALL), tiny.generate(plain, **SMALL))
    assert hotplate.report(pipe).quantized == {}


@pytest.mark.slow
def test_levels(quantized):
    found = []
    for level in (0, 3, 5, 7):
        tiny.generate(pipe := quantized(quality_level=level), **SMALL)
        found.append(calibration(pipe))
    assert all(layer.quantized for layer in found[0].layers)
    assert [c.error for c in found] == sorted((c.error for c in found), reverse=True)
    assert found[-1].error <= found[-1].bound and 0 < found[-1].saved_bytes < found[0].saved_bytes


@pytest.mark.slow
def test_a_bf16_models_own_rounding_does_not_keep_it_in_float(quantized):
    counts = []
    for dtype in (torch.float32, torch.bfloat16):
        tiny.generate(pipe := quantized(tiny.pipeline("sdxl", dtype=dtype)), steps=1, **SMALL)
        counts.append(len(hotplate.report(pipe).quantized))
    assert counts[1] > counts[0] / 2 > 30


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_rounding_a_few_rows_at_a_time_gives_the_same_weight(format):
    weight, scheme = rows(7, 24, 3, 3), formats.Scheme(format, matmul=True)
    whole = QuantizedWeight.of(weight, scheme, 2.0)
    for room in (-1, 20_000):
        pieces = Sources().quantized(weight, scheme, 2.0, weight.device, lambda _, room=room: room)
        assert pieces.shape == weight.shape
        for part in whole.__tensor_flatten__()[0]:
            assert torch.equal(getattr(pieces, part).float(), getattr(whole, part).float())


@pytest.mark.slow
def test_patterns_and_text_encoders(quantized):
    pipe = quantized(quality_level=0, include=["text_encoder_2", "attn.to_*"], exclude="to_k")
    tiny.generate(pipe, **SMALL)
    names = hotplate.report(pipe).quantized
    assert "text_encoder_2.encoder.block.0.layer.1.DenseReluDense.wo" in names
    assert "transformer.transformer_blocks.1.attn.to_out.0" in names
    assert not [n for n in names if n.endswith("to_k") or ".ff." in n or "text_encoder." in n]


@pytest.mark.slow
def test_programs_are_bounded_and_shared(quantized, tmp_path):
    options = {"compile": True, "cache_dir": tmp_path / "programs"}
    eager = tiny.generate(quantized(quality_level=5), **SMALL)
    pipe = quantized(quality_level=5, options=options)
    assert distance(tiny.generate(pipe, **SMALL), eager) < 2e-3
    report = hotplate.report(pipe.transformer)
    assert 2 < report.programs_built <= 3 * 2 and report.eager_blocks == {}
    large = tiny.generate(pipe, ["a" * 9], height=96, width=80)
    assert (
        distance(large, tiny.generate(tiny.pipeline("flux"), ["a" * 9], height=96, width=80)) < 0.01
    )
    assert hotplate.report(pipe.transformer).programs_built == report.programs_built

    tuned = tiny.pipeline("flux")
    for weight in tuned.transformer.parameters():
        weight.data *= 1 + 1e-3 * rows(*weight.shape)
    tiny.generate(quantized(tuned, quality_level=5, options=options), **SMALL)
    assert calibration(tuned).seconds and hotplate.report(tuned).programs_built == 0


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_formats_that_are_only_stored_say_so(quantized, monkeypatch, format):
    monkeypatch.setattr(int8, "has_int8_instructions", lambda: False)
    tiny.generate(pipe := quantized(format=format.upper()), **SMALL)
    assert re.search(
        f"stores .* in {format} but computes them in float", hotplate.report(pipe).notes[0]
    )


@pytest.mark.slow
def test_calibrating_and_running_under_a_budget(quantized, tmp_path):
    resident = quantized(cache_dir=tmp_path / "resident", exclude="ff")
    expected = tiny.generate(resident, **SMALL)
    pipe = quantized(options={"memory": "0.9MiB"}, exclude="ff")
    assert np.array_equal(tiny.generate(pipe, **SMALL), expected)
    assert calibration(pipe).seconds and calibration(pipe).layers == calibration(resident).layers
    report = hotplate.report(pipe)
    assert report.streamed_bytes_per_step and report.peak_device_bytes <= report.memory


def test_a_write_around_torch_reaches_a_quantized_block_that_streams(quantized):
    options, x = {"memory": "130KiB"}, rows(4, 64)
    model = quantized(Stack(width=64, depth=8), quality_level=0, options=options)
    for layer in model.layers:
        model(x)
        layer.up.weight.numpy()[:] *= 2
        assert torch.equal(model(x), quantized(copy.deepcopy(model), quality_level=0)(x))
    assert hotplate.report(model).streamed_bytes_per_step


def test_quantized_weights_on_an_accelerator(quantized, monkeypatch):
    monkeypatch.setattr(formats, "has_fast_matmul", lambda format, device: True)
    model, x = Stack(width=64, depth=8), rows(4, 64)
    expected = quantized(copy.deepcopy(model), format="fp8", quality_level=0)(x)
    options = {"device": standin.DEVICE, "memory": "130KiB", "compile": True}
    quantized(model.to(standin.DEVICE), format="fp8", quality_level=0, options=options)
    for _ in range(2):
        torch.testing.assert_close(model(x).cpu(), expected)
    report = hotplate.report(model)
    assert report.streamed_bytes_per_step and report.eager_blocks == {}
    assert standin.model.allocated <= 130 << 10


@pytest.mark.quick("int8")
@pytest.mark.native
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_native_programs(quantized, format):
    def build(compile):
        model = Stack(Mixed)
        return quantized(model, format=format, quality_level=0, options={"compile": compile})

    eager, model = build(False), build(True)
    for shape in [(2, 16, 9, 16), (1, 16, 1, 16), (17, 16, 4, 16)]:
        expected = eager(rows(*shape))
        assert (model(rows(*shape)) - expected).norm() < 0.01 * expected.norm()
    report = hotplate.report(model)
    assert (report.programs_built + report.programs_loaded, report.eager_blocks) == (1, {})


def test_the_estimate_agrees_with_the_exact_method(quantized):
    model = Stack(depth=6, width=32)
    for index, layer in enumerate(model.layers):
        layer.gain = 3.0**-index
    x = rows(8, 16, 32)
    quantized(model, quality_level=0, linear_compute_density_threshold=1e9)(x)
    handle = handle_of(vars(model)["_hotplate"])
    with run.isolated(handle.device):
        shadow = CalibrationModel(handle, HuggingFace())
        meter = ErrorMeter(shadow, handle.quantizer.schemes, [((x,), {})])
        for name, measured in meter.estimate(16).items():
            assert measured.error == pytest.approx(meter.error([name]), rel=0.25)
    assert measured.density == pytest.approx(2 * 128 * 64 * 32 / (128 * 64 + 64 * 32 + 128 * 32))


@pytest.mark.slow
def test_defaults_on_the_trained_model(quantized):
    def generate(pipe):
        pipe.set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(0)
        return pipe(4, generator=generator, num_inference_steps=20, output_type="np").images

    pipe = diffusers.DDIMPipeline.from_pretrained(DDPM)
    expected, float_bytes = generate(pipe), sum(p.nbytes for p in pipe.unet.parameters())
    assert -10 * np.log10(np.mean((generate(quantized(pipe)) - expected) ** 2)) >= 35
    assert hotplate.report(pipe).weight_bytes < 0.45 * float_bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "fp8"}, "cpu has no fp8"),
        ({"format": "int3"}, "use fp8, int8, int4"),
        ({"quality_level": 8}, "from 0"),
        ({"conv_mae_threshold": 6}, "conv_mae_threshold=6"),
        ({"linear_mae_threshold": float("nan")}, "linear_mae_threshold=nan"),
        ({"linear_compute_density_threshold": -1}, "0 or more"),
        ({"include": ["attn.to_x"]}, "'attn.to_x' matches no"),
        ({"include": "to_q", "exclude": "to_q"}, "no layer is left"),
        ({"exclude": "vae"}, "'vae' matches no"),
    ],
)
def test_bad_settings_are_named_before_anything_changes(quantized, settings, message):
    pipe = tiny.pipeline("flux")
    with pytest.raises(hotplate.OptionError, match=message):
        quantized(pipe, **settings)
    assert type(pipe) is diffusers.FluxPipeline


@pytest.mark.parametrize(
    "damage", [lambda t: t[:200], lambda t: t.replace("1", "2"), lambda t: "[]"]
)
def test_a_damaged_file_is_made_again(quantized, damage):
    expected = (model := quantized(Stack()))(rows())
    file = Path(calibration(model).file)
    file.write_text(damage(file.read_text()))
    model = quantized(Stack())
    assert torch.equal(model(rows()), expected)
    assert calibration(model).seconds and json.loads(file.read_text())["version"] == 1


def test_a_file_of_version_1_opens(tmp_path):
    (saved,) = (Path(__file__).parent / "version_1").iterdir()
    model = Stack(depth=2)
    for weight in model.parameters():  # the same on every platform, unlike random numbers
        weight.copy_((torch.arange(weight.numel()) % 17 - 8).view_as(weight) / 64)
    wanted = Quantize(
        "int4", quality_level=0, cache_dir=shutil.copytree(saved.parent, tmp_path / "c")
    )
    hotplate.accelerate(model, quantize=wanted, compile=False)(rows())
    assert calibration(model).seconds is None
    assert len(store.read(saved).measured) == len(hotplate.report(model).quantized) == 4


def test_quantized_weights_are_not_quantized_twice(quantized):
    model = Stack()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    expected = model(rows())
    assert torch.equal(quantized(model)(rows()), expected)
    report = hotplate.report(model)
    assert report.quantized == {} and "no float layer" in report.notes[0]
    assert not any(isinstance(weight, QuantizedWeight) for weight in model.parameters())


def test_the_plot_stands_alone_and_keeps_names_as_text(quantized):
    model = Stack()
    for layer in model.layers:
        layer.add_module("<b>", torch.nn.Linear(16, 16).requires_grad_(False))
    thresholds = {"linear_mae_threshold": 0.9, "linear_compute_density_threshold": 2}
    quantized(model, plot_calibrate_info=True, **thresholds)(rows())
    page = Path(calibration(model).file).with_suffix(".html").read_text()
    assert (page.count("<circle"), page.count('class="threshold"')) == (6, 2)
    assert not re.search(r"<b>|<script|https?:|src=", page)


def chosen(pipe):
    return set(hotplate.report(pipe).quantized)


@pytest.mark.slow
def test_a_derived_pipeline_is_quantized_from_its_first_image(quantized):
    pipe = quantized("sd15")
    derived = diffusers.StableDiffusionPipeline.from_pipe(pipe)
    first = tiny.generate(derived, **SMALL)
    assert chosen(pipe) and np.array_equal(tiny.generate(pipe, **SMALL), first)


@pytest.mark.slow
def test_autocast_does_not_reach_calibration(quantized, tmp_path):
    plain, pipe = (
        quantized(quality_level=4, cache_dir=tmp_path / "plain"),
        quantized(quality_level=4),
    )
    tiny.generate(plain, **SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        tiny.generate(pipe, **SMALL)
    assert calibration(pipe).layers == calibration(plain).layers


@pytest.mark.slow
def test_a_callers_embeddings_are_not_inherited(quantized):
    bare = tiny.pipeline("flux")
    bare.text_encoder_2 = None
    embeddings = {
        "prompt_embeds": torch.zeros(1, 8, 64),
        "pooled_prompt_embeds": torch.zeros(1, 64),
    }
    tiny.generate(quantized(bare), None, **SMALL, **embeddings)
    tiny.generate(whole := quantized(), **SMALL)
    assert chosen(bare) and calibration(whole).file != calibration(bare).file


def image_to_image(quantized):
    pipe = diffusers.StableDiffusionXLImg2ImgPipeline.from_pipe(tiny.pipeline("sdxl"))
    return quantized(pipe), {"prompt": "a", "num_inference_steps": 4, "output_type": "np"}


@pytest.mark.slow
def test_conditioning_that_depends_on_other_arguments(quantized):
    pipe, call = image_to_image(quantized)
    images = pipe(image=torch.rand(2, 3, 32, 32), num_images_per_prompt=2, **call).images
    assert images.shape == (2, 32, 32, 3) and chosen(pipe)


def test_input_that_is_not_finite_stores_nothing(quantized, tmp_path):
    model = quantized(Stack())
    with pytest.raises(hotplate.HotplateError, match="not finite"):
        model(rows() * torch.nan)
    assert list(tmp_path.iterdir()) == []
    assert model(rows()).isfinite().all() and chosen(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
def test_a_model_that_is_cast_layer_by_layer_is_left_alone(quantized, name):
    pipe = tiny.pipeline("flux")
    diffusers.hooks.apply_layerwise_casting(
        getattr(pipe, name), torch.float8_e4m3fn, torch.float32, ("embed", "norm")
    )
    expected = tiny.generate(pipe, **SMALL)
    assert distance(tiny.generate(quantized(pipe), **SMALL), expected) < 0.02
    assert bool(chosen(pipe)) == (name != "transformer")
