"""Handles the system calls that name a file.

Lists a merged folder. The kernel lists the real one, less the names that the layer has taken, whose own follow.

Says where each system call has its path, and finds what that leads to.
"""

import ctypes
import errno
import os
import stat
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from shmemdoctor.sandbox.gateway import HASHED_NAME, Certificates, may_load_certificates
from shmemdoctor.sandbox.layer import Layer
from shmemdoctor.sandbox.linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    IS_ARM,
    system_call,
)
from shmemdoctor.sandbox.policy import Witness, os_error
from shmemdoctor.sandbox.tracer import Argument, Call, Handler, Instead, Process
from shmemdoctor.sandbox.view import DELETED, Merged, Place, View

_HEAD = struct.Struct("=QqHB")  # of `struct linux_dirent64`: the inode, the next offset, the size and the kind


@dataclass
class _Listing:
    """Holds the layer's side as it was when the listing began, so that no name comes twice."""

    real: str
    hidden: frozenset[str]
    added: deque[bytes]


class Listings:
    def __init__(self, view: View) -> None:
        self._view = view
        self._open: weakref.WeakKeyDictionary[Process, dict[int, _Listing]] = weakref.WeakKeyDictionary()

    def handle(self, call: Call) -> Instead | None:
        host = os.readlink(call.descriptor(0))
        if self._view.is_own(host):
            return Instead(then=lambda size: _without_kinds_of_links(call, size))
        folder = self._view.merged_by_real.get(host)
        if folder is None:
            return None
        return Instead(then=lambda size: size if size < 0 else self._amend(call, folder, size))

    def _amend(self, call: Call, folder: Merged, size: int) -> int | None:
        listings, descriptor = self._open.setdefault(call.process, {}), call.integer(0)
        records = dict(_records(call.process.read(call.arguments[1], size)))
        if (size or descriptor not in listings) and _is_first(records, folder.real):
            listings[descriptor] = _Listing(folder.real, frozenset(folder.taken), deque(self._added(folder)))
        listing = listings.get(descriptor)
        if listing is None or listing.real != folder.real:  # it began before the folder changed
            return size
        data = b"".join(record for name, record in records.items() if name not in listing.hidden)
        if size and not data:
            return None  # an empty answer would end the listing
        while not size and listing.added and len(data) + len(listing.added[0]) <= call.integer(2):
            data += listing.added.popleft()
        if not data and listing.added:
            return -errno.EINVAL
        if not data:
            del listings[descriptor]
        call.process.write(call.arguments[1], data)
        return len(data)

    def _added(self, folder: Merged) -> Iterator[bytes]:
        place = self._view.find(folder.path, follow=False)
        for name in os.listdir(self._view.in_layer(folder.path)):
            if status := self._view.child(place, name).status:
                text = os.fsencode(name) + b"\0"
                size = (_HEAD.size + len(text) + 7) // 8 * 8
                yield (_HEAD.pack(status.st_ino, 0, size, status.st_mode >> 12) + text).ljust(size, b"\0")


def _without_kinds_of_links(call: Call, size: int) -> int:
    """A link in the layer may be a stand-in. With no kind given, the program asks for it."""
    start = call.arguments[1]
    for _, record in _records(call.process.read(start, max(size, 0))):
        if record[_HEAD.size - 1] == stat.S_IFLNK >> 12:
            call.process.write(start + _HEAD.size - 1, b"\0")
        start += len(record)
    return size


def _records(data: bytes) -> Iterator[tuple[str, bytes]]:
    start = 0
    while start < len(data):
        record = data[start : start + _HEAD.unpack_from(data, start)[2]]
        yield os.fsdecode(record[_HEAD.size :].partition(b"\0")[0]), record
        start += len(record)


def _is_first(records: dict[str, bytes], real: str) -> bool:
    """Tells whether a listing begins with these. Not every kernel shows a descriptor's position."""
    with os.scandir(real) as entries:
        first = next((entry.name for entry in entries), None)
    return first == next((name for name in records if name not in (".", "..")), None)


@dataclass(frozen=True)
class PathArgument:
    """Each number is the index of an argument."""

    index: int
    folder: int | None = None
    """A relative path starts at this descriptor."""
    flags: int | None = None
    follows: bool = True
    """The call follows a link at the end of the path, unless its flags say otherwise."""

    def is_descriptor(self, call: Call) -> bool:
        """Tells whether the call has no path, and means what its descriptor has open."""
        if self.folder is None:
            return False
        return not call.arguments[self.index] or bool(self._flags(call) & AT_EMPTY_PATH and not call.text(self.index))

    def place(self, call: Call, view: View, *, follow: bool | None = None) -> Place:
        """A call that makes or removes a name passes `follow=False`, which holds even before a trailing slash."""
        start = f"/proc/{call.thread}/cwd"
        if self.folder is not None and call.integer(self.folder) != AT_FDCWD:
            start = call.descriptor(self.folder)
        if self.is_descriptor(call):
            return view.find(start, follow=True)
        text, flags = call.text(self.index), self._flags(call)
        if not text:
            raise os_error(errno.ENOENT)
        if follow is None:
            follow = not flags & AT_SYMLINK_NOFOLLOW if self.follows else bool(flags & AT_SYMLINK_FOLLOW)
            follow = follow or text.endswith("/")
        path = text if text.startswith("/") else f"{start}/{text}"
        return view.find(path, follow=follow, pid=call.process.pid, thread=call.thread)

    def _flags(self, call: Call) -> int:
        return 0 if self.flags is None else call.integer(self.flags)


PATH, LINK, AT = PathArgument(0), PathArgument(0, follows=False), PathArgument(1, folder=0)


def at(flags: int, *, follows: bool = True) -> PathArgument:
    return PathArgument(1, 0, flags, follows)


_SECOND, _SECOND_AT = PathArgument(1), PathArgument(3, folder=2)
_LOOKING = {
    **dict.fromkeys(("access", "chdir", "statfs", "getxattr", "listxattr"), PATH),
    **dict.fromkeys(("lgetxattr", "llistxattr"), LINK),
    "faccessat": AT,
    "faccessat2": at(3),
    "inotify_add_watch": _SECOND,
}
_CHANGING = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), PATH),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), LINK),
    **dict.fromkeys(("fchmodat", "futimesat"), AT),
    "fchownat": at(4),
    "utimensat": at(3),
}
_MAKING = {"mkdir": PATH, "mknod": PATH, "symlink": _SECOND, "mkdirat": AT, "mknodat": AT}
_MAKING["symlinkat"] = PathArgument(2, folder=1)
# A change through a descriptor of a real file is made by path, to the copy. Each has that call, and its arguments.
_BY_PATH: dict[str, Callable[[str, list[int]], tuple[str, list[Argument]]]] = {
    "fchmod": lambda host, own: ("fchmodat", [AT_FDCWD, host, own[1]]),
    "fchown": lambda host, own: ("fchownat", [AT_FDCWD, host, own[1], own[2], 0]),
    "fsetxattr": lambda host, _: ("setxattr", [host]),
    "fremovexattr": lambda host, _: ("removexattr", [host]),
}
# The size of `struct stat` and `struct statx`, and the offsets of the mode and the times of modification and change.
_IN_STAT = (128, 16, 88, 104) if IS_ARM else (144, 24, 88, 104)
_IN_STATX = (256, 28, 112, 96)
_CREAT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class FileCalls:
    def __init__(self, layer: Layer, certificates: Certificates | None, witness: Witness) -> None:
        self._layer, self._view, self._certificates, self._witness = layer, layer.view, certificates, witness

    def handlers(self) -> dict[str, Handler]:
        return {
            **{name: partial(self._look, path) for name, path in _LOOKING.items()},
            **{name: partial(self._change, path) for name, path in _CHANGING.items()},
            **{name: partial(self._make, path) for name, path in _MAKING.items()},
            **dict.fromkeys(_BY_PATH, self._change_open_file),
            "stat": partial(self._describe, PATH, 1),
            "lstat": partial(self._describe, LINK, 1),
            "newfstatat": partial(self._describe, at(3), 2),
            "statx": partial(self._describe, at(2), 4),
            "readlink": partial(self._read_link, LINK),
            "readlinkat": partial(self._read_link, PathArgument(1, folder=0, follows=False)),
            "getcwd": self._working_folder,
            "getdents64": Listings(self._view).handle,
            "open": lambda call: self._open(PATH, call, call.integer(1)),
            "openat": lambda call: self._open(AT, call, call.integer(2)),
            "creat": lambda call: self._open(PATH, call, _CREAT),
            "truncate": self._truncate,
            "unlink": lambda call: self._remove(PATH, call, is_folder=False),
            "rmdir": lambda call: self._remove(PATH, call, is_folder=True),
            "unlinkat": lambda call: self._remove(AT, call, is_folder=bool(call.integer(2) & AT_REMOVEDIR)),
            "rename": lambda call: self._rename(PATH, _SECOND, call, 0),
            "renameat": lambda call: self._rename(AT, _SECOND_AT, call, 0),
            "renameat2": lambda call: self._rename(AT, _SECOND_AT, call, call.integer(4)),
            "link": partial(self._link, LINK, _SECOND),
            "linkat": partial(self._link, at(4, follows=False), _SECOND_AT),
        }

    def _look(self, path: PathArgument, call: Call) -> Instead | None:
        if path.is_descriptor(call) or self._layer.is_as_on_disk(call.text(path.index)):
            return None
        place = path.place(call, self._view)
        return _pointed_at(path, place, place.host)

    def _describe(self, path: PathArgument, output: int, call: Call) -> Instead | int | None:
        if path.is_descriptor(call):
            return None
        text = call.text(path.index)
        if self._certificates and text.endswith(HASHED_NAME):  # OpenSSL asks for it before it opens it
            return Instead({path.index: self._certificates.authority_file()})
        if self._layer.is_as_on_disk(text):
            return None
        place = path.place(call, self._view)
        if place.path not in self._view.merged:
            return _pointed_at(path, place, place.host)
        call.process.write(call.arguments[output], self._status_of_merged(place, call))
        return 0

    def _status_of_merged(self, folder: Place, call: Call) -> bytes:
        """It keeps the identity of the real folder, and has the mode and the times of the layer's."""
        size, mode_at, modified_at, changed_at = _IN_STATX if call.name == "statx" else _IN_STAT
        record = ctypes.create_string_buffer(size)
        if call.name == "statx":
            system_call("statx", AT_FDCWD, folder.host, 0, call.integer(3), ctypes.addressof(record))
        else:
            system_call("newfstatat", AT_FDCWD, folder.host, ctypes.addressof(record), 0)
        own = os.stat(self._view.in_layer(folder.path))
        struct.pack_into("H", record, mode_at, own.st_mode)
        struct.pack_into("qI", record, modified_at, *divmod(own.st_mtime_ns, 10**9))
        struct.pack_into("qI", record, changed_at, *divmod(own.st_ctime_ns, 10**9))
        return record.raw

    def _read_link(self, path: PathArgument, call: Call) -> Instead | int | None:
        if not self._layer.changed or not call.text(path.index):
            return None
        place = path.place(call, self._view)
        if place.kind == stat.S_IFLNK:
            written = os.readlink(place.host)
            if (target := self._view.target_of(place, written)) != written:
                text = os.fsencode(target)[: call.integer(path.index + 2)]
                call.process.write(call.arguments[path.index + 1], text)
                return len(text)
        return _pointed_at(path, place, place.host)

    def _working_folder(self, call: Call) -> int | None:
        if not self._layer.changed:
            return None
        host = os.readlink(f"/proc/{call.thread}/cwd")
        path = self._view.path_of(host)
        if path.endswith(DELETED):
            raise os_error(errno.ENOENT)
        if path == host:
            return None
        text = os.fsencode(path) + b"\0"
        if len(text) > call.arguments[1]:
            raise os_error(errno.ERANGE)
        call.process.write(call.arguments[0], text)
        return len(text)

    def _open(self, path: PathArgument, call: Call, flags: int) -> Instead | None:
        if flags & os.O_PATH:
            flags &= os.O_NOFOLLOW
        text, creates = call.text(path.index), flags & os.O_CREAT
        self._witness.note_use(call.process.pid, text)
        must_be_new = creates and flags & os.O_EXCL
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        certificates = self._certificates if may_load_certificates(text, flags, call.process.pid) else None
        if not (writes or creates or certificates) and self._layer.is_as_on_disk(text):
            return None
        follow = not creates if text.endswith("/") else not (flags & os.O_NOFOLLOW or must_be_new)
        place = path.place(call, self._view, follow=follow)
        if creates and place.ending == "/":
            raise os_error(errno.EISDIR)
        if must_be_new or (creates and place.status is None):
            host = self._layer.for_new(place, is_file=True)
        elif certificates and not writes and (bundle := certificates.substitute(text, place)):
            host = bundle
        elif place.status is None:
            raise os_error(errno.ENOENT)
        elif flags & os.O_TMPFILE == os.O_TMPFILE:
            host = self._layer.for_nameless(place)
        elif writes and not (place.ending or flags & os.O_DIRECTORY):  # with those, only a folder could be opened
            host = self._layer.for_writing(place, with_data=not flags & os.O_TRUNC)
        else:
            host = place.host
        return _pointed_at(path, place, host)

    def _truncate(self, call: Call) -> Instead | None:
        place = PATH.place(call, self._view)
        place.require()
        return _pointed_at(PATH, place, self._layer.for_writing(place, with_data=call.arguments[1] != 0))

    def _change(self, path: PathArgument, call: Call) -> Instead | int | None:
        if not path.is_descriptor(call):
            place = path.place(call, self._view)
            return _pointed_at(path, place, self._layer.for_attributes(place))
        return self._change_open_file(call)

    def _change_open_file(self, call: Call) -> Instead | int | None:
        link = f"/proc/{call.thread}/cwd" if call.integer(0) == AT_FDCWD else call.descriptor(0)
        if not os.path.lexists(link):
            raise os_error(errno.EBADF)
        try:
            host = self._layer.for_open_file(link)
        except FileNotFoundError:  # the program has removed it, so it cannot see the change
            return 0
        if host is None:
            return None
        if call.name not in _BY_PATH:  # it takes a folder and a path itself
            return Instead({0: AT_FDCWD, 1: host})
        name, arguments = _BY_PATH[call.name](host, call.arguments)
        return Instead(dict(enumerate(arguments)), name)

    def _make(self, path: PathArgument, call: Call) -> Instead | None:
        place = path.place(call, self._view, follow=False)
        return _pointed_at(path, place, self._layer.for_new(place, is_file="mknod" in call.name))

    def _remove(self, path: PathArgument, call: Call, *, is_folder: bool) -> int:
        self._layer.remove(path.place(call, self._view, follow=False), is_folder=is_folder)
        return 0

    def _rename(self, old: PathArgument, new: PathArgument, call: Call, flags: int) -> int:
        source, target = (path.place(call, self._view, follow=False) for path in (old, new))
        self._layer.rename(source, target, flags)
        return 0

    def _link(self, old: PathArgument, new: PathArgument, call: Call) -> int:
        source = old.place(call, self._view)
        source.require()
        self._layer.link(source, new.place(call, self._view, follow=False))
        return 0


def _pointed_at(path: PathArgument, place: Place, host: str) -> Instead | None:
    if host == place.path and not place.is_diverted:
        return None
    return Instead({path.index: host + place.ending})
