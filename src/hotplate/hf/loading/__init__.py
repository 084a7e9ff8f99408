"""What the commands, the server and the benchmarks need to load and call any pipeline."""

from hotplate.hf.loading.calls import (
    call_arguments,
    explaining_refusals,
    flagged_images,
    run_to_first_step,
)
from hotplate.hf.loading.dtypes import default_dtype, require_dtype
from hotplate.hf.loading.loras import OwnLoras, load_lora
from hotplate.hf.loading.prompts import dropped_text
from hotplate.hf.loading.signatures import defaults_of, denoiser_name, makes_video, takes
from hotplate.hf.loading.sources import hide_progress_bars, load_pipeline

__all__ = [
    "OwnLoras",
    "call_arguments",
    "default_dtype",
    "defaults_of",
    "denoiser_name",
    "dropped_text",
    "explaining_refusals",
    "flagged_images",
    "hide_progress_bars",
    "load_lora",
    "load_pipeline",
    "makes_video",
    "require_dtype",
    "run_to_first_step",
    "takes",
]
