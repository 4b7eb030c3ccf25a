"""Builds NVIDIA's Transformer Engine for the simulated GPU, with flash-attn's Python half."""

import os
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.simgpu import build, cache

VERSION = "2.21.0"
# With what they import. Transformer Engine's other needs are 1 GB of kernels that we never load.
_PACKAGES = f"""
    transformer-engine=={VERSION} transformer-engine-cu13=={VERSION} flash-attn==2.8.3
    einops==0.8.2 ml-dtypes==0.7.0 nvdlfw-inspect==0.2.2 onnx==1.24.0 onnx-ir==1.2.0
    onnxscript==0.7.2 pydantic==2.14.4 pydantic-core==2.50.5 annotated-types==0.9.0
    typing-inspection==0.4.5
""".split()
_HEADERS = ["nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85"]
_BUILD_SETTINGS = {
    "FLASH_ATTENTION_FORCE_BUILD": "TRUE",  # or it would first try a download
    "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE",  # site/flash_attn_2_cuda.py stands in
    "NVTE_BUILD_USE_NVIDIA_WHEELS": "1",
}
# Optimised, since the benchmark times this code.
_OPTIONS = """
    -std=c++20 -O2 -w -shared -fPIC -fvisibility=hidden -DUSE_C10D_NCCL
    -DTORCH_EXTENSION_NAME=transformer_engine_torch
""".split()


def _pip(*arguments: str | Path) -> None:
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--use-pep517"]
    cache.output(
        sys.executable, "-m", "pip", *arguments, *options, env=os.environ | _BUILD_SETTINGS
    )


def _compile_extension(work: Path, output: Path) -> None:
    """Compile it as one unit: its 34 files would each spend half a minute on torch's headers."""
    _pip("download", "--dest", work, f"transformer-engine-torch=={VERSION}")
    name = f"transformer_engine_torch-{VERSION}"
    with tarfile.open(work / f"{name}.tar.gz") as archive:
        archive.extractall(work, filter="data")
    _pip("install", "--target", work, *_HEADERS)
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
    options = [*_OPTIONS, *(f"-I{folder}" for folder in includes)]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    cache.output("c++", *options, work / "all.cpp", *libraries, "-o", output)


def _make(folder: Path) -> None:
    cache.need_tools("c++")
    if (major := build.cuda_version() // 1000) != 13:
        raise HotpathError(
            f"the simulated GPU's Transformer Engine needs a torch for CUDA 13, and this one is "
            f"for CUDA {major}. Install hotpath with such a torch in a virtual environment"
        )
    cache.say(f"1 of 2, once: fetching Transformer Engine {VERSION} with pip (about 400 MB)")
    _pip("install", "--target", folder, *_PACKAGES)
    cache.say("2 of 2, once: compiling its extension for torch (about three minutes)")
    output = folder / "transformer_engine/wheel_lib/transformer_engine_torch.so"
    _compile_extension(folder / "work", output)
    shutil.rmtree(folder / "work")


def site() -> Path:
    """Return a folder to put on PYTHONPATH."""
    inputs = (word.encode() for word in (*_PACKAGES, *_HEADERS, *_OPTIONS))
    return cache.built("engine", inputs, _make)


def variables() -> dict[str, str]:
    """Point it at torch's NVIDIA libraries. By itself, it looks only in this environment's own."""
    nvidia = cache.package("torch").parent / "nvidia"
    if not nvidia.is_dir() or nvidia.parent == Path(sysconfig.get_path("purelib")):
        return {}
    folders = [*map(str, nvidia.glob("*/lib")), os.environ.get("LD_LIBRARY_PATH")]
    homes = {f"{name}_HOME": str(nvidia) for name in ("CUDNN", "NVRTC", "CURAND")}
    return homes | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}
