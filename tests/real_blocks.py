"""One small block of each family, and arguments for it at any size."""

import functools

import diffusers.models.attention
import diffusers.models.attention_processor
import diffusers.models.resnet
import torch
from diffusers.models.transformers import transformer_flux, transformer_qwenimage, transformer_wan
from helpers import rows
from torch import nn

from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight


def streams(new, batch, image, text):
    return {"hidden_states": new(batch, image, 32), "encoder_hidden_states": new(batch, text, 32)}


def joint(new, batch, image, text):
    return streams(new, batch, image, text) | {"temb": new(batch, 32)}


def flux(new, batch, image, text):
    tables = tuple(new(image + text, 16).float() for _ in range(2))
    return joint(new, batch, image, text) | {"image_rotary_emb": tables}


def qwen(new, batch, image, text):
    turns = tuple(torch.view_as_complex(new(n, 8, 2).float()) for n in (image, text))
    mask = (torch.arange(text) < text - 1).repeat(batch, 1).to(turns[0].device)
    return joint(new, batch, image, text) | {
        "image_rotary_emb": turns,
        "encoder_hidden_states_mask": mask,
    }


def wan(new, batch, image, text):
    tables = tuple(new(1, image, 1, 16).float() for _ in range(2))
    return streams(new, batch, image, text) | {"temb": new(batch, 6, 32), "rotary_emb": tables}


def image(new, batch, height, width):
    return {"input_tensor": new(batch, height, width, 16).movedim(-1, 1), "temb": new(batch, 32)}


def picture(new, *sizes):
    return image(new, *sizes) | {"temb": None}


def attended(new, *sizes):
    return {"hidden_states": image(new, *sizes)["input_tensor"]}


def vae_attention():
    settings = {"norm_num_groups": 4, "bias": True, "residual_connection": True}
    return diffusers.models.attention_processor.Attention(16, heads=1, dim_head=16, **settings)


layers, Resnet = diffusers.models.attention, diffusers.models.resnet.ResnetBlock2D
part = functools.partial
# A block, its arguments, its stacks' sizes, and its norm, heads, activation and group kernels.
BLOCKS = {
    "flux": (part(transformer_flux.FluxTransformerBlock, 32, 2, 16), flux, [2, 3, 3], (4, 3, 2, 0)),
    "flux single": (
        part(transformer_flux.FluxSingleTransformerBlock, 32, 2, 16),
        flux,
        [4],
        (1, 2, 1, 0),
    ),
    "sd3": (
        part(layers.JointTransformerBlock, 32, 2, 16, qk_norm="rms_norm"),
        joint,
        [2, 3, 3],
        (4, 3, 2, 0),
    ),
    "qwen": (
        part(transformer_qwenimage.QwenImageTransformerBlock, 32, 2, 16),
        qwen,
        [3, 3],
        (4, 3, 2, 0),
    ),
    "wan": (
        part(transformer_wan.WanTransformerBlock, 32, 64, 2, cross_attn_norm=True),
        wan,
        [2, 3],
        (3, 4, 1, 0),
    ),
    "unet": (
        part(layers.BasicTransformerBlock, 32, 2, 16, cross_attention_dim=32),
        streams,
        [2, 3],
        (3, 0, 1, 0),
    ),
    "resnet": (
        part(Resnet, in_channels=16, out_channels=32, temb_channels=32, groups=4),
        image,
        [],
        (0, 0, 0, 2),
    ),
    "vae": (part(Resnet, in_channels=16, temb_channels=None, groups=4), picture, [], (0, 0, 0, 2)),
    "vae attention": (vae_attention, attended, [3], (0, 3, 0, 1)),
}
TRANSFORMERS = list(BLOCKS)[:6]


def block_of(name, dtype=torch.float32, format=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        block = BLOCKS[name][0]().eval().requires_grad_(False)
        for weight in block.parameters():
            weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    block.to(dtype).to(memory_format=torch.channels_last)
    for layer in block.modules():
        if format and isinstance(layer, nn.Linear | nn.Conv2d):
            weight = QuantizedWeight.of(layer.weight, Scheme(format, True), input_range=1.0)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    return block


def arguments_of(name, sizes, dtype=torch.float32):
    seeds = iter(range(100))
    return BLOCKS[name][1](lambda *shape: rows(*shape, seed=next(seeds)).to(dtype), *sizes)
