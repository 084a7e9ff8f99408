"""`hotplate bench`: real runs on tiny models. Structure and arithmetic are checked, never speed."""

import json
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
import tiny
import torch

from hotplate.bench import peers, random_models
from hotplate.bench.results import Row, render
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.bench.suites import speed, stream
from hotplate.bench.workload import Workload
from hotplate.cli import main

QUICK = ["--steps", "2", "--rounds", "1", "--round-steps", "1", "--swaps", "3"]


def settings(**given):
    return Settings(**dict.fromkeys(Settings.__annotations__) | given)


def bench(model, folder, *flags):
    """Return the exit status, the JSON, and each suite's rows by contender and budget."""
    file = folder / "bench.json"
    status = main(["bench", "--model", str(model), "--json", str(file), *QUICK, *flags])
    results = json.loads(file.read_text())
    rows = {
        name: {(row["contender"], row["memory"]): row for row in suite["rows"]}
        for name, suite in results["suites"].items()
    }
    return status, results, rows


@pytest.fixture(autouse=True)
def one_thread_per_worker(monkeypatch):
    """On a busy machine, threads that wait for each other make tiny models ten times slower."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd15")
    tiny.pipeline("sd15").save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_every_suite_runs_and_its_ratios_follow_from_its_figures(model, tmp_path, capsys):
    flags = ["--device", "cpu", "--no-compile", "--suites", "speed", "swap", "stream"]
    flags += ["--contenders", "plain", "hotplate", "group-offload", "--memory", "3MiB"]
    status, results, rows = bench(model, tmp_path, *flags)
    assert status == 0
    assert results["complete"]
    assert results["versions"]["torch"] in torch.__version__
    size = sum(weight.nbytes for weight in tiny.pipeline("sd15").unet.parameters())
    link = results["hardware"]["link_bytes_per_s"]

    plain, ours = (rows["speed"][name, None]["figures"] for name in ("plain", "hotplate"))
    assert ours["step_to_plain_ratio"] == ours["step_s"] / plain["step_s"]
    assert ours["error"] < 1e-5
    assert {"first_step_s", "image_s"} <= ours.keys() & plain.keys()
    assert "cold_build_s" not in ours
    assert [target["met"] for target in results["suites"]["speed"]["targets"]] == [None] * 3

    swap = rows["swap"]["hotplate", None]["figures"]
    assert (swap["weight_bytes"], swap["link_s"], swap["drift"]) == (size, size / link, 0)
    assert swap["host_to_weights_ratio"] == swap["host_bytes"] / (2 * size)

    resident = rows["stream"]["hotplate", None]["figures"]
    streamed = rows["stream"]["hotplate", 3 << 20]["figures"]
    assert 0 < streamed["streamed_bytes"] < 1.1 * size
    bound = max(resident["step_s"], streamed["streamed_bytes"] / link)
    assert streamed["step_to_bound_ratio"] == streamed["step_s"] / bound
    targets = {target["name"]: target for target in results["suites"]["stream"]["targets"]}
    assert targets["hotplate in 3MiB: peak / budget"]["value"] == streamed["peak_bytes"] / (3 << 20)
    assert targets["hotplate in 3MiB: error to resident"]["met"]

    printed = capsys.readouterr().out
    for absent in (rows["swap"]["plain", None], rows["stream"]["group-offload", None]):
        assert absent["figures"] == {}
        assert absent["reason"].startswith("needs an accelerator")
        assert f"({absent['reason']})" in printed


@pytest.mark.slow
def test_a_terminated_run_stops_its_worker_and_keeps_its_rows(model, tmp_path):
    file = tmp_path / "bench.json"
    command = [sys.executable, "-m", "hotplate", "bench", "--model", model, "--json", file]
    command += ["--device", "cpu", "--suites", "swap", "--no-compile", "--swaps", "1000000"]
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
    [
        (["--rounds", "0"], "not a whole number"),
        (["--memory", "8GiB"], "add --suites stream"),
        (["--suites", "stream", "--memory", "lots"], "not an amount of memory"),
        (["--contenders", "cache-dit"], "leaves speed with none"),
        (["--prompt", "a fox"], "takes no --prompt"),
        (["--device", "abacus"], "not a device"),
        (["--json", "missing/bench.json"], "cannot write"),
        (["--model", "./missing"], "does not exist"),
        (["--timeout", "1"], "raise --timeout"),
    ],
)
def test_bad_input_gives_one_message(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--model", "sdxl", "--device", "cpu", *flags]) != 0
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert printed.out == ""


class InstantRunner(Runner):
    """Its jobs take 9 s with an empty cache and 1 s after that."""

    def __init__(self, folder, **given):
        self.settings = settings(contenders=["compile-whole"], **given)
        self.folder, self.facts = folder, {"versions": {}}

    def measure(self, suite, contender, memory=None, first_step_only=False):
        first = 1 if self.caches(contender).exists() else 9
        self.caches(contender).mkdir(parents=True, exist_ok=True)
        return Row(contender, figures={"first_step_s": first, "step_s": 0.5})


def test_a_cold_start_is_never_shown_as_a_warm_one_nor_the_reverse(tmp_path):
    def starts(**given):
        (row,) = speed.run(InstantRunner(tmp_path, **given))
        return row.figures.get("cold_build_s"), row.figures.get("first_step_s")

    assert starts(skip_cold=True) == (None, None)
    assert starts(skip_cold=True) == (None, 1)
    assert starts(skip_cold=True, model="another") == (None, None)
    assert starts(skip_cold=False) == (9, 1)


def test_speed_targets_compare_with_the_right_peer():
    rows = [
        Row("hotplate", figures={"cold_build_s": 60, "first_step_s": 0.5, "step_s": 0.03}),
        Row("compile-regional", figures={"cold_build_s": 10, "first_step_s": 4, "step_s": 0.02}),
        Row("compile-whole", figures={"first_step_s": 10, "step_s": 0.04}, reason="crashed"),
    ]
    targets = speed.targets(rows, settings())
    assert [(target.value, target.met) for target in targets] == [
        (1.5, False),
        (0.05, True),
        (None, None),
    ]
    lines = render("speed", rows, targets).splitlines()
    assert lines[3].split() == ["compile-whole", "-", "10.00", "s", "40.0", "ms", "(crashed)"]
    assert [line.split()[0] for line in lines[4:]] == ["MISSED", "met", "not"]


def test_on_cuda_steps_are_judged_with_rewrites_and_a_cold_build_without(monkeypatch, tmp_path):
    def mode(contender, device="cuda", compile=True):
        job = Job(settings(device=torch.device(device), compile=compile), tmp_path, contender)
        Workload(job, None, None).accelerate(None)
        return given.pop()

    given = []
    monkeypatch.setattr(
        "hotplate.accelerate", lambda _, **options: given.append(options["compile"])
    )
    assert mode("hotplate") == mode("hotplate-quantized") == "max"
    assert mode("hotplate-default") is mode("hotplate", "cpu") is True
    assert mode("hotplate", compile=False) is False
    rows = [
        Row("hotplate", figures={"cold_build_s": 90, "step_s": 1}),
        Row("hotplate-default", figures={"cold_build_s": 30, "step_s": 3}),
        Row("compile-whole", figures={"cold_build_s": 60, "step_s": 4}),
    ]
    step, _, cold = speed.targets(rows, settings(device=torch.device("cuda"), compile=True))
    assert (step.value, cold.value) == (0.25, 0.5)


def test_stream_targets_compare_at_the_same_budget():
    small, large = 8 << 30, 16 << 30
    times = {("group-offload", None): 4, ("cache-dit", small): 6, ("cache-dit", large): 1}
    times |= {("cache-dit-compiled", small): 5, ("hotplate", small): 3, ("hotplate", large): 2}
    rows = [Row(*key, figures={"step_s": time}) for key, time in times.items()]
    targets = stream.targets(rows, settings(model="flux", weights="float8"))
    assert [(t.value, t.limit) for t in targets if t.value is not None] == [
        (3 / 4, 0.5),
        (3 / 5, 1),
        (2 / 4, 1),
        (2 / 1, 1),
    ]


@pytest.mark.parametrize(("name", "count"), [("flux", 11_901_408_320), ("sdxl", 2_567_463_684)])
def test_random_models_have_the_real_size_and_accept_their_inputs(name, count):
    chosen = {"model": name, "dtype": torch.bfloat16, "height": 64, "width": 128, "batch": 3}
    assert random_models.skeleton(settings(**chosen)).num_parameters() == count
    shallow = settings(**chosen, depth=1)
    with torch.device("meta"), torch.no_grad():
        inputs = random_models.inputs(shallow)
        (output,) = random_models.skeleton(shallow)(**inputs)
    assert output.shape == {"flux": (3, 32, 64), "sdxl": (3, 4, 8, 16)}[name]


def test_regional_compile_finds_blocks_that_the_model_does_not_list():
    blocks = peers.repeated_blocks(tiny.pipeline("sd3").transformer)
    assert Counter(type(block).__name__ for block in blocks) == {"JointTransformerBlock": 4}


def test_cache_dit_keeps_what_fits_and_streams_the_rest_evenly():
    sizes = dict.fromkeys("abcdef", 10)
    assert peers.spread(sizes, 30) == ["a", "c", "e"]
    assert peers.spread(sizes, 60) == []
    assert peers.spread(sizes, 9) == list(sizes)


@pytest.mark.gpu
def test_offloading_and_swapping_run_on_cuda(model, tmp_path):
    flags = ["--device", "cuda", "--no-compile", "--suites", "swap", "stream", "--memory", "1GiB"]
    flags += ["--contenders", "plain", "hotplate", "group-offload"]
    status, _, rows = bench(model, tmp_path, *flags)
    assert status == 0
    assert [row["reason"] for suite in rows.values() for row in suite.values()] == [None] * 6
    assert all("switch_s" in row["figures"] for row in rows["swap"].values())
    assert 0 < rows["stream"]["hotplate", 1 << 30]["figures"]["peak_bytes"] <= 1 << 30
    assert rows["stream"]["group-offload", None]["figures"]["error"] < 0.05


@pytest.mark.slow
def test_the_suites_of_images_adapters_and_reuse(model, tmp_path):
    flags = ["--device", "cpu", "--no-compile", "--samples", "1", "--cache-interval", "2"]
    flags += ["--suites", "image", "profile", "lora", "conditioning", "reuse"]
    status, _, rows = bench(model, tmp_path, *flags, "--contenders", "hotplate", "hotplate-cached")
    assert status == 0
    ours = {suite: table["hotplate", None]["figures"] for suite, table in rows.items()}
    cached, profile = rows["reuse"]["hotplate-cached", None]["figures"], ours["profile"]
    assert cached["speed_ratio"] == ours["reuse"]["image_s"] / cached["image_s"]
    assert 10 < cached["psnr_db"] < 100 and ours["image"]["image_s"] > 0
    assert profile["programs_s"] == 0 < profile["other_operations_s"]
    assert profile["remainder_s"] == profile["step_s"] - profile["other_operations_s"]
    assert {"switch_s", "step_to_bare_ratio"} <= ours["lora"].keys()
    assert {"controlnet_swept_s", "ip_adapter_swept_s"} <= ours["conditioning"].keys()
