"""Tokens a second, TFLOP/s, MFU and memory."""

import re
from dataclasses import dataclass

import numpy as np

from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.analysis.steps import mean, worst

# BF16 without sparsity, in TFLOP/s, from the makers' data sheets. The first that matches counts.
DENSE_PEAKS = {
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"H100|H200|GH200|H800": 989,
    r"H20": 148,
    r"A[18]00": 312,
    r"GB[23]00": 2500,
    r"B[23]00": 2250,
    r"L40S": 362,
    r"MI3(00|25)X": 1307,
}


@dataclass(frozen=True)
class Throughput:
    """Over the ordinary steps. None where the record does not tell."""

    tokens_per_second: float | None
    tflops_per_gpu: float | None
    peak_tflops: float | None
    mfu: float | None


@dataclass(frozen=True)
class Memory:
    """A rank's peaks, in bytes."""

    rank: int
    allocated: int
    reserved: int
    total: int
    headroom: int  # less what NCCL and other users of the GPU hold


def dense_peak(gpu: str) -> float | None:
    if "MIG" in gpu:  # a slice of one
        return None
    return next(
        (peak for name, peak in DENSE_PEAKS.items() if re.search(rf"\b({name})\b", gpu)), None
    )


def throughput(run: Run, peak_tflops: float | None = None) -> Throughput:
    seconds = mean(run.ordinary_ms, axis=0) / 1000

    def rate(name: str) -> float | None:
        known = (amounts := worst(run.counts[name])) > 0
        took = seconds[known].sum()
        return float(amounts[known].sum(dtype=np.float64) / took) if took else None

    tflops = (mega := rate("mega_operations")) and mega / 1e6 / run.starts[0].world_size
    peaks = {dense_peak(start.gpu) for start in run.starts}
    peak = peak_tflops or (peaks.pop() if len(peaks) == 1 else None)
    return Throughput(rate("tokens"), tflops, peak, tflops / peak if tflops and peak else None)


def memory(run: Run) -> list[Memory]:
    names = "allocated_bytes", "reserved_bytes", "other_gpu_bytes"
    peaks = zip(*(map(int, worst(run.counts[name].T)) for name in names), strict=True)
    return [
        Memory(start.rank, allocated, reserved, total, max(0, total - reserved - other))
        for start, (allocated, reserved, other) in zip(run.starts, peaks, strict=True)
        if reserved and (total := start.gpu_bytes)
    ]
