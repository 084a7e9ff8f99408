"""Every CUDA path, against plain diffusers on the same GPU. Run with `pytest -m gpu`."""

import copy
import gc

import numpy as np
import pytest
import tiny
import torch
from helpers import (
    FLOAT32_TOLERANCE,
    Mixed,
    Stack,
    assert_same_output,
    distance,
    model_pair,
    output_of,
    python,
    rows,
)

import hotplate
from hotplate.quantize import formats
from hotplate.residency.backends import resolve_device
from hotplate.residency.backends.cuda import CudaBackend

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()


@pytest.mark.parametrize("family", ["sdxl", "flux", "qwen"])
def test_float32_at_any_size(family):
    plain, pipe = tiny.pipeline(family).to("cuda"), hotplate.accelerate(tiny.pipeline(family))
    first = tiny.generate(pipe)
    tiny.generate(pipe, ["a", "a"])
    built = hotplate.report(pipe).programs_built
    for call in ({}, {"prompt": ["a", "b c d", "e"], "height": 80, "width": 112}):
        assert (
            distance(tiny.generate(pipe, **call), tiny.generate(plain, **call)) < FLOAT32_TOLERANCE
        )
    assert np.array_equal(tiny.generate(pipe), first)
    report = hotplate.report(pipe)
    assert (report.device, report.programs_built, report.eager_blocks) == ("cuda:0", built, {})


@pytest.mark.parametrize(("family", "dtype"), [("sd3", torch.bfloat16), ("sdxl", torch.float16)])
def test_16_bits(family, dtype):
    exact = tiny.generate(tiny.pipeline(family).to("cuda"))
    plain = tiny.generate(tiny.pipeline(family, dtype=dtype).to("cuda"))
    pipe = hotplate.accelerate(tiny.pipeline(family, dtype=dtype).to("cuda"))
    assert distance(tiny.generate(pipe), exact) <= 1.5 * distance(plain, exact)
    assert hotplate.report(pipe).eager_blocks == {}


def test_graphs_replay_and_follow_edits():
    plain, pipe = tiny.pipeline("sdxl").to("cuda"), hotplate.accelerate(tiny.pipeline("sdxl"))
    first = tiny.generate(pipe, steps=6)
    assert hotplate.report(pipe).cuda_graphs == 1
    assert np.array_equal(tiny.generate(pipe, steps=6), first)
    for each in (plain, pipe):
        each.unet.conv_in.weight.data += 0.1
    assert distance(tiny.generate(pipe), tiny.generate(plain)) < FLOAT32_TOLERANCE


class Waiting(Stack):
    def forward(self, x):
        return super().forward(x) * x.sum().item()


def test_a_failed_capture_leaves_the_gpu_usable():
    plain, model = Waiting(), hotplate.accelerate(Waiting())
    for seed in range(5):
        torch.testing.assert_close(model(rows(seed=seed)).cpu(), plain(rows(seed=seed)))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(4, device="cuda").isfinite().all()


def test_a_graph_outlives_another_and_its_workspace():
    driver, x = CudaBackend(resolve_device("cuda")), rows(64, 65536).to("cuda", torch.bfloat16)
    graphs = [driver.capture(lambda: x @ x.T) for _ in range(2)]  # a product that is split
    replay, result = graphs.pop()
    allocated = torch.cuda.memory_allocated()
    graphs.clear()
    assert allocated - torch.cuda.memory_allocated() < 1 << 20
    driver.release()
    replay()
    torch.testing.assert_close(result, x @ x.T)


def test_one_worker_builds_programs_that_share_a_kernel(monkeypatch, tmp_path):
    monkeypatch.setattr("hotplate.programs.compile_pool.usable_cores", lambda: 1)
    model = Stack()
    model.layers[1].gain = 0.5
    plain, model = model_pair(model, cache_dir=tmp_path)
    assert_same_output(plain, model)
    report = hotplate.report(model)
    assert (report.programs_built, report.eager_blocks) == (2, {})


def large_stack(seed=0):
    return Stack(width=2048, depth=12, seed=seed)  # 64 MiB a block, so that copies take a while


@pytest.mark.parametrize("compiled", [True, False])
def test_streaming_and_swapping_are_bit_identical_and_within_budget(compiled):
    x = rows(512, 2048)
    models = [hotplate.accelerate(large_stack(seed), compile=compiled) for seed in range(2)]
    resident = [model(x).cpu() for model in models]
    assert all(weight.is_pinned() for weight in models[0].parameters())
    budget = torch.cuda.memory_allocated() - hotplate.report(models[0]).weight_bytes * 3 // 2
    hotplate.accelerate(models[0], memory=budget)
    torch.cuda.reset_peak_memory_stats()
    for index in (0, 0, 1, 0, 1, 1):
        assert torch.equal(models[index](x).cpu(), resident[index])
    assert hotplate.report(models[0]).streamed_bytes_per_step > 0
    assert torch.cuda.max_memory_allocated() <= budget


def test_parking_frees_weights_that_began_on_the_gpu():
    before = torch.cuda.memory_allocated()
    model = hotplate.accelerate(large_stack().cuda(), compile=False)
    expected = model(rows(4, 2048)).cpu()
    model.to("cpu")
    assert torch.cuda.memory_allocated() - before < 64 << 20  # cuBLAS keeps a workspace
    assert torch.equal(model.to("cuda")(rows(4, 2048)).cpu(), expected)


def test_memory_that_is_taken_in_mid_pass_is_planned_around():
    model = hotplate.accelerate(large_stack())
    x = rows(8192, 2048)
    expected, taken = model(x).cpu(), []

    def take(*_):
        if not taken:
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0] - (32 << 20)
            taken.append(torch.empty(free, dtype=torch.uint8, device="cuda"))

    model.layers[5].register_forward_hook(take)
    assert torch.equal(model(x).cpu(), expected)
    taken.clear()
    torch.cuda.empty_cache()


def test_refused_pinning_leaves_no_error_behind():
    driver, buffer = CudaBackend(resolve_device("cuda")), torch.zeros(1 << 20, dtype=torch.uint8)
    unpin = driver.pin(buffer)
    assert driver.pin(buffer) is None
    assert torch.ones(2, device="cuda").sum().item() == 2
    unpin()


@pytest.mark.parametrize(
    "kind",
    ["Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8DynamicActivationFloat8Weight"],
)
def test_torchao(kind):
    from torchao import quantization

    if "Float8" in kind and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 products")
    plain = Stack(width=1024, depth=12).to("cuda", torch.bfloat16)
    quantization.quantize_(plain, getattr(quantization, f"{kind}Config")(set_inductor_config=False))
    model, x = hotplate.accelerate(copy.deepcopy(plain)), rows(64, 1024).to("cuda", torch.bfloat16)
    resident = model(x)
    assert (resident - plain(x)).float().norm() < 0.05 * resident.float().norm()
    assert (model(x[:1]) - plain(x[:1])).float().norm() < 0.05 * resident[:1].float().norm()
    model.to("cpu")
    hotplate.accelerate(model, memory=torch.cuda.memory_allocated() + (32 << 20))
    assert torch.equal(model(x), resident)
    report = hotplate.report(model)
    assert report.streamed_bytes_per_step > 0 and report.eager_blocks == {}


def test_model_offload_frees_the_gpu():
    pipe = hotplate.accelerate(tiny.pipeline("flux"))
    expected = tiny.generate(pipe)
    pipe.enable_model_cpu_offload()
    assert np.array_equal(tiny.generate(pipe), expected)
    assert not any(placement.device_bytes for placement in hotplate.report(pipe).plan.values())


def test_a_second_process_needs_no_compiler():
    hotplate.accelerate(Stack())(rows())
    script = """
        import hotplate
        from helpers import Stack, assert_same_output, model_pair
        plain, model = model_pair(Stack())
        assert_same_output(plain, model)
        print(hotplate.report(model).programs_loaded)
    """
    assert output_of(python(script, PATH="")) == "1"


def test_weights_stream_from_a_file(monkeypatch):
    x = rows(512, 2048)
    expected = hotplate.accelerate(large_stack(), compile=False)(x).cpu()
    monkeypatch.setattr("hotplate.weights.host.ram", lambda: (1 << 20, 16 << 30))
    budget = torch.cuda.memory_allocated() + (400 << 20)
    model = hotplate.accelerate(large_stack(), compile=False, memory=budget)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert torch.equal(model(x).cpu(), expected)
    assert hotplate.report(model).plan["Stack"].host == "file"


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.08), ("int8", 0.03), ("int4", 0.2)])
def test_quantized_programs(monkeypatch, format, error):
    if format == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 products")
    monkeypatch.setattr(formats, "has_fast_matmul", lambda format, device: format != "int4")
    plain = Stack(Mixed, width=768).to("cuda", torch.bfloat16)
    plain.first = torch.nn.Identity()
    model = hotplate.accelerate(copy.deepcopy(plain), quantize=hotplate.Quantize(format, 0))
    for shape in [(2, 768, 16, 16), (1, 768, 3, 1), (3, 768, 17, 19)]:
        x = rows(*shape).to("cuda", torch.bfloat16)
        assert 0 < (model(x) - plain(x)).float().norm() < error * plain(x).float().norm()
    report = hotplate.report(model)
    assert (len(report.quantized), report.eager_blocks) == (9, {})


def test_a_pipeline_calibrates_under_a_budget():
    expected = tiny.generate(tiny.pipeline("flux").to("cuda"))
    budget = torch.cuda.memory_allocated() + (128 << 20)
    pipe = hotplate.accelerate(tiny.pipeline("flux"), quantize="int8", memory=budget, compile=False)
    random_state = torch.cuda.get_rng_state()
    assert 0 < distance(tiny.generate(pipe), expected) < 0.02
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert torch.cuda.max_memory_allocated() <= budget


@pytest.mark.parametrize("is_streamed", [False, True])
def test_loras_switch_under_graphs_and_while_streaming(is_streamed, tmp_path):
    plain, pipe = tiny.pipeline("sdxl").to("cuda"), hotplate.accelerate(tiny.pipeline("sdxl"))
    if is_streamed:
        pipe.enable_sequential_cpu_offload()
    first = tiny.generate(pipe, steps=5)
    built = hotplate.report(pipe).programs_built
    for seed, name in enumerate("ab"):
        file = tiny.write_lora(plain, tmp_path / f"{name}.safetensors", seed=seed, rank=3 + seed)
        for each in (plain, pipe):
            each.load_lora_weights(file, adapter_name=name)
    for name, prompt in zip("aba", ("a fox", "a dog", "a cat"), strict=True):
        for each in (plain, pipe):
            each.set_adapters(name, 0.8)
        images = (tiny.generate(each, prompt, steps=5) for each in (plain, pipe))
        assert distance(*images) < FLOAT32_TOLERANCE
    pipe.unload_lora_weights()
    assert np.array_equal(tiny.generate(pipe, steps=5), first)
    assert hotplate.report(pipe).programs_built == built


def test_deep_cache_under_graphs_equals_the_cpus():
    on_cpu = hotplate.accelerate(
        tiny.pipeline("sdxl"), device="cpu", compile=False, cache_interval=3
    )
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"), cache_interval=3)
    for seed in range(3):
        images = (tiny.generate(each, steps=7, seed=seed) for each in (on_cpu, pipe))
        assert distance(*images) < FLOAT32_TOLERANCE
    assert hotplate.report(pipe).cuda_graphs == 2


def test_a_step_does_not_wait_for_the_gpu():
    unet = hotplate.accelerate(tiny.pipeline("sdxl").unet)
    shapes = {"text_embeds": (2, tiny.WIDTH), "time_ids": (2, 6)}
    added = {name: rows(*shape).cuda() for name, shape in shapes.items()}
    inputs = rows(2, 4, 16, 16).cuda(), torch.tensor(5.0).cuda(), rows(2, 7, 2 * tiny.WIDTH).cuda()
    with torch.no_grad():
        outputs = [unet(*inputs, added_cond_kwargs=added).sample for _ in range(4)]
        try:
            torch.cuda.set_sync_debug_mode("error")
            outputs.append(unet(*inputs, added_cond_kwargs=added).sample)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(outputs[0], outputs[-1])
