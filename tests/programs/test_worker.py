"""What a build process does around the compiler."""

import pytest
import torch

from hotplate.programs import worker
from hotplate.programs.job import Argument, CompileJob, Inputs


@pytest.fixture
def job():
    image = Argument(torch.float32, ("n[0]", 4, "n[2]", "n[3]"), channels_last=True)
    inputs = Inputs(torch.device("cpu"), [], [image], {"n[0]": 2, "n[2]": 1024, "n[3]": 600})
    return CompileJob.of(torch.fx.symbolic_trace(lambda x: [x + 1]), inputs)


def compile_within(monkeypatch, pixels):
    """Return the sides of each example that the compiler is given."""
    seen = []

    def compile_program(graph, inputs, scratch, options):
        seen.append([size.node.hint for size in inputs[0].shape[2:]])
        if seen[-1][0] * seen[-1][1] > pixels:
            raise RuntimeError("Failed to run autotuning code block: CUDA out of memory.")
        return []

    monkeypatch.setattr(worker, "compile_program", compile_program)
    monkeypatch.setattr(worker, "python_wrapper", lambda *_: "")  # as on a GPU, there is no script
    return seen


def test_a_build_that_runs_out_of_memory_takes_smaller_examples(job, monkeypatch, tmp_path):
    seen = compile_within(monkeypatch, 256 * 256)
    assert worker.build(job, tmp_path) == []
    assert seen == [[1024, 600], [512, 300], [256, 150]]


def test_a_build_that_never_fits_fails(job, monkeypatch, tmp_path):
    seen = compile_within(monkeypatch, 0)
    with pytest.raises(RuntimeError, match="out of memory"):
        worker.build(job, tmp_path)
    assert seen[-1] == [128, 150]
