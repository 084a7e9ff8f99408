"""Estimates of activations are stored, shared by checkpoints, and bound one another."""

import pytest
import tiny
import torch
from diffusers.models.attention_processor import AttnProcessor
from helpers import Layer, Stack, assert_same_output, model_pair, output_of, python, rows
from standin import DEVICE, TYPE, model

import hotplate
from hotplate.runtime.activations import estimates, estimator
from hotplate.runtime.fake_run import FakeRun


@pytest.fixture
def fake_runs(monkeypatch, tmp_path):
    runs, fake_run = [], estimator.fake_run
    monkeypatch.setattr(estimator, "fake_run", lambda *call: runs.append(1) or fake_run(*call))
    monkeypatch.setenv("HOTPLATE_CACHE", str(tmp_path))
    return runs


def started(module, memory="1MiB"):
    """As in a new process."""
    estimates._known.clear()
    return hotplate.accelerate(module, device=DEVICE, compile=False, memory=memory)


def reserve_of(module, *args, **kwargs):
    with torch.no_grad():
        module(*args, **kwargs)
    (placement,) = hotplate.report(module).plan.values()
    return placement.activation_bytes


def test_a_later_process_makes_no_fake_run(fake_runs):
    reserves = {reserve_of(started(Stack(seed=seed)), rows()) for seed in range(2)}
    assert len(fake_runs) == len(reserves) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sdxl", "qwen"])
def test_another_checkpoint_in_another_process_makes_no_fake_run(family, tmp_path):
    script = """
        import sys, standin, tiny, hotplate
        from hotplate.runtime.activations import estimator
        from hotplate.residency.backends import BACKENDS
        BACKENDS[standin.TYPE] = standin.Streaming
        runs, fake_run = [], estimator.fake_run
        estimator.fake_run = lambda *call: runs.append(1) or fake_run(*call)
        family, cache, seed = sys.argv[1:]
        pipe = tiny.pipeline(family, int(seed))
        tiny.denoiser(pipe).register_to_config(_name_or_path=seed)
        pipe.text_encoder.config._name_or_path = pipe.text_encoder.name_or_path = seed
        options = {"compile": False, "memory": "9MiB", "cache_dir": cache}
        hotplate.accelerate(pipe, device=standin.DEVICE, **options)
        for _ in range(2):
            tiny.generate(pipe, steps=2, height=32, width=32)
        print(len(runs))
    """
    first, second = (int(output_of(python(script, family, tmp_path, seed))) for seed in range(2))
    assert first >= 3 and second == 0


def test_a_larger_call_bounds_a_smaller_one_unless_that_would_cost_weights(fake_runs):
    roomy = started(Stack(width=64, depth=8), "2MiB")
    reserves = {reserve_of(roomy, rows(length, 64)) for length in (200, 7, 90, 1, 199)}
    assert len(fake_runs) == len(reserves) == 1
    tight = started(Stack(width=64, depth=8), "640KiB")
    assert reserve_of(tight, rows(7, 64)) < min(reserves) // 10
    assert len(fake_runs) == 2 and not hotplate.report(tight).streamed_bytes_per_step


def test_many_short_rows_do_not_bound_one_long_row(fake_runs):
    fast = started(Stack(Attending), "3MiB")
    assert reserve_of(fast, rows(16, 16, 16)) < reserve_of(fast, rows(1, 256, 16)) // 2


class Attending(Layer):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ super().forward(x)


class Widening(Layer):
    copies = 1

    def forward(self, x, more=1, twice=False):
        wide = x.repeat(self.copies * more * (1 + twice), 1, 1)
        return super().forward(wide)[: len(x)]


def with_more_copies(stack):
    stack.layers[1].copies = 4


def with_other_code(stack):
    stack.layers[1].up = torch.nn.Sequential(stack.layers[1].up, Spreading())


class Spreading(torch.nn.Module):
    def forward(self, x):
        return x.repeat(8, 1, 1)[: len(x)]


@pytest.mark.parametrize("is_new_process", [False, True], ids=["same process", "new process"])
@pytest.mark.parametrize(
    ("change", "call"),
    [(with_more_copies, {}), (with_other_code, {}), (id, {"more": 4}), (id, {"twice": True})],
)
def test_whatever_needs_more_memory_gets_more(change, call, is_new_process, fake_runs):
    fast, x = started(Stack(Widening)), rows(4, 50, 16)
    before = reserve_of(fast, x, more=1, twice=False)
    fast = started(Stack(Widening)) if is_new_process else fast
    change(fast)
    model.peak = model.allocated
    reserve = reserve_of(fast, x, **{"more": 1, "twice": False} | call)
    assert reserve > 1.3 * before and reserve >= model.peak - hotplate.report(fast).weight_bytes


def test_autocast_and_attention_processors_have_their_own_estimates(fake_runs):
    fast = started(Stack())
    plain = reserve_of(fast, rows())
    with torch.autocast(TYPE, torch.bfloat16):
        assert reserve_of(fast, rows()) != plain
    vae = started(tiny.pipeline("sd15").vae, "64MiB")
    for processor in (None, AttnProcessor()):
        if processor:
            vae.set_attn_processor(processor)
        with torch.no_grad():
            vae.decode(rows(1, 4, 4, 4))
    assert len(fake_runs) == 4


def test_an_attribute_that_keeps_changing_does_not_keep_causing_fake_runs(fake_runs):
    fast = started(Stack(depth=1))
    for step in range(20):
        fast.step = step
        fast(rows())
    assert len(fake_runs) < 10


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "altered": lambda file: file.write_text(file.read_text().replace("]]]", "0]]]")),
    "no text": lambda file: file.write_bytes(b"\xff\xfe\0"),
    "another form": lambda file: file.write_text("7"),
    "a folder": lambda file: (file.unlink(), file.mkdir()),
    "no folder": lambda file: (file.unlink(), file.parent.rmdir(), file.parent.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_unwritable_store_costs_a_fake_run(damage, fake_runs, tmp_path):
    expected = reserve_of(started(Stack(depth=1)), rows())
    (file,) = tmp_path.glob("estimates/*")
    damage(file)
    assert reserve_of(started(Stack(depth=1)), rows()) == expected and len(fake_runs) == 2


def test_a_fake_run_that_gives_nothing_is_replaced_by_a_measurement(monkeypatch, tmp_path):
    monkeypatch.setattr(estimator, "fake_run", lambda *_: FakeRun())
    options = {"device": DEVICE, "compile": False, "memory": "700KiB", "cache_dir": tmp_path}
    plain, fast = model_pair(Stack(width=64, depth=8), **options)
    streamed = []
    for length in (8, 8, 3):
        assert_same_output(plain, fast, rows(length, 64))
        streamed.append(hotplate.report(fast).streamed_bytes_per_step)
    assert streamed[0] > streamed[1] == streamed[2] == 0 and model.peak <= 700 << 10
    assert not list(tmp_path.glob("estimates/*"))
