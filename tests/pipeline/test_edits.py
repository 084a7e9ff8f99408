"""The user's weights stay theirs: every way to read or write them works as in plain torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import standin
import tiny
import torch
from helpers import assert_same_image, pipelines

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")

SMALL = {"height": 32, "width": 32, "steps": 2}


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_another_thread_reads_and_loads_the_users_weights_during_an_image(tmp_path):
    plain, pipe = pipelines("sd15", device=standin.DEVICE, compile=False)
    file = tiny.write_lora(plain, tmp_path / "lora.safetensors")
    for each in (plain, pipe):
        each.load_lora_weights(file)
    before = {name: value.clone() for name, value in plain.unet.state_dict().items()}
    other, seen = {name: 1.1 * value for name, value in before.items()}, {}

    def swap():
        seen.update({name: value.clone() for name, value in pipe.unet.state_dict().items()})
        pipe.unet.load_state_dict(other)

    block = pipe.unet.mid_block.attentions[0].transformer_blocks[0]
    with block.register_forward_pre_hook(lambda *_: in_another_thread(swap)):
        tiny.generate(pipe, **SMALL | {"steps": 1})
    torch.testing.assert_close(seen, before, rtol=0, atol=0)
    torch.testing.assert_close(pipe.unet.state_dict(), other, rtol=0, atol=0)
    plain.unet.load_state_dict(other)
    assert_same_image(plain, pipe, **SMALL)
