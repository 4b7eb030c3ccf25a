"""Reads the timers' tables and the audit from a job's output, and what it gave TensorBoard."""

import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def tables(job):
    """The heading's steps -> a timer's name -> the rest of its line."""
    found = re.findall(r"timers, steps? ([\d-]+),.*\n((?:\[hotpath\]   .*\n)+)", job.output)
    return {steps: dict(re.findall(r"   (\S+) \.*: (.*)", text)) for steps, text in found}


def pair(text, after=""):
    return [float(ms) for ms in re.search(rf"{after}\(([\d.]+), ([\d.]+)\)", text).groups()]


def audit(job, heading):
    """The sites under a heading, each as its text."""
    text = job.outputs[0].replace("[hotpath] ", "")
    section = re.search(rf"^{heading}.*\n((?:  .*\n)*)", text, re.MULTILINE)[1]
    return re.findall(r"^  \S.*\n(?:    .*\n)*", section, re.MULTILINE)


def scalars(job, ours=False):
    """Tag -> its steps and values: Megatron's and the script's, or else those under hotpath/."""
    events = EventAccumulator(str(job.folder / "tb")).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("hotpath/") == ours]
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}
