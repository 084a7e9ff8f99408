"""Qwen-Image with torchao's int8 weights, offloaded and compiled.

Even in int8 the transformer is larger than the budget, so some of its blocks are offloaded and
prefetched while others compute. Needs torchao, and RAM for about 40 GB of weights. Writes qwen.png.

    python examples/qwen_torchao.py --memory 12GiB
"""

import argparse

import torch
from diffusers import PipelineQuantizationConfig, QwenImagePipeline, TorchAoConfig
from torchao.quantization import Int8WeightOnlyConfig

import hotplate

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="Qwen/Qwen-Image", help="a Hub id or a folder")
parser.add_argument("--memory", default="12GiB", help="the device's budget")
parser.add_argument("--size", type=int, default=1024, help="a multiple of 16")
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

# By default torchao would also change torch.compile's settings for the whole process.
int8 = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
pipe = QwenImagePipeline.from_pretrained(
    args.model,
    dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32,
    quantization_config=PipelineQuantizationConfig(quant_mapping={"transformer": int8}),
)
# This replaces enable_group_offload and compile_repeated_blocks.
hotplate.accelerate(pipe, memory=args.memory)

prompt = 'a red fox that holds a sign saying "hello"'
image = pipe(
    prompt,
    negative_prompt=" ",  # without one, Qwen-Image ignores true_cfg_scale
    true_cfg_scale=4.0,
    height=args.size,
    width=args.size,
    num_inference_steps=args.steps,
    generator=torch.Generator().manual_seed(0),
).images[0]
image.save("qwen.png")
print(hotplate.report(pipe))
