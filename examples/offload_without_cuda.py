"""Offload SDXL on a device that is not CUDA, and call it twice.

You name the device once, and every call uses it. Only the running model is on the device, and
nothing stays there between calls. On an accelerator other than CUDA the blocks run eagerly, and a
warning says so. Writes offload-0.png and offload-1.png.

    python examples/offload_without_cuda.py xpu
"""

import argparse

import torch
from diffusers import StableDiffusionXLPipeline

import hotplate

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("device", type=str.lower, help="as torch names it, such as xpu, xpu:1 or mps")
parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dtype = torch.float32 if args.device == "cpu" else torch.float16  # not every device has bf16
pipe = StableDiffusionXLPipeline.from_pretrained(args.model, dtype=dtype)
hotplate.accelerate(pipe, device=args.device)
pipe.enable_model_cpu_offload()  # or enable_sequential_cpu_offload(), for a few blocks at a time

for call in range(2):
    generator = torch.Generator().manual_seed(call)
    image = pipe("a red fox", num_inference_steps=args.steps, generator=generator).images[0]
    image.save(f"offload-{call}.png")
print(hotplate.report(pipe))
