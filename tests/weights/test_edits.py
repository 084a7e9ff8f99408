"""The user's weights stay theirs: every way to read or write them works as in plain torch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import editing
import numpy as np
import pytest
import standin
import tiny
import torch
from diffusers.hooks import apply_layerwise_casting
from editing import MAPS, Shifted, accelerated, adapted, check, write
from helpers import (
    Convolutional,
    Stack,
    assert_same_image,
    assert_same_output,
    assert_takes_effect,
    model_pair,
    pipelines,
    rows,
)
from torch import nn
from torch.utils import dlpack

import hotplate
from hotplate.hf.casts import Casts
from hotplate.hf.pipeline_state import models_of
from hotplate.runtime import held_weights
from hotplate.weights import edits

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
place = editing.place

SMALL = {"height": 32, "width": 32, "steps": 2}


def stacks(place):
    return Stack(Shifted), accelerated(Stack(Shifted), **place)


def on_storage(storage):
    return torch.empty(0).set_(storage)


def rebound(weight):
    other = torch.empty(0)
    other.data = weight
    return other


# What to keep of a weight, and how to get from that to something that can be written.
ALIASES = {
    "itself": (lambda w: w, lambda w: w.data),
    "data": (lambda w: w.data, None),
    "detached": (lambda w: w.detach(), lambda w: w.data),
    "view": (lambda w: w[1:], lambda view: view.data),
    "numpy": (lambda w: w.detach().numpy(), None),
    "__array__": (np.asarray, None),
    "dlpack": (torch.from_dlpack, None),
    "capsule": (lambda w: dlpack.from_dlpack(dlpack.to_dlpack(w)), None),
    "storage": (lambda w: w.untyped_storage(), on_storage),
    "another's data": (rebound, None),
}
FETCHES = [
    lambda m: m.layers[1].down.weight,
    lambda m: m.layers[2].shift,
    lambda m: m.state_dict()["layers.0.down.weight"],
    lambda m: list(m.parameters())[-2],
    lambda m: dict(m.layers[1].down._parameters)["bias"],
]


def test_a_write_through_a_passing_alias(place):
    plain, model = stacks(place)
    for _ in range(3):  # long enough for a graph to be captured
        model(MAPS)
    for index, (kept, opened) in enumerate(ALIASES.values()):
        fetch = FETCHES[index % len(FETCHES)]
        assert_takes_effect(lambda m: write(kept(fetch(m)), opened), plain, model, check)  # noqa: B023


@pytest.mark.parametrize("taken", ["before accelerate", "after a call", "in inference mode"])
def test_a_write_through_a_lasting_alias(place, taken):
    def aliases_of(model):
        weights = [weight for weight in model.parameters() if weight.ndim > 1]
        weights += [*model.buffers(), *(layer.down.bias for layer in model.layers)]
        return [kept(weight) for (kept, _), weight in zip(ALIASES.values(), weights, strict=False)]

    with torch.inference_mode(taken == "in inference mode"), torch.no_grad():
        plain, model = pair = Stack(Shifted), Stack(Shifted)
        if taken == "after a call":
            accelerated(model, **place)(MAPS)
        aliases = {each: aliases_of(each) for each in pair}
        if taken != "after a call":
            accelerated(model, **place)
        for index, (_, opened) in enumerate(ALIASES.values()):
            assert_takes_effect(lambda m: write(aliases[m][index], opened), *pair, check)  # noqa: B023
        aliases.clear()
        assert_takes_effect(lambda m: write(m.first.weight.data), plain, model, check)
        other = Stack(Shifted, seed=1).state_dict()
        assert_takes_effect(lambda m: m.load_state_dict(other), plain, model, check)


def test_weights_stay_the_same_objects_in_inference_mode():
    with torch.inference_mode():
        plain, model = model_pair(Stack(), device=standin.DEVICE)
        weights = {each: each.layers[0].up.weight for each in (plain, model)}
        assert_takes_effect(lambda m: weights[m].mul_(2), plain, model, assert_same_output)
    assert model.layers[0].up.weight is weights[model]


def test_a_weight_that_is_tied_to_anothers_transpose_stays_so():
    def build():
        model = Stack()
        layer = model.layers[0]
        layer.down.weight = nn.Parameter(layer.up.weight.t(), requires_grad=False)
        return model

    model = hotplate.accelerate(build(), device=standin.DEVICE, compile=False)
    assert_takes_effect(lambda m: m.layers[0].up.weight.mul_(2), build(), model, assert_same_output)


def test_an_alias_on_the_device_outlasts_eviction():
    plain, model = model_pair(Stack(), device=standin.DEVICE, compile=False)
    nn.Module.to(model, standin.DEVICE)
    aliases = {each: each.layers[0].up.weight.data for each in (plain, model)}
    for _ in range(2):
        assert_takes_effect(lambda m: aliases[m].mul_(2), plain, model, assert_same_output)
        model.to("cpu")
    assert model.layers[1].up.weight.is_cpu


def test_a_kept_cast_neither_revives_an_alias_nor_misses_a_write():
    plain, model = pair = Stack().half(), Stack().half()
    casts, aliases = Casts(), [each.first.weight.data for each in pair]

    def cast(*dtypes):
        for dtype in dtypes:
            plain.to(dtype)
            casts.cast(model, dtype, keep=True)

    cast(torch.float32, torch.float16)
    while aliases:
        write(aliases.pop())
    for then, last in ((torch.float16, torch.float32), (torch.float32, torch.float16)):
        cast(torch.float32, torch.float16, then)
        for each in pair:
            write(each.first.weight.data)
        cast(last)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_kept_cast_returns_under_another_default_device():
    model, casts = Stack().half(), Casts()
    address = model.first.weight.data_ptr()
    with torch.device("meta"):
        for dtype in (torch.float32, torch.float16):
            casts.cast(model, dtype, keep=True)
    assert model.first.weight.data_ptr() == address


def test_torchs_classes_and_autograd_are_left_alone():
    _, model = model_pair(Stack().requires_grad_())
    with torch.no_grad():
        model(rows())
    weight = model.layers[0].up.weight
    loss = model(rows()).sum()
    weight.data.mul_(1.0)
    loss.backward()
    assert weight.grad is not None and type(weight) is nn.Parameter
    assert "data" not in vars(nn.Parameter) and not vars(weight)


def load_halved(block):
    block.load_state_dict({k: v if "lora" in k else v / 2 for k, v in block.state_dict().items()})


# What a hook on the second block keeps of the model beforehand, and what it does.
HOOKS = [
    (id, lambda block, _: block.down.weight.mul_(0.7)),
    (id, lambda block, _: write(block.down.weight.data)),
    (id, lambda block, _: write(block.shift.data)),
    (id, lambda block, _: write(next(block.down.parameters()).data)),
    (id, lambda block, _: write(next(iter(block.down.state_dict().values())).data)),
    (id, lambda block, _: load_halved(block)),
    (lambda m: m.layers[1].down.weight, lambda _, weight: weight.mul_(-1)),
    (lambda m: m.layers[1].down.weight.numpy(), lambda _, array: write(array)),
    (lambda m: m.layers[2].down.weight.numpy(), lambda _, array: write(array)),
    (lambda m: m.layers[2], lambda _, later: write(later.down.weight.data)),
]


@pytest.mark.parametrize("lora", [False, True])
def test_a_write_in_a_hook_takes_effect_at_once_and_lasts(place, lora):
    plain, model = pair = [adapted(Stack(Shifted)) if lora else Stack(Shifted) for _ in range(2)]
    accelerated(model, **place)(MAPS)

    def install(each):
        block = each.layers[1]
        kept = keep(each)

        def run(block, args):
            change(block, kept)

        hooks.enter_context(block.register_forward_pre_hook(run))

    for keep, change in HOOKS:  # noqa: B007
        with contextlib.ExitStack() as hooks:
            assert_takes_effect(install, *pair, check)
        check(plain, model)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_hook_sees_the_users_weights_and_may_keep_them(place):
    plain, model = pair = adapted(Stack(Shifted)), accelerated(adapted(Stack(Shifted)), **place)
    seen = {}

    def look(block, args):
        seen.setdefault(block, (block.state_dict(), [*block.parameters()], block.down.weight.data))

    for each in pair:
        each.layers[1].register_forward_pre_hook(look)
    for change in (
        lambda m: write(seen[m.layers[1]][2]),
        lambda m: m.layers[1].down.weight.mul_(2),
    ):
        assert_takes_effect(change, *pair, check)
        torch.testing.assert_close(*(seen[m.layers[1]] for m in pair), check_device=False)
    assert all(value.is_cpu for value in seen[model.layers[1]][0].values())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_patched_layer_still_computes_with_its_lora(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    assert_same_output(*model_pair(adapted(Stack()), device=standin.DEVICE, compile=False))


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
def test_a_patched_layer_gets_the_weight_that_layerwise_casting_has_widened(monkeypatch, device):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T)
    plain, model = model_pair(Stack(), device=device, compile=False)
    for each in (plain, model):
        apply_layerwise_casting(each, torch.float8_e5m2, torch.float32)
    for _ in range(2):
        assert_same_output(plain, model)
    assert model.first.weight.dtype == torch.float8_e5m2


def test_reading_a_large_weight_in_every_step_soon_stops_costing_copies(monkeypatch):
    monkeypatch.setattr(edits, "_SMALL_BYTES", 0)
    _, model = model_pair(Stack(), device=standin.DEVICE, compile=False)
    for _ in range(5):
        uploads = standin.model.uploads
        assert next(model.parameters()).is_cpu
        model(rows())
    assert standin.model.uploads == uploads


class Counting(Convolutional):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.data += 1
        return super().forward(x) * self.calls


class Recounting(Counting):
    def forward(self, x):
        self.calls.data = self.calls + 1
        return Convolutional.forward(self, x) * self.calls


@pytest.mark.parametrize("layer", [Counting, Recounting])
def test_a_forward_that_writes_through_data(place, layer):
    plain, model = Stack(layer), accelerated(Stack(layer), **place)
    for _ in range(4):
        check(plain, model)
    assert model.layers[0].calls.item() == 4 and len(hotplate.report(model).eager_blocks) == 3


def test_a_write_back_does_not_undo_another_threads_load():
    plain, model = model_pair(Stack(), device=standin.DEVICE, compile=False)
    other = Stack(seed=1).state_dict()

    def hook(block, args, output):
        block.up.weight.mul_(2)
        in_another_thread(lambda: model.load_state_dict(other))

    with model.layers[1].register_forward_hook(hook):
        model(rows())
    plain.load_state_dict(other)
    torch.testing.assert_close(model.state_dict(), other)
    assert_same_output(plain, model)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_another_thread_reads_and_loads_the_users_weights_during_an_image(tmp_path):
    plain, pipe = pipelines("sd15", device=standin.DEVICE, compile=False)
    file = tiny.write_lora(plain, tmp_path / "lora.safetensors")
    for each in (plain, pipe):
        each.load_lora_weights(file)
    before = {name: value.clone() for name, value in plain.unet.state_dict().items()}
    other, seen = {name: 1.1 * value for name, value in before.items()}, {}

    def swap():
        seen.update({name: value.clone() for name, value in pipe.unet.state_dict().items()})
        pipe.unet.load_state_dict(other)

    block = pipe.unet.mid_block.attentions[0].transformer_blocks[0]
    with block.register_forward_pre_hook(lambda *_: in_another_thread(swap)):
        tiny.generate(pipe, **SMALL | {"steps": 1})
    torch.testing.assert_close(seen, before, rtol=0, atol=0)
    torch.testing.assert_close(pipe.unet.state_dict(), other, rtol=0, atol=0)
    plain.unet.load_state_dict(other)
    assert_same_image(plain, pipe, **SMALL)


def test_a_pipeline_hashes_only_what_is_held_and_only_when_it_may_have_changed(
    monkeypatch, tmp_path
):
    hashed, content_hash = [], edits.content_hash
    monkeypatch.setattr(edits, "content_hash", lambda t: hashed.append(1) or content_hash(t))
    monkeypatch.setattr(edits, "_SMALL_BYTES", 0)
    monkeypatch.setattr(held_weights, "_WORTH_A_NOTE", 1)
    plain, pipe = pipelines("flux", device=standin.DEVICE, compile=False)
    groups = vars(pipe.transformer)["_hotplate"].groups

    def hashes_in_a_call(**call):
        hashed.clear()
        tiny.generate(pipe, **SMALL | {"steps": 3} | call)
        return len(hashed)

    assert hashes_in_a_call() == 0
    pipe.load_lora_weights(tiny.write_lora(plain, tmp_path / "lora.safetensors"))
    pipe.unload_lora_weights()
    assert (pipe.dtype, pipe.transformer.num_parameters() > 0) == (torch.float32, True)
    assert (hashes_in_a_call(), {group.revision for group in groups.values()}) == (0, {0})

    states = {each: each.transformer.state_dict() for each in (plain, pipe)}
    hashes_in_a_call(steps=1)
    assert hashes_in_a_call() == len(states[pipe])
    assert any("state_dict" in note for note in hotplate.report(pipe).notes)

    def callback(each, step, timestep, tensors):
        write(states[each]["proj_out.weight"].numpy())
        return tensors

    assert_takes_effect(lambda _: None, plain, pipe, **SMALL, callback_on_step_end=callback)
    states.clear()
    hashes_in_a_call(steps=1)
    assert hashes_in_a_call() == 0 and not hotplate.report(pipe).notes


def test_a_patched_scheduler_writes_into_a_weight_that_it_holds(monkeypatch):
    plain, pipe = pipelines("flux", device=standin.DEVICE, compile=False)
    weights = {id(each.scheduler): each.transformer.proj_out.weight for each in (plain, pipe)}
    step = type(plain.scheduler).step

    def writing_step(scheduler, *args, **kwargs):
        weights[id(scheduler)].data.mul_(-3)
        return step(scheduler, *args, **kwargs)

    def patch(_):
        monkeypatch.setattr(type(plain.scheduler), "step", writing_step)

    assert_takes_effect(patch, plain, pipe, **SMALL | {"steps": 3})


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
def test_hotplate_itself_holds_no_weight_as_a_user_would(device, tmp_path):
    def held_units(pipe):
        for _ in range(2):
            tiny.generate(pipe, **SMALL)
        components = [vars(model)["_hotplate"] for model in models_of(pipe).values()]
        groups = [u for c in components for u in (*c.groups.values(), *c.adapters.active_groups)]
        return [group.name for group in groups if group.monitor.reachable_bytes]

    pipe = hotplate.accelerate(tiny.pipeline("flux"), device=device)
    pipe.load_lora_weights(tiny.write_lora(pipe, tmp_path / "lora.safetensors"))
    assert held_units(pipe) == []
    hotplate.accelerate(pipe, quantize=hotplate.Quantize("int8", quality_level=0, prompts=["a"]))
    assert held_units(pipe) == []
    hotplate.save(pipe, tmp_path / "bundle")
    assert held_units(pipe) == held_units(hotplate.load(tmp_path / "bundle", device=device)) == []
