"""Advises on an error that is not about memory, and knows those whose line is not their cause."""

import re
from dataclasses import replace

from megatron.hotpath.analysis.failures import history
from megatron.hotpath.analysis.failures.failure import Failure
from megatron.hotpath.formats.advice import names, other_loops, table
from megatron.hotpath.formats.advice.remedy import sentences
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.liveness.pulses import Job

# Megatron names each file of a dataset's index cache after a hash, the class and the index.
_MISSING_INDEX = re.compile(
    r"^FileNotFoundError: .*?['\"](?P<folder>.*?)/?[0-9a-f]{32}-\w+-\w+-\w+_index\.npy['\"]"
)
_DEFAULT_CACHE = re.compile(r"/cache/\w+_indices$")  # beside the data
_ADVICE = {
    r"No space left on device|Disk quota exceeded": (
        "Free space on the filesystem that this line writes to, or raise the quota."
    ),
    r"uncorrectable (ECC|NVLink) error": (
        "That is a fault of the hardware. Resume without this rank's node, and report its GPU."
    ),
}
_REPORTED_LATE = re.compile(
    r"CUDA error: (an illegal|device-side assert|misaligned|unspecified launch)"
)
_LOST_CONTACT = (
    "No rank left an error that is not about communication. Start at that line. Then look at the "
    "network, and at the logs of the ranks that this one was talking to."
)


def explain(failure: Failure, job: Job) -> Failure:
    assert failure.rank is not None
    error = job.heartbeats[failure.rank].failure
    assert error is not None
    if missing := _MISSING_INDEX.search(error.text):
        return _missing_index(failure, job, missing["folder"])
    if _REPORTED_LATE.search(error.text):
        return replace(failure, advice=_for_a_cuda_error(history.setup(job)))
    known = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, error.text))
    usual = "Start at that line. The rank's own log has the whole traceback."
    if error.secondary:
        usual = _LOST_CONTACT
    elif not error.stack:
        usual = "The job's log has the value, at `Unexpected result`."
    return replace(failure, advice=next(known, usual))


def _for_a_cuda_error(setup: Setup) -> str:
    late = "CUDA reports such an error late, so an earlier kernel may be at fault."
    if table.TRUE_LINE.changes_for(setup) == {}:
        late = "Launches were blocking, so start at that line."
    return sentences(setup, late, table.TRUE_LINE, "If it stays on one node, suspect that GPU.")


def _missing_index(failure: Failure, job: Job, folder: str) -> Failure:
    """Explain a missing index. Rank 0 alone builds them, and the others then load its files."""
    assert failure.rank is not None
    heartbeat = job.heartbeats[failure.rank]
    on_bridge = heartbeat.failure and any("/megatron/bridge/" in f for f in heartbeat.failure.stack)
    setting = names.name("path_to_cache", "bridge" if on_bridge else "megatron_lm")
    if heartbeat.loop:  # only Core's datasets have this cache, whichever loop builds them
        setting = other_loops.CORE["path_to_cache"]
    first = job.heartbeats.get(0)
    if heartbeat.expects_index_cache or (
        first and first.failure and _MISSING_INDEX.search(first.failure.text)
    ):
        cause = f"The datasets' index cache is not in {folder}, and no rank built it."
        advice = (
            f"Build it there first, with the same data, split, seed and lengths, or set {setting} "
            "to where it is. A job that is told to load the cache fast builds none."
        )
    else:
        cause = (
            f"Rank 0 built the datasets' index cache in {folder}, where rank {failure.rank} cannot "
            "see it."
        )
        advice = (
            f"Set {setting} to a folder that all nodes share. Without it, the cache goes beside "
            "rank 0's copy of the data."
            if _DEFAULT_CACHE.search(folder)
            else f"{setting} is set, but this folder is not shared by all nodes. Choose one that "
            "is, or copy rank 0's folder to each node. If it is on NFS, the files may only have "
            "been slow to appear, and starting again is enough."
        )
    return replace(failure, evidence=f"{cause} {failure.evidence}", advice=advice)
