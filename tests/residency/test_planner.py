"""Properties of `planner.decide` and of the arithmetic in `budget`, on plain numbers."""

from typing import NamedTuple

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hotplate.residency import budget, budget_errors
from hotplate.residency.budget import UNLIMITED, Activations, DeviceState, Memory, room
from hotplate.residency.planner import (
    CurrentPlan,
    Decision,
    Demand,
    Occupants,
    Shortfall,
    WeightSizes,
    decide,
)

often = settings(max_examples=250)


def sizes(most):
    return st.integers(0, most)


footprints = st.builds(
    WeightSizes, sizes(200), st.lists(st.integers(1, 300), max_size=16), reserve=sizes(400)
)


@st.composite
def states(draw, held=0):
    """A CPU, or an accelerator that may report figures, with or without a budget."""
    limit = draw(st.none() | st.integers(500, 6000))
    kind = draw(st.sampled_from(["figures", "no figures", "weights alone"]))
    if kind == "weights alone":
        return DeviceState(limit, None, held, counts_activations=False)
    memory, ceiling = None, UNLIMITED
    if kind == "figures":
        allocated, available = held + draw(sizes(300)), draw(st.integers(300, 6000))
        fragments, in_graphs = draw(sizes(200)), draw(sizes(200))
        total = allocated + available + fragments + in_graphs
        memory = Memory(allocated, available, total, allocated, fragments, in_graphs)
    else:
        ceiling = draw(st.just(UNLIMITED) | sizes(4000))
    return DeviceState(limit, memory, held, True, draw(sizes(100)), draw(sizes(50)), ceiling)


class Case(NamedTuple):
    state: DeviceState
    demand: Demand
    occupants: Occupants
    current: CurrentPlan | None = None


@st.composite
def cases(draw):
    occupants = Occupants(
        draw(sizes(200)), draw(sizes(2000)), draw(st.lists(footprints, max_size=2))
    )
    needed = draw(sizes(500))
    wanted = draw(st.just(UNLIMITED) | st.integers(needed, 1500))
    own = draw(footprints)
    demand = Demand(
        own,
        Activations(needed, wanted, slots=draw(st.integers(1, 2))),
        lora_bytes=draw(sizes(100)),
        slots=draw(st.sampled_from([1, 3])),
        seldom={position for position in draw(st.sets(sizes(15))) if position < len(own.blocks)},
        offloads_blocks=draw(st.booleans()),
    )
    case = Case(draw(states(occupants.running + occupants.evictable)), demand, occupants)
    if draw(st.booleans()):  # it has run before, on a device in another state
        earlier = decide(*case._replace(state=draw(states(case.state.held))))
        if isinstance(earlier, Decision):
            return case._replace(current=CurrentPlan(earlier.plan, earlier.block_room))
    return case


def fitting(case):
    decision = decide(*case)
    assume(isinstance(decision, Decision))
    return decision


@often
@given(cases())
def test_a_pass_is_refused_only_if_one_block_and_its_activations_do_not_fit(case):
    own = case.demand.weight_sizes
    needed = own.rest + max(own.blocks, default=0) + case.demand.activations.needed
    needed += case.occupants.running
    decision = decide(*case)
    if needed > room(case.state, reusable=UNLIMITED):
        assert decision == Shortfall(needed)
    else:
        assert isinstance(decision, Decision)


@often
@given(cases())
def test_evicting_the_excess_is_possible_and_is_enough(case):
    decision, occupants = fitting(case), case.occupants
    assert decision.excess <= occupants.evictable
    others = occupants.running + occupants.evictable - max(0, decision.excess)
    own = case.demand.weight_sizes.rest + decision.plan.device_bytes + decision.reserve
    assert others + own <= room(case.state, reusable=UNLIMITED)
    assert decision.reserve >= case.demand.activations.needed
    assert decision.plan.device_bytes <= decision.block_room


@often
@given(cases())
def test_the_same_pass_again_keeps_its_plan(case):
    first = fitting(case._replace(current=None))
    state = case.state
    if state.memory:  # gaps are room only for a pass that has a plan
        state = state._replace(memory=state.memory._replace(fragments=0, in_graphs=0))
        first = fitting(case._replace(state=state, current=None))
    again = decide(state, case.demand, case.occupants, CurrentPlan(first.plan, first.block_room))
    assert again.plan is first.plan
    assert again == first


@given(cases())
def test_idle_models_leave_before_a_block_is_streamed(case):
    alone = case._replace(occupants=case.occupants._replace(evictable=0))
    assert fitting(case).plan == fitting(alone).plan


@given(cases())
def test_offloaded_blocks_take_no_more_than_the_ring(case):
    demand = case.demand._replace(offloads_blocks=True)
    largest = max(demand.weight_sizes.blocks, default=0)
    assert fitting(case._replace(demand=demand)).plan.device_bytes <= demand.slots * largest


@often
@given(footprints, footprints, st.data())
def test_models_that_take_turns_fit_side_by_side(first, second, data):
    least = first.min_bytes + second.min_bytes + max(first.reserve, second.reserve)
    limit = least + data.draw(sizes(first.optional_bytes + second.optional_bytes))
    state, taken = DeviceState(limit, counts_activations=False), 0
    for own, partner in ((first, second), (second, first)):
        demand = Demand(own, Activations(0, own.reserve))
        decision = decide(state, demand, Occupants(partners=[partner]), None)
        taken += own.rest + decision.plan.device_bytes
    assert taken + max(first.reserve, second.reserve) <= limit


def test_a_plan_changes_for_much_more_room_or_another_order_but_not_for_a_little_more():
    def at(limit, current=None):
        state = DeviceState(limit, counts_activations=False)
        return decide(state, Demand(WeightSizes(0, [100] * 20)), Occupants(), current)

    first = at(1000)
    current = CurrentPlan(first.plan, first.block_room)
    assert at(1100, current).plan is first.plan
    assert at(1101, current).plan.streamed_bytes < first.plan.streamed_bytes
    assert at(999, current).plan.device_bytes <= 999
    assert at(1000, current._replace(has_same_order=False)).plan is not first.plan


def test_a_second_slot_is_kept_only_while_the_needed_activations_fit():
    def slots(needed):
        demand = Demand(WeightSizes(0, [100] * 20), Activations(needed, UNLIMITED, slots=2))
        state = DeviceState(1000, counts_activations=False)
        return decide(state, demand, Occupants(), None).plan.slots

    assert (slots(800), slots(801)) == (2, 1)


@often
@given(states(held=700), st.integers(1, 10**12))
def test_the_budget_that_an_error_names_is_enough_and_hardly_more(state, nbytes):
    if state.memory:
        state = state._replace(memory=state.memory._replace(available=10**13))
    named = budget.budget_for(state, nbytes)
    assert room(state._replace(budget=named)) >= nbytes > room(state._replace(budget=named - 3))


@given(states(), states(held=900), sizes(8000))
def test_tiling_does_not_depend_on_what_is_free(state, other, nbytes):
    assume(state.memory and other.memory)
    busy = state._replace(memory=other.memory._replace(total=state.memory.total), held=other.held)
    assert budget.beyond_budget(busy, nbytes) == budget.beyond_budget(state, nbytes)


@given(states(held=700), sizes(1000))
def test_only_gaps_that_a_pass_may_reuse_are_room(state, reusable):
    assert 0 <= room(state, reusable) - room(state) <= reusable
    if state.budget is not None:
        assert room(state, UNLIMITED) <= state.budget


def test_a_budget_for_weights_alone_has_no_margin_and_needs_no_estimate():
    state = DeviceState(3200, held=3200, counts_activations=False)
    assert (room(state), room(state._replace(counts_activations=True))) == (3200, 3100)
    assert not budget.is_crowded(state, missing=10**9, has_run_out=True)
    assert not budget.beyond_budget(state, 10**9)
    assert budget.has_room_for_graph(state, reserve=100, graphs=3)


def test_an_error_blames_the_budget_or_else_other_programs():
    state = DeviceState(1 << 30, Memory(0, 1 << 20, 8 << 30, 0))
    assert "pass at least memory=" in str(budget_errors.budget_error(state, "cuda:0", 2 << 30))
    assert "stop other programs" in str(budget_errors.budget_error(state, "cuda:0", 1 << 29))
