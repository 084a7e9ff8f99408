"""Three checkpoints of one architecture on disk, for the suites that start a server."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from hotplate.bench import meters, random_models, workload
from hotplate.bench.settings import Job, Settings

NAMES = ("a", "b", "c")


def save_checkpoints(job: Job) -> tuple[dict[str, Path], int]:
    """Return their folders by name, and the bytes of one."""
    settings = job.settings
    pipe = workload.load_pipeline(settings) if settings.is_pipeline else _random_sdxl(settings)
    folders = {name: job.folder / "checkpoints" / name for name in NAMES}
    for folder in folders.values():
        pipe.save_pretrained(folder)
        for parameter in workload.denoiser_of(pipe).parameters():
            parameter.mul_(1 + 1 / 16)
    models = [each for each in pipe.components.values() if isinstance(each, torch.nn.Module)]
    return folders, sum(map(meters.weight_bytes, models))


def _random_sdxl(settings: Settings) -> Any:
    models = sdxl_skeletons(settings)
    generator = torch.Generator(settings.device).manual_seed(0)
    for model in models.values():
        for layer in model.modules():
            random_models.randomize(layer, generator)
        model.to(workload.HOST, settings.dtype)
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    return diffusers.StableDiffusionXLPipeline(
        **models, tokenizer=tokenizer, tokenizer_2=tokenizer, scheduler=scheduler
    )


def sdxl_skeletons(settings: Settings) -> dict[str, Any]:
    """All of SDXL's models at full size, on the meta device."""

    def text(width: int, layers: int) -> Any:
        return transformers.CLIPTextConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            projection_dim=width,
            num_attention_heads=width // 64,
            num_hidden_layers=min(layers, settings.depth or layers),
        )

    unet: Any = random_models.skeleton(settings)
    unet.register_to_config(sample_size=128)
    with torch.device("meta"):
        return {
            "unet": unet,
            "text_encoder": transformers.CLIPTextModel(text(768, 12)),
            "text_encoder_2": transformers.CLIPTextModelWithProjection(text(1280, 32)),
            "vae": diffusers.AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
                sample_size=1024,
                scaling_factor=0.13025,
            ),
        }
