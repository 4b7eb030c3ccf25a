"""The logging flags of upstream's release configurations, with the real W&B client, offline."""

import json
import re
import sys

from tests import jobs, printed, venvs

FLAGS = """
    --log-params-norm --log-num-zeros-in-grad --log-throughput --log-timers-to-tensorboard
    --log-memory-to-tensorboard --exit-signal-handler --exit-duration-in-mins 220
    --wandb-project p --wandb-exp-name e --wandb-save-dir wandb
""".split()

_HISTORY = """
import json, struct, sys
from pathlib import Path
from wandb.proto.wandb_internal_pb2 import Record

# A LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes.
data, at, record, rows = Path(sys.argv[1]).read_bytes(), 7, b"", []
while at + 7 <= len(data):
    _, length, kind = struct.unpack_from("<IHB", data, at)
    record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
    if kind in (1, 4):
        items = Record.FromString(record).history.item
        rows.append({item.key or item.nested_key[0]: item.value_json for item in items})
        record = b""
    at += -at % 32768 if -at % 32768 < 7 else 0
print(json.dumps([row for row in rows if row]))
"""
# These differ between any two runs, so only their presence is compared.
_MEASURED = re.compile(r"time$|^_timestamp$|^throughput|^mem")


def client():
    return jobs.fetched("wandb", "wandb==0.32.0")


def environment(folder):
    """For `jobs.environment`. W&B opens no connection, and writes only below `folder`."""
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    env |= {f"WANDB_{name}_DIR": folder for name in ("CACHE", "CONFIG", "DATA")}
    return env | {"first": [client()]}


def wandb_history(job):
    """Each row of the run's history, with its values as JSON text, so that 1 is not 1.0."""
    (log,) = job.folder.glob("wandb/wandb/offline-run-*/*.wandb")
    done = venvs.run(sys.executable, "-c", _HISTORY, log, env=jobs.environment(first=[client()]))
    return json.loads(done.stdout)


def wandb_rows(job):
    """The history without our own scalars, and without the values that are measured."""
    return [
        {
            name: None if _MEASURED.search(name) else text
            for name, text in row.items()
            if not name.startswith("hotpath/")
        }
        for row in wandb_history(job)
    ]


def logged(job):
    """All that a job gave the log, TensorBoard and W&B, but for times and memory."""
    lines = re.findall(r"iteration +\d+/.*", job.output)
    return {
        "log": [re.sub(r"(\(ms\)|GPU\)): \S+", r"\1", line) for line in lines],
        "tensorboard": {
            tag: [step for step, _ in series] if _MEASURED.search(tag) else series
            for tag, series in printed.scalars(job).items()
        },
        "wandb": wandb_rows(job),
    }


def assert_logged_alike(stock, patched, steps):
    theirs, ours = logged(stock), logged(patched)
    assert ours == theirs
    assert [int(row["_step"]) for row in theirs["wandb"]] == list(steps) and theirs["log"]
    for name in ("lm loss", "grad-norm", "num-zeros", "params-norm"):
        assert [step for step, _ in theirs["tensorboard"][name]] == list(steps)
        assert all(name in row for row in theirs["wandb"])
