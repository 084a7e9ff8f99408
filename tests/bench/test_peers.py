import inspect
from collections import Counter

import tiny
import torch

from hotplate.bench import peers


def test_regional_compile_finds_blocks_that_the_model_does_not_list():
    blocks = peers.repeated_blocks(tiny.pipeline("sd3").transformer)
    assert Counter(type(block).__name__ for block in blocks) == {"JointTransformerBlock": 4}


def test_an_output_outlives_the_next_replay_of_a_cuda_graph(monkeypatch):
    def compile(forward, mode):
        graph_memory = torch.empty(2)
        return lambda x: (graph_memory.copy_(forward(x)),)

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: None)
    model = torch.nn.Identity()
    peers.torch_compile(model, "compile-whole", torch.device("cuda"))
    (first,), (second,) = model(torch.zeros(2)), model(torch.ones(2))
    assert (first.tolist(), second.tolist()) == ([0, 0], [1, 1])
    assert list(inspect.signature(model.forward).parameters) == ["input"]


def test_cache_dit_keeps_what_fits_and_streams_the_rest_evenly():
    sizes = dict.fromkeys("abcdef", 10)
    assert peers.spread(sizes, 30) == ["a", "c", "e"]
    assert peers.spread(sizes, 60) == []
    assert peers.spread(sizes, 9) == list(sizes)
