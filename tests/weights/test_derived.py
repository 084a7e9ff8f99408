"""Derived weights: which form is chosen, how long it is kept, and what it gives way to."""

import copy
import errno
import weakref

import pytest
import torch
from helpers import Mixed, Stack, assert_same_output, rows
from torch import nn

import hotplate
from hotplate.programs import inputs
from hotplate.programs.convolution import direct
from hotplate.runtime.runner import runner_of
from hotplate.weights import derived_ram, host
from hotplate.weights.allowance import allowances
from hotplate.weights.derived import Derivation, DerivedWeights, Setback
from hotplate.weights.host import HostAllocator
from hotplate.weights.layout import lay_out

WIDTH, DEPTH = 32, 4
KERNEL_BYTES = 4 * 9 * WIDTH * WIDTH
MODEL_BYTES = DEPTH * lay_out(list(Mixed(WIDTH).parameters()))[1]
made = []


def repeated(weight, times, *sizes):
    made.append(times)
    return weight.repeat(times, 1, 1, 1)


def form(times, *sizes, **flags):
    return Derivation(repeated, (times, *sizes), times * KERNEL_BYTES, **flags)


@pytest.fixture(autouse=True)
def _fresh():
    made.clear()
    derived_ram.tenants.clear()


@pytest.fixture
def ram(monkeypatch):
    """Sets the room for derived weights, in kernels, on a machine that is large in all."""

    def leave(kernels):
        def spare():
            return kernels * KERNEL_BYTES - sum(each.nbytes for each in derived_ram.tenants)

        monkeypatch.setattr(host, "spare_ram", spare)

    return leave


class Layer:
    """One weight with a cache of its own, as if it were a whole model."""

    def __init__(self, folder, times=8):
        self.weight, self.last = torch.randn(WIDTH, WIDTH, 3, 3), 0
        self.derived = DerivedWeights(HostAllocator(folder))
        self.derived.allow({(torch.float32, self.weight.shape): times * KERNEL_BYTES}, print)

    def __call__(self, *forms):
        previous, self.last = self.last, derived_ram.next_pass()
        self.derived.begin_pass(self.last, previous)
        result = self.derived.get(self.weight, forms)
        times = len(result) // WIDTH
        assert torch.equal(result, self.weight.repeat(times, 1, 1, 1))
        return times


def test_the_smallest_weights_get_their_share_first():
    shapes = [(4, 4, 3, 3)] * 2 + [(8, 8, 3, 3)] * 2 + [(16, 16, 3, 3), (16,)]
    places, _ = lay_out([torch.empty(shape) for shape in shapes])
    small, medium, large = (places[i].nbytes for i in (0, 2, 4))
    spare = 2 * 7 * small + 2 * 3 * medium
    granted = allowances(places, spare, replace_weights=True)
    assert list(granted.values()) == [8 * small, 4 * medium, large]
    assert allowances(places[::-1], spare, replace_weights=True) == granted
    assert not any(allowances(places, -1, replace_weights=False).values())


def test_kernels_come_before_matrices_and_half_precision_may_be_widened():
    places, _ = lay_out([torch.empty(4, 4), torch.empty(8, 8, 3, 3, dtype=torch.bfloat16)])
    spare = 16 * places[1].nbytes
    assert list(allowances(places, spare, replace_weights=False).values()) == [spare, 0]


@pytest.mark.parametrize(("allowance", "times"), [(8, 7), (5, 4), (3, 1), (0, 1)])
def test_the_allowance_chooses_the_form(allowance, times, tmp_path):
    layer = Layer(tmp_path, allowance)
    assert [layer(form(7), form(4), form(1)) for _ in range(2)] == [times] * 2
    assert made == [times] and layer.derived.nbytes == times * KERNEL_BYTES
    assert layer.derived.setbacks() == ({} if times == 7 else {Setback.ALLOWANCE: 1})
    assert layer(form(7, pays_each_call=True), form(1)) == 7


def test_an_edit_in_mid_forward_is_followed(tmp_path):
    layer = Layer(tmp_path)
    layer(form(4))
    layer.weight.neg_()
    layer(form(4))
    assert layer.derived.nbytes == 4 * KERNEL_BYTES


@pytest.mark.skipif(not direct.has_onednn(torch.float32), reason="needs oneDNN on x86")
@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("end", ["edit", "clear", "delete"])
def test_the_memory_of_a_packed_form_is_returned(end, in_file, tmp_path):
    layer = Layer(tmp_path)
    layer.derived.in_file = in_file
    packed = [Derivation(direct.prepared, ((1, WIDTH, 8, 8), 1, False), KERNEL_BYTES)]
    tensor = layer.derived.get(layer.weight, packed)
    region = weakref.ref(vars(layer.weight)["_hotplate_forms"].latest.region)
    expected = layer.weight.clone()
    if end == "edit":
        layer.derived.get(layer.weight.neg_(), packed)
    elif end == "clear":
        layer.derived.clear()
    else:
        del layer
    assert region() and torch.equal(tensor.to_dense(), expected)  # a program may still hold it
    del tensor
    assert region() is None


def test_four_sizes_take_turns_and_equal_forms_are_kept_once(tmp_path):
    layer = Layer(tmp_path)
    for _ in range(3):
        for each in (form(2), form(4, "small"), form(4, "large"), form(7), form(3)):
            layer(each)
    assert made == [2, 4, 4, 7, 3] and layer.derived.nbytes == 16 * KERNEL_BYTES
    layer(form(1))
    assert layer.derived.nbytes == 15 * KERNEL_BYTES


def test_forms_that_differ_only_in_their_values_are_not_confused(tmp_path):
    layer = Layer(tmp_path)
    for factor in (2, 3, 2):
        result = layer.derived.get(layer.weight, [Derivation(torch.mul, (factor,), KERNEL_BYTES)])
        assert torch.equal(result, factor * layer.weight)


def test_a_lack_of_ram_changes_no_form(tmp_path, ram):
    ram(3)
    layer = Layer(tmp_path)
    assert [layer(form(4), form(1)) for _ in range(2)] == [4, 4]
    assert layer.derived.nbytes == 0 and layer.derived.setbacks() == {Setback.RAM: 1}
    ram(4)
    layer(form(4), form(1))
    assert layer.derived.nbytes == 4 * KERNEL_BYTES and not layer.derived.setbacks()


def test_idle_models_give_way_but_not_those_that_take_turns(tmp_path, ram):
    ram(6)
    first, second = Layer(tmp_path), Layer(tmp_path)
    for layer in (first, second) * 3:
        layer(form(4))
    assert (first.derived.nbytes, second.derived.nbytes) == (4 * KERNEL_BYTES, 0)
    second(form(4))
    assert (first.derived.nbytes, second.derived.nbytes) == (0, 4 * KERNEL_BYTES)


def test_a_mere_layout_gives_way_to_a_granted_form(tmp_path, ram):
    ram(4)
    first, second = Layer(tmp_path), Layer(tmp_path)
    first(form(1, is_optional=True))
    second(form(4))
    assert (
        first.derived.get(first.weight, [form(1, is_optional=True)]).data_ptr()
        == first.weight.data_ptr()
    )
    assert (first.derived.nbytes, second.derived.nbytes) == (0, 4 * KERNEL_BYTES)


def test_all_forms_together_take_half_of_a_containers_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ram", lambda: (20 * KERNEL_BYTES,) * 2)
    layers = [Layer(tmp_path) for _ in range(5)]
    for layer in layers:
        layer(form(4)), layer(form(4))
    assert [layer.derived.nbytes > 0 for layer in layers] == [False] * 3 + [True] * 2


def test_ram_is_given_back_when_others_take_the_reserve(tmp_path, ram, monkeypatch):
    monkeypatch.setattr(derived_ram, "_WORTH_WATCHING", 0)
    monkeypatch.setattr(host, "reserve_of", lambda total: 10 * KERNEL_BYTES)
    ram(8)
    idle, busy = Layer(tmp_path), Layer(tmp_path)
    idle(form(4)), busy(form(4))
    for room, kept in ((0, [0, 4 * KERNEL_BYTES]), (-2, [0, 0])):
        ram(room)
        derived_ram.relieve(idle_before=busy.last)
        assert [idle.derived.nbytes, busy.derived.nbytes] == kept


# Whole models, whose 3x3 convolutions are given a form of four times their size.


@pytest.fixture
def model_for(monkeypatch):
    forms_of, inputs_of = inputs.weight_forms, inputs.InputPlan.inputs

    def weight_forms(interface, call):
        kernels = [i for i, w in enumerate(call.weights.forms) if w.shape[2:] == (3, 3)]
        plain = Derivation(torch.Tensor.detach, (), 0, is_optional=True)
        return dict.fromkeys(forms_of(interface, call), (plain,)) | dict.fromkeys(
            kernels, (form(4), plain)
        )

    def taken(*args):
        return [t[-WIDTH:] if len(t) == 4 * WIDTH else t for t in inputs_of(*args)]

    monkeypatch.setattr(inputs, "weight_forms", weight_forms)
    monkeypatch.setattr(inputs.InputPlan, "inputs", taken)

    def accelerated(memory):
        model = Stack(Mixed, DEPTH, WIDTH)
        model.first = model.last = nn.Identity()
        return hotplate.accelerate(model, memory=memory)

    return accelerated


X = rows(1, WIDTH, 4, 4)
GROWTH = DEPTH * 3 * KERNEL_BYTES


def placement(model):
    (found,) = hotplate.report(model).plan.values()
    return found


def test_the_report_counts_them_without_a_budget(model_for):
    model = model_for(None)
    model(X)
    report, derived = hotplate.report(model), DEPTH * 4 * KERNEL_BYTES
    assert placement(model).derived_bytes == derived and not report.notes
    assert placement(model).device_bytes == report.peak_device_bytes == MODEL_BYTES + derived
    assert "576KiB more for derived weights" in str(report)


def test_a_budget_counts_them_and_they_give_way_to_it(model_for):
    budget = 2 * MODEL_BYTES + GROWTH - 1024
    models = [model_for(budget), model_for(budget)]
    for model in models * 2:
        model(X)
        assert placement(model).device_bytes == MODEL_BYTES + GROWTH
        assert sum(placement(each).device_bytes for each in models) <= budget
        assert hotplate.report(model).peak_device_bytes <= budget
    assert len(made) == 2 * DEPTH  # a switch derives nothing

    hotplate.accelerate(model, memory=MODEL_BYTES)
    model(X)
    assert placement(model).device_bytes == MODEL_BYTES and not placement(model).streamed_blocks
    (note,) = hotplate.report(model).notes
    assert f"runs {DEPTH} of its layers with a slower algorithm, because the budget" in note


def test_they_never_raise_the_smallest_budget(model_for):
    model = model_for(2 * MODEL_BYTES + GROWTH)
    model(X)
    assert runner_of(model).min_weight_bytes() == MODEL_BYTES // DEPTH


def test_a_full_disk_changes_no_result(model_for, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(HostAllocator, "allocate_derived", refuse)
    model = model_for("100MiB")
    assert_same_output(copy.deepcopy(model), model, X)
    assert "the disk is full" in hotplate.report(model).notes[0]


@pytest.mark.parametrize("memory", [None, "100MiB"])
def test_they_follow_edits(model_for, memory):
    model = model_for(memory)
    plain = copy.deepcopy(model)
    edits = (torch.Tensor.neg_, lambda w: w.data.mul_(2), lambda w: w.numpy().__imul__(-1))
    for edit in edits:
        for _ in range(4):
            model(X)
        before = placement(model).derived_bytes
        for each in (plain, model):
            edit(each.layers[1].wide.weight)
        assert_same_output(plain, model, X)
        assert placement(model).derived_bytes == before
