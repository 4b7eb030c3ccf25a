"""Edits each function that a patch stands in for, in a copy of Core: the patch must step aside."""

import ast
import collections
import importlib.util
import json
import random
import shutil

import pytest

from megatron.hotpath.job import catalog
from tests import jobs, venvs

pytestmark = pytest.mark.slow

SEED = 20_26
# A swap that only older Cores need guards nothing in the installed one.
NOT_NEEDED = {
    f"megatron.core.models.common.embeddings.rope_utils:{name}"
    for name in ("_apply_rotary_pos_emb_thd", "_get_thd_freqs_on_this_cp_rank")
}
SURVEY = ("-m", "megatron.hotpath", "patches", "--json")

_spec = importlib.util.spec_from_file_location("tool", jobs.ROOT / "tools/fingerprints.py")
_spec.loader.exec_module(tool := importlib.util.module_from_spec(_spec))


def patches_by_function():
    found = collections.defaultdict(set)
    for patch in catalog.PATCHES:
        for name in (name for swap in patch.swaps for name in swap.stood_for):
            if (
                not patch.opt_in
                and name not in NOT_NEEDED
                and any(tool.definitions(venvs.SITE, name))
            ):
                found[name].add(patch.name)
    return found


def in_rounds(functions, dice):
    """A patch has one edited function in a round, so each edit is seen to be enough."""
    rounds = []
    for name in dice.sample(sorted(functions), len(functions)):
        # Patches may know one function by its names in two modules.
        same = [other for other in functions if other.split(":")[1] == name.split(":")[1]]
        taken = set().union(*(functions[other] for other in same))
        taken |= {p.name for p in catalog.PATCHES if taken & {*p.requires}}
        room = next((each for each in rounds if not taken & each[1]), None)
        if room is None:
            rounds.append(room := ([], set()))
        room[0].append(name), room[1].update(taken)
    return [names for names, _ in rounds]


def edit(node, dice):
    """One small change that leaves the function working."""
    if isinstance(node, ast.ClassDef):
        node = dice.choice([each for each in node.body if isinstance(each, ast.FunctionDef)])
    inside = list(ast.walk(node))
    returns = [each for each in inside if isinstance(each, ast.Return) and each.value]
    tests = [each for each in inside if isinstance(each, ast.If)]
    match dice.choice(
        ["statement", "parameter", *["result"] * bool(returns), *["test"] * bool(tests)]
    ):
        case "statement":
            block = dice.choice([node, *tests]).body
            block.insert(dice.randint(0, len(block)), ast.parse("edited = 1").body[0])
        case "parameter":
            (
                node.args.kwonlyargs.append(ast.arg("edited")),
                node.args.kw_defaults.append(ast.Constant(1)),
            )
        case "result":
            chosen = dice.choice(returns)
            chosen.value = ast.IfExp(ast.Constant(True), chosen.value, ast.Constant(None))
        case "test":
            chosen = dice.choice(tests)
            chosen.test = ast.BoolOp(ast.And(), [chosen.test, ast.Constant(True)])


def survey(copy, names, change):
    """Each patch's state with those functions changed. Their files lose comments and layout."""
    tool._parsed.cache_clear()
    places = [next(tool.definitions(copy, name)) for name in names]
    for _, node in places:
        change(node)
    before = {path: path.read_bytes() for path, _ in places}
    for path in before:
        path.write_text(ast.unparse(tool._parsed(path)))
    options = {"script": SURVEY, "ranks": 1, "device": None, "forked": True}
    output = jobs.run(copy / "run", env={"first": [copy]}, **options).output
    for path, text in before.items():
        path.write_bytes(text)
    found, _ = json.JSONDecoder().raw_decode(output, output.index('{\n  "format"'))
    assert found["megatron"]["path"].startswith(str(copy))
    return {patch["name"]: (patch["state"], patch["detail"]) for patch in found["patches"]}


def test_each_edit_makes_its_patches_step_aside_and_no_other(tmp_path):
    shutil.copytree(venvs.SITE / "megatron", tmp_path / "megatron")
    functions, dice = patches_by_function(), random.Random(SEED)
    control = survey(tmp_path, functions, lambda node: None)
    guarded = set().union(*functions.values())
    assert len(functions) > 60 and {control[patch] for patch in guarded} == {("applied", "")}

    for names in in_rounds(functions, dice):
        states = survey(tmp_path, names, lambda node: edit(node, dice))
        for name in names:
            for patch in functions[name]:
                state, why = states.pop(patch)
                assert state == "skipped" and (name in why or why.startswith("needs")), (name, why)
        # A function may be known by two names.
        others = {p: why for p, (state, why) in states.items() if state != control[p][0]}
        edited = [name.rpartition(":")[2] for name in names]
        assert all(w.startswith("needs") or any(e in w for e in edited) for w in others.values())
