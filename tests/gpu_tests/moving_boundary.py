"""Our script, which also prints each step's FLOPs, and in step 2 edits the lengths in place."""

from megatron import hotpath

hotpath.install()

from megatron.training import training  # noqa: E402

from megatron.hotpath.gpt import main, step  # noqa: E402
from tests.step_number import step as step_number  # noqa: E402

packed_params, count_flops = step.packed_params, training.num_floating_point_operations


def with_a_shorter_first_document(batch):
    if step_number() == 2:
        batch["cu_seqlens"][0, 1].sub_(4).clamp_(min=4)
        batch["max_seqlen"] += 4
    return packed_params(batch)


def printing(*args, **kwargs):
    print("FLOPs:", flops := count_flops(*args, **kwargs), flush=True)
    return flops


step.packed_params, training.num_floating_point_operations = with_a_shorter_first_document, printing
main()
