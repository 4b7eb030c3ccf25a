"""Interprets the counters that the kernel and the allocator keep for a rank's training threads."""

from dataclasses import replace

import numpy as np

from megatron.hotpath.analysis.grids import Grid, Mask, mean
from megatron.hotpath.analysis.setups import setup_of
from megatron.hotpath.analysis.sources.run import Run
from megatron.hotpath.formats.advice import table
from megatron.hotpath.formats.advice.remedy import either, sentences
from megatron.hotpath.formats.phases import LEAST_SAVE_MS

# The most file traffic that is normal for one microbatch. A DataLoader's pipes and the log are
# counted too, and stay well below these limits.
ORDINARY_FILE_TRAFFIC = {
    "read_bytes": 1 << 18,
    "read_calls": 250,
    "dirtied_bytes": 1 << 18,
    "write_calls": 250,
}
_SIDE_EFFECTS = (
    *("read_bytes", "read_calls", "write_bytes", "write_calls", "dirtied_bytes"),
    *("major_faults", "minor_faults", "kernel_us", "cpu_us", "starved_us"),
)
_FAULT_MS = 0.005  # a generous estimate of the kernel's time for one minor page fault
NEW_PAGE_MS = 0.025  # likewise, for a page that a virtual machine must first get from its host


def without_side_effects(run: Run) -> Run:
    """Return the run without the counts that a compile or a save raised.

    Both read and write files, and leave the GPU idle, which would suggest other causes.
    """
    saving = run.phase_ms["checkpoint"] >= LEAST_SAVE_MS
    if run.traced or not (raised := saving | (run.counts["compile_us"] > 0)).any():
        return run
    quiet = {name: np.where(raised, 0, run.counts[name]) for name in _SIDE_EFFECTS}
    # Queueing for a core is compared between ranks, so keep the share that the other work had.
    saving_ms = run.own_ms("checkpoint")
    share = (run.counts["compile_us"] / 1000 + saving_ms) / np.fmax(run.own_ms() + saving_ms, 1e-3)
    quiet["cpu_wait_us"] = run.counts["cpu_wait_us"] * (1 - share.clip(0, 1))
    return replace(run, counts={**run.counts, **quiet})


def heavy_file_traffic(run: Run, counts: dict[str, Grid] | None = None) -> Mask:
    """Mark the ranks and steps that read or wrote more than is normal, by `counts` if given."""
    microbatches, counts = np.fmax(run.counts["microbatches"], 1), counts or dict(run.counts)
    over = [counts[name] > limit * microbatches for name, limit in ORDINARY_FILE_TRAFFIC.items()]
    return np.asarray(np.any(over, axis=0))


def system_call_ms(run: Run) -> Grid:
    """Return the time in the kernel that page faults do not explain.

    A call such as `stat` moves no bytes, so this time is the only sign of it.
    """
    counts = run.counts
    return np.nan_to_num(counts["kernel_us"] / 1000 - _FAULT_MS * counts["minor_faults"]).clip(0)


def starved_share(run: Run) -> Grid:
    """Return the share of each step's passes in which the GPU finished as soon as the host did."""
    passes = np.asarray(sum(run.phase_ms[name] for name in ("forward", "backward")))
    if run.has_count("starved_us"):
        return np.asarray(run.counts["starved_us"] / 1000 / np.fmax(passes, 1e-3))
    # Format 1 has no such count, and shows only the end of the last pass. The host's extra wait in
    # the phases that follow is the GPU work that was still queued then.
    ends = ("grad_sync", "gate")
    queued = np.asarray(sum(run.host_ms[name] - run.phase_ms[name] for name in ends))
    two_clocks = run.host_ms["backward"] != run.phase_ms["backward"]
    knowable = two_clocks & (run.host_ms["gate"] > 0) & (run.starts[0].stages == 1)
    last_pass = run.phase_ms["backward"] / np.fmax(run.counts["microbatches"], 1)
    return np.asarray(knowable & (queued < np.fmax(1.0, 0.05 * last_pass)), np.float32)


def describe_file_calls(run: Run, row: int, steps: Mask) -> str:
    """Return a rank's mean file traffic in `steps`, as the words that follow `Rank 1`."""

    def each(name: str) -> float:
        return float(mean(run.counts[name][row, steps], axis=0))

    text = f"read {each('read_bytes') / 1024:,.0f} KiB in {each('read_calls'):,.0f} calls, "
    if run.has_count("write_calls"):
        text += f"wrote {each('write_bytes') / 1024:,.0f} KiB in {each('write_calls'):,.0f}, "
    return (
        f"{text}had {each('major_faults'):,.0f} major page faults, and spent "
        f"{each('kernel_us') / 1000:,.0f} ms in the kernel, where calls such as stat and fsync go,"
    )


def memory_advice(run: Run) -> str:
    """Return the advice for an allocator that runs out of memory and tries again."""
    setup = setup_of(run)
    ways = either(setup, table.SMALLER_MICROBATCH, table.RECOMPUTATION, "use more GPUs")
    return sentences(setup, table.EXPANDABLE_SEGMENTS, f"To leave more memory free, {ways}.")


def audit_advice(run: Run, steps: Mask) -> str:
    """Return the advice to audit the job's file calls, starting at the first of `steps`."""
    first = run.steps[int(steps.argmax())]
    # Only a variable reaches the workers that Ray starts.
    option = "HOTPATH_AUDIT_STEPS=" if setup_of(run).other_loop else "--hotpath-audit-steps "
    return (
        "List each file call with its path and stack: `hotpath capture DIR audit` while the job "
        f"runs, or else {option}{first}-{first + 1}. Then take it out of the step."
    )
