"""Byte counts as people write them."""

import argparse
import re

_PREFIXES = "KMGTP"


def parse_size(text: str) -> int:
    """As in dd: GB is a power of 1000, and G or GiB a power of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGTP])(IB|B|I)?|B)?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500GB or 2TiB: {text!r}")
    number, prefix, unit = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if unit == "B" else 1024) ** power)


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size >= 1000**power:
            return f"{size / 1000**power:,.1f} {_PREFIXES[power - 1]}B"
    return f"{size:.0f} B"
