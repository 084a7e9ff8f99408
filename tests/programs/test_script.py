"""CPU programs whose host code is Python: those that Inductor writes, and graph programs."""

import contextlib

import pytest
import torch
from helpers import Stack, assert_same_output, model_pair, rows
from torch import nn
from torch.nn import functional as F

import hotplate
from hotplate.programs import compile_pool, graph_program, program_cache, script
from hotplate.programs.job import Argument, CompileJob, Inputs
from hotplate.torch_private import trace_operations

CPU = torch.device("cpu")
TOKENS = Argument(torch.float32, ("n[0]", "n[1]", 8))
VECTORS = Argument(torch.float32, ("n[0]", 8))
MATRIX = Argument(torch.float32, (8, 8))


def traced(function, *arguments):
    inputs = Inputs(CPU, [], arguments, {"n[0]": 2, "n[1]": 5})
    _, mode, fakes = inputs.fakes()
    with mode:
        return trace_operations(lambda *given: [function(*given)], fakes, {}), inputs


def script_for(function):
    return graph_program.script_for(traced(function, TOKENS, VECTORS, MATRIX)[0].graph)


AS_THEY_ARE = {
    "a residual": lambda x, t, w: x + F.linear(x, w),
    "an embedding": lambda x, t, w: F.linear(x + F.linear(F.silu(t), w)[:, None], w),
    "identities": lambda x, t, w: (x + F.linear(x, w).clone() * 1) / 1.0,
    "a copy of an input": lambda x, t, w: x / 1,
}
WORTH_FUSING = {
    "a chain": lambda x, t, w: x + 2 * F.linear(x, w).view(x.shape),
    "a reduction": lambda x, t, w: F.linear(x, w).sum(-1),
    "an activation": lambda x, t, w: F.linear(F.gelu(x), w),
    "a write": lambda x, t, w: F.linear(x, w).add_(x),
    "strides": lambda x, t, w: F.linear(x, w).as_strided((2,), (3,)),
}


@pytest.mark.parametrize("function", AS_THEY_ARE.values(), ids=AS_THEY_ARE)
def test_a_graph_program_holds_at_any_size_and_in_any_mode(function):
    run = script.function_of(script_for(function))
    for batch, length in [(3, 7), (1, 1)]:
        given = rows(batch, length, 8), rows(batch, 8), rows(8, 8).requires_grad_()
        with torch.autocast("cpu"), torch.device("meta"):
            (result,) = run(inputs := list(given))
        assert inputs == [] and not result.requires_grad
        assert torch.equal(result, function(*given)) and result.data_ptr() != given[0].data_ptr()


@pytest.mark.parametrize("function", WORTH_FUSING.values(), ids=WORTH_FUSING)
def test_other_graphs_are_compiled(function):
    assert script_for(function) == ""


class Projecting(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x))


def test_a_graph_program_is_stored_and_needs_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "CompilePool", compile_pool.CompilePool)
    monkeypatch.setattr(program_cache, "load_program", script.load_program)
    monkeypatch.setattr(compile_pool, "_COMMAND", ["false"])
    for counts in [(1, 0), (0, 1)]:
        program_cache.program_cache_for.cache_clear()
        plain, model = model_pair(Stack(Projecting), cache_dir=tmp_path)
        assert_same_output(plain, model)
        report = hotplate.report(model)
        assert (report.programs_built, report.programs_loaded, report.eager_blocks) == (*counts, {})


@pytest.mark.parametrize(
    "line",
    [
        "import os",
        "return open('x')",
        "return torch.load('x')",
        "return args.__class__",
        "return aten.add.__call__",
        "return torch.ops.load_library('x')",
        "return [x for x in args]",
        "return loops.loop_0(1)",
        "return (",
        "pass\nprint()",
    ],
)
def test_a_script_has_only_operators_and_arithmetic(line):
    with pytest.raises(script.NotAScript):
        script.function_of(f"def run(args):\n    {line}")


@pytest.mark.slow
@pytest.mark.native
def test_a_loop_that_fails_raises(tmp_path):
    divisor = Argument(torch.int64, ())
    module, inputs = traced(lambda x, n: x.sum(-1).long() // n, TOKENS, divisor)
    with contextlib.closing(compile_pool.CompilePool(CPU, tmp_path)) as pool:
        pool.submit(CompileJob.of(module, inputs), tmp_path).result()
    assert {file.name for file in tmp_path.glob("data/*/*/*")} == {"script.txt", "loops.so"}
    run, x = script.load_program(tmp_path, CPU), rows(3, 1, 8)
    assert torch.equal(*run([x, torch.tensor(2)]), x.sum(-1).long() // 2)
    if torch.__version__ >= "2.13":  # before that, the process dies
        with pytest.raises(RuntimeError, match="division by zero"):
            run([x, torch.tensor(0)])
