"""A time limit that runs out by the clock, and the real W&B client."""

import concurrent.futures
import json
import re
import sys

from tests import jobs, venvs
from tests.comparing import STOCK
from tests.functional_tests.test_other_scripts import both, run


def test_a_time_limit_of_two_minutes_stops_both_ranks_with_a_checkpoint(tmp_path):
    # One minute would be all margin, in which upstream's own check runs.
    flags = ["--exit-duration-in-mins", 2, "--train-iters", 1000, "--save", "saved"]
    flags += ["--save-interval", 1000]
    options = {"ranks": 2, "plan": {2: {"count_waits": True}}}
    with concurrent.futures.ThreadPoolExecutor() as pool:  # they sleep for most of the time
        stock, patched = pool.map(
            lambda name, more: run(tmp_path / name, "dawdle", *flags, *more, **options),
            ("stock", "patched"),
            (STOCK, []),
        )
    for job in (stock, patched):
        last = int((job.folder / "saved/latest_checkpointed_iteration.txt").read_text())
        assert [len(steps) for steps in job.steps] == [last, last]
        minutes = float(re.search(r"exiting program after (\S+) minutes", job.output)[1])
        # The step before had ended within the limit.
        began = job.steps[0][-1]["start"] - job.steps[0][0]["start"]
        assert minutes > 2 and began < 120
    for ours, theirs in zip(jobs.numbers(patched), jobs.numbers(stock), strict=True):
        shared = min(len(ours), len(theirs))
        assert ours[:shared] == theirs[:shared]
    asks = ["decide_exit" in str(step["waits"]) for step in patched.steps[0][2:-1]]
    assert asks == sorted(asks) and not asks[0] and asks[-1]


HISTORY = """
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
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
        record = b""
    at += -at % 32768 if -at % 32768 < 7 else 0
print(json.dumps([row for row in rows if row]))
"""


def test_wandb_offline_gets_stocks_values(tmp_path):
    client = jobs.fetched("wandb", "wandb==0.32.0")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    env |= {f"WANDB_{name}_DIR": tmp_path for name in ("CACHE", "CONFIG", "DATA")}
    flags = ["--wandb-project", "p", "--wandb-exp-name", "e", "--wandb-save-dir", "wandb"]
    options = {"ranks": 2, "env": env | {"first": [client]}, "forked": False}

    def history(job):
        (log,) = job.folder.glob("wandb/wandb/offline-run-*/*.wandb")
        done = venvs.run(sys.executable, "-c", HISTORY, log, env=jobs.environment(first=[client]))
        names = ("_step", "lm loss", "grad-norm", "learning-rate", "batch-size")
        return [[row[name] for name in names] for row in json.loads(done.stdout)]

    stock, patched = map(history, both(tmp_path, "nothing", *flags, **options))
    assert patched == stock and [row[0] for row in stock] == [1, 2, 3, 4]
