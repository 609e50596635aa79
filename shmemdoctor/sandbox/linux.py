"""Speaks to the parts of Linux that Python does not offer: system calls, registers, seccomp and Landlock.

To trace one more call, give it a row in `_CALLS`, and name it in the `handlers` of its kind.
"""

import ctypes
import errno
import os
import platform
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shmemdoctor.sandbox.policy import os_error
from shmemdoctor.system.shortcut import LISTING_BYTES, PASS

MACHINES = ("x86_64", "aarch64")
IS_ARM = platform.machine() == "aarch64"
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x200, 0x400, 0x1000
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

# Each call has its number on x86-64, its number on Arm, which lacks the oldest, and names for its first arguments.
# A relative `path` starts at the `descriptor`, and `at_flags` say how it is looked up.
_CALLS: dict[str, tuple[int, int | None, str]] = {
    "access": (21, None, "path"),
    "bind": (49, 200, "descriptor address size"),
    "chdir": (80, 49, "path"),
    "chmod": (90, None, "path"),
    "chown": (92, None, "path"),
    "chroot": (161, 51, ""),
    "connect": (42, 203, "descriptor address size"),
    "creat": (85, None, "path"),
    "execve": (59, 221, "path words"),
    "execveat": (322, 281, "descriptor path words environment at_flags"),
    "faccessat": (269, 48, "descriptor path"),
    "faccessat2": (439, 439, "descriptor path mode at_flags"),
    "fchmod": (91, 52, "descriptor mode"),
    "fchmodat": (268, 53, "descriptor path mode"),
    "fchown": (93, 55, "descriptor owner group"),
    "fchownat": (260, 54, "descriptor path owner group at_flags"),
    "fremovexattr": (199, 16, "descriptor"),
    "fsetxattr": (190, 7, "descriptor"),
    "futimesat": (261, None, "descriptor path"),
    "getcwd": (79, 17, "buffer size"),
    "getdents64": (217, 61, "descriptor buffer size"),
    "getxattr": (191, 8, "path"),
    "inotify_add_watch": (254, 27, "watcher path"),
    "io_uring_setup": (425, 425, ""),
    "ioctl": (16, 29, "descriptor request"),
    "kill": (62, 129, "pid signal"),
    "landlock_add_rule": (445, 445, ""),
    "landlock_create_ruleset": (444, 444, ""),
    "landlock_restrict_self": (446, 446, ""),
    "lchown": (94, None, "path"),
    "lgetxattr": (192, 9, "path"),
    "link": (86, None, "path new_path"),
    "linkat": (265, 37, "descriptor path new_descriptor new_path at_flags"),
    "listxattr": (194, 11, "path"),
    "llistxattr": (195, 12, "path"),
    "lremovexattr": (198, 15, "path"),
    "lsetxattr": (189, 6, "path"),
    "lstat": (6, None, "path buffer"),
    "mkdir": (83, None, "path"),
    "mkdirat": (258, 34, "descriptor path"),
    "mknod": (133, None, "path"),
    "mknodat": (259, 33, "descriptor path"),
    "mmap": (9, 222, "address size protection flags descriptor offset"),
    "mount": (165, 40, ""),
    "move_mount": (429, 429, ""),
    "nanosleep": (35, 101, "duration remainder"),
    "newfstatat": (262, 79, "descriptor path buffer at_flags"),
    "open": (2, None, "path flags"),
    "open_by_handle_at": (304, 265, ""),
    "openat": (257, 56, "descriptor path flags"),
    "openat2": (437, 437, ""),
    "pidfd_send_signal": (424, 424, ""),
    "prctl": (157, 167, "option"),
    "ptrace": (101, 117, ""),
    "readlink": (89, None, "path buffer size"),
    "readlinkat": (267, 78, "descriptor path buffer size"),
    "reboot": (169, 142, ""),
    "removexattr": (197, 14, "path"),
    "rename": (82, None, "path new_path"),
    "renameat": (264, 38, "descriptor path new_descriptor new_path"),
    "renameat2": (316, 276, "descriptor path new_descriptor new_path flags"),
    "rmdir": (84, None, "path"),
    "rt_sigqueueinfo": (129, 138, "pid signal"),
    "sendmmsg": (307, 269, "descriptor header count"),
    "sendmsg": (46, 211, "descriptor header"),
    "sendto": (44, 206, "descriptor data length flags address size"),
    "setxattr": (188, 5, "path"),
    "socket": (41, 198, "family kind"),
    "stat": (4, None, "path buffer"),
    "statfs": (137, 43, "path"),
    "statx": (332, 291, "descriptor path at_flags mask buffer"),
    "swapoff": (168, 225, ""),
    "swapon": (167, 224, ""),
    "symlink": (88, None, "target path"),
    "symlinkat": (266, 36, "target descriptor path"),
    "tgkill": (234, 131, ""),
    "truncate": (76, 45, "path size"),
    "umount2": (166, 39, ""),
    "unlink": (87, None, "path"),
    "unlinkat": (263, 35, "descriptor path flags"),
    "utime": (132, None, "path"),
    "utimensat": (280, 88, "descriptor path times at_flags"),
    "utimes": (235, None, "path"),
}
BY_MACHINE = {name: (on_x86, on_arm) for name, (on_x86, on_arm, _) in _CALLS.items()}
NUMBERS = {name: number for name, numbers in BY_MACHINE.items() if (number := numbers[IS_ARM]) is not None}
PARAMETERS = {name: parameters.split() for name, (_, _, parameters) in _CALLS.items()}

# Landlock
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000

# ptrace
_GET, _SET = 0x4204, 0x4205
_GENERAL, _ARM_CALL_NUMBER = 1, 0x404
# These are places in `struct user_regs_struct`.
if IS_ARM:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 34, 8, 0, 32, (0, 1, 2, 3, 4, 5), 4
else:
    _COUNT, _NUMBER, _RESULT, _COUNTER, _ARGUMENTS, _INSTRUCTION_BYTES = 27, 15, 10, 16, (14, 13, 12, 7, 9, 8), 2
_Words = ctypes.c_int64 * _COUNT
_NO_CALL = -1

# seccomp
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
# The filter settles these uses of a call itself, by the first row whose argument passes its test. The traced calls
# among them are frequent and harmless, and are not worth a stop.
_BY_SHORTCUT = ("descriptor", _IF_EQUAL, PASS, _ALLOW)
_SPECIAL_USES = {
    "newfstatat": [_BY_SHORTCUT, ("at_flags", _IF_ANY_BIT, AT_EMPTY_PATH, _ALLOW)],  # glibc's `fstat`
    "faccessat": [_BY_SHORTCUT],
    "faccessat2": [_BY_SHORTCUT],
    "openat": [("flags", _IF_ANY_BIT, _WRITING, _TRACE), _BY_SHORTCUT],
    "getdents64": [("size", _IF_EQUAL, LISTING_BYTES, _ALLOW)],
    "sendto": [("size", _IF_EQUAL, 0, _ALLOW)],  # with no address
    "ioctl": [("request", _IF_EQUAL, _SET_FILE_FLAGS, _FAIL | errno.EPERM)],
    # The tracer could not read a process that is not dumpable, so that request succeeds and does nothing.
    "prctl": [("option", _IF_EQUAL, _PR_SET_DUMPABLE, _FAIL)],
}

_FIELD = re.compile(r"^(\w+):[ \t]*(\S*)", re.MULTILINE)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


def system_call(name: str, *arguments: int | str | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else os.fsencode(one) for one in arguments]
    result: int = _libc.syscall(ctypes.c_long(NUMBERS[name]), *words)
    if result < 0:
        raise os_error(ctypes.get_errno())
    return result


def version() -> int:
    """Returns Landlock's version. It is 0 where the kernel has none, or a container hides it."""
    try:
        return system_call("landlock_create_ruleset", 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def build_wall(writable: Iterable[str]) -> None:
    """Has Landlock refuse any write outside a few folders, should the tracer let one slip."""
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


class Registers:
    """Holds a stopped thread's registers as they were read. Each method that sets some starts from those."""

    def __init__(self, thread: int) -> None:
        self._thread, self._words = thread, _Words()
        self._transfer(_GET, _GENERAL, self._words)
        self.number: int = self._words[_NUMBER]
        self.arguments: list[int] = [self._words[place] for place in _ARGUMENTS]
        self.result: int = self._words[_RESULT]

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


def forbid_new_privileges() -> None:
    """Both seccomp and Landlock ask this of a plain user."""
    system_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def install_filter(traced: Iterable[str]) -> None:
    """Hands these system calls to the tracer. Every later child inherits the filter, and none can shed it.

    If the tracer is gone, the kernel fails those calls, so nothing gets through unseen.
    """
    actions = {
        **dict.fromkeys(traced, _TRACE),
        **dict.fromkeys(_ABSENT, _FAIL | errno.ENOSYS),
        **dict.fromkeys(_FORBIDDEN, _FAIL | errno.EPERM),
        **dict.fromkeys(("ioctl", "prctl"), _ALLOW),
    }
    absent = _step(_RETURN, _FAIL | errno.ENOSYS)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, _THIS_ARCHITECTURE, skip_if_true=1), absent]
    steps += [_step(_LOAD, _CALL_NUMBER), _step(_IF_GREATER, _LAST_KNOWN, skip_if_false=1), absent]
    for name, action in actions.items():
        if name in NUMBERS:
            rule = [*_special_steps(name), _step(_RETURN, action)]
            steps += [_step(_IF_EQUAL, NUMBERS[name], skip_if_false=len(rule)), *rule]
    steps += [_step(_RETURN, _ALLOW)]

    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    system_call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0)


def _special_steps(name: str) -> Iterator[bytes]:
    """The filter can only test the low half of an argument."""
    for parameter, test, value, action in _SPECIAL_USES.get(name, ()):
        yield _step(_LOAD, _FIRST_ARGUMENT + 8 * PARAMETERS[name].index(parameter))
        yield _step(test, value & 0xFFFFFFFF, skip_if_false=1)
        yield _step(_RETURN, action)


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def status_of(pid: int) -> dict[str, str]:
    """Returns the first word of each field of a thread's status, as in `{"State": "Z", "Tgid": "12"}`."""
    return dict(_FIELD.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
