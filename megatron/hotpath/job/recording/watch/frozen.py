"""Stacks that Python code could not write: under a held GIL, on SIGTERM, and in a crash.

faulthandler writes them from C. It reads other threads' frames without the GIL, which can crash the
process unless they stand still. So its own timer will not do: that also fires when a paused job
resumes. Ours counts the lookout thread's CPU time, of which a thread that waits for the GIL uses a
little, by asking for it 200 times a second, and a paused one none.
"""

import ctypes
import faulthandler
import os
import signal
import threading
import time

_SIGNAL = signal.SIGRTMAX - 3  # only ever sent to the lookout
# Of its CPU time. That is several seconds of waiting, and so longer than a garbage collection.
_FIRST_NS, _AGAIN_NS = 24_000_000, 48_000_000
_TO_A_THREAD = 4  # SIGEV_THREAD_ID

_librt = ctypes.PyDLL("librt.so.1", use_errno=True)
_Times = ctypes.c_long * 4  # struct itimerspec: the interval, and then the first expiry
_ARMED, _DISARMED = _Times(0, _AGAIN_NS, 0, _FIRST_NS), _Times()


class _Event(ctypes.Structure):  # struct sigevent
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 11),
    )


class LastWords:
    def __init__(self) -> None:
        self._timer: ctypes.c_void_p | None = None
        self._on_timer = self._on_signal = self._on_crash = False
        os.register_at_fork(after_in_child=self.stop)  # a worker's end is not its rank's

    def write_to(self, fd: int) -> None:
        """Handlers that the script has set stay as they are."""
        if signal.getsignal(_SIGNAL) is signal.SIG_DFL:
            faulthandler.register(_SIGNAL, fd)  # for good: unhandled, it would end the process
            self._on_timer = True
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            # Not a handler in Python, which would keep the signal from ending a hung rank.
            faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
            self._on_signal = True
        if not faulthandler.is_enabled():
            faulthandler.enable(fd, all_threads=False)
            self._on_crash = True

    def put_off(self, disarm: bool) -> None:
        """Call it on the lookout's thread, each time that has the GIL."""
        if self._timer is None and self._on_timer:
            self._on_timer, timer = False, ctypes.c_void_p()
            event = _Event(None, _SIGNAL, _TO_A_THREAD, threading.get_native_id())
            clock = time.CLOCK_THREAD_CPUTIME_ID
            if _librt.timer_create(clock, ctypes.byref(event), ctypes.byref(timer)):
                raise OSError(ctypes.get_errno(), "no timer for a held GIL")
            self._timer = timer
        if self._timer is not None:
            _librt.timer_settime(self._timer, 0, _DISARMED if disarm else _ARMED, None)

    def stop(self) -> None:
        """The timer ends with the lookout's thread, and a child does not inherit it."""
        if self._on_signal and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        if self._on_crash:
            faulthandler.disable()
        self._on_signal = self._on_crash = False
