"""ncnn on a CPU, through its converter pnnx."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import pnnx
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hotplate.errors import HotplateError

_GRAPH, _WEIGHTS, _EXAMPLE = "model.ncnn.param", "model.ncnn.bin", "model_ncnn.py"
# The key of a layer's output shapes in a .param file, as an array: its length, the rank, the sizes.
_SHAPE_HINT = "-23330=4,3,{width},{height},{channels}"


def convert(module: nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> None:
    with _SeparateAttention():
        traced = torch.jit.trace(module, inputs, check_trace=False)
    traced.save(folder / "model.pt")
    for weight in module.parameters():  # pnnx holds several copies of its own
        weight.data = weight.new_empty(0)
    names = [f"input{index}.npy" for index in range(len(inputs))]
    for name, tensor in zip(names, inputs, strict=True):
        np.save(folder / name, tensor.numpy())
    command = [pnnx.EXEC_PATH, "model.pt", f"input={','.join(names)}", "fp16=0"]
    command += [f"{unused}={os.devnull}" for unused in ("pnnxbin", "pnnxonnx")]
    status = subprocess.run(command, cwd=folder, check=False).returncode
    (folder / "model.pt").unlink()
    if status or not (folder / _GRAPH).exists():
        raise HotplateError(f"pnnx cannot convert it (status {status}); see workers.log")
    graph = folder / _GRAPH
    graph.write_text(with_shapes(graph.read_text(), (folder / "model.pnnx.param").read_text()))


class _SeparateAttention(TorchFunctionMode):
    """Keeps pnnx from fusing attention with its projections, by a clamp that changes nothing.

    ncnn's SDPA layer is faster than the MultiHeadAttention layer that they would become.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **kwargs or {})
        if func is functional.scaled_dot_product_attention:
            return output.clamp(min=torch.finfo(torch.bfloat16).min)
        return output


def with_shapes(graph: str, pnnx_graph: str) -> str:
    """Give each convolution its output's shape, by which ncnn chooses Winograd's tile.

    ncnnoptimize does that, but no wheel has it. Both graphs list convolutions in the same order.
    """
    found = r"^(?:nn\.Conv2d|F\.conv2d) .*=\(\d+,(\d+),(\d+),(\d+)\)\w+$"
    shapes = re.findall(found, pnnx_graph, flags=re.MULTILINE)
    lines = graph.splitlines()
    kinds = ("Convolution ", "ConvolutionDepthWise ")
    places = [place for place, line in enumerate(lines) if line.startswith(kinds)]
    if len(places) != len(shapes):
        raise HotplateError(
            f"pnnx made {len(places)} convolutions of {len(shapes)}, so their shapes are unknown "
            "and ncnn would not run at its best; leave it out of --contenders"
        )
    for place, (channels, height, width) in zip(places, shapes, strict=True):
        lines[place] += " " + _SHAPE_HINT.format(width=width, height=height, channels=channels)
    return "\n".join(lines) + "\n"


class NcnnModel:
    """The loaded net. Streams are Python threads, each with an extractor of its own."""

    def __init__(self, folder: Path, dtype: torch.dtype, streams: int, threads: int) -> None:
        self._net = ncnn.Net()
        options = self._net.opt
        options.num_threads, options.use_vulkan_compute = threads // streams, False
        # These are on by default, and take effect on processors with fp16 arithmetic.
        is_half = dtype == torch.float16 and bool(ncnn.cpu_support_arm_asimdhp())
        options.use_fp16_storage = options.use_fp16_packed = options.use_fp16_arithmetic = is_half
        options.use_bf16_storage = dtype == torch.bfloat16
        self.dtype = dtype if is_half or options.use_bf16_storage else torch.float32
        graph, weights = str(folder / _GRAPH), str(folder / _WEIGHTS)
        if self._net.load_param(graph) or self._net.load_model(weights):
            raise HotplateError("ncnn lacks one of its operations; see workers.log")
        # Only pnnx's example says which axis of each input, and of the output, is the batch.
        axes = re.findall(r"batch_index=(\d+)", (folder / _EXAMPLE).read_text())
        *self._input_axes, self._output_axis = map(int, axes)
        self._streams = ThreadPoolExecutor(streams)

    def run(self, parts: Sequence[list[NDArray[Any]]]) -> list[NDArray[Any]]:
        """Return the output of each stream's inputs."""
        if len(parts) == 1:
            return [self._extract(parts[0])]
        return list(self._streams.map(self._extract, parts))

    def _extract(self, inputs: list[NDArray[Any]]) -> NDArray[Any]:
        with self._net.create_extractor() as extractor:
            for index, (array, axis) in enumerate(zip(inputs, self._input_axes, strict=True)):
                array = array.astype(np.int32) if array.dtype == np.int64 else array
                # A clone, since its layers work in place.
                extractor.input(f"in{index}", ncnn.Mat(array, batch_index=axis).clone())
            status, output = extractor.extract("out0")
            if status:
                raise HotplateError(f"ncnn cannot run it (status {status}); see workers.log")
            return output.numpy(batch_index=self._output_axis).copy()


load = NcnnModel
