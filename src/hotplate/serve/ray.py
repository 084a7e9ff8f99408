"""The server as a Ray Serve application, for `hotplate serve --ray` or a cluster.

The gateway has the routes, and imports no torch. Each replica has an engine and one device.
"""

import asyncio
import contextlib
import gc
import os
import threading
from typing import TYPE_CHECKING, Any

from hotplate.errors import HotplateError, OptionError

try:
    import ray
    from fastapi import FastAPI
    from prometheus_client import Metric
    from ray import serve
    from ray.exceptions import RayActorError
    from ray.serve.exceptions import BackPressureError, RayServeException
except ImportError as error:
    raise HotplateError(
        f"serving with Ray needs {error.name or 'more packages'}; run `pip install '.[ray]'` in "
        "hotplate's clone"
    ) from error

from hotplate.serve.app import create_app
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError, log
from hotplate.serve.request import ImageRequest
from hotplate.serve.settings import make_config

if TYPE_CHECKING:
    from hotplate.serve.model import ServedModel

_ATTEMPTS = 3  # a request that itself kills replicas must not go through all of them
_SCRAPE_SECONDS = 5
_DRAIN_SECONDS = 600


class Replica:
    """A Ray deployment with one device, which loads models as requests name them."""

    def __init__(self, config: Config, capacity: int) -> None:
        from hotplate.runtime.background import stop_all
        from hotplate.serve.engine import Engine

        self._stop_builds = stop_all
        _use_spare_cores()
        self._engine = engine = Engine(config)
        self._thread = threading.Thread(target=self._work, name="hotplate", daemon=True)
        self._thread.start()

        async def load(name: str) -> "ServedModel":
            # Ray only forgets the checkpoint that makes way, and its modules are in cycles.
            engine.worker.between_batches(gc.collect)
            loaded = engine.worker.between_batches(lambda: engine.load(name))
            return await asyncio.wrap_future(loaded)

        # Ray tells its routers which names this holds, and drops the least recently used.
        self._model = serve.multiplexed(max_num_models_per_replica=capacity)(load)
        self._name = serve.get_replica_context().replica_id.unique_id

    def __del__(self) -> None:
        """Ray calls this, and then kills the replica's children, which could not clean up."""
        self._stop_builds()

    def _work(self) -> None:
        """Run the worker, and end the process if its device is lost.

        Ray would drop a living replica only after three failed health checks, 30 seconds in which
        it gets every request for its checkpoints. A dead one gets none.
        """
        try:
            self._engine.worker.run()
        except Exception:
            log.exception("this replica exits, and Ray starts another")
            os._exit(1)

    async def generate(self, request: ImageRequest) -> dict[str, Any] | ApiError:
        """Return the response's body or a refusal, which Ray would log as a fault if raised."""
        try:
            # Or Ray would throw the load away, and impatient clients would restart it for ever.
            model = await asyncio.shield(self._model(request.model))
            return await self._engine.generate(model, request) | {"replica": self._name}
        except ApiError as error:
            if error.status == 503:  # an answer ahead of the exit would bring the retry back here
                await asyncio.to_thread(self._thread.join)
            return error
        except HotplateError as error:
            log.error("%r did not load: %s", request.model, error)
            return ApiError(500, f"{request.model!r} did not load; the server's log has the cause")

    async def metrics(self) -> tuple[str, list[Metric]]:
        return self._name, await self._engine.metrics()


def _use_spare_cores() -> None:
    """Give torch the share of the node's cores that goes with this replica's share of its GPUs.

    Ray sets OMP_NUM_THREADS to the cores that a replica reserves, by default one, and loading,
    packing and quantizing weights would all run on that. Any other value is the user's.
    """
    import torch

    if not ray.is_initialized():  # the calls below would start one
        return
    context = ray.get_runtime_context()
    own = context.get_assigned_resources()
    reserved = max(1, int(own.get("CPU", 1)))
    if own.get("GPU") and os.environ.get("OMP_NUM_THREADS") == str(reserved):
        node = next(n["Resources"] for n in ray.nodes() if n["NodeID"] == context.get_node_id())
        torch.set_num_threads(max(reserved, int(node.get("CPU", 1) * own["GPU"] / node["GPU"])))


class _Cluster:
    """The gateway's backend: sends each request to a replica, and retries if that one dies."""

    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas

    def require_ready(self) -> None:
        """Never raise: a request waits for a replica, which is how Ray scales up from none."""

    async def generate(self, request: ImageRequest) -> dict[str, Any]:
        holders = self._replicas.options(multiplexed_model_id=request.model)
        # The seed is chosen already, so another attempt draws the same image.
        for _ in range(_ATTEMPTS):
            response = holders.generate.remote(request)
            try:
                answer = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
            except BackPressureError as error:
                raise ApiError(429, "every replica is busy; try again shortly") from error
            except (RayActorError, RayServeException):
                continue
            if not isinstance(answer, ApiError):
                return answer
            if answer.status != 503:
                raise answer
        raise ApiError(503, f"no replica answered in {_ATTEMPTS} attempts; try again shortly")

    async def metrics(self) -> list[Metric]:
        answers = []
        with contextlib.suppress(TimeoutError, RayServeException):  # there may be no replica
            answers = await self._replicas.broadcast("metrics").results_async(
                timeout_s=_SCRAPE_SECONDS, return_exceptions=True
            )
        merged: dict[str, Metric] = {}
        for name, families in (each for each in answers if not isinstance(each, BaseException)):
            for family in families:
                samples = [s._replace(labels=s.labels | {"replica": name}) for s in family.samples]
                family.samples = []
                merged.setdefault(family.name, family).samples += samples
        return list(merged.values())


class Gateway:
    """The Ray deployment that has the routes."""

    def __init__(self, config: Config, replicas: Any) -> None:
        self._routes = create_app(config, _Cluster(replicas))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes


def app(arguments: dict[str, Any]) -> Any:
    """Build the application for a cluster, from the server's settings or `config`, their file."""
    settings = dict(arguments)
    config = make_config(settings.pop("config", None), settings)
    is_on_cpu = str(config.options.get("device")).strip().lower().startswith("cpu")
    scaling = {
        "min_replicas": config.replicas or 1,
        "max_replicas": config.replicas or 8,
        "target_ongoing_requests": 2 * config.max_batch,
    }
    resources = {"num_gpus": 0 if is_on_cpu else 1}
    return application(config, ray_actor_options=resources, autoscaling_config=scaling)


def application(config: Config, **deployment: Any) -> Any:
    """Bind the gateway and the replicas. `deployment` has Ray's options for the replicas."""
    if (device := str(config.options.get("device")).strip()).partition(":")[2] not in ("", "0"):
        raise OptionError(
            f"Ray gives each replica one GPU, so device={device!r} names none; drop the number, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    replicas = serve.deployment(
        Replica,
        # Enough waiting at a replica for it to batch, and to see which checkpoint comes next.
        max_ongoing_requests=4 * config.max_batch,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        **deployment,
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        # More than our own limit, so that the excess reaches the routes and gets its 429.
        max_ongoing_requests=4 * config.limits.queue + 100,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
    )
    return gateway.bind(config, replicas.bind(config, config.models_per_replica))
