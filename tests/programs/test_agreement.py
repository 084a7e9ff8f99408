"""Rounding is told from a wrong result."""

import pytest
import torch
from helpers import rows

from hotplate.programs.agreement import disagreement


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_agrees_and_a_wrong_scale_does_not(dtype):
    x = rows().to(dtype)
    rounded_once = (x.double() * 0.7 + x.double().sin()).to(dtype)
    expected = x * 0.7 + x.sin()
    assert disagreement([rounded_once], [expected]) is None
    assert "is allowed" in disagreement([1.1 * expected], [expected])


def test_values_that_are_not_finite():
    expected = torch.tensor([1.0, torch.nan, -torch.inf])
    assert disagreement([expected.clone()], [expected]) is None
    assert disagreement([torch.tensor([1.0, 5.0, -torch.inf])], [expected]) is None
    for wrong in ([2.0, torch.nan, -torch.inf], [torch.nan] * 3, [1.0, torch.nan, 0.0]):
        assert disagreement([torch.tensor(wrong)], [expected])


def test_forms_integers_and_complex_numbers():
    x, turns = rows(), torch.complex(rows(), rows(seed=1))
    assert disagreement([x.long(), turns, x[:0]], [x.long(), turns * (1 + 1e-6), x[:0]]) is None
    assert disagreement([x.long() + 1], [x.long()]) and disagreement([turns.conj()], [turns])
    assert "float16[2, 5, 16]" in disagreement([x.half()], [x])
    assert disagreement([x[0]], [x]) and disagreement([], [x])
