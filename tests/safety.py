"""A tiny Stable Diffusion whose safety checker flags every image."""

import tiny
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker


def with_safety_checker(pipe):
    vision = {"image_size": 16, "patch_size": 8, "num_attention_heads": 2, **tiny.LAYERS}
    config = transformers.CLIPConfig(vision_config=vision, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config).eval()
    checker.concept_embeds_weights.data.fill_(-2)  # thresholds that every cosine passes
    extractor = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    return type(pipe).from_pipe(pipe, safety_checker=checker, feature_extractor=extractor)
