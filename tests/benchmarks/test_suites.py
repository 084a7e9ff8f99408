"""The project's own suites on tiny models, through `python -m benchmarks`."""

import subprocess
import sys
from pathlib import Path

import pytest
from benching import settings

from benchmarks.__main__ import main
from benchmarks.suites import interfaces, scale

EAGER = ("--no-compile", "--contenders", "hotplate")


def test_the_module_runs_from_the_repositorys_root():
    command = [sys.executable, "-m", "benchmarks", "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "--rank-correlation" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--suites soak --batch 2", "takes no --batch"),
        ("--suites interfaces", "needs a whole pipeline"),
        ("--suites scale", "needs flux"),
        ("--rank-correlation", "add --suites quantize"),
    ],
)
def test_flags_that_do_not_fit(capsys, flags, message):
    assert main(["--model=sdxl", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_many_swaps_are_watched_for_growth_and_drift(bench, saved_ddpm):
    run = bench(saved_ddpm, "--suites", "swap", "--swaps", 3, *EAGER, command=main)
    ours, targets = run.figures("swap")["hotplate"], run.targets("swap")
    growth = targets["growth of host RAM over 3 swaps / one checkpoint"]["value"]
    assert growth == ours["host_growth_bytes"] / ours["weight_bytes"]
    assert targets["drift of the output"]["met"]


@pytest.mark.slow
def test_every_figure_of_a_bundle_is_measured(bench, saved_ddpm):
    flags = ("--suites", "start", "--memory", "300KiB", *EAGER)
    run = bench(saved_ddpm, *flags, command=main, real_workers=True)
    assert list(run.rows("start")) == ["hotplate", "hotplate in 300KiB"]
    for name, target in run.targets("start").items():
        needs_a_peer = name.endswith(("plain", "compile-whole", "flashpack"))
        assert (target["value"] is None) == needs_a_peer


@pytest.mark.slow
def test_scale_holds_each_operation_to_the_growth_of_its_job(bench, monkeypatch):
    monkeypatch.setattr(scale, "SCALE_FACTOR", 2)
    run = bench("flux", "--suites", "scale", "--depth", 1, "--no-compile", command=main)
    rows, targets = run.figures("scale"), run.targets("scale")
    ours, plain = (rows[f"{name}, blocks: save"] for name in ("hotplate", "plain"))
    assert ours["tenfold_to_plain_ratio"] == ours["tenfold_s"] / plain["tenfold_s"]
    assert targets["blocks: save, growth"]["value"] == ours["tenfold_s"] / ours["usual_s"]
    assert (len(rows), len(targets)) == (23, 13)
    assert [name for name, target in targets.items() if target["limit"] == 1.25] == [
        "checkpoints: switch and step, growth",
        "checkpoints: step, growth",
        "LoRAs: load one more, growth",
        "LoRAs: switch and step, growth",
        "LoRAs: step with one, growth",
    ]


@pytest.mark.slow
def test_soak(bench, saved_pipeline):
    flags = ("--suites", "soak", "--requests", 12, "--clients", 4, *EAGER)
    figures = bench(saved_pipeline("sdxl"), *flags, command=main).figures("soak")["hotplate"]
    assert figures["lost"] == 0
    assert figures["worst_image_db"] > 50 > figures["nearest_other_image_db"]


@pytest.mark.slow
def test_all_features_give_one_image_through_each_interface(bench, saved_pipeline, monkeypatch):
    monkeypatch.setattr(interfaces, "_SIZES", {"large": (1, 1.25)})  # a command takes seconds
    flags = ("--suites", "interfaces", "--contenders", "hotplate-all", "--no-compile")
    flags += ("--memory", "2MiB", "--height", 32, "--width", 64, "--cache-interval", 2)
    run = bench(saved_pipeline("sdxl"), *flags, command=main)
    (figures,) = run.figures("interfaces").values()
    served = figures["large_server_s"] / figures["large_python_s"]
    values = [target["value"] for target in run.targets("interfaces").values()]
    assert values == [None, None, None, served, 100]
    assert "large_command_s" in figures


def test_the_sizes_of_interfaces_are_odd_multiples_of_16():
    assert interfaces.odd_sizes(settings()) == {"small": (400, 528), "large": (1040, 1296)}
    assert interfaces.odd_sizes(settings(height=8, width=8))["small"] == (16, 16)
