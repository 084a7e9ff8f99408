"""Programs without Inductor: the traced graph itself, as strict about its inputs as native code.

Everything else is real: tracing, guards, keys, the store and its checksums.
"""

import functools
import pickle
from concurrent.futures import Future

import numpy as np
import torch

from hotplate.programs import operators, script
from hotplate.programs.shared_kernel import KernelJob
from hotplate.torch_private import PROGRAM_FILES
from hotplate.weights.layout import conform, dense_strides

FILE = PROGRAM_FILES / "graph.pickle"


class CompilePool:
    def __init__(self, device, cache):
        pass

    def expect(self, jobs, max_workers=None):
        pass

    def submit(self, job, folder):
        (folder / FILE).parent.mkdir(parents=True)
        (folder / FILE).write_bytes(pickle.dumps(job))
        done = Future()
        done.set_result([])
        return done

    def close(self):
        pass


def load_program(folder, device):
    return _program((folder / FILE).read_bytes(), device)


@functools.cache  # by contents, since making the graph would take half of most tests' time
def _program(pickled, device):
    job = pickle.loads(pickled)
    if isinstance(job, KernelJob):  # the kernel itself checks its inputs
        return torch.autocast("cpu", enabled=False)(lambda inputs: job.run_function(*inputs))
    graph, weights, arguments = job.graph(), job.inputs.weights, job.inputs.arguments
    for node in graph.graph.nodes:  # native code makes its tensors on the device it is loaded for
        if getattr(node.kwargs.get("device"), "type", None) == device.type:
            node.update_kwarg("device", device)
    graph.recompile()
    graph_program = job.script and script.function_of(job.script)

    # Our own operators take a weight in any of its forms, and nothing else reads it.
    checked = [
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder")[: len(weights)])
        if not all(operators.implementation_of(user.target) for user in node.users)
    ]

    def run(inputs):
        inputs = list(inputs)
        for position in checked:
            if inputs[position].is_mkldnn:
                inputs[position] = conform(inputs[position].to_dense(), weights[position].stride)
            tensor = inputs[position]
            assert (tensor.dtype, tensor.shape, tensor.stride()) == weights[position]
        assert all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in inputs)
        assert all(t.device == device and (t.is_mkldnn or t.data_ptr() % 16 == 0) for t in inputs)
        sizes = {}
        for tensor, argument in zip(inputs[len(weights) :], arguments, strict=True):
            assert tensor.dtype == argument.dtype
            assert tensor.stride() == dense_strides(tensor.shape, argument.channels_last)
            for size, expected in zip(tensor.shape, argument.shape, strict=True):
                assert size == (
                    sizes.setdefault(expected, size) if isinstance(expected, str) else expected
                )
        if graph_program:
            return graph_program(inputs)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return list(graph(*inputs))

    return run


def interpret_triton(monkeypatch):
    """Run kernels on the CPU, in a process that has imported Triton to compile them too."""
    import triton.language as tl
    from triton.runtime import JITFunction
    from triton.runtime import interpreter as triton_interpreter

    interpreted = functools.cache(triton_interpreter.InterpretedFunction)

    class Launcher:
        def __init__(self, kernel):
            self.kernel = interpreted(kernel.fn)

        def __getitem__(self, grid):
            return functools.partial(self.run, grid)

        def run(self, grid, *args, **kwargs):
            library = triton_interpreter._patch_lang(tl.sum.fn)  # for Triton's own functions
            try:
                with np.errstate(all="ignore"):
                    self.kernel[grid](*args, **kwargs)
            finally:
                library.restore()

    def convert(data, source, target, rounding):
        """Triton's own conversion truncates to bf16, and loses the carry when it rounds to fp8."""
        dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=dtypes[source.name])
        bits = values.to(dtypes[target.name]).view(torch.uint8).numpy()
        return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def call(function, *args, **kwargs):
        return interpreted(function.fn).rewrite()(*args, **kwargs)

    patch_tensor = triton_interpreter._patch_lang_tensor

    def patch_index(tensor, scope):
        """Triton 3.6 calls `int` on an array of one element, which numpy now refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(triton_interpreter, "_patch_lang_tensor", patch_index)
    monkeypatch.setattr(torch.library, "wrap_triton", Launcher)
    monkeypatch.setattr(triton_interpreter, "_convert_float", convert)
    monkeypatch.setattr(JITFunction, "__call__", call)
