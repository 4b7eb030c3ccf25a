"""Run `hotpath VERB` as `python -m megatron.hotpath VERB`."""

import sys

from megatron.hotpath.commands import main

if __name__ == "__main__":
    sys.exit(main())
