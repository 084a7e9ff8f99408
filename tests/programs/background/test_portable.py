"""A copy of a block has the block's key and attributes, and needs none of the user's modules."""

import dataclasses
import pickle

import pytest
import tiny
import torch
from diffusers import attention_backend
from helpers import Layer, output_of, python, rows
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import hotplate
from hotplate.programs.background import portable
from hotplate.programs.state import State
from hotplate.runtime.runner import runner_of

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


@pytest.mark.slow
def test_a_new_process_gives_every_familys_blocks_the_same_keys(tmp_path):
    pipes = [tiny.pipeline(family) for family in tiny.FAMILIES]
    pipes[0].load_ip_adapter(tiny.ip_adapter(pipes[0].unet), "", "", image_encoder_folder=None)
    calls = {0: {"ip_adapter_image_embeds": [rows(2, 1, 16)], "prompt": "a"}}
    pipes.append(quantized := tiny.pipeline("flux"))
    quantize_(quantized.transformer, Int8WeightOnlyConfig(set_inductor_config=False))
    quantized.load_lora_weights(tiny.write_lora(quantized, tmp_path / "lora.safetensors"))
    for index, pipe in enumerate(pipes):
        hotplate.accelerate(pipe, compile="background", cache_dir=tmp_path / "empty")
        with attention_backend("_native_math" if pipe is quantized else "native"):
            tiny.generate(pipe, steps=1, **calls.get(index, {}))
    builds = runner_of(quantized.transformer).resources.background
    orders = list(builds.process._unanswered.values())
    assert len(orders) == len(builds.queue._open) > 50
    (tmp_path / "orders").write_bytes(pickle.dumps(orders))
    script = """
        import contextlib, pathlib, pickle, sys
        from hotplate.programs.background import helper, portable

        for order in map(portable.loads, pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())):
            with contextlib.ExitStack() as switches:
                if (copy := order._copy(switches)).key != order.request.key:
                    print(type(copy.block).__name__)
    """
    assert output_of(python(script, tmp_path / "orders")) == ""
