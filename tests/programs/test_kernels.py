"""Each kernel against its reference under Triton's interpreter, and compiled for three GPUs."""

import re

import interpreter
import pytest
import torch
from kernel_cases import (
    CASES,
    EPILOGUES,
    FLOAT8,
    Maker,
    assert_same,
    decoded,
    gelu_epilogue,
    resnet_norm,
)

from hotplate.programs.kernels import activation, epilogue, group_norm, heads, norm
from hotplate.programs.kernels.operands import MatmulOutput

triton = pytest.importorskip("triton")
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@pytest.fixture
def interpreted(monkeypatch):
    interpreter.interpret_triton(monkeypatch)
    monkeypatch.setattr(group_norm, "_PROGRAMS", 4)


@pytest.mark.parametrize(("case", "codes"), CASES)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 5)])
def test_a_kernel_equals_its_reference(interpreted, case, codes, batch, tokens):
    # The interpreter cannot multiply matrices of bf16.
    dtype = torch.float16 if case in EPILOGUES else torch.float32 if batch > 1 else torch.bfloat16
    kernel, reference, arguments = case(Maker(batch, tokens, dtype), codes)
    assert_same(kernel(*arguments), reference(*arguments))


@pytest.mark.parametrize(("case", "tokens"), [(resnet_norm, 43), (gelu_epilogue, 37)])
def test_a_kernel_covers_many_tiles(interpreted, monkeypatch, case, tokens):
    monkeypatch.setattr(epilogue, "_BLOCK_ROWS", 8)  # so that there is a second, shorter band
    kernel, reference, arguments = case(Maker(2, tokens, torch.float16), None)
    assert_same(kernel(*arguments), reference(*arguments))


@pytest.mark.parametrize("typical", [0.0, 1e-20, 3.0, 1e20, float("inf"), float("nan")])
def test_no_calibration_spoils_a_row(interpreted, typical):
    gains = torch.tensor([0, 1e-6, 0.05, 0.3, 1, 5, 20, 1e6])[:, None]
    x = Maker(1, 8, torch.float32).rows(300) * gains
    rounded = activation.activate(
        activation.Activation("none", MatmulOutput(x)), FLOAT8, torch.tensor([typical])
    )
    assert ((decoded(rounded) - x).norm(dim=2) <= 0.035 * x.norm(dim=2)).all()
    calibrated = torch.isclose(rounded.scale.flatten(), torch.tensor(3.0 * 8 / 448))
    assert calibrated.tolist() == [typical == 3 and 0.1 < gain < 8 for gain in gains]


def compiled(kernel, args, constants, capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    options = {
        name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants
    }
    given = dict(zip(kernel.arg_names, args, strict=False))
    constants |= {name: None for name, value in given.items() if value is None}
    signature = {
        n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names
    }
    is_aligned = lambda a: torch.is_tensor(a) or (a is not None and a % 16 == 0)  # noqa: E731
    aligned = {(i,): [["tt.divisibility", 16]] for i, a in enumerate(args) if is_aligned(a)}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Launching a kernel then compiles it. Return the latest binary of each, by name."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def start(capability):
        built = {}

        class Compiler:
            def __init__(self, kernel):
                self.kernel = kernel

            def __getitem__(self, grid):
                return self.build

            def build(self, *args, **constants):
                binary = compiled(self.kernel, args, constants, capability)
                assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[capability]
                built[self.kernel.__name__] = binary

        monkeypatch.setattr(epilogue, "block_depth", lambda device: 64 if capability == 90 else 32)
        monkeypatch.setattr(torch.library, "wrap_triton", Compiler)
        return built

    return start


@pytest.mark.quick("90-codes2")
@pytest.mark.parametrize(("capability", "codes"), [(80, torch.int8), (89, FLOAT8), (90, FLOAT8)])
def test_every_kernel_compiles(compile_for, capability, codes):
    built = compile_for(capability)
    for case in dict.fromkeys(case for case, _ in CASES):
        kernel, _, arguments = case(Maker(2, 3, torch.bfloat16), codes)
        kernel(*arguments)
    assert len(built) == 7
    for binary in built.values():
        assert re.search(r"tt\.addptr .*i64", binary.asm["ttir"])


@pytest.mark.parametrize("codes", [None, FLOAT8])
def test_rows_of_a_real_width_move_in_vectors(compile_for, codes):
    built, make = compile_for(90), Maker(1, 2, torch.bfloat16)
    x, table = make(1, 2, 3072), make(1, 2, 128, dtype=torch.float32)
    given = activation.Activation("gelu_tanh", MatmulOutput(x), prefix=x)
    activation.activate(given, codes or x.dtype, torch.ones(1))
    norm.normalize(
        x, norm.Residual(MatmulOutput(x), x, x.dtype), norm.Norm(True, 1e-6), x.dtype, codes
    )
    rotation = heads.Rotation(table, table, paired=False, joint=False)
    heads.join_heads([heads.Part(MatmulOutput(x), "head", 1e-6, None, rotation)], 24, x.dtype)
    assert len(built) == 3
    for binary in built.values():
        assert not re.search(r"(ld|st)\.global\.b(8|16)\b", binary.asm["ptx"])
