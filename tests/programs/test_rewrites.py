"""The GPU's passes on real blocks, with their kernels under Triton's interpreter."""

import copy
import functools
from collections import Counter

import diffusers.models.attention
import diffusers.models.attention_processor
import diffusers.models.resnet
import interpreter
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_flux, transformer_qwenimage, transformer_wan
from helpers import rows
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotplate.programs import rewrites, timing
from hotplate.programs.block import Runner
from hotplate.programs.guards import Guards, size_guards
from hotplate.programs.kernels import group_norm
from hotplate.programs.rewrites import attention
from hotplate.programs.trace import trace
from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.weights.layout import conform

pytest.importorskip("triton")
CPU = torch.device("cpu")
KERNELS = ("normalize", "join_heads", "activate", "project", "normalize_groups")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(rewrites, "TRIAL_DEVICES", {"cpu"})
    monkeypatch.setattr(timing, "seconds", lambda runs, device: [1.0] * len(runs))
    monkeypatch.setattr(group_norm, "_PROGRAMS", 2)
    interpreter.interpret_triton(monkeypatch)
    attention.fastest_backend.cache_clear()


def streams(new, batch, image, text):
    return {"hidden_states": new(batch, image, 32), "encoder_hidden_states": new(batch, text, 32)}


def joint(new, batch, image, text):
    return streams(new, batch, image, text) | {"temb": new(batch, 32)}


def flux(new, batch, image, text):
    tables = tuple(new(image + text, 16).float() for _ in range(2))
    return joint(new, batch, image, text) | {"image_rotary_emb": tables}


def qwen(new, batch, image, text):
    turns = tuple(torch.view_as_complex(new(n, 8, 2).float()) for n in (image, text))
    mask = (torch.arange(text) < text - 1).repeat(batch, 1).to(turns[0].device)
    return joint(new, batch, image, text) | {
        "image_rotary_emb": turns,
        "encoder_hidden_states_mask": mask,
    }


def wan(new, batch, image, text):
    tables = tuple(new(1, image, 1, 16).float() for _ in range(2))
    return streams(new, batch, image, text) | {"temb": new(batch, 6, 32), "rotary_emb": tables}


def image(new, batch, height, width):
    return {"input_tensor": new(batch, 16, height, width), "temb": new(batch, 32)}


def picture(new, *sizes):
    return image(new, *sizes) | {"temb": None}


def attended(new, *sizes):
    return {"hidden_states": image(new, *sizes)["input_tensor"]}


def vae_attention():
    settings = {"norm_num_groups": 4, "bias": True, "residual_connection": True}
    return diffusers.models.attention_processor.Attention(16, heads=1, dim_head=16, **settings)


layers, Resnet = diffusers.models.attention, diffusers.models.resnet.ResnetBlock2D
part = functools.partial
# A block, its arguments, the sizes of its stacks, and its norm, heads, activation and group kernels.
BLOCKS = {
    "flux": (part(transformer_flux.FluxTransformerBlock, 32, 2, 16), flux, [2, 3, 3], (4, 3, 2, 0)),
    "flux single": (part(transformer_flux.FluxSingleTransformerBlock, 32, 2, 16), flux, [4], (1, 2, 1, 0)),
    "sd3": (part(layers.JointTransformerBlock, 32, 2, 16, qk_norm="rms_norm"), joint, [2, 3, 3], (4, 3, 2, 0)),
    "qwen": (part(transformer_qwenimage.QwenImageTransformerBlock, 32, 2, 16), qwen, [3, 3], (4, 3, 2, 0)),
    "wan": (part(transformer_wan.WanTransformerBlock, 32, 64, 2, cross_attn_norm=True), wan, [2, 3], (3, 4, 1, 0)),
    "unet": (part(layers.BasicTransformerBlock, 32, 2, 16, cross_attention_dim=32), streams, [2, 3], (3, 0, 1, 0)),
    "resnet": (part(Resnet, in_channels=16, out_channels=32, temb_channels=32, groups=4), image, [], (0, 0, 0, 2)),
    "vae": (part(Resnet, in_channels=16, temb_channels=None, groups=4), picture, [], (0, 0, 0, 2)),
    "vae attention": (vae_attention, attended, [3], (0, 3, 0, 1)),
}  # fmt: skip
TRANSFORMERS = list(BLOCKS)[:6]


def block_of(name, dtype=torch.float32, format=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        block = BLOCKS[name][0]().eval().requires_grad_(False)
        for weight in block.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    block.to(dtype).to(memory_format=torch.channels_last)
    for layer in block.modules():
        if format and isinstance(layer, nn.Linear | nn.Conv2d):
            weight = QuantizedWeight.of(layer.weight, Scheme(format, True), typical=1.0)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return block


def arguments_of(name, sizes, dtype=torch.float32):
    seeds = iter(range(100))
    return BLOCKS[name][1](lambda *shape: rows(*shape, seed=next(seeds)).to(dtype), *sizes)


class Rewritten:
    def __init__(self, block, arguments):
        self.block, self.runner = block, Runner(block, CPU, channels_last=True)
        self.runner.state(lambda hook: True)
        self.traced = trace(block, self.describe(arguments)[0])
        self.candidates = self.traced.candidates

    def describe(self, arguments):
        key, tensors, leaves = self.runner.describe(self.runner._tables, (), arguments, ())
        return self.runner.call(key), tensors, leaves

    def check(self, candidate, arguments, tolerance):
        call, tensors, leaves = self.describe(arguments)
        assert self.traced.guards.accept_sizes(call.sizes)
        interface = self.traced.interface | {"stacks": candidate.stacks}
        inputs = self.runner._inputs(leaves, tensors, call.strides(), interface)
        expected = self.block(**copy.copy(arguments))
        expected = expected if isinstance(expected, tuple) else [expected]
        for result, wanted in zip(candidate.job.graph()(*inputs), expected, strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            assert (result - wanted).float().norm() < tolerance * wanted.float().norm()


def kernels_in(candidate):
    return Counter(
        getattr(node.target, "__name__", "") for node in candidate.job.graph().graph.nodes
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_float_blocks_are_fused_and_equal_diffusers(name):
    rewritten = Rewritten(block_of(name), arguments_of(name, (1, 3, 2)))
    assert rewritten.traced.interface["lost"] == {}
    fused, (*_, stacks, counts) = rewritten.candidates[-1], BLOCKS[name]
    found = kernels_in(fused)
    assert sorted(map(len, fused.stacks)) == stacks
    assert tuple(found[kernel] for kernel in KERNELS if kernel != "project") == counts
    assert not {"rsqrt.default", "gelu.default", "native_layer_norm.default"} & found.keys()
    # Traced at a batch of 1, Wan's tables cannot be told from tensors that grow with the batch.
    for sizes in [(1, 3, 2), (1 if name == "wan" else 2, 2, 3)]:
        for candidate in rewritten.candidates:
            rewritten.check(candidate, arguments_of(name, sizes), 1e-5)


@pytest.mark.parametrize("name", [*TRANSFORMERS, "resnet"])
@pytest.mark.parametrize(("format", "tolerance"), [("fp8", 0.04), ("int8", 0.005)])
def test_8_bit_blocks_round_in_kernels(name, format, tolerance):
    arguments = arguments_of(name, (2, 3, 2))
    rewritten = Rewritten(block_of(name, format=format), arguments)
    assert rewritten.traced.interface["lost"] == {}
    fused, (*_, stacks, counts) = rewritten.candidates[-1], BLOCKS[name]
    assert sorted(map(len, fused.stacks)) == stacks
    assert (kernels_in(fused)["normalize"], kernels_in(fused)["normalize_groups"]) == counts[::3]
    rounded = [n.args[0] for n in fused.job.graph().graph.nodes if n.name.startswith("round_rows")]
    assert len(rounded) <= 1 + (name == "resnet")  # the time embedding, and a 1x1 convolution
    rewritten.check(fused, arguments, tolerance)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_16_bit_blocks_get_product_epilogues(name):
    arguments = arguments_of(name, (2, 2, 2), torch.float16)
    rewritten = Rewritten(block_of(name, torch.float16), arguments)
    assert len(rewritten.candidates) == 3
    found = kernels_in(rewritten.candidates[-1])
    norms, heads, activations, _ = BLOCKS[name][-1]
    assert [found[kernel] for kernel in KERNELS] == [norms, heads, 0, activations, 0]
    rewritten.check(rewritten.candidates[-1], arguments, 0.004)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("flux", "fp8"),
        ("flux single", None),
        ("qwen", None),
        ("wan", None),
        ("unet", "int8"),
        ("resnet", None),
    ],
)
def test_lowering_to_kernels_keeps_every_size_open(monkeypatch, name, format):
    from torch._library.triton import wrap_triton

    monkeypatch.setattr(torch.library, "wrap_triton", wrap_triton)
    rewritten = Rewritten(
        block_of(name, torch.bfloat16, format), arguments_of(name, (2, 5, 3), torch.bfloat16)
    )
    module, sizes, _ = rewritten.candidates[-1].job.lowered()
    assert any("triton_kernel_wrapper" in str(node.target) for node in module.graph.nodes)
    for others in [(1, 8, 8), (3, 2, 7), (40, 1000, 77)]:
        call = rewritten.describe(arguments_of(name, others, torch.bfloat16))[0]
        assert Guards({}, size_guards(sizes)).accept_sizes(call.sizes)


class Attending(nn.Module):
    def __init__(self, chooses=False):
        super().__init__()
        self.chooses = chooses

    def forward(self, x):
        if not self.chooses:
            return F.scaled_dot_product_attention(x, x, x)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(x, x, x)


def test_the_fastest_attention_is_taken_unless_the_user_chose(monkeypatch):
    monkeypatch.setitem(attention.BACKENDS, "math", SDPBackend.MATH)
    monkeypatch.setattr(
        timing, "seconds", lambda runs, _: [1 if r.args[-1] == "math" else 2 for r in runs]
    )
    arguments = {"x": rows(2, 3, 5, 8)}
    rewritten = Rewritten(Attending(), arguments)
    (candidate,) = rewritten.candidates
    assert candidate.rewrites == ["attention backend"]
    assert any("bmm" in node.name for node in candidate.job.lowered()[0].graph.nodes)
    rewritten.check(candidate, arguments, 1e-5)
    assert not Rewritten(Attending(chooses=True), arguments).candidates


def test_a_mask_is_aligned_at_any_length():
    rewritten = Rewritten(block_of("qwen"), arguments_of("qwen", (2, 4, 4)))
    module, sizes, _ = rewritten.traced.job.lowered()
    (node,) = attention.attentions(module.graph)
    before = size_guards(sizes)
    assert all(stride % 8 == 0 for stride in node.kwargs["attn_mask"].meta["val"].stride()[:-1])
    assert size_guards(sizes) == before
    call, tensors, leaves = rewritten.describe(arguments := arguments_of("qwen", (3, 4, 3)))
    assert Guards({}, before).accept_sizes(call.sizes)
    results = module(*leaves, *map(conform, tensors, call.strides()))
    torch.testing.assert_close(tuple(results), rewritten.block(**arguments))


class Aliasing(nn.Module):
    def forward(self, x):
        y = x + 1
        y[..., :2] *= 2
        return F.gelu(y)


def test_a_graph_that_writes_through_a_view_is_left_plain():
    rewritten = Rewritten(Aliasing(), {"x": rows()})
    assert not rewritten.candidates
    assert "writes into" in rewritten.traced.interface["lost"]["all rewrites"]
