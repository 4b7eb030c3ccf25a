"""Works out which samples a step took from its loader, and reads them again for a rerun.

Nothing is kept in a healthy step: Megatron's samplers can be wound back to any point.
"""

import copy
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

from megatron.hotpath.job.step import threads

_IN_ORDER, _SHUFFLED = "MegatronPretrainingSampler", "MegatronPretrainingRandomSampler"


def _loader_iterator(iterator: Any) -> Any:
    """Return torch's iterator inside Megatron's, or None if it has another kind of loader."""
    inner = getattr(iterator, "iterable", None)
    # A cyclic loader is a generator that loops over torch's iterator.
    found = gc.get_referents(inner) if isinstance(inner, types.GeneratorType) else [inner]
    for each in (each for each in found if isinstance(each, Iterator)):
        sampler = type(getattr(each, "_index_sampler", None))
        if sampler.__name__ in (_IN_ORDER, _SHUFFLED) and sampler.__module__.startswith(
            "megatron."
        ):
            return each
    return None


def indices(iterator: Any, microbatches: int) -> list[list[int]]:
    """Return the samples of the iterator's last microbatches, or [] if they are not known."""
    loader = _loader_iterator(iterator)
    if loader is None or (before := loader._num_yielded - microbatches) < 0:
        return []
    sampler = copy.copy(loader._index_sampler)
    if type(sampler).__name__ == _SHUFFLED:  # it counts as it goes, and workers make it run ahead
        before -= getattr(loader, "_send_idx", loader._num_yielded)
    sampler.consumed_samples += before * sampler.micro_batch_times_data_parallel_size
    found = [[int(index) for index in batch] for batch in itertools.islice(sampler, microbatches)]
    return found if len(found) == microbatches else []


def read_again(iterator: Any, samples: list[list[int]], seconds: float) -> list[Any]:
    """Return those microbatches, or [] if the dataset raises or does not give them in time."""
    loader, batches = _loader_iterator(iterator), []

    def read() -> None:
        try:
            for batch in samples:
                batches.append(loader._collate_fn([loader._dataset[index] for index in batch]))
        except Exception:  # such as a dataset that only its workers can open
            batches.clear()

    reader = threads.start("nan-batches", read)
    reader.join(seconds)
    return [] if reader.is_alive() else batches
