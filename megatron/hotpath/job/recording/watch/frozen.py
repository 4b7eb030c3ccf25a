"""Stacks that Python code could not write: under a held GIL, on SIGTERM, and in a crash.

faulthandler writes them from C. Its timer is put off for as long as our thread gets the GIL.
"""

import faulthandler
import os
import signal
import threading

from megatron.hotpath.formats.pulse import FROZEN_SECONDS


class LastWords:
    def __init__(self) -> None:
        self._fd: int | None = None
        self._armed = self._on_signal = self._on_crash = False
        # A child that is forked while the timer runs would wait for it for ever as it exits.
        self._lock = threading.RLock()
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._lock.release,
            after_in_child=self._in_child,
        )

    def write_to(self, fd: int) -> None:
        """Handlers that the script has set stay as they are."""
        self._fd = fd
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            # Not a handler in Python, which would keep the signal from ending a hung rank.
            faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
            self._on_signal = True
        if not faulthandler.is_enabled():
            faulthandler.enable(fd, all_threads=False)
            self._on_crash = True

    def put_off(self) -> None:
        with self._lock:
            if self._fd is not None:
                faulthandler.dump_traceback_later(FROZEN_SECONDS, repeat=True, file=self._fd)
                self._armed = True

    def pause(self) -> None:
        with self._lock:
            if self._armed:
                faulthandler.cancel_dump_traceback_later()
                self._armed = False

    def stop(self) -> None:
        with self._lock:
            self.pause()
            self._fd = None
        if self._on_signal and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        if self._on_crash:
            faulthandler.disable()
        self._on_signal = self._on_crash = False

    def _before_fork(self) -> None:
        self._lock.acquire()
        self.pause()

    def _in_child(self) -> None:
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.stop()
