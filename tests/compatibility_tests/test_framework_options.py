"""Each option that we advise exists in the released ms-swift, verl or Core. None is imported."""

import ast
import re

import pytest
import yaml

from megatron.hotpath.formats.advice import other_loops
from tests import jobs
from tests.advised_options import all_wordings, in_the_table, named_in

_CORE_FILES = {
    "TransformerConfig": ["transformer/transformer_config.py", "model_parallel_config.py"],
    "DistributedDataParallelConfig": ["distributed/distributed_data_parallel_config.py"],
    "OptimizerConfig": ["optimizer/optimizer_config.py"],
    "BlendedMegatronDatasetConfig": ["datasets/blended_megatron_dataset_config.py"],
}
_OVERRIDES = {
    "override_transformer_config": "TransformerConfig",
    "override_ddp_config": "DistributedDataParallelConfig",
}


def source(name, version):
    return jobs.fetched(f"sources/{name}-{version}", "--no-deps", f"{name}=={version}")


def fields(*paths):
    """Return the annotation of each field of the files' classes."""
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    lines = [line for node in nodes if isinstance(node, ast.ClassDef) for line in node.body]
    return {
        line.target.id: ast.unparse(line.annotation)
        for line in lines
        if isinstance(line, ast.AnnAssign)
    }


def core_fields(config, version):
    return fields(*(jobs.core(version) / "megatron/core" / file for file in _CORE_FILES[config]))


def advised(loop):
    """Return the loop's options that advice can name, without those of Core's datasets."""
    found = in_the_table(loop) | named_in(all_wordings(loop))
    return {name for name in found if loop == "core" or not name.startswith("Blended")}


def has_key(config, key):
    for part in key.split("."):
        if not isinstance(config, dict) or part not in config:
            return False
        config = config[part]
    return True


@pytest.mark.parametrize("version", jobs.CORES)
def test_cores_fields(version):
    known = {f"{config}.{name}" for config in _CORE_FILES for name in core_fields(config, version)}
    assert set() < advised("core") <= known


def test_ms_swifts_options():
    options = fields(source("ms-swift", "4.6.0") / "swift/megatron/arguments/megatron_args.py")
    assert set() < advised("swift") <= {f"--{name}" for name in options}
    values = re.findall(r"--(\w+) (\w+)", all_wordings("swift"))
    chosen = [(name, value) for name, value in values if options[name].startswith("Literal")]
    assert chosen and all(repr(value) in options[name] for name, value in chosen)
    assert all("bool" in options[name] for name, value in values if value in ("true", "false"))


def test_verls_overrides():
    folder = source("verl", "0.9.1") / "verl/trainer/config"
    sft, engine, rl = (
        yaml.safe_load((folder / f"{name}.yaml").read_text())
        for name in ("sft_trainer_engine", "engine/megatron", "_generated_ppo_megatron_trainer")
    )
    roles = [rl["actor_rollout_ref"]["actor"], rl["critic"]]
    engines = [engine, *(role["megatron"] for role in roles)]
    options = advised("verl")
    assert len(options) > 20
    for option in options:
        match option.split("."):
            case ["engine", section, field]:
                assert all(section in each for each in engines), option
                assert field in core_fields(_OVERRIDES[section], "0.18.2"), option
            case ["engine", key]:
                assert all(key in each for each in engines), option
            case _:
                assert has_key(sft, option) or has_key(rl, option), option
    for name in other_loops.VERL.values():
        for_sft, _, for_rl = name.partition("in RL")
        if not for_sft.startswith(("engine.", "++")):
            assert all(has_key(sft, key) for key in named_in(for_sft)), name
            assert all(has_key(rl, key) for key in named_in(for_rl or for_sft)), name
            assert all(key in role for key in re.findall(r"ppo_\w+", for_rl) for role in roles)
