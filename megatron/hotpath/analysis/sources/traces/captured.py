"""Finds the training loop of a trace that `hotpath capture` took. A trace itself names none."""

from dataclasses import replace

from megatron.hotpath.analysis.sources.traces.summary import RankSummary
from megatron.hotpath.formats import pulse
from megatron.hotpath.liveness.pulses import read_heartbeat


def loop_of(summary: RankSummary) -> str:
    """Return the `loop` of the job in whose folder the trace lies, or "" if there is none."""
    captures = summary.file.absolute().parent.parent
    if captures.name != "captures":
        return ""
    heartbeat = read_heartbeat(pulse.file_of(captures.parent / pulse.FOLDER, summary.rank, "pulse"))
    return heartbeat.loop if heartbeat else ""


def reword_known_sites(summary: RankSummary, loop: str) -> None:
    """Give a summary's known call sites the advice that fits that loop."""
    for sites in (summary.file_calls, summary.host_waits):
        sites[:] = [replace(site, known=site.known and site.known.in_loop(loop)) for site in sites]
