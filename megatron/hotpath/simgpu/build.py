"""Builds `runtime/` into one library that takes the place of CUDA, cuBLAS and NCCL."""

import re
from pathlib import Path

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.simgpu import cache

_SOURCES = sorted(Path(__file__).with_name("runtime").iterdir())
_NAME = "libcuda.so.1"  # so that whoever asks for the driver gets it too

# Every function of those libraries that runtime/ lacks is generated. The first match decides how.
_GENERATED = {
    # The real ones work without a GPU.
    r"(cuda|nccl|nvrtc|cublas(Lt)?)Get(Error|Status|Last)(String|Name|Error)"
    r"|(nccl|cublas(Lt)?)Get(Cudart)?Version|nvrtc(Version|Get\w*SupportedArchs)": None,
    r"cublas\w*([gG]emm|gemv|dot|trsm)\w*": "simgpu_product()",
    # These only prepare or tidy up after work that we do not do.
    r"cublas\w+|nvrtc\w+|__cuda(Unr|R)egister\w+|__cudaInitModule|cu\w+(Destroy|Unload)"
    r"|cu\w+Set(Attribute|CacheConfig|Current|Access|Limit)\w*|cuInit|cuMem(Map|Unmap)"
    r"|cuTensorMapEncode\w+|cudaProfiler(Start|Stop)|cudaThreadExchangeStreamCaptureMode"
    r"|cuDevicePrimaryCtxRelease\w*"
    r"|ncclComm(Abort|Destroy|Finalize|Register|Deregister)": "0",
    # Their callers can do without.
    r"cuLogs\w+|cuGetProcAddress\w*": "801 /* not supported */",
    r"(__)?cu(da)?[A-Z]\w+|nccl[A-Z]\w+": "simgpu_not_simulated(__func__)",
}
# Transformer Engine links to these, and the cuBLAS that comes with torch is too old to have them.
_NEWER_THAN_TORCHS = ["cublasLtGroupedMatrixLayoutInit_internal"]


def _functions(*options: str | Path) -> set[str]:
    listing = cache.output("nm", "--defined-only", *options)
    return set(re.findall(r" [TW] (\w+)", listing))  # NCCL's are weak symbols


def _nvidia_libraries() -> dict[str, Path]:
    """Return the files that torch loads, by name: pip's, or a toolkit's as in NGC."""
    torch = cache.package("torch") / "lib/libtorch_cuda.so"
    listing = cache.output("ldd", torch) if torch.exists() else ""
    found = dict(re.findall(r"lib(cudart|cublas|cublasLt|nccl|nvrtc)\.so\S* => (/\S+)", listing))
    if "cudart" not in found:
        raise HotpathError(
            "the simulated GPU runs torch's CUDA code, and this torch has none. "
            "Install a CUDA build of torch: it needs no GPU or driver"
        )
    return {name: Path(path).resolve() for name, path in found.items()}


def cuda_headers() -> Path:
    return _nvidia_libraries()["cudart"].parents[1] / "include"


def cuda_version() -> int:
    """Return the version of torch's CUDA, such as 13000 for 13.0."""
    header = (cuda_headers() / "cuda.h").read_text()
    return int(re.findall(r"#define CUDA_VERSION (\d+)", header)[0])


def _generated(names: set[str], written: set[str]) -> tuple[str, list[str]]:
    """Return C source, and linker options that point a later version's name at our function."""
    lines, aliases = ["int simgpu_product(void), simgpu_not_simulated(const char *);"], []
    for name in sorted(names - written):
        if (plain := re.sub(r"_v\d$", "", name)) in written:
            aliases.append(f"-Wl,--defsym={name}={plain}")
        elif body := next((b for rule, b in _GENERATED.items() if re.fullmatch(rule, name)), None):
            lines.append(f"int {name}() {{ return {body}; }}")
    return "\n".join(lines) + "\n", aliases


def _make(folder: Path) -> None:
    cache.need_tools("cc", "nm", "ldd")
    driver = (cuda_headers() / "cuda.h").read_text()
    cache.say(f"compiling the runtime, once, into {cache.folder()}")
    # pip's CUDA runtime lacks the crt/ headers, and Triton has them.
    includes = [f"-I{cuda_headers()}", f"-I{cache.package('triton')}/backends/nvidia/include"]
    options = ["-O2", "-fPIC", "-Wall", f"-DRUNTIME_VERSION={cuda_version()}", *includes]
    written = folder / "written.o"
    cache.output("cc", *options, "-r", *(s for s in _SOURCES if s.suffix == ".c"), "-o", written)

    names = _functions("--dynamic", *_nvidia_libraries().values())
    names |= {*re.findall(r"\bcu[A-Z]\w+", driver), *_NEWER_THAN_TORCHS}
    source, aliases = _generated(names, _functions(written))
    (folder / "generated.c").write_text(source)
    link = ["-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-Wl,-Bsymbolic", *aliases]
    cache.output("cc", *link, written, folder / "generated.c", "-o", folder / _NAME)


def library() -> Path:
    sources = (path.read_bytes() for path in (Path(__file__), *_SOURCES))
    return cache.built("runtime", sources, _make) / _NAME
