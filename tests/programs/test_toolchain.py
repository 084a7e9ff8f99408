import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hotplate import ToolchainError
from hotplate.programs import cuda_home, toolchain


def write_headers(folder: Path, version: int, *, crt: bool = False) -> Path:
    folder.mkdir(parents=True)
    (folder / "cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
    (folder / "cuda_runtime.h").write_text('#include "crt/host_config.h"\n#include <nv/target>\n')
    if crt:
        (folder / "crt").mkdir()
        (folder / "crt" / "host_config.h").write_text("")
    return folder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The packages of a machine with a driver and Triton, and no CUDA toolkit."""
    site = tmp_path / "site"
    write_headers(site / "triton/backends/nvidia/include", 99000, crt=True)
    driver = tmp_path / "libcuda.so.1"
    command = ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver]
    subprocess.run(command, input=b"int cuInit(unsigned flags) { return 7; }", check=True)
    include_folders = cuda_home._include_folders
    monkeypatch.setattr(cuda_home, "package_folders", lambda name: [*site.glob(name)])
    monkeypatch.setattr(cuda_home, "find_driver", lambda: driver)
    monkeypatch.setattr(
        cuda_home,
        "_include_folders",
        lambda: [folder for folder in include_folders() if folder.is_relative_to(tmp_path)],
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return site


def test_a_cpu_build_needs_only_the_compiler(tmp_path):
    assert toolchain.build_environment("cpu", tmp_path) == {}
    assert [(r.name, r.remedy) for r in toolchain.requirements("cpu")] == [("C++ compiler", None)]


@pytest.mark.parametrize(
    ("command", "fault"),
    [("no-such-compiler", "was not found"), ("false", "does not run"), ("", "was not found")],
)
def test_a_bad_cxx_is_named(command, fault, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(ToolchainError, match=f"CXX='{command}' {fault}.*unset it.*compile=False"):
        toolchain.build_environment("cpu", tmp_path)


def test_a_machine_without_a_compiler_is_told_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"\+\+ was not found.*install"):
        toolchain.build_environment("cpu", tmp_path)


@pytest.mark.parametrize(("cuda", "wheel"), [("13.0", "cu13"), ("12.8", "cuda_runtime")])
def test_cuda_from_pip_compiles_and_links(cuda, wheel, site, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    version = int(cuda[:2]) * 1000
    write_headers(site / "nvidia" / wheel / "include", version)
    environment = toolchain.build_environment("cuda", tmp_path / "scratch")
    source = f"""
        #include <cuda.h>
        #include <cuda_runtime.h>
        static_assert(CUDA_VERSION == {version});
        extern "C" int cuInit(unsigned);
        int main() {{ NV_IF_ELSE_TARGET(NV_IS_DEVICE, return 1;, return cuInit(0);) }}
    """
    home, program = environment["CUDA_HOME"], tmp_path / "program"
    paths = [f"-I{home}/include", f"-I{environment['CUDA_INC_PATH']}", f"-L{home}/lib64"]
    command = ["g++", "-xc++", "-", *paths, "-lcuda", "-o", program]
    subprocess.run(command, input=source.encode(), check=True)
    assert subprocess.run([program], env={"LD_LIBRARY_PATH": str(tmp_path)}).returncode == 7


@pytest.mark.parametrize("layout", ["include", "targets/x86_64-linux/include"])
def test_a_toolkit_serves_where_no_wheel_has_headers(layout, site, tmp_path, monkeypatch):
    headers = write_headers(tmp_path / "toolkit" / layout, 13020, crt=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    home = Path(toolchain.build_environment("cuda", tmp_path / "scratch")["CUDA_HOME"])
    assert (home / "include").samefile(headers)
    assert (home / "extra" / "crt").samefile(headers / "crt")


def test_headers_of_another_cuda_are_refused(site, tmp_path, monkeypatch):
    write_headers(tmp_path / "toolkit" / "include", 12040, crt=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    with pytest.raises(ToolchainError, match=r"CUDA 13.*pip install 'nvidia-cuda-runtime==13"):
        toolchain.build_environment("cuda", tmp_path / "scratch")
    assert not (tmp_path / "scratch").exists()


def test_one_message_names_everything_that_is_missing(site, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_home, "package_folders", lambda name: [])
    monkeypatch.setattr(cuda_home, "find_driver", lambda: None)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ToolchainError) as raised:
        toolchain.build_environment("cuda", tmp_path / "scratch")
    for name in ("Triton", "C compiler", "Python headers", "CUDA headers", "CUDA driver"):
        assert f"{name}: " in str(raised.value)
    assert "C++ compiler" not in str(raised.value)


def test_callers_that_share_a_scratch_folder_share_one_toolkit(site, tmp_path):
    write_headers(site / "nvidia/cu13/include", 13000)
    scratch = tmp_path / "scratch"
    with ThreadPoolExecutor(4) as pool:
        environments = list(pool.map(toolchain.build_environment, ["cuda"] * 4, [scratch] * 4))
    assert {e["CUDA_HOME"] for e in environments} == {str(home) for home in scratch.iterdir()}
    assert len(list(scratch.iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA programs are built on Linux")
def test_the_driver_is_found_by_the_loader_and_no_compiler_is_imported(site, tmp_path):
    script = (
        "import sys; from hotplate.programs import toolchain;"
        "print(toolchain.requirements('cuda')[-1].detail);"
        "print({'torch._inductor', 'triton', 'diffusers'} & sys.modules.keys())"
    )
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.splitlines() == [str(tmp_path / "libcuda.so.1"), "set()"]
