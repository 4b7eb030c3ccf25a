"""Computes tokens a second, TFLOP/s and MFU."""

import re
from dataclasses import dataclass

from megatron.hotpath.analysis.grids import max_over_ranks, mean
from megatron.hotpath.analysis.sources.run import Run

# Peak BF16 TFLOP/s without sparsity, from the makers' data sheets. The first match is used.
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
    """Speed without checkpoints and evaluation. A figure is None if the record lacks its count."""

    tokens_per_second: float | None
    tflops_per_gpu: float | None
    peak_tflops: float | None
    mfu: float | None


def dense_peak(gpu: str) -> float | None:
    """Return the peak TFLOP/s of the GPU with this name, or None if it is not known."""
    if "MIG" in gpu:  # a slice of a GPU
        return None
    return next(
        (peak for name, peak in DENSE_PEAKS.items() if re.search(rf"\b({name})\b", gpu)), None
    )


def throughput(run: Run, peak_tflops: float | None = None) -> Throughput:
    seconds = mean(run.ordinary_ms, axis=0) / 1000

    def rate(name: str) -> float | None:
        known = (amounts := max_over_ranks(run.counts[name])) > 0
        took = run.total(seconds * known)
        return float(run.total(amounts) / took) if took else None

    tflops = (mega := rate("mega_operations")) and mega / 1e6 / run.starts[0].world_size
    peaks = {dense_peak(start.gpu) for start in run.starts}
    peak = peak_tflops or (peaks.pop() if len(peaks) == 1 else None)
    return Throughput(rate("tokens"), tflops, peak, tflops / peak if tflops and peak else None)
