"""Build a bundle once, then start workers from it without a warm-up.

A worker needs neither the checkpoint nor a compiler, only the same kind of machine and the same
versions of torch, Python and hotplate. Writes worker-0.png and so on.

    python examples/build_once.py build sdxl-bundle/
    python examples/build_once.py work sdxl-bundle/ "a red fox" "a snowy owl"

`hotplate build` does the first half for any family, and covers image-to-image too.
"""

import argparse

import torch
from diffusers import StableDiffusionXLPipeline

import hotplate


def build(args):
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    pipe = hotplate.accelerate(StableDiffusionXLPipeline.from_pretrained(args.model, dtype=dtype))
    for batch in (1, 2):  # after these two calls, other usual batches and sizes compile nothing
        pipe(["a red fox"] * batch, num_inference_steps=2)
    hotplate.save(pipe, args.bundle)
    return pipe


def work(args):
    # Programs are native code, so those that another machine or user saved need permission to run.
    pipe = hotplate.load(args.bundle, trust_programs=True)
    generator = torch.Generator().manual_seed(0)
    images = pipe(args.prompts, num_inference_steps=args.steps, generator=generator).images
    for index, image in enumerate(images):
        image.save(f"worker-{index}.png")
    return pipe


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
commands = parser.add_subparsers(dest="command", required=True)
builder = commands.add_parser("build")
builder.add_argument("bundle", help="the folder to write")
builder.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
worker = commands.add_parser("work")
worker.add_argument("bundle", help="the folder that build wrote")
worker.add_argument("prompts", nargs="+")
worker.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

pipe = build(args) if args.command == "build" else work(args)
print(hotplate.report(pipe))
