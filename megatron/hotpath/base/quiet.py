"""Import Megatron without its warnings about GPU libraries, for tools that need no GPU."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from megatron.hotpath.base import cores


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings inside the block, and reword an import error that `cores.explain` knows."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except AttributeError as error:
        raise cores.explain(error) or error from None
    finally:
        logging.disable(before)
