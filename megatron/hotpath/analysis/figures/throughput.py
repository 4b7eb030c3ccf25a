"""Computes tokens a second, TFLOP/s and MFU."""

from dataclasses import dataclass

from megatron.hotpath.analysis.grids import max_over_ranks, mean
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.base.gpu_peaks import dense_peak


@dataclass(frozen=True)
class Throughput:
    """Speed without checkpoints and evaluation. A figure is None if the record lacks its count."""

    tokens_per_second: float | None
    tflops_per_gpu: float | None
    peak_tflops: float | None
    mfu: float | None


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
