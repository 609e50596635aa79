"""Finds what a path leads to for the program: a real file, or one of the layer.

The layer is a tree of folders that mirrors the real one where something has changed. A real folder with a change is
*merged*: the names that the layer has *taken* are looked up there, and the others in the real folder. A real file that
was only moved is a *stand-in*, a link that holds its real path. After `rm a/old; mv a/big a/new; touch a/log`:

    real a/:  old  big  kept        layer a/:  new -> stand-in:/a/big   log        taken: old big new log
"""

import errno
import os
import re
import stat
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from shmemdoctor.sandbox.policy import os_error

STAND_IN, DELETED = "shmemdoctor-stand-in:", " (deleted)"
_MOST_LINKS = 40
_HELD_BY_PROCESS = re.compile(r"/proc/\d+/")


@dataclass
class FilePlace:
    """Describes what a path leads to."""

    path: str
    """The program knows it by this path, which has no links."""
    host: str
    """Its content lies here."""
    status: os.stat_result | None
    """This is None if there is nothing."""
    parent: "FilePlace | None" = None
    is_real: bool = False
    """Changes to it go to the real disk."""
    is_diverted: bool = False
    """The kernel would find something else by the path that the program gave."""
    ending: str = ""
    """That path ended with `/` or `/.`, which changes what a call does."""

    @property
    def kind(self) -> int | None:
        return stat.S_IFMT(self.status.st_mode) if self.status else None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def require(self) -> os.stat_result:
        """Fails as a call would that needs something to be there."""
        if self.status is None:
            raise os_error(errno.ENOENT)
        if self.ending and self.kind != stat.S_IFDIR:
            raise os_error(errno.ENOTDIR)
        return self.status


@dataclass
class Merged:
    path: str
    real: str
    taken: set[str] = field(default_factory=set)


class LayerView:
    def __init__(self, tops: Mapping[str, str], real: Container[str]) -> None:
        """`tops` has the layer's own folder for each of a few real ones, the deepest first.

        Changes at and below the paths in `real` go to the real disk.
        """
        self.tops, self._real = tops, real
        self._own = tuple(f"{os.path.dirname(folder)}/" for folder in tops.values())
        self.merged: dict[str, Merged] = {}
        self.merged_by_real: dict[str, Merged] = {}
        self.removed: set[str] = set()
        """The program has removed these real folders, and may still have them open."""
        self.twins: dict[tuple[int, int], str] = {}
        """A real file with several names, or with none that is known, has its copy here, by its device and inode."""
        self._root = FilePlace("/", "/", os.stat("/"), is_real="/" in real)
        for top in tops:
            self.merge(Merged(top, top))

    def merge(self, folder: Merged) -> None:
        self.merged[folder.path] = self.merged_by_real[folder.real] = folder
        self.removed.discard(folder.real)

    def unmerge(self, path: str) -> list[Merged]:
        """Forgets the merged folders at and below a path, and returns them."""
        if path not in self.merged and not os.path.isdir(self.in_layer(path)):
            return []
        found = [folder for folder in self.merged.values() if is_inside(folder.path, path)]
        for folder in found:
            del self.merged[folder.path]
            self.merged_by_real.pop(folder.real, None)
            self.removed.add(folder.real)
        return found

    def in_layer(self, path: str) -> str:
        top = next(top for top in self.tops if is_inside(path, top))
        return self.tops[top] + path.removeprefix(top.rstrip("/"))

    def is_own(self, host: str) -> bool:
        return host.startswith(self._own)

    def path_of(self, host: str) -> str:
        """Returns the program's path for one that the kernel gave, as for a descriptor or the working folder."""
        if self.is_own(host):
            return self._without_layer(host)
        folder = host
        while folder not in self.merged_by_real:
            folder = os.path.dirname(folder)
        return self.merged_by_real[folder].path + host.removeprefix(folder) + (DELETED if host in self.removed else "")

    def names_in(self, folder: FilePlace) -> list[str]:
        names = os.listdir(folder.host)
        if merged := self.merged.get(folder.path):
            return [name for name in names if name not in merged.taken] + os.listdir(self.in_layer(folder.path))
        return names

    def find(self, path: str, *, follow: bool, pid: int = 0, thread: int = 0) -> FilePlace:
        """Walks an absolute path as the kernel would for that thread. Only its last name may be missing."""
        given = self._without_layer(path)
        names = [name for name in reversed(given.split("/")) if name]
        ending = "/" if path.endswith("/") else ""
        if names and names[0] in (".", ".."):
            ending = "/."
        here, is_diverted, links = self._root, given != path, 0
        while names:
            if here.kind != stat.S_IFDIR:
                raise os_error(errno.ENOTDIR if here.status else errno.ENOENT)
            name = names.pop()
            if name in (".", ".."):
                here = (here.parent or here) if name == ".." else here
                continue
            folder, here = here, self.child(here, name)
            is_diverted = is_diverted or here.host != here.path
            if here.kind != stat.S_IFLNK or not (names or follow):
                continue
            links += 1
            if links > _MOST_LINKS:
                raise os_error(errno.ELOOP)
            selves = {"/proc/self": f"{pid}", "/proc/thread-self": f"{pid}/task/{thread}"}
            written = selves.get(here.path) or os.readlink(here.host)
            target = self.target_of(here, written)
            is_diverted = is_diverted or target != written
            if _HELD_BY_PROCESS.match(here.path) and (target.endswith(DELETED) or not target.startswith("/")):
                if names[-1:] == [".."]:  # the way out of a folder that has been removed
                    names[-1], target = ".", os.path.dirname(target)
                elif names or written in self.removed:
                    raise os_error(errno.ENOENT)
                else:  # a pipe, a socket or a file with no name
                    here.is_real = True
                    continue
            names += [name for name in reversed(target.split("/")) if name]
            here = self._root if target.startswith("/") else folder
        return FilePlace(here.path, here.host, here.status, here.parent, here.is_real, is_diverted, ending)

    def target_of(self, link: FilePlace, written: str) -> str:
        """The links in /proc show where things really lie."""
        return self.path_of(written) if _HELD_BY_PROCESS.match(link.path) and written.startswith("/") else written

    def child(self, folder: FilePlace, name: str) -> FilePlace:
        path = f"{folder.path.rstrip('/')}/{name}"
        if folder.is_real or path in self._real:
            return FilePlace(path, path, _status(path), folder, is_real=True)
        merged = self.merged.get(folder.path)
        if path in self.merged:
            host = self.merged[path].real
        elif merged and name in merged.taken:
            host = self.in_layer(path)
        else:
            host = f"{folder.host.rstrip('/')}/{name}"
        status = _status(host)
        if status and stat.S_ISLNK(status.st_mode) and self.is_own(host):
            target = os.readlink(host)
            if target.startswith(STAND_IN):
                host = target.removeprefix(STAND_IN)
                status = _status(host)
        twin = self.twins.get((status.st_dev, status.st_ino)) if status else None
        if twin:
            host, status = twin, _status(twin)
        return FilePlace(path, host, status, folder)

    def _without_layer(self, path: str) -> str:
        """A program can learn a path in the layer, as from /proc/self/maps."""
        for top, folder in self.tops.items():
            if is_inside(path, folder):
                return top.rstrip("/") + path.removeprefix(folder) or "/"
        return path


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder.rstrip('/')}/")


def _status(host: str) -> os.stat_result | None:
    try:
        return os.lstat(host)
    except FileNotFoundError:
        return None
