"""Takes locks on files, on any file system. Some, such as Lustre without `flock`, refuse every lock."""

import errno
import time
from typing import IO, Any

_HELD = (errno.EAGAIN, errno.EACCES)
_PAUSE = 0.01


def try_lock(descriptor: IO[Any] | int, byte: int | None = None) -> bool:
    """Locks the file, or one byte of it, and returns False only if another holds that lock."""
    import fcntl  # Windows lacks it, and can still write reports

    try:
        if byte is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return error.errno not in _HELD
    return True


def wait_for_lock(descriptor: IO[Any] | int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not try_lock(descriptor):
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
    return True
