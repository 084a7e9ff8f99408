"""AOTInductor, and the operations that only its passes use."""

import importlib
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hotplate.torch_private.gpu_passes import gpu_options

_IS_BEFORE_2_13 = torch.__version__ < "2.13.dev0"
# Whether their host code runs on any CPU. Older releases always compile it with -march=native.
GPU_PROGRAMS_ARE_PORTABLE = not _IS_BEFORE_2_13

INDUCTOR_OPTIONS: dict[str, Any] = {
    "cpp.vec_isa_ok": True,
    # Otherwise the example's size and this process's thread count decide what is parallel.
    "cpp.dynamic_threads": True,
    # Loops are merged until they could feed this many, so a batch of 1 is shared out too.
    "cpp.threads": 23,
    "cpp.min_chunk_size": 1,
    "compile_threads": 1,
    # Padded or reordered outputs would not match what eager code returns.
    "comprehensive_padding": False,
}


class onednn:
    """The operations that Inductor's own CPU passes use. They exist only in builds with oneDNN."""

    convolution: Any = getattr(
        getattr(torch.ops.mkldnn, "_convolution_pointwise", None), "default", None
    )
    linear = getattr(getattr(torch.ops.mkldnn, "_linear_pointwise", None), "default", None)

    @staticmethod
    def add_convolution(*arguments: Any) -> None:
        torch.ops.mkldnn._convolution_pointwise_.binary(*arguments)

    @staticmethod
    def pack_convolution(weight: torch.Tensor, *geometry: Any) -> torch.Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry)

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if dtype == torch.bfloat16:
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return dtype == torch.float32


def compile_program(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], scratch: Path, more: Mapping[str, Any]
) -> list[Path]:
    """Return the files that `load_native` needs. `more` are further options of Inductor."""
    options = INDUCTOR_OPTIONS | {
        "aot_inductor.package": True,
        "aot_inductor.output_path": str(scratch),
        # The wrapper only calls kernels, and optimising it takes longer than all else.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.enable_line_tables": False,
        # They take 8 s and 282 MB to make, while every worker waits, and save a build 1.5 s.
        "aot_inductor.precompile_headers": False,
    }
    if any(tensor.is_cuda for tensor in inputs):
        options |= gpu_options(inputs)
        if GPU_PROGRAMS_ARE_PORTABLE:
            options |= {"cpp.march": "", "cpp.simdlen": 1}
    if _IS_BEFORE_2_13:
        del options["aot_inductor.enable_line_tables"]
    # From 2.13 on, a GPU kernel that Inductor remembers from an earlier build in this process is
    # not written again, and the program would name a file in that build's `scratch`.
    importlib.import_module("torch._inductor.utils").clear_caches()
    files = torch._inductor.aot_compile(graph, tuple(inputs), options={**options, **more})
    return [Path(str(name)) for name in files if not str(name).endswith(".cpp")]  # type: ignore[union-attr]


def import_compiler() -> None:
    """For build workers only, since this changes Inductor for the whole process."""
    importlib.import_module("torch._inductor.compile_fx")
    from torch._inductor import ir, lowering, mkldnn_ir

    if onednn.linear is not None:
        # Inductor's own lowerings insist on a weight that is a constant of the graph. It makes
        # the second kind itself, of a product and a sum.
        lowering.lowerings[onednn.linear] = lambda *args: ir.TensorBox.create(
            mkldnn_ir.LinearUnary.create(*args)
        )
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.binary] = lambda *args: (
            ir.TensorBox.create(mkldnn_ir.LinearBinary.create(*args))
        )
    _find_strides_quickly()
    if _IS_BEFORE_2_13:
        # A convolution that it fuses with a sum fails at some sizes. Drop this with torch 2.12.
        fusion: Any = importlib.import_module("torch._inductor.fx_passes.mkldnn_fusion")
        fusion._mkldnn_fusion_init = lambda: None


def _find_strides_quickly() -> None:
    """Leave out the terms of an index that cancel in a loop's stride.

    Inductor gives the whole index to `sympy.simplify`, which takes a third of its time for a CPU.
    """
    cpp: Any = importlib.import_module("torch._inductor.codegen.cpp")
    whole = cpp.stride_at_vec_range

    def stride(index: Any, variable: Any, vec_length: int | None = None) -> Any:
        if index.is_Add:
            index = index.func(*(term for term in index.args if term.has(variable)))
        return whole(index, variable, vec_length)

    cpp.stride_at_vec_range = stride


PROGRAM_FILES = Path("data", "aotinductor", "model")


def loading_folder(folder: Path) -> Path:
    """Where the native code of a program in `folder` is mapped from."""
    return Path(tempfile.gettempdir()) if _IS_BEFORE_2_13 else folder


def load_native(folder: Path, device: torch.device) -> Callable[[list[Any]], list[Any]]:
    """Load native code. The function that is returned empties the list that it is given."""
    # The public loader takes a second, imports the compiler, and unpacks into the temp folder.
    index = -1 if device.index is None else device.index
    load = torch._C._aoti.AOTIModelPackageLoader
    if not _IS_BEFORE_2_13:
        return load(str(folder), "model", True, 1, index).boxed_run
    # Older loaders take only an archive (pytorch/pytorch#172436). Drop this with torch 2.12.
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for member in (folder / PROGRAM_FILES).iterdir():
                name = "program" / member.relative_to(folder)
                archive.write(member, name)
                if member.suffix == ".so":  # they find the metadata by the source's name
                    archive.writestr(name.with_suffix(".cpp").as_posix(), "")
        file.flush()
        return load(file.name, "model", True, 1, index).boxed_run
