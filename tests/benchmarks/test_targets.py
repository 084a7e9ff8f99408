import torch
from benching import settings

from benchmarks import targets
from hotplate.bench.results import Row

CUDA = torch.device("cuda")


def verdicts(judge, rows, **given):
    return [(target.value, target.met) for target in judge(rows, settings(**given))]


def test_speed_is_compared_with_the_right_peer():
    rows = [
        Row("hotplate", figures={"cold_build_s": 60, "first_step_s": 0.5, "step_s": 0.03}),
        Row("compile-regional", figures={"cold_build_s": 10, "first_step_s": 4, "step_s": 0.02}),
        Row("compile-whole", figures={"first_step_s": 10, "step_s": 0.04}, reason="crashed"),
    ]
    expected = [(1.5, False), (0.05, True), (None, None), (6, False)]
    assert verdicts(targets.speed, rows, device=CUDA) == expected
    results = targets.JudgedResults(settings(device=CUDA), {}, None)
    for row in rows:
        results.add("speed", row)
    lines = results.as_text("speed").splitlines()
    assert lines[3].split() == ["compile-whole", "-", "10.00", "s", "40.0", "ms", "(crashed)"]
    assert [line.split()[0] for line in lines[4:]] == ["MISSED", "met", "not", "MISSED"]
    assert not results.has_failed


def test_on_a_cpu_each_model_is_judged_against_the_best_row_of_each_peer():
    ratios = {"compile-whole": 3, "compile-tuned": 1.8, "openvino": 2.5, "openvino-streams": 2.1}
    rows = [Row(name, figures={"step_to_hotplate_ratio": each}) for name, each in ratios.items()]
    rows.append(Row("ncnn", figures={"step_to_hotplate_ratio": 1.1}))

    def judged(**given):
        return [
            (t.value, t.limit, t.met) for t in targets.speed(rows, settings(**given)) if t.value
        ]

    ddpm = "google/ddpm-cifar10-32"
    assert judged(model=ddpm, batch=5) == [(1.8, 2, False), (2.1, 2, True)]
    assert judged(model=ddpm) == [(1.8, 1.15, True)]
    assert judged(is_lone_vae=True) == [(1.8, 1, True), (2.1, 3, False), (1.1, 1.25, False)]
    assert judged(model="sd15") == [(1.8, 1.6, True), (2.1, 1.6, True), (1.1, 1, True)]
    assert judged(model="flux", depth=1) == [(1.8, 1.15, True), (2.1, 1.15, True)]


def test_on_cuda_a_step_is_judged_with_autotuning_and_a_cold_build_without():
    rows = [
        Row("hotplate", figures={"cold_build_s": 30, "step_s": 3}),
        Row("hotplate-max", figures={"cold_build_s": 90, "step_s": 1}),
        Row("compile-whole", figures={"cold_build_s": 60, "step_s": 4}),
    ]
    expected = [(0.25, True), (None, None), (0.5, True), (None, None)]
    assert verdicts(targets.speed, rows, device=CUDA) == expected
    assert verdicts(targets.speed, rows, device=CUDA, compile="max")[2] == (None, None)


def test_a_row_with_other_options_does_not_count_as_hotplates():
    times = {("hotplate", None): 3, ("hotplate", "cache_interval=3"): 1, ("compile-whole", None): 2}
    rows = [Row(name, case=case, figures={"image_s": t}) for (name, case), t in times.items()]
    assert verdicts(targets.image, rows) == [(1.5, False)]


def test_streaming_is_compared_at_the_same_budget():
    small, large = 8 << 30, 16 << 30
    times = {("group-offload", None): 4, ("cache-dit", small): 6, ("cache-dit", large): 1}
    times |= {("cache-dit-compiled", small): 5, ("hotplate", small): 3, ("hotplate", large): 2}
    rows = [Row(*key, figures={"step_s": time}) for key, time in times.items()]
    rows[-1].figures["peak_bytes"] = small
    judged = targets.stream(rows, settings(model="flux", weights="float8"))
    assert [(t.value, t.limit) for t in judged if t.value is not None] == [
        (3 / 4, 0.5),
        (3 / 5, 1),
        (2 / 4, 1),
        (2 / 1, 1),
        (1 / 2, 1),
    ]


def test_quantizing_is_judged_in_the_right_direction():
    ours = {"psnr_db": 36, "weight_to_float_ratio": 0.8, "rank_correlation": 0.85, "step_s": 2}
    rows = [
        Row("hotplate-quantized", figures=ours),
        Row("hotplate-random", figures={"psnr_db": 31}),
        Row("torchao-regional", figures={"step_s": 1}),
        Row("torchao-whole", figures={"step_s": 4}),
    ]
    given = {"dtype": torch.bfloat16, "device": CUDA}
    expected = [(36, True), (5, False), (0.4, True), (0.85, False), (2, False)]
    assert verdicts(targets.quantize, rows, **given) == expected
    assert "PSNR in dB = 36, at least 35" in str(next(targets.quantize(rows, settings(**given))))
    shallow = verdicts(targets.quantize, rows, model="flux", depth=1, **given)
    assert shallow == [(None, None), (2, False)]  # nothing that was set for the full size


def test_the_server_is_compared_with_plain_diffusers_only_on_an_accelerator():
    ours = {"mixed_image_s": 1, "mixed_to_single_throughput_ratio": 0.9, "overhead_s": 0.002}
    rows = [Row("plain", figures={"mixed_image_s": 5}), Row("hotplate", figures=ours)]
    unjudged = (None, None)
    assert verdicts(targets.serve, rows) == [(0.9, False), unjudged, unjudged, (0.002, True)]
    assert verdicts(targets.serve, rows, device=CUDA)[2] == (5, True)
