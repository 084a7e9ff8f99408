import itertools

import pytest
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
def problems(draw, largest=1000):
    sizes = draw(st.lists(st.integers(1, largest), min_size=1, max_size=40))
    return sizes, draw(st.integers(smallest_budget(sizes), sum(sizes) + 10))


@given(problems(), st.sampled_from([1, 3]))
def test_a_plan_is_within_budget_and_has_a_place_for_every_block(problem, slots):
    sizes, budget = problem
    chosen = plan(sizes, budget, slots)
    streamed = [sizes[position] for position in chosen.streamed]
    assert sum(sizes) - sum(streamed) + chosen.slots * chosen.slot_bytes <= budget
    assert all(size <= chosen.slot_bytes for size in streamed)
    assert bool(chosen.slots) == bool(streamed) == (sum(sizes) > budget)
    assert chosen.slots <= slots


@given(problems())
def test_little_more_is_streamed_than_must_be(problem):
    sizes, budget = problem
    assert plan(sizes, budget).streamed_bytes <= max(0, sum(sizes) - budget) + 4 * max(sizes)


def test_streamed_blocks_are_spread_evenly():
    chosen = plan([10] * 60, budget=430)
    assert {b - a for a, b in itertools.pairwise(chosen.streamed)} <= {3, 4}
    assert chosen.slots > 1


def test_large_blocks_stay_so_that_slots_are_small():
    chosen = plan([680] * 19 + [283] * 38, budget=20_000)
    assert chosen.slot_bytes == 283


def test_a_budget_below_one_block_is_refused():
    with pytest.raises(ValueError, match="cannot hold a block of 9"):
        plan([3, 9], 8)


@given(problems(largest=4), st.data())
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
