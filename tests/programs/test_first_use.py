"""No program is believed until it has agreed with its block's own code on this machine."""

import errno
import hashlib
import os
import pickle
import shutil
import signal
import time
import warnings
from pathlib import Path

import interpreter
import pytest
import standin
import torch
from helpers import Layer, Stack, assert_same_output, model_pair, rows
from torch import nn

import hotplate
from hotplate.programs import disk_cache, program_cache, rewrites, timing
from hotplate.programs.agreement import disagreement
from hotplate.programs.check_records import CheckRecords
from hotplate.programs.first_use import EagerReference
from hotplate.programs.program import SampleCall


class Sharing(Layer):
    """Has a rewritten form."""

    def __init__(self, width):
        super().__init__(width)
        self.gate = nn.Linear(width, 2 * width)

    def forward(self, x):
        return x + self.down(self.up(x) * self.gate(x))


class Machine:
    """`spoil` gets the outputs of each program for which `applies` holds."""

    def __init__(self, monkeypatch, cache):
        self.cache, self.spoil, self.comparisons, self.runs = cache, None, 0, 0
        self.applies = lambda job: True
        reference = EagerReference.__init__

        def counted(*args):
            self.comparisons += 1
            reference(*args)

        monkeypatch.setattr(EagerReference, "__init__", counted)
        monkeypatch.setattr(program_cache, "load_program", self.load)

    def load(self, folder, device):
        run = interpreter.load_program(folder, device)
        job = pickle.loads((folder / interpreter.FILE).read_bytes())

        def spoiled(inputs):
            self.runs += 1
            return self.spoil(run(inputs)) if self.spoil and self.applies(job) else run(inputs)

        return spoiled

    def start(self, layer=Layer, **options):
        """As a new process would. Return the report, and the text of each warning."""
        program_cache.program_cache_for.cache_clear()
        self.runs = self.comparisons = 0
        self.plain, self.model = model_pair(Stack(layer), cache_dir=self.cache, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for shape in [(2, 5, 16), (1, 3, 16)]:
                assert_same_output(self.plain, self.model, rows(*shape))
        ours = [str(each.message) for each in caught if each.category is hotplate.HotplateWarning]
        return hotplate.report(self.model), ours

    def die(self, *args, **options):
        """Start in another process, which a program kills."""
        if not (child := os.fork()):
            try:
                self.spoil = lambda outputs: os.kill(os.getpid(), signal.SIGKILL)
                self.start(*args, **options)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path / "cache")


@pytest.fixture
def tuning(machine, monkeypatch):
    """The options of a start with rewrites, which always win and which alone are spoiled."""
    monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {"cpu"})
    monkeypatch.setattr(timing, "seconds", lambda runs, device: [1.0, 0.5])
    machine.applies = lambda job: any(form.shape == (64, 16) for form in job.inputs.weights)
    return {"layer": Sharing, "compile": "max"}


def later(monkeypatch, hours):
    then = time.time() + 3600 * hours
    monkeypatch.setattr(time, "time", lambda: then)


def scaled(outputs):
    return [outputs[0] * 1.01]


def raising(error):
    def spoil(outputs):
        raise error

    return spoil


def assert_falls_back(outcome, reason):
    report, warned = outcome
    assert len(report.eager_blocks) == 3 and reason in report.eager_blocks["layers.0"]
    assert len(warned) == 1 and reason in warned[0]


def assert_compiled(outcome):
    assert (outcome[0].compiled_blocks, outcome[1]) == (3, [])


def test_a_program_is_compared_once_on_each_machine(machine, monkeypatch):
    for name, comparisons in [("one", 1), ("one", 0), ("another", 1)]:
        monkeypatch.setattr(program_cache, "machine", lambda device, name=name: name)
        assert_compiled(machine.start())
        assert machine.comparisons == comparisons


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE])
@pytest.mark.parametrize("spoil", [scaled, lambda outputs: [outputs[0] * torch.nan]])
def test_a_wrong_program_gives_way_to_the_blocks_own_code(machine, device, spoil):
    machine.spoil = spoil
    assert_falls_back(machine.start(device=device), "disagrees with its own code")
    assert_falls_back(outcome := machine.start(device=device), "disagrees with its own code")
    assert (machine.runs, outcome[0].programs_built) == (0, 0)
    machine.spoil = None
    Path(outcome[1][0].partition("delete ")[2].partition(" to check")[0]).unlink()
    assert_compiled(machine.start(device=device))


def test_a_program_that_raises_gives_way_in_that_process(machine):
    for _ in ("unchecked", "checked before"):
        machine.spoil = raising(RuntimeError("no kernel image is available"))
        assert_falls_back(machine.start(), "no kernel image")
        machine.spoil = None
        assert_compiled(machine.start())


def test_a_call_that_gives_nan_proves_nothing(machine):
    machine.spoil = scaled
    plain, model = model_pair(Stack(), cache_dir=machine.cache)
    with pytest.warns(hotplate.HotplateWarning, match="cannot be checked"):
        assert model(rows() * torch.nan).isnan().all()
    with pytest.warns(hotplate.HotplateWarning, match="disagrees"):
        assert_same_output(plain, model)


def test_a_read_only_cache_is_checked_in_every_process(machine, monkeypatch):
    machine.start()
    shutil.rmtree(machine.cache / "checks")
    (machine.cache / "checks").touch()  # permissions would not stop root
    for _ in range(2):
        assert_compiled(machine.start())
        assert machine.comparisons == 1
    machine.spoil = scaled
    assert_falls_back(machine.start(), "disagrees")


def test_a_bundles_programs_are_checked_where_they_arrive(machine, tmp_path):
    from diffusers import T2IAdapter

    model = T2IAdapter(3, [16], num_res_blocks=2, downscale_factor=2).eval().requires_grad_(False)
    expected = hotplate.accelerate(model, cache_dir=machine.cache)(pixels := rows(2, 3, 8, 8))
    folder = hotplate.save(model, tmp_path / "bundle")
    machine.spoil = scaled
    with pytest.warns(hotplate.HotplateWarning, match="disagrees"):
        result = hotplate.load(folder, cache_dir=tmp_path / "elsewhere")(pixels)
    torch.testing.assert_close(result, expected)


class Sharp(Layer):
    """Magnifies rounding, as attention with large scores does."""

    def forward(self, x):
        return x + self.down((40 * self.up(x) + 600).softmax(-1))


def test_a_block_that_magnifies_rounding_raises_no_false_alarm():
    block, x = Stack(Sharp).layers[0].bfloat16(), rows(4, 64, 16).bfloat16() / 4
    exact = [Stack(Sharp).layers[0].bfloat16().float()(x.float()).bfloat16()]
    assert disagreement(exact, [block(x)], [x])
    sample = SampleCall([x], lambda given: [block(*given)], None)
    reference = EagerReference(sample, 0.04)
    assert reference.fault(exact) == ""
    assert reference.fault([x + (exact[0] - x).roll(1, -1)])


def test_a_program_that_kills_its_process_is_set_aside_for_longer_each_time(machine, monkeypatch):
    machine.die()
    for _ in range(2):
        assert_falls_back(machine.start(), "an earlier process died")
        assert machine.runs == 0
    later(monkeypatch, 2)
    machine.die()
    later(monkeypatch, 2)
    assert_falls_back(machine.start(), "an earlier process died")
    later(monkeypatch, 24)
    assert_compiled(machine.start())


def test_ctrl_c_and_a_shortage_of_memory_leave_no_mark(machine):
    for error in (KeyboardInterrupt, torch.OutOfMemoryError):
        machine.spoil = raising(error())
        with pytest.raises(error):
            machine.start()
    machine.spoil = None
    assert_compiled(machine.start())


def test_the_marker_of_a_living_process_is_no_death(tmp_path):
    first, second = CheckRecords(tmp_path), CheckRecords(tmp_path)
    with first.crash_marker("program"):
        assert (tmp_path / "program.started").exists() and second.ban("program") is None
        with second.crash_marker("program"):
            pass
        assert (tmp_path / "program.started").exists()
    assert not (tmp_path / "program.started").exists()


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_program_that_breaks_the_device_loses_in_the_next_process(
    machine, monkeypatch, request, is_rewritten
):
    options = request.getfixturevalue("tuning") if is_rewritten else {}
    with monkeypatch.context() as process:
        sticky = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))
        machine.spoil = lambda outputs: process.setattr(timing, "wait", sticky) or outputs
        with pytest.raises(hotplate.HotplateError, match=r"illegal memory.*restart"):
            machine.start(**options)
    machine.spoil = None
    later(monkeypatch, 10**5)
    report, warned = machine.start(**options)
    assert (report.compiled_blocks, report.rewrites) == (3 if is_rewritten else 0, {})
    assert len(warned) == 1 and "unusable" in warned[0]


@pytest.mark.parametrize("fault", ["died", "unusable"])
def test_a_graph_that_crashes_loses_in_the_next_process(machine, monkeypatch, fault):
    capture, cache, remains = (
        standin.Streaming.capture,
        machine.cache,
        machine.cache.parent / "left",
    )
    sticky = raising(RuntimeError("CUDA error: an illegal memory access was encountered"))

    def crash():
        if fault == "unusable":
            return process.setattr(timing, "wait", sticky)
        shutil.copytree(cache, remains)  # as a kill would leave it
        raise SystemExit

    with monkeypatch.context() as process:
        process.setattr(standin.Streaming, "capture", lambda *args: (crash, capture(*args)[1]))
        _, model = model_pair(Stack(), cache_dir=cache, device=standin.DEVICE)
        with pytest.raises(SystemExit if fault == "died" else hotplate.HotplateError):
            [model(rows()) for _ in range(4)]
    program_cache.program_cache_for.cache_clear()
    cache = remains if fault == "died" else cache
    plain, model = model_pair(Stack(), cache_dir=cache, device=standin.DEVICE)
    with pytest.warns(hotplate.HotplateWarning, match=f"without graphs: .*{fault}"):
        for _ in range(4):
            assert_same_output(plain, model)
    report = hotplate.report(model)
    assert (report.compiled_blocks, report.cuda_graphs) == (3, 0) and fault in report.notes[0]


def test_a_rewrite_that_kills_its_process_loses_and_gets_another_chance(
    machine, tuning, monkeypatch
):
    machine.die(**tuning)
    report, warned = machine.start(**tuning)
    assert (report.compiled_blocks, report.rewrites) == (3, {})
    assert len(warned) == 1 and "died" in warned[0] and "died" in report.notes[-1]
    assert machine.start(**tuning)[0].rewrites == {}
    later(monkeypatch, 2)
    report, warned = machine.start(**tuning)
    assert (report.rewrites, report.programs_built, warned) == ({"stacked matmuls": 3}, 0, [])


@pytest.mark.parametrize("spoil", [scaled, raising(RuntimeError("no kernel image"))])
def test_a_winner_that_is_wrong_on_another_machine_gives_way_to_the_plain_program(
    machine, tuning, monkeypatch, spoil
):
    assert machine.start(**tuning)[0].rewrites
    monkeypatch.setattr(program_cache, "machine", lambda device: "another")
    machine.spoil = spoil
    for options, built in [({"layer": Sharing}, 1), (tuning, 0)]:
        report, warned = machine.start(**options)
        assert (report.compiled_blocks, report.rewrites, report.programs_built) == (3, {}, built)
        assert len(warned) == 1 and "without stacked matmuls" in warned[0]
        assert "stacked matmuls" in report.notes[-1]


def test_an_entry_that_cannot_be_loaded_stays(machine, monkeypatch):
    def refuse(folder, device):
        raise RuntimeError(f"Error in dlopen: {folder}/a.so: failed to map segment")

    machine.start()
    for is_noexec, cause in [(True, "mounted noexec"), (False, "(failed to map segment)")]:
        with monkeypatch.context() as patch:
            patch.setattr(program_cache, "load_program", refuse)
            patch.setattr(disk_cache, "is_noexec", lambda folder, answer=is_noexec: answer)
            assert_falls_back(outcome := machine.start(), cause)
        # Before torch 2.13 a program is loaded from a copy in the temporary folder.
        remedy = "TMPDIR" if is_noexec and torch.__version__ < "2.13" else "HOTPLATE_CACHE"
        assert outcome[0].programs_built == 0 and remedy in outcome[1][0]
    assert machine.start()[0].programs_loaded == 1


def test_nothing_is_built_into_a_noexec_cache(machine, monkeypatch):
    monkeypatch.setattr(disk_cache, "is_noexec", lambda folder: True)
    assert_falls_back(outcome := machine.start(), "mounted noexec")
    assert outcome[0].programs_built == 0


@pytest.mark.parametrize(("owner", "method"), [(hashlib, "file_digest"), (Path, "read_text")])
def test_an_entry_that_cannot_be_read_stays(machine, monkeypatch, owner, method):
    machine.start()
    read = getattr(owner, method)

    def refuse(file, *args):
        if (file if owner is Path else Path(file.name)).is_relative_to(machine.cache):
            raise OSError(errno.EMFILE, "Too many open files")
        return read(file, *args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, refuse)
        assert_falls_back(machine.start(), "Too many open files")
    assert machine.start()[0].programs_loaded == 1


def test_what_another_toolchain_built_is_built_again_if_it_does_not_load(machine, monkeypatch):
    machine.start()
    (foreign,) = machine.cache.glob("programs/*/*/*")

    def load(folder, device):
        if folder == foreign:
            raise RuntimeError("version `GLIBCXX_3.4.32' not found")
        return machine.load(folder, device)

    monkeypatch.setattr(program_cache, "load_program", load)
    monkeypatch.setattr(program_cache, "fingerprint", lambda device: "older")
    assert [machine.start()[0].programs_built for _ in range(2)] == [1, 0]
    assert foreign.is_dir() and hotplate.report(machine.model).compiled_blocks == 3
