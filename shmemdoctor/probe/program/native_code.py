"""Tells whether a compiled program or library holds GPU kernels."""

import functools
import os

_KERNELS = (b".nv_fatbin", b".hip_fatbin")
_HEAD, _TAIL = 1 << 21, 1 << 16


def holds_kernels(path: str) -> bool:
    return any(marker in names_in(path) for marker in _KERNELS)


@functools.lru_cache(maxsize=8)
def names_in(path: str) -> bytes:
    """Returns the ends of a binary, where the names of its libraries and of its sections lie."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD)
            file.seek(max(len(head), file.seek(0, os.SEEK_END) - _TAIL))
            return head + file.read()
    except OSError:
        return b""
