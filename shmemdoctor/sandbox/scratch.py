"""Works on the folders that hold the layers: makes them, copies real files into them, and removes them."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.system.locks import require_locks

SHARED_MEMORY = os.path.realpath("/dev/shm")


def copy_file(source: str, target: str, *, with_data: bool) -> None:
    """Holes stay holes, since a database may claim a terabyte and hold little."""
    with open(source if with_data else os.devnull, "rb") as reader, open(target, "xb") as writer:
        size = os.fstat(reader.fileno()).st_size
        for start, end in _parts_with_data(reader.fileno(), size):
            writer.seek(start)
            while start < end and (sent := os.sendfile(writer.fileno(), reader.fileno(), start, end - start)):
                start += sent
        writer.truncate(size)
    copy_attributes(source, target)


def copy_attributes(source: str, target: str) -> None:
    status = os.lstat(source)
    with contextlib.suppress(OSError):  # only root can
        os.lchown(target, status.st_uid, status.st_gid)
    with contextlib.suppress(OSError):  # one file system may have extended attributes that the other refuses
        shutil.copystat(source, target, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(target, status.st_mode)


def _parts_with_data(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest is a hole
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


@contextlib.contextmanager
def unnoticed(folder: str) -> Iterator[None]:
    """Lets the tracer add to a folder of the layer, whatever its mode, and leaves its times as they were."""
    before = os.stat(folder)
    os.chmod(folder, before.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(folder, before.st_mode)
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def remove_tree(top: str | Path) -> None:
    """Removes read-only folders too. `tempfile` does that by a `chmod` that some Pythons let follow links."""
    for parent, folders, _ in os.walk(top):
        for folder in (os.path.join(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not os.path.islink(folder):
                    os.chmod(folder, stat.S_IRWXU)
    shutil.rmtree(top, ignore_errors=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="shmemdoctor-", dir=_folder_with_locks()))
    try:
        yield scratch
    finally:
        remove_scratch(scratch)


def _folder_with_locks() -> str:
    """A check's processes take turns by locks in its folder. A cluster's TMPDIR may be on a mount that has none."""
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            require_locks(file)
            return folder
    raise UnsupportedSystemError(f"files in {tempfile.gettempdir()} cannot be locked: set TMPDIR to a local folder")


def folder_in_memory(scratch: str) -> str | None:
    """Returns a new folder for the layer over /dev/shm, since a GPU's driver cannot pin memory that lies on a disk."""
    if not os.access(SHARED_MEMORY, os.W_OK):
        return None
    return tempfile.mkdtemp(dir=SHARED_MEMORY, prefix=f"{os.path.basename(scratch)}-")


def remove_scratch(scratch: str) -> None:
    """Also removes what a tracer that was killed has left in shared memory."""
    for folder in (Path(scratch), *Path(SHARED_MEMORY).glob(f"{os.path.basename(scratch)}-*")):
        remove_tree(folder)
