"""OpenVINO's CPU plugin, with its telemetry shut out."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def _import_without_telemetry() -> Any:
    """Make its telemetry package look absent, so that OpenVINO uses a stub that sends nothing.

    A plain `pip install openvino` brings that package, and the import alone then reports an event.
    Only a worker imports this module, so no user's process is changed.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


openvino = _import_without_telemetry()


def convert(module: nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> None:
    shapes = [list(tensor.shape) for tensor in inputs]
    graph = openvino.convert_model(module, example_input=inputs, input=shapes)
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


class OpenVinoModel:
    """The compiled model, with a request for each stream."""

    def __init__(self, folder: Path, dtype: torch.dtype, streams: int, threads: int) -> None:
        config = {
            "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": threads,
            # Left alone, it computes a float32 model in bf16 wherever the processor can.
            "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
            "CACHE_DIR": str(folder / "compiled"),
        }
        compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", config)
        used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.dtype = {name: kind for kind, name in _PRECISIONS.items()}[used]
        self._requests = [compiled.create_infer_request() for _ in range(streams)]

    def run(self, parts: Sequence[list[NDArray[Any]]]) -> list[NDArray[Any]]:
        """Return the output of each stream's inputs. The next run overwrites it."""
        if len(parts) == 1:  # on this thread, with no hand-over
            return [self._requests[0].infer(parts[0], share_inputs=True, share_outputs=True)[0]]
        for request, inputs in zip(self._requests, parts, strict=True):
            request.start_async(inputs, share_inputs=True)
        for request in self._requests:
            request.wait()
        return [request.get_output_tensor().data for request in self._requests]


load = OpenVinoModel
