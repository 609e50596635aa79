"""Does on Windows what POSIX has one call for."""

import contextlib
import ctypes
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from shmemdoctor.system.command_lines import line_of

assert sys.platform == "win32"

_PROGRAMS = (".com", ".exe", ".bat", ".cmd")
_EXTENDED_LIMITS, _KILL_ON_CLOSE, _SILENT_BREAKAWAY = 9, 0x2000, 0x1000


def command_for(word: str) -> list[str] | None:
    """Returns the words that start a program as cmd would find it, with or without its extension."""
    if word.lower().endswith(".ps1") and os.path.isfile(word):
        return ["powershell", "-File", os.path.abspath(word)]
    # Before Python 3.12, `which` adds no extension to a name that has a folder.
    paths = map(shutil.which, (word + extension for extension in ("", *_PROGRAMS)))
    found = next((path for path in paths if path and path.lower().endswith(_PROGRAMS)), None)
    return [os.path.abspath(found)] if found else None


def stand_by(command: list[str]) -> NoReturn:
    """Stands in for `exec`: this process only waits, and ends as the command does."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # the console gives these to the command too
        signal.signal(number, lambda *_: None)
    if command[0].lower().endswith((".bat", ".cmd")):
        shell = os.environ.get("COMSPEC", "cmd.exe")
        child = subprocess.Popen(f'"{shell}" /d /s /c "{line_of(command)}"', close_fds=False)
    else:
        child = subprocess.Popen(command, close_fds=False)
    _tie_to_this_process(child)
    sys.exit(ctypes.c_int32(child.wait()).value)  # Python turns an unsigned code such as 0xC000013A into -1


def _tie_to_this_process(child: "subprocess.Popen[bytes]") -> None:
    """Whoever kills this process means the command. What that starts in turn is left alone, as without us."""
    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = struct.pack("16xI124x", _KILL_ON_CLOSE | _SILENT_BREAKAWAY)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
    kernel.AssignProcessToJobObject(job, ctypes.c_void_p(vars(child)["_handle"]))


@contextlib.contextmanager
def turn_at(path: Path, seconds: float) -> Iterator[None]:
    """An open file cannot be replaced, so the lock is a second file, which the system deletes when it is closed."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            lock = os.open(f"{path}.lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
            break
        except (FileExistsError, PermissionError):  # the second, while it is being deleted
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    try:
        yield
    finally:
        os.close(lock)
