"""`hotplate serve --ray`. Ray is only ever started through that command, with its settings."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
from served import Server, assert_shows, eventually, file_of, picture, plain_image

from hotplate import HotplateError, HotplateWarning
from hotplate.cli import main
from hotplate.serve import local_ray
from hotplate.serve.access import is_loopback


@pytest.fixture
def cluster(files, tmp_path, monkeypatch):
    flags = ["--ray", "--replicas=2", "--no-compile", "--lora-dir", files / "loras"]
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "b").symlink_to(files / "b")
    # pytest's own folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        with Server(tmp_path, *flags, "--model", files / "a", "b=~/b") as server:
            try:
                yield server.wait_until_ready()
            finally:
                for each in processes_of(server):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


def processes_of(server):
    if server.process.poll() is not None:
        return []
    own = psutil.Process(server.process.pid)
    return [each for each in (own, *own.children(recursive=True)) if is_alive(each)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_two_replicas_and_the_death_of_one(cluster, files):
    holders = {model: cluster.generate(model=model).replica for model in "ab"}
    assert holders["a"] != holders["b"]
    assert [cluster.generate(model=m).replica for m in "abba"] == [holders[m] for m in "abba"]
    assert cluster.metric("batch_size_count", model="a", replica=holders["a"]) == 3

    edited = cluster.edit(file_of(picture()), lora={"name": "styles/oil"})
    loras = {files / "loras/styles/oil.safetensors": 1.0}
    assert_shows(edited.data[0], plain_image(image=picture(), loras=loras))
    with pytest.raises(openai.BadRequestError, match="use size 64x64"):
        cluster.generate(size="61x67")
    assert cluster.http("GET", "/v1/models", headers={"Origin": "http://other.test"}).status == 403

    steps = cluster.metric("steps_total")
    with cluster.occupied():
        pass
    cluster.generate()
    assert cluster.metric("steps_total") - steps < 200

    processes = processes_of(cluster)
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening and all(map(is_loopback, listening))

    (logs,) = Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*/logs")
    assert "Usage reporting is disabled" in (logs / "dashboard.log").read_text()
    (reporter,) = (each for each in processes if "UsageStatsHead" in " ".join(each.cmdline()))
    assert Path(reporter.environ()["HOME"], "ray_bootstrap_config.yaml").is_file()

    replicas = [each for each in processes if ":Replica" in " ".join(each.cmdline())]
    assert len(replicas) == 2
    victim = next(r for r in replicas if any(holders["a"] in f.path for f in r.open_files()))
    with ThreadPoolExecutor(8) as pool:
        with cluster.occupied():
            jobs = [pool.submit(cluster.generate, model="ab"[n % 2], seed=n) for n in range(8)]
            eventually(lambda: cluster.metric("queued_images", replica=holders["a"]) == 4)
            victim.send_signal(signal.SIGKILL)
        for seed, job in enumerate(jobs):
            assert job.result().replica != holders["a"]
            assert_shows(job.result().data[0], plain_image(weights=seed % 2, seed=seed))

    processes = processes_of(cluster)
    with ThreadPoolExecutor(1) as pool:
        steps = cluster.metric("steps_total")
        last = pool.submit(cluster.generate, model="b", num_inference_steps=100)
        eventually(lambda: cluster.metric("steps_total") > steps)
        cluster.process.terminate()
        assert last.result().size == "64x64"
    assert cluster.process.wait(180) == 0
    eventually(lambda: not any(map(is_alive, processes)))


def test_ray_is_started_with_the_private_settings_whatever_is_inherited(monkeypatch, tmp_path):
    """The `ray` that is imported here is a file that only records how it is called."""
    (tmp_path / "ray.py").write_text(
        "import os, pathlib\n"
        "environment = dict(os.environ)\n"
        "def init(*arguments, **options):\n"
        "    global call, hint\n"
        "    call = arguments, options\n"
        "    hint = (pathlib.Path.home() / 'ray_bootstrap_config.yaml').read_text()\n"
        "def shutdown(): pass\n"
    )
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "RAY_TMPDIR": "kept"})
    os.environ |= {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_USAGE_STATS_ENABLED": "1"}
    monkeypatch.setattr(local_ray.signal, "signal", lambda *_: None)
    monkeypatch.setitem(sys.modules, "ray", None)  # so that the real one, or none, is put back
    with pytest.raises(HotplateError, match="a process of its own"), local_ray._private_ray():
        pass
    del sys.modules["ray"]
    monkeypatch.syspath_prepend(tmp_path)
    with (
        pytest.warns(HotplateWarning, match="ignores RAY_SERVE_THROUGHPUT_OPTIMIZED, RAY_USAGE"),
        local_ray._private_ray() as ray,
    ):
        (address,), options = ray.call
    assert len(ray.environment.pop("RAY_AUTH_TOKEN")) == 64
    assert {name: value for name, value in ray.environment.items() if "RAY_" in name} == {
        "RAY_TMPDIR": "kept",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_enable_worker_prestart": "0",
    }
    assert (address, options["include_dashboard"]) == ("local", False)
    assert (options["resources"], ray.hint) == ({"TPU": 0}, "provider: {type: local}")
    assert options["runtime_env"]["env_vars"] == {"HOME": str(tmp_path)}
    assert list(tmp_path.glob("*.yaml")) == []


def test_a_port_beyond_loopback_stops_the_server(monkeypatch):
    def listening_on(ip, port):
        found = SimpleNamespace(status="LISTEN", laddr=SimpleNamespace(ip=ip, port=port))
        monkeypatch.setattr(psutil.Process, "net_connections", lambda _: [found])

    for ip, port in (("::ffff:127.0.0.1", 1), ("0.0.0.0", 8000)):
        listening_on(ip, port)
        local_ray._require_loopback(8000)
    listening_on("::", 1)
    with pytest.raises(HotplateError, match="listens on :::1"):
        local_ray._require_loopback(8000)


@pytest.mark.parametrize(
    ("settings", "node", "wanted"),
    [
        ({}, {"CPU": 32, "GPU": 4}, (4, 1, 8)),
        ({"replicas": 3}, {"CPU": 32, "GPU": 4}, (3, 1, 10)),
        ({}, {"CPU": 8}, (1, 0, 8)),
        ({"device": "cpu", "replicas": 3}, {"CPU": 2, "GPU": 1}, (3, 0, 0.66)),
        ({"replicas": 2}, {"CPU": 8, "GPU": 1}, "finds 1 for 2"),
        ({"device": "cuda"}, {"CPU": 8}, "finds 0 for 1"),
    ],
)
def test_replicas_share_the_gpus_and_the_cores(settings, node, wanted, config_of):
    if isinstance(wanted, str):
        with pytest.raises(HotplateError, match=wanted):
            local_ray._replicas(config_of(**settings), node)
    else:
        chosen = local_ray._replicas(config_of(**settings), node)
        assert (chosen["num_replicas"], *chosen["ray_actor_options"].values()) == wanted


def test_what_is_wrong_is_refused_before_ray_starts(monkeypatch, capsys):
    monkeypatch.setattr(local_ray, "_private_ray", lambda: pytest.fail("refused too late"))
    monkeypatch.delenv("HOTPLATE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in (
            (["--ray", "--host=0.0.0.0"], "--no-auth"),
            (["--ray", f"--port={taken.getsockname()[1]}"], "choose another --port"),
            (["--ray", "--model=b=./gone"], "'b' is not at './gone'"),
            (["--replicas=2"], "add --ray"),
        ):
            assert main(["serve", "--model=a=org/name", *flags]) != 0
            assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.native
def test_a_replica_builds_in_the_background_and_takes_its_helper_along(
    files, tmp_path, monkeypatch
):
    flags = ["--ray", "--replicas=1", "--compile=background", "--cache-dir", tmp_path / "cache"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        with Server(tmp_path, *flags, "--model", files / "a") as server:
            try:
                assert_shows(server.wait_until_ready().generate().data[0], plain_image())
                assert server.metric("programs_pending") > 0
                eventually(lambda: list(tmp_path.glob("cache/staging/*")))
            finally:
                processes = processes_of(server)
                server.process.terminate()
                server.process.wait(120)
    eventually(lambda: not any(map(is_alive, processes)), 30)
    assert not list(tmp_path.glob("cache/staging/*"))
