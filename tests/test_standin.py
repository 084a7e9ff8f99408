"""The stand-in device behaves like an accelerator, and catches the mistakes that it should."""

import copy

import numpy as np
import pytest
import standin
import tiny
import torch
from standin import DEVICE, SECOND, model
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from hotplate.residency.backends import best_device
from hotplate.residency.budget import Memory


@pytest.fixture(autouse=True)
def device():
    standin.reset()
    yield standin.Streaming(DEVICE)
    standin.reset()


def ones(size=4):
    return torch.ones(size, device=DEVICE)


def poisoned(tensor):
    return bool(tensor.isnan().all())


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_pipelines_equal_the_cpu(family):
    pipe = tiny.pipeline(family)
    expected = tiny.generate(pipe, steps=2)
    np.testing.assert_array_equal(tiny.generate(pipe.to(DEVICE), steps=2), expected)
    assert model.peak > model.allocated > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "config",
    ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"],
)
def test_torchao_weights_move_and_run(config, mode):
    quantization = pytest.importorskip("torchao.quantization")
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    quantization.quantize_(layer, getattr(quantization, config)())
    moved = copy.deepcopy(layer).to(DEVICE)
    assert moved.weight.qdata.device == DEVICE
    with mode():
        torch.testing.assert_close(moved(x.to(DEVICE)).cpu(), layer(x))


def test_modules_keep_their_parameters_when_moved():
    class Marked(nn.Parameter):
        pass

    layer = nn.Linear(2, 2)
    weight = layer.weight = Marked(torch.ones(2, 2))
    assert layer.to(SECOND).weight is weight
    assert weight.device == SECOND
    assert layer.cpu().weight.tolist() == [[1, 1], [1, 1]]
    assert standin.models[1].allocated == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_can_be_faked(mode):
    weight = ones((8, 8))
    with mode(), FakeTensorMode() as fake:
        x = functional.linear(torch.empty(1, 2, 8, 8, device=DEVICE), fake.from_tensor(weight))
        x = functional.conv2d(x, torch.empty(2, 2, 1, 1, device=DEVICE))
        assert functional.scaled_dot_product_attention(x, x, x).device == DEVICE
    assert model.peak == weight.nbytes


@pytest.mark.parametrize("other", ["cpu", SECOND])
@pytest.mark.parametrize("op", [torch.add, torch.matmul, lambda *pair: torch.cat(pair)])
def test_mixed_devices_are_refused(op, other):
    with pytest.raises(RuntimeError, match="same device"):
        op(ones(), torch.ones(4, device=other))


def test_scalars_indices_and_copies_may_cross_devices():
    x = torch.arange(4, device=DEVICE) * torch.tensor(3) % 4
    assert x[torch.tensor([1, 2])].to(SECOND).tolist() == [3, 2]


def test_views_of_a_byte_buffer_alias_it():
    buffer = torch.empty(32, dtype=torch.uint8, device=DEVICE)
    view = buffer[8:24].view(torch.float32).view(2, 2).permute(1, 0).detach()
    assert poisoned(view)
    assert view.data_ptr() == buffer.data_ptr() + 8
    duplicate, version = copy.deepcopy(view), view._version
    buffer.zero_()
    assert view._version == version + 1
    assert view.data.tolist() == [[0, 0], [0, 0]]
    assert poisoned(duplicate)
    model.refuse_dtype_views = True
    with pytest.raises(RuntimeError, match="cannot view"):
        buffer.view(torch.float32)


def test_memory_is_counted_until_the_last_view_dies(device):
    model.capacity, model.taken = 1000, 300
    view = ones(100)[:1]
    with pytest.raises(torch.OutOfMemoryError):
        ones(100)
    assert device.failed_allocations() == 1
    assert device.memory() == Memory(allocated=400, available=300, total=1000, peak=400)
    del view
    assert (model.allocated, model.peak) == (0, 400)
    device.reset_peak()
    assert model.peak == 0


def empty(kibibytes):
    return torch.empty(kibibytes << 10, dtype=torch.uint8, device=DEVICE)


def test_a_segment_with_a_live_tensor_in_it_cannot_be_given_back(device):
    model.capacity = 100 << 10
    model.cache_allocations(scale=1024)
    empty(80)
    assert (model.available, device.memory().available) == (20 << 10, 100 << 10)
    kept = empty(12)
    assert (device.memory().available, device.memory().fragments) == (20 << 10, 68 << 10)
    with pytest.raises(torch.OutOfMemoryError):
        empty(70)
    first, second = empty(30), empty(38)
    del first, kept, second
    assert empty(100).nbytes == model.peak


def test_a_graph_keeps_its_pool_for_as_long_as_it_lives(device):
    model.capacity = 100 << 10
    model.cache_allocations(scale=1024)
    replay, _ = device.capture(lambda: empty(60).zero_().numel())
    assert (device.memory().available, device.memory().in_graphs) == (40 << 10, 60 << 10)
    with pytest.raises(torch.OutOfMemoryError):
        empty(50)
    del replay
    assert device.memory().available == empty(100).nbytes


def test_uploads_finish_late_and_in_order(device):
    slots, source = ones((3, 4)), torch.zeros(4)
    transfers = [device.upload(slot, source) for slot in slots]
    assert poisoned(slots)
    source += 7
    transfers[1].wait()
    assert slots[:2].eq(7).all()
    assert poisoned(slots[2])
    device.synchronize()
    assert slots.eq(7).all()
    assert (model.uploads, model.uploaded_bytes, model.faults) == (3, 48, [])


def test_a_slot_that_is_reused_too_early_is_poisoned(device):
    slot = ones()
    first = device.upload(slot, torch.zeros(4))
    device.upload(slot, torch.ones(4))
    first.wait()
    assert poisoned(slot)


def test_freeing_the_target_of_an_upload_is_a_fault(device):
    device.upload(ones(), torch.zeros(4))
    assert len(model.faults) == 1


def test_pinning_is_counted_and_can_be_refused(device):
    buffer = torch.zeros(4)
    unpin = device.pin(buffer)
    assert model.pinned_bytes == 16
    assert device.pin(buffer[1:]) is None
    unpin()
    model.refuse_pin = True
    assert device.pin(buffer) is None
    assert model.pinned_bytes == 0


def test_a_graph_freezes_addresses_and_python_values(device):
    state = {"x": ones(), "scale": 2}
    calls = torch.zeros((), device=DEVICE)
    replay, (output, _) = device.capture(lambda: (state["x"] * state["scale"] + 1, calls.add_(1)))
    assert poisoned(output)
    assert calls.item() == 1  # the warm-up
    state["x"].fill_(5)
    state["scale"] = 100
    replay()
    assert (output.tolist(), calls.item()) == ([11] * 4, 2)
    assert (model.captures, model.replays, model.faults) == (1, 1, [])
    state["x"] = ones()
    replay()
    assert poisoned(output)
    assert len(model.faults) == 1


@pytest.mark.parametrize(
    "run",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.tensor([1.0], device=x.device),
    ],
)
def test_the_host_cannot_take_part_in_a_capture(device, run):
    x = ones()
    with pytest.raises(RuntimeError, match="capturing"):
        device.capture(lambda: run(x))
    run(x)


def test_a_captured_model_equals_the_eager_one(device):
    unet = tiny.pipeline("sd15").unet.to(DEVICE)
    inputs = ones((1, 4, 8, 8)), ones(1), ones((1, 3, tiny.WIDTH))
    with torch.no_grad():
        replay, output = device.capture(lambda: unet(*inputs).sample)
        inputs[0].normal_()
        replay()
        assert torch.equal(output, unet(*inputs).sample)
    assert not model.faults


@pytest.mark.parametrize("cached", [True, False])
def test_autocast_keeps_casts_of_weights_until_the_outermost_block_ends(cached):
    layer, x = nn.Linear(8, 8, bias=False).to(DEVICE), ones((1, 8))
    before = model.allocated
    with torch.no_grad(), torch.autocast(standin.TYPE, torch.bfloat16, cache_enabled=cached):
        with torch.autocast(standin.TYPE, torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
            assert functional.layer_norm(layer(x), (8,)).dtype == torch.float32
        assert model.allocated - before == cached * layer.weight.nbytes // 2
    assert model.allocated == before and layer(x).dtype == torch.float32


@pytest.mark.parametrize("cached", [True, False])
def test_a_graph_that_reads_autocasts_cache_replays_freed_memory(device, cached):
    layer, x = nn.Linear(8, 8).to(DEVICE), ones((1, 8))
    with torch.no_grad(), torch.autocast(standin.TYPE, torch.bfloat16, cache_enabled=cached):
        replay, output = device.capture(lambda: layer(x))
    replay()
    assert poisoned(output) == bool(model.faults) == cached


def test_autocast_is_traced():
    with torch.autocast(standin.TYPE, torch.bfloat16):
        graph = make_fx(lambda x: functional.linear(x, x), tracing_mode="fake")(ones((4, 4)))
    assert graph(ones((4, 4))).dtype == torch.bfloat16


def test_the_rest_of_the_process_is_undisturbed():
    from diffusers.utils.torch_utils import get_device

    assert standin.TYPE not in f"{torch.accelerator.current_accelerator()} {best_device()}"
    assert get_device() != standin.TYPE
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        x = torch.randn(2, requires_grad=True)
    x.sum().backward()
    assert make_fx(lambda x: x + 1, tracing_mode="fake")(x.grad)(x.grad).tolist() == [2, 2]
