import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotplate.residency.plan import plan, smallest_budget


@st.composite
def problems(draw):
    sizes = draw(st.lists(st.integers(1, 1000), min_size=1, max_size=40))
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
