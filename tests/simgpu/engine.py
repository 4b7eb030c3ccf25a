"""Builds NVIDIA's Transformer Engine for the simulated GPU, with flash-attn's Python half."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile

from tests.simgpu import build, cache

VERSION = "2.21.0"
# With what they import. Transformer Engine's other needs are 1 GB of kernels that we never load.
_PACKAGES = f"""
    transformer-engine=={VERSION} transformer-engine-cu13=={VERSION} flash-attn==2.8.3
    einops==0.8.2 ml-dtypes==0.7.0 nvdlfw-inspect==0.2.2 onnx==1.24.0 onnx-ir==1.2.0
    onnxscript==0.7.2
""".split()
_HEADERS = ["nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85"]
_BUILD_SETTINGS = {
    "FLASH_ATTENTION_FORCE_BUILD": "TRUE",  # or it would first try a download
    "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE",  # site/flash_attn_2_cuda.py stands in
    "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",
}


def _python(*arguments):
    command = [sys.executable, "-m", *arguments, "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run(command, env=os.environ | _BUILD_SETTINGS, check=True)


def _install(target, packages):
    options = ["--python", sys.executable, "--compile-bytecode", "--target", target]
    _python("uv", "pip", "install", *options, *packages)


def _compile_extension(work, output):
    """As one unit: its 34 files would each spend half a minute on torch's headers."""
    _python("pip", "download", "--dest", work, f"transformer-engine-torch=={VERSION}")
    name = f"transformer_engine_torch-{VERSION}"
    with tarfile.open(work / f"{name}.tar.gz") as archive:
        archive.extractall(work, filter="data")
    _install(work, _HEADERS)
    source, torch, nvidia = work / name, cache.package("torch"), build.cuda_headers().parents[1]
    files = sorted(source.glob("csrc/**/*.cpp"))
    (work / "all.cpp").write_text("".join(f'#include "{file}"\n' for file in files))
    includes = [
        *(source / f"common_headers{below}" for below in ("", "/common", "/common/include")),
        source / "csrc",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        *nvidia.glob("*/include"),
        work / "nvidia/cu13/include",
        work / "nvidia/cu13/include/cccl",
        sysconfig.get_path("include"),
    ]
    # Optimised, since the benchmark times this code.
    options = ["-std=c++20", "-O2", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
    options += ["-DUSE_C10D_NCCL", "-DTORCH_EXTENSION_NAME=transformer_engine_torch"]
    options += [f"-I{folder}" for folder in includes]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(["c++", *options, work / "all.cpp", *libraries, "-o", output], check=True)


def _make(folder):
    print(f"Building Transformer Engine {VERSION}, once: a few minutes.", file=sys.stderr)
    _install(folder, _PACKAGES)
    output = folder / "transformer_engine/wheel_lib/transformer_engine_torch.so"
    _compile_extension(folder / "work", output)
    shutil.rmtree(folder / "work")


def site():
    """A folder to put on PYTHONPATH."""
    return cache.built("engine", [__file__], _make)
