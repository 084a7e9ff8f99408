"""Size guards come from files, so they are parsed. Python itself is the reference."""

import math

import pytest
import sympy
import torch
from torch.utils._sympy import functions as f

from hotplate.programs.guards import Guards, evaluated
from hotplate.torch_private import as_python


def test_what_torch_prints_has_pythons_value():
    a, b = (sympy.Symbol(f"n[{i}]", integer=True, positive=True) for i in range(2))
    ratio = f.IntTrueDiv(a, b)
    expressions = [
        *(sympy.Eq(f.Mod(a, 2), 0), sympy.Ne(a * b, 12), (a < 4) | (b >= 7), (a > 1) & (b <= 3)),
        *(sympy.Not((a > 4) & (b > 4), evaluate=False), f.FloorDiv(a - 1, 2) - b, a**3 - 2 * b),
        *(f.Max(a, b, 5), f.Min(a, b), f.CeilToInt(ratio), f.FloorToInt(ratio), abs(a - b)),
        *(f.TruncToInt(f.ToFloat(a) * 2.5), f.RoundToInt(ratio), f.RoundDecimal(ratio, 2)),
        *(f.PowByNatural(a, b), f.FloatPow(ratio, 0.5), f.OpaqueUnaryFn_sqrt(a), f.PythonMod(a, b)),
        *(f.OpaqueUnaryFn_log2(a), f.BitwiseFn_bitwise_and(a, b), f.ModularIndexing(a, 2, b)),
    ]
    texts = [
        *map(as_python, expressions),
        "n == [5, 3]",
        "0 not in n",
        "1 if n[0] > 4 else -math.inf",
    ]
    for n in ([5, 3], [4, 3], [1, 9]):
        expected = [eval(text, {"math": math, "torch": torch, "n": n}) for text in texts]
        assert list(evaluated(texts, n)) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("torch.save(1, 'written') or True", "().__class__", "[x for x in n]", "(x := 1)", "'a'"),
        *("9**9**9**9", "((9**99)**99)**99", "1 << 10**12", "[0] * 10**12", "n * 10**12"),
        *("round(5, -10**12) == 0", "math.factorial(10**9)", "n[0] // 0", "n[7]", "max()", ""),
        *("-" * 15_000 + "1", "(" * 900 + "1" + ")" * 900, "1+" * 9000 + "1", "1" * 10**6, "\0"),
        *(None, 1, ["n[0]"]),
    ],
    ids=lambda text: repr(text)[:20],
)
def test_anything_else_accepts_no_size_and_does_nothing(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not Guards({}, [text]).accept_sizes([2, 3])
    assert not any(tmp_path.iterdir())
