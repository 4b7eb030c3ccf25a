"""The search's arithmetic, and the flags that it writes."""

import msgspec
import pytest

from megatron.hotpath.planner import layouts
from megatron.hotpath.planner.arithmetic import Arithmetic, Cluster, layers_by_stage
from megatron.hotpath.planner.messages import Layout
from tests.unit_tests.planner.shapes import DENSE, shape

NODE, CLUSTER = Cluster(8, 8, 64), Cluster(64, 8, 512)
PARAMETERS = 8_053_063_680  # the 8B recipe's, without its norms


def counts(cluster=CLUSTER, model=DENSE, **layout):
    return Arithmetic(model, Layout(**layout), cluster).counts()


def test_data_parallelism_scatters_gradients_and_gathers_weights():
    alone, sent = counts(NODE), PARAMETERS * (4 + 2) * 7 / 8
    assert (alone.bubble, alone.recomputed_flops, alone.bytes_between_nodes) == (0, 0, 0)
    assert alone.bytes_within_nodes == sent
    assert Arithmetic(DENSE, Layout(), NODE).memory(0).state == PARAMETERS * (2 + 4 + 12 / 8)


def test_a_ring_leaves_each_node_once():
    across = counts()
    assert across.bytes_within_nodes == pytest.approx(7 * across.bytes_between_nodes)
    # With a node to each replica, every byte of data parallelism crosses.
    assert counts(tensor=8).bytes_between_nodes == PARAMETERS / 8 * 6 * 7 / 8


def test_the_bubble_follows_the_microbatches_and_the_busiest_stage():
    model = msgspec.structs.replace(DENSE, vocabulary=0)
    assert counts(model=model, pipeline=4).bubble == pytest.approx(3 / 32)
    assert counts(model=model, pipeline=4, chunks=2).bubble == pytest.approx(3 / 64)
    assert counts(model=model, pipeline=4, micro_batch=2).bubble == pytest.approx(3 / 16)
    assert counts(model=model, pipeline=4, ends=(7, 7)).bubble == pytest.approx(3 / 32 + 1 / 8)
    assert counts(model=model, recompute="full").recomputed_flops == pytest.approx(1 / 3)


@pytest.mark.parametrize("layers", [32, 61, 126])
def test_every_candidate_keeps_the_batch_and_the_layers(layers):
    model = msgspec.structs.replace(DENSE, layers=layers, experts=24, expert_layers=layers)
    found = list(layouts.candidates(shape(model), Cluster(48, 8, 96)))
    assert len(found) == len(set(found))
    for each in found:
        replicas, left = divmod(48, each.tensor * each.pipeline * each.context)
        assert not left and 96 % (replicas * each.micro_batch) == 0
        assert 24 % each.expert == 48 // each.pipeline % each.expert == 8 % each.tensor == 0
        split = layers_by_stage(model, each)
        assert sum(split) == layers and min(split) > 0 and split[0] % each.chunks == 0
    for field in ("tensor", "pipeline", "context", "expert", "micro_batch", "recompute", "ends"):
        assert len({getattr(each, field) for each in found}) > 1


def test_flags_that_cannot_be_overridden_are_removed():
    given = """
        --lr 1 --tensor-model-parallel-size=4 --tp-comm-overlap --sequence-parallel
        --recompute-modules core_attn mlp --use-distributed-optimizer --global-batch-size 64
        --num-layers-per-virtual-pipeline-stage 2 --micro-batch-size 1 --save a=b
    """.split()
    changes = layouts.as_flags(given, Layout(pipeline=2, ends=(17, 15)), shape(), 64)
    assert " ".join(changes.add) == (
        "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 "
        "--decoder-first-pipeline-num-layers 17 --decoder-last-pipeline-num-layers 15"
    )
    assert changes.remove == [
        "--tp-comm-overlap",
        "--sequence-parallel",
        "--recompute-modules",
        "--num-layers-per-virtual-pipeline-stage",
    ]
    assert changes.flags[:4] == ["--lr", "1", "--save", "a=b"]
    assert set(changes.flags) >= {*changes.add, "--use-distributed-optimizer"}
    assert set(changes.flags).isdisjoint([*changes.remove, "core_attn", given[2]])


def test_a_deep_pipeline_gives_its_ends_the_layers_that_are_over():
    model = msgspec.structs.replace(DENSE, layers=36)
    found = layouts.candidates(shape(model), Cluster(16, 8, 64))
    assert {each.ends for each in found if each.pipeline == 16} == {(4, 4)}


def test_packed_samples_stay_alone_in_their_microbatch():
    assert {each.micro_batch for each in layouts.candidates(shape(packed=True), NODE)} == {1}


@pytest.mark.parametrize(
    ("layout", "keeps"),
    [(Layout(expert=2), True), (Layout(), False), (Layout(expert=2, pipeline=2), False)],
)
def test_a_flag_goes_where_the_layout_lacks_what_it_needs(layout, keeps):
    given = ["--overlap-moe-expert-parallel-comm", "--hotpath-disable", "all"]
    flags = layouts.as_flags(given, layout, shape(), 64).flags
    assert flags[: 2 + keeps] == given[not keeps :]
