"""Arguments for each kernel, at any size and on any device, and how results are compared."""

import torch

from hotplate.programs.kernels import activation, epilogue, group_norm, heads, norm
from hotplate.programs.kernels.operands import MatmulOutput, columns
from hotplate.weights.eight_bit import FLOAT8, Rounded

INT8 = torch.int8


class Maker:
    def __init__(self, batch, tokens, dtype, device="cpu"):
        self.batch, self.tokens, self.dtype, self.device = batch, tokens, dtype, device
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def rows(self, width, tokens=None):
        """A slice in both dimensions, as of a stacked matmul."""
        return self(self.batch, (tokens or self.tokens) + 1, width + 8)[:, 1:, 8:]

    def matmul(self, width, codes=None, tokens=None):
        sums = self.rows(width, tokens)
        if codes is None:
            return MatmulOutput(sums)
        zero, scale = (self(*sums.shape[:2], 1, dtype=torch.float32) for _ in range(2))
        per_column = (self(width, dtype=torch.float32) for _ in range(2))
        if codes == INT8:
            return MatmulOutput((50 * sums).int(), scale / 50, zero, *per_column, self(width))
        return MatmulOutput(sums, scale, None, *per_column, self(width))


def modulated_norm(make, codes):
    gate, gain, shift = make(make.batch, 1, 3 * 200).chunk(3, 2)
    residual = norm.Residual(make.matmul(200, codes), gate, make.dtype)
    settings = norm.Norm(True, 1e-6, gain=gain, gain_base=1.0, shift=shift)
    return (
        norm.normalize,
        norm.reference,
        (make.rows(200) + 3, residual, settings, make.dtype, codes),
    )


def rms_norm(make, codes):
    settings = norm.Norm(False, 0.1, make(37), make(37), shift=make.rows(37))
    dtype = None if codes else make.dtype
    return norm.normalize, norm.reference, (make.rows(37), None, settings, dtype, codes)


def joined_heads(make, codes):
    cos, sin = (make(1, make.tokens + 2, 12, dtype=torch.float32) for _ in range(2))
    rotation = heads.Rotation(cos, sin, paired=False, joint=True)
    parts = [
        heads.Part(make.matmul(36, codes, tokens), "head", 0.1, make(12), rotation)
        for tokens in (2, make.tokens)
    ]
    return heads.join_heads, heads.reference, (parts, 3, make.dtype)


def paired_heads(make, codes):
    rotation = heads.Rotation(make.rows(40), make.rows(40), paired=True, joint=False)
    parts = [
        heads.Part(make.matmul(200, codes, 1)),
        heads.Part(make.matmul(200, codes), "token", 0.1, make(200), rotation),
    ]
    return heads.join_heads, heads.reference, (parts, 5, make.dtype)


def gelu_after_prefix(make, codes):
    given = activation.Activation("gelu_tanh", make.matmul(1100, codes), prefix=make.rows(70))
    typical = torch.tensor([2.0], device=make.device)
    return activation.activate, activation.reference, (given, codes or make.dtype, typical)


def geglu(make, codes):
    both = make.matmul(2 * 90, codes)
    given = activation.Activation("gelu", columns(both, 90, 180), columns(both, 0, 90))
    return activation.activate, activation.reference, (given, codes or make.dtype)


def gelu_epilogue(make, codes):
    layer = epilogue.LinearWeights(make(300, 64) / 8, make(300))
    return (
        epilogue.project,
        epilogue.reference,
        (make.rows(64), "gelu_tanh", layer, None, make.rows(24)),
    )


def gated_epilogue(make, codes):
    layers = (
        epilogue.LinearWeights(make(136, 72) / 8, None),
        epilogue.LinearWeights(make(136, 72) / 8, make(136)),
    )
    return epilogue.project, epilogue.reference, (make.rows(72), "silu", *layers, None)


def resnet_norm(make, codes):
    x = (make(make.batch, make.tokens, 7, 72) + 30).movedim(-1, 1)
    offsets = make(72), make(make.batch, 72, 1, 1)
    settings = group_norm.GroupNorm(4, 1e-5, make(72), make(72), "silu", *offsets)
    return group_norm.normalize_groups, group_norm.reference, (x, settings, make.dtype)


ROUNDING = [modulated_norm, rms_norm, joined_heads, paired_heads, gelu_after_prefix, geglu]
EPILOGUES = [gelu_epilogue, gated_epilogue]
CASES = [(case, codes) for case in ROUNDING for codes in (None, FLOAT8, INT8)]
CASES += [(case, None) for case in (*EPILOGUES, resnet_norm)]


def decoded(rounded):
    return (rounded.codes.float() - (0 if rounded.zero is None else rounded.zero)) * rounded.scale


def assert_same(result, expected):
    if isinstance(expected, Rounded):
        assert result.codes.dtype == expected.codes.dtype
        torch.testing.assert_close(result.scale, expected.scale, rtol=0.01, atol=0)
        # A value on the border between two codes may go either way, but few are.
        assert (decoded(result) - decoded(expected)).norm() < 0.01 * decoded(expected).norm()
    elif isinstance(expected, tuple):
        for pair in zip(result, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert result is None
    else:
        tolerance = max(2e-5, 2 * torch.finfo(expected.dtype).eps)
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
