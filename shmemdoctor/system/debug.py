"""Writes the log that `SHMEMDOCTOR_DEBUG` asks for. Its value is `1` for every channel, or some of their names."""

import contextlib
import os
from typing import Literal, get_args

Channel = Literal["patch", "start", "search"]
CHANNELS: tuple[str, ...] = get_args(Channel)
SWITCH = "SHMEMDOCTOR_DEBUG"
# Below `check`, standard error is the program's own. So the lines go to the file that this variable names.
FILE = "SHMEMDOCTOR_DEBUG_FILE"


def channels() -> list[str]:
    asked = os.environ.get(SWITCH, "").lower().replace(",", " ").split()
    if asked == ["1"]:
        return list(CHANNELS)
    return [] if asked == ["0"] else asked


def log(channel: Channel, text: str) -> None:
    if channel not in channels():
        return
    line = f"shmemdoctor debug {channel} [{os.getpid()}]: {ascii(text)[1:-1]}\n".encode()
    with contextlib.suppress(OSError):  # a log must never end the program
        if FILE not in os.environ:
            os.write(2, line)
            return
        with open(os.environ[FILE], "ab") as file:
            file.write(line)
