"""Writes that fetch no weight: through its memory's owner, or by code that it is passed to."""

import contextlib
import types

import editing
import numpy as np
import pytest
import safetensors.torch
import standin
import tiny
import torch
import torch.nn.functional as F
from editing import MAPS, Shifted, accelerated, adapted, check, write
from helpers import Stack, assert_takes_effect
from torch import nn

from hotplate.weights import edits

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
place = editing.place


def from_buffer(array):
    data = bytearray(array.tobytes())
    tensor = torch.frombuffer(data, dtype=torch.float32).view(array.shape)
    return tensor, np.frombuffer(data, np.float32)


def from_file(array, path):
    np.save(path, array)
    mapped = np.load(path, mmap_mode="c")
    return torch.from_numpy(mapped), mapped


@pytest.mark.parametrize("when", ["before accelerate", "after a call"])
def test_a_write_through_the_object_that_owns_the_memory(place, when, tmp_path):
    wrappers = [
        lambda a: (torch.from_numpy(a), a),
        lambda a: (torch.from_numpy(a[:]), a),
        lambda a: (torch.from_dlpack(a), a),
        from_buffer,
        lambda a: from_file(a, tmp_path / f"{len(owners)}.npy"),
    ]
    plain, model = pair = Stack(Shifted), Stack(Shifted)
    owners = {}

    def wrapped(each, index, tensor):
        tensor, owners[each, index] = wrappers[index](tensor.numpy().copy())
        return tensor

    if when == "after a call":
        accelerated(model, **place)(MAPS)
    for each in pair:
        a, b, c = each.layers
        a.up.weight = nn.Parameter(wrapped(each, 0, a.up.weight), requires_grad=False)
        b.up.weight.data = wrapped(each, 1, b.up.weight)
        c.shift = wrapped(each, 2, c.shift)
        for index, layer in ((3, a.down), (4, each.first)):
            state = {"weight": wrapped(each, index, layer.weight)}
            layer.load_state_dict(state, strict=False, assign=True)
    del state
    if when == "before accelerate":
        accelerated(model, **place)
    for index in range(len(wrappers)):
        assert_takes_effect(lambda m: write(owners[m, index]), *pair, check)  # noqa: B023
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def assert_packed_and_never_hashed(model, run, monkeypatch):
    run()
    monkeypatch.setattr(edits, "content_hash", lambda _: pytest.fail("a weight was hashed"))
    run()
    for group in vars(model)["_hotplate"].groups.values():
        assert [t.data_ptr() for t in group.sources] == [
            t.data_ptr() for t in group.flat_buffer.tensors
        ]


LOADERS = {
    "mapped": lambda path: safetensors.torch.load_file(path / "a.safetensors"),
    "read": lambda path: safetensors.torch.load((path / "a.safetensors").read_bytes()),
    "pickled": lambda path: torch.load(path / "a.bin"),
    "pickled, mapped": lambda path: torch.load(path / "a.bin", mmap=True),
    "dropped arrays": lambda _: {
        name: torch.from_numpy(value.numpy().copy())
        for name, value in Stack(Shifted).state_dict().items()
    },
}


@pytest.mark.parametrize("loader", LOADERS)
def test_memory_that_only_a_loader_had_is_not_held(loader, tmp_path, monkeypatch):
    model = accelerated(Stack(Shifted), device=standin.DEVICE, compile=False)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "a.safetensors")
    torch.save(model.state_dict(), tmp_path / "a.bin")
    model.load_state_dict(LOADERS[loader](tmp_path), assign=True)
    assert_packed_and_never_hashed(model, lambda: model(MAPS), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"disable_mmap": True}, {"use_safetensors": False}])
def test_a_pretrained_model_is_not_held(options, tmp_path, monkeypatch):
    vae = tiny.pipeline("sd15").vae
    vae.save_pretrained(tmp_path, safe_serialization="use_safetensors" not in options)
    vae = type(vae).from_pretrained(tmp_path, **options).requires_grad_(False)
    accelerated(vae, device=standin.DEVICE, compile=False)
    assert_packed_and_never_hashed(vae, lambda: vae(torch.ones(1, 3, 16, 16)), monkeypatch)


@contextlib.contextmanager
def patched_function(_):
    def conv2d(input, weight, *args):
        weight.data[0, 0] += 0.1
        return torch.conv2d(input, weight, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "conv2d", conv2d)
        yield


@contextlib.contextmanager
def replaced_method(model):
    def _conv_forward(self, input, weight, bias):
        weight.data[0, 0] += 0.1
        return F.conv2d(input, weight, bias, padding=1)

    layer = next(m for m in model.layers[1].down.modules() if isinstance(m, nn.Conv2d))
    layer._conv_forward = types.MethodType(_conv_forward, layer)
    yield
    del layer._conv_forward


class Writing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (F.conv2d, F.linear):
            args[1].data[0, 0] += 0.1
        return func(*args, **(kwargs or {}))


@pytest.mark.quick("stand-in-True")
@pytest.mark.parametrize("lora", [False, True])
def test_a_write_by_code_that_a_layer_passes_its_weight_to(place, lora):
    plain, model = pair = [adapted(Stack(Shifted)) if lora else Stack(Shifted) for _ in range(2)]
    accelerated(model, **place)
    outputs = {}

    def run_twice(each):
        with writer(each):
            outputs[each] = [each(MAPS).cpu() for _ in range(2)]

    for writer in (patched_function, replaced_method, lambda _: Writing()):  # noqa: B007
        assert_takes_effect(run_twice, *pair, check)
        torch.testing.assert_close(outputs[model], outputs[plain])
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_patched_function_may_keep_the_weight(place, monkeypatch):
    plain, model = pair = Stack(Shifted), accelerated(Stack(Shifted), **place)
    seen, kept = [], {}

    def conv2d(input, weight, *args):
        seen.append(weight)
        return torch.conv2d(input, weight, *args)

    with monkeypatch.context() as patch:
        patch.setattr(F, "conv2d", conv2d)
        for each in pair:
            each(MAPS)
            kept[each] = seen[-1]
    assert_takes_effect(lambda m: write(kept[m].data), *pair, check)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
