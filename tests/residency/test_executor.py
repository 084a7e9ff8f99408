"""The executor and its ring, on bare weight groups."""

import standin
import torch
from hypothesis import given
from hypothesis import strategies as st

from hotplate.residency.executor import Executor
from hotplate.residency.plan import plan, smallest_budget
from hotplate.weights.binding import capturing
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import HostAllocator
from hotplate.weights.layout import WeightLayout
from hotplate.weights.tables import Slot, WeightTable


@st.composite
def problems(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=40))
    return sizes, draw(st.integers(smallest_budget(sizes), sum(sizes) + 10))


@given(problems(), st.data())
def test_every_block_is_there_when_needed_whatever_the_real_order(tmp_path_factory, problem, data):
    standin.reset()
    sizes, budget = [256 * size for size in problem[0]], 256 * problem[1]
    tables = [WeightTable({"w": torch.full((n // 4,), float(i))}) for i, n in enumerate(sizes)]
    host = HostAllocator(tmp_path_factory.getbasetemp())
    rest, *groups = [WeightGroup("", [], host)] + [
        WeightGroup("", [Slot(t, "w")], host) for t in tables
    ]
    executor = Executor(standin.Streaming(standin.DEVICE))
    executor.adopt([rest, *groups], rest, WeightLayout())
    executor.follow(plan(sizes, budget), groups)
    executor.begin()
    predicted = list(range(len(groups)))
    for index in predicted + data.draw(st.lists(st.sampled_from(predicted), max_size=30)):
        executor.acquire(groups[index])
        with capturing():  # shows the copy itself, and no mirror of it
            assert tables[index]["w"].device == standin.DEVICE
            assert tables[index]["w"].cpu().eq(index).all()
        executor.release(groups[index])
    assert standin.model.peak <= budget
    executor.park()
    assert (standin.model.allocated, standin.model.faults) == (0, [])
