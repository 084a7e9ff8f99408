"""Fixtures that run the command line, and saved pipelines for it. A conftest imports them."""

import functools
from dataclasses import dataclass

import diffusers
import pytest
import tiny
import torch

from hotplate.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def failed_with(self, *parts: str) -> bool:
        """Whether the command failed, and said nothing but one message that has all `parts`."""
        lines = self.err.splitlines()
        one_message = len(lines) == 1 and lines[0].startswith("hotplate: ") and not self.out
        return self.status != 0 and one_message and all(part in self.err for part in parts)


@pytest.fixture
def hotplate_command(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, from an empty folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*arguments: object) -> Outcome:
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def saved_pipeline(tmp_path_factory):
    """The folder of a tiny pipeline. Tests must not change it."""

    @functools.cache
    def save(family: str):
        folder = tmp_path_factory.mktemp(family)
        tiny.pipeline(family).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def saved_ddpm(tmp_path_factory):
    """The folder of a tiny pipeline that has no prompt and no VAE."""
    folder = tmp_path_factory.mktemp("ddpm")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        unet = diffusers.UNet2DModel(
            sample_size=8,
            block_out_channels=(32, 32),
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            layers_per_block=1,
            norm_num_groups=8,
        )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder
