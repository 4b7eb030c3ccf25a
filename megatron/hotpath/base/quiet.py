"""For tools that use a corner of Megatron, and need none of its notices about GPU libraries."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from megatron.hotpath.base import cores


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except AttributeError as error:
        raise cores.explain(error) or error from None
    finally:
        logging.disable(before)
