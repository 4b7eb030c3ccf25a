"""Lets Megatron start without Transformer Engine or Apex.

Megatron's defaults assume both. Where one is missing we change only the defaults that cannot work
without it, and say so once. A flag that asks for the missing library outright stops the run.
"""

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.base import console, settings
from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Call, NotNeeded, Patch, Swap
from megatron.hotpath.job.loops.megatron_lm import MEGATRON_LM, flags_in_use
from megatron.hotpath.job.patches.startup import attention_memory
from megatron.hotpath.job.patches.startup import patch as startup

# Each flag's name in `args`, and its value when it is off.
_NEED_TRANSFORMER_ENGINE = {
    "--fp8-format": ("fp8", None),
    "--fp4-format": ("fp4", None),
    "--context-parallel-size": ("context_parallel_size", 1),
    "--tp-comm-overlap": ("tp_comm_overlap", False),
    "--te-rng-tracker": ("te_rng_tracker", False),
    "--use-precision-aware-optimizer": ("use_precision_aware_optimizer", False),
}


def _silence_fallback_warnings() -> None:
    """Silence warnings that Megatron repeats from many modules on every rank. We print one line."""
    for text in (
        "Transformer Engine and Apex are not installed",
        "Apex is not installed",
        r"Only transformer-engine.* your version is 0\.0",
    ):
        warnings.filterwarnings("ignore", message=text)


def _have(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:  # any other error is a broken install, which should be seen
        return False
    return True


def _refuse(flag: str, library: str) -> None:
    cpu = settings.current.device == "cpu"
    lack = "cannot run with --hotpath-device cpu" if cpu else "is not installed"
    console.stop(UsageError(f"{flag} needs {library}, which {lack}"))


def choose_layers(args: Any) -> None:
    wanted: dict[str, Any] = {}
    have_engine = _have("transformer_engine.pytorch")
    if not have_engine:
        if "--transformer-impl" in settings.current.given and args.transformer_impl != "local":
            _refuse(f"--transformer-impl {args.transformer_impl}", "Transformer Engine")
        for flag in flags_in_use(args, _NEED_TRANSFORMER_ENGINE):
            _refuse(flag, "Transformer Engine")
        wanted |= {"transformer_impl": "local", "apply_rope_fusion": False}
        if not _have("apex.normalization") or args.normalization != "LayerNorm":  # torch's norms
            if args.sequence_parallel and args.tensor_model_parallel_size > 1:
                _refuse("--sequence-parallel", "Transformer Engine")
            wanted["no_persist_layer_norm"] = True
        if not _have("scaled_masked_softmax_cuda"):
            wanted["masked_softmax_fusion"] = False
    if not _have("fused_weight_gradient_mlp_cuda"):
        wanted["gradient_accumulation_fusion"] = False

    changed = {name: value for name, value in wanted.items() if getattr(args, name, value) != value}
    vars(args).update(changed)
    if changed:
        what = "Apex" if have_engine else "Transformer Engine, so Megatron's local layers are used"
        console.say(f"no {what}: " + ", ".join(f"{k}={v}" for k, v in changed.items()))


@contextlib.contextmanager
def _validating(args: Any, call: Call) -> Iterator[None]:
    if startup.lacks_a_device():  # one of upstream's tools, or a job that is about to stop
        yield
        return
    choose_layers(args)
    yield
    if settings.current.device == "cuda":
        attention_memory.warn_if_large(args)


def _with_mocked_classes(original: Function) -> Function:
    """Let multi-token prediction ask for a layer's kind, as it does from Core 0.20.

    Without Transformer Engine, the classes that it gives to `isinstance` are mocks.
    """
    if _have("transformer_engine.pytorch"):
        raise NotNeeded("Transformer Engine is installed")

    def is_inference_column_parallel_linear(module: Any) -> Any:
        try:
            return original(module)
        except TypeError:
            return False

    return is_inference_column_parallel_linear


PATCH = Patch(
    name="local-layers",
    reason="Megatron's defaults fail where Transformer Engine or Apex is not installed.",
    swaps=(
        MEGATRON_LM.around_validation(_validating),
        Swap(
            "megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear",
            _with_mocked_classes,
            optional=True,
        ),
    ),
    essential=True,
    on_install=_silence_fallback_warnings,
)
