"""A replica in this process, with a stand-in for Ray's multiplexing. No Ray is started."""

import asyncio
import gc
import io
import logging
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
import yaml

from hotplate import HotplateError
from hotplate.serve.request import checked_request

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


def multiplexed(max_num_models_per_replica):
    """As in Ray, the first caller loads, and nothing is kept if it is cancelled."""
    models, lock = {}, asyncio.Lock()

    def wrap(load):
        async def get(name):
            async with lock:
                if name not in models:
                    if len(models) == max_num_models_per_replica:
                        del models[next(iter(models))]
                    models[name] = await load(name)
            return models[name]

        return get

    return wrap


@pytest.fixture
def diffusers_log(monkeypatch):
    logger, handler = diffusers.utils.logging.get_logger(), logging.StreamHandler(io.StringIO())
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.WARNING)
    yield handler.stream
    logger.setLevel(level)


@pytest.fixture
def replica(config_of, files, monkeypatch, diffusers_log):
    from hotplate.serve import ray  # here, since it takes seconds and every process collects this

    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="only"))
    stand_in = SimpleNamespace(multiplexed=multiplexed, get_replica_context=lambda: context)
    monkeypatch.setattr(ray, "serve", stand_in)
    models = {name: str(files / name) for name in "ab"}
    models["odd"] = {"path": models["a"], "size": "61x67"}
    settings = {"device": "cpu", "compile": False, "warm_up": False, "lora_dir": files / "loras"}
    config = config_of(models=models, **settings)
    replica = ray.Replica(config, 1)
    fields = {"prompt": "a fox", "num_inference_steps": 1}
    replica.ask = lambda **more: replica.generate(checked_request(fields | more, config))
    yield replica
    replica._engine.worker.close()
    replica._thread.join()


def test_a_load_outlives_the_client_that_began_it(replica):
    began, left, loads, load = threading.Event(), threading.Event(), [], replica._engine.load

    def slow_load(name):
        loads.append(name)
        began.set()
        left.wait(60)
        return load(name)

    async def leave_and_return():
        first = asyncio.create_task(replica.ask())
        await asyncio.to_thread(began.wait, 60)
        first.cancel()
        await asyncio.wait([first])
        left.set()
        return await replica.ask()

    replica._engine.load = slow_load
    assert asyncio.run(leave_and_return())["replica"] == "only"
    assert loads == ["a"]


def test_a_replica_that_has_stopped_sends_the_gateway_elsewhere(replica):
    replica._engine.worker.close()
    assert asyncio.run(replica.ask()).status == 503


@pytest.mark.parametrize("when", ["loading", "drawing"])
def test_a_replica_whose_device_is_lost_exits_before_it_answers(replica, monkeypatch, when):
    events = []

    def fault(*args, **kwargs):
        monkeypatch.setattr(torch, "ones", fault)
        raise RuntimeError("an illegal memory access was encountered")

    def exit(status):
        time.sleep(0.1)  # in which an answer that did not wait would get ahead
        events.append(f"exit {status}")

    place = {"loading": "model.ServedModel.__init__", "drawing": "worker.run_batch"}[when]
    monkeypatch.setattr(f"hotplate.serve.{place}", fault)
    monkeypatch.setattr("os._exit", exit)
    events.append(asyncio.run(replica.ask()).status)
    assert events == ["exit 1", 503]


@pytest.mark.parametrize(("variable", "threads"), [("1", [8]), ("3", [])])
def test_a_replica_uses_its_gpus_share_of_the_cores(monkeypatch, variable, threads):
    from hotplate.serve import ray

    own, chosen = {"CPU": 1.0, "GPU": 1.0}, []
    nodes = [{"NodeID": id, "Resources": {"CPU": 16.0 * id, "GPU": 4.0}} for id in (1, 2)]
    context = SimpleNamespace(get_assigned_resources=lambda: own, get_node_id=lambda: 2)
    cluster = SimpleNamespace(
        is_initialized=lambda: True, get_runtime_context=lambda: context, nodes=lambda: nodes
    )
    monkeypatch.setattr(ray, "ray", cluster)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    ray._use_spare_cores()
    assert chosen == threads


def test_the_example_is_a_config_that_ray_and_the_application_accept(tmp_path):
    from ray.serve.schema import ServeDeploySchema

    from hotplate.serve import ray

    text = (Path(__file__).parents[2] / "examples" / "ray.yaml").read_text()
    deployed = ServeDeploySchema.model_validate(yaml.safe_load(text))
    (application,) = deployed.applications
    assert application.import_path == f"{ray.__name__}:app"
    arguments = application.args | {"lora_dir": str(tmp_path)}
    config, replicas = ray.app(arguments)._bound_deployment.init_args
    assert (config.trust_programs, deployed.http_options.host) == (True, "127.0.0.1")
    assert [each.name for each in application.deployments] == [replicas._bound_deployment.name]
    with pytest.raises(HotplateError, match="CUDA_VISIBLE_DEVICES"):
        ray.app(arguments | {"device": "cuda:1"})


def test_the_end_of_a_long_prompt_stays_out_of_the_log(replica, diffusers_log):
    asyncio.run(replica.ask(prompt="a red fox " * 80, lora={"name": "styles/oil"}))
    assert "truncated" not in diffusers_log.getvalue()
    assert "No LoRA keys" not in diffusers_log.getvalue()


def test_a_checkpoint_that_makes_way_is_freed_before_the_next_loads(replica):
    load, earlier, held = replica._engine.load, [], []

    def watched_load(name):
        held.append(sum(model() is not None for model in earlier))
        checkpoint = load(name)
        earlier.append(weakref.ref(checkpoint.pipe.unet))
        return checkpoint

    async def take_turns():
        for model in "aba":
            await replica.ask(model=model)

    replica._engine.load = watched_load
    gc.disable()  # as it nearly is for old objects in a process that has imported torch
    try:
        asyncio.run(take_turns())
    finally:
        gc.enable()
    assert held == [0, 0, 0]


def test_a_bad_default_size_is_not_blamed_on_the_client(replica, caplog):
    assert asyncio.run(replica.ask(model="odd", size="64x64")).status == 500
    assert "use size 64x64" in caplog.text


def test_arguments_as_serve_run_gives_them(monkeypatch):
    from hotplate.serve import ray

    monkeypatch.delenv("HOTPLATE_API_KEY", raising=False)
    texts = {"device": "CPU", "compile": "false", "cache-interval": "3", "models-per-replica": "2"}
    gateway = ray.app({"models": {1.5: "unused"}} | texts)._bound_deployment
    config, replicas = gateway.init_args
    assert list(config.models) == ["1.5"]
    assert (config.options["compile"], config.options["cache_interval"]) == (False, 3)
    assert replicas._bound_deployment.init_args[1] == 2
    assert replicas._bound_deployment.ray_actor_options["num_gpus"] == 0
