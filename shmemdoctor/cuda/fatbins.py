"""Hands a large library to cuobjdump in parts, since it unpacks and holds all the code that it is given."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PART_BYTES = 1 << 22
_SIGNATURE = bytes.fromhex("50ed55ba01001000")  # a fatbin's magic number, version and header size
_HEADER, _CHUNK = 16, 1 << 20


def parts_of(path: Path) -> Iterator[Path]:
    """Yields files that together hold all of its fatbins. Each is replaced by the next."""
    status = path.stat()
    if status.st_size < PART_BYTES or not (spans := _spans(path, status.st_size, status.st_mtime_ns)):
        yield path
        return
    with path.open("rb") as source, tempfile.NamedTemporaryFile(suffix=".fatbin") as part:
        for number, (start, size) in enumerate(spans, 1):
            source.seek(start)
            part.write(source.read(size))
            if part.tell() >= PART_BYTES or number == len(spans):
                part.truncate()
                part.flush()
                yield Path(part.name)
                part.seek(0)


@functools.lru_cache(maxsize=4)
def _spans(path: Path, length: int, _modified: int) -> list[tuple[int, int]]:
    spans, position = [], 0
    with path.open("rb") as file:
        while (start := _find_signature(file, position)) is not None:
            file.seek(start + len(_SIGNATURE))
            size = _HEADER + int.from_bytes(file.read(8), "little")
            is_fatbin = size > _HEADER and start + size <= length
            spans += [(start, size)] if is_fatbin else []
            position = start + (size if is_fatbin else 1)
    return spans


def _find_signature(file: BinaryIO, position: int) -> int | None:
    while file.seek(position) >= 0 and len(chunk := file.read(_CHUNK)) >= _HEADER:
        if (at := chunk.find(_SIGNATURE)) >= 0:
            return position + at
        position += len(chunk) - len(_SIGNATURE) + 1
    return None
