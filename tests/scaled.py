"""FLUX.1-dev and SDXL with all their blocks at 1:1024, and cards to match on the stand-in.

Widths, tokens and pixels are each divided by 32, so weights and activations both shrink by 1024:
a MiB here stands for a GiB. Biases and alignment shrink less, which adds up to a tenth.
"""

from typing import Any

import diffusers as d
import standin
import tiny
import torch
import transformers as t

SCALE = 1024
GIB = (1 << 30) // SCALE
CONTEXT = GIB // 2  # what the driver and its libraries take from a card
CALL = {"height": 128, "width": 256}  # stands for 1024 by 1024

_SIZES = {
    "hotplate.residency.budget._DRIVER_HEADROOM": 256 << 20,
    "hotplate.residency.prefetch.PREFETCH_BYTES": 1 << 30,
    "hotplate.runtime.partition.LARGE_LAYER_BYTES": 64 << 20,
}


def use_card(monkeypatch: Any, gibibytes: float) -> None:
    """Make the first stand-in device such a card, with CUDA's allocator. Call it before use."""
    standin.model.capacity, standin.model.taken = int(gibibytes * GIB), CONTEXT
    standin.model.cache_allocations(SCALE)
    for name, nbytes in _SIZES.items():
        monkeypatch.setattr(name, nbytes // SCALE)


def _clip(width: int, layers: int, suffix: str = "") -> tiny.Parts:
    tokenizer = tiny._clip()["tokenizer"]
    tokenizer.model_max_length = 4
    config = t.CLIPTextConfig(
        vocab_size=49408 // 32,
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=4,
        **{f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")},
    )
    cls = t.CLIPTextModelWithProjection if suffix else t.CLIPTextModel
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": cls(config)}


def _vae(**config: Any) -> d.AutoencoderKL:
    return d.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4, 8, 16, 16),
        layers_per_block=2,
        norm_num_groups=2,
        sample_size=96,  # its tiles, which stand for those of 512 pixels
        **config,
    )


def _flux() -> d.DiffusionPipeline:
    t5 = t.T5Config(
        vocab_size=32128 // 32,
        d_model=128,
        d_kv=32,
        d_ff=320,
        num_layers=24,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    transformer = d.FluxTransformer2DModel(
        num_attention_heads=3,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=128,
        pooled_projection_dim=24,
        guidance_embeds=True,
    )
    latents = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    return d.FluxPipeline(
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=_vae(**latents, use_quant_conv=False, use_post_quant_conv=False),
        transformer=transformer,
        text_encoder_2=t.T5EncoderModel(t5),
        tokenizer_2=tiny._t5()["tokenizer"],
        **_clip(24, 12),
    )


def _sdxl() -> d.DiffusionPipeline:
    unet = d.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(10, 20, 40),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=1,
        norm_num_groups=2,
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 40,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    return d.StableDiffusionXLPipeline(
        unet=unet,
        vae=_vae(scaling_factor=0.13025),
        scheduler=d.EulerDiscreteScheduler(**betas),
        add_watermarker=False,
        **_clip(24, 12) | _clip(40, 32, "_2"),
    )


def pipeline(family: str, seed: int = 0) -> d.DiffusionPipeline:
    """FLUX in bfloat16, or SDXL in float16, which decodes in float32."""
    build, dtype = {"flux": (_flux, torch.bfloat16), "sdxl": (_sdxl, torch.float16)}[family]
    with torch.random.fork_rng(devices=[]):
        pipe = build()
    for name, component in pipe.components.items():
        if isinstance(component, torch.nn.Module):
            tiny._randomize(component, f"{seed}.{name}")
            torch.nn.Module.to(component, dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe: Any, *args: Any, **kwargs: Any) -> Any:
    text = {"max_sequence_length": 512 // 32} if "transformer" in pipe.config else {}
    return tiny.generate(pipe, *args, **CALL | text | {"steps": 2} | kwargs)
