"""A process that compiles graphs, one at a time, until its parent closes the pipe."""

import gc
import os
import pickle
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from hotplate.programs import loops, script
from hotplate.programs.failures import is_out_of_memory, reason_for
from hotplate.programs.guards import size_guards
from hotplate.programs.job import CompileJob
from hotplate.torch_private import (
    PROGRAM_FILES,
    compile_library,
    compile_program,
    import_compiler,
    python_wrapper,
)


def build(job: CompileJob, folder: Path) -> list[str]:
    """Write the program into `folder`. Return the guards that compiling has added."""
    # Compiling for a GPU runs each kernel on examples, in what the model and other builds leave.
    try:
        return _compile(job, folder)
    except RuntimeError as error:
        if not is_out_of_memory(error) or (smaller := job.smaller()) is None:
            raise
    finally:
        if job.inputs.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
    return build(smaller, folder)


def _compile(job: CompileJob, folder: Path) -> list[str]:
    if job.inputs.device.type == "cuda":
        torch.cuda.set_device(job.inputs.device)
    libraries: Any = torch.backends
    libraries.cudnn.enabled, libraries.mkldnn.enabled, deterministic = job.backends
    torch.use_deterministic_algorithms(deterministic)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if job.inputs.device.type == "cpu":
            try:
                return _compile_script(job, folder, Path(scratch))
            except script.NotAScript as error:
                print(f"compiling with AOTInductor, since {error}", file=sys.stderr)
        return _compile_natively(job, folder, Path(scratch))


def _compile_script(job: CompileJob, folder: Path, scratch: Path) -> list[str]:
    graph, sizes, inputs = job.lowered()
    text, source = loops.split(python_wrapper(graph, inputs, job.options))
    (file := scratch / "loops.cpp").write_text(source, "utf-8")
    script.write(folder, text, compile_library(file, job.options) if source else None)
    return size_guards(sizes)


def _compile_natively(job: CompileJob, folder: Path, scratch: Path) -> list[str]:
    graph, sizes, inputs = job.lowered()
    (folder / PROGRAM_FILES).mkdir(parents=True, exist_ok=True)
    for file in compile_program(graph, inputs, scratch, job.options):
        shutil.copy(file, folder / PROGRAM_FILES)
    return size_guards(sizes)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Compilers print, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_compiler()
    gc.freeze()
    gc.enable()
    while True:
        try:
            job, folder = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: list[str] | str
        try:
            reply = build(job, folder)
        except Exception as error:
            traceback.print_exc()
            reply = reason_for(error, "compiling")
        pickle.dump(reply, replies)
        replies.flush()
