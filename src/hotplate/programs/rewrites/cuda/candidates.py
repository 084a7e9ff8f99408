"""The rewritten forms of a graph that are autotuned against it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from hotplate.programs.job import CompileJob, Inputs
from hotplate.programs.rewrites.cuda.activations import fuse_activations, fuse_epilogues
from hotplate.programs.rewrites.cuda.attention_choice import choose_attention
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.cuda.heads import fuse_heads
from hotplate.programs.rewrites.cuda.norms import fuse_norms
from hotplate.programs.rewrites.cuda.resnets import fuse_group_norms
from hotplate.programs.rewrites.cuda.stacking import stack_matmuls
from hotplate.programs.rewrites.cuda.tidying import tidy
from hotplate.programs.rewrites.cuda.upsampling import fold_upsamplers


class Rewrite(NamedTuple):
    """A graph pass, with the name that the report gives it."""

    name: str
    tier: int  # a candidate has the passes of one tier and of those below
    apply: Callable[[Draft], bool]  # returns whether it changed the graph


# In the order in which they run. Each tier costs a build, and risks more than the one below: the
# libraries' kernels alone, then ours between their matmuls, then matmuls of our own.
REWRITES = (
    Rewrite("matmul epilogues", 2, fuse_epilogues),
    Rewrite("stacked matmuls", 0, stack_matmuls),
    Rewrite("attention backend", 0, choose_attention),
    Rewrite("folded upsamplers", 0, fold_upsamplers),
    Rewrite("fused heads", 1, fuse_heads),
    Rewrite("fused norms", 1, fuse_norms),
    Rewrite("fused activations", 1, fuse_activations),
    Rewrite("fused group norms", 1, fuse_group_norms),
)


class Candidate(NamedTuple):
    """A rewritten graph, ready to compile."""

    rewrites: list[str]
    stacks: list[list[int]]
    job: CompileJob


def candidates(module: fx.GraphModule, inputs: Inputs, actual: dict[Any, int]) -> list[Candidate]:
    """One for each tier that has a pass which applies, the most cautious first."""
    found = []
    for tier in sorted({each.tier for each in REWRITES}):
        draft, fired = Draft(module, inputs, actual), []
        tidy(draft.graph)
        for each in REWRITES:
            if each.tier <= tier and each.apply(draft):
                draft.graph.eliminate_dead_code()
                fired.append(each)
        if any(each.tier == tier for each in fired):
            found.append(Candidate([each.name for each in fired], draft.stacks, draft.finish()))
    return found
