"""Jobs as a dry run would describe them."""

from megatron.hotpath.planner.messages import Layout, Model, Shape

# The 8B recipe.
DENSE = Model(
    layers=32,
    hidden=4096,
    heads=32,
    query_groups=8,
    query_width=4096,
    key_value_width=2048,
    attention_parameters=4096 * (2 * 4096 + 2048),
    ffn=21504,
    gated=False,
    vocabulary=131072,
    tied=False,
    sequence=8192,
)


def shape(model=DENSE, stages=1, **more):
    return Shape(
        model=model,
        layout=Layout(pipeline=stages),
        global_batch=64,
        microbatches=8,
        ranks=list(range(stages)),
        alike=[min(stage, 1) for stage in range(stages - 1)] + [stages - 1],
        in_flight=list(range(stages, 0, -1)),
        has_engine=True,
        shards_optimizer=True,
        recomputable=["mlp"],
        **more,
    )
