"""Old names, until the benchmarks import `hotplate.loading` and `hotplate.hf.calling`."""

from hotplate.hf.calling import call_arguments, denoiser_name, makes_video, run_to_first_step, takes
from hotplate.loading import load_pipeline

__all__ = [
    "call_arguments",
    "denoiser_name",
    "load_pipeline",
    "makes_video",
    "run_to_first_step",
    "takes",
]
