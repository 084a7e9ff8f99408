"""Each suite on a tiny model: its ratios must follow from its figures."""

import diffusers
import numpy as np
import pytest
import torch
from benching import InProcessWorker, settings

import hotplate
from hotplate.bench import autoencoders, random_models, turns, workload
from hotplate.bench.harness import Harness
from hotplate.bench.suites import profile, speed
from hotplate.torch_private import run_as_native

EAGER = ("--no-compile", "--contenders", "plain", "hotplate")


def test_compared_options_score_what_a_user_would_measure(bench, saved_ddpm):
    flags = ("--scheduler", "ddim", "--steps", 4, "--no-compile")
    run = bench(saved_ddpm, *flags, "--compare", "cache_interval=2", "memory=300KiB")
    rows = run.figures("image")
    assert list(rows) == [
        "plain",
        "hotplate",
        *(f"hotplate, {c}" for c in run.results["settings"]["compare"]),
    ]
    plain, exact, cached, streamed = rows.values()

    pipe = diffusers.DiffusionPipeline.from_pretrained(saved_ddpm)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)

    def images():
        generators = (torch.Generator().manual_seed(seed) for seed in (1, 2))
        return np.stack([pipe(1, each, 4, output_type="np")[0] for each in generators])

    reference = images()
    hotplate.accelerate(pipe, cache_interval=2, compile=False, memory=None)
    decibels = -10 * np.log10(np.square(images() - reference).reshape(2, -1).mean(1))
    assert cached["psnr_db"] == pytest.approx(decibels.mean(), abs=0.01)
    assert cached["worst_psnr_db"] == pytest.approx(decibels.min(), abs=0.01)
    assert cached["speedup_ratio"] == plain["image_s"] / cached["image_s"]
    assert min(exact["psnr_db"], streamed["psnr_db"]) > 70 > cached["psnr_db"]
    assert 0 < streamed["peak_bytes"] <= 300 << 10
    assert "4 steps of DDIMScheduler" in run.printed and "blocks streamed" in run.printed


def test_a_scheduler_is_named_in_any_case_and_must_fit(saved_ddpm):
    pipe = workload.load_pipeline(settings(model=str(saved_ddpm), scheduler="DPMSolverMultistep"))
    assert isinstance(pipe.scheduler, diffusers.DPMSolverMultistepScheduler)
    with pytest.raises(hotplate.OptionError, match="give one of ddim, ddpm"):
        workload.set_scheduler(pipe, "FlowMatchEulerDiscreteScheduler")


def test_a_bundle_is_refused_since_no_peer_could_run_it(bench, saved_ddpm, tmp_path, capsys):
    pipe = diffusers.DiffusionPipeline.from_pretrained(saved_ddpm)
    hotplate.save(hotplate.accelerate(pipe, compile=False), tmp_path / "bundle")
    with pytest.raises(AssertionError):
        bench(tmp_path / "bundle", *EAGER)
    assert "give the checkpoint that it was built from" in capsys.readouterr().err


@pytest.mark.slow
def test_a_streamed_step_is_compared_with_the_same_algorithms(bench, saved_ddpm):
    run = bench(saved_ddpm, "--suites", "stream", "--memory", "300KiB", "--contenders", "hotplate")
    free, resident, streamed = run.figures("stream").values()
    assert free["derived_bytes"] and run.rows("stream").keys() > {"hotplate", "hotplate in 300KiB"}
    assert resident["streamed_bytes"] == 0 < streamed["streamed_bytes"]
    bound = max(resident["step_s"], streamed["link_s"])
    assert streamed["step_to_bound_ratio"] == streamed["step_s"] / bound
    assert streamed["error_to_resident"] == 0


def test_speed_swap_and_stream(bench, saved_ddpm):
    flags = ("--suites", "speed", "swap", "stream", "--memory", "300KiB")
    run = bench(saved_ddpm, *flags, *EAGER, "group-offload")
    unet = diffusers.UNet2DModel.from_pretrained(saved_ddpm / "unet")
    size, link = sum(weight.nbytes for weight in unet.parameters()), 1e9

    plain, ours = run.figures("speed").values()
    assert plain["step_to_hotplate_ratio"] == plain["step_s"] / ours["step_s"]
    assert ours["error"] < 1e-5
    assert {"first_step_s", "image_s"} <= ours.keys() & plain.keys()
    assert "cold_build_s" not in ours

    swap = run.figures("swap")["hotplate"]
    assert (swap["weight_bytes"], swap["link_s"], swap["drift"]) == (size, size / link, 0)
    assert swap["host_to_weights_ratio"] == swap["host_bytes"] / (2 * size)

    resident, streamed = (run.figures("stream")[x] for x in ("hotplate", "hotplate in 300KiB"))
    assert 0 < streamed["streamed_bytes"] < 1.1 * size
    bound = max(resident["step_s"], streamed["streamed_bytes"] / link)
    assert streamed["step_to_bound_ratio"] == streamed["step_s"] / bound
    assert streamed["error_to_resident"] == 0

    for absent in (run.rows("swap")["plain"], run.rows("stream")["group-offload"]):
        assert absent["figures"] == {}
        assert absent["reason"].startswith("needs an accelerator")
        assert f"({absent['reason']})" in run.printed
    assert "at most" not in run.printed and "targets" not in run.results["suites"]["speed"]


@pytest.mark.parametrize("spoil", [lambda output: 1.001 * output, lambda output: output[0]])
def test_a_wrong_output_fails_its_row_and_leaves_it_no_time(spoil, bench, saved_ddpm, monkeypatch):
    def spoil_output(model, contender, device):
        model.register_forward_hook(lambda module, args, output: (spoil(output[0]),))

    monkeypatch.setattr("hotplate.bench.peers.torch_compile", spoil_output)
    run = bench(saved_ddpm, "--contenders", "plain", "compile-whole")
    plain, wrong = run.rows("speed").values()
    assert plain["figures"]["step_to_plain_ratio"] == 1
    assert wrong["reason"].startswith("wrong output") and wrong["figures"] == {}


def test_a_lone_vae_decodes_at_any_size(bench, saved_pipeline, tmp_path):
    flags = ("--height", 16, "--width", 24, "--batch", 3, "--work-dir", tmp_path)
    run = bench(folder := saved_pipeline("sd15") / "vae", *flags, *EAGER)
    assert run.figures("speed")["hotplate"]["error"] < 1e-5
    latents, _ = torch.load(tmp_path / "hotplate-bench" / "inputs.pt")
    assert diffusers.AutoencoderKL.from_pretrained(folder).decode(*latents)[0].shape == (
        3,
        3,
        16,
        24,
    )


def test_a_video_vae_decodes_several_frames(saved_pipeline):
    given = settings(model=str(saved_pipeline("wan") / "vae"), height=16, width=32)
    assert autoencoders.is_autoencoder(given.model)
    assert not autoencoders.is_autoencoder(str(saved_pipeline("wan")))
    vae = autoencoders.load(given)
    assert vae.decode(autoencoders.latents(vae, given))[0].shape == (1, 3, 9, 16, 32)


def test_a_whole_image_is_timed_in_bf16_without_a_vae(bench, saved_ddpm):
    rows = bench(saved_ddpm, "--dtype", "bf16", *EAGER).figures("speed")
    assert [figures["image_s"] > 0 for figures in rows.values()] == [True, True]


def test_a_suite_that_does_not_fit_the_model_is_no_failure(bench, saved_ddpm):
    run = bench(saved_ddpm, "--suites", "lora", "conditioning", *EAGER)
    assert "takes no LoRA" in run.printed and "no conditional UNet" in run.printed


@pytest.mark.slow
def test_images_adapters_and_the_step_cache(bench, saved_pipeline):
    suites = ("image", "profile", "lora", "conditioning", "reuse")
    flags = ("--no-compile", "--samples", 1, "--cache-interval", 2, "--suites", *suites)
    run = bench(saved_pipeline("sd15"), *flags, "--contenders", "hotplate", "hotplate-cached")
    ours = {suite: run.figures(suite)["hotplate"] for suite in suites}
    cached, profiled = run.figures("reuse")["hotplate-cached"], ours["profile"]
    assert cached["speedup_ratio"] == ours["reuse"]["image_s"] / cached["image_s"]
    assert 10 < cached["psnr_db"] < 100 and ours["image"]["image_s"] > 0
    assert profiled["programs_s"] == 0 < profiled["other_operations_s"]
    assert profiled["remainder_s"] == profiled["step_s"] - profiled["other_operations_s"]
    assert {"switch_s", "step_to_bare_ratio"} <= ours["lora"].keys()
    assert {"controlnet_swept_s", "ip_adapter_swept_s"} <= ours["conditioning"].keys()


@pytest.mark.slow
def test_a_lone_denoiser_is_quantized_beside_torchao(bench, monkeypatch):
    def small_flux(settings):
        return random_models.flux_skeleton(settings, num_attention_heads=1)

    monkeypatch.setattr(random_models, "skeleton", small_flux)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    flags = ("--suites", "quantize", "--depth", 1, "--height", 32, "--width", 32)
    run = bench("flux", *flags, "--contenders", "hotplate", "hotplate-quantized", "torchao-whole")
    _, ours, theirs = run.figures("quantize").values()
    assert theirs["weight_to_float_ratio"] < 0.3
    assert 0 < ours["error"] < theirs["error"] < 0.1


@pytest.mark.slow
def test_serve(bench, saved_pipeline):
    flags = ("--suites", "serve", "--requests", 4, "--clients", 4)
    plain, ours = bench(saved_pipeline("sdxl"), *flags, *EAGER).figures("serve").values()
    share = ours["single_image_s"] / ours["mixed_image_s"]
    assert ours["mixed_to_single_throughput_ratio"] == share
    assert ours["overhead_s"] > 0 and plain["mixed_image_s"] > 0


def instant_cold(job):
    yield {"cold_build_s": instant_start(job), turns.PEAK: 1}


def instant_warm(job):
    yield {"first_step_s": instant_start(job), "note": job.options["compile"]}
    yield from turns.take(step_s=lambda: 0.5)


def instant_start(job):
    """It takes 9 s with an empty cache, and 1 s after that."""
    seconds = 1 if (code := job.cache_folder / "code").exists() else 9
    code.touch()
    return seconds


@pytest.fixture
def instant_speed(tmp_path, monkeypatch):
    """Run the speed suite with jobs that load no model."""
    monkeypatch.setattr("hotplate.bench.harness.WorkerProcess", InProcessWorker)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda device: None)
    monkeypatch.setattr(speed, "measure_cold", instant_cold)
    monkeypatch.setattr(speed, "measure", instant_warm)

    def run(*contenders, **given):
        harness = Harness(settings(**given), tmp_path)
        harness.facts = {"versions": {}, "hardware": {"threads": 2}, "denoiser": {"parameters": 1}}
        return list(speed.run(harness, contenders))

    return run


def test_a_cold_start_is_never_shown_as_a_warm_one_nor_the_reverse(instant_speed):
    def starts(**given):
        (row,) = instant_speed("compile-whole", **given)
        return row.figures.get("cold_build_s"), row.figures.get("first_step_s")

    assert starts(skip_cold=True) == (None, None)
    assert starts(skip_cold=True) == (None, 1)
    assert starts(skip_cold=True, model="another") == (None, None)
    assert starts(skip_cold=False) == (9, 1)
    assert starts(skip_cold=("compile-whole",)) == (None, 1)
    assert starts(skip_cold=("hotplate",)) == (9, 1)


def test_the_autotuned_row_runs_only_where_it_differs(instant_speed):
    def modes(device, compile):
        given = {"device": torch.device(device), "compile": compile}
        return [row.notes[0] for row in instant_speed("hotplate", "hotplate-max", **given)]

    assert modes("cuda", True) == [True, "max"]
    assert modes("cuda", "max") == ["max"]
    assert modes("cuda", False) == [False]
    assert modes("cpu", True) == [True]


def test_an_operator_in_a_script_is_profiled_once_as_part_of_its_program(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return [run_as_native(torch.sin, x).cos()]

    job = Harness(settings(), tmp_path).job("hotplate")
    work = workload.Workload(job, Model(), ((torch.ones(4),), {}))
    assert list(profile._operation_seconds(work)) == ["aten::cos"]
    assert profile._program_seconds(work) > 0


def test_a_fused_kernel_is_not_taken_for_the_operation_that_it_is_named_after():
    fused = "triton_poi_fused_convolution_0", "triton_per_fused__scaled_dot_product_attention_1"
    times = dict.fromkeys([*fused, "epilogue"], 1)
    times |= {"nvjet_tst_256x128": 2, "sm90_xmma_fprop_implicit_gemm": 4, "sdpa_flash_fprop": 8}
    parts, others = profile.split_by_kind(times)
    assert parts == {"attention_s": 8, "matmuls_s": 6}
    assert list(others) == [*fused, "epilogue"]
