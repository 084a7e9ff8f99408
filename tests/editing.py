"""A small model in each place that its weights can be, for tests that edit them."""

import peft
import pytest
import standin
import torch
from helpers import Convolutional, assert_same_output, rows

import hotplate
from hotplate.residency.executor import Offload
from hotplate.weights import edits

MAPS = rows(1, 4, 3, 16)
PLACES = {
    "cpu": {},
    "stand-in": {"device": standin.DEVICE},
    "cpu, streamed": {"memory": "16KiB"},
    "stand-in, offloaded": {"device": standin.DEVICE, "offloaded": True},
}


class Shifted(Convolutional):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("shift", torch.ones(4, 1, 16))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) + self.shift


def accelerated(model, offloaded=False, **options):
    hotplate.accelerate(model, **options)
    if offloaded:
        vars(model)["_hotplate"].executor.set_offload(Offload.BLOCKS)
    return model


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    if "," in request.param:  # as if every weight were large
        monkeypatch.setattr(edits, "_SMALL_BYTES", 0)
    return PLACES[request.param]


def check(plain, model):
    return assert_same_output(plain, model, MAPS)


def write(alias, opened=None):
    """Change one value, which no sample would find."""
    alias = opened(alias) if opened else alias
    alias[tuple(size // 2 for size in alias.shape)] += 0.5


def adapted(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval().requires_grad_(False)
