import gc
import logging
import os
import weakref

import background
import interpreter
import pytest
import standin
import torch
from hypothesis import settings

from hotplate.programs import program_cache, shared_kernel
from hotplate.residency import backends, manager
from hotplate.runtime.activations import estimates

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
logging.getLogger("torch.__trace").disabled = True  # pytest would capture every fake tensor
# Tiny models gain nothing from threads, and lose much when another process wants a core.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_gpu_smoke.py")  # the first to use a GPU
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if (quick := item.get_closest_marker("quick")) and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch and diffusers


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """Tests share programs. HOTPLATE_TEST_CACHE keeps them from one run to the next."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = os.environ.get("HOTPLATE_TEST_CACHE") or run / "caches"
    return {kind: f"{folder}/{kind}" for kind in ("native", "interpreted")}


@pytest.fixture(scope="session", autouse=True)
def _config_folder(tmp_path_factory):
    """Saving a bundle makes a signing key there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch, caches):
    """A process that has accelerated nothing yet, and that runs Inductor only where marked."""
    native = any(request.node.get_closest_marker(mark) for mark in ("native", "gpu"))
    monkeypatch.setenv("HOTPLATE_CACHE", caches["native" if native else "interpreted"])
    if not native:
        monkeypatch.setattr(program_cache, "CompilePool", interpreter.CompilePool)
        monkeypatch.setattr(program_cache, "load_program", interpreter.load_program)
        monkeypatch.setattr("hotplate.runtime.background.HelperProcess", background.HelperProcess)
        monkeypatch.setattr(standin.Streaming, "compiles", True)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("hotplate.api.best_device", lambda: torch.device("cpu"))
    monkeypatch.setitem(backends.BACKENDS, standin.TYPE, standin.Streaming)
    monkeypatch.setattr(manager, "_managers", {})
    monkeypatch.setattr("hotplate.runtime.background._all", weakref.WeakValueDictionary())
    monkeypatch.setattr(estimates, "_known", {})
    program_cache.program_cache_for.cache_clear()
    shared_kernel.unload_all()
    standin.reset()
    yield
    if request.node.path.name != "test_standin.py":
        assert [fault for model in standin.models for fault in model.faults] == []
