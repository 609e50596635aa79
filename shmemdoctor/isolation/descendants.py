"""Lists a process's descendants without reading about every process of the machine each time."""

import contextlib
import os
from collections import defaultdict

_strangers: set[tuple[int, int]] = set()
"""These can never become descendants, of this process or of its forks. The inode tells a pid from its next use."""


def by_child() -> dict[int, list[int]]:
    """Returns each child of this process, with itself and all its descendants."""
    with os.scandir("/proc") as entries:
        inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}
    _strangers.intersection_update(inodes.items())
    children: defaultdict[int, list[int]] = defaultdict(list)
    for pid, _ in inodes.items() - _strangers:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
            children[int(status.read().rpartition(b")")[2].split()[1])].append(pid)
    found = {child: _family(child, children) for child in sorted(children.pop(os.getpid(), ()))}
    # One whose parent has ended just now is in no family, and is read again next time.
    for root in (0, *(pid for pid, _ in _strangers)):
        _strangers.update((pid, inodes[pid]) for pid in _family(root, children)[1:])
    return found


def _family(root: int, children: dict[int, list[int]]) -> list[int]:
    family = [root]
    for pid in family:
        family += children.pop(pid, ())
    return family
