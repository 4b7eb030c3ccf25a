"""Other releases on a GPU, real or simulated. They are fetched, so these need a network."""

from tests.gpu_tests.conftest import counted_waits, pytest_terminal_summary  # noqa: F401
