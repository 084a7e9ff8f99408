"""Running under `memory=`, and on a device that is simply too small."""

import gc
import os
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import (
    Convolutional,
    Layer,
    Stack,
    assert_same_image,
    assert_same_output,
    distance,
    model_pair,
    rows,
)
from standin import DEVICE, model

import hotplate
from hotplate.hf import pipeline_state
from hotplate.weights import host


def suggestion(error):
    return re.search(r"at least memory='(.*?)'", str(error.value))[1]


@pytest.mark.quick("flux-cpu-compiled", "flux-privateuseone:0-compiled")
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
@pytest.mark.parametrize("family", ["sdxl", "flux", "sd3"])
def test_streamed_output_is_bit_identical(family, device, compiled):
    call = {"height": 32, "width": 32}
    pipe = hotplate.accelerate(tiny.pipeline(family), device=device, compile=compiled)
    resident = tiny.generate(pipe, **call)
    hotplate.accelerate(pipe, memory="2.5MiB" if family != "sdxl" else "4MiB")
    model.peak = model.allocated
    for _ in range(2):
        assert np.array_equal(tiny.generate(pipe, **call), resident)
    report = hotplate.report(pipe)
    denoiser = report.plan["unet" if family == "sdxl" else "transformer"]
    assert report.streamed_bytes_per_step == denoiser.streamed_bytes > 0
    assert denoiser.host == ("file" if device == "cpu" else "pinned memory")
    assert model.peak <= report.memory
    assert "blocks streamed" in str(report)


@pytest.mark.slow
@pytest.mark.native
def test_streamed_native_programs_are_bit_identical():
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"))
    resident = tiny.generate(pipe)
    streamed = hotplate.accelerate(tiny.pipeline("sdxl"), memory="3MiB")
    for _ in range(2):
        assert np.array_equal(tiny.generate(streamed), resident)
    report = hotplate.report(streamed)
    assert report.programs_built == 0 and 0 < report.peak_device_bytes <= 3 << 20


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_smallest_budget_that_a_message_names_works(family):
    call = {"prompt": ["a", "b c"], "height": 96, "width": 96}
    pipe = hotplate.accelerate(tiny.pipeline(family), device=DEVICE, compile=False, memory="64KiB")
    with pytest.raises(hotplate.BudgetError) as error:
        tiny.generate(pipe, **call)
    hotplate.accelerate(pipe, memory=suggestion(error))
    model.peak = model.allocated
    with warnings.catch_warnings(action="ignore"):
        assert np.isfinite(tiny.generate(pipe, **call)).all()
    assert model.peak <= hotplate.report(pipe).memory
    hotplate.accelerate(pipe, memory=int(0.9 * error.value.needed))
    with pytest.raises(hotplate.BudgetError):
        tiny.generate(pipe, **call)


@pytest.mark.slow
def test_on_a_cpu_too_small_a_budget_is_refused_at_once():
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    with pytest.raises(hotplate.BudgetError) as error:
        hotplate.accelerate(pipe, memory="64KiB")
    assert type(pipe) is type(plain)
    assert_same_image(plain, hotplate.accelerate(pipe, memory=suggestion(error)))
    with pytest.raises(hotplate.BudgetError):
        hotplate.accelerate(pipe, memory=error.value.needed - 1)


def test_the_vae_is_tiled_only_when_nothing_else_helps():
    call = {"height": 192, "width": 192, "steps": 1}
    plain = tiny.pipeline("flux")
    pipe = hotplate.accelerate(tiny.pipeline("flux"), device=DEVICE, compile=False, memory="24MiB")
    assert np.array_equal(tiny.generate(pipe, **call), whole := tiny.generate(plain, **call))
    plain.vae.enable_tiling()
    tiled = tiny.generate(plain, **call)
    assert distance(tiled, whole) > 0
    for memory in ("5MiB", "8MiB"):
        hotplate.accelerate(pipe, memory=memory)
        model.peak = model.allocated
        with warnings.catch_warnings(record=True, action="always") as warned:
            assert np.array_equal(tiny.generate(pipe, **call), tiled)
        assert any("in tiles" in str(w.message) for w in warned) == (memory == "5MiB")
        assert any("vae decodes in tiles" in note for note in hotplate.report(pipe).notes)
        assert model.peak <= hotplate.report(pipe).memory
    assert not pipe.vae.use_tiling
    hotplate.accelerate(pipe, memory=None)
    assert np.array_equal(tiny.generate(pipe, **call), whole)
    assert hotplate.report(pipe).notes == []


@pytest.mark.slow
def test_by_default_a_model_that_is_too_large_just_runs():
    model.capacity = 6 << 20
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), device=DEVICE)
    assert_same_image(tiny.pipeline("sdxl"), pipe)
    assert hotplate.report(pipe).streamed_bytes_per_step and not model.failed_allocations


def test_a_share_is_of_the_total_and_the_last_value_holds():
    first = hotplate.accelerate(Stack(), device=DEVICE, memory="25%")
    assert hotplate.report(first).memory == model.capacity // 4
    hotplate.accelerate(Stack(), device=DEVICE)
    assert hotplate.report(first).memory == model.capacity // 4
    hotplate.accelerate(Stack(), device=DEVICE, memory="7.5 gb")
    assert hotplate.report(first).memory == 7_500_000_000


def test_the_users_own_tensors_count_against_the_budget():
    plain, fast = model_pair(Stack(width=64, depth=8), device=DEVICE, memory="1MiB")
    ballast = torch.empty(700 << 10, dtype=torch.uint8, device=DEVICE)
    assert_same_output(plain, fast, rows(2, 64))
    assert ballast.nbytes < model.peak <= 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("when", ["between components", "inside a step"])
def test_another_process_takes_memory(when):
    model.capacity = 64 << 20
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), device=DEVICE)
    expected = tiny.generate(pipe)
    pipe.to("cpu")

    spare = 5 << 20 if when == "between components" else 0

    def take(*_):
        model.taken = model.taken or model.capacity - model.allocated - spare

    module = pipe.text_encoder_2 if when == "between components" else pipe.unet.mid_block
    module.register_forward_hook(take)
    assert np.array_equal(tiny.generate(pipe), expected)
    assert model.taken > 40 << 20


def test_a_device_with_no_room_at_all_says_so():
    _, fast = model_pair(Stack(), device=DEVICE)
    model.taken = model.capacity - 1000
    with pytest.raises(hotplate.BudgetError, match="too little free memory"):
        fast(rows())


class Unpredictable(Layer):
    def forward(self, x):
        repeats = 200 if x.abs().sum() > 0 else 1
        return super().forward(x).repeat(repeats, 1).mean(0, keepdim=True) + x


@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
def test_activations_that_cannot_be_estimated_are_measured():
    plain, fast = model_pair(
        Stack(Unpredictable, width=64, depth=12), device=DEVICE, memory="800KiB"
    )
    streamed = []
    for _ in range(3):
        assert_same_output(plain, fast, rows(4, 64))
        streamed.append(hotplate.report(fast).streamed_bytes_per_step)
        assert model.peak <= 800 << 10
    assert streamed[0] > streamed[1] == streamed[2] > 0


def test_short_of_ram_weights_stream_from_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "ram", lambda: (1 << 20, 16 << 30))
    options = {"device": DEVICE, "memory": "4MiB", "compile": False, "cache_dir": tmp_path}
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), **options)
    assert_same_image(tiny.pipeline("sdxl"), pipe, height=32, width=32)
    assert (hotplate.report(pipe).plan["unet"].host, model.pinned_bytes) == ("file", 0)
    assert [entry.name for entry in tmp_path.iterdir()] == ["estimates"]


def test_a_full_disk_loses_nothing(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    plain, fast = model_pair(Stack(), memory="11KiB")
    with monkeypatch.context() as patch:
        patch.setattr("os.posix_fallocate", full)
        with pytest.raises(hotplate.BudgetError, match="free some disk space"):
            fast(rows())
    assert_same_output(plain, fast)


def test_refused_pinning_only_slows_copies():
    model.refuse_pin = True
    plain, fast = model_pair(Stack(), device=DEVICE)
    assert_same_output(plain, fast)
    assert "could not be pinned" in hotplate.report(fast).notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_call_after_a_failure_in_a_middle_block_is_right(error):
    def fail(*_):
        raise error

    pipe = hotplate.accelerate(tiny.pipeline("flux"), device=DEVICE, memory="2.5MiB")
    expected = tiny.generate(pipe, height=32, width=32)
    with pipe.transformer.transformer_blocks[1].register_forward_hook(fail), pytest.raises(error):
        tiny.generate(pipe, height=32, width=32)
    assert all(weight.is_cpu for weight in pipe.transformer.parameters())
    assert np.array_equal(tiny.generate(pipe, height=32, width=32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "24KiB"])
def test_an_interrupt_at_any_line_leaves_the_next_call_right(memory):
    plain, fast = model_pair(Stack(Convolutional, depth=12), device=DEVICE, memory=memory)
    inputs = rows(1, 4, 3, 16)
    fast(inputs)
    sources = list(fast.parameters())

    def call_interrupted_at(line):
        remaining = line

        def tracer(frame, event, arg):
            nonlocal remaining
            if "/hotplate/" not in frame.f_code.co_filename or frame.f_code.co_name == "__del__":
                return None
            remaining -= event == "line"
            if remaining == 0:
                raise KeyboardInterrupt
            return tracer

        fast.to("cpu")
        sys.settrace(tracer)
        try:
            fast(inputs)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return line - remaining

    lines = call_interrupted_at(10**9)
    with ThreadPoolExecutor(1) as other_thread:
        for line in [*range(1, lines, 37), *range(lines - 120, lines)]:
            call_interrupted_at(line)
            other_thread.submit(assert_same_output, plain, fast, inputs).result(timeout=30)
            assert all(a is b for a, b in zip(fast.parameters(), sources, strict=True)), line


@pytest.mark.slow
def test_threads_get_what_they_would_get_one_by_one():
    options = {"device": DEVICE, "memory": "8MiB"}
    pipes = [hotplate.accelerate(tiny.pipeline("sdxl", seed), **options) for seed in range(2)]
    pipes[1].scheduler, pipes[1].vae = pipes[0].scheduler, pipes[0].vae
    barrier = threading.Barrier(4)

    def generate(job):
        return tiny.generate(pipes[job % 2], seed=job, steps=2 + job % 3, height=32, width=32)

    def together(job):
        barrier.wait()
        return generate(job)

    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(together, range(8)))
    assert all(np.array_equal(image, generate(job)) for job, image in enumerate(images))
    assert standin.model.peak <= 8 << 20


def test_a_failure_while_fp16_sdxl_decodes_leaves_the_vae_in_fp16():
    pipe = tiny.pipeline("sdxl", dtype=torch.float16)
    hotplate.accelerate(pipe, device=DEVICE, compile=False)
    with pipe.vae.decoder.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        tiny.generate(pipe, steps=1)
    assert pipe.vae.dtype == torch.float16


def test_encoding_a_prompt_on_its_own_stays_within_the_budget():
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), device=DEVICE, memory="600KiB")
    assert not pipe.encode_prompt("a fox")[0].requires_grad
    assert model.peak <= 600 << 10
    pipe.text_encoder.train()
    with pytest.warns(hotplate.HotplateWarning, match="gradients"):
        assert pipe.encode_prompt("a fox")[0].requires_grad


def test_another_process_takes_all_that_is_free_between_calls():
    model.capacity = 64 << 20
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), device=DEVICE, compile=False)
    expected = tiny.generate(pipe)
    model.taken = model.available
    assert np.array_equal(tiny.generate(pipe), expected)


def with_controlnet(**options):
    base = tiny.pipeline("sd15")
    derive = diffusers.StableDiffusionControlNetPipeline.from_pipe
    pipe = derive(base, controlnet=tiny.controlnet(base))
    pipe.set_progress_bar_config(disable=True)
    return hotplate.accelerate(pipe, device=DEVICE, compile=False, **options)


@pytest.mark.slow
def test_a_controlnet_and_its_unet_share_the_budget():
    pipe, uploads = with_controlnet(memory="8MiB"), []
    callback = lambda pipe, step, t, tensors: uploads.append(model.uploaded_bytes) or tensors  # noqa: E731
    call = {"image": torch.rand(1, 3, 32, 32), "height": 32, "width": 32}
    tiny.generate(pipe, steps=6, callback_on_step_end=callback, **call)
    assert uploads[-1] - uploads[-2] == hotplate.report(pipe).streamed_bytes_per_step > 0
    assert model.peak <= 8 << 20


@pytest.mark.slow
def test_images_that_a_pipeline_prepares_fit_in_the_budget():
    filler = hotplate.accelerate(Stack(width=256, depth=60), device=DEVICE, compile=False)
    pipe = with_controlnet(memory="64MiB")
    filler(rows(1, 256))
    model.peak = 0
    call = {"image": torch.rand(1, 3, 256, 256), "height": 256, "width": 256, "steps": 1}
    tiny.generate(pipe, num_images_per_prompt=2, output_type="latent", **call)
    assert 50 << 20 < hotplate.report(pipe).peak_device_bytes == model.peak <= 64 << 20


def test_layerwise_casting_stays_within_the_budget():
    plain, fast = model_pair(
        Stack(width=128, depth=12), device=DEVICE, memory="900KiB", compile=False
    )
    for each in (plain, fast):
        diffusers.hooks.apply_layerwise_casting(each, torch.float8_e5m2, torch.float32)
    for _ in range(2):
        assert_same_output(plain, fast, rows(2, 128))
    assert model.peak <= 900 << 10 and model.downloaded_bytes < 10_000


def sharing_components_on_two_devices():
    first = hotplate.accelerate(tiny.pipeline("sd15"), device=DEVICE, compile=False)
    second = tiny.pipeline("sd15", 1)
    second.vae, second.text_encoder = first.vae, first.text_encoder
    return first, hotplate.accelerate(second, device=standin.SECOND)


def test_a_call_waits_for_the_device_that_has_its_shared_components(monkeypatch):
    first, second = sharing_components_on_two_devices()
    call = {"steps": 1, "height": 32, "width": 32}
    expected, images = tiny.generate(second, **call), []
    other = threading.Thread(target=lambda: images.append(tiny.generate(second, **call)))
    other.daemon = True
    homes, call_scope = [], pipeline_state.call_scope

    def start_the_other(*args):
        """The first call has just moved its components, and has not begun to use them."""
        monkeypatch.setattr(pipeline_state, "call_scope", call_scope)
        other.start()
        other.join(1)
        homes.append(vars(first.vae)["_hotplate"].device)
        return call_scope(*args)

    monkeypatch.setattr(pipeline_state, "call_scope", start_the_other)
    tiny.generate(first, **call)
    other.join(60)
    assert homes == [DEVICE] and np.array_equal(images[0], expected)


@pytest.mark.slow
def test_pipelines_on_two_devices_share_a_component_across_threads():
    pipes = sharing_components_on_two_devices()
    generate = lambda job: tiny.generate(pipes[job % 2], steps=1, height=32, width=32)  # noqa: E731
    with ThreadPool(2) as pool:  # of daemons, so that a deadlock fails the test and does not hang
        images = pool.map_async(generate, range(8), chunksize=1).get(timeout=60)
    assert all(np.array_equal(image, generate(job)) for job, image in enumerate(images))


def test_a_forked_process_that_drops_a_model_leaves_its_weights_alone():
    plain, fast = model_pair(Stack(), memory="11KiB", compile=False)
    fast(rows())
    if (child := os.fork()) == 0:
        gc.disable()  # other tests' garbage is not the child's to clean up
        del fast
        os._exit(0)
    os.waitpid(child, 0)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())


def test_the_file_does_not_grow_with_replaced_weights():
    fast = hotplate.accelerate(Stack(width=512), memory="6MiB", compile=False)
    for _ in range(10):
        for weight in fast.parameters():
            weight.data = weight.data + 1e-3
        fast(rows(1, 512))
    (file,) = {
        group.flat_buffer.region.mapping for group in vars(fast)["_hotplate"].groups.values()
    }
    used = os.fstat(vars(fast)["_hotplate"].resources.host._spill._file.descriptor).st_blocks * 512
    assert used < 1.5 * hotplate.report(fast).weight_bytes < len(file)


def test_a_cpus_budget_is_not_judged_by_the_accelerator_that_is_left():
    with pytest.raises(hotplate.BudgetError) as error:
        hotplate.accelerate(tiny.pipeline("sd15"), memory="64KiB")
    pipe = hotplate.accelerate(tiny.pipeline("sd15").to(DEVICE))
    hotplate.accelerate(pipe, device="cpu", memory=error.value.needed, compile=False)
    assert_same_image(tiny.pipeline("sd15"), pipe, height=32, width=32, steps=1)
