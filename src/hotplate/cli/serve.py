"""`hotplate serve`: the OpenAI images API over many checkpoints and LoRAs."""

import argparse
import importlib.util
import math
from pathlib import Path

from hotplate.cli import flags
from hotplate.errors import HotplateError, OptionError

_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def require_extra(extra: str = "serve") -> None:
    """Raise unless the packages of this extra are installed."""
    needed = (*_EXTRA, "ray") if extra == "ray" else _EXTRA
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise HotplateError(
            f"serving needs {', '.join(missing)}; run `pip install '.[{extra}]'` in "
            "hotplate's clone"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_argument_group("models")
    add = models.add_argument
    add("--config", metavar="FILE", help="settings and limits in TOML; flags override them")
    add(
        "--model",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="a Hub id, folder, bundle or checkpoint file, and the name that requests know it by",
    )
    add("--lora-dir", metavar="FOLDER", help="its .safetensors files are the LoRAs on offer")
    flags.add_loading_flags(models)

    add = parser.add_argument_group("access").add_argument
    add("--host", help="default: 127.0.0.1; any other needs a key or --no-auth")
    add("--port", type=flags.number(int, 0, 65536, "a port"), help="default: 8000; 0 is any")
    add("--api-key", metavar="KEY", help="default: $HOTPLATE_API_KEY, which `ps` does not show")
    add("--no-auth", action="store_true", default=None, help="serve any address without a key")
    add(
        "--allowed-hosts",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="host names by which a server without a key may be reached",
    )

    add = parser.add_argument_group("scheduling").add_argument
    add("--max-batch", type=flags.count, metavar="N", help="images in one call (default: 4)")
    add(
        "--max-wait",
        type=flags.number(float, 0, math.inf, "a number of seconds"),
        metavar="SECONDS",
        help="how long a request may be passed over by later ones (default: 10)",
    )
    add(
        "--no-warm-up",
        dest="warm_up",
        action="store_false",
        default=None,
        help="leave building programs to the first requests",
    )

    add = parser.add_argument_group("several GPUs").add_argument
    add("--ray", action="store_true", help="run replicas on a private Ray on this machine")
    add("--replicas", type=flags.count, metavar="N", help="default: one for each GPU")
    add(
        "--models-per-replica",
        type=flags.count,
        metavar="N",
        help="checkpoints that a replica keeps loaded (default: 3)",
    )
    flags.add_accelerate_flags(parser)
    # The flags that set no field write a calibration's files, which is `calibrate`'s job.
    refining = [flag for flag, each in flags.QUANTIZE_FLAGS.items() if each.fields]
    flags.add_quantize_flags(parser, *refining)


def run(args: argparse.Namespace) -> int:
    require_extra("ray" if args.ray else "serve")
    from hotplate.serve import local_ray, server
    from hotplate.serve.config import Config
    from hotplate.serve.settings import make_config

    given = {n: v for n in Config.model_fields if (v := getattr(args, n, None)) is not None}
    if args.model:
        given["models"] = _named_models(args.model)
    config = make_config(args.config, given | flags.typed_options(args))
    for name in () if args.ray else config.model_fields_set & {"replicas", "models_per_replica"}:
        raise OptionError(f"{name} does nothing in one process; add --ray, or drop it")
    (local_ray if args.ray else server).serve(config)
    return 0


def _named_models(values: list[str]) -> dict[str, str]:
    """Return each model's path by its name, which defaults to the path's last part."""
    from hotplate.serve.settings import is_on_disk

    models: dict[str, str] = {}
    for value in values:
        name, has_name, path = (part.strip() for part in value.partition("="))
        if not has_name or is_on_disk(value):
            name, path = Path(value.strip()).absolute().name.removesuffix(".safetensors"), value
        if name in models:
            raise OptionError(f"two models are named {name!r}; give each its own, as NAME=PATH")
        models[name] = path
    return models
