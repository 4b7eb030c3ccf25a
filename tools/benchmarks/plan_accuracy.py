"""Compare `hotpath plan` with the peaks that Megatron-LM's own tests measured on real H100s.

    python tools/benchmarks/plan_accuracy.py CHECKOUT [CASE ...]

CHECKOUT is Megatron-LM at `core_v0.19.0`. Each case runs its script, unpatched, in the last
tensor-parallel group, since the last rank is the one that logs. A CASE is any part of a name in
plan_cases.txt, or the whole name of another.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from megatron.hotpath.base.errors import HotpathError
from megatron.hotpath.base.workers import worker_count
from megatron.hotpath.planner import dry_runs, stages
from megatron.hotpath.planner.messages import Request

_CASES = "tests/functional_tests/test_cases"
_TOLERANCE = 0.03
# By the step that we compare, a test has neither loaded, evaluated nor saved.
_LEFT_OUT = ("--load", "--save", "--eval-iters", "--vocab-size")
# Upstream does not ship its tokenizers. These are their sizes, by a part of the file's name.
_VOCABULARIES = {"bpe/vocab.json": 50257, "nemotron_2_256k": 256000, "/tokenizer.model": 32000}


def _listed() -> dict[str, int]:
    lines = Path(__file__).with_name("plan_cases.txt").read_text().splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return {name: int(ranks) for ranks, name in rows}


def _flags(settings: dict[str, Any]) -> list[str]:
    tokenizer = str(settings.get("--vocab-file") or settings.get("--tokenizer-model"))
    sizes = [size for part, size in _VOCABULARIES.items() if part in tokenizer]
    words = ["--eval-iters", "0", "--vocab-size", str(settings.get("--vocab-size") or sizes[0])]
    for flag, value in settings.items():
        text = str(value).replace("\\", "")
        if flag in _LEFT_OUT or value is False:
            continue
        if value is True:
            words += [flag]
        elif isinstance(value, list):
            words += [flag, *map(str, value)]
        elif text.startswith("[") and text.endswith("]") and text.count("]") == 1:
            words += [flag, *text[1:-1].split()]
        else:
            words += [flag, text]
    return words


def _real_peak(folder: Path) -> int:
    """Return the peak at the first logged step after step 1, which has no optimizer state yet."""
    golden = json.loads((folder / "golden_values_dev_dgx_h100.json").read_text())
    peaks = golden["mem-max-allocated-bytes"]["values"]
    return int(peaks[min((step for step in peaks if int(step) > 1), key=int)])


def _compare(checkout: Path, name: str, ranks: int) -> tuple[str, bool]:
    """Return the case's row, and whether it is within the tolerance."""
    folder = checkout / _CASES / name
    config, real = yaml.safe_load((folder / "model_config.yaml").read_text()), _real_peak(folder)
    environ = os.environ | {"HOTPATH_DISABLE": "all", "TORCH_NCCL_AVOID_RECORD_STREAMS": "1"}
    environ |= {key: str(value) for key, value in config.get("ENV_VARS", {}).items()}
    script = str(checkout / "pretrain_gpt.py")
    request = Request(script, _flags(config["MODEL_ARGS"]), imbalance=1, by_module=False)
    rank = ranks - config["MODEL_ARGS"].get("--tensor-model-parallel-size", 1)
    try:
        with dry_runs.runner(environ, jobs=1, timeout=900) as runner:
            outcome = runner.run(request, stages.unlimited_device("h100", ranks, rank))
    except HotpathError as error:
        return f"| `{name}` | {error} | {real >> 20:,} | |", False
    peak = max(each.allocated for each in outcome.peaks.values())
    row = f"| `{name}` | {peak >> 20:,} | {real >> 20:,} | {peak / real - 1:+.1%} |"
    return row, abs(peak / real - 1) <= _TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--jobs", type=int, default=worker_count(8))
    options = parser.parse_intermixed_args()
    checkout, cases = options.checkout.resolve(), _listed()
    if not (checkout / _CASES).is_dir():
        sys.exit(f"{checkout} has no {_CASES}")
    if options.cases:
        others = {name: 8 for name in options.cases if (checkout / _CASES / name).is_dir()}
        cases = others | {n: r for n, r in cases.items() if any(p in n for p in options.cases)}

    print("| Case | Simulated MiB | H100 MiB | Error |\n|---|---|---|---|")
    within = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for row, is_close in pool.map(lambda case: _compare(checkout, *case), cases.items()):
            print(row, flush=True)
            within += is_close
    print(f"\n{within} of {len(cases)} are within {_TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
