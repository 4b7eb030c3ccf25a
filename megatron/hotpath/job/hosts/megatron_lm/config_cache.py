"""No new transformer config for every microbatch.

Upstream's `get_batch` builds one to look at two of its fields. That validates several hundred
settings each time, and with a precision file it opens and parses YAML.

Inside a step we keep the last config for as long as `args` holds the very same values, and hand
out copies. Models are built outside steps, and get a fresh config as before.
"""

import copy
import functools
import operator
from types import ModuleType
from typing import Any

from megatron.hotpath.base.wrapping import Function
from megatron.hotpath.engine import Patch, Swap
from megatron.hotpath.formats.phases import Phase
from megatron.hotpath.job.step import phases

# Megatron keeps its progress in `args`. No config depends on it.
_PROGRESS = {
    "curr_iteration",
    "consumed_train_samples",
    "consumed_valid_samples",
    "skipped_train_samples",
}


class _Remembered:
    def __init__(self, args: Any, config: Any) -> None:
        self.config = config
        self._names = list(vars(args))
        self._pick = operator.attrgetter(*(vars(args).keys() - _PROGRESS))
        self._values = self._pick(args)

    def fits(self, args: Any) -> bool:
        same_names = list(vars(args)) == self._names
        return same_names and all(map(operator.is_, self._pick(args), self._values))


def _cached(original: Function, module: ModuleType) -> Function:
    last: _Remembered | None = None

    @functools.wraps(original)
    def core_transformer_config_from_args(args: Any, *rest: Any, **kwargs: Any) -> Any:
        nonlocal last
        if (
            rest
            or kwargs
            or not (Phase.TRAIN_STEP in phases.stack or Phase.FORWARD in phases.stack)
        ):
            return original(args, *rest, **kwargs)
        if last is None or not last.fits(args):
            last = _Remembered(args, original(args))
        return copy.copy(last.config)

    return core_transformer_config_from_args


SWAPS = (Swap("megatron.training.arguments:core_transformer_config_from_args", _cached),)

PATCH = Patch(
    name="config-cache",
    reason="Upstream's get_batch rebuilds the whole transformer config for every microbatch.",
    swaps=(),
    requires=("phases",),
)
