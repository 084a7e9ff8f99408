"""An H100 on paper: full-size blocks through real tracing and Inductor's CUDA code generation.

Tensors are fake and no kernel runs, so a CPU build of torch will do. This changes torch for the
whole process. Run it as `python tests/paper_gpu.py "flux single/bf16" resnet/fp8/max`: it prints
each case's launches as JSON. Their bytes are for a batch of 2, at which a batch of 1 is traced.
"""

import ctypes
import functools
import json
import sys
import tempfile
import types
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from diffusers.models import attention, resnet, upsampling
from diffusers.models.transformers import transformer_flux, transformer_qwenimage
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from hotplate.cli import smoke
from hotplate.programs.block import BlockRunner
from hotplate.programs.guards import Guards, size_guards
from hotplate.programs.rewrites.cuda import attention_choice
from hotplate.programs.shadow import fake_mode_lock, weight_tables
from hotplate.programs.trace import trace
from hotplate.quantize.formats import scheme_for
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.torch_private import compiler

GPU = torch.device("cuda", 0)
ON_THE_GPU = {"dtype": torch.bfloat16, "device": GPU}
FAKES = FakeTensorMode()
ATEN = torch.library.Library("aten", "IMPL")
SIZES = [(1, 128, 128), (2, 128, 128), (3, 104, 152)]  # a program is built for the first
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)

# The card


def answer(value):
    return lambda *args, **kwargs: value


def install_card():
    # Operations look up a guard for their device, and a CPU build has none for CUDA.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]  # the CPU's does nothing

    shared = {"get_device_properties": H100, "current_device": 0, "is_bf16_supported": True}
    shared |= {"set_device": None, "synchronize": None}
    cuda = {"_lazy_init": None, "get_device_capability": (9, 0), "get_device_name": H100.name}
    cuda |= {"_exchange_device": 0, "_maybe_exchange_device": 0}
    interface = {"is_available": True, "get_compute_capability": 90, "get_raw_stream": 0}
    interface |= {"exchange_device": 0, "maybe_exchange_device": 0}
    for name, value in (shared | cuda).items():
        setattr(torch.cuda, name, answer(value))
    for name, value in (shared | interface).items():
        setattr(CudaInterface, name, staticmethod(answer(value)))
    CudaInterface.Worker.get_device_properties = staticmethod(answer(H100))
    torch._C._cuda_getCurrentRawStream = answer(0)

    has_triton.cache_clear()
    triton_helpers.set_driver_to_gpu = answer(None)
    driver = types.SimpleNamespace(
        get_current_target=answer(GPUTarget("cuda", 90, 32)),
        get_current_device=answer(0),
        get_active_torch_device=answer(GPU),
        get_benchmarker=answer(None),
    )
    triton.runtime.driver.set_active(driver)


def install_libraries():
    """The choices that cuDNN's part of torch would make."""
    torch._C._select_conv_backend = answer(torch._C._ConvBackend.Cudnn)
    torch._C._conv_determine_backend_memory_format = convolution_layout
    ATEN.impl("scaled_dot_product_attention", fused_attention, "AutogradCUDA")


def convolution_layout(x, weight, backend):
    layouts = map(torch._prims_common.suggest_memory_format, (x, weight))
    return torch.channels_last if torch.channels_last in layouts else torch.contiguous_format


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    kind = "cudnn" if query.shape[-1] <= 256 else "efficient"
    kernel = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    scale = options.get("scale")
    return kernel(query, key, value, attn_mask, False, dropout_p, is_causal, scale=scale)[0]


class Generated(BaseException):
    """Ends a build once its code is written, where it would begin to run kernels."""


def stop_before_tuning(wrapper):
    raise Generated([launch for node in V.graph.scheduler.nodes for launch in launches(node)])


def remove_timing():
    PythonWrapperCodegen.generate_and_run_autotune_block = stop_before_tuning
    attention_choice.fastest_kernel = answer(None)
    config.joint_graph_constant_folding = False  # it computes on the device
    config.use_static_cuda_launcher = False
    config.force_disable_caches = True


# What a program launches

# What is left of a kernel that only moves values: choosing among tensors, as a concatenation does.
_MOVES = {
    "load",
    "store",
    "masked",
    "where",
    "index_expr",
    "constant",
    "lt",
    "ge",
    "and_",
    "output",
}


def launches(node):
    traffic = node.get_read_write_buffers_sizes()
    if node.is_extern():
        if not isinstance(node.node, ir.MultiOutput):
            is_ours = isinstance(node.node, ir.UserDefinedTritonKernel)
            name = node.node.get_kernel_and_metadata()[0].__name__ if is_ours else _library(node)
            yield {"kind": "ours" if is_ours else "library", "name": name, "bytes": traffic}
    elif not isinstance(node, NopKernelSchedulerNode):
        parts = node.get_nodes()
        operations = {name for part in parts for name in part._body.op_counts}
        touched = node.read_writes.reads_and_writes()
        if len({V.graph.get_dtype(each.name) for each in touched}) == 1:
            operations.discard("to_dtype")  # 16 bits are widened as they are loaded
        kind = "fused" if operations - _MOVES else "copy" if "load" in operations else "fill"
        origins = {_short(each.target) for part in parts for each in part.node.get_origins()}
        yield {"kind": kind, "name": " ".join(sorted(origins)), "bytes": traffic}


def _library(node):
    return _short(node.node.op_overload or node.node.python_kernel_name)


def _short(target):
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target))


# Blocks, and their arguments at a batch, and a size of the latents that is (128, 128) for 1024x1024


def flux(new, batch, height, width):
    image, text = height * width // 4, 4 * width
    tables = tuple(new(image + text, 128).float() for _ in range(2))
    return new(batch, image, 3072), new(batch, text, 3072), new(batch, 3072), tables


def qwen(new, batch, height, width):
    image, text = height * width // 4, width - 8
    turns = tuple(torch.view_as_complex(new(n, 64, 2).float()) for n in (image, text))
    return new(batch, image, 3072), new(batch, text, 3072), None, new(batch, 3072), turns


def tokens(new, batch, height, width):
    return new(batch, height * width // 16, 1280), None, new(batch, 77, 2048)


def features(channels, stride, *embeddings):
    def arguments(new, batch, height, width):
        pixels = new(batch, height // stride, width // stride, channels)
        return pixels.movedim(-1, 1), *(new(batch, size) for size in embeddings)

    return arguments


part = functools.partial
Resnet = part(resnet.ResnetBlock2D, temb_channels=1280)
VaeAttention = part(attention.Attention, heads=1, norm_num_groups=32)
BLOCKS = {
    "flux double": (part(transformer_flux.FluxTransformerBlock, 3072, 24, 128), flux),
    "flux single": (part(transformer_flux.FluxSingleTransformerBlock, 3072, 24, 128), flux),
    "qwen": (part(transformer_qwenimage.QwenImageTransformerBlock, 3072, 24, 128), qwen),
    "resnet": (part(Resnet, in_channels=1280), features(1280, 4, 1280)),
    "resnet with shortcut": (
        part(Resnet, in_channels=960, out_channels=320),
        features(960, 1, 1280),
    ),
    "smoke test": (part(smoke._Block, 1024), features(1024, 8)),
    "unet attention": (
        part(attention.BasicTransformerBlock, 1280, 20, 64, cross_attention_dim=2048),
        tokens,
    ),
    "vae attention": (
        part(VaeAttention, 512, dim_head=512, bias=True, residual_connection=True),
        features(512, 1),
    ),
    "upsampler": (part(upsampling.Upsample2D, 640, use_conv=True), features(640, 2)),
}


def block_of(name, format):
    """With weights as a device's copies have them: channels last, and quantized where that pays."""
    with torch.device("meta"):
        block = BLOCKS[name][0]().to(memory_format=torch.channels_last).eval()
    for layer in block.modules():
        for slot, meta in list(layer.named_parameters(recurse=False)):
            with FAKES:
                weight = torch.empty_strided(meta.shape, meta.stride(), **ON_THE_GPU)
                if format != "bf16" and weight.ndim > 1:
                    weight = QuantizedWeight.of(weight, scheme_for(format, GPU, weight.shape), 1.0)
            layer._parameters[slot] = weight
    return block


def call_of(name, block, *sizes):
    with FAKES:
        args = BLOCKS[name][1](lambda *shape: torch.empty(shape, **ON_THE_GPU), *sizes)
    runner = BlockRunner(block, GPU, channels_last=True)
    return runner.call(runner.describe(weight_tables(block), args, {}, ())[0])


def generated(name, format, mode="default"):
    """`mode` may be "max", for every rewrite, or "bare", for Inductor's own settings."""
    block = block_of(name, format)
    calls = [call_of(name, block, *sizes) for sizes in SIZES]
    with fake_mode_lock():
        traced = trace(block, calls[0], autotune=mode == "max")
    job = traced.candidates[-1].job if mode == "max" else traced.job
    graph, sizes, inputs = job.lowered()
    options = answer({}) if mode == "bare" else compiler.gpu_options
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            patch.object(compiler, "gpu_options", options),
        ):
            compiler.compile_program(graph, inputs, Path(scratch), {})
    except Generated as done:
        guards = Guards({}, [*traced.guards.sizes, *size_guards(sizes)])
        accepted = [guards.accept_sizes(call.sizes) for call in calls]
        return {"launches": done.args[0], "accepts": accepted}
    raise AssertionError("no kernel was generated")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    compiler.import_compiler()
    install_card()
    install_libraries()
    remove_timing()
    print(json.dumps({case: generated(*case.split("/")) for case in sys.argv[1:]}, indent=1))
