"""Calibrated quantization of SDXL, warmed up at one size and run at another.

The warm-up calibrates and compiles. The second size repeats neither, and a later run finds both
results in the cache. Writes quantized.png.

    python examples/quantize_any_size.py --warm-up 768 768 --size 1152 896
"""

import argparse

import torch
from diffusers import StableDiffusionXLPipeline

import hotplate

SIZE = {"type": int, "nargs": 2, "metavar": ("WIDTH", "HEIGHT")}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
parser.add_argument("--format", default="int8", help="fp8 is the fast one on an H100 and later")
parser.add_argument("--warm-up", default=(768, 768), **SIZE)
parser.add_argument("--size", default=(1152, 896), **SIZE)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
pipe = StableDiffusionXLPipeline.from_pretrained(args.model, dtype=dtype)
# Calibrate on prompts like those that you will serve. Level 7 is the most careful.
quantize = hotplate.Quantize(args.format, quality_level=3, prompts=["a photo of a snowy owl"])
hotplate.accelerate(pipe, quantize=quantize)

width, height = args.warm_up
pipe("a warm-up", width=width, height=height, num_inference_steps=2)
warm = hotplate.report(pipe)
print(warm)

width, height = args.size
generator = torch.Generator().manual_seed(0)
image = pipe(
    "a red fox", width=width, height=height, num_inference_steps=args.steps, generator=generator
).images[0]
image.save("quantized.png")
built = hotplate.report(pipe).programs_built - warm.programs_built
print(f"{built} programs built at {width}x{height}")
