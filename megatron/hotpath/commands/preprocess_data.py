"""The command line of tools/preprocess_data.py."""

import time
from collections.abc import Sequence

from megatron.hotpath.commands import run_command
from megatron.hotpath.preprocess.arguments import parse
from megatron.hotpath.preprocess.encode import Encoder
from megatron.hotpath.preprocess.lines import find_inputs
from megatron.hotpath.preprocess.write import write_datasets
from megatron.hotpath.reports import show
from megatron.hotpath.reports.views.preprocess_data import describe


def main(argv: Sequence[str] | None = None) -> int:
    return run_command("preprocess_data.py", lambda: _preprocess(argv))


def _preprocess(argv: Sequence[str] | None) -> int:
    args = parse(argv)
    paths = find_inputs(args.input)
    encoder = Encoder(args)
    started = time.monotonic()
    datasets = write_datasets(paths, args.output_prefix, encoder, args.workers)
    show(describe(args, datasets, time.monotonic() - started), as_json=args.json)
    return 0
