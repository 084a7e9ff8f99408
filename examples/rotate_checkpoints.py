"""Three SDXL checkpoints take turns on one GPU, with DeepCache.

The first request compiles, and all three checkpoints use that code. Checkpoints that do not fit are
offloaded to RAM, so a switch costs one copy. Writes rotation-0.png and so on.

    python examples/rotate_checkpoints.py --memory 12GiB
"""

import argparse

import torch
from diffusers import StableDiffusionXLPipeline

import hotplate

MODELS = [
    "stabilityai/stable-diffusion-xl-base-1.0",
    "SG161222/RealVisXL_V4.0",
    "Lykon/dreamshaper-xl-1-0",
]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--models", nargs="+", default=MODELS, help="Hub ids or folders")
parser.add_argument("--memory", help="one budget for all of them; default: what is free")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
pipes = {}
for model in args.models:
    # No .to("cuda"): hotplate moves the weights when a call needs them.
    pipe = StableDiffusionXLPipeline.from_pretrained(model, dtype=dtype)
    pipes[model] = hotplate.accelerate(pipe, memory=args.memory, cache_interval=3)

for request, model in enumerate(args.models * 2):
    pipe = pipes[model]
    generator = torch.Generator().manual_seed(request)
    image = pipe("a red fox", num_inference_steps=args.steps, generator=generator).images[0]
    image.save(f"rotation-{request}.png")

for model, pipe in pipes.items():
    print(f"{model}: {hotplate.report(pipe).programs_built} programs built")
