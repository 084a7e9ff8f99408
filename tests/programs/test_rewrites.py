"""The GPU's passes on real blocks, with their kernels under Triton's interpreter."""

import copy
import dataclasses
from collections import Counter

import interpreter
import pytest
import torch
import torch.nn.functional as F
from helpers import rows
from real_blocks import BLOCKS, TRANSFORMERS, arguments_of, block_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotplate.programs import rewrites, timing
from hotplate.programs.agreement import disagreement
from hotplate.programs.attention import KERNELS as ATTENTION_KERNELS
from hotplate.programs.attention.sdpa import SdpaKernel
from hotplate.programs.block import BlockRunner
from hotplate.programs.failures import Uncompilable
from hotplate.programs.guards import Guards, size_guards
from hotplate.programs.inputs import InputPlan
from hotplate.programs.kernels import group_norm
from hotplate.programs.rewrites import attention
from hotplate.programs.rewrites.cuda import attention_choice, integers
from hotplate.programs.rewrites.patterns import calls
from hotplate.programs.trace import trace
from hotplate.weights.layout import conform, same_order

pytest.importorskip("triton")
CPU = torch.device("cpu")
KERNELS = ("normalize", "join_heads", "activate", "project", "normalize_groups")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {"cpu"})
    monkeypatch.setattr(timing, "seconds", lambda runs, device: [1.0] * len(runs))
    monkeypatch.setattr(group_norm, "_PROGRAMS", 2)
    interpreter.interpret_triton(monkeypatch)
    attention_choice.fastest_kernel.cache_clear()


class Rewritten:
    def __init__(self, block, arguments):
        self.block, self.runner = block, BlockRunner(block, CPU, channels_last=True)
        self.runner.state(lambda hook: True)
        self.traced = trace(block, self.describe(arguments)[0])
        self.candidates = self.traced.candidates

    def describe(self, arguments):
        key, tensors, leaves = self.runner.describe(self.runner._tables, (), arguments, ())
        return self.runner.call(key), tensors, leaves

    def check(self, candidate, arguments, tolerance):
        call, tensors, leaves = self.describe(arguments)
        assert self.traced.guards.accept_sizes(call.sizes)
        interface = dataclasses.replace(self.traced.interface, stacks=candidate.stacks)
        plan = InputPlan(interface, call)
        inputs = plan.inputs(plan.weights(leaves, None), tensors)
        expected = self.block(**copy.copy(arguments))
        expected = expected if isinstance(expected, tuple) else [expected]
        results = candidate.job.graph()(*inputs)
        assert disagreement(results, expected, tensors, interface.tolerance) is None
        for result, wanted in zip(results, expected, strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            assert same_order(result.shape, result.stride(), wanted.stride())
            assert (result - wanted).float().norm() < tolerance * wanted.float().norm()


def kernels_in(candidate):
    return Counter(
        getattr(node.target, "__name__", "") for node in candidate.job.graph().graph.nodes
    )


@pytest.mark.quick("flux", "resnet")
@pytest.mark.parametrize("name", BLOCKS)
def test_float_blocks_are_fused_and_equal_diffusers(name):
    rewritten = Rewritten(block_of(name), arguments_of(name, (1, 3, 2)))
    assert rewritten.traced.interface.lost == {}
    fused, (*_, stacks, counts) = rewritten.candidates[-1], BLOCKS[name]
    found = kernels_in(fused)
    assert sorted(map(len, fused.stacks)) == stacks
    assert tuple(found[kernel] for kernel in KERNELS if kernel != "project") == counts
    assert not {"rsqrt.default", "gelu.default", "native_layer_norm.default"} & found.keys()
    # Traced at a batch of 1, Wan's tables cannot be told from tensors that grow with the batch.
    for sizes in [(1, 3, 2), (1 if name == "wan" else 2, 2, 3)]:
        for candidate in rewritten.candidates:
            rewritten.check(candidate, arguments_of(name, sizes), 1e-5)


@pytest.mark.quick("fp8-0.04-flux")
@pytest.mark.parametrize("name", [*TRANSFORMERS, "resnet"])
@pytest.mark.parametrize(("format", "tolerance"), [("fp8", 0.04), ("int8", 0.005)])
def test_8_bit_blocks_round_in_kernels(name, format, tolerance):
    arguments = arguments_of(name, (2, 3, 2))
    rewritten = Rewritten(block_of(name, format=format), arguments)
    assert rewritten.traced.interface.lost == {}
    fused, (*_, stacks, counts) = rewritten.candidates[-1], BLOCKS[name]
    assert sorted(map(len, fused.stacks)) == stacks
    assert (kernels_in(fused)["normalize"], kernels_in(fused)["normalize_groups"]) == counts[::3]
    rounded = [n.args[0] for n in fused.job.graph().graph.nodes if n.name.startswith("round_rows")]
    assert len(rounded) <= 1 + (name == "resnet")  # the time embedding, and a 1x1 convolution
    rewritten.check(fused, arguments, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_16_bit_blocks_get_product_epilogues(name):
    arguments = arguments_of(name, (2, 2, 2), torch.float16)
    rewritten = Rewritten(block_of(name, torch.float16), arguments)
    assert len(rewritten.candidates) == 3
    found = kernels_in(rewritten.candidates[-1])
    norms, heads, activations, _ = BLOCKS[name][-1]
    assert [found[kernel] for kernel in KERNELS] == [norms, heads, 0, activations, 0]
    rewritten.check(rewritten.candidates[-1], arguments, 0.004)


@pytest.mark.slow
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
    monkeypatch.setitem(ATTENTION_KERNELS, "math", SdpaKernel(SDPBackend.MATH))

    def seconds(runs, device):
        return [1 if getattr(run, "args", [None])[-1] == "math" else 2 for run in runs]

    monkeypatch.setattr(timing, "seconds", seconds)
    arguments = {"x": rows(2, 3, 5, 8)}
    rewritten = Rewritten(Attending(), arguments)
    (candidate,) = rewritten.candidates
    assert candidate.rewrites == ["attention backend"]
    assert any("bmm" in node.name for node in candidate.job.lowered()[0].graph.nodes)
    rewritten.check(candidate, arguments, 1e-5)
    assert not Rewritten(Attending(chooses=True), arguments).candidates


def test_attention_to_a_single_token_gets_a_program_of_its_own():
    guards = Rewritten(Attending(), {"x": rows(2, 3, 5, 8)}).traced.guards
    assert guards.accept_sizes([1, 3, 2, 8]) and not guards.accept_sizes([2, 3, 1, 8])


@pytest.mark.slow
def test_kernels_are_fused_around_a_backend_that_the_user_chose():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        rewritten = Rewritten(block_of("qwen"), arguments_of("qwen", (2, 2, 3)))
    found = kernels_in(rewritten.candidates[-1])
    assert (found["attend"], found["join_heads"]) == (0, 3)
    rewritten.check(rewritten.candidates[-1], arguments_of("qwen", (1, 3, 2)), 1e-5)


@pytest.mark.slow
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


def integer_matmul(depth):
    from torch._higher_order_ops.out_dtype import out_dtype

    operands = [(20 * rows(*shape)).to(torch.int8) for shape in [(3, depth), (depth, 16)]]
    product = lambda a, b: out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)  # noqa: E731
    return make_fx(product, tracing_mode="fake")(*operands), operands


def test_torchaos_int8_product_gets_the_rows_that_cublas_needs():
    module, (a, b) = integer_matmul(24)
    integers.pad_integer_matmuls(module.graph)
    module.recompile()
    assert torch.equal(module(a, b), a.int() @ b.int())
    (product,) = calls(make_fx(module)(a, b).graph, torch.ops.aten._int_mm)
    assert len(product.meta["val"]) > 16
    with pytest.raises(Uncompilable, match="multiples of 8"):
        integers.pad_integer_matmuls(integer_matmul(20)[0].graph)


class AddingInPlace(nn.Module):
    """As torchao adds a 16-bit bias to float32 sums."""

    def forward(self, x, bias):
        y = x * 2
        y += bias
        return F.layer_norm(y, (16,))


def test_a_narrower_tensor_may_be_added_in_place():
    arguments = {"x": rows(), "bias": rows(16).bfloat16()}
    rewritten = Rewritten(AddingInPlace(), arguments)
    rewritten.check(rewritten.candidates[-1], arguments, 1e-5)


class Aliasing(nn.Module):
    def forward(self, x):
        y = x + 1
        y[..., :2] *= 2
        return F.gelu(y)


def test_a_graph_that_writes_through_a_view_is_left_plain():
    rewritten = Rewritten(Aliasing(), {"x": rows()})
    assert not rewritten.candidates
    assert "writes into" in rewritten.traced.interface.lost["all rewrites"]
