"""Caches each footprint or test outcome in a small file, which is written atomically and checked when it is read."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmemdoctor.model import Footprint
from shmemdoctor.model.codec import decode, encode
from shmemdoctor.system.atomic import write_atomically
from shmemdoctor.system.digests import digest
from shmemdoctor.system.locks import lock_byte

_FORMAT = "footprints-5"  # an older entry lacks some of the figures


def cache_folder() -> Path:
    """A user without a home, as in a container, gets a folder that cannot be made. In /tmp others could plant code."""
    if chosen := os.environ.get("SHMEMDOCTOR_CACHE_DIR"):
        chosen = os.path.expanduser(chosen)
        return Path(os.devnull if chosen.startswith("~") else chosen).absolute()
    caches = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME", "").strip()
    # A relative folder would move with the working one, and XDG says to ignore it.
    usable = filter(os.path.isabs, (caches, os.path.expanduser("~/.cache")))
    return next((Path(folder, "shmemdoctor") for folder in usable), Path(os.devnull).absolute())


def footprints_in(cache: str) -> str:
    return os.path.realpath(os.path.join(cache, _FORMAT))


class FootprintCache:
    def __init__(self, cache: str, scratch: str) -> None:
        # Where the cache cannot be written, the scratch folder still lets one command's devices share their results.
        self._folders = Path(cache, _FORMAT), Path(scratch, _FORMAT)
        self._locks = Path(scratch, "locks")

    def get(self, key: str, kind: Any = Footprint) -> Any:
        for folder in self._folders:
            with contextlib.suppress(OSError, ValueError):
                checksum, _, body = (folder / key[:2] / key).read_bytes().partition(b"\n")
                if checksum == _checksum(key, body):
                    return decode(kind, json.loads(body))
        return None

    def put(self, key: str, record: object) -> None:
        body = json.dumps(encode(record)).encode()
        for folder in self._folders:
            with contextlib.suppress(OSError):
                (folder / key[:2]).mkdir(parents=True, exist_ok=True)
                write_atomically(folder / key[:2] / key, _checksum(key, body) + b"\n" + body)
                return

    @contextlib.contextmanager
    def claim(self, key: str) -> Iterator[None]:
        """Waits while another process of this probe measures the same thing."""
        descriptor = os.open(self._locks, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with contextlib.suppress(OSError):
                lock_byte(descriptor, int(key[:12], 16))
            yield
        finally:
            os.close(descriptor)


def _checksum(key: str, body: bytes) -> bytes:
    return digest(key.encode() + body).encode()
