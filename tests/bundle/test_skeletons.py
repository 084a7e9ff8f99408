"""Constructing models without weights, as saving and loading both do."""

from concurrent.futures import ThreadPoolExecutor

import diffusers
import torch

import hotplate


def test_saving_and_loading_neither_draw_nor_rewind_the_global_generator(tmp_path, monkeypatch):
    model = diffusers.UNet2DModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        norm_num_groups=8,
        time_embedding_type="fourier",  # whose constructor calls torch.randn
    )
    hotplate.accelerate(model.eval(), compile=False)
    from_config, drawn = diffusers.UNet2DModel.from_config, []

    def while_another_thread_draws(config):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 1).result())
        return from_config(config)

    monkeypatch.setattr(diffusers.UNet2DModel, "from_config", while_another_thread_draws)
    generator = torch.Generator().set_state(torch.get_rng_state())
    hotplate.load(hotplate.save(model, tmp_path / "bundle"))
    drawn.append(torch.rand(1))
    assert drawn == [torch.rand(1, generator=generator) for _ in range(3)]
