"""Finding the pipeline whose method is calling a component."""

import inspect
from typing import Any

from diffusers import DiffusionPipeline


def calling_pipeline(*methods: str) -> tuple[Any, dict[str, Any]] | None:
    """The pipeline that is inside one of `methods` on this thread, and that method's variables.

    diffusers changes one component after another. `from_pipe` and the constructors make plain
    pipelines, which have no hook of ours, so only the stack tells the first component that others
    will follow.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in methods:
            variables = frame.f_locals
            if isinstance(pipe := variables.get("self"), DiffusionPipeline):
                return pipe, variables
    return None
