"""The example's `serve run` config on a local Ray, with two replicas of which one is killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import urllib3
import yaml
from served import ENVIRONMENT, Endpoint, assert_shows, eventually, file_of, picture, plain_image

from hotplate.serve.access import is_loopback

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray.yaml"
# `serve run` joins the Ray that is running. One that it started itself would have a dashboard.
SERVE_RUN = """
import sys, ray
from ray.serve.scripts import cli

def keep_replicas_on_loopback():  # Ray has no setting for this port, and opens it everywhere
    from ray.serve._private import replica
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")

ray.init("local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
         object_store_memory=80 << 20, namespace="serve", _temp_dir=sys.argv[1],
         runtime_env={"worker_process_setup_hook": keep_replicas_on_loopback})
cli(["run", sys.argv[2]])
"""
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the address
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # if inherited, it would open every interface
    "RAY_enable_worker_prestart": "0",
}


@pytest.fixture
def cluster(files, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = yaml.safe_load(EXAMPLE.read_text())
    config["http_options"]["port"] = port
    (application,) = config["applications"]
    application["args"] |= {"models": {name: str(files / name) for name in "ab"}}
    application["args"] |= {"lora_dir": str(files / "loras"), "device": "cpu", "compile": False}
    (replicas,) = application["deployments"]
    replicas["ray_actor_options"]["num_gpus"] = 0
    replicas["autoscaling_config"] |= {"initial_replicas": 2, "max_replicas": 2}
    (tmp_path / "ray.yaml").write_text(yaml.safe_dump(config))
    # Without this file Ray asks the clouds' metadata addresses where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    environment = os.environ | ENVIRONMENT | LOOPBACK_ONLY | {"HOME": str(tmp_path)}

    # pytest's own folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        command = [sys.executable, "-c", SERVE_RUN, short, tmp_path / "ray.yaml"]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        endpoint = Endpoint(port)
        endpoint.process = psutil.Process(process.pid)

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                text = endpoint.http("GET", "/metrics").data.decode()
                return text.count("hotplate_queued_images{") == 2

        try:
            eventually(is_up, pause=0.5)
            yield endpoint
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [endpoint.process, *endpoint.process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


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

    processes = [p for p in cluster.process.children(recursive=True) if p.status() != "zombie"]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert listening and all(map(is_loopback, listening))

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
