"""Runs a job, takes the advice that the table gives for its real start line, and runs it again."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path

import msgspec
import numpy as np

from megatron.hotpath.formats.advice import names, table, variables
from megatron.hotpath.formats.advice.remedy import Remedy
from megatron.hotpath.formats.advice.setup import Setup
from megatron.hotpath.formats.record import Start
from tests import bridge, jobs, sft, simgpu
from tests.gpu_tests import gpu

REMEDIES = {
    name: each
    for module in (table, variables)
    for name, each in vars(module).items()
    if isinstance(each, Remedy)
}
# No one of these can supply what another lacks, so they share a job even when the rest do not.
_INDEPENDENT = {
    *vars(variables),
    *"NCCL_LOG KEEP_THE_CACHE STEADY_GC MANUAL_GC MORE_WORKERS".split(),
}
_INDEPENDENT |= {
    *"SAVE_LESS_OFTEN LOG_LESS_OFTEN FEWER_SCALARS SHARED_CACHE BUILDER_THREADS".split()
}
# The simulated GPU cannot hand an expandable segment to the process that saves.
_NOT_SIMULATED = {"EXPANDABLE_SEGMENTS", "ASYNC_SAVE"}

STEPS = 5  # a CUDA graph is captured in the fourth, and replayed in the fifth
_BASE = [*jobs.MODEL, "--train-iters", STEPS, "--num-layers", 4, "--global-batch-size", 16]
_SCRIPT_OF_0_17 = jobs.ROOT / "tests/compatibility_tests/pretrain_0_17.py"
_BRIDGE_SCRIPT = jobs.ROOT / "tests/compatibility_tests/on_gpu/planted_bridge.py"


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of job. On the simulated GPU, rank 0 of several runs alone, and computes nothing."""

    flags: str = "--bf16"
    ranks: int = 2
    layers: str = "engine"  # or "local", or "cpu"
    data: str = "mock"  # or "indexed", or "conversations"
    env: dict = dataclasses.field(default_factory=dict)
    core: str | None = None
    bridge: dict | None = None  # the changes to Bridge's config, by section, in place of flags
    facts: dict = dataclasses.field(default_factory=dict)  # what a start line does not show
    settings: dict = dataclasses.field(default_factory=dict)  # what it is taken to show


def _data(kind, folder):
    if kind.data == "conversations":
        return sft.flags(folder, samples=256)
    if kind.data == "mock":
        return jobs.MOCK
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    folder.mkdir(parents=True)
    for name in "ab":
        builder = IndexedDatasetBuilder(str(folder / f"{name}.bin"))
        for _ in range(64):
            builder.add_document(np.arange(200), [200])
        builder.finalize(str(folder / f"{name}.idx"))
    return ["--data-path", 1, folder / "a", 1, folder / "b", "--split", "100,0,0", *jobs.MOCK[1:]]


def _without(flags, flag):
    starts = itertools.accumulate(flags, lambda last, word: word if word[:2] == "--" else last)
    return [word for word, start in zip(flags, starts, strict=True) if start != flag]


def _run_bridge(kind, folder, changes, flags, env):
    config = {"train": {"train_iters": STEPS}, "logger": {"log_interval": 1}, "model": {}}
    for section, values in kind.bridge.items():
        config[section] = config.get(section, {}) | values
    for setting, value in changes.items():
        section, _, field = names.name(setting, "bridge").rpartition(".")
        config.setdefault(section, {})[field] = value
    path = simgpu.in_front("PYTHONPATH", bridge.path(), jobs.core("0.21.0"), jobs.ROOT)
    env |= {"CHANGES": json.dumps(config), "PYTHONPATH": path}
    options = {"layers": "engine", "values": False, "forked": False}
    return gpu.run(folder, *flags, script=(_BRIDGE_SCRIPT,), env=env, **options)


def _run(kind, data, folder, changes):
    """Run the job with `changes`, written as the advice writes them. Return its setup."""
    flags = [] if kind.bridge is not None else [*map(str, [*_BASE, *data]), *kind.flags.split()]
    env, fields = dict(kind.env), {}
    for setting, value in changes.items():
        if setting.isupper():
            env[setting] = value
        elif kind.bridge is not None and not setting.startswith(names.PATCH):
            fields[setting] = value
        elif value is None:
            flags = _without(flags, names.name(setting, "megatron_lm"))
        else:
            flags += names.spell(setting, value, "megatron_lm").split()
    flags += ["--hotpath-dir", "record"]
    if kind.data == "conversations":
        env |= sft.environment(folder)
    options = {"core_version": kind.core}
    if kind.core == "0.17.1":
        options["script"] = ("-m", "megatron.hotpath.run", _SCRIPT_OF_0_17)
    if kind.layers == "cpu":
        jobs.run(folder, *flags, ranks=kind.ranks, env=env, forked=True, **options)
    else:
        env |= {"TORCHDYNAMO_DISABLE": 1} | (
            {"SIMGPU_WORLD_SIZE": kind.ranks} if kind.ranks > 1 else {}
        )
        if kind.bridge is not None:
            _run_bridge(kind, folder, fields, flags, env)
        else:
            gpu.run(folder, *flags, layers=kind.layers, values=kind.ranks == 1, env=env, **options)
    first, *_, last = Path(folder, "record/rank-00000.jsonl").read_bytes().splitlines()
    assert json.loads(last)["step"] == STEPS
    start = msgspec.json.decode(first, type=Start)
    return Setup.of(start, settings=start.settings | kind.settings, **kind.facts)


def _after(setup, changes):
    environment = {name: value or "" for name, value in changes.items() if name.isupper()}
    settings, environment = {**setup.settings, **changes}, {**setup.environment, **environment}
    if "mixed_precision" in changes:
        settings["fp16"] = False
    chunks = changes.get("virtual_pipeline_model_parallel_size") or setup.chunks
    return dataclasses.replace(setup, settings=settings, environment=environment, chunks=chunks)


def _groups(setup, together):
    """Split the advice that fits into jobs. Pieces share one if neither changes the other."""

    def leaves(first, second):
        after = _after(setup, REMEDIES[first].changes_for(setup))
        same = REMEDIES[second].changes_for(after) == REMEDIES[second].changes_for(setup)
        return same and REMEDIES[second].fits(after)

    def agree(one, other):
        may = (together or {one, other} <= _INDEPENDENT) and {one, other} != _NOT_SIMULATED
        return may and leaves(one, other) and leaves(other, one)

    groups = []
    for name in (name for name, each in REMEDIES.items() if each.fits(setup)):
        if name == "ASYNC_SAVE" and not setup.has("save_interval"):
            continue  # only a finding about saves gives it
        group = next((g for g in groups if all(map(functools.partial(agree, name), g))), None)
        groups.append([name]) if group is None else group.append(name)
    return groups


def follow_all_advice(kind, folder, together=True):
    """Run the job with each piece of advice that fits it, and return their names."""
    data = _data(kind, folder / "data")
    setup, followed, failures = _run(kind, data, folder / "before", {}), set(), []
    for group in _groups(setup, together):
        changes, flags = {}, kind.flags.split()
        for name in group:
            changes |= REMEDIES[name].changes_for(setup)
            flags = functools.reduce(_without, REMEDIES[name].drops(setup), flags)
        try:
            after = _run(
                dataclasses.replace(kind, flags=" ".join(flags)), data, folder / group[0], changes
            )
        except AssertionError as error:
            failures.append(f"{group} with {changes}: {str(error)[-1500:]}")
            continue
        # Megatron takes some flags and turns them off again. Text and paths are not recorded.
        for setting, value in changes.items():
            if isinstance(value, int | float) or setting.startswith(names.PATCH):
                assert after.get(setting) == value, f"{setting} had no effect in {group}"
        followed |= set(group)
    assert not failures, "\n\n".join(failures)
    return followed


def force(kind, folder, changes):
    """Run the job with changes that the table withholds from it."""
    _run(kind, _data(kind, folder / "data"), folder / "forced", changes)
