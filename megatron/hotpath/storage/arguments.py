"""Define and check the flags of `hotpath storage`. Megatron's flags keep their meaning here."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from megatron.hotpath.base.errors import UsageError
from megatron.hotpath.storage.generate import SMALLEST

_PATCH = "random-reads"
_LONGEST_MS = 3_600_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(flag: str, least: int, text: str, default: int | None = None) -> None:
        parser.add_argument(flag, type=_at_least(least), metavar="N", default=default, help=text)

    add = parser.add_argument
    add("--data-path", nargs="+", required=True, metavar="PREFIX", help="a dataset, or a blend")
    count("--seq-length", 1, "tokens in a sample")
    count("--micro-batch-size", 1, "samples in each rank's batch")
    compute = parser.add_mutually_exclusive_group().add_argument
    compute("--compute-ms", type=float, metavar="T", help="a GPU's time for one micro-batch")
    compute(
        "--compute-from", type=Path, metavar="RUN_DIR", help="take that time from a recorded run"
    )
    count("--epochs", 1, "how many epochs to measure (default 2)", 2)
    count("--steps", 2, "end each epoch after N micro-batches per rank (default: a whole pass)")
    count("--num-workers", 0, "loader workers per rank (default 2)", 2)
    add(
        "--data-cache-path", type=Path, metavar="DIR", help="put index files here and test them too"
    )
    add(
        "--no-mmap-bin-files",
        dest="mmap",
        action="store_false",
        help="read the .bin files, not map them",
    )
    enabled = [name.strip() for name in os.environ.get("HOTPATH_ENABLE", "").split(",")]
    default = _PATCH if _PATCH in enabled else None
    add("--hotpath-enable", choices=[_PATCH], default=default, help="measure with this patch")
    add("--no-evict", dest="evict", action="store_false", help="leave the page cache as it is")
    add("--allow-cached", action="store_true", help="exit 0 whatever the verdict")
    add("--strict", action="store_true", help="refuse a dataset under 5 times all nodes' memory")
    add("--generate", type=parse_size, metavar="SIZE", help="first write a dataset, such as 2TB")
    add("--summary", type=Path, metavar="FILE", help="default: hotpath-storage-TIME-PID.json")


def check(args: argparse.Namespace) -> None:
    needed = {
        "--seq-length": args.seq_length,
        "--micro-batch-size": args.micro_batch_size,
        "--compute-ms (or --compute-from)": args.compute_from or args.compute_ms,
    }
    missing = [flag for flag, value in needed.items() if value is None]
    only_generating = args.generate is not None and len(missing) == len(needed)
    if missing and not only_generating:
        raise UsageError(f"a measurement needs {', '.join(missing)}")
    if args.compute_ms is not None and not 0 < args.compute_ms <= _LONGEST_MS:
        raise UsageError("--compute-ms must be above 0, and at most an hour")
    if args.generate is not None and args.generate < SMALLEST:
        raise UsageError(f"--generate needs a size of {SMALLEST // 1024}KiB or more, such as 500GB")
    if args.generate and len(args.data_path) > 1:
        raise UsageError("--generate writes one dataset: give --data-path one prefix")
    if args.hotpath_enable and not args.mmap:
        raise UsageError(f"{_PATCH} acts on the memory map, which --no-mmap-bin-files turns off")
    if args.summary:
        if args.summary.suffix in (".bin", ".idx") or args.summary.is_dir():
            raise UsageError(f"--summary names a JSON file to write, and {args.summary} is not one")
        if not os.access(args.summary if args.summary.exists() else args.summary.parent, os.W_OK):
            raise UsageError(f"--summary: cannot write {args.summary}")


def command_line(args: argparse.Namespace, ranks: int) -> list[str]:
    """Return the command that repeats this measurement."""
    words = ["hotpath"] if ranks == 1 else ["torchrun", "...", "-m", "megatron.hotpath"]
    words += ["storage", "--data-path", *args.data_path]
    for name in (
        *("seq_length", "micro_batch_size", "compute_ms", "compute_from", "epochs", "steps"),
        *("num_workers", "data_cache_path", "hotpath_enable"),
    ):
        if getattr(args, name) is not None:
            words += ["--" + name.replace("_", "-"), str(getattr(args, name))]
    if not args.mmap:
        words.append("--no-mmap-bin-files")
    if not args.evict:
        words.append("--no-evict")
    return words


def parse_size(text: str) -> int:
    """Parse a number of bytes. As in dd, GB is a power of 1000, and G or GiB a power of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGTP])(IB|B|I)?|B)?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500GB or 2TiB: {text!r}")
    number, prefix, unit = match.groups()
    power = "KMGTP".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if unit == "B" else 1024) ** power)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more: {text!r}")
        return int(text)

    return parse
