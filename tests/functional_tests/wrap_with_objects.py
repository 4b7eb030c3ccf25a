"""Our script, after it has put callables that are not plain functions on Megatron's functions."""

import dataclasses
import functools
from collections.abc import Callable
from types import FunctionType

from megatron.hotpath.job.patches import cpu

cpu.prepare()

from megatron.training import arguments, training  # noqa: E402

from megatron.hotpath.gpt import main  # noqa: E402


@dataclasses.dataclass
class Announced:
    """It is unhashable, and passes for the function, as a tracing library's proxy does."""

    __wrapped__: Callable
    __class__ = FunctionType

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __call__(self, *args, **kwargs):
        print("the script's object ran", self.__wrapped__.__name__)
        return self.__wrapped__(*args, **kwargs)


for name in ("train", "initialize_megatron", "train_step", "training_log"):
    setattr(training, name, Announced(getattr(training, name)))
arguments.validate_args = functools.partial(arguments.validate_args)
main()
