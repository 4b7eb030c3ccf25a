"""The peak speed of each GPU, which MFU is a share of."""

import re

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


def dense_peak(gpu: str) -> float | None:
    """Return the peak TFLOP/s of the GPU with this name, or None if it is not known."""
    if "MIG" in gpu:  # a slice of a GPU
        return None
    return next(
        (peak for name, peak in DENSE_PEAKS.items() if re.search(rf"\b({name})\b", gpu)), None
    )
