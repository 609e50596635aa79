"""Builds the wall: the kernel itself refuses any write outside a few folders, should the tracer let one slip."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from shmemdoctor.sandbox.linux.syscalls import system_call

_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000


def version() -> int:
    """Returns 0 where the kernel has no Landlock, or a container hides it."""
    try:
        return system_call("landlock_create_ruleset", 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def build(writable: Iterable[str]) -> None:
    guarded = _WRITE_FILE | _REMOVE_AND_MAKE
    guarded |= _MOVE if version() >= 2 else 0
    guarded |= _TRUNCATE if version() >= 3 else 0
    rules = system_call("landlock_create_ruleset", struct.pack("Q", guarded), 8, 0)
    for folder in ("/dev", "/proc"):  # for devices, and for a process's own settings
        _allow(rules, folder, guarded & (_WRITE_FILE | _TRUNCATE))
    for path in map(Path, writable):
        # A rule needs a folder that exists, and a file is replaced through its folder.
        folder = next(str(one) for one in (path, *path.parents) if os.path.isdir(one))
        if os.path.exists(path) or os.access(folder, os.W_OK):
            _allow(rules, folder, guarded)
    system_call("landlock_restrict_self", rules, 0)
    os.close(rules)


def _allow(rules: int, folder: str, rights: int) -> None:
    descriptor = os.open(folder, os.O_PATH)
    system_call("landlock_add_rule", rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    os.close(descriptor)
