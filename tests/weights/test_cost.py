"""What noticing edits may cost, counted in calls and hashes, since times would be noisy."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from helpers import Stack, rows
from torch import nn

import hotplate
from hotplate.weights import edits
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import HostAllocator
from hotplate.weights.tables import install_tables, slots_of


def group_of(module, folder):
    slots = [slot for each in module.modules() for slot in slots_of(install_tables(each))]
    return WeightGroup("block", slots, HostAllocator(folder))


def copies_of(group):
    return group.weights([source.detach().clone() for source in group.sources])


def python_calls(function):
    """How many functions of weights/ run during `function`."""
    folder, calls = str(Path(edits.__file__).parent), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(code.co_filename.startswith(folder) for code in calls)


def test_binding_runs_no_python_for_each_weight(tmp_path):
    def calls(layers):
        group = group_of(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), tmp_path)
        weights = copies_of(group)

        def step():
            group.refresh()
            group.bind(weights)
            group.unbind()

        step()
        return python_calls(step)

    assert calls(1) == calls(20)


def test_a_librarys_read_of_a_weight_walks_no_stack(tmp_path):
    group = group_of(layer := nn.Linear(2, 2, bias=False), tmp_path)
    group.bind(copies_of(group))
    layer(x := torch.ones(2))
    assert python_calls(lambda: layer(x)) == 2 * 2  # for the weight, and for the bias


def test_two_groups_can_take_turns_with_the_same_slots(tmp_path):
    layer = nn.Linear(1, 1, bias=False)
    groups = [group_of(layer, tmp_path) for _ in range(2)]
    for value, group in enumerate(groups * 2):
        group.bind(group.weights([torch.full((1, 1), float(value))]))
        assert layer(torch.ones(1)).item() == value
        group.unbind()


@pytest.mark.parametrize("memory", [None, "16KiB"])
@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
def test_a_first_call_hashes_only_small_weights_and_each_once(monkeypatch, memory, small_bytes):
    hashed, content_hash = [], edits.content_hash
    monkeypatch.setattr(edits, "content_hash", lambda t: hashed.append(1) or content_hash(t))
    monkeypatch.setattr(edits, "_SMALL_BYTES", small_bytes)
    model = Stack()
    gc.disable()  # garbage that refers to a weight would count as the user's reference
    try:
        with torch.no_grad():
            hotplate.accelerate(model, compile=False, memory=memory)(rows())
    finally:
        gc.enable()
    assert len(hashed) == (len(model.state_dict()) if small_bytes else 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_hashing_from_an_address_agrees_with_the_general_way(monkeypatch, dtype):
    whole = (rows(6, 5) > 0).to(dtype)
    tensors = [whole, whole[2:4], whole[3, 3], whole.t(), whole[:, ::2], whole[:0]]
    quick = list(map(edits.content_hash, tensors))
    monkeypatch.setattr(edits, "_hash_in_place", lambda *_: False)
    assert quick == list(map(edits.content_hash, tensors)) and len(set(quick)) == len(tensors)
