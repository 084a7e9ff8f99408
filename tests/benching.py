"""Running benchmarks on tiny models. Tests check structure and arithmetic, and never speed."""

import json
from dataclasses import dataclass

import pytest
import torch

from benchmarks.settings import ProjectSettings
from hotplate.bench import worker
from hotplate.bench.results import Row
from hotplate.cli import main

QUICK = ("--device", "cpu", "--steps", 2, "--rounds", 1, "--round-steps", 1, "--samples", 2)


def settings(**given):
    usual = {"model": "some/pipeline", "device": torch.device("cpu"), "dtype": torch.float32}
    return ProjectSettings(**usual | given)


def hotplate_bench(arguments):
    return main(["bench", *arguments])


class InProcessWorker:
    """Stands in for a `WorkerProcess`. An exception of the measurement reaches the test."""

    def __init__(self, pickled, job, title):
        job.cache_folder.mkdir(parents=True, exist_ok=True)
        self._running = worker.start(pickled)

    def resume(self, again):
        return worker.until_pause(self._running, again)

    def stop(self):
        self._running.close()


@dataclass
class Run:
    results: dict
    printed: str

    def rows(self, suite):
        return {Row(**row).label: row for row in self.results["suites"][suite]["rows"]}

    def figures(self, suite):
        return {label: row["figures"] for label, row in self.rows(suite).items()}

    def targets(self, suite):
        return {target["name"]: target for target in self.results["suites"][suite]["targets"]}


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Run `hotplate bench` or another `command`. Jobs run in this process, to save imports."""
    # On a busy machine, threads that wait for each other make tiny models ten times slower.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(model, *flags, command=hotplate_bench, real_workers=False):
        if not real_workers:
            monkeypatch.setattr("hotplate.bench.harness.WorkerProcess", InProcessWorker)
            monkeypatch.setattr("hotplate.bench.meters.link_speed", lambda device: 1e9)
            monkeypatch.setattr("hotplate.bench.meters.WARM_UP_STEPS", 1)
        file = tmp_path / "bench.json"
        assert command(list(map(str, ("--model", model, "--json", file, *QUICK, *flags)))) == 0
        return Run(json.loads(file.read_text()), capsys.readouterr().out)

    return run
