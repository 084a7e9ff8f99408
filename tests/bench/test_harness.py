"""Runs with real worker processes."""

import importlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch
from benching import hotplate_bench, settings

from hotplate.bench.harness import Harness

SLEEPER = """
from hotplate.bench import turns
def measure(job):
    return turns.take(step_s=lambda: 2)
"""


def test_hotplates_rows_share_programs_but_for_autotuned_ones(tmp_path):
    def cache(contender, **options):
        return Harness(settings(), tmp_path).job(contender, options=options).cache_folder

    assert cache("hotplate") == cache("hotplate-quantized") == cache("hotplate", memory="1GiB")
    assert cache("hotplate", compile="max") == cache("hotplate-quantized", compile="max")
    apart = cache("hotplate"), cache("hotplate", compile="max"), cache("compile-whole")
    assert len({*apart, cache("compile-tuned")}) == 4


@pytest.mark.slow
def test_a_worker_of_the_start_suite_leaves_importing_diffusers_to_the_contender():
    code = "import sys, hotplate.bench.worker, hotplate.bench.suites.start; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert {"diffusers", "transformers"}.isdisjoint(done.stdout.split())


@pytest.mark.slow
def test_workers_report_their_figures_and_outputs(bench, saved_ddpm):
    run = bench(saved_ddpm, "--no-compile", "--contenders", "plain", "hotplate", real_workers=True)
    assert run.results["complete"]
    assert run.results["versions"]["torch"] in torch.__version__
    assert run.figures("speed")["hotplate"]["error"] < 1e-5
    assert {"step_to_hotplate_ratio", "image_s"} <= run.figures("speed")["plain"].keys()


@pytest.mark.slow
def test_a_worker_that_dies_in_its_sleep_fails_its_row(tmp_path, monkeypatch):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    job = Harness(settings(), tmp_path).start(importlib.import_module("sleeper").measure, "plain")
    assert job.is_paused
    assert job.take_turn() == {"step_s": 2}
    (worker,) = (x for x in psutil.Process().children() if "hotplate.bench.worker" in x.cmdline())
    worker.kill()
    assert job.take_turn() == {} and not job.is_paused
    assert job.row.reason == "ended by a signal: Killed"


@pytest.mark.slow
def test_a_terminated_run_stops_its_worker_and_keeps_its_rows(saved_ddpm, tmp_path):
    file = tmp_path / "bench.json"
    command = [sys.executable, "-m", "hotplate", "bench", "--model", saved_ddpm, "--json", file]
    command += ["--device", "cpu", "--suites", "swap", "--no-compile", "--rounds", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert b"swap: hotplate\n" in run.stderr
        time.sleep(0.5)  # the line comes just before the worker starts
        (worker,) = psutil.Process(run.pid).children()
        run.terminate()
        printed = run.stdout.read()
    assert run.returncode == 130
    assert not worker.is_running()
    assert b"needs an accelerator" in printed
    results = json.loads(file.read_text())
    assert not results["complete"]
    assert [row["contender"] for row in results["suites"]["swap"]["rows"]] == ["plain"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--model", "./missing"], "does not exist"), (["--timeout", "1"], "raise --timeout")],
)
def test_a_failed_preflight_gives_one_message(flags, message, capsys):
    assert hotplate_bench(["--model", "sdxl", "--device", "cpu", *flags]) == 1
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert printed.out == ""


@pytest.mark.gpu
def test_offloading_and_swapping_run_on_cuda(bench, saved_pipeline):
    flags = ["--device", "cuda", "--no-compile", "--suites", "swap", "stream", "--memory", "1GiB"]
    flags += ["--contenders", "plain", "hotplate", "group-offload"]
    run = bench(saved_pipeline("sd15"), *flags, real_workers=True)
    rows = [row for suite in ("swap", "stream") for row in run.rows(suite).values()]
    assert [row["reason"] for row in rows] == [None] * 6
    assert all("switch_s" in figures for figures in run.figures("swap").values())
    assert 0 < run.figures("stream")["hotplate in 1GiB"]["peak_bytes"] <= 1 << 30
    assert run.figures("stream")["group-offload"]["error"] < 0.05
