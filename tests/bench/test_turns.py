"""Taking turns, with jobs whose times and RAM are made up."""

import functools
import itertools

import pytest
import torch
from benching import InProcessWorker, settings

from hotplate.bench import turns
from hotplate.bench.harness import Harness

COSTS = {"plain": 3, "hotplate": 1, "ncnn": 2}
EVENTS = []


def measure(job, peak):
    """The machine gets slower with each round, which a turn of hotplate's begins."""

    def step():
        EVENTS.append(job.contender)
        return COSTS[job.contender] * max(1, EVENTS.count("hotplate"))

    taking = turns.take(step_s=step)
    yield next(taking) | {turns.PEAK: peak}
    yield from taking
    EVENTS.append(f"{job.contender} ends")


@pytest.fixture
def race(tmp_path, monkeypatch):
    monkeypatch.setattr("hotplate.bench.harness.WorkerProcess", InProcessWorker)
    monkeypatch.setattr(turns, "spare_ram", lambda: 10)
    EVENTS.clear()

    def run(device="cpu", **peaks):
        harness, rows = Harness(settings(rounds=3, device=torch.device(device)), tmp_path), {}
        with turns.Turns(harness, "hotplate") as timing:
            for name, peak in peaks.items():
                timing.make_room(peak)
                timing.add(job := harness.start(functools.partial(measure, peak=peak), name))
                rows[name] = job.row
        return rows

    return run


def column(rows, name):
    return [row.figures[name] for row in rows.values()]


def test_rows_that_fit_take_turns(race):
    rows = race(hotplate=3, plain=3, ncnn=4)
    assert [*rows] * 3 + [f"{name} ends" for name in rows] == EVENTS
    assert column(rows, "step_s") == [2, 6, 4]
    assert column(rows, "step_to_hotplate_ratio") == [1, 3, 2]
    assert not any(row.notes for row in rows.values())


def test_hotplate_stays_for_every_group_so_that_drift_changes_no_ratio(race):
    rows = race(hotplate=4, plain=4, ncnn=4)
    first, second = ["hotplate", "plain"] * 3, ["hotplate", "ncnn"] * 3
    assert [*first, "plain ends", *second, "hotplate ends", "ncnn ends"] == EVENTS
    assert column(rows, "step_s") == [3.5, 6, 10]
    assert column(rows, "step_to_hotplate_ratio") == [1, 3, 2]
    assert "for lack of RAM" in rows["hotplate"].notes[0]


@pytest.mark.parametrize("order", [("hotplate", "ncnn"), ("ncnn", "hotplate")])
def test_a_row_that_does_not_fit_beside_hotplate_says_so(race, order):
    rows = race(**dict.fromkeys(order, 6))
    assert f"{order[0]} ends" in itertools.takewhile(order[1].__ne__, EVENTS)
    ours, theirs = rows["hotplate"].figures, rows["ncnn"].figures
    assert theirs["step_to_hotplate_ratio"] == theirs["step_s"] / ours["step_s"]
    (note,) = rows["ncnn"].notes
    assert "not timed in turns" in note


def test_on_an_accelerator_each_runs_alone(race):
    rows = race("mps", plain=1, hotplate=1)
    assert [*["plain"] * 3, "plain ends", *["hotplate"] * 3, "hotplate ends"] == EVENTS
    assert column(rows, "step_to_hotplate_ratio") == [1.5, 1]
    assert not any(row.notes for row in rows.values())
