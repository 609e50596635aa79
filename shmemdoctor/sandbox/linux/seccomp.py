"""Installs the filter that hands system calls to the tracer. Every later child inherits it, and none can shed it.

If the tracer is gone, the kernel fails those calls, so nothing gets through unseen.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from shmemdoctor.hooks.shortcut import LISTING_BYTES, PASS
from shmemdoctor.sandbox.linux.syscalls import AT_EMPTY_PATH, IS_ARM, NUMBERS, system_call

Steps = list[bytes]

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2
_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x50000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`
_THIS_ARCHITECTURE = 0xC00000B7 if IS_ARM else 0xC000003E
_SET_FILE_FLAGS = 0x40086602  # as `chattr` does, through a descriptor that is only open for reading
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# These name paths or processes in ways that the tracer does not follow. So may any call from after Linux 6.5.
# They fail as on an older kernel, and programs fall back on the calls that it has.
_LAST_KNOWN = 451
_ABSENT = ("io_uring_setup", "openat2", "pidfd_send_signal")
_FORBIDDEN = ("mount", "umount2", "move_mount", "chroot", "swapon", "swapoff", "reboot", "open_by_handle_at")


def forbid_new_privileges() -> None:
    """Both seccomp and Landlock ask this of a plain user."""
    system_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def install(traced: Iterable[str]) -> None:
    rules = {name: [*_exemptions(name), _step(_RETURN, _TRACE)] for name in traced}
    rules |= {name: [_step(_RETURN, _FAIL | errno.ENOSYS)] for name in _ABSENT}
    rules |= {name: [_step(_RETURN, _FAIL | errno.EPERM)] for name in _FORBIDDEN}
    rules["ioctl"] = [*_when(1, _IF_EQUAL, _SET_FILE_FLAGS, _FAIL | errno.EPERM), _step(_RETURN, _ALLOW)]
    # The tracer could not read a process that is not dumpable, so that request succeeds and does nothing.
    rules["prctl"] = [*_when(0, _IF_EQUAL, _PR_SET_DUMPABLE, _FAIL), _step(_RETURN, _ALLOW)]

    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, _THIS_ARCHITECTURE, skip_if_true=1)]
    steps += [_step(_RETURN, _FAIL | errno.ENOSYS)]
    steps += [_step(_LOAD, _NUMBER), _step(_IF_GREATER, _LAST_KNOWN, skip_if_false=1)]
    steps += [_step(_RETURN, _FAIL | errno.ENOSYS)]
    for name, rule in rules.items():
        if name in NUMBERS:
            steps += [_step(_IF_EQUAL, NUMBERS[name], skip_if_false=len(rule)), *rule]
    steps += [_step(_RETURN, _ALLOW)]

    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    system_call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)


def _exemptions(name: str) -> Steps:
    """Returns the steps that let the frequent and harmless uses of a call pass without a stop."""
    by_shortcut = _when(0, _IF_EQUAL, PASS, _ALLOW)
    if name == "newfstatat":  # this is also how glibc asks about a descriptor
        return [*by_shortcut, *_when(3, _IF_ANY_BIT, AT_EMPTY_PATH, _ALLOW)]
    if name in ("faccessat", "faccessat2"):
        return by_shortcut
    if name == "openat":
        return [*_when(2, _IF_ANY_BIT, _WRITING, _TRACE), *by_shortcut]
    if name == "getdents64":
        return _when(2, _IF_EQUAL, LISTING_BYTES, _ALLOW)
    if name == "sendto":  # with no address
        return _when(5, _IF_EQUAL, 0, _ALLOW)
    return []


def _when(argument: int, test: int, value: int, action: int) -> Steps:
    """Returns the steps that end with `action` if the low half of an argument passes the test."""
    load = _step(_LOAD, _ARGUMENTS + 8 * argument)
    return [load, _step(test, value & 0xFFFFFFFF, skip_if_false=1), _step(_RETURN, action)]


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
