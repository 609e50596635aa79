"""Lists a merged folder. The kernel lists the real one, less the names that the layer has taken, whose own follow."""

import errno
import os
import stat
import struct
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from shmemdoctor.sandbox.disk.view import Merged, View
from shmemdoctor.sandbox.linux.tracee import Call, Instead, Process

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
