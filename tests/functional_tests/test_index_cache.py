"""A job whose nodes do not share the datasets' index cache is told so."""

from pathlib import Path

import pytest

from tests import asking, datasets, jobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "Set --data-cache-path"), (["--data-cache-path", "cache"], "is not shared")],
)
def test_a_cache_on_rank_0s_own_disk(tmp_path, flags, advice):
    for node in ("node0", "node1"):
        datasets.write_dataset(tmp_path / node / "text", documents=20)
    flags = [*jobs.MODEL, *jobs.MOCK[1:], "--data-path", "text", "--split", "100,0,0", *flags]
    script = [Path(__file__).with_name("on_own_disk.py")]
    run = tmp_path / "run"
    jobs.run(tmp_path, *flags, "--hotpath-dir", run, script=script, forked=True, check=False)
    failure = asking.failure(run)
    assert (failure["kind"], failure["rank"]) == ("error", 1) and advice in failure["advice"]
    assert "Rank 0 built" in failure["evidence"] and "rank 1 cannot see" in failure["evidence"]
