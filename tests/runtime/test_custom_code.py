"""Custom code reads its settings in any way it likes, and a change always takes effect."""

import argparse
import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import os
import re
import sys
import threading
import types

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
import torch.nn.functional as F
import transformers
from diffusers.models import attention_dispatch
from helpers import (
    Layer,
    Stack,
    assert_same_output,
    assert_takes_effect,
    model_pair,
    pipelines,
    rows,
)
from torch import nn

import hotplate
from hotplate.programs import program_cache
from hotplate.programs.scan import Scan, is_opaque
from hotplate.programs.state import State
from hotplate.programs.variants import MAX_VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")

# What sets things up; how the gain is read; how it becomes 3.
FOLLOWED = {
    "module": ("import settings", "settings.gain", "settings.gain = 3"),
    "local import": ("", "import settings; return settings.gain", "settings.gain = 3"),
    "local from": ("", "from settings import gain; return gain", "settings.gain = 3"),
    "new global": (
        "",
        "try: return gain\n    except NameError: return 1",
        "gain = 3",
    ),
    "builtins": ("builtins.gain = 1", "gain", "builtins.gain = 3"),
    "library's module": ("torch.gain = 1", "torch.gain", "torch.gain = 3"),
    "library's class": ("nn.Module.gain = [1]", "nn.Module.gain[0]", "nn.Module.gain[0] = 3"),
    "class": ("class S: gain = 1", "S.gain", "S.gain = 3"),
    "new member": ("class S: pass\ns = S()", "getattr(s, 'gain', 1)", "S.gain = 3"),
    "renamed": ("class S: pass\ns = S(); s.a = 3", "getattr(s, 'b', 1)", "del s.a; s.b = 3"),
    "metaclass": ("class M(type): gain = 1\nclass S(metaclass=M): pass", "S.gain", "M.gain = 3"),
    "constructor": (
        "g = [1]\nclass S:\n def __init__(self): self.gain = g[0]",
        "S().gain",
        "g[0] = 3",
    ),
    "own class": (
        "g = [1]\nclass S:\n def __init__(self): self.gain = g[0]\ns = S()",
        "type(s)().gain",
        "g[0] = 3",
    ),
    "operator": ("g = [1]\nclass S:\n def __neg__(self): return g[0]\ns = S()", "-s", "g[0] = 3"),
    "property": (
        "g = [1]\nclass S:\n gain = property(lambda self: g[0])\ns = S()",
        "s.gain",
        "g[0] = 3",
    ),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass S: gain: int = 1\ns = S()",
        "s.gain",
        "s.gain = 3",
    ),
    "dict subclass": ("class S(dict): pass\ns = S(); s.gain = 1", "s.gain", "s.gain = 3"),
    "str subclass": ("class S(str): pass\ns = S(); s.gain = 1", "s.gain", "s.gain = 3"),
    "namespace": ("s = argparse.Namespace(gain=1)", "s.gain", "s.gain = 3"),
    "named tuple": ("s = collections.namedtuple('S', 'g')([1])", "s.g[0]", "s.g[0] = 3"),
    "enum": ("S = enum.Enum('S', 'A'); S.A.gain = 1", "S.A.gain", "S.A.gain = 3"),
    "key": ("s = {'a': 3}", "s.get('b', 1)", "s['b'] = s.pop('a')"),
    "bound builtin": ("s = {'a': 1}; get = s.get", "get('a')", "s['a'] = 3"),
    "default": ("def f(gain=1): return gain", "f()", "f.__defaults__ = (3,)"),
    "attribute of a function": ("def f(): pass\nf.gain = 1", "f.gain", "f.gain = 3"),
    "reloaded": ("f = lambda: 1", "f()", "f.__code__ = (lambda: 3).__code__"),
    "decorated": ("g = [1]; f = torch.no_grad()(lambda: g[0])", "f()", "g[0] = 3"),
    "exec": ("s = {'g': 1}; f = eval('lambda: g', s)", "f()", "s['g'] = 3"),
    "numpy scalar": ("g = np.float32(1)", "float(g)", "g = np.float32(3)"),
    "twin closures": (
        "make = lambda s: lambda: s.g\nclass S: pass\na, b = S(), S(); a.g = b.g = 1\n"
        "f, h = make(a), make(b)",
        "f() * h()",
        "a.g = 3",
    ),
}
OPAQUE = {
    "getattr": ("import settings", "getattr(settings, 'gain', 1)", "settings.gain = 3"),
    "sys.modules": ("", "sys.modules['settings'].gain", "settings.gain = 3"),
    "__import__": ("", "__import__('settings').gain", "settings.gain = 3"),
    "globals": ("gain = 1", "globals()['gain']", "gain = 3"),
    "eval": ("gain = 1", "eval('gain')", "gain = 3"),
    "__globals__": ("gain = 1", "read.__globals__['gain']", "gain = 3"),
    "vars": ("class S: pass\ns = S()", "vars(s).get('gain', 1)", "s.gain = 3"),
    "environment": ("", "int(os.environ['GAIN'])", "os.environ['GAIN'] = '3'"),
    "path": ("file.write_text('1')", "int(file.read_text())", "file.write_text('3')"),
    "numpy file": (
        "n = str(file); np.savetxt(n, [1])",
        "float(np.loadtxt(n))",
        "np.savetxt(n, [3])",
    ),
    "torch file": ("n = str(file); torch.save(1, n)", "torch.load(n)", "torch.save(3, n)"),
    "seed": ("torch.manual_seed(1)", "torch.initial_seed()", "torch.manual_seed(3)"),
    "array": ("g = np.ones(1)", "float(g[0])", "g[0] = 3"),
    "tensor": ("g = torch.ones(())", "g", "g.fill_(3)"),
    "thread-local": ("class S(threading.local): gain = 1\ns = S()", "s.gain", "s.gain = 3"),
    "context": ("g = contextvars.ContextVar('g', default=1)", "g.get()", "g.set(3)"),
    "deque": ("g = collections.deque([1])", "g[0]", "g[0] = 3"),
    "log level": ("log = logging.Logger('', 1)", "log.level", "log.setLevel(3)"),
    "cache": ("g = 1; f = functools.cache(lambda: g)", "f()", "f(); g = 3; f.cache_clear()"),
    "proxy": (
        "class S:\n __slots__ = ('gain', 'unset')\n def __getattr__(self, name): raise KeyError\n"
        "s = S(); s.gain = 1",
        "s.gain",
        "s.gain = 3",
    ),
    "list in itself": ("g = [1]; g.append(g)", "g[0]", "g[0] = 3"),
}


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Runs a user's script that defines `read`, and returns its globals."""
    settings = types.ModuleType("settings")
    settings.gain = 1
    monkeypatch.setitem(sys.modules, "settings", settings)
    monkeypatch.setenv("GAIN", "1")
    modules = (argparse, builtins, collections, contextvars, dataclasses, enum, functools)
    modules += (itertools, logging, os, sys, threading, torch, settings)
    space = {module.__name__: module for module in modules}
    space |= {"__name__": __name__, "np": np, "nn": nn, "file": tmp_path / "gain"}

    def run(setup, read):
        body = read if "return" in read else f"return {read}"
        exec(compile(f"{setup}\ndef read():\n    {body}", "script", "exec"), space)
        return space

    with torch.random.fork_rng(devices=[]):
        yield run
    for owner in (builtins, torch, nn.Module):
        if "gain" in vars(owner):
            delattr(owner, "gain")


def reading(read, where):
    """A model that multiplies by `read()` in its blocks, or around them."""

    class Block(Layer):
        def forward(self, x):
            return super().forward(x) * read()

    class Model(Stack):
        def forward(self, x):
            return super().forward(x) * read()

    return Stack(Block, depth=2) if where == "block" else Model(depth=2)


@pytest.mark.parametrize(
    ("where", "device"),
    [
        ("block", "cpu"),
        ("model", "cpu"),
        pytest.param("model", standin.DEVICE, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("way", FOLLOWED | OPAQUE)
def test_a_setting_is_followed_or_runs_as_it_is(way, where, device, script):
    setup, read, change = (FOLLOWED | OPAQUE)[way]
    space = script(setup, read)
    plain, model = model_pair(reading(space["read"], where), device=device)
    for _ in range(6):  # long enough for a graph to be captured, and trusted
        before = assert_same_output(plain, model)
    exec(change, space)
    assert not torch.equal(assert_same_output(plain, model), before)
    report = hotplate.report(model)
    if where == "block":
        assert len(report.eager_blocks) == (2 if way in OPAQUE else 0)
    else:
        assert any("runs without" in note for note in report.notes) == (way in OPAQUE)


def test_a_new_process_does_not_load_the_program_of_other_settings(script):
    space = script(*FOLLOWED["local import"][:2])
    assert_same_output(*model_pair(reading(space["read"], "block")))
    program_cache.program_cache_for.cache_clear()
    space["settings"].gain = 3
    assert_same_output(*model_pair(reading(space["read"], "block")))


def test_a_sweep_of_a_global_stops_building(script, tmp_path):
    space = script("gain = 0", "gain")
    plain, model = model_pair(reading(space["read"], "block"), cache_dir=tmp_path / "cache")
    for space["gain"] in range(2, 12):
        assert_same_output(plain, model)
    assert hotplate.report(model).programs_built == MAX_VARIANTS


@pytest.mark.parametrize("where", ["block", "model"])
@pytest.mark.parametrize(
    ("setup", "read"),
    [
        ("c = itertools.count(1)", "next(c)"),
        ("n = 0", "global n; n += 1; return n"),
        ("seen = []", "seen.append(1); return len(seen)"),
        ("import random; random.seed(0)", "random.random()"),
        ("torch.manual_seed(0)", "torch.rand(())"),
        ("g = torch.Generator().manual_seed(0)", "torch.rand((), generator=g)"),
        ("n = torch.zeros(())", "n.add_(1)"),
    ],
)
def test_code_with_effects_runs_exactly_as_often(setup, read, where, script, tmp_path):
    outputs = []
    for prepare in (lambda m: m, lambda m: hotplate.accelerate(m, cache_dir=tmp_path / "cache")):
        model = prepare(reading(script(setup, read)["read"], where))
        outputs.append([model(rows()) for _ in range(7)])
    torch.testing.assert_close(outputs[1], outputs[0])


@pytest.mark.parametrize(
    ("read", "eager_at_first"),
    [
        ("{'n7': 3}.get(f'n{x.shape[1]}', 1)", 0),
        ("3 if isinstance(n := x.size(1), int) and n == 7 else 1", 0),
        ("try: return {7: 3}[x.shape[1]]\n    except: return 1", 2),
        ("try: return 3 if x.max() > 20 else 1\n    except (OSError, Exception): return 1", 2),
        ("try: return int(x.max() > 20) + 1\n    except OSError: pass\n    except: return 1", 2),
    ],
)
def test_code_that_takes_another_path_in_a_trace(read, eager_at_first):
    space = {"__name__": __name__}
    exec(f"def gain(x):\n    {read if 'return' in read else f'return {read}'}", space)
    gain = space["gain"]

    class Block(Layer):
        def forward(self, x):
            return super().forward(x) * gain(x)

    plain, model = model_pair(Stack(Block, depth=2))
    assert_same_output(plain, model)
    assert len(hotplate.report(model).eager_blocks) == eager_at_first
    assert_same_output(plain, model, 100 * rows(2, 7, 16))
    assert len(hotplate.report(model).eager_blocks) == 2


def test_methods_and_attributes_that_no_code_names_cost_nothing():
    class Loading(Layer):
        def __init__(self, width):
            super().__init__(width)
            self.options = Options()

        def restore(self, file):
            self.load_state_dict(torch.load(file))

    class Options:
        def __getitem__(self, name):
            return os.environ[name]

    plain, model = model_pair(Stack(Loading))
    assert_same_output(plain, model)
    assert hotplate.report(model).compiled_blocks == 3


def test_a_write_of_the_value_that_is_there_already_is_not_lost():
    class Marking(Layer):
        def forward(self, x):
            self.has_run = True
            return super().forward(x)

    model = hotplate.accelerate(Stack(Marking))
    for flag in (True, False):
        for layer in model.layers:
            layer.has_run = flag
        model(rows())
        assert all(layer.has_run for layer in model.layers)


def test_a_function_that_leads_back_to_its_block():
    class Calling(Layer):
        def forward(self, x):
            return self.helpers[0](x)

    def build():
        model = Stack(Calling)
        for layer in model.layers:
            layer.helpers = [functools.partial(Layer.forward, layer)]
        return model

    assert_same_output(build(), hotplate.accelerate(build()))


def test_an_attribute_that_a_hook_puts_on_a_tensor():
    class Asking(Layer):
        def forward(self, x):
            return super().forward(x) * getattr(x, "gain", 1)

    def tag(model):
        model.layers[1].register_forward_pre_hook(lambda _, args: setattr(args[0], "gain", 3))

    assert_takes_effect(tag, *model_pair(Stack(Asking)), assert_same_output)


class Activated(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(super().forward(x)).tanh()


class Halving:
    def __get__(self, instance, owner):
        return lambda x: x / 2


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (F, "silu", lambda x, inplace: F.gelu(x)),
        (F, "silu", F.relu),
        (F, "silu", torch.no_grad()(lambda x, inplace: -x)),
        (nn.SiLU, "forward", torch.sin),
        (nn.SiLU, "forward", Halving()),
        (nn.SiLU, "__call__", lambda self, x: -x),
        (torch.Tensor, "tanh", lambda x: x.sin()),
        (torch.Tensor, "tanh", torch.Tensor.sin),
    ],
)
def test_patches_to_torch(owner, name, replacement, monkeypatch):
    plain, model = model_pair(Stack(Activated))
    for _ in range(6):
        before = assert_same_output(plain, model)
    inherited = name not in vars(owner)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        assert not torch.equal(assert_same_output(plain, model), before)
    if inherited and name in vars(owner):
        delattr(owner, name)
    assert torch.equal(assert_same_output(plain, model), before)


def test_what_libraries_add_to_torchs_classes_changes_no_key(monkeypatch):
    block = Layer(4)
    tiny.pipeline("flux")  # transformers has added a method by now
    with_them = State(block).code
    monkeypatch.delattr(nn.Module, "smart_apply", raising=False)
    monkeypatch.setattr(nn.Module, "is_tagged", False, raising=False)
    assert State(block).code == with_them


def test_a_models_config():
    plain, pipe = pipelines("sd15")
    change = lambda p: setattr(p.unet.config, "center_input_sample", True)  # noqa: E731
    assert_takes_effect(change, plain, pipe, steps=4)


@pytest.mark.slow
def test_the_settings_of_registered_attention_functions(monkeypatch):
    gain = [1.0]
    backends = attention_dispatch._AttentionBackendRegistry._backends
    native = backends["native"]
    sdpa = transformers.AttentionInterface._global_mapping["sdpa"]
    monkeypatch.setitem(backends, "native", lambda **k: gain[0] * native(**k))
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping,
        "sdpa",
        lambda *a, **k: (gain[0] * sdpa(*a, **k)[0], None),
    )
    assert_takes_effect(lambda _: gain.__setitem__(0, 3.0), *pipelines("flux"), steps=1)


def test_a_regular_expression_is_a_setting_like_any_other():
    scan, long = Scan(), "a" * 300
    patterns = [re.compile(long), re.compile(long + "b"), re.compile(long, re.IGNORECASE)]
    descriptions = {scan.describe(pattern, "") for pattern in patterns}
    assert len(descriptions) == 3 and not any(map(is_opaque, descriptions))


@pytest.mark.slow
def test_no_stock_model_has_anything_opaque_or_foreign():
    models = {}
    for name in dir(diffusers.models):
        cls = getattr(diffusers.models, name)
        if isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin):
            try:
                with torch.device("meta"):
                    models[name] = cls()
            except Exception:  # it has no default for some setting
                continue
    for family in tiny.FAMILIES:
        # With a dtype it is loaded from files, which leaves transformers' renaming rules on it.
        parts = tiny.pipeline(family, dtype=torch.bfloat16).components.items()
        models |= {f"{family}.{n}": m for n, m in parts if isinstance(m, nn.Module)}
    found = {}
    for name, model in models.items():
        state = State(model)
        found[name] = state.obstacle() or state.opaque_attribute() or state.scan.has_foreign_code
    assert len(models) > 100
    assert {name: why for name, why in found.items() if why} == {}
