import dataclasses

import pytest
import tiny
import torch
from helpers import Stack, assert_same_image, output_of, pipelines, python, rows

import hotplate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memroy": "1GiB"}, "did you mean 'memory'"),
        ({"device": "gpu"}, "not a device; use one that is present"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "meta"}, "holds no data"),
        ({"memory": "lots"}, "8GiB"),
        ({"compile": "no"}, "True or False"),
        ({"cache_dir": __file__}, "is a file"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = Stack()
    before = set(vars(model))
    with pytest.raises(hotplate.HotplateError, match=message):
        hotplate.accelerate(model, **options)
    assert set(vars(model)) == before


def test_what_cannot_be_accelerated_or_reported():
    with pytest.raises(hotplate.HotplateError, match="not a str"):
        hotplate.accelerate("google/ddpm-cifar10-32")
    with pytest.raises(hotplate.HotplateError, match="meta device"):
        hotplate.accelerate(Stack().to("meta"))
    with pytest.raises(hotplate.HotplateError, match="not been accelerated"):
        hotplate.report(Stack())


@pytest.mark.slow
def test_accelerating_again_changes_only_what_is_named(tmp_path):
    plain, pipe = pipelines("sd15", compile=False, cache_dir=tmp_path)
    assert hotplate.accelerate(pipe) is pipe
    assert_same_image(plain, pipe)
    assert hotplate.report(pipe).compiled_blocks == 0
    assert_same_image(plain, hotplate.accelerate(pipe, compile=True))
    assert hotplate.report(pipe).eager_blocks == {} and any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_report_counts_for_its_own_pipeline(tmp_path):
    _, first = pipelines("flux", cache_dir=tmp_path)
    second = hotplate.accelerate(type(first)(**first.components))
    tiny.generate(first)
    report = hotplate.report(first)
    assert report.programs_built > 0 == hotplate.report(second).programs_built
    weights = sum(p.nbytes for p in first.transformer.parameters())
    assert weights <= report.plan["transformer"].weight_bytes < 1.01 * weights
    assert dataclasses.asdict(report)["quantized"] == {}
    assert f"{report.programs_built} built" in str(report)


def test_a_model_without_blocks_still_runs_and_says_so():
    model = hotplate.accelerate(torch.nn.Linear(16, 2).requires_grad_(False))
    assert model(rows()).shape == (2, 5, 2)
    assert "no list of blocks" in hotplate.report(model).notes[0]


def test_importing_is_light_and_torchao_is_optional():
    script = """
        import sys, hotplate
        assert "torch" not in sys.modules
        sys.modules["torchao"] = sys.modules["peft"] = None
        import tiny
        print(tiny.generate(hotplate.accelerate(tiny.pipeline("sd15"), compile=False)).shape)
    """
    assert output_of(python(script)) == "(1, 64, 64, 3)"
