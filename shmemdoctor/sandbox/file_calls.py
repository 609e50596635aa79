"""Handles the system calls that name a file or list a folder."""

import ctypes
import errno
import os
import stat
import struct
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from shmemdoctor.sandbox.gateway import HASHED_NAME, Certificates, may_load_certificates
from shmemdoctor.sandbox.layer import Layer
from shmemdoctor.sandbox.linux import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    IS_ARM,
    PARAMETERS,
    system_call,
)
from shmemdoctor.sandbox.policy import Witness, os_error
from shmemdoctor.sandbox.tracer import Argument, Handler, Instead, Process, SystemCall
from shmemdoctor.sandbox.view import DELETED, FilePlace, LayerView, Merged

_HEAD = struct.Struct("=QqHB")  # of `struct linux_dirent64`: the inode, the next offset, the size and the kind
# These do not follow a link at the end of their path, unless their flags say so.
_ON_THE_LINK = {
    *("lstat", "lchown", "lgetxattr", "llistxattr", "lsetxattr", "lremovexattr"),
    *("readlink", "readlinkat", "link", "linkat"),
}
# A change through a descriptor of a real file is made by path, to the copy.
_BY_PATH = {"fchmod": "fchmodat", "fchown": "fchownat", "fsetxattr": "setxattr", "fremovexattr": "removexattr"}
# The size of `struct stat` and `struct statx`, and the offsets of the mode and the times of modification and change.
_IN_STAT = (128, 16, 88, 104) if IS_ARM else (144, 24, 88, 104)
_IN_STATX = (256, 28, 112, 96)
_CREAT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def has_no_path(call: SystemCall) -> bool:
    """Tells whether the call means what its descriptor has open."""
    if "descriptor" not in call.arguments:
        return False
    if not call.arguments.get("path"):
        return True
    return bool(call.arguments.get("at_flags", 0) & AT_EMPTY_PATH) and not call.path()


def place_named_by(call: SystemCall, view: LayerView, *, follow: bool | None = None) -> FilePlace:
    """A call that makes or removes a name passes `follow=False`, which holds even before a trailing slash."""
    if has_no_path(call):
        return view.find(call.descriptor_link(), follow=True)
    text = call.path()
    if not text:
        raise os_error(errno.ENOENT)
    if follow is None:
        follow = _follows_last_link(call) or text.endswith("/")
    path = text if text.startswith("/") else f"{call.descriptor_link()}/{text}"
    return view.find(path, follow=follow, pid=call.process.pid, thread=call.thread)


def _follows_last_link(call: SystemCall) -> bool:
    flags = call.arguments.get("at_flags", 0)
    return bool(flags & AT_SYMLINK_FOLLOW) if call.name in _ON_THE_LINK else not flags & AT_SYMLINK_NOFOLLOW


class FileCalls:
    def __init__(self, layer: Layer, certificates: Certificates | None, witness: Witness) -> None:
        self._layer, self._view, self._certificates, self._witness = layer, layer.view, certificates, witness

    def handlers(self) -> dict[str, Handler]:
        return {
            "access faccessat faccessat2 chdir statfs inotify_add_watch": self._look,
            "getxattr lgetxattr listxattr llistxattr": self._look,
            "stat lstat newfstatat statx": self._describe,
            "readlink readlinkat": self._read_link,
            "getcwd": self._working_folder,
            "getdents64": _Listings(self._view).handle,
            "open openat creat": self._open,
            "truncate": self._truncate,
            "chmod fchmod fchmodat chown lchown fchown fchownat utime utimes futimesat utimensat": self._change,
            "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr": self._change,
            "mkdir mkdirat mknod mknodat symlink symlinkat": self._make,
            "unlink unlinkat rmdir": self._remove,
            "rename renameat renameat2": self._rename,
            "link linkat": self._link,
        }

    def _look(self, call: SystemCall) -> Instead | None:
        if has_no_path(call) or self._layer.is_as_on_disk(call.path()):
            return None
        place = place_named_by(call, self._view)
        return _pointed_at(place, place.host)

    def _describe(self, call: SystemCall) -> Instead | int | None:
        if has_no_path(call):
            return None
        text = call.path()
        if self._certificates and text.endswith(HASHED_NAME):  # OpenSSL asks for it before it opens it
            return Instead({"path": self._certificates.authority_file()})
        if self._layer.is_as_on_disk(text):
            return None
        place = place_named_by(call, self._view)
        if place.path not in self._view.merged:
            return _pointed_at(place, place.host)
        call.fill_buffer(self._status_of_merged(place, call))
        return 0

    def _status_of_merged(self, folder: FilePlace, call: SystemCall) -> bytes:
        """A merged folder keeps the identity of the real one, and has the mode and the times of the layer's."""
        size, mode_at, modified_at, changed_at = _IN_STATX if call.name == "statx" else _IN_STAT
        record = ctypes.create_string_buffer(size)
        if call.name == "statx":
            system_call("statx", AT_FDCWD, folder.host, 0, call.integer("mask"), ctypes.addressof(record))
        else:
            system_call("newfstatat", AT_FDCWD, folder.host, ctypes.addressof(record), 0)
        own = os.stat(self._view.in_layer(folder.path))
        struct.pack_into("H", record, mode_at, own.st_mode)
        struct.pack_into("qI", record, modified_at, *divmod(own.st_mtime_ns, 10**9))
        struct.pack_into("qI", record, changed_at, *divmod(own.st_ctime_ns, 10**9))
        return record.raw

    def _read_link(self, call: SystemCall) -> Instead | int | None:
        if not self._layer.changed or not call.path():
            return None
        place = place_named_by(call, self._view)
        if place.kind == stat.S_IFLNK:
            written = os.readlink(place.host)
            target = self._view.target_of(place, written)
            if target != written:
                return call.fill_buffer(os.fsencode(target)[: call.integer("size")])
        return _pointed_at(place, place.host)

    def _working_folder(self, call: SystemCall) -> int | None:
        if not self._layer.changed:
            return None
        host = os.readlink(f"/proc/{call.thread}/cwd")
        path = self._view.path_of(host)
        if path.endswith(DELETED):
            raise os_error(errno.ENOENT)
        if path == host:
            return None
        text = os.fsencode(path) + b"\0"
        if len(text) > call.arguments["size"]:
            raise os_error(errno.ERANGE)
        return call.fill_buffer(text)

    def _open(self, call: SystemCall) -> Instead | None:
        flags = _CREAT if call.name == "creat" else call.integer("flags")
        if flags & os.O_PATH:
            flags &= os.O_NOFOLLOW
        text, creates = call.path(), flags & os.O_CREAT
        self._witness.note_use(call.process.pid, text)
        must_be_new = creates and flags & os.O_EXCL
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        certificates = self._certificates if may_load_certificates(text, flags, call.process.pid) else None
        if not (writes or creates or certificates) and self._layer.is_as_on_disk(text):
            return None
        follow = not creates if text.endswith("/") else not (flags & os.O_NOFOLLOW or must_be_new)
        place = place_named_by(call, self._view, follow=follow)
        if creates and place.ending == "/":
            raise os_error(errno.EISDIR)
        if must_be_new or (creates and place.status is None):
            return _pointed_at(place, self._layer.for_new(place, is_file=True))
        bundle = certificates.substitute(text, place) if certificates and not writes else None
        if bundle:
            host = bundle
        elif place.status is None:
            raise os_error(errno.ENOENT)
        elif flags & os.O_TMPFILE == os.O_TMPFILE:
            host = self._layer.for_nameless(place)
        elif writes and not (place.ending or flags & os.O_DIRECTORY):  # with those, only a folder could be opened
            host = self._layer.for_writing(place, with_data=not flags & os.O_TRUNC)
        else:
            host = place.host
        return _pointed_at(place, host)

    def _truncate(self, call: SystemCall) -> Instead | None:
        place = place_named_by(call, self._view)
        place.require()
        return _pointed_at(place, self._layer.for_writing(place, with_data=call.arguments["size"] != 0))

    def _change(self, call: SystemCall) -> Instead | int | None:
        if has_no_path(call):
            return self._change_open_file(call)
        place = place_named_by(call, self._view)
        return _pointed_at(place, self._layer.for_attributes(place))

    def _change_open_file(self, call: SystemCall) -> Instead | int | None:
        link = call.descriptor_link()
        if not os.path.lexists(link):
            raise os_error(errno.EBADF)
        try:
            host = self._layer.for_open_file(link)
        except FileNotFoundError:  # the program has removed it, so it cannot see the change
            return 0
        if host is None:
            return None
        name = _BY_PATH.get(call.name, call.name)
        arguments: dict[str, Argument] = {"at_flags": 0, **call.arguments, "descriptor": AT_FDCWD, "path": host}
        return Instead({parameter: arguments[parameter] for parameter in PARAMETERS[name]}, name)

    def _make(self, call: SystemCall) -> Instead | None:
        place = place_named_by(call, self._view, follow=False)
        return _pointed_at(place, self._layer.for_new(place, is_file="mknod" in call.name))

    def _remove(self, call: SystemCall) -> int:
        is_folder = call.name == "rmdir" or bool(call.arguments.get("flags", 0) & AT_REMOVEDIR)
        self._layer.remove(place_named_by(call, self._view, follow=False), is_folder=is_folder)
        return 0

    def _rename(self, call: SystemCall) -> int:
        source = place_named_by(call, self._view, follow=False)
        flags = call.integer("flags") if call.name == "renameat2" else 0
        self._layer.rename(source, self._new_place(call), flags)
        return 0

    def _link(self, call: SystemCall) -> int:
        source = place_named_by(call, self._view)
        source.require()
        self._layer.link(source, self._new_place(call))
        return 0

    def _new_place(self, call: SystemCall) -> FilePlace:
        """Finds a call's second path, as if that were its only one."""
        second = {name.removeprefix("new_"): word for name, word in call.arguments.items() if name.startswith("new_")}
        return place_named_by(call._replace(arguments=second), self._view, follow=False)


def _pointed_at(place: FilePlace, host: str) -> Instead | None:
    if host == place.path and not place.is_diverted:
        return None
    return Instead({"path": host + place.ending})


@dataclass
class _Listing:
    """Holds the layer's side as it was when the listing began, so that no name comes twice."""

    real: str
    hidden: frozenset[str]
    added: deque[bytes]


class _Listings:
    """Lists a merged folder: first the real one, less the names that the layer has taken, whose own follow."""

    def __init__(self, view: LayerView) -> None:
        self._view = view
        self._open: weakref.WeakKeyDictionary[Process, dict[int, _Listing]] = weakref.WeakKeyDictionary()

    def handle(self, call: SystemCall) -> Instead | None:
        host = os.readlink(call.descriptor_link())
        if self._view.is_own(host):
            return Instead(then=lambda size: _without_kinds_of_links(call, size))
        folder = self._view.merged_by_real.get(host)
        if folder is None:
            return None
        return Instead(then=lambda size: size if size < 0 else self._amend(call, folder, size))

    def _amend(self, call: SystemCall, folder: Merged, size: int) -> int | None:
        listings, descriptor = self._open.setdefault(call.process, {}), call.integer("descriptor")
        records = dict(_records(call.process.read(call.arguments["buffer"], size)))
        if (size or descriptor not in listings) and _is_first(records, folder.real):
            listings[descriptor] = _Listing(folder.real, frozenset(folder.taken), deque(self._added(folder)))
        listing = listings.get(descriptor)
        if listing is None or listing.real != folder.real:  # it began before the folder changed
            return size
        data = b"".join(record for name, record in records.items() if name not in listing.hidden)
        if size and not data:
            return None  # an empty answer would end the listing
        while not size and listing.added and len(data) + len(listing.added[0]) <= call.integer("size"):
            data += listing.added.popleft()
        if not data and listing.added:
            return -errno.EINVAL
        if not data:
            del listings[descriptor]
        return call.fill_buffer(data)

    def _added(self, folder: Merged) -> Iterator[bytes]:
        place = self._view.find(folder.path, follow=False)
        for name in os.listdir(self._view.in_layer(folder.path)):
            if status := self._view.child(place, name).status:
                text = os.fsencode(name) + b"\0"
                size = (_HEAD.size + len(text) + 7) // 8 * 8
                yield (_HEAD.pack(status.st_ino, 0, size, status.st_mode >> 12) + text).ljust(size, b"\0")


def _without_kinds_of_links(call: SystemCall, size: int) -> int:
    """A link in the layer may be a stand-in. With no kind given, the program asks for it."""
    start = call.arguments["buffer"]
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
