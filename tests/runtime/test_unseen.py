"""Fake runs, repeats and captures leave no trace that the user's code could see."""

import pytest
import standin
import tiny
import torch
from helpers import Convolutional, Stack, assert_same_output, model_pair, rows
from torch import nn
from torch.nn.utils import parametrize

import hotplate

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
devices = pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)


class Noisy(Stack):
    def forward(self, x, generator):
        return super().forward(x + torch.randn(x.shape, generator=generator).to(x.device))


@devices
def test_the_call_that_builds_draws_what_the_next_does(device, tmp_path):
    plain, model = model_pair(Noisy(), cache_dir=tmp_path, device=device)
    for _ in range(2):
        expected, output = (m(rows(), torch.Generator().manual_seed(0)) for m in (plain, model))
        torch.testing.assert_close(output.cpu(), expected)
    assert hotplate.report(model).programs_built == 1


def test_a_fake_run_leaves_nothing_in_an_object_that_it_is_given(tmp_path):
    class Notes:
        def __init__(self):
            self.means = []

    class Noting(Stack):
        def forward(self, x, notes):
            notes.means.append(x.mean())
            return super().forward(x)

    hotplate.accelerate(Noting(), cache_dir=tmp_path)(rows(), notes := Notes())
    assert notes.means == [rows().mean()]


def test_global_hooks_stay_registered_and_fire_once():
    _, model = model_pair(Stack(), device=standin.DEVICE, memory="1MiB")
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        model(rows())
    assert (seen.count(Stack), seen.count(nn.Linear)) == (1, 7)


class Viewing(Stack):
    def forward(self, x):
        y = super().forward(x)
        y.view(len(x), -1)[:, 1] = 0
        return y


class ReachingIn(Stack):
    def forward(self, x):
        return super().forward(x + self.layers[2].down.bias)


@pytest.mark.parametrize(
    ("build", "device", "note"),
    [
        (lambda: Viewing(Convolutional), "cpu", "layout"),
        (lambda: Viewing(Convolutional), standin.DEVICE, "layout"),
        (ReachingIn, standin.DEVICE, "as a whole"),
    ],
)
def test_code_that_cannot_live_with_an_arrangement_fires_hooks_once(build, device, note):
    plain, model = model_pair(build(), device=device)
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(1))
    for count in (1, 2):
        assert_same_output(plain, model, rows(2, 4, 3, 16))
        assert len(seen) == count
    assert note in hotplate.report(model).notes[0]


@devices
def test_a_hook_that_views_its_output_in_a_later_pass(device):
    plain, model = model_pair(Stack(Convolutional), device=device)
    sums = {plain: [], model: []}
    for each, seen in sums.items():

        def hook(module, args, output, seen=seen):
            seen.append((output.view(-1) if len(seen) == 2 else output).sum().cpu())

        each.layers[1].register_forward_hook(hook)
    for _ in range(4):
        assert_same_output(plain, model, rows(2, 4, 3, 16))
    torch.testing.assert_close(sums[model], sums[plain], atol=1e-3, rtol=1e-4)


def zero_a_corner(maps):
    maps.flatten(1)[:, :20] = 0


def center_a_copy(maps):
    pixels = maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])
    pixels -= pixels.mean(0)


@devices
@pytest.mark.parametrize("write", [zero_a_corner, center_a_copy])
@pytest.mark.parametrize("name", ["layers.1", "layers.1.up"])
def test_a_hooks_reshape_copies_when_it_would_without_us(name, write, device):
    plain, model = model_pair(Stack(Convolutional), device=device)
    for each in (plain, model):
        module = each.get_submodule(name)
        module.register_forward_pre_hook(lambda _, args: write(args[0]))
        module.register_forward_hook(lambda _, args, output: write(output))
    for _ in range(2):
        assert_same_output(plain, model, rows(2, 4, 3, 16))
    assert hotplate.report(model).notes == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_writes_into_arguments_that_were_moved_to_the_device(mode):
    class Storing(Stack):
        def forward(self, x, store):
            store["maps"].append(x.mean().detach().cpu())
            store["total"].add_(1)
            store["last"] = len(store["maps"])
            return super().forward(x)

    model = hotplate.accelerate(Storing().requires_grad_(), device=standin.DEVICE)
    maps, total = [], torch.zeros(())
    store = {"maps": maps, "total": total}
    for _ in range(3):
        with mode():
            model(rows(), store)
    assert store["maps"] is maps and store["total"] is total
    assert (maps, total, store["last"]) == ([rows().mean()] * 3, 3, 3)


def test_a_parametrized_weight_stays_on_the_host():
    plain, model = model_pair(Stack(), device=standin.DEVICE)
    for each in (plain, model):
        parametrize.register_parametrization(each.layers[1].up, "weight", nn.Tanh())
    assert_same_output(plain, model)
    for each in (plain, model):
        parametrize.remove_parametrizations(each.layers[1].up, "weight")
    assert_same_output(plain, model)


@devices
@pytest.mark.parametrize("wording", ["view size is not compatible", "to be on the same device"])
def test_a_hooks_own_error_is_raised_once(wording, device):
    _, model = model_pair(Stack(Convolutional), device=device)
    seen = []

    def hook(*_):
        seen.append(1)
        raise RuntimeError(wording)

    model.layers[1].register_forward_hook(hook)
    with pytest.raises(RuntimeError, match=wording):
        model(rows(2, 4, 3, 16))
    assert len(seen) == 1 and not hotplate.report(model).notes


class Masking(Convolutional):
    def forward(self, x):
        y = super().forward(x)
        y.flatten(1)[:, :7] = 0
        return y


@devices
def test_a_write_through_a_reshaping_reaches_the_feature_map(device):
    assert_same_output(*model_pair(Stack(Masking), device=device), rows(2, 4, 3, 16))


class Counting(Stack):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.count = count

    def forward(self, x):
        self.count(self.calls)
        return super().forward(x) * self.calls


@devices
@pytest.mark.parametrize("count", [lambda n: n.add_(1), lambda n: n.data.add_(1)])
def test_a_buffer_that_counts_passes_counts_no_capture(count, device):
    plain, model = model_pair(Counting(count), device=device)
    for _ in range(8):
        assert_same_output(plain, model)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_idle_models_make_room_while_gradients_are_recorded(is_hooked):
    idle = hotplate.accelerate(Stack(width=512), device=standin.DEVICE)
    idle(rows(1, 512))
    plain, vae = model_pair(tiny.pipeline("sd15").vae, device=standin.DEVICE, compile=False)
    seen = []
    if is_hooked:
        vae.decoder.register_forward_pre_hook(lambda *_: seen.append(1))
    standin.model.capacity = standin.model.allocated + (2 << 20)
    latents = rows(1, 4, 8, 8)
    image = vae.decode(latents).sample
    assert image.requires_grad and len(seen) == is_hooked
    torch.testing.assert_close(image.cpu(), plain.decode(latents).sample, atol=1e-4, rtol=1e-4)
    with pytest.raises(hotplate.BudgetError, match="no_grad"):
        vae.decode(rows(1, 4, 24, 24))
