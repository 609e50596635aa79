"""Makes and removes the folders that hold the layers."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shmemdoctor.sandbox.disk.copying import remove_tree

SHARED_MEMORY = os.path.realpath("/dev/shm")


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="shmemdoctor-"))
    try:
        yield scratch
    finally:
        remove_scratch(scratch)


def folder_in_memory(scratch: str) -> str | None:
    """Returns a new folder for the layer over /dev/shm, since a GPU's driver cannot pin memory that lies on a disk."""
    if not os.access(SHARED_MEMORY, os.W_OK):
        return None
    return tempfile.mkdtemp(dir=SHARED_MEMORY, prefix=f"{os.path.basename(scratch)}-")


def remove_scratch(scratch: str) -> None:
    """Also removes what a tracer that was killed has left in shared memory."""
    for folder in (Path(scratch), *Path(SHARED_MEMORY).glob(f"{os.path.basename(scratch)}-*")):
        remove_tree(folder)
