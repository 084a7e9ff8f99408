import json
import shutil

import diffusers
import pytest
import torch

import hotplate
from hotplate.bundle import bundled_cache, files, manifest
from hotplate.programs import program_cache


@pytest.fixture
def new_machine(monkeypatch, tmp_path_factory):
    """From here on, no program is known and the cache is empty. Returns that cache."""

    def move():
        cache = tmp_path_factory.mktemp("empty-cache")
        monkeypatch.setenv("HOTPLATE_CACHE", str(cache))
        monkeypatch.setattr(bundled_cache, "_caches", {})
        program_cache.program_cache_for.cache_clear()
        return cache

    return move


class Small:
    """A pipeline with one model, few kinds of block and no prompt."""

    @staticmethod
    def pipeline(seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            unet = diffusers.UNet2DModel(
                sample_size=8,
                block_out_channels=(32,),
                down_block_types=("DownBlock2D",),
                up_block_types=("UpBlock2D",),
                layers_per_block=1,
                norm_num_groups=8,
                add_attention=False,
            )
        return diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler())

    @staticmethod
    def draw(pipe, batch=1):
        pipe.set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(0)
        return pipe(batch, generator, num_inference_steps=2, output_type="pt")[0].cpu()


@pytest.fixture
def small():
    return Small


@pytest.fixture(scope="session")
def _kept():
    return {}


@pytest.fixture
def bundle(_kept, tmp_path, tmp_path_factory, new_machine):
    """A bundle of the small pipeline for this test alone, and the image that it must give."""
    if not _kept:
        pipe = hotplate.accelerate(Small.pipeline())
        _kept["image"] = Small.draw(pipe)
        _kept["folder"] = hotplate.save(pipe, tmp_path_factory.mktemp("small"))
    new_machine()
    return shutil.copytree(_kept["folder"], tmp_path / "bundle"), _kept["image"]


@pytest.fixture
def reseal():
    """Edit a JSON file of a bundle as its maker could, with checksums that agree."""

    def edit(folder, name, change):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))
        sealed = manifest.parse(folder)
        del sealed["checksum"]
        if name != manifest.NAME:
            sealed["files"][name] = files.listing(folder)[name]
        manifest.write(folder, sealed)

    return edit
