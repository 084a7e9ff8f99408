"""Calling a pipeline of any family, for the commands, the server and the benchmarks.

`arguments` turns a request into a call's keyword arguments, and is the only place that does.
"""

from hotplate.hf.calling.arguments import (
    GenerationRequest,
    RequestError,
    Wording,
    batch_arguments,
    batch_key,
    call_arguments,
    can_batch,
)
from hotplate.hf.calling.pipelines import (
    Task,
    defaults_of,
    denoiser_name,
    makes_video,
    takes,
    task_pipelines,
)
from hotplate.hf.calling.prompts import dropped_text
from hotplate.hf.calling.running import (
    explaining_refusals,
    flagged_images,
    run_to_first_step,
    step_callback,
    to_uint8,
)

__all__ = [
    "GenerationRequest",
    "RequestError",
    "Task",
    "Wording",
    "batch_arguments",
    "batch_key",
    "call_arguments",
    "can_batch",
    "defaults_of",
    "denoiser_name",
    "dropped_text",
    "explaining_refusals",
    "flagged_images",
    "makes_video",
    "run_to_first_step",
    "step_callback",
    "takes",
    "task_pipelines",
    "to_uint8",
]
