"""Copies real files into the layer, and removes a layer."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path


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
