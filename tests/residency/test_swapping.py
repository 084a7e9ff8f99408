"""Several checkpoints under one set of programs and one budget."""

import gc
import random
import weakref

import numpy as np
import psutil
import pytest
import standin
import tiny
import torch
from helpers import Stack, assert_same_image, distance, pipelines, rows
from standin import DEVICE, model

import hotplate


def on_device(target):
    return sum(placement.device_bytes for placement in hotplate.report(target).plan.values())


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def compiled(request):
    return request.param


@pytest.mark.slow
def test_the_loop_as_people_write_it(compiled):
    pairs = [pipelines("sdxl", seed, device=DEVICE, compile=compiled) for seed in range(3)]
    expected = [tiny.generate(plain, steps=2) for plain, _ in pairs]
    images = {}
    for index in [0, 1, 2, *random.Random(0).choices(range(3), k=5)]:
        pipe = pairs[index][1].to(DEVICE)
        image = tiny.generate(pipe, steps=2)
        pipe.to("cpu")
        assert distance(image, expected[index]) < 1e-5
        assert np.array_equal(images.setdefault(index, image), image)
        assert model.allocated < 10_000  # the scheduler's tables
    assert [hotplate.report(pipe).programs_built for _, pipe in pairs[1:]] == [0, 0]
    assert model.downloaded_bytes < 1 << 20  # images, and never a weight


def test_what_fits_stays_and_the_least_recently_used_leaves(compiled):
    models = [Stack(seed=seed, width=64, depth=8) for seed in range(3)]
    expected = [each(rows(2, 64)) for each in models]
    for each in models:
        hotplate.accelerate(each, device=DEVICE, compile=compiled)
    size = hotplate.report(models[0]).weight_bytes
    budget = int(2.2 * size)
    hotplate.accelerate(models[0], memory=budget)

    def uploaded_by(index):
        before = model.uploaded_bytes
        torch.testing.assert_close(models[index](rows(2, 64)).cpu(), expected[index])
        return model.uploaded_bytes - before

    assert [uploaded_by(index) for index in (0, 1, 0, 1, 0)] == [size, size, 0, 0, 0]
    assert uploaded_by(2) == size
    assert on_device(models[0]) == size and on_device(models[1]) < size / 4
    assert uploaded_by(0) == 0
    assert model.peak <= budget


def test_weights_may_be_edited_as_soon_as_a_call_returns():
    stack = hotplate.accelerate(Stack(), device=DEVICE)
    stack(rows())
    assert model.finished_uploads == model.uploads > 0


@pytest.mark.slow
def test_a_shared_component_is_stored_once_and_survives_parking():
    plain, first = pipelines("sdxl", device=DEVICE, compile=False)
    other_plain, second = tiny.pipeline("sdxl", 1), tiny.pipeline("sdxl", 1)
    other_plain.vae, second.vae, second.scheduler = plain.vae, first.vae, first.scheduler
    hotplate.accelerate(second)
    assert_same_image(plain, first)
    assert_same_image(other_plain, second)
    vae = hotplate.report(first).plan["vae"].device_bytes
    assert model.allocated < on_device(first) + on_device(second) - vae + 10_000

    first.to("cpu")
    uploaded = model.uploaded_bytes
    assert_same_image(other_plain, second)
    assert (model.uploaded_bytes, on_device(first)) == (uploaded, vae)
    second.to("cpu")
    assert on_device(first) == 0


@pytest.mark.slow
def test_weights_on_the_device_are_used_in_place_until_they_must_leave():
    plain, pipe = tiny.pipeline("sdxl"), tiny.pipeline("sdxl").to(DEVICE)
    hotplate.accelerate(pipe)
    image = tiny.generate(pipe)
    assert (pipe.device, model.uploaded_bytes) == (DEVICE, 0)
    pipe.to("cpu")
    assert model.allocated < 10_000
    assert np.array_equal(tiny.generate(pipe), image)
    torch.testing.assert_close(pipe.unet.state_dict(), plain.unet.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_parameters_alias_the_pinned_pack():
    _, pipe = pipelines("flux", device=DEVICE)
    before = list(pipe.transformer.parameters())
    tiny.generate(pipe)
    assert all(a is b for a, b in zip(before, pipe.transformer.parameters(), strict=True))
    assert all(any(p.data_ptr() in span for span in model._pinned) for p in before)
    assert model.pinned_bytes < 1.1 * hotplate.report(pipe).weight_bytes


def test_tied_embeddings_stay_tied(monkeypatch):
    monkeypatch.setattr("hotplate.runtime.partition.LARGE_LAYER_BYTES", 1024)
    plain, pipe = pipelines("flux", device=DEVICE)
    assert_same_image(plain, pipe)
    t5 = pipe.text_encoder_2
    assert t5.shared.weight is t5.encoder.embed_tokens.weight


@pytest.mark.parametrize("shared", ["tensor", "layer", "block"])
def test_a_part_that_two_models_share(shared):
    def pair():
        first, second = Stack(), Stack(seed=1)
        if shared == "tensor":
            second.layers[1].up.weight = first.layers[0].up.weight
        elif shared == "layer":
            second.layers[1].up = first.layers[0].up
        else:
            second.layers[1] = first.layers[0]
        return first, second

    plain, fast = pair(), [hotplate.accelerate(each, device=DEVICE) for each in pair()]
    for _ in range(2):
        for _ in range(4):
            uploads = model.uploads
            for one, other in zip(plain, fast, strict=True):
                torch.testing.assert_close(other(rows()).cpu(), one(rows()))
        assert model.uploads == uploads
        for first in (plain[0], fast[0]):
            first.layers[0].up.weight.data[0] += 1
    fast.pop(0)
    del first
    torch.testing.assert_close(fast[0](rows()).cpu(), plain[1](rows()))


@pytest.mark.slow
def test_upcasting_the_vae_of_fp16_sdxl_copies_once():
    plain = tiny.pipeline("sdxl", dtype=torch.float16)
    pipe = tiny.pipeline("sdxl", dtype=torch.float16)
    hotplate.accelerate(pipe, device=DEVICE, compile=False)
    for _ in range(3):
        uploads = model.uploads
        assert np.array_equal(tiny.generate(pipe, steps=1), tiny.generate(plain, steps=1))
    assert (model.uploads, pipe.vae.dtype) == (uploads, torch.float16)
    for each in (plain, pipe):
        each.vae.decoder.conv_out.bias.data += 0.25
    assert np.array_equal(tiny.generate(pipe, steps=1), tiny.generate(plain, steps=1))


def test_dropping_a_pipeline_frees_it_without_a_collection():
    _, pipe = pipelines("sdxl", device=DEVICE)
    tiny.generate(pipe)
    gc.collect()
    gc.disable()
    try:
        tiny.generate(pipe, steps=5)
        unet = weakref.ref(pipe.unet)
        del pipe
        assert (unet(), model.allocated, model.pinned_bytes) == (None, 0, 0)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"device": DEVICE}, {"memory": "11KiB"}], ids=["device", "file"]
)
def test_objects_and_files_level_off(options):
    def counts():
        gc.collect()
        return len(gc.get_objects()), psutil.Process().num_fds()

    kept = hotplate.accelerate(Stack(), **options)
    readings = []
    for seed in range(60):
        hotplate.accelerate(Stack(seed=seed), **options)(rows())
        kept(rows())
        kept.to("cpu")
        if seed in (19, 59):
            readings.append(counts())
    assert readings[1][0] - readings[0][0] < 100 and readings[1][1] == readings[0][1]
    assert standin.model.allocated == 0
