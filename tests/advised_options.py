"""Finds the options that advice names in a loop other than Megatron-LM's and Bridge's."""

import re

from megatron.hotpath.formats import known_sites
from megatron.hotpath.formats.advice import other_loops
from megatron.hotpath.formats.advice.setup import Setup
from tests import advising

LOOPS = ("swift", "verl", "slime", "nemo_rl", "core", "a later version's")
_OPTION = re.compile(r"--[a-z][\w-]+|\b[A-Za-z_]{2,}(?:\.[a-z_][a-z_0-9]+)+")
# Slurm's flags, `hotpath capture`'s, and Python's functions.
_NO_OPTIONS = set(
    """
    --cpus-per-task --mem --steps gc.collect gc.disable os._exit sys.exit torch.compile
    torch.cuda.set_per_process_memory_fraction
    """.split()
)
_JOBS = [
    {},
    {"use_distributed_optimizer": False, "use_cpu_initialization": True},
    {"use_distributed_optimizer": True, "moe_router_enable_expert_bias": True},
    {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1},
    {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True},
]


def named_in(text):
    return set(_OPTION.findall(text)) - _NO_OPTIONS


def in_the_table(loop):
    """Return the options in a loop's own table of names."""
    names = other_loops.NAMES[Setup(other_loop=loop).loop]
    return named_in(" ".join([*names.values(), other_loops.ENGINE_IN_RL * (loop == "verl")]))


def all_wordings(loop):
    """Return each remedy's words for several jobs, and each known site's, as one text."""
    model = {"num_layers": 16, "num_moe_experts": 4, "fp16": True, "overlap_grad_reduce": False}
    setups = [
        Setup(other_loop=loop, settings=job and model | job, world_size=8, stages=4, slow_stage=at)
        for job in _JOBS
        for at in range(4)
    ]
    words = [each.worded(setup) for each in advising.REMEDIES.values() for setup in setups]
    for site in known_sites.SITES:
        for file in site.files:
            stack = [(f"megatron/{file}", site.functions[0])]
            if found := known_sites.explain(stack, site.cause, loop):
                words += [found.purpose, found.otherwise]
    return " ".join(words)


def refuse_foreign_options(text, loop):
    """Fail if the text names an option, a command or a patch that is of no use in that loop."""
    # The compatibility tests check these with the tables' names.
    more = {"BlendedMegatronDatasetConfig.mmap_bin_files", other_loops.CORE["path_to_cache"]}
    if loop == "swift":
        more.add("--save_total_limit")
    assert named_in(text) <= in_the_table(loop) | more, text
    useless = ("hotpath plan", "hotpath verify", "cuda_graph", *other_loops.IDLE_PATCHES)
    assert not [words for words in useless if words in text], text
