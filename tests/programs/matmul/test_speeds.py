"""Measuring this CPU once, and what follows from it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from hotplate.programs.matmul import choices, speeds


def as_a_new_process(monkeypatch, folder, measure):
    speeds._stored.cache_clear()
    monkeypatch.setattr(speeds, "_folder", folder)
    monkeypatch.setattr(speeds, "_measured", lambda name: measure())
    return speeds.speed("int8")


def test_the_first_stored_speed_holds_for_every_process(monkeypatch, tmp_path):
    def while_another_finishes():
        as_a_new_process(monkeypatch, tmp_path, lambda: 1.5)
        return 1.1

    assert as_a_new_process(monkeypatch, tmp_path, while_another_finishes) == 1.5
    assert as_a_new_process(monkeypatch, tmp_path, pytest.fail) == 1.5


@pytest.mark.parametrize("damage", [b"", b"nan", b"-1", b"\xff"])
def test_a_damaged_file_is_measured_again(monkeypatch, tmp_path, damage):
    as_a_new_process(monkeypatch, tmp_path, lambda: 1.5)
    (file,) = tmp_path.glob("speeds/*/*")
    file.write_bytes(damage)
    assert as_a_new_process(monkeypatch, tmp_path, lambda: 1.6) == 1.6
    assert as_a_new_process(monkeypatch, tmp_path, pytest.fail) == 1.6


def test_a_cache_that_cannot_be_written_still_gives_an_answer(monkeypatch, tmp_path):
    (tmp_path / "speeds").touch()
    assert as_a_new_process(monkeypatch, tmp_path, lambda: 1.5) == 1.5


@pytest.mark.quick("int8")
@pytest.mark.parametrize("name", ["int8", "strassen", "bfloat16"])
def test_measuring_works_inside_a_trace_and_leaves_no_mark(name):
    random, threads = torch.get_rng_state(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with FakeTensorMode(), torch.autocast("cpu"):
            assert speeds._measured.__wrapped__(name) >= 0
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("speed", "matmuls", "convolutions"), [(0.8, True, True), (2, False, True), (8, False, False)]
)
def test_16_bits_stay_where_they_beat_float32s_algorithms(measured, speed, matmuls, convolutions):
    measured["bfloat16"] = speed
    assert choices.computes_in_float32(torch.bfloat16, convolves=False) == matmuls
    assert choices.computes_in_float32(torch.bfloat16, convolves=True) == convolutions


def test_strassen_needs_wider_weights_where_its_sums_cost_more(measured):
    def widths():
        return [n for n in (1280, 2560, 3080, 5120) if choices.strassen_pays(n, n)]

    assert widths() == [2560, 5120]
    measured["strassen"] = 0.95
    assert widths() == [5120]
    measured["strassen"] = 0.7
    assert widths() == []
