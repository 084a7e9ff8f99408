"""A copy of a block has the block's key and attributes, and needs none of the user's modules."""

import dataclasses
import pickle

import pytest
import torch
from helpers import Layer, rows
from torch import nn

from hotplate.programs.background import portable
from hotplate.programs.state import State

SETTINGS = {"gain": 2.0}


def doubled(x, by=2):
    return x * by * SETTINGS["gain"]


@dataclasses.dataclass
class Config:
    shift: float = 0.5


class Processor:
    def __call__(self, x):
        return x.tanh()


class Elaborate(Layer):
    WIDTH = 3

    def __init__(self, width):
        super().__init__(width)
        self.config, self.processor, self.bound = Config(), Processor(), self.halved
        self.closure = lambda x: x + width
        self.table, self.unread = torch.ones(1 << 16), Unread()

    @property
    def scale(self):
        return self.WIDTH

    @staticmethod
    def negated(x):
        return -x

    def halved(self, x):
        return x / 2

    @torch.no_grad()
    def forward(self, x):
        x = self.processor(doubled(super().forward(x))) * self.scale + self.config.shift
        return self.closure(self.bound(self.negated(x)))


class Unread:
    def __reduce__(self):
        raise AssertionError("what no code reads must stay behind")


def test_custom_code_travels_by_value():
    block = Elaborate(16)
    state = State(block)
    data = portable.dumps(block, state)
    copy = portable.loads(data)
    assert type(copy) is not Elaborate and len(data) < 20_000
    assert State(copy).code == state.code and not state.obstacle()
    differing = {path for path, value in state.values.items() if State(copy).values[path] != value}
    assert differing == {"/:unread"}
    for name, weight in block.named_parameters():
        owner, _, leaf = name.rpartition(".")
        setattr(copy.get_submodule(owner), leaf, weight)
    assert torch.equal(copy(rows()), block(rows()))


def test_a_librarys_code_travels_by_name():
    block = nn.TransformerEncoderLayer(16, 2)
    copy = portable.loads(portable.dumps(block, State(block)))
    assert type(copy) is type(block) and not list(copy.parameters())
    assert State(copy).code == State(block).code


def test_no_foreign_module_is_imported():
    with pytest.raises(pickle.UnpicklingError, match="helpers is foreign code"):
        portable.loads(pickle.dumps(Layer))
