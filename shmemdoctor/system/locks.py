"""Takes locks on files, on any file system. Some, such as Lustre without `flock`, refuse every lock.

A lock on a whole file belongs to the open file, so a fork shares it. A lock on a byte belongs to one process.
"""

import contextlib
import errno
import time
from typing import IO, Any

with contextlib.suppress(ImportError):  # Windows lacks it, and can still write reports
    import fcntl

File = IO[Any] | int
_HELD = (errno.EAGAIN, errno.EACCES)
_PAUSE = 0.01


def try_lock(file: File, byte: int | None = None) -> bool:
    """Locks the file, or one byte of it, and returns False only if another holds that lock."""
    try:
        if byte is None:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return error.errno not in _HELD
    return True


def is_locked(file: File, byte: int) -> bool:
    """Tells whether another process holds the byte. This one must not hold it."""
    if not try_lock(file, byte):
        return True
    with contextlib.suppress(OSError):
        unlock(file, byte)
    return False


def require_locks(file: File) -> None:
    """Raises OSError if the file system of this new file refuses either kind of lock."""
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def wait_for_lock(file: File, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not try_lock(file):
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True


def lock_byte(file: File, byte: int = 0, *, shared: bool = False) -> None:
    """Waits for as long as another process holds the byte."""
    fcntl.lockf(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, 1, byte)


def unlock(file: File, byte: int | None = None) -> None:
    if byte is None:
        fcntl.flock(file, fcntl.LOCK_UN)
    else:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
