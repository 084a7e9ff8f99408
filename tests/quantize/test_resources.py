"""What quantizing takes from the host and the device, and what it leaves alone."""

import copy
import gc
import os
import shutil
import threading
from types import SimpleNamespace

import diffusers
import pytest
import scaled
import standin
import tiny
import torch
from diffusers.models import attention_dispatch
from helpers import Layer, Stack, distance, output_of, python, rows
from hosts import Ram, map_from_a_file
from torch import nn

import hotplate
from hotplate.hf import calibration_samples
from hotplate.quantize import quantizer
from hotplate.residency.executor import Executor

WIDTH, DEPTH = 128, 8
X = rows(4, WIDTH)
FLOAT_BYTES = sum(weight.nbytes for weight in Stack(width=WIDTH, depth=DEPTH).parameters())


@pytest.fixture
def quantize(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration_samples, "PROMPTS", calibration_samples.PROMPTS[:1])
    monkeypatch.setattr(calibration_samples, "STEPS", 1)
    monkeypatch.setattr(quantizer, "_BACKWARD_PASSES", 1)

    def grad(outputs, *args, real=torch.autograd.grad, **kwargs):
        """The stand-in has no backward pass, and level 0 needs no ranking."""
        return real(outputs, *args, **kwargs) if outputs[0].is_cpu else None

    monkeypatch.setattr(torch.autograd, "grad", grad)

    def accelerate(model, calibrations="calibration", **options):
        wanted = hotplate.Quantize("int8", quality_level=0, cache_dir=tmp_path / calibrations)
        options = {"compile": False, "cache_dir": tmp_path / "cache"} | options
        return hotplate.accelerate(model, quantize=wanted, **options)

    return accelerate


def stack(seed=0):
    return Stack(width=WIDTH, depth=DEPTH, seed=seed)


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
@pytest.mark.parametrize("origin", ["heap", "file"])
@pytest.mark.parametrize("is_calibrated", [False, True], ids=["calibrating", "calibrated"])
def test_floats_make_way_for_what_is_made_of_them(
    device, origin, is_calibrated, quantize, monkeypatch, tmp_path
):
    expected = quantize(stack(), "calibration" if is_calibrated else "other", device=device)(X)
    ram, model = Ram(monkeypatch, FLOAT_BYTES * 6 // 5), stack()
    if origin == "heap":
        ram.holds(model.parameters())
    else:
        map_from_a_file(model, tmp_path / "checkpoint")
    assert torch.equal(quantize(model, device=device)(X).cpu(), expected.cpu())
    assert ram.peak <= ram.total and hotplate.report(model).weight_bytes < FLOAT_BYTES / 3
    if device != "cpu":
        assert hotplate.report(model).plan["Stack"].host == "pinned memory"
    torch.testing.assert_close(model.state_dict(), stack().state_dict(), rtol=0, atol=0)


def test_another_checkpoints_weights_do_not_fill_the_heap(quantize, monkeypatch, tmp_path):
    expected = quantize(stack(seed=1))(X)
    ram = Ram(monkeypatch, FLOAT_BYTES // 4)
    model = quantize(map_from_a_file(stack(), tmp_path / "checkpoint"))
    model(X)
    model.load_state_dict(stack(seed=1).state_dict())
    assert torch.equal(model(X), expected) and ram.peak <= ram.total


def test_dropping_a_quantized_model_frees_the_device_without_a_collection(quantize):
    model = quantize(stack(), device=standin.DEVICE)
    model(X)
    gc.collect()
    gc.disable()
    try:
        model(X)
        del model
        assert (standin.model.allocated, standin.model.pinned_bytes) == (0, 0)
    finally:
        gc.enable()


def test_what_cannot_fit_is_refused_before_calibrating(quantize, monkeypatch, tmp_path):
    ram, model, calls = Ram(monkeypatch, FLOAT_BYTES // 8), quantize(stack()), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(
        Layer, "forward", lambda *a, run=Layer.forward: calls.append(a[1]) or run(*a)
    )
    with pytest.raises(hotplate.BudgetError, match=r"quantizing Stack needs .* RAM can spare"):
        model(X)
    assert not calls and not list(tmp_path.glob("calibration/*"))
    ram.total = FLOAT_BYTES
    model(X)
    assert hotplate.report(model).quantized


def test_a_disk_that_fills_halfway_leaves_a_float_model(quantize, monkeypatch):
    expected, model = quantize(stack())(X), quantize(stack())
    Ram(monkeypatch, 0)
    outcomes = iter(range(5))

    def fills(*args, reserve=os.posix_fallocate):
        if next(outcomes, None) is None:
            raise OSError(28, "No space left on device")
        reserve(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fills)
        with pytest.raises(hotplate.BudgetError, match="free some disk space"):
            model(X)
    assert hotplate.report(model).weight_bytes >= FLOAT_BYTES
    assert torch.equal(model(X), expected)


@pytest.mark.slow
def test_flux_is_quantized_on_a_host_of_32_gb(quantize, monkeypatch, tmp_path):
    scaled.use_card(monkeypatch, 24)
    ram, pipe = Ram(monkeypatch, 32 * 10**9 // scaled.SCALE), scaled.pipeline("flux")
    expected = scaled.generate(pipe, steps=1)
    for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
        map_from_a_file(getattr(pipe, name), tmp_path / name)
    quantize(pipe, device=standin.DEVICE)
    assert 0 < distance(scaled.generate(pipe, steps=1), expected) < 0.02
    placement = hotplate.report(pipe).plan["transformer"]
    assert placement.weight_bytes < 13 * scaled.GIB and placement.host == "pinned memory"
    assert ram.peak < 0.9 * ram.total


@pytest.mark.parametrize(("blocks", "slots"), [(5, [2]), (3.2, [2, 1])])
def test_a_tight_card_has_two_slots_unless_it_runs_out(blocks, slots, quantize, monkeypatch):
    standin.model.capacity, seen = int(blocks * FLOAT_BYTES / DEPTH), []
    follow = Executor.follow
    monkeypatch.setattr(Executor, "follow", lambda *a: seen.append(a[1].slots) or follow(*a))
    quantize(stack(), device=standin.DEVICE)(X)
    assert list(dict.fromkeys(filter(None, seen))) == slots


@pytest.mark.slow
def test_a_backward_pass_through_two_slots_measures_what_a_cpu_does(tmp_path):
    script = """
        import sys, hotplate, standin, torch
        from helpers import Stack, rows
        from hotplate.quantize.formats import int8
        # Autograd wants a named backend, and a name stays for the rest of the process.
        torch.utils.rename_privateuse1_backend(standin.TYPE)
        int8.has_int8_instructions = lambda: False
        errors = []
        for device, memory in (("cpu", None), (standin.DEVICE, "900KiB")):
            wanted = hotplate.Quantize(cache_dir=f"{sys.argv[1]}/{bool(memory)}")
            options = dict(quantize=wanted, device=device, memory=memory, compile=False)
            (model := hotplate.accelerate(Stack(width=128, depth=8), **options))(rows(4, 128))
            errors.append([x.error for x in hotplate.report(model).calibration["Stack"].layers])
        torch.testing.assert_close(*errors, rtol=1e-2, atol=0)
        print(min(errors[1]) > 0, standin.model.faults)
    """
    assert output_of(python(script, tmp_path)) == "True []"


class Noisy(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.dropout, self.norm = nn.Dropout(0.1), nn.BatchNorm1d(5)

    def forward(self, x, generator):
        noise = torch.randn(x.shape, generator=generator) + torch.rand_like(x) + x.clone().normal_()
        return super().forward(self.dropout(self.norm(x))) + 0.1 * noise


def test_calibration_draws_from_no_generator_and_trains_nothing(quantize):
    plain = Stack(Noisy).train()
    states = []
    for model in (plain, quantize(copy.deepcopy(plain))):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            output = model(rows(), generator := torch.Generator().manual_seed(2))
            norm = model.layers[0].norm.state_dict()
            states.append((output, generator.get_state(), torch.get_rng_state(), norm))
    assert 0 < hotplate.report(model).calibration["Stack"].error < 0.02
    torch.testing.assert_close(*states, rtol=0, atol=0.05)


class Controller:
    def __init__(self):
        self.calls, self.seen = 0, {"sums": []}


class Controlled(Layer):
    def forward(self, x):
        self.controller.calls += 1
        self.controller.seen["sums"].append(float(x.detach().sum()))
        return super().forward(x) + (self.controller.calls == 2)


def test_a_models_own_counts_do_not_include_calibration(quantize):
    model, controller = Stack(Controlled), Controller()
    for layer in model.layers:
        layer.controller = controller
    plain = copy.deepcopy(model)
    torch.testing.assert_close(quantize(model)(rows()), plain(rows()), rtol=0, atol=0.05)
    assert (controller.calls, len(controller.seen["sums"])) == (3, 3)
    assert hotplate.report(model).quantized


@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
def test_other_threads_keep_their_hooks_backend_and_random_numbers(quantize, monkeypatch):
    pipe, hooked, seen = tiny.pipeline("flux"), [], []
    pipe.scheduler.register_to_config(stochastic_sampling=True)  # from the default generator
    registry = attention_dispatch._AttentionBackendRegistry
    forward = diffusers.FluxTransformer2DModel.forward

    def look():
        nn.Identity()(None)
        seen.append((registry._active_backend, torch.rand(()).item()))

    def watched(*args, **kwargs):
        (other := threading.Thread(target=look)).start()
        other.join()
        return forward(*args, **kwargs)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "forward", watched)
    monkeypatch.setattr(registry, "_active_backend", attention_dispatch.AttentionBackendName.FLEX)
    quantize(pipe).text_encoder.register_forward_pre_hook(stop)  # the call itself begins there
    hook = nn.modules.module.register_module_forward_hook(lambda m, *_: hooked.append(type(m)))
    with torch.random.fork_rng(devices=[]), hook, pytest.raises(KeyboardInterrupt):
        torch.manual_seed(3)
        tiny.generate(pipe, height=32, width=32)
    generator = torch.Generator().manual_seed(3)
    assert seen == [("flex", torch.rand((), generator=generator).item()) for _ in seen]
    assert hooked == [nn.Identity] * len(seen) and len(seen) > 2


@pytest.mark.filterwarnings("error::hotplate.HotplateWarning")
@pytest.mark.slow
def test_a_vae_that_calibration_calls_stays_compiled(quantize):
    pipe = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(tiny.pipeline("sd15"))
    quantize(pipe, compile=True)("a", torch.rand(1, 3, 32, 32), num_inference_steps=2)
    assert hotplate.report(pipe).quantized and not hotplate.report(pipe).eager_blocks
