"""Small models and comparisons that many tests share."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import tiny
import torch
from torch import nn

import hotplate

FLOAT32_TOLERANCE = 5e-4
DDPM = "google/ddpm-cifar10-32"


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.gain = 1.0

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).relu())


class Mixed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wide = nn.Conv2d(width, width, 3, padding=1)
        self.narrow, self.mix = nn.Conv2d(width, width, 1), nn.Linear(width, width)

    def forward(self, x):
        x = x + self.narrow(self.wide(x).relu())
        return self.mix(x.movedim(1, -1)).movedim(-1, 1)


class Convolutional(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    """A family that nobody listed."""

    def __init__(self, layer=Layer, depth=3, width=16, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.first = nn.Linear(width, width)
            self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.eval().requires_grad_(False)

    def forward(self, x, *args, **kwargs):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


def rows(*shape, seed=0):
    return torch.randn(shape or (2, 5, 16), generator=torch.Generator().manual_seed(seed))


def model_pair(model, **options):
    """Return a plain copy of `model`, and `model` accelerated."""
    return copy.deepcopy(model), hotplate.accelerate(model, **options)


def pipelines(family, seed=0, **options):
    return tiny.pipeline(family, seed), hotplate.accelerate(tiny.pipeline(family, seed), **options)


def distance(first, second):
    return float(np.abs(np.asarray(first, np.float32) - np.asarray(second, np.float32)).mean())


def assert_same_image(plain, pipe, **call):
    expected, image = tiny.generate(plain, **call), tiny.generate(pipe, **call)
    assert image.shape == expected.shape
    assert distance(image, expected) < FLOAT32_TOLERANCE / 50
    return expected


def assert_same_output(plain, model, *args, **kwargs):
    args = args or (rows(),)
    expected = plain(*args, **kwargs)
    torch.testing.assert_close(model(*args, **kwargs).cpu(), expected)
    return expected


def assert_takes_effect(change, plain, fast, check=assert_same_image, **call):
    """`change` alters plain diffusers' result, and alters ours in the same way."""
    before = check(plain, fast, **call)
    for each in (plain, fast):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            change(each)
    assert distance(check(plain, fast, **call), before) > FLOAT32_TOLERANCE


def deep_cache(pipe, interval, feeder):
    """The reference runs every layer, but on most steps `feeder` gives what it gave before."""
    state = {"step": -1}

    def count(*_):
        state["step"] += 1

    def replace(module, args, output):
        if state["step"] % interval == 0:
            state["kept"] = (output[0].clone(),) if isinstance(output, tuple) else output.clone()
        kept = state["kept"]
        return (kept[0].clone(),) if isinstance(kept, tuple) else kept.clone()

    return [
        pipe.unet.register_forward_pre_hook(count),
        pipe.unet.get_submodule(feeder).register_forward_hook(replace),
    ]


def python(script, *args, **environment):
    """Start `script` in a new process that can import the test helpers."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output.strip()
