"""The command line of tools/preprocess_data.py."""

import signal
import sys
import time
from collections.abc import Sequence

from megatron.hotpath.base.errors import EXIT_FAILED, HotpathError
from megatron.hotpath.base.text import printable
from megatron.hotpath.preprocess.arguments import parse
from megatron.hotpath.preprocess.encode import Encoder
from megatron.hotpath.preprocess.lines import find_inputs
from megatron.hotpath.preprocess.write import write_datasets
from megatron.hotpath.reports.as_json import print_json
from megatron.hotpath.reports.terminal import print_document
from megatron.hotpath.reports.views.preprocess_data import describe


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(argv)
        paths = find_inputs(args.input)
        encoder = Encoder(args)
        started = time.monotonic()
        datasets = write_datasets(paths, args.output_prefix, encoder, args.workers)
    except (HotpathError, OSError) as error:
        print(f"preprocess_data.py: {printable(str(error))}", file=sys.stderr)
        return error.exit_code if isinstance(error, HotpathError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("preprocess_data.py: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    document = describe(args, datasets, time.monotonic() - started)
    (print_json if args.json else print_document)(document)
    return 0
