"""Read an epoch through Megatron's own dataset, sampler and loader workers.

Call the methods of `Epoch` in a child process. Megatron's index reader stays alive in an
`lru_cache`, which keeps its file mapped, and a mapped page cannot be evicted.
"""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.hotpath.base.errors import HotpathError, UsageError
from megatron.hotpath.base.quiet import quietly
from megatron.hotpath.engine import Engine, State, current
from megatron.hotpath.storage.dataset import Blend
from megatron.hotpath.storage.page_cache import fetched_bytes
from megatron.hotpath.storage.timing import RankReads, emulate
from megatron.hotpath.storage.workload import Workload

_FIRST_SEED = 1234


def import_megatron() -> None:
    """Import Megatron in the parent, so that no epoch counts the import's time or its reads."""
    try:
        with quietly():
            import megatron.core.datasets.blended_megatron_dataset_builder
            import megatron.core.datasets.helpers
            import megatron.training.datasets.data_samplers  # noqa: F401

            _tokenizer()  # the first one imports every tokenizer library
    except ImportError as error:
        raise UsageError(
            f"this needs Megatron Core 0.17 or later, with its dataset helper built ({error})"
        ) from None


@dataclass(frozen=True)
class Epoch:
    blend: Blend
    workload: Workload
    number: int  # each epoch has its own shuffle
    index_dir: Path

    def build_indices(self) -> None:
        self.dataset()

    def read(self, rank: int) -> RankReads:
        """Read one rank's share of the epoch."""
        import torch
        from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

        work = self.workload
        torch.set_num_threads(1)  # as torchrun does
        if work.random_reads:
            _apply_random_reads()
        before = fetched_bytes()
        sampler = MegatronPretrainingSampler(
            work.samples, 0, work.micro_batch_size, rank, work.ranks
        )
        batches = torch.utils.data.DataLoader(
            self.dataset(), batch_sampler=sampler, num_workers=work.num_workers
        )
        timing = emulate(batches, work.compute_ms, self._bytes_of)
        return RankReads(timing, fetched_bytes() - before)

    def _bytes_of(self, batch: dict[str, Any]) -> int:
        blended = "dataset_id" in batch
        origins = batch["dataset_id"].tolist() if blended else [0] * len(batch["tokens"])
        token_bytes = sum(self.blend.sources[origin].token_bytes for origin in origins)
        return token_bytes * (self.workload.seq_length + 1)  # the labels reach one token further

    def dataset(self) -> Any:
        from megatron.core.datasets.blended_megatron_dataset_builder import (
            BlendedMegatronDatasetBuilder,
        )
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        weights = list(self.blend.weights) if self.blend.weights else None
        config = GPTDatasetConfig(
            random_seed=_FIRST_SEED + self.number,
            sequence_length=self.workload.seq_length,
            blend=([source.prefix for source in self.blend.sources], weights),
            split="1,0,0",
            path_to_cache=str(self.index_dir),
            mmap_bin_files=self.workload.mmap,
            tokenizer=_tokenizer(),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,  # it costs CPU time, and says nothing of storage
        )
        # Given no size, Megatron makes one pass over the data. A weighted blend needs a size.
        sizes = [self.workload.samples, 0, 0] if weights else [None] * 3
        return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]


def _tokenizer() -> Any:
    from megatron.core.tokenizers import MegatronTokenizer

    metadata = {"library": "null-text"}
    return MegatronTokenizer.from_pretrained(metadata_path=metadata, vocab_size=1 << 16)


def _apply_random_reads() -> None:
    from megatron.hotpath.job.patches.batch.random_reads import PATCH

    # In a vendored tree, importing Megatron has installed the patch already.
    if any(s.patch is PATCH and s.state is State.APPLIED for s in current.statuses()):
        return
    engine = Engine([PATCH], {})
    engine.install()
    (status,) = engine.statuses()
    if status.state != State.APPLIED:
        raise HotpathError(f"{PATCH.name} is {status.state}: {status.detail}")
