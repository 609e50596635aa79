"""Holds what the workers of one suite agree on, through files: who runs a test, and who examines a launch."""

import fcntl
import hashlib
import os
import tempfile
from pathlib import Path

from shmemdoctor.examination.context import Context


class Share:
    def __init__(self, context: Context) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=context.plan.folder))

    def claim(self, group: str, worker: int) -> bool:
        """Tells whether these tests are this worker's: the first to ask gets them, for good."""
        return self._first("group", group, str(worker))[0] == str(worker)

    def start(self, test: str) -> bool:
        """Returns False if the test has been started before, by a process that has since died."""
        return self._first("started", test, "yes")[1]

    def index_of(self, identity: tuple[str, ...]) -> tuple[int, bool]:
        with (self.folder / "launches").open("ab") as counter:
            fcntl.lockf(counter, fcntl.LOCK_EX)
            index, is_first = self._first("launch", " ".join(identity), str(os.fstat(counter.fileno()).st_size))
            counter.write(b"." * is_first)
        return int(index), is_first

    def _first(self, kind: str, key: str, value: str) -> tuple[str, bool]:
        """Returns the first value that was offered for the key, and whether it is this one. Making a link is atomic."""
        path = self.folder / f"{kind}-{hashlib.sha256(key.encode(errors='backslashreplace')).hexdigest()}"
        try:
            path.symlink_to(value)
        except FileExistsError:
            return str(path.readlink()), False
        return value, True
