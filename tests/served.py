"""A real server process, its clients, and plain diffusers' images to compare with."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import socket
import subprocess
import sys
import time

import diffusers
import numpy as np
import openai
import tiny
import torch
import urllib3
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HOTPLATE_API_KEY": ""}
STEPS = 2


def eventually(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


class Endpoint:
    def __init__(self, port, key=None):
        self.port, self.key, self.url = port, key, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "unused", max_retries=0, timeout=180
        )

    def http(self, method, path, **more):
        return urllib3.request(method, self.url + path, retries=False, timeout=180, **more)

    def generate(self, prompt="a red fox", model="a", **fields):
        fields = {"num_inference_steps": STEPS, "seed": 0} | fields
        return self.client.images.generate(prompt=prompt, model=model, extra_body=fields)

    def edit(self, image, mask=openai.omit, model="a", **fields):
        fields = {"num_inference_steps": 2 * STEPS, "strength": 0.5, "seed": 0} | fields
        edit = self.client.images.edit
        return edit(prompt="a red fox", model=model, image=image, mask=mask, extra_body=fields)

    def metric(self, name, **labels):
        headers = {"Authorization": f"Bearer {self.key}"}
        text = self.http("GET", "/metrics", headers=headers).data.decode()
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        named = [s for s in samples if s.name == f"hotplate_{name}"]
        return sum(s.value for s in named if labels.items() <= s.labels.items())

    @contextlib.contextmanager
    def occupied(self, model="a"):
        """A long request runs, and its client disconnects when the block ends."""
        fields = {"prompt": "slow", "model": model, "num_inference_steps": 200, "size": "384x384"}
        body, steps = json.dumps(fields), self.metric("steps_total")
        head = f"POST /v1/images/generations HTTP/1.1\r\nHost: localhost:{self.port}\r\n"
        head += f"Authorization: Bearer {self.key}\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall((head + body).encode())
            eventually(lambda: self.metric("steps_total") > steps)
            yield


class Server(Endpoint):
    def __init__(self, folder, *flags, key=None):
        self._log = folder / "server.log"
        command = [sys.executable, "-m", "hotplate", "serve", "--device=cpu", "--port=0", *flags]
        environment = os.environ | ENVIRONMENT | {"HOTPLATE_API_KEY": key or ""}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        super().__init__(int(self._wait_for(r"listening on \S+:(\d+)")[1]), key)

    def log(self):
        return self._log.read_text()

    def _wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.log()) or self.process.poll() is not None)
        match = re.search(pattern, self.log())
        assert match, self.log()
        return match

    def wait_until_ready(self):
        self._wait_for("hotplate: ready on")
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def decoded(item):
    """An item of a response's `data`, from the openai client or as a dict."""
    item = dict(item)
    text = item.get("b64_json") or item["url"].partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(text)))


def file_of(image, format="png", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def picture(width=64, height=64):
    """Smooth, and different at each corner."""
    ramp = Image.linear_gradient("L")
    bands = (ramp, ramp.rotate(90), Image.radial_gradient("L"))
    return Image.merge("RGB", bands).resize((width, height))


_plain = functools.cache(tiny.pipeline)


def plain_image(family="sdxl", weights=0, *, seed=0, loras=None, **arguments):
    pipe = (tiny.pipeline if loras else _plain)(family, weights)
    for number, file in enumerate(loras or ()):
        pipe.load_lora_weights(file, adapter_name=f"n{number}")
    if loras:
        pipe.set_adapters([f"n{number}" for number in range(len(loras))], list(loras.values()))
    defaults = {"prompt": "a red fox", "num_inference_steps": STEPS}
    if "image" in arguments:
        editor = "Inpainting" if "mask_image" in arguments else "Image2Image"
        pipe = getattr(diffusers, f"AutoPipelineFor{editor}").from_pipe(pipe)
        pipe.set_progress_bar_config(disable=True)
        defaults |= {"num_inference_steps": 2 * STEPS, "strength": 0.5}
    return pipe(**defaults | arguments, generator=torch.Generator().manual_seed(seed)).images[0]


def difference(first, second):
    """The largest, in levels of 255. Rounding gives at most 1."""
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def assert_shows(item, wanted):
    assert difference(decoded(item), wanted) <= 1
