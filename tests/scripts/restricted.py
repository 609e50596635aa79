"""Runs a command where people are: restricted.py docker,plain_user,no_landlock,no_ptrace COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys

IS_ARM = platform.machine() == "aarch64"
NOBODY = 65534
# unshare, setns, mount, umount2 and pivot_root; then the newer calls for mounts, and pidfd_getfd.
NAMESPACES = (*((97, 268, 40, 39, 41) if IS_ARM else (272, 308, 165, 166, 155)), 428, 429, 430, 432, 442, 438)
DENIED = {
    "docker": {**dict.fromkeys(NAMESPACES, errno.EPERM), 435: errno.ENOSYS},  # clone3
    "no_landlock": dict.fromkeys((444, 445, 446), errno.ENOSYS),
    "no_ptrace": {117 if IS_ARM else 101: errno.EPERM},
}
DENIED["plain_user"] = DENIED["docker"]
CLONE, NEW_NAMESPACES, SYS_PTRACE, SYS_ADMIN = 220 if IS_ARM else 56, 0x7E020000, 19, 21
libc = ctypes.CDLL(None)


def deny(errors):
    steps = [(0x20, 0, 0, 0)]
    for number, error in errors.items():
        steps += [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | error)]
    steps += [(0x15, 0, 3, CLONE), (0x20, 0, 0, 16), (0x45, 0, 1, NEW_NAMESPACES), (6, 0, 0, 0x50000 | errno.EPERM)]
    steps += [(6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


def become_nobody():
    """It may still read everything, since root's Python may lie in root's home."""
    read_everything = 2
    assert libc.prctl(28, 1 << 2, 0, 0, 0) == 0  # keep the capabilities across the change, and in `access`
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    sets = struct.pack("6I", *[1 << read_everything] * 3, 0, 0, 0)
    assert libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), sets) == 0
    assert libc.prctl(47, 2, read_everything, 0, 0) == 0  # and across `exec`


if __name__ == "__main__":
    kinds = sys.argv[1].split(",")
    if os.geteuid() == 0:
        for capability in (SYS_PTRACE, SYS_ADMIN):
            assert libc.prctl(24, capability, 0, 0, 0) == 0
        if "plain_user" in kinds:
            become_nobody()
    deny({number: error for kind in kinds for number, error in DENIED[kind].items()})
    os.execvp(sys.argv[2], sys.argv[2:])
