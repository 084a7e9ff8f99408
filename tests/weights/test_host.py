"""Who gets the host's RAM and pinned pages, and how much there is."""

import copy
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import scaled
import standin
import torch
import transformers
from helpers import Stack, assert_same_output, distance, rows
from hosts import Ram

import hotplate
from hotplate.weights import host, use

WIDTH, DEPTH = 64, 8
MODEL_BYTES = (DEPTH * 68 + 20) << 10  # in whole pages
OPTIONS = {"device": standin.DEVICE, "memory": "180KiB", "compile": False}


def denoiser(seed=0):
    model = Stack(width=WIDTH, depth=DEPTH, seed=seed)
    plain, fast = copy.deepcopy(model), hotplate.accelerate(model, **OPTIONS)
    return fast, lambda: assert_same_output(plain, fast, rows(2, WIDTH))


def encoder():
    widths = {"d_model": WIDTH, "d_kv": 16, "d_ff": 32}
    config = transformers.T5Config(vocab_size=16, num_layers=4, num_heads=2, **widths)
    model = transformers.T5EncoderModel(config).eval().requires_grad_(False)
    plain, fast = copy.deepcopy(model), hotplate.accelerate(model, **OPTIONS)
    ids = torch.arange(4)[None]
    return plain, fast, lambda: torch.testing.assert_close(fast(ids)[0].cpu(), plain(ids)[0])


def place(model):
    (placement,) = hotplate.report(model).plan.values()
    return placement.host


def is_pinned(model):
    return all(group.flat_buffer.pinned for group in vars(model)["_hotplate"].executor.order)


def test_blocks_of_every_step_take_ram_from_an_encoder(monkeypatch):
    ram = Ram(monkeypatch, MODEL_BYTES * 3 // 2)
    (plain, text, encode), (model, step) = encoder(), denoiser()
    encode()
    assert place(text) == "pinned memory"
    aliases = text.state_dict()
    step()
    assert (place(text), place(model)) == ("file", "pinned memory")
    for weights in (aliases, plain.state_dict()):
        for name in (name for name in weights if name.endswith("wo.weight")):
            weights[name].mul_(-2)
    for _ in range(2):
        encode(), step(), step()
    assert (place(text), place(model)) == ("file", "pinned memory")
    assert standin.model.pinned_bytes == ram.used() <= ram.peak <= ram.total * 5 / 6


def test_an_idle_checkpoint_yields_but_two_that_alternate_do_not(monkeypatch):
    Ram(monkeypatch, MODEL_BYTES * 5 // 4)
    (first, run_first), (second, run_second) = denoiser(), denoiser(seed=1)
    for _ in range(2):
        for run in (run_first, run_first, run_second, run_second):
            run()
    assert (place(first), place(second)) == ("pinned memory", "file")
    monkeypatch.setattr(use, "_clock", iter(range(next(use._clock) + 10**5, 10**9)))
    run_second()
    assert place(first) == "file" and is_pinned(second)
    run_first()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_heap_is_trimmed_only_for_weights_that_were_on_it(is_mapped, monkeypatch, tmp_path):
    freed, plain, model = [], Stack(), Stack()
    monkeypatch.setattr(host.HostAllocator, "return_freed_memory", lambda _, n: freed.append(n))
    if is_mapped:
        safetensors.torch.save_file(plain.state_dict(), file := tmp_path / "weights")
        model.load_state_dict(safetensors.torch.load_file(file), assign=True)
    assert_same_output(plain, hotplate.accelerate(model, device=standin.DEVICE, compile=False))
    assert freed and any(freed) != is_mapped


@pytest.mark.parametrize("limit", ["WSL2", "driver"])
def test_limited_pinned_pages_go_to_the_blocks_of_every_step(limit, monkeypatch):
    ram = Ram(monkeypatch, 3 * MODEL_BYTES)
    most, pin = 0.4 * ram.total, standin.Streaming.pin
    if limit == "WSL2":
        monkeypatch.setattr("platform.release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    else:
        fits = lambda buffer: standin.model.pinned_bytes + buffer.nbytes <= most  # noqa: E731
        monkeypatch.setattr(standin.Streaming, "pin", lambda d, b: pin(d, b) if fits(b) else None)
    (_, text, encode), (model, step) = encoder(), denoiser()
    encode()
    assert is_pinned(text)
    for run in (step, step, encode, step):
        run()
        assert standin.model.pinned_bytes <= most
    assert is_pinned(model) and not is_pinned(text) and place(text) != "file"
    assert "could not be pinned" in hotplate.report(text).notes[0]


@pytest.mark.slow
def test_flux_streams_pinned_blocks_on_a_host_of_32_gb(monkeypatch):
    scaled.use_card(monkeypatch, 8)
    ram, pipe = Ram(monkeypatch, 32 * scaled.GIB), scaled.pipeline("flux")
    expected = scaled.generate(pipe)
    hotplate.accelerate(pipe, device=standin.DEVICE, compile=False)
    assert distance(scaled.generate(pipe), expected) < 1e-3
    plan = hotplate.report(pipe).plan
    assert (plan["transformer"].host, plan["text_encoder_2"].host) == ("pinned memory", "file")
    assert ram.peak < ram.total


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "1000", "memory.stat": "anon 250\nfile 600\nshmem 50"}),
        (
            "0::/jobs/7",
            {
                "jobs/7/memory.max": "max",
                "jobs/memory.high": "1000",
                "jobs/memory.stat": "anon 300\nshmem 0",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.stat": "rss 1\ntotal_rss 300\ntotal_cache 600",
            },
        ),
    ],
    ids=["container", "ancestor", "version 1"],
)
def test_a_cgroups_limit_counts(own, files, monkeypatch, tmp_path):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert host.ram() == (700, 1000)
    with pytest.raises(hotplate.BudgetError, match="memory=500"):
        hotplate.accelerate(Stack(), memory="50%", compile=False)(rows())


@pytest.mark.parametrize(("kind", "has_room"), [("ext4", True), ("tmpfs", False)])
def test_a_folder_in_ram_has_no_room(kind, has_room, monkeypatch, tmp_path):
    mounts = [SimpleNamespace(mountpoint=p, fstype=k) for p, k in (("/", "xfs"), (tmp_path, kind))]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    assert bool(host.HostAllocator(tmp_path / "cache").spare_disk()) == has_room
