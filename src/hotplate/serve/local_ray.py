"""`hotplate serve --ray`: start a Ray on this machine that nothing outside it can reach.

By default Ray listens on every interface, and asks the clouds' metadata addresses where it runs.
It reads its settings when it is imported, so this module imports it late.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from hotplate.bundle import hub
from hotplate.errors import HotplateError, HotplateWarning, OptionError, summary
from hotplate.serve import server
from hotplate.serve.access import is_loopback
from hotplate.serve.config import Config
from hotplate.serve.settings import is_on_disk

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback the address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # the machine's other users can reach loopback too
    "RAY_enable_worker_prestart": "0",  # those workers lack our environment, so none would be used
}
_NAME = "hotplate"
_HOME = "USERPROFILE" if os.name == "nt" else "HOME"
_OBJECT_STORE_BYTES = 512 << 20  # it holds only uploads and answers, and spills to disk past this


def serve(config: Config) -> None:
    """Return after SIGTERM or Ctrl-C, once every accepted request is answered."""
    for name, model in config.models.items():  # a replica loads one only when it is asked for
        if not is_on_disk(model.path) and not hub.is_id(model.path):
            raise OptionError(f"the model {name!r} is not at {model.path!r}; check its path")
    with server.listen(config) as listener:
        (host, port, *_), url = listener.getsockname(), server.url_of(listener)
    with _private_ray() as ray:
        from hotplate.serve.ray import application  # which imports `ray.serve`

        replicas = _replicas(config, ray.cluster_resources())
        try:
            ray.serve.start(http_options={"host": host, "port": port})
            server.say(f"listening on {url}")
            ray.serve.run(application(config, **replicas), name=_NAME)
        except (RuntimeError, OSError) as error:
            raise HotplateError(
                f"Ray did not deploy the server: {summary(error)}; its log is above"
            ) from error
        _require_loopback(port)
        with contextlib.suppress(KeyboardInterrupt):
            server.say(f"ready on {url}")
            while True:
                time.sleep(3600)
        # Shutting Serve down would cut off the open requests, which deleting waits for.
        ray.serve.delete(_NAME, _blocking=False)
        while _NAME in ray.serve.status().applications:
            time.sleep(0.2)
        ray.serve.shutdown()


@contextlib.contextmanager
def _private_ray() -> Iterator[Any]:
    """Start Ray on loopback with a random token, and yield its module."""
    if "ray" in sys.modules:
        raise HotplateError(
            "Ray has read its settings already, and would listen on every interface; "
            "run `hotplate serve --ray` in a process of its own"
        )
    # Several of Ray's variables open ports, such as RAY_SERVE_THROUGHPUT_OPTIMIZED.
    inherited = {name for name in os.environ if name.startswith("RAY_")} - {"RAY_TMPDIR"}
    if ignored := sorted(n for n in inherited if os.environ.pop(n) != _SETTINGS.get(n)):
        message = f"--ray starts Ray with settings of its own, and ignores {', '.join(ignored)}"
        warnings.warn(message, HotplateWarning, stacklevel=1)
    os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # or it would move with the home folder
    home = str(Path.home())

    import ray

    with tempfile.TemporaryDirectory(prefix="hotplate-") as folder:
        # Only this file in the home folder keeps Ray from the metadata addresses, statistics or
        # not. Its own processes get a home that has it, and the replicas get the user's.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        os.environ[_HOME] = folder
        try:
            ray.init(
                "local",
                resources={"TPU": 0},  # describing a TPU asks a metadata address too
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.WARNING,
                runtime_env={
                    "env_vars": {_HOME: home},
                    "worker_process_setup_hook": f"{__name__}.keep_replicas_on_loopback",
                },
            )
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's
            yield ray
        finally:
            ray.shutdown()
            os.environ[_HOME] = home


def keep_replicas_on_loopback() -> None:
    """Bind a replica's gRPC port to loopback, in each of Ray's workers. Ray has no setting."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda grpc, _: add_port(grpc, "127.0.0.1:0")


def _replicas(config: Config, resources: dict[str, float]) -> dict[str, Any]:
    """Choose the number of replicas, and give each a GPU and an equal share of the cores."""
    device = str(config.options.get("device") or "").strip().lower()
    gpus = 0 if device.startswith("cpu") else int(resources.get("GPU", 0))
    count = config.replicas or gpus or 1
    if count > gpus and (gpus or device.startswith("cuda")):
        raise OptionError(
            f"each replica needs a GPU, and Ray finds {gpus} for {count}; "
            "lower --replicas, or pass --device cpu"
        )
    # Rounded down, so that the shares fit in Ray's fixed-point account.
    cores = int(100 * resources["CPU"] / count) / 100
    return {
        "num_replicas": count,
        "ray_actor_options": {"num_gpus": min(gpus, 1), "num_cpus": int(cores) or cores},
    }


def _require_loopback(own_port: int) -> None:
    """Raise if Ray listens beyond loopback, as a release that these settings miss might."""
    ours = psutil.Process()
    for process in (ours, *ours.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections():
                is_exposed = each.status == psutil.CONN_LISTEN and not is_loopback(each.laddr.ip)
                if is_exposed and each.laddr.port != own_port:
                    raise HotplateError(
                        f"{process.name()} listens on {each.laddr.ip}:{each.laddr.port}, which "
                        "no key guards; install ray[serve]==2.61.0, or serve without --ray"
                    )
