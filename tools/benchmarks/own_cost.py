"""What the monitors and the queued checks add to stock's host-bound step, on the simulated GPU.

    python -m tests.simgpu --engine --world-size 8 python tools/benchmarks/own_cost.py

Two processes of the same job differ by a percent or two in CPU time, which hides a cost of 0.5%. So
valgrind counts the instructions of the threads that run the step: Python's and autograd's. Our own
threads partly work by the clock, which valgrind would distort, so their CPU time is taken in a run
without it. Instructions understate code that runs once a step, since that misses the caches more.
"""

import argparse
import concurrent.futures
import itertools
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import turns
from step_cases import COMMON, MODELS, SAMPLES_A_RANK, VARIANTS

sys.path.append(str(turns.PROBE.parents[1]))
from tests import jobs

WORLD = 8
LOOPS = {"megatron-lm": "Megatron-LM's", "core": "One's own"}
WARM_UP, COUNTED, TIMED = 4, 9, 100  # steps
SETTLED = 60  # by this step of a loop on Core, the watchdog has taken its one burst of samples
FLAGS = f"{COMMON} {MODELS['medium']} --global-batch-size {SAMPLES_A_RANK * WORLD}".split()
_REQUESTS = """
#include <valgrind/callgrind.h>
void next_step(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_DUMP_STATS; }
"""


def _run(folder: Path, variant: str, core: str, steps: int, change: Any, **options: Any) -> Any:
    flags = [*FLAGS, *VARIANTS[variant].split(), "--tensorboard-dir", "tb"]
    flags += ["--exit-interval", str(WARM_UP + steps + 1)]
    options |= {"plan": {WARM_UP: change}, "env": {"PYTHONHASHSEED": 0}, "timeout": 3600}
    return jobs.probe(folder, *flags, ranks=1, device="cuda", core_version=core, **options)


def _run_core_loop(folder: Path, variant: str, core: str, *words: object, **options: Any) -> Any:
    script = ["-m", "megatron.hotpath.run", Path(__file__).with_name("core_loop.py")]
    flags = ["--hotpath-disable", "all"]
    if variant == "watched":  # a folder turns on the record and the watchdog
        flags += ["--hotpath-dir", "run", "--hotpath-enable", "audit,nvtx-ranges,deferred-checks"]
    options |= {"script": script, "env": {"PYTHONHASHSEED": 0}, "timeout": 3600}
    return jobs.run(folder, *words, *flags, ranks=1, device="cuda", core_version=core, **options)


def instructions(folder: Path, variant: str, core: str, loop: str) -> float:
    """Return the mean count of a step, on the training thread and autograd's."""
    folder.mkdir()
    library = folder / "requests.so"
    compile_ = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
    subprocess.run(compile_, input=_REQUESTS, text=True, check=True)
    valgrind = "valgrind -q --tool=callgrind --instr-atstart=no --separate-threads=yes"
    # Leave out the misses of Python's cache of type attributes. Which names collide in it depends
    # on their addresses, and one unlucky pair moves either count by 0.5%.
    without_misses = ["--toggle-collect=find_name_in_mro", "--collect-atstart=yes"]
    prefix = [*valgrind.split(), *without_misses, "--callgrind-out-file=counts"]
    if loop == "core":
        _run_core_loop(folder, variant, core, WARM_UP, COUNTED + 1, library, prefix=prefix)
    else:
        _run(folder, variant, core, COUNTED, {"callgrind": str(library)}, prefix=prefix)

    def total(file: Path) -> int:
        return sum(map(int, re.findall(rb"^totals: (\d+)", file.read_bytes(), re.MULTILINE)))

    # A dump has only the thread that asked. The first is empty, and counting began in the second.
    training = statistics.mean(total(folder / f"counts.{n}-01") for n in range(3, 3 + COUNTED))
    # Autograd's thread is written only at exit, with the step before those and the step after.
    others = [file for file in folder.glob("counts-*") if file.name != "counts-01"]
    (autograd,) = (file for file in others if b"PyNode::apply" in file.read_bytes())
    return training + total(autograd) / (COUNTED + 2)


def our_threads_share(folder: Path, core: str, loop: str) -> float:
    """Return our threads' CPU time, over that of the rest of the process."""
    if loop == "core":
        output = _run_core_loop(folder, "watched", core, SETTLED, TIMED).output
        return float(output.partition("other threads:")[2].split()[0])
    job = _run(folder, "watched", core, TIMED, {"thread_times": True}, forked=False)
    steps = job.steps[0][WARM_UP:]
    ours = steps[-1]["other_threads_seconds"] - steps[0]["other_threads_seconds"]
    return float(ours / (sum(step["cpu_seconds"] for step in steps[:-1]) - ours))


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", default=[jobs.INSTALLED], help="others are fetched")
    parser.add_argument("--loops", nargs="+", default=list(LOOPS), choices=LOOPS)
    options = parser.parse_args()
    if not (shutil.which("valgrind") and "SIMGPU_WORLD_SIZE" in jobs.environment()):
        return print("Our own cost: left out here, since it needs valgrind and the simulated GPU")
    print("\nOur own cost, with Transformer Engine, simulated\n")
    print("| Loop | Core | Million instructions, bare / watched | More | Our threads | Sum |")
    print("|---" * 6 + "|")
    for loop, core in itertools.product(options.loops, options.cores):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            counts = [
                pool.submit(instructions, scratch / f"{loop}-{core}-{variant}", variant, core, loop)
                for variant in ("bare", "watched")
            ]
        bare, watched = (count.result() for count in counts)
        more, threads = (
            watched / bare - 1,
            our_threads_share(scratch / f"{loop}-{core}", core, loop),
        )
        cells = [f"{bare / 1e6:.1f} / {watched / 1e6:.1f}"]
        cells += [f"{share:.2%}" for share in (more, threads, more + threads)]
        print(f"| {LOOPS[loop]} | {core} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
