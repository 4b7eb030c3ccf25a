"""Handle Ctrl-C and SIGTERM so that a command cleans up before it exits."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit` inside the block, so that `finally` clauses run.

    Slurm and torchrun end a job with SIGTERM, which by default skips all cleaning up.
    """

    def raise_exit(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's handlers for Ctrl-C and SIGTERM after the block, rather than inside it.

    A signal mask would not do: another thread would take the signal, and Python would still run
    the handler in the main thread.
    """
    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with contextlib.ExitStack() as afterwards:
        afterwards.callback(deliver)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    afterwards.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _frame: received.append(number))
        yield
