import os

import pytest
import tiny
from filelock import FileLock
from served import Server

from hotplate.serve.settings import make_config


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Tiny checkpoints and LoRAs, written once for all processes. Tests must not change them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "served files"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            (folder / "loras" / "styles").mkdir(parents=True)
            for name, family, seed in (("a", "sdxl", 0), ("b", "sdxl", 1), ("flux", "flux", 0)):
                tiny.pipeline(family, seed).save_pretrained(folder / name)
            sdxl, loras = tiny.pipeline("sdxl"), folder / "loras"
            tiny.write_lora(sdxl, loras / "ink v1.5.safetensors", text_encoder=True)
            tiny.write_lora(sdxl, loras / "styles" / "oil.safetensors", seed=1, rank=2)
            tiny.write_lora(tiny.pipeline("flux"), loras / "for-flux.safetensors")
            (loras / "damaged.safetensors").write_bytes(b"not a LoRA")
    return folder


@pytest.fixture(scope="session")
def server(files, tmp_path_factory):
    """One real process for most tests, from a file as Notepad saves it, with flags on top."""
    folder = tmp_path_factory.mktemp("server")
    lines = [
        f"lora-dir = '{files / 'loras'}'",
        "compile = false",
        "port = 1",
        "[models]",
        f"a = '{files / 'a'}'",
        '[models."flux/0.1"]',
        f"path = '{files / 'flux'}'",
        "size = '32 X 48'",
        "num_inference_steps = 2",
        "[limits]",
        "body = '1 mb'",
        "queue = 8",
        "upload_pixels = 4_000_000",
    ]
    (folder / "serve.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with Server(folder, "--config", folder / "serve.toml", "--model", files / "b") as running:
        yield running.wait_until_ready()


@pytest.fixture
def config_of(monkeypatch):
    monkeypatch.delenv("HOTPLATE_API_KEY", raising=False)
    return lambda **settings: make_config(None, {"models": {"a": "unused"}} | settings)
