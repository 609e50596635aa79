"""Builds the wall: the kernel itself refuses any write outside a few folders, should the tracer let one slip.

Reads and writes the registers of a thread that has stopped at a system call, on x86-64 and on Arm.

Installs the filter that hands system calls to the tracer. Every later child inherits it, and none can shed it.

If the tracer is gone, the kernel fails those calls, so nothing gets through unseen.

Reads what the kernel says of a process or a thread.

Numbers the system calls that the sandbox looks at, and makes those that Python does not offer.
"""

import ctypes
import errno
import os
import platform
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from shmemdoctor.sandbox.policy import os_error
from shmemdoctor.system.shortcut import LISTING_BYTES, PASS

MACHINES = ("x86_64", "aarch64")
IS_ARM = platform.machine() == "aarch64"
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

# Each has its number on x86-64 and on Arm, which lacks the oldest calls.
BY_MACHINE: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "bind": (49, 200),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "chroot": (161, 51),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "getxattr": (191, 8),
    "inotify_add_watch": (254, 27),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "kill": (62, 129),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "mount": (165, 40),
    "move_mount": (429, 429),
    "nanosleep": (35, 101),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_by_handle_at": (304, 265),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "ptrace": (101, 117),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "reboot": (169, 142),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "rt_sigqueueinfo": (129, 138),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setxattr": (188, 5),
    "socket": (41, 198),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "swapoff": (168, 225),
    "swapon": (167, 224),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "tgkill": (234, 131),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
NUMBERS = {name: number for name, numbers in BY_MACHINE.items() if (number := numbers[IS_ARM]) is not None}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def system_call(name: str, *arguments: int | str | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else os.fsencode(one) for one in arguments]
    result: int = _libc.syscall(ctypes.c_long(NUMBERS[name]), *words)
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result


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


_GET, _SET = 0x4204, 0x4205
_GENERAL, _ARM_CALL_NUMBER = 1, 0x404
# These are places in `struct user_regs_struct`.
if IS_ARM:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 34, 8, 0, 32, (0, 1, 2, 3, 4, 5), 4
else:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 27, 15, 10, 16, (14, 13, 12, 7, 9, 8), 2
_Words = ctypes.c_int64 * _COUNT
_NO_CALL = -1


class Registers:
    """Holds the values as they were read. Each method that sets some starts from those."""

    def __init__(self, thread: int) -> None:
        self._thread, self._words = thread, _Words()
        self._transfer(_GET, _GENERAL, self._words)

    @property
    def number(self) -> int:
        return int(self._words[_NUMBER])

    @property
    def arguments(self) -> list[int]:
        return [self._words[place] for place in _ARGUMENTS]

    @property
    def result(self) -> int:
        return int(self._words[_RESULT])

    def skip(self, result: int) -> None:
        """Answers the call without making it."""
        self._begin(_NO_CALL, {_RESULT: result})

    def replace(self, number: int, arguments: Sequence[int]) -> None:
        self._begin(number, dict(zip(_ARGUMENTS, arguments, strict=True)))

    def finish(self, result: int) -> None:
        """Ends a call that was replaced. The program counts on finding its arguments as it left them."""
        self._store({_RESULT: result})

    def repeat(self) -> None:
        """Ends a call that was replaced, so that the thread makes its own call once more."""
        back = {_COUNTER: self._words[_COUNTER] - _INSTRUCTION_BYTES}
        self._store(back if IS_ARM else {**back, _RESULT: self.number})  # x86 has the number where the result goes

    def _begin(self, number: int, changes: dict[int, int]) -> None:
        if IS_ARM:
            self._transfer(_SET, _ARM_CALL_NUMBER, (ctypes.c_int * 1)(number))
        self._store(changes if IS_ARM else {**changes, _NUMBER: number})

    def _store(self, changes: dict[int, int]) -> None:
        words = _Words.from_buffer_copy(self._words)
        for place, value in changes.items():
            words[place] = value
        self._transfer(_SET, _GENERAL, words)

    def _transfer(self, request: int, kind: int, values: "ctypes.Array[Any]") -> None:
        vector = struct.pack("PN", ctypes.addressof(values), ctypes.sizeof(values))
        system_call("ptrace", request, self._thread, kind, vector)


Steps = list[bytes]

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2
_LOAD, _IF_EQUAL, _IF_GREATER, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x50000
_CALL_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `struct seccomp_data`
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
    steps += [_step(_LOAD, _CALL_NUMBER), _step(_IF_GREATER, _LAST_KNOWN, skip_if_false=1)]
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
    load = _step(_LOAD, _FIRST_ARGUMENT + 8 * argument)
    return [load, _step(test, value & 0xFFFFFFFF, skip_if_false=1), _step(_RETURN, action)]


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


_FIELD = re.compile(r"^(\w+):[ \t]*(\S*)", re.MULTILINE)


def status_of(pid: int) -> dict[str, str]:
    """Returns the first word of each field, as in `{"State": "Z", "Tgid": "12"}`."""
    return dict(_FIELD.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
