"""Stops Megatron building a new transformer config for every microbatch.

Upstream's `get_batch` builds one to look at two of its fields. That validates several hundred
settings each time, and with a precision file it opens and parses YAML.

Inside a step we keep the last config for as long as `args` holds the very same values, and hand
out copies that share only what `args` holds. Models are built outside steps, and get a fresh one.
"""

import copy
import operator
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import ITSELF, Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.loops import MEGATRON_LM
from megatron.hotpath.job.step import phases

# Megatron keeps its progress in `args`. No config depends on it.
_PROGRESS = {
    "curr_iteration",
    "consumed_train_samples",
    "consumed_valid_samples",
    "skipped_train_samples",
}
_MUTABLE = (list, dict, set)
_CONFIGS = (
    "megatron.core.model_parallel_config:ModelParallelConfig",
    "megatron.core.transformer.transformer_config:TransformerConfig",
    "megatron.core.transformer.transformer_config:MLATransformerConfig",
    "megatron.core.transformer.heterogeneous.heterogeneous_config:HeterogeneousTransformerConfig",
)
_HELPERS = (
    "megatron.training.argument_utils:_apply_yarn_config_from_args",
    "megatron.training.argument_utils:_mfsdp_v2_disables_pipeline_output_dealloc",
    "megatron.training.argument_utils:_model_rng_config",
    "megatron.training.argument_utils:_wide_residual_config_from_args",
)


class _CachedConfig:
    def __init__(self, args: Any, config: Any) -> None:
        self._config = config
        self._names = list(vars(args))
        self._pick = operator.attrgetter(*(vars(args).keys() - (_PROGRESS - vars(config).keys())))
        self._values = self._pick(args)
        self._lists = [value for value in self._values if type(value) in _MUTABLE]
        self._contents = list(map(copy.copy, self._lists))
        shared = set(map(id, self._lists))
        self._own = [
            name
            for name, value in vars(config).items()
            if type(value) in _MUTABLE and id(value) not in shared
        ]

    def fits(self, args: Any) -> bool:
        return (
            list(vars(args)) == self._names
            and all(map(operator.is_, self._pick(args), self._values))
            and self._lists == self._contents
        )

    def config(self) -> Any:
        config = copy.copy(self._config)
        vars(config).update({name: copy.copy(getattr(config, name)) for name in self._own})
        return config


def _cached(original: Function) -> Function:
    last: _CachedConfig | None = None

    def core_transformer_config_from_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        nonlocal last
        if (
            rest
            or kwargs
            or not (Phase.TRAIN_STEP in phases.stack or Phase.FORWARD in phases.stack)
        ):
            return original(args, *rest, **kwargs)
        if last is None or not last.fits(args):
            last = _CachedConfig(args, original(args))
        return last.config()

    return core_transformer_config_from_args


PATCH = Patch(
    name="config-cache",
    reason="Upstream's get_batch rebuilds the whole transformer config for every microbatch.",
    swaps=(
        Swap(
            "megatron.training.arguments:core_transformer_config_from_args",
            _cached,
            loop=MEGATRON_LM.module,
            stands_for=(ITSELF, *_HELPERS, *(f"{kind}.__post_init__" for kind in _CONFIGS)),
        ),
    ),
    requires=("phases",),
)
