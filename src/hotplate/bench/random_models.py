"""FLUX.1-dev, SDXL and SD 1.5 with random weights: as fast as trained ones, with no download."""

from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from hotplate.bench.settings import Settings
from hotplate.errors import OptionError


def _sdxl_vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=1024,
        scaling_factor=0.13025,
    )


class _VaeDecoder(torch.nn.Module):
    """SDXL's decoder alone. It returns a tuple, as a denoiser does."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder = _sdxl_vae().decoder

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.decoder(latents),)


def _cut(blocks: int, settings: Settings) -> int:
    """Limit the length of a stack of blocks to `--depth`."""
    return min(blocks, settings.depth or blocks)


def flux_skeleton(settings: Settings, times: int = 1, **config: Any) -> Any:
    """FLUX's transformer on the meta device, with `times` its blocks and `config` changed."""
    with torch.device("meta"):
        return diffusers.FluxTransformer2DModel(
            num_layers=times * _cut(19, settings),
            num_single_layers=times * _cut(38, settings),
            guidance_embeds=True,
            **config,
        ).to(settings.dtype)


def skeleton(settings: Settings) -> torch.nn.Module:
    """The model on the meta device, with no stack of transformer blocks past `settings.depth`."""
    with torch.device("meta"):
        if settings.model == "vae":
            return _VaeDecoder().to(settings.dtype)
        if settings.model == "flux":
            return flux_skeleton(settings)
        if settings.model == "sd15":
            return diffusers.UNet2DConditionModel(cross_attention_dim=768).to(settings.dtype)
        return diffusers.UNet2DConditionModel(
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            block_out_channels=(320, 640, 1280),
            transformer_layers_per_block=(1, _cut(2, settings), _cut(10, settings)),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ).to(settings.dtype)


def sdxl_pipeline(settings: Settings) -> Any:
    """A whole SDXL pipeline on the host, with a tokenizer of single letters."""
    models = sdxl_skeletons(settings)
    for seed, model in enumerate(models.values()):
        randomized(model, settings.device, seed).to("cpu", settings.dtype)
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
            num_hidden_layers=_cut(layers, settings),
        )

    unet: Any = skeleton(settings)
    unet.register_to_config(sample_size=128)
    with torch.device("meta"):
        return {
            "unet": unet,
            "text_encoder": transformers.CLIPTextModel(text(768, 12)),
            "text_encoder_2": transformers.CLIPTextModelWithProjection(text(1280, 32)),
            "vae": _sdxl_vae(),
        }


def randomized(model: Any, device: torch.device, seed: int = 0) -> Any:
    """Give all of `model` random weights on `device`, and return it."""
    generator = torch.Generator(device).manual_seed(seed)
    for layer in model.eval().requires_grad_(False).modules():
        randomize(layer, generator)
    return model


def randomize(layer: torch.nn.Module, generator: torch.Generator) -> None:
    """Give `layer` weights of its own, small enough that 16-bit activations stay finite."""
    layer.to_empty(device=generator.device, recurse=False)
    for name, parameter in layer.named_parameters(recurse=False):
        if parameter.ndim > 1:
            parameter.normal_(std=0.5 / parameter[0].numel() ** 0.5, generator=generator)
        else:
            parameter.normal_(mean=float(name == "weight"), std=0.02, generator=generator)


def inputs(
    settings: Settings, seed: int = 0, flux_text: tuple[int, int] = (512, 4096)
) -> dict[str, Any]:
    """The keyword arguments of one step. A UNet's batch is 2, as under guidance."""
    side = 512 if settings.model == "sd15" else 1024
    height, width = settings.height or side, settings.width or side
    if height % 16 or width % 16:
        raise OptionError(f"{settings.model} cannot draw {height}x{width}; give multiples of 16")
    batch = settings.batch or (2 if settings.model in ("sdxl", "sd15") else 1)
    dtype, generator = settings.dtype, torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, generator=generator).to(dtype)

    if settings.model == "vae":
        return {"latents": noise(4, height // 8, width // 8)}
    if settings.model == "sd15":
        return {
            "sample": noise(4, height // 8, width // 8),
            "timestep": torch.tensor(500.0),
            "encoder_hidden_states": noise(77, 768),
            "return_dict": False,
        }
    if settings.model == "sdxl":
        return {
            "sample": noise(4, height // 8, width // 8),
            "timestep": torch.tensor(500.0),
            "encoder_hidden_states": noise(77, 2048),
            "added_cond_kwargs": {"text_embeds": noise(1280), "time_ids": noise(6)},
            "return_dict": False,
        }
    positions = torch.cartesian_prod(*map(torch.arange, (1, height // 16, width // 16)))
    return {
        "hidden_states": noise(len(positions), 64),
        "encoder_hidden_states": noise(*flux_text),
        "pooled_projections": noise(768),
        "timestep": torch.full((batch,), 0.5, dtype=dtype),
        "guidance": torch.full((batch,), 3.5),
        "img_ids": positions.to(dtype),
        "txt_ids": torch.zeros(flux_text[0], 3, dtype=dtype),
        "return_dict": False,
    }
