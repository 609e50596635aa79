"""Asks a process of the program to stop, by the signal at which it cleans up."""

import contextlib
import os
import re
import signal
from pathlib import Path

_STOP = signal.SIGRTMAX - 2


def listen() -> None:
    """Lets this Python choose the signal itself. From outside, it always seems to handle SIGTERM."""
    pid = os.getpid()

    def stop(*_: object) -> None:
        if os.getpid() != pid:  # one of this tool's forks, whose end must not pass for a crash of the compiler
            signal.raise_signal(signal.SIGKILL)
        handled = [number for number in (signal.SIGTERM, signal.SIGINT) if callable(signal.getsignal(number))]
        try:
            if not handled:  # a background job starts with SIGINT ignored
                raise KeyboardInterrupt
            signal.raise_signal(handled[0])
        finally:  # a launcher such as torchrun passes its own signal on, which would cut the clean-up short
            signal.signal(signal.SIGTERM, lambda *_: None)

    with contextlib.suppress(ValueError):  # only the main thread can
        signal.signal(_STOP, stop)


def ask_to_stop(pid: int) -> None:
    """It gets SIGTERM if it handles that. Otherwise a Python gets SIGINT, which runs its `finally` and `atexit`."""
    with contextlib.suppress(OSError):
        masks = re.findall(rb"\nSigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes())
        handled = int(masks[0], 16) if masks else 1 << (signal.SIGINT - 1)  # gVisor does not say
        choices = (number for number in (_STOP, signal.SIGTERM, signal.SIGINT) if handled >> (number - 1) & 1)
        os.kill(pid, next(choices, signal.SIGTERM))
