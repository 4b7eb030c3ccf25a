"""Classifies an event by its category and name, across profiler versions and vendors."""

import re
from enum import IntFlag, auto

from megatron.hotpath.formats import phases
from megatron.hotpath.formats.known_sites import Frame
from megatron.hotpath.formats.phases import MARKED


class Kind(IntFlag):
    # On the device.
    COMPUTE = auto()  # includes memsets, which run on the multiprocessors as copies do not
    COMM = auto()
    COPY = auto()
    BLOCKING_COPY = auto()  # a copy to pageable memory, whose "async" launch waits for it
    TRANSFER = auto()  # a send or receive between two ranks; a host event with gloo
    # On the host.
    OPERATOR = auto()  # and user annotations
    PYTHON = auto()
    RUNTIME = auto()
    # What a host event means.
    PROFILER_STEP = auto()
    ITERATION = auto()
    TRAIN_STEP = auto()
    AUTOGRAD = auto()
    TENSOR_OP = auto()
    FILE = auto()
    WAIT = auto()
    ALLOCATOR = auto()
    GC = auto()
    LOADER = auto()
    GLOO = auto()
    LAUNCH = auto()  # a kernel's launch
    SEND = auto()
    RECEIVE = auto()
    ALL_TO_ALL = auto()  # NCCL implements it with sends and receives
    FORWARD_PASS = auto()  # one microbatch, on one chunk
    BACKWARD_PASS = auto()
    COMPILE = auto()  # torch.compile at work
    COMPILED_REGION = auto()  # the code that it made, running
    LABEL = auto()  # one of our own ranges, which only a patched run has
    # The phase that a host event opens. Where phases nest, the one listed first here wins, so a
    # forward pass that is recomputed in backward counts as backward.
    EVALUATION = auto()
    CHECKPOINT = auto()
    DATA = auto()
    BACKWARD = auto()
    GRAD_SYNC = auto()
    OPTIMIZER = auto()
    LOGGING = auto()
    FORWARD = auto()

    DEVICE = COMPUTE | COMM | COPY
    HOST = OPERATOR | PYTHON | RUNTIME


# The labels of a patched run, and the phases that a trace can show.
_LABELS = {
    phase.value: Kind[phase.name] | Kind.LABEL | Kind.__members__.get(f"{phase.name}_PASS", 0)
    for phase in MARKED
    if phase.name in Kind.__members__
}
_OPENED = {phase.name: phase.key for phase in MARKED if phase.key in phases.PHASES}
PHASES = {_OPENED[name]: kind for name, kind in Kind.__members__.items() if name in _OPENED}

_KERNELS = {"kernel", "gpu_kernel", "concurrent_kernel", "mtia_ccp_events"}
_MEMSETS = {"gpu_memset", "memset"}
_COPIES = {"gpu_memcpy", "memcpy"}
# The profiler's own bookkeeping, and host ranges drawn again on the device's rows.
_IGNORED = {"trace", "overhead", "gpu_user_annotation", "cuda_sync", "cuda_profiler_range"}
_COMM_KERNEL = re.compile(
    r"\b(?:nccl|rccl|msccl|oneccl|xccl|deep_ep::|nvshmem|k?userbuffers_)", re.IGNORECASE
)

# Calls that name a path. `os.read`, `os.close` and `os.fstat` are left out: on the training
# thread they are nearly always the loader's pipes, and a trace does not say what a descriptor is.
PATH_CALL = re.compile(
    "stat|lstat|statvfs|access|open|open_code|listdir|scandir|readlink|mkdir|rmdir|remove|unlink|"
    "rename|replace|link|symlink|chmod|utime|truncate|fsync|fdatasync|fromfile"
)
_FILE_CALL = re.compile(
    rf"<built-in function ({PATH_CALL.pattern}|preadv?|pwritev?)>"
    r"|<built-in method (read\w*|write\w*|flush|stat) of "
    r"(?:_io\.(?:Buffered\w+|FileIO|TextIOWrapper)|posix\.DirEntry) "
)
# The C library's names for file calls, such as `__xstat64` and `openat`.
_LIBRARY_CALL = re.compile(
    rf"(?:__f?x?|f(?=open|statat))?({PATH_CALL.pattern}|lxstat|opendir|preadv?|pwritev?)"
    r"(?:at|x)?(?:64)?(?:_2)?"
)
_FRAME = re.compile(r"(.*)\(\d+\): (\S+)")
# Addresses and module numbers differ between objects, and would split one call site into many.
_INSTANCE = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_MODULE_NUMBER = re.compile(r"_\d+$")


def _rules(*rules: tuple[Kind, str]) -> list[tuple[Kind, re.Pattern[str]]]:
    return [(kind, re.compile(pattern)) for kind, pattern in rules]


_RUNTIME_RULES = _rules(
    (Kind.LAUNCH, r"(?:cuda|cu|hip)\w*Launch\w*Kernel|(?:cuda|cu|hip)GraphLaunch"),
    (Kind.WAIT, r"(?:cuda|cu|hip|mtia)(?:Device|Stream|Event|Ctx|Thread)Synchronize"),
    (Kind.WAIT, r"(?:cuda|cu|hip)Memcpy(?:DtoH|HtoD|WithStream)?(?:_v2|_ptds)?$"),
    (Kind.WAIT, r"ze\w+Synchronize|(?:ur|pi)(?:Events?Wait|QueueFinish)"),
    (Kind.ALLOCATOR, r"(?:cuda|hip)(?:Malloc|Free|Host(?:Alloc|Malloc|Free|Register))(?!Async)"),
    (Kind.ALLOCATOR, r"(?:cu|hip)Mem(?:Alloc|Free|Create|Release|Map|Unmap|SetAccess)(?!Async)"),
    (Kind.ALLOCATOR, r"urUSM\w*(?:Alloc|Free)|zeMem(?:Alloc|Free)"),
)
_OPERATOR_RULES = _rules(
    (Kind.PROFILER_STEP, r"ProfilerStep ?#\d{1,18}$"),
    (Kind.AUTOGRAD | Kind.BACKWARD, r"autograd::engine::evaluate_function"),
    (Kind.AUTOGRAD | Kind.BACKWARD, r"\w+Backward\d*$|torch::autograd::\w+$"),
    (Kind.LOADER | Kind.DATA, r"enumerate\(Data(?:Loader|Pipe)\)"),
    (Kind.GC, r"Python GC"),
    (Kind.TENSOR_OP, r"aten::"),
    (Kind.COMPILE, r"(?:dynamo|entire_(?:frame|backward)_compile)$"),
    (Kind.COMPILE, r"(?:_compile|compile_fx|backward\._backward_impl)\S* \(dynamo_timed\)$"),
    (Kind.COMPILED_REGION, r"Torch-Compiled Region"),
    (Kind.GLOO, r"gloo:"),
    (Kind.TRANSFER, r"gloo:(?:send|recv)"),
    (Kind.SEND, r"(?:c10d::|gloo:|nccl:)send"),
    (Kind.RECEIVE, r"(?:c10d::|gloo:|nccl:)recv"),
    (Kind.ALL_TO_ALL, r"c10d::alltoall|nccl:all_to_all"),
    (Kind.PROFILER_STEP, r"megatron\.bridge\.[\w.]+\.training_step_\d{1,18}$"),
    (Kind.TRAIN_STEP, r"megatron\.bridge\.[\w.]+\.train_step$"),
    (Kind.OPTIMIZER, r"megatron\.bridge\.[\w.]+\.optimizer_step$"),
    (Kind.OPTIMIZER, r"Optimizer\.step#|(?:## )?optimizer(?: ##)?$"),
    (Kind.FORWARD, r"\w*DataParallel\.forward$|(?:## )?forward(?: ##)?$"),
    (Kind.BACKWARD, r"(?:## )?backward(?: ##)?$"),
)
_PYTHON_RULES = _rules(
    (Kind.GC, r"<built-in function collect>|Python GC"),
    (Kind.COMPILE, r".*_dynamo/convert_frame\.py\(\d+\): _compile$"),
    (Kind.TRAIN_STEP, r".*training/training\.py\(\d+\): train_step$"),
    (Kind.EVALUATION, r".*training/training\.py\(\d+\): evaluate$"),
    (Kind.CHECKPOINT, r".*: save_checkpoint(?:_and_time)?$"),
    (Kind.LOGGING, r".*: training_log$"),
    (Kind.DATA, r".*: get_batch$"),
    (Kind.LOADER | Kind.DATA, r".*utils/data/dataloader\.py\(\d+\): __next__$"),
    (Kind.BACKWARD, r".*: backward_step$|<built-in method run_backward "),
    (Kind.BACKWARD, r".*torch/autograd/__init__\.py\(\d+\): backward$"),
    (Kind.FORWARD_PASS, r".*pipeline_parallel/schedules\.py\(\d+\): forward_step$"),
    (Kind.BACKWARD_PASS, r".*pipeline_parallel/schedules\.py\(\d+\): backward_step$"),
    (Kind.GRAD_SYNC, r".*: finalize_model_grads$"),
    (Kind.OPTIMIZER, r".*optimizer\.py\(\d+\): step$"),
    (Kind.FORWARD, r"nn\.Module: |.*: forward(?:_step)?$"),
)


def tidy(name: str) -> str:
    """Remove from a name the numbers and addresses that differ from call to call."""
    name = name.partition(", seq = ")[0].partition(", op_id = ")[0]  # an operator's NVTX range
    if name.startswith("nn.Module: "):
        return _MODULE_NUMBER.sub("", name)
    return _INSTANCE.sub("", name)


def classify(category: str, name: str) -> int:
    """Return the `Kind` bits of an event with a duration, or 0 if it is to be ignored."""
    category = category.lower()
    if category in _IGNORED:
        return 0
    if category in _KERNELS:
        if not _COMM_KERNEL.search(name.partition("<")[0]):
            return Kind.COMPUTE
        return Kind.COMM | (Kind.TRANSFER if "SendRecv" in name else 0)
    if category == "os":
        return Kind.FILE if file_call(name) else 0
    if category in _MEMSETS:
        return Kind.COMPUTE
    if category in _COPIES:
        return Kind.COPY | (Kind.BLOCKING_COPY if "Device -> Pageable" in name else 0)
    if category.endswith(("runtime", "driver")):
        kind, rules = Kind.RUNTIME, _RUNTIME_RULES
    elif category == "python_function":
        kind, rules = Kind.PYTHON | (Kind.FILE if file_call(name) else 0), _PYTHON_RULES
    else:
        kind, rules = Kind.OPERATOR | _LABELS.get(name, 0), _OPERATOR_RULES
    for meaning, pattern in rules:
        if pattern.match(name):
            kind |= meaning
    return kind


def file_call(name: str) -> str | None:
    """Return the file call that a name stands for, or None.

    Both `<built-in function stat>` and `stat64` give `stat`.
    """
    if match := _FILE_CALL.match(name):
        return match[1] or match[2]
    match = _LIBRARY_CALL.fullmatch(name)
    return match and {"lxstat": "lstat", "opendir": "listdir"}.get(match[1], match[1])


def frame(name: str) -> Frame | None:
    """Return the file and function of a Python frame such as `file.py(12): function`, or None."""
    match = _FRAME.fullmatch(name)
    return (match[1], match[2]) if match else None


def phase_of(kinds: int) -> str:
    return next((phase for phase, kind in PHASES.items() if kinds & kind.value), "other")
