"""Gives each of the jobs that share one --hotpath-dir a folder of its own.

An RL driver starts its actor and its critic as two jobs, each with a rank 0, and with the same
variables. Their files would overwrite each other. So rank 0 locks the first folder that no living
job has locked, and tells the other ranks through the process group's store.
"""

import contextlib
import dataclasses
import datetime
import fcntl
import os
import queue
from pathlib import Path

import torch.distributed as dist

from megatron.hotpath.base import settings
from megatron.hotpath.job.patches.startup import agreement
from megatron.hotpath.job.step import stacks, threads

_PATIENCE_SECONDS = 10  # a file system that does not answer must not hold the job up

stacks.declare(__file__, stacks.Role.WAITS)

_claimed = False


def _lock_a_folder(directory: Path, answer: queue.SimpleQueue[int]) -> None:
    """Answer with the number of the folder that this process now holds until it ends."""
    from megatron.hotpath.formats import pulse  # it needs msgspec

    for number in range(1, pulse.MOST_JOBS + 1):
        try:
            (folder := pulse.job_folder(directory, number) / pulse.FOLDER).mkdir(
                parents=True, exist_ok=True
            )
            file = os.open(folder / "lock", os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:  # the record will say why it cannot write
            break
        try:
            # Unlike `flock`, this lock does not pass to loader workers, which may outlive the job.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(file)
            continue
        except OSError:  # the file system has no locks
            break
        return answer.put(number)
    answer.put(1)


def _choose(directory: Path | None) -> int:
    if directory is None:
        return 1
    answer: queue.SimpleQueue[int] = queue.SimpleQueue()
    threads.start("folder", _lock_a_folder, directory, answer)
    try:
        return answer.get(timeout=_PATIENCE_SECONDS)
    except queue.Empty:
        return 1


def claim() -> None:
    """Move this job's --hotpath-dir to a free folder. Call this on all ranks."""
    global _claimed
    if _claimed or not dist.is_initialized():
        return
    _claimed, number = True, 1
    directory, store = settings.current.dir, agreement.shared_store()
    key = f"{agreement.restarts()}/folder"
    if dist.get_rank() == 0:
        number = _choose(directory)
        if store:
            store.set(key, str(number))
    elif store and directory:
        with contextlib.suppress(RuntimeError):  # rank 0 may be one that never trains
            store.wait([key], datetime.timedelta(seconds=6 * _PATIENCE_SECONDS))
            number = int(store.get(key))
    if directory and number > 1:
        from megatron.hotpath.formats.pulse import job_folder

        settings.current = dataclasses.replace(settings.current, dir=job_folder(directory, number))
