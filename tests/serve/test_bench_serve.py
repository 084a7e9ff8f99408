"""The suites that start a server. Structure and arithmetic are checked, never speed."""

import pytest
import torch

from hotplate.bench import random_models
from hotplate.bench.results import Row
from hotplate.bench.settings import Job, Settings
from hotplate.bench.suites import interfaces, serve, soak
from hotplate.cli import main


def settings(**given):
    usual = {"device": torch.device("cpu"), "dtype": torch.float32, "compile": False}
    return Settings(**dict.fromkeys(Settings.__annotations__) | usual | given)


@pytest.fixture
def measured(files, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def measure(suite, contender, memory=None, **given):
        chosen = settings(model=str(files / "a"), steps=2, clients=4, rounds=1, **given)
        with torch.no_grad():
            parts = list(suite.measure(Job(chosen, tmp_path, contender, memory)))
        return Row(contender, figures={name: v for part in parts for name, v in part.items()})

    return measure


@pytest.mark.slow
def test_serve(measured):
    rows = [measured(serve, contender, requests=4) for contender in ("plain", "hotplate")]
    plain, ours = (row.figures for row in rows)
    share = ours["single_image_s"] / ours["mixed_image_s"]
    values = [target.value for target in serve.targets(rows, settings())]
    assert values == [share, None, None, ours["overhead_s"]] and ours["overhead_s"] > 0
    to_plain = serve.targets(rows, settings(device=torch.device("cuda")))[2].value
    assert to_plain == plain["mixed_image_s"] / ours["mixed_image_s"]


@pytest.mark.slow
def test_soak(measured):
    figures = measured(soak, "hotplate", requests=12).figures
    assert figures["lost"] == 0
    assert figures["worst_image_db"] > 50 > figures["nearest_other_image_db"]


@pytest.mark.slow
def test_every_feature_at_once_draws_one_image_through_each_interface(measured, monkeypatch):
    monkeypatch.setattr(interfaces, "_SIZES", {"large": (1, 1.25)})  # a command takes seconds
    row = measured(interfaces, "hotplate-all", 2 << 20, height=32, width=64, cache_interval=2)
    ratio = row.figures["large_server_s"] / row.figures["large_python_s"]
    targets = list(interfaces.targets([row], settings()))
    assert [target.value for target in targets] == [None, ratio, 100]
    assert "large_command_s" in row.figures


def test_the_sizes_of_interfaces_are_odd_multiples_of_16():
    assert interfaces.odd_sizes(settings()) == {"small": (400, 528), "large": (1040, 1296)}
    assert interfaces.odd_sizes(settings(height=8, width=8))["small"] == (16, 16)


def test_the_random_sdxl_has_the_real_ones_parameters():
    models = random_models.sdxl_skeletons(settings(model="sdxl"))
    millions = {name: round(model.num_parameters() / 1e6) for name, model in models.items()}
    assert millions == {"unet": 2567, "text_encoder": 123, "text_encoder_2": 695, "vae": 84}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model=flux", "--suites=serve"], "needs a whole pipeline"),
        (["--model=sdxl", "--suites=soak", "--batch=2"], "takes no --batch"),
        (["--model=sdxl", "--requests=2"], "only serve and soak"),
        (["--model=sdxl", "--suites=interfaces"], "needs a whole pipeline"),
        (["--model=sdxl", "--suites=scale"], "give --model flux"),
    ],
)
def test_flags_that_do_not_fit(capsys, flags, words):
    assert main(["bench", *flags]) == 2
    assert words in capsys.readouterr().err
