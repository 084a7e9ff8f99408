"""Devices that are not CUDA, diffusers' own offloading, and quantized weights."""

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
from diffusers.hooks import apply_group_offloading
from helpers import (
    Layer,
    Stack,
    assert_same_image,
    assert_same_output,
    distance,
    model_pair,
    pipelines,
)
from standin import DEVICE, SECOND, model
from torchao import quantization

import hotplate
from hotplate.residency.backends import BACKENDS

SMALL = {"height": 32, "width": 32}


@pytest.fixture
def plain_device(monkeypatch):
    """No compiler, no streams, no figures on memory, and no views of bytes."""
    monkeypatch.delitem(BACKENDS, standin.TYPE)
    model.refuse_dtype_views = True


@pytest.mark.quick("None")
@pytest.mark.parametrize("memory", [None, "4MiB"])
def test_a_device_with_no_compiler_and_no_streams(plain_device, memory):
    plain, pipe = pipelines("sdxl", device=DEVICE, memory=memory)
    for _ in range(2):
        with pytest.warns(hotplate.HotplateWarning) if _ == 0 else np.errstate():
            assert np.array_equal(tiny.generate(pipe, **SMALL), tiny.generate(plain, **SMALL))
    report = hotplate.report(pipe)
    assert set(report.eager_blocks.values()) == {f"{standin.TYPE} has no compiler"}
    assert "plain copies" in report.notes[0]
    assert memory is None or model.peak <= 4 << 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
def test_a_device_that_reports_no_memory_is_learned_by_running_out(plain_device):
    model.capacity = 6 << 20
    plain, pipe = pipelines("sdxl", device=DEVICE)
    assert_same_image(plain, pipe, **SMALL)
    failures = model.failed_allocations
    assert_same_image(plain, pipe, **SMALL)
    assert model.failed_allocations == failures > 0


@pytest.mark.slow
def test_the_device_given_once_holds():
    plain, pipe = pipelines("sdxl", device=str(SECOND).upper())
    for each in (plain, pipe):
        each.vae = tiny.pipeline("sdxl", 1).vae
        each.scheduler = diffusers.DDIMScheduler.from_config(each.scheduler.config)
    for move in ("cpu", standin.TYPE):
        assert_same_image(plain, hotplate.accelerate(pipe.to(move)))
    assert (pipe.device, model.peak) == (SECOND, 0)
    assert hotplate.report(pipe).plan["vae"].device_bytes > 0


def test_moving_between_devices():
    plain, pipe = pipelines("sd15", device="cpu", compile=False)
    for device in (DEVICE, SECOND):
        assert_same_image(plain, pipe.to(device))
        assert hotplate.report(pipe).device == str(device)
    assert_same_image(plain, hotplate.accelerate(pipe, device="cpu"))
    assert max(each.allocated for each in standin.models) < 10_000


GROUPS = {"onload_device": DEVICE, "offload_type": "leaf_level"}
OFFLOADS = {
    "model": lambda p: p.enable_model_cpu_offload(device=DEVICE),
    "sequential": lambda p: p.enable_sequential_cpu_offload(device=DEVICE),
    "groups": lambda p: p.enable_group_offload(**GROUPS),
}


@pytest.mark.quick("model")
@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
def test_existing_hooks_are_taken_over(offload):
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    offload(pipe)
    tiny.generate(pipe)
    hotplate.accelerate(pipe)
    for _ in range(2):
        assert_same_image(plain, pipe)
    report = hotplate.report(pipe)
    assert (report.device, report.eager_blocks, report.notes) == (str(DEVICE), {}, [])


def test_groups_that_were_offloaded_to_disk_are_read_back(tmp_path):
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    pipe.transformer.enable_group_offload(**GROUPS, offload_to_disk_path=str(tmp_path))
    assert_same_image(plain, hotplate.accelerate(pipe))


@pytest.mark.slow
@pytest.mark.parametrize("derived", [False, True], ids=["same", "derived"])
@pytest.mark.parametrize("kind", OFFLOADS)
def test_offloading_afterwards_frees_the_device(kind, derived):
    plain, pipe = pipelines("sdxl", device="cpu")
    weights = hotplate.report(pipe).plan["unet"].weight_bytes
    if derived:
        pipe = type(plain)(**pipe.components, add_watermarker=False)
        pipe.set_progress_bar_config(disable=True)
    OFFLOADS[kind](pipe)
    for _ in range(2):
        assert_same_image(plain, pipe, **SMALL)
        assert model.allocated < 10_000
    assert model.uploads and model.peak < (1.1 if kind == "model" else 0.5) * weights
    report = hotplate.report(pipe)
    assert (report.device, report.eager_blocks) == (str(DEVICE), {})


@pytest.mark.slow
@pytest.mark.parametrize("function", [False, True])
def test_offloading_one_model_afterwards(function):
    plain, pipe = pipelines("flux", device=DEVICE)
    tiny.generate(pipe)
    if function:
        apply_group_offloading(pipe.transformer, **GROUPS)
    else:
        pipe.transformer.enable_group_offload(**GROUPS)
    assert_same_image(plain, pipe)
    plan = hotplate.report(pipe).plan
    assert plan["transformer"].device_bytes == 0 < plan["vae"].device_bytes


class ReachesIn(Stack):
    def forward(self, x):
        return super().forward(x + self.layers[2].down.bias)


class Viewing(Stack):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class Convolving(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.mix = torch.nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return self.mix(super().forward(x))


@pytest.mark.parametrize(
    ("build", "note"), [(ReachesIn, "as a whole"), (lambda: Viewing(Convolving), "layout")]
)
def test_code_that_cannot_live_with_an_arrangement(build, note):
    plain, fast = model_pair(build(), device=DEVICE)
    assert_same_output(plain, fast, torch.randn(2, 3, 4, 16))
    report = hotplate.report(fast)
    assert note in report.notes[0] and report.compiled_blocks == 3


class Packed(torch.nn.Parameter):
    """Like the parameters of bitsandbytes and GGUF, which cannot be flattened."""


def test_weights_that_cannot_be_flattened_stay_as_they_are():
    plain, fast = Stack(), Stack()
    fast.layers[0].up.weight = Packed(fast.layers[0].up.weight.data, requires_grad=False)
    with pytest.warns(hotplate.HotplateWarning, match="it has Packed weights"):
        hotplate.accelerate(fast, device=DEVICE)
    assert_same_output(plain, fast)


QUANTIZERS = {
    "int8 weights": quantization.Int8WeightOnlyConfig,
    "int8 dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
    "float8 weights": quantization.Float8WeightOnlyConfig,
}


def quantized(family, kind):
    pipe = tiny.pipeline(family)
    quantization.quantize_(pipe.transformer, QUANTIZERS[kind](set_inductor_config=False))
    return pipe


def check_quantized(kind, **options):
    plain = quantized("qwen", kind)
    expected = tiny.generate(plain, **SMALL)
    assert distance(expected, tiny.generate(tiny.pipeline("qwen"), **SMALL)) > 1e-4
    pipe = hotplate.accelerate(quantized("qwen", kind), **options)
    resident = tiny.generate(pipe, **SMALL)
    # Dynamic quantization turns any difference in rounding into a whole step.
    assert distance(resident, expected) < (5e-3 if "dynamic" in kind else 1e-5)
    pipe.to("cpu")
    alone = hotplate.report(pipe).plan["transformer"].weight_bytes
    assert alone < 0.35 * sum(p.nbytes for p in tiny.pipeline("qwen").transformer.parameters())
    return pipe, resident


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_torchao_weights_are_pinned_streamed_parked_and_compiled(kind):
    pipe, resident = check_quantized(kind, device=DEVICE)
    hotplate.accelerate(pipe, memory="3MiB")
    model.peak = model.allocated
    for _ in range(2):
        assert np.array_equal(tiny.generate(pipe, **SMALL), resident)
    report = hotplate.report(pipe)
    assert (report.eager_blocks, report.plan["transformer"].host) == ({}, "pinned memory")
    assert model.peak <= 3 << 20


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantized_qwen_under_a_budget_compiled_and_called_twice(kind):
    pipe, resident = check_quantized(kind)
    hotplate.accelerate(pipe.transformer, memory="400KiB")
    hotplate.accelerate(pipe, memory="1.2MiB")
    for _ in range(2):
        assert np.array_equal(tiny.generate(pipe, **SMALL), resident)
    if "float8" in kind and torch.__version__ < "2.13":
        pytest.xfail("Inductor's C++ for a CPU does not declare the 8-bit floats")
    assert hotplate.report(pipe).eager_blocks == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_quantized_model_streams(kind):
    def build(seed):
        stack = Stack(width=64, depth=8, seed=seed)
        quantization.quantize_(stack, QUANTIZERS[kind](set_inductor_config=False))
        return stack

    plain, fast = build(0), hotplate.accelerate(build(0).to(DEVICE), memory="130KiB")
    assert_same_output(plain, fast, torch.ones(2, 64))
    assert hotplate.report(fast).streamed_bytes_per_step > 0
    for each in (plain, fast):
        each.load_state_dict(build(1).state_dict())
    assert_same_output(plain, fast, torch.ones(2, 64))


@pytest.mark.slow
def test_quantizing_afterwards():
    plain, pipe = pipelines("flux", device=DEVICE)
    tiny.generate(pipe)
    for each in (plain, pipe):
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
        quantization.quantize_(each.transformer, config)
    assert_same_image(plain, pipe)
    assert hotplate.report(pipe).eager_blocks == {}


@pytest.mark.slow
def test_a_model_loaded_with_torchao_config(tmp_path):
    tiny.pipeline("flux").transformer.save_pretrained(tmp_path)
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    for each in (plain, pipe):
        config = diffusers.TorchAoConfig(
            quantization.Int8WeightOnlyConfig(set_inductor_config=False)
        )
        each.transformer = type(each.transformer).from_pretrained(
            tmp_path, quantization_config=config
        )
    hotplate.accelerate(pipe, device=DEVICE, memory="2MiB")
    assert_same_image(plain, pipe.to(DEVICE), **SMALL)
    assert hotplate.report(pipe).eager_blocks == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
def test_a_shortage_on_such_a_device_is_not_for_ever(plain_device, monkeypatch):
    plain, pipe = pipelines("sdxl", device=DEVICE)
    model.taken = model.capacity - (1 << 20)
    with pytest.raises(hotplate.BudgetError):
        tiny.generate(pipe, **SMALL)
    model.taken = 0
    assert_same_image(plain, pipe, **SMALL)
    monkeypatch.setattr("hotplate.residency.manager.monotonic", lambda: float("inf"))
    assert_same_image(plain, pipe, **SMALL)
    assert hotplate.report(pipe).streamed_bytes_per_step == 0


def test_a_model_that_was_loaded_onto_disk(tmp_path):
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    plain.transformer.save_pretrained(tmp_path / "model")
    places = {name: "cpu" for name, _ in plain.transformer.named_children()}
    pipe.transformer = type(plain.transformer).from_pretrained(
        tmp_path / "model",
        device_map=places | {"single_transformer_blocks": "disk"},
        offload_folder=tmp_path / "offloaded",
    )
    assert_same_image(plain, hotplate.accelerate(pipe, compile=False), **SMALL)
