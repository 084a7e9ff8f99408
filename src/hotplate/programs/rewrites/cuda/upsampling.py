"""Replaces each recorded upsampler by its folded form."""

from hotplate.programs.convolution.folding import convolve_folded
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.patterns import calls
from hotplate.programs.rewrites.upsampling import convolve_doubled


def fold_upsamplers(draft: Draft) -> bool:
    found = calls(draft.graph, convolve_doubled)
    for node in found:
        node.target = convolve_folded
    return bool(found)
