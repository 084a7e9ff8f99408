"""A change made after `accelerate` takes effect, as it would without us."""

import copy
import inspect
import io
import pickle
import sys
import types

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0
from helpers import (
    Convolutional,
    Layer,
    Stack,
    assert_same_image,
    assert_same_output,
    assert_takes_effect,
    distance,
    model_pair,
    pipelines,
    rows,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import hotplate

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")


@pytest.fixture(params=["cpu", "stand-in", "streamed"])
def options(request):
    return {
        "cpu": {},
        "stand-in": {"device": standin.DEVICE},
        "streamed": {"memory": "11KiB"},
    }[request.param]


def double(module, args, output):
    return 2 * output


def write_one_value(model):
    model.layers[1].up.weight.data[7, 3] = 40.0


def write_through_numpy(model):
    model.layers[1].up.weight.detach().numpy()[:] *= 2


def add_to_data(model):
    model.layers[1].up.weight.data += 0.1


def replace_forward(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


class Squared(Layer):
    def forward(self, x):
        return super().forward(x) ** 2


MODULE_CHANGES = {
    "attribute": lambda m: setattr(m.layers[1], "gain", 3.0),
    "in place": lambda m: m.layers[1].up.weight.mul_(2),
    "data +=": add_to_data,
    "one value through data": write_one_value,
    "numpy": write_through_numpy,
    "new data": lambda m: setattr(m.layers[1].up.weight, "data", rows(32, 16)),
    "transposed data": lambda m: setattr(m.first.weight, "data", m.first.weight.data.t()),
    "new parameter": lambda m: setattr(m.layers[1].up, "bias", nn.Parameter(rows(32), False)),
    "no parameter": lambda m: setattr(m.layers[1].down, "bias", None),
    "state dict": lambda m: m.load_state_dict(Stack(seed=1).state_dict()),
    "assigned state dict": lambda m: m.load_state_dict(Stack(seed=1).state_dict(), assign=True),
    "through state dict": lambda m: m.state_dict()["layers.0.up.weight"].zero_(),
    "new layer": lambda m: setattr(m.layers[1], "up", Stack(seed=1).layers[0].up),
    "new block": lambda m: m.layers.append(Stack(seed=1).layers[0]),
    "fewer blocks": lambda m: m.layers.pop(1),
    "class": lambda m: setattr(m.layers[1], "__class__", Squared),
    "hook on the model": lambda m: m.register_forward_hook(double),
    "hook on a block": lambda m: m.layers[1].register_forward_hook(double),
    "hook inside a block": lambda m: m.layers[1].up.register_forward_hook(double),
    "pre-hook inside": lambda m: m.layers[1].up.register_forward_pre_hook(lambda _, a: 2 * a[0]),
    "forward of the model": replace_forward,
    "forward of a block": lambda m: replace_forward(m.layers[1]),
    "forward inside a block": lambda m: replace_forward(m.layers[1].up),
    "pruning": lambda m: prune.l1_unstructured(m.layers[1].up, "weight", 0.7),
    "parametrization": lambda m: parametrizations.spectral_norm(m.layers[1].up).eval(),
    "tying": lambda m: setattr(m.layers[2].up, "weight", m.layers[0].up.weight),
}


@pytest.mark.parametrize("change", MODULE_CHANGES.values(), ids=MODULE_CHANGES)
def test_change_to_a_module(change, options):
    plain, model = model_pair(Stack(), **options)
    with torch.no_grad():
        for _ in range(3):  # long enough for a graph to be captured
            model(rows())
        assert_takes_effect(change, plain, model, assert_same_output)
        for _ in range(5):
            assert_same_output(plain, model)


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
@pytest.mark.parametrize("where", ["streamed", "parked"])
def test_a_write_through_an_older_array_reaches_weights_that_are_off_the_device(device, where):
    memory = "20KiB" if where == "streamed" else "1MiB"
    plain, model = model_pair(Stack(depth=8), device=device, memory=memory)
    arrays = [[layer.up.weight.numpy() for layer in each.layers] for each in (plain, model)]
    for pair in zip(*arrays, strict=True):
        assert_same_output(plain, model)
        if where == "parked":
            model.to("cpu")
        for array in pair:
            array *= 2
    assert_same_output(plain, model)


def test_removing_a_hook_brings_the_program_back():
    plain, model = model_pair(Stack())
    handle = model.layers[1].up.register_forward_hook(double)
    with pytest.warns(hotplate.HotplateWarning, match="layers.1 runs eagerly") as warned:
        model(rows())
        model(rows())
    assert len(warned) == 1
    assert list(hotplate.report(model).eager_blocks) == ["layers.1"]
    handle.remove()
    assert_same_output(plain, model)
    assert hotplate.report(model).eager_blocks == {}


def test_a_forward_that_hides_the_program_is_reported():
    _, model = model_pair(Stack())
    model.layers[0].forward = lambda x: Layer.forward(model.layers[0], x)
    replace_forward(model.layers[1])
    model(rows())
    assert hotplate.report(model).eager_blocks == {"layers.0": "its forward has been replaced"}


def test_hooks_fire_once_even_while_programs_are_built(tmp_path, options):
    _, model = model_pair(Stack(), cache_dir=tmp_path, **options)
    seen = []
    for module in (model, model.first, model.layers[2], model.layers[1].up):
        module.register_forward_hook(lambda module, args, output: seen.append(type(output)))
    model(rows())
    assert seen == [torch.Tensor] * 4


def test_global_hook(options):
    plain, model = model_pair(Stack(), **options)
    before = assert_same_output(plain, model)
    with nn.modules.module.register_module_forward_hook(double):
        assert not torch.equal(assert_same_output(plain, model), before)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (Layer, "forward", lambda self, x: x - self.down(self.up(x))),
        (nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
        (F, "linear", lambda x, weight, bias: 2 * x @ weight.T),
    ],
)
def test_patched_code(monkeypatch, owner, name, replacement):
    plain, model = model_pair(Stack())
    before = assert_same_output(plain, model)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        assert not torch.equal(assert_same_output(plain, model), before)
    assert torch.equal(assert_same_output(plain, model), before)


SETTINGS = {"gain": 1.0}


class ReadsGlobal(Layer):
    def forward(self, x):
        return SETTINGS["gain"] * super().forward(x)


def test_global_that_a_block_reads(monkeypatch):
    plain, model = model_pair(Stack(ReadsGlobal))
    change = lambda _: monkeypatch.setitem(SETTINGS, "gain", 2.0)  # noqa: E731
    assert_takes_effect(change, plain, model, assert_same_output)
    assert hotplate.report(model).eager_blocks == {}


def test_autocast():
    plain, model = model_pair(Stack())
    assert_same_output(plain, model)
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_same_output(plain, model).dtype == torch.bfloat16
    assert hotplate.report(model).eager_blocks == {}


def test_autocast_of_a_block_that_is_still_given_float32():
    stack = Stack()
    stack.first = nn.Identity()
    plain, model = model_pair(stack)
    exact = assert_same_output(plain, model)
    with torch.autocast("cpu", torch.bfloat16):
        assert distance(assert_same_output(plain, model), exact) > 1e-4


def test_dtype(options):
    plain, model = model_pair(Stack(), **options)
    model(rows())
    for each in (plain, model):
        each.to(torch.bfloat16)
    assert_same_output(plain, model, rows().bfloat16())


def test_gradients():
    plain, model = model_pair(Stack().requires_grad_())
    with torch.no_grad():
        model(rows())
    for each in (plain, model):
        each(rows()).square().sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    assert "gradients" in hotplate.report(model).eager_blocks["layers.0"]
    with torch.no_grad():
        assert not torch.equal(assert_same_output(plain, model), Stack()(rows()))


class WithDropout(Layer):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.5, self.training)


def test_training_mode_draws_the_same_random_numbers():
    plain, model = model_pair(Stack(WithDropout))
    assert_same_output(plain, model)
    outputs = []
    for each in (plain, model):
        torch.manual_seed(0)
        outputs.append(each.train()(rows()))
    assert torch.equal(*outputs)


class WithStatistics(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return self.norm(super().forward(x))


def test_what_a_module_writes_to_its_buffers_is_kept():
    plain, model = model_pair(Stack(WithStatistics).train(), device=standin.DEVICE)
    assert_same_output(plain, model)
    model.to("cpu")
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Halved(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return 0.5 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


def set_attention_attribute(pipe):
    for module in pipe.unet.modules():
        if hasattr(module, "rescale_output_factor"):
            module.rescale_output_factor = 3.0


PIPELINE_CHANGES = {
    "processor": lambda p: p.unet.set_attn_processor(Halved()),
    "attribute": set_attention_attribute,
    "freeu": lambda p: p.enable_freeu(0.9, 0.2, 1.5, 1.6),
    "scheduler": lambda p: setattr(
        p, "scheduler", diffusers.EulerDiscreteScheduler.from_config(p.scheduler.config)
    ),
    "vae": lambda p: setattr(p, "vae", tiny.pipeline("sd15", 1).vae),
    "vae tiling": lambda p: p.vae.enable_tiling(),
    "weights": lambda p: p.unet.load_state_dict(tiny.pipeline("sd15", 1).unet.state_dict()),
    "textual inversion": lambda p: p.load_textual_inversion({"<fox>": 9 * rows(64)}),
    "layerwise casting": lambda p: p.unet.enable_layerwise_casting(
        torch.float8_e5m2, torch.float32
    ),
}


@pytest.mark.quick("vae-cpu", "scheduler-cpu", "weights-privateuseone:0")
@pytest.mark.parametrize("device", ["cpu", standin.DEVICE], ids=str)
@pytest.mark.parametrize("change", PIPELINE_CHANGES.values(), ids=PIPELINE_CHANGES)
def test_change_to_a_pipeline(change, device):
    plain, pipe = pipelines("sd15", device=device)
    assert_takes_effect(change, plain, pipe, prompt="<fox>", height=80, steps=2)


@pytest.mark.slow
def test_fused_projections():
    plain, pipe = pipelines("sdxl", device=standin.DEVICE)
    tiny.generate(pipe)
    pipe.fuse_qkv_projections()
    assert_same_image(plain, pipe)
    pipe.unfuse_qkv_projections()
    assert_same_image(plain, pipe)
    assert hotplate.report(pipe).eager_blocks == {}


@pytest.mark.slow
def test_patched_attention_function(monkeypatch):
    plain, pipe = pipelines("flux")
    attention = F.scaled_dot_product_attention

    def doubled(*args, **kwargs):
        return 2 * attention(*args, **kwargs)

    change = lambda _: monkeypatch.setattr(F, "scaled_dot_product_attention", doubled)  # noqa: E731
    assert_takes_effect(change, plain, pipe)


@pytest.mark.slow
def test_attention_backend_gets_its_own_programs(tmp_path):
    plain, pipe = pipelines("flux", cache_dir=tmp_path)
    tiny.generate(pipe)
    built = hotplate.report(pipe).programs_built
    with diffusers.attention_backend("_native_math"):
        assert_same_image(plain, pipe)
    assert hotplate.report(pipe).programs_built > built


def test_change_in_a_callback():
    def callback(pipe, step, timestep, tensors):
        if step == 3:
            set_attention_attribute(pipe)
            pipe.unet.conv_in.weight.data[0, 0] += 1
        return tensors

    plain, pipe = pipelines("sd15", device=standin.DEVICE)
    assert_same_image(plain, pipe, steps=6, callback_on_step_end=callback)
    assert standin.model.replays


class Recorder(AttnProcessor2_0):
    def __init__(self):
        self.means = []

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        self.means.append(hidden_states.mean())
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


@pytest.mark.slow
def test_processor_that_records_sees_every_call_and_nothing_else():
    plain, pipe = pipelines("sd15")
    recorders = Recorder(), Recorder()
    for each, recorder in zip((plain, pipe), recorders, strict=True):
        each.unet.set_attn_processor(recorder)
    assert_same_image(plain, pipe)
    torch.testing.assert_close(recorders[1].means, recorders[0].means)


def test_attention_maps_of_a_text_encoder():
    plain, pipe = pipelines("sd15")
    ids = torch.arange(7)[None]
    outputs = []
    for each in (plain, pipe):
        each.text_encoder.set_attn_implementation("eager")
        with torch.no_grad():
            each.text_encoder(ids, output_hidden_states=True)
            outputs.append(each.text_encoder(ids, output_attentions=True).attentions)
    assert len(outputs[0]) == 2
    torch.testing.assert_close(outputs[1], outputs[0])


@pytest.mark.parametrize("when", ["before", "after"])
def test_step_cache_of_diffusers(when):
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    if when == "after":
        tiny.generate(hotplate.accelerate(pipe))
    uncached = tiny.generate(plain, steps=6)
    for each in (plain, pipe):
        each.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
    if when == "before":
        hotplate.accelerate(pipe)
    assert not np.allclose(assert_same_image(plain, pipe, steps=6), uncached, atol=1e-3)
    report = hotplate.report(pipe.transformer)
    assert (report.compiled_blocks, report.eager_blocks) == (6, {})
    for each in (plain, pipe):
        each.transformer.disable_cache()
    assert np.array_equal(assert_same_image(plain, pipe, steps=6), uncached)


def never_compiles(graph, inputs):
    raise AssertionError("torch.compile ran")


COMPILES = {
    "wrapper": lambda p: setattr(p, "transformer", torch.compile(p.transformer, **NEVER)),
    "in place": lambda p: p.transformer.compile(**NEVER),
    "blocks": lambda p: p.transformer.compile_repeated_blocks(**NEVER),
    "one block": lambda p: p.transformer.transformer_blocks[0].compile(**NEVER),
    "decode": lambda p: setattr(p.vae, "decode", torch.compile(p.vae.decode, **NEVER)),
    "decoder": lambda p: setattr(p.vae, "decoder", torch.compile(p.vae.decoder, **NEVER)),
    "forward": lambda p: setattr(
        p.transformer, "forward", torch.compile(p.transformer.forward, **NEVER)
    ),
}
NEVER = {"backend": never_compiles, "fullgraph": True}


@pytest.mark.quick("wrapper-before", "blocks-after")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("compile_", COMPILES.values(), ids=COMPILES)
def test_torch_compile_is_taken_over(compile_, when):
    plain, pipe = tiny.pipeline("flux"), tiny.pipeline("flux")
    if when == "after":
        hotplate.accelerate(pipe)
    compile_(pipe)
    if when == "before":
        hotplate.accelerate(pipe)
    assert_same_image(plain, pipe)
    report = hotplate.report(pipe)
    assert (report.compiled_blocks, report.eager_blocks) == (21, {})
    assert pipe.config["transformer"] == plain.config["transformer"]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile_of_a_lone_module(fullgraph):
    plain, model = model_pair(Stack(), device=standin.DEVICE)
    assert_same_output(plain, torch.compile(model, backend=never_compiles, fullgraph=fullgraph))
    assert hotplate.report(model).compiled_blocks == 3


def test_torch_export():
    plain, model = model_pair(Stack())
    model(rows())
    assert_same_output(plain, torch.export.export(model, (rows(),)).module())
    assert_same_output(plain, model)


def test_classes_and_signatures_are_unchanged():
    plain, pipe = pipelines("sdxl")
    assert isinstance(pipe, type(plain)) and type(pipe).__name__ == type(plain).__name__
    assert type(pipe.unet) is type(plain.unet) and pipe.config == plain.config
    for part in (lambda p: p.__call__, lambda p: p.unet.forward, lambda p: p.vae.decode):
        assert inspect.signature(part(pipe)) == inspect.signature(part(plain))


@pytest.mark.slow
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_copies_are_plain_and_independent(clone):
    plain, pipe = pipelines("sd15", memory="2MiB")
    tiny.generate(pipe)
    twin = clone(pipe)
    pipe.unet.conv_in.weight.data.zero_()
    assert type(twin) is type(plain)
    assert np.array_equal(tiny.generate(twin), tiny.generate(plain))


@pytest.mark.slow
def test_saving(tmp_path):
    plain, pipe = pipelines("flux", device=standin.DEVICE)
    tiny.generate(pipe)
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert np.array_equal(tiny.generate(loaded), tiny.generate(plain))
    bias = io.BytesIO()
    torch.save(pipe.transformer.proj_out.bias, bias)
    assert bias.tell() < 4096


@pytest.mark.slow
def test_parts_can_be_called_directly():
    plain, pipe = pipelines("sd15", device=standin.DEVICE)
    block = lambda p: p.unet.mid_block.attentions[0].transformer_blocks[0]  # noqa: E731
    calls = [
        lambda p: p.vae.decoder(rows(1, 4, 8, 8)),
        lambda p: p.vae.encode(rows(1, 3, 32, 32)).latent_dist.mean.view(-1),
        lambda p: p.text_encoder.get_input_embeddings()(torch.arange(4)),
        lambda p: block(p).attn1.to_q(rows(2, 64)),
        lambda p: block(p).forward(rows(2, 4, 64), encoder_hidden_states=rows(2, 3, 64)),
        lambda p: p.unet.forward(rows(1, 4, 8, 8), 3, rows(1, 5, 64)).sample.view(-1),
    ]
    with torch.no_grad():
        for call in calls:
            torch.testing.assert_close(call(pipe).cpu(), call(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_derived_pipeline_is_right_without_accelerate():
    plain, pipe = pipelines("sdxl", device=standin.DEVICE)
    derive = diffusers.StableDiffusionXLImg2ImgPipeline.from_pipe
    image = torch.rand(1, 3, 64, 64)
    assert_same_image(derive(plain), derive(pipe), image=image, strength=0.7)
    assert_same_image(plain, pipe)


def test_inference_mode(options):
    with torch.inference_mode():
        plain, model = model_pair(Stack(), **options)
        assert_takes_effect(add_to_data, plain, model, assert_same_output)
    with torch.no_grad():
        assert_same_output(plain, model)


class HalvedProducts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is F.linear else result


def test_a_function_mode_acts_and_is_not_baked_in(tmp_path):
    plain, model = model_pair(Stack(), cache_dir=tmp_path)
    with HalvedProducts():
        halved = assert_same_output(plain, model)
    assert not torch.equal(assert_same_output(plain, model), halved)
    with HalvedProducts():
        assert_same_output(plain, model)


def test_settings_of_someone_elses_package(monkeypatch):
    package = types.ModuleType("plugin")
    vars(package).update(__version__="1.0", GAIN=1.0, Layer=Layer)
    monkeypatch.setitem(sys.modules, "plugin", package)
    source = "class Block(Layer):\n def forward(self, x): return GAIN * super().forward(x)"
    exec(source, vars(package))
    plain, model = model_pair(Stack(package.Block))
    assert_takes_effect(lambda _: setattr(package, "GAIN", 2.0), plain, model, assert_same_output)


@pytest.mark.parametrize("from_file", [False, True])
def test_an_alias_from_before_the_first_call(options, from_file, tmp_path):
    def build():
        model = Stack()
        if from_file:
            save_file(model.state_dict(), tmp_path / "weights")
            model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
        return model

    plain, model = Stack(), hotplate.accelerate(build(), **options)
    aliases = {each: each.state_dict() for each in (plain, model)}
    edit = lambda each: aliases[each]["layers.0.up.weight"][3].add_(5)  # noqa: E731
    assert_takes_effect(edit, plain, model, assert_same_output)
    aliases.clear()
    assert_takes_effect(add_to_data, plain, model, assert_same_output)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_edits_weights(options, in_place):
    def edit(module, args):
        if in_place:
            module.up.weight.mul_(1.5)
        else:
            module.up.weight.data = module.up.weight.data * 1.5

    plain, model = model_pair(Stack(Convolutional), **options)
    model(rows(1, 4, 3, 16))
    for each in (plain, model):
        each.layers[1].register_forward_pre_hook(edit)
    for _ in range(2):
        assert_same_output(plain, model, rows(1, 4, 3, 16))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_attention_slicing_does_not_build_for_each_batch():
    plain, pipe = pipelines("sd15")
    pipe.enable_attention_slicing()
    tiny.generate(pipe, steps=1)
    built = hotplate.report(pipe).programs_built
    assert_same_image(plain, pipe, prompt=["a"] * 3, steps=1)
    report = hotplate.report(pipe)
    assert report.programs_built == built and "every batch" in str(report)
