"""Every pair of features, against plain diffusers with the same features done by hand."""

import contextlib
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import background
import numpy as np
import pytest
import standin
import tiny
import torch
from diffusers.hooks import HookRegistry, TaylorSeerCacheConfig, apply_taylorseer_cache
from diffusers.models.cache_utils import CacheMixin
from helpers import deep_cache, distance
from torch import nn
from torchao import quantization as ao

import hotplate
from hotplate.hf import calibration_samples
from hotplate.options import DTYPES
from hotplate.quantize import formats
from hotplate.quantize.tensor import QuantizedWeight

TORCHAO = {
    "torchao int8": ao.Int8WeightOnlyConfig,
    "torchao dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "torchao float8": ao.Float8WeightOnlyConfig,
}
OURS = ("int8", "int4", "fp8")
FACTORS = {
    "family": tiny.FAMILIES,
    "dtype": ("fp32", "bf16", "fp16"),
    "weights": ("float", *OURS, *TORCHAO),
    "device": ("cpu", "accelerator"),
    "compile": (True, False),
    "budget": (True, False),
    "lora": (True, False),
    "reuse": (True, False),
}
CALL, INTERVAL = {"height": 32, "width": 48, "steps": 6}, 2
FORECAST = TaylorSeerCacheConfig(
    INTERVAL, cache_identifiers=["^proj_out$"], taylor_factors_dtype=torch.float32
)


class Case(NamedTuple):
    family: str
    dtype: str
    weights: str
    device: str
    compile: bool
    budget: bool
    lora: bool
    reuse: bool

    def __str__(self):
        named = self._asdict().items()
        return "-".join(name if value is True else value for name, value in named if value)

    @property
    def pairs(self):
        return set(itertools.combinations(self._asdict().items(), 2))

    @property
    def is_refused(self):
        return (self.weights, self.device) == ("fp8", "cpu")


EVERY_CASE = [Case(*values) for values in itertools.product(*FACTORS.values())]


def covering_cases():
    """Few cases that hold every pair of values, chosen greedily."""
    cases = list(EVERY_CASE)
    random.Random(0).shuffle(cases)
    left = {case: case.pairs for case in cases if not case.is_refused}
    while left:
        yield (best := max(left, key=lambda case: len(left[case])))
        done = left[best]
        left = {case: rest for case, pairs in left.items() if (rest := pairs - done)}


CASES = list(covering_cases())
# Inductor fuses what the interpreter keeps apart, such as a LoRA's product and its sum.
NATIVE = [pytest.param(Case("flux", "fp32", "int8", "cpu", *[True] * 4), marks=pytest.mark.native)]


@pytest.fixture(autouse=True)
def every_product(monkeypatch):
    """Quick calibration, and the 8-bit products of a CPU with VNNI and of any NVIDIA GPU."""
    monkeypatch.setattr(calibration_samples, "STEPS", 2)
    monkeypatch.setattr("hotplate.quantize.quantizer._BACKWARD_PASSES", 1)
    monkeypatch.setattr("hotplate.quantize.formats.int8.has_int8_instructions", lambda: True)
    monkeypatch.setattr(
        formats,
        "has_fast_matmul",
        lambda format, device: format == "int8" or (format == "fp8" and device.type != "cpu"),
    )


@pytest.fixture(autouse=True)
def one_noise(monkeypatch):
    """torch 2.11 draws other numbers in half precision, where later ones round float32's."""
    randn = torch.randn

    def rounded(*size, dtype=None, **options):
        return randn(*size, **options).to(dtype)

    monkeypatch.setattr(torch, "randn", rounded)


def loaded(case):
    pipe = tiny.pipeline(case.family, dtype=getattr(torch, DTYPES[case.dtype]))
    if case.weights in TORCHAO:
        ao.quantize_(
            tiny.denoiser(pipe),
            TORCHAO[case.weights](set_inductor_config=False),
            lambda module, name: isinstance(module, nn.Linear) and "blocks." in name,
        )
    return pipe


def accelerated(case, folder, monkeypatch):
    pipe, device = loaded(case), standin.DEVICE if case.device == "accelerator" else "cpu"
    options = {"compile": case.compile, "cache_interval": INTERVAL if case.reuse else 1}
    if case.weights in OURS:
        options["quantize"] = hotplate.Quantize(case.weights, 0, prompts="a", cache_dir=folder)
    if case.weights in OURS and device != "cpu":
        # The stand-in has no backward pass, so a CPU that rounds as it does calibrates for it.
        with monkeypatch.context() as patch:
            has_fast_matmul, scheme_for = formats.has_fast_matmul, formats.scheme_for
            patch.setattr(formats, "has_fast_matmul", lambda f, _: has_fast_matmul(f, device))
            patch.setattr(formats, "scheme_for", lambda f, _, shape: scheme_for(f, device, shape))
            twin = hotplate.accelerate(loaded(case), quantize=options["quantize"], compile=False)
            tiny.generate(twin, **CALL | {"steps": 1})
    return hotplate.accelerate(pipe, device=device, **options)


def within_the_smallest_budget(pipe):
    with pytest.raises(hotplate.BudgetError) as error:
        tiny.generate(hotplate.accelerate(pipe, memory="64KiB"), **CALL)
    hotplate.accelerate(pipe, memory=error.value.needed)
    standin.model.peak = standin.model.allocated


def by_hand(case, report):
    """Plain diffusers in the case's arithmetic, and the same weights computed in float32."""
    pipe, exact = loaded(case), tiny.pipeline(case.family)
    for name, format in report.quantized.items():
        layer = tiny.denoiser(pipe).get_submodule(name.partition(".")[2])
        scheme = formats.scheme_for(format, torch.device(report.device), layer.weight.shape)
        layer.weight = nn.Parameter(QuantizedWeight.of(layer.weight, scheme), False)
    for name, weight in tiny.denoiser(pipe).named_parameters():
        if hasattr(weight, "__tensor_flatten__"):
            values = weight.decoded() if case.weights in OURS else weight.dequantize()
            tiny.denoiser(exact).get_parameter(name).data = values.float().contiguous()
    return pipe, exact


def plain_image(pipe, lora, reuse):
    """Leaves `pipe` as it was."""
    with contextlib.ExitStack() as undo:
        if lora:
            pipe.load_lora_weights(lora)
            undo.callback(pipe.unload_lora_weights)
        if reuse and "unet" in pipe.config:
            for hook in deep_cache(pipe, INTERVAL, "up_blocks.1"):
                undo.enter_context(hook)
        elif reuse:
            apply_taylorseer_cache(pipe.transformer, FORECAST)
            hooks = HookRegistry.check_if_exists_or_initialize(pipe.transformer)
            undo.callback(hooks.remove_hook, "taylorseer_cache")
            undo.enter_context(CacheMixin.cache_context(pipe.transformer, "all"))  # SD3 names none
        return tiny.generate(pipe, **CALL)


@pytest.mark.quick(
    "sd3-fp32-torchao int8-cpu-reuse",
    "qwen-fp16-float-cpu-lora",
    "wan-bf16-torchao float8-cpu",
    "sd3-fp32-int8-cpu-budget-reuse",
    "flux-fp32-torchao int8-cpu-compile-budget-lora",
    "flux-fp16-float-accelerator",
)
@pytest.mark.filterwarnings("ignore:.*(one image of a batch|in tiles):hotplate.HotplateWarning")
@pytest.mark.parametrize("case", [*CASES, *NATIVE], ids=str)
def test_features_work_together(case, tmp_path, monkeypatch):
    pipe = accelerated(case, tmp_path, monkeypatch)
    if lora := case.lora and tiny.write_lora(pipe, tmp_path / "lora.safetensors"):
        pipe.load_lora_weights(lora)
    image = tiny.generate(pipe, **CALL)
    if case.budget:
        within_the_smallest_budget(pipe)
    assert np.array_equal(tiny.generate(pipe, **CALL), image)

    report = hotplate.report(pipe)
    assert set(report.eager_blocks.values()) == (set() if case.compile else {"compile=False"})
    assert not [note for note in report.notes if "unmerged" in note]
    assert bool(report.quantized) == (case.weights in OURS)
    assert any(each.streamed_blocks for each in report.plan.values()) == case.budget
    assert not case.budget or standin.model.peak <= report.memory

    plain, float32 = by_hand(case, report)
    expected, exact = (plain_image(each, lora, case.reuse) for each in (plain, float32))
    # Where activations are rounded, no two orders of operations give the same image.
    assert distance(image, exact) <= 2 * distance(expected, exact) + 1e-5
    # That much noise could hide a feature that does nothing.
    if case.lora:
        assert distance(image, exact) < distance(image, plain_image(float32, None, case.reuse))
    if case.reuse:
        assert distance(image, exact) < distance(image, plain_image(float32, lora, False))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(one image of a batch|in tiles):hotplate.HotplateWarning")
@pytest.mark.parametrize("case", [case for case in CASES if case.compile], ids=str)
def test_background_builds_end_in_the_same_image(case, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPLATE_CACHE", str(tmp_path / "empty"))
    pipe = accelerated(case._replace(compile="background"), tmp_path, monkeypatch)
    if case.lora:
        pipe.load_lora_weights(tiny.write_lora(pipe, tmp_path / "lora.safetensors"))
    if case.budget:
        within_the_smallest_budget(pipe)
    first = tiny.generate(pipe, **CALL)
    assert np.isfinite(first).all() and not hotplate.report(pipe).compiled_blocks
    background.build()
    image, report = tiny.generate(pipe, **CALL), hotplate.report(pipe)
    assert report.programs_built and not report.programs_pending and not report.eager_blocks
    assert not case.budget or standin.model.peak <= report.memory
    assert np.array_equal(tiny.generate(hotplate.accelerate(pipe, compile=True), **CALL), image)


def test_what_the_matrix_leaves_out_is_refused():
    (refused,) = {(case.weights, case.device) for case in EVERY_CASE if case.is_refused}
    pipe = tiny.pipeline("sd15")
    with pytest.raises(hotplate.OptionError, match="has no fp8 arithmetic"):
        hotplate.accelerate(pipe, quantize=refused[0], device=refused[1])


def test_the_manual_describes_this_matrix():
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text()
    switches = {"compile": "compiling", "budget": "a budget", "lora": "a LoRA"}
    switches |= {"reuse": "step caching"}
    rows = [values for name, values in FACTORS.items() if name not in switches]
    assert f"{len(CASES)} cases" in page
    for values in (*rows, switches.values()):
        assert f"| {', '.join(values)} |" in page
