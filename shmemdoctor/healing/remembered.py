"""Remembers each heal's binary in the cache, so that the next start compiles nothing.

An entry is a zip file, whose checksums show any damage. Nothing is locked: ranks that heal together write the same
bytes, each atomically. Where the cache cannot be read or written, the heal is only built again.
"""

import contextlib
import functools
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shmemdoctor.model import Heal
from shmemdoctor.model.codec import decode, encode
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.system.atomic import write_atomically
from shmemdoctor.system.digests import digest

FOLDER = "heals-2"
_BUILDERS = ("healing", "ptx", "languages/tilelang", "languages/cute")


class Built(NamedTuple):
    heal: Heal
    metadata: dict[str, Any]
    """This is what Triton's launcher must know, as Triton's cache would give it back."""
    assembly: str
    binary: bytes


def key_of(*parts: object) -> str:
    return digest(repr((builder_digest(), *parts)))


@functools.cache
def builder_digest() -> str:
    """Returns a digest of the code that makes heals, so that no binary outlives a correction to it."""
    package = Path(__file__).parents[1]
    sources = sorted(path for folder in _BUILDERS for path in package.glob(f"{folder}/*.py"))
    return digest(b"".join(path.read_bytes() for path in sources))


def recall(key: str) -> Built | None:
    return _read(cache_folder() / FOLDER / key)


def remember(key: str, built: Built) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(f"{key}.json", json.dumps([encode(built.heal), built.metadata]))
        archive.writestr("assembly", built.assembly)
        archive.writestr("binary", built.binary)
    folder = cache_folder() / FOLDER
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / key, content.getvalue())


def remembered() -> Iterator[tuple[Built, int]]:
    """Yields each heal, with the bytes of its file."""
    for path in sorted((cache_folder() / FOLDER).glob("*")):
        if built := _read(path):
            yield built, path.stat().st_size


def _read(path: Path) -> Built | None:
    try:
        with zipfile.ZipFile(path) as archive:
            heal, metadata = json.loads(archive.read(f"{path.name}.json"))
            return Built(decode(Heal, heal), metadata, archive.read("assembly").decode(), archive.read("binary"))
    except Exception:  # damage raises errors of many classes, in zipfile and in zlib
        return None
