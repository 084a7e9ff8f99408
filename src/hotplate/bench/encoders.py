"""Trained text and image encoders as lone modules, and inputs for them that need no data set."""

import random
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter

from hotplate.bench.settings import Settings
from hotplate.errors import HotplateError

# Every sentence is cut to this length, so that no error is counted on padding.
_TOKENS = 24
_SENTENCES = (
    "The harbour was quiet that morning, and the only boat still out was a small trawler whose "
    "engine had failed twice since the start of the winter.",
    "A photograph of two children flying a yellow kite on an empty beach at low tide, with dark "
    "clouds gathering over the cliffs far behind them.",
    "Heat the oil in a wide pan, add the onions with a pinch of salt, and stir them over a low "
    "flame until they turn soft and golden.",
    "The central bank left its main rate at 4.25% on Thursday, but three of the nine members "
    "voted for a cut because wages had begun to slow.",
    "Why does the moon look so much larger near the horizon than it does overhead, when a camera "
    "shows that its size has not changed at all?",
    "If the server does not answer within thirty seconds, the client closes the connection, waits "
    "for a random interval, and then sends the same request again.",
    "An oil painting of a crowded railway station in 1920, with steam under the glass roof and a "
    "woman in a green coat waiting beside her luggage.",
    "I told my brother that we would never reach the pass before dark, but he only laughed, "
    "picked up the map, and walked on into the fog.",
    "Plants take in carbon dioxide through small pores in their leaves, which they close on hot "
    "afternoons so that they do not lose too much water.",
)
_SIDE, _SHAPES = 224, 40
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(settings: Settings) -> torch.nn.Module:
    """Load the model, or only its encoder if it has a decoder too."""
    source = settings.source
    config = transformers.AutoConfig.from_pretrained(source)
    is_text = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    kind = transformers.AutoModelForTextEncoding if is_text else transformers.AutoModel
    return kind.from_pretrained(source, dtype=settings.dtype)


def inputs(model: Any, settings: Settings, count: int) -> list[dict[str, torch.Tensor]]:
    """The keyword arguments of up to `count` calls, each on one sentence or picture."""
    if model.main_input_name == "pixel_values":
        return [{"pixel_values": _picture(seed).to(settings.dtype)} for seed in range(count)]
    if model.main_input_name != "input_ids":
        raise HotplateError(f"{settings.model} takes neither text nor images; give another --model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.source)
    rows = tokenizer(list(_SENTENCES[:count]), truncation=True, max_length=_TOKENS).input_ids
    return [{"input_ids": torch.tensor([row])} for row in rows]


def input_kind(model: Any) -> str:
    return "drawn pictures" if model.main_input_name == "pixel_values" else "sentences"


def _picture(seed: int) -> torch.Tensor:
    """Draw overlapping shapes of all sizes, which give edges like a photograph's."""
    rng = random.Random(seed)
    ground = Image.frombytes("RGB", (3, 3), rng.randbytes(27))
    picture = ground.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for index in range(_SHAPES):
        radius = _SIDE / (3 + index)
        x, y = rng.uniform(0, _SIDE), rng.uniform(0, _SIDE)
        colour = tuple(rng.randbytes(3))
        if index % 2:
            pen.circle((x, y), radius, colour)
        else:
            pen.regular_polygon((x, y, radius), rng.randint(3, 6), rng.randrange(360), colour)
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.7))) / 255
    return torch.from_numpy((pixels - _IMAGENET_MEAN) / _IMAGENET_STD).permute(2, 0, 1)[None]
