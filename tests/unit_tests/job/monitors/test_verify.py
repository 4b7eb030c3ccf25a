"""The parts of verify that run in the job: the redirected settings, and the digests."""

from types import SimpleNamespace

import pytest
import torch

from megatron.hotpath.job.monitors.verify import digests
from megatron.hotpath.job.monitors.verify.outputs import Redirection


def test_what_a_resume_reads_stays_until_it_has_been_read(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tracker := tmp_path / "tracker").write_text("skip 7")
    kept = {"load": "run", "non_persistent_global_ckpt_dir": "fast", "wandb_save_dir": None}
    config = SimpleNamespace(
        save="run",
        dataloader_save="loader",
        result_rejected_tracker_filename=str(tracker),
        non_persistent_save_interval=5,
        comet_project="p",
        **kept,
    )
    outputs = Redirection(scratch)
    outputs.apply([config])
    assert outputs.holds(config.save) and config.dataloader_save == "loader"
    outputs.apply([config], resumed=True)
    assert outputs.holds(config.dataloader_save) and kept.items() <= vars(config).items()
    (copy,) = scratch.glob("tracker*")
    assert (config.result_rejected_tracker_filename, copy.read_text()) == (str(copy), "skip 7")
    assert config.non_persistent_save_interval is config.comet_project is None
    assert outputs.turned_off == {"comet_project"}


@pytest.mark.parametrize("written", [False, True])
def test_a_cache_is_redirected_only_if_the_job_writes_it(tmp_path, written):
    config = SimpleNamespace(ckpt_pg_tensors_cache_path="c", ckpt_pg_tensors_cache_create=written)
    (outputs := Redirection(tmp_path)).apply([config])
    assert outputs.holds(config.ckpt_pg_tensors_cache_path) == written


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("weight", {"weights"}),
        ("bias", {"weights"}),
        ("cache", set()),
        ("main", {"optimizer state"}),
        ("moment", {"optimizer state"}),
    ],
)
def test_one_bit_changes_a_digest(name, changed):
    model = torch.nn.Linear(3, 3, bias=False, dtype=torch.bfloat16)
    model.register_buffer("expert_bias", torch.ones(()))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    main = model.weight.detach().float()
    main.grad = torch.ones_like(main)
    (adam := torch.optim.Adam([main])).step()
    members = [SimpleNamespace(optimizer=None), SimpleNamespace(optimizer=adam)]
    optimizer = SimpleNamespace(chained_optimizers=members)
    tensors = {"weight": model.weight, "bias": model.expert_bias, "cache": model.cache}
    tensors |= {"main": main, "moment": adam.state[main]["exp_avg"]}

    before = digests.of([model], optimizer)
    tensors[name].detach().view(-1).view(torch.uint8)[0] ^= 1
    after = digests.of([model], optimizer)
    assert {part for part in before if before[part] != after[part]} == changed
