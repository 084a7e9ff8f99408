"""The manager, on models that are nothing but weight groups."""

import pytest
import standin
import torch

from hotplate.residency.budget import Activations
from hotplate.residency.executor import Executor
from hotplate.residency.manager import manager_for
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import HostAllocator
from hotplate.weights.layout import WeightLayout
from hotplate.weights.tables import Slot, WeightTable

BLOCK = 4096


@pytest.fixture(params=[standin.DEVICE, torch.device("cpu")], ids=["standin", "cpu"])
def manager(request):
    return manager_for(request.param)


def model(manager, folder, blocks):
    host = HostAllocator(folder)
    tables = [WeightTable({"w": torch.ones(BLOCK // 4)}) for _ in range(blocks)]
    groups = [WeightGroup("", [], host), *(WeightGroup("", [Slot(t, "w")], host) for t in tables)]
    executor = Executor(manager.backend)
    executor.adopt(groups, groups[0], WeightLayout())
    manager.add(executor)
    return executor


def call(manager, executor):
    order = executor.groups[1:]
    manager.begin_call(0)
    manager.prepare(executor, order, Activations(), manager.backend.memory())
    with executor.running_a_pass():
        for group in order:
            executor.acquire(group)
            executor.release(group)


def test_the_model_that_was_used_least_recently_gives_up_only_what_it_must(manager, tmp_path):
    manager.set_budget(10 * BLOCK + BLOCK // 2)
    first, second, third = (model(manager, tmp_path, 4) for _ in range(3))
    for executor in (first, second, first, third):
        call(manager, executor)
    assert [each.held_bytes // BLOCK for each in (first, second, third)] == [4, 2, 4]


def test_a_model_stops_streaming_when_evicting_an_idle_one_lets_it_fit(manager, tmp_path):
    large, idle = model(manager, tmp_path, 8), model(manager, tmp_path, 3)
    manager.set_budget(5 * BLOCK)
    call(manager, large)
    manager.set_budget(9 * BLOCK)
    call(manager, idle)
    assert large.plan.streamed
    call(manager, large)
    assert not large.plan.streamed
    assert manager.held_bytes() <= manager.budget
