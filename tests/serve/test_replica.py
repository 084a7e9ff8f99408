"""A replica in this process, with a stand-in for Ray's multiplexing. No Ray is started."""

import asyncio
import io
import logging
import threading
from types import SimpleNamespace

import diffusers
import pytest

from hotplate.serve.request import checked_request

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


def multiplexed(**_):
    """As in Ray, the first caller loads, and nothing is kept if it is cancelled."""
    models, lock = {}, asyncio.Lock()

    def wrap(load):
        async def get(name):
            async with lock:
                if name not in models:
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
    config = config_of(models={"a": str(files / "a")}, device="cpu", compile=False, warm_up=False)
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


def test_the_end_of_a_long_prompt_stays_out_of_the_log(replica, diffusers_log):
    asyncio.run(replica.ask(prompt="a red fox " * 80))
    assert "truncated" not in diffusers_log.getvalue()
