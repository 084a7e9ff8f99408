"""An operator that calls shared kernels, and a rewrite that puts it in the place of `relu`."""

import torch

from hotplate.programs import operators, trace
from hotplate.programs.job import Argument
from hotplate.programs.shared_kernel import SharedKernel

ROWS = Argument(torch.float32, ("rows", "width"))


def double(rows):
    return 2 * rows.relu()


def scatter_halves(out, places, rows):
    out.index_put_((places,), rows / 2)


def sample():
    return torch.randn(3, 19, generator=torch.Generator().manual_seed(0))


DOUBLE = SharedKernel("toy-double", double, [ROWS], {"rows": 8, "width": 32}, lambda: [sample()])
SCATTER = SharedKernel(
    "toy-scatter",
    scatter_halves,
    [Argument(torch.float32, ("all", "width")), Argument(torch.int64, ("rows",)), ROWS],
    {"all": 64, "rows": 8, "width": 32},
    lambda: [torch.zeros(5, 19), torch.tensor([4, 0, 2]), sample()],
    {"realize_opcount_threshold": 5000},
)


def relu(x, weight):
    """In strips of three rows. It takes a weight only to show that one may be opaque."""
    rows = x.view(-1, x.shape[-1])
    out = torch.empty_like(rows)
    for places, strip in zip(torch.arange(len(rows)).split(3), rows.split(3), strict=True):
        SCATTER(out, places, *DOUBLE(strip))
    return out.view(x.shape)


RELU = operators.define(
    "toy_relu(Tensor x, Tensor weight) -> Tensor",
    relu,
    lambda x, weight: torch.empty_like(x),
    kernels=lambda given: [DOUBLE, SCATTER],
)


def install(monkeypatch):
    rewrite = trace.rewrite

    def with_toy(module, *others):
        weight = module.graph.find_nodes(op="placeholder")[0]
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target, node.args = RELU, (*node.args, weight)
        return rewrite(module, *others)

    monkeypatch.setattr(trace, "rewrite", with_toy)
