"""What the commands, the server and the benchmarks need to load and call any pipeline."""

from hotplate.loading.calls import (
    call_arguments,
    denoiser_name,
    explaining_refusals,
    makes_video,
    run_to_first_step,
    takes,
)
from hotplate.loading.dtypes import default_dtype, require_dtype
from hotplate.loading.own_loras import OwnLoras
from hotplate.loading.sources import hide_progress_bars, load_pipeline

__all__ = [
    "OwnLoras",
    "call_arguments",
    "default_dtype",
    "denoiser_name",
    "explaining_refusals",
    "hide_progress_bars",
    "load_pipeline",
    "makes_video",
    "require_dtype",
    "run_to_first_step",
    "takes",
]
