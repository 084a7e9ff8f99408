"""Code that runs in a pass finds LoRAs as it would without us, whenever it looks."""

import copy
import functools

import diffusers
import peft
import pytest
import standin
import torch
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from helpers import Layer, Mixed, Stack, assert_same_image, assert_same_output, pipelines, rows
from peft.tuners.lora import layer as lora
from tiny import write_lora

import hotplate

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
SMALL = {"height": 32, "width": 32, "steps": 2}
Flux = diffusers.FluxTransformer2DModel


def is_unmerged(target):
    return any("unmerged" in note for note in hotplate.report(target).notes)


def adapted(model, targets):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model).eval().requires_grad_(False)


def set_scales(model, scale):
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer):
            layer.set_scale("default", scale)


def block(forward):
    return type("Custom", (Layer,), {"forward": forward})


def scaling(self, x):
    self.up.set_scale("default", 0.1)
    return Layer.forward(self, x)


BLOCKS = {
    "forward": lambda self, x: self.down(self.up.forward(x)),
    "weight": lambda self, x: self.down(x @ self.up.weight.T),
    "base layer": lambda self, x: self.down(self.up.base_layer(x)),
    "getattr": lambda self, x: self.down(getattr(self.up, "base_layer", self.up)(x)),
    "parameters": lambda self, x: self.down(self.up(x)) * next(self.parameters()).sum(),
    "scale": scaling,
}


@pytest.mark.parametrize("compile_", [False, True])
@pytest.mark.parametrize("forward", BLOCKS.values(), ids=BLOCKS)
def test_a_block_that_reaches_into_an_adapters_layer(forward, compile_):
    plain, model = (adapted(Stack(block(forward)), ["up"]) for _ in range(2))
    hotplate.accelerate(model, compile=compile_)
    for _ in range(2):
        assert_same_output(plain, model)
    assert is_unmerged(model)


def test_custom_code_that_only_calls_its_layers_keeps_them_merged():
    forward = lambda self, x: self.down(self.up(x.to(self.up.weight.dtype)))  # noqa: E731
    plain, model = (adapted(Stack(block(forward)), ["up"]) for _ in range(2))
    assert_same_output(plain, hotplate.accelerate(model))
    assert not is_unmerged(model) and hotplate.report(model).compiled_blocks == 3


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
@pytest.mark.parametrize("where", ["", "layers.1"])
def test_a_hook_that_sets_scales_acts_at_once_and_leaves_nothing_behind(where, device):
    plain, model = models = [adapted(Stack(), ["up"]) for _ in range(2)]
    hotplate.accelerate(model, device=device)
    before = assert_same_output(plain, model)
    handles = [
        m.get_submodule(where).register_forward_pre_hook(lambda *_, m=m: set_scales(m, 0.1))
        for m in models
    ]
    assert not torch.equal(assert_same_output(plain, model), before)
    for handle in handles:
        handle.remove()
    assert_same_output(plain, model)
    assert not is_unmerged(model)


def test_a_patch_to_pefts_layer(monkeypatch):
    plain, model = (adapted(Stack(), ["up"]) for _ in range(2))
    before = assert_same_output(plain, hotplate.accelerate(model))
    monkeypatch.setattr(lora.Linear, "forward", lambda self, x: self.base_layer(x))
    assert not torch.equal(assert_same_output(plain, model), before)


@pytest.mark.parametrize("part", ["lora_A.default", "base_layer"])
def test_a_factor_that_pads_unlike_its_layer(part):
    plain, model = models = [adapted(Stack(Mixed), ["wide"]) for _ in range(2)]
    x = rows(1, 16, 4, 16)
    before = assert_same_output(plain, hotplate.accelerate(model, compile=False), x)
    assert not is_unmerged(model)
    for each in models:
        each.layers[0].wide.get_submodule(part).padding_mode = "circular"
    assert not torch.equal(assert_same_output(plain, model, x), before)


def wrap_class(transformer, monkeypatch):
    old = Flux.forward
    monkeypatch.setattr(Flux, "forward", lambda self, *a, **k: old(self, *a, **k))


def subclass(transformer, monkeypatch):
    class Wrapping(Flux):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    transformer.__class__ = Wrapping


def halve_in_a_wrapper(transformer, monkeypatch):
    old = Flux.forward

    @functools.wraps(old)
    def forward(self, joint_attention_kwargs, **kwargs):
        options = {"scale": joint_attention_kwargs["scale"] / 2}
        return old(self, joint_attention_kwargs=options, **kwargs)

    transformer.__class__ = type("Halving", (Flux,), {"forward": forward})


def set_in_a_hook(transformer, monkeypatch):
    transformer.register_forward_pre_hook(lambda m, _: PeftAdapterMixin.set_adapters(m, "a", 3.0))


class Direct(FluxAttnProcessor):
    def __call__(self, attn, x, encoder_hidden_states=None, mask=None, image_rotary_emb=None):
        return super().__call__(attn, attn.to_v.forward(x), None, mask, image_rotary_emb)


def call_forward(transformer, monkeypatch):
    transformer.single_transformer_blocks[0].attn.set_processor(Direct())


@pytest.fixture
def flux(tmp_path):
    pipes = pipelines("flux", compile=False)
    file = write_lora(pipes[0], tmp_path / "a.safetensors")
    for pipe in pipes:
        pipe.load_lora_weights(file, adapter_name="a")
    return pipes


@pytest.mark.parametrize(
    "change", [wrap_class, subclass, halve_in_a_wrapper, set_in_a_hook, call_forward]
)
def test_a_calls_scale_under_custom_code(change, flux, monkeypatch):
    assert_same_image(*flux, **SMALL)
    assert not is_unmerged(flux[1])
    for pipe in flux:
        change(pipe.transformer, monkeypatch)
    assert_same_image(*flux, **SMALL, joint_attention_kwargs={"scale": 0.2})
    assert is_unmerged(flux[1])


def test_a_hook_that_a_callback_puts_inside_an_adapter(flux):
    def callback(pipe, step, timestep, tensors):
        up = pipe.transformer.transformer_blocks[0].ff.net[2].lora_B["a"]
        up.register_forward_hook(lambda module, args, output: 9 * output)
        return tensors

    assert_same_image(*flux, **SMALL, callback_on_step_end=callback)


def test_a_step_cache_tells_guidance_branches_apart_behind_a_wrapper(monkeypatch):
    _, pipe = pipelines("flux", compile=False, cache_interval=2)
    twin = hotplate.accelerate(copy.deepcopy(pipe), compile=False, cache_interval=2)
    subclass(twin.transformer, monkeypatch)
    assert_same_image(pipe, twin, **SMALL | {"steps": 6}, negative_prompt="b", true_cfg_scale=3.0)


def gradient(run, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad((run(x) + x).square().sum(), x)[0]


class Guided(Stack):
    def forward(self, x):
        with torch.enable_grad():
            return gradient(super().forward, x)


class Decorated(Stack):
    @torch.enable_grad()
    def forward(self, x):
        return gradient(super().forward, x)


@pytest.mark.parametrize("build", [Guided, Decorated])
def test_gradients_that_a_model_turns_on_itself(build):
    plain, model = build(), hotplate.accelerate(build(), memory="11KiB")
    with torch.no_grad():
        assert_same_output(plain, model)
    assert hotplate.report(model).compiled_blocks == 0
