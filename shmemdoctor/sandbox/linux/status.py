"""Reads what the kernel says of a process or a thread."""

import re
from pathlib import Path

_FIELD = re.compile(r"^(\w+):[ \t]*(\S*)", re.MULTILINE)


def status_of(pid: int) -> dict[str, str]:
    """Returns the first word of each field, as in `{"State": "Z", "Tgid": "12"}`."""
    return dict(_FIELD.findall(Path(f"/proc/{pid}/status").read_text(errors="replace")))
