"""Ask the kernel how much of a file it has cached, and evict the file. Neither needs root."""

import contextlib
import ctypes
import mmap
import os
import resource

import numpy as np

PAGE = mmap.PAGESIZE
_WINDOW = 1 << 30  # mincore returns a byte for each page, so ask about a large file in pieces
_CACHESTAT = 451  # Linux 6.5; the same number on every architecture
_CALIBRATION_BYTES = 8 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]


def evict(path: str) -> None:
    """Ask the kernel to drop the file from the page cache.

    Pages that are mapped, or on tmpfs, stay with no error, so check with `resident_bytes`.
    """
    with open(path, "rb") as file:
        with contextlib.suppress(OSError):  # a read-only filesystem may not know fsync
            os.fsync(file.fileno())  # dirty pages are not dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident_bytes(path: str, *, stacked: bool = False) -> int | None:
    """Return how much of the file is cached, or None if the kernel will not tell this user.

    `stacked` is for overlay and FUSE mounts. Their pages can belong to a file underneath, which
    mincore sees through a mapping and cachestat does not.
    """
    with open(path, "rb") as file:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        pages = None if stacked else _cachestat(descriptor)
        if pages is None:
            # If this user may not write the file, mincore reports every page as resident. Detect
            # that with a page too far past the file's end to share a large folio with its data.
            if _mincore(descriptor, (size // _WINDOW + 2) * _WINDOW, PAGE):
                return None
            starts = range(0, size, _WINDOW)
            pages = sum(_mincore(descriptor, at, min(_WINDOW, size - at)) for at in starts)
    return min(pages * PAGE, size)


def fetched_bytes() -> int:
    """Return the bytes read from storage by this process and the children it has waited for.

    This is the counter that /proc/PID/io shows as `read_bytes`.
    """
    who = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return 512 * sum(resource.getrusage(one).ru_inblock for one in who)


def counter_sees_reads(path: str) -> bool:
    """Return whether `fetched_bytes` counts a cold read. It misses some on NFS and Lustre."""
    size = min(os.path.getsize(path), _CALIBRATION_BYTES)
    evict(path)
    before = fetched_bytes()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as mapped:
        mapped[::PAGE]
    return fetched_bytes() - before >= 0.9 * size


def _cachestat(descriptor: int) -> int | None:
    """Return the number of cached pages, or None if the cachestat system call fails.

    Its cost grows with what is cached, whereas mincore's grows with the file's size.
    """
    whole_file, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    failed = _libc.syscall(_CACHESTAT, descriptor, whole_file, counts, 0)
    return None if failed else int(counts[0])


def _mincore(descriptor: int, offset: int, length: int) -> int:
    # Python's mmap cannot map past the end of a file.
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
    if address == -1:
        raise _last_error()
    try:
        flags = np.empty(-(-length // PAGE), np.uint8)
        if _libc.mincore(address, length, flags.ctypes.data):
            raise _last_error()
        return int(np.count_nonzero(flags & 1))
    finally:
        _libc.munmap(address, length)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
