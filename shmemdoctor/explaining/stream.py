"""Reads a log as a stream of UTF-8 bytes, whether it is text, a notebook or compressed.

Cuts a stream into the passages that may hold an error, each with its surroundings, in constant memory.
"""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import webencodings

from shmemdoctor.errors import UsageError
from shmemdoctor.explaining.recognisers import CLUES

_CHUNK = 1 << 18
_LARGEST_NOTEBOOK = 12 << 20  # a larger one is read as text, which takes no memory
_LARGEST_HOLE_GIB = 4
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x89PNG", b"%PDF", b"\xff\xd8\xff", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    try:
        head = file.read(_CHUNK)
        rest = iter(lambda: file.read(_CHUNK), b"")
        if head.startswith(b"\x1f\x8b"):
            rest = _unzipped(head, file)
            head = next(rest, b"")
        yield from _as_utf8(head, _without_holes(rest, name), name)
    except (OSError, zlib.error) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _without_holes(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """A log that was cut short while it was open has zeros where its start was. A device may give them for ever."""
    zeros, hole = bytes(_CHUNK), 0
    for chunk in chunks:
        hole = hole + _CHUNK if chunk == zeros else 0
        if hole > _LARGEST_HOLE_GIB << 30:
            raise UsageError(f"{name} is not a log: it has more than {_LARGEST_HOLE_GIB} GiB of zero bytes in a row")
        if not hole:
            yield chunk


class _Rewound(io.RawIOBase):
    """Standard input cannot seek."""

    def __init__(self, head: bytes, file: IO[bytes]) -> None:
        self._head, self._file = io.BytesIO(head), file

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._file.read(size)


def _unzipped(head: bytes, file: IO[bytes]) -> Iterator[bytes]:
    # A log that is still being written ends early: what there is, is read.
    with gzip.GzipFile(fileobj=_Rewound(head, file)) as archive, contextlib.suppress(EOFError):
        yield from iter(lambda: archive.read1(_CHUNK), b"")


def _as_utf8(head: bytes, rest: Iterator[bytes], name: str) -> Iterator[bytes]:
    is_binary = head.startswith(_MAGIC)
    texts = webencodings.iter_decode(itertools.chain([head], rest), "utf-8")[0]
    first = next(texts, "")
    sample = first[:8192].strip("\0")
    if is_binary or len(_CONTROL.findall(sample)) > max(8, len(sample) / 16):
        hint = "" if is_binary else "; if it is UTF-16 with no byte-order mark, save it as UTF-8"
        raise UsageError(f"{name} is a binary file, not a log{hint}")
    head, rest = first.encode(), map(str.encode, texts)
    if re.match(rb'\s*\{\s*"(cells|metadata|nbformat\w*)"', head):
        while len(head) < _LARGEST_NOTEBOOK and (more := next(rest, b"")):
            head += more
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            head = "\n".join(_outputs(json.loads(head))).encode(errors="replace")
    yield head
    yield from rest


def _outputs(notebook: Any) -> Iterator[str]:
    """Yields what the cells printed, and the notes in which people paste errors, but not their code."""
    for cell in notebook["cells"]:
        if cell.get("cell_type") != "code":
            yield "".join(cell.get("source", ""))
        for output in cell.get("outputs", ()):
            if output.get("output_type") == "error":
                yield from output.get("traceback") or [f"{output['ename']}: {output['evalue']}"]
            else:
                yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


_BLOCK, _BEFORE, _AFTER = 1 << 15, 3 << 15, 1 << 13
_READ_WHOLE, _MARGIN, _LONGEST_BODY = 1 << 18, 512, 1 << 20
_LOWER = bytes(range(256)).lower()


@dataclass(frozen=True)
class Passage:
    before: bytes
    body: bytes
    """Errors that start here belong to this passage."""
    after: bytes


def passages(chunks: Iterable[bytes]) -> Iterator[Passage]:
    """Joins neighbouring blocks, or a log that is full of errors would be read again as each one's surroundings."""
    last, last_end = None, 0
    for start, block in _blocks(chunks):
        if last and start == last_end and len(last.body) < _LONGEST_BODY:
            last = Passage(last.before, last.body + block.body, block.after)
        else:
            yield from filter(None, [last])
            last = block
        last_end = start + len(block.body)
    yield from filter(None, [last])


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[int, Passage]]:
    """Most of a large log is passed over, by a search for a few words that costs far less than reading it."""
    buffer, dropped, start, is_small = b"", 0, 0, True
    for chunk in itertools.chain(chunks, [None]):
        buffer += chunk or b""
        is_small = is_small and len(buffer) <= _READ_WHOLE
        if is_small and chunk is None:
            yield 0, Passage(b"", buffer, b"")
        if is_small:
            continue
        while len(buffer) - start > (0 if chunk is None else _BLOCK + _AFTER):
            end = _boundary(buffer, start)
            if _has_clue(buffer[max(0, start - _MARGIN) : end + _MARGIN]):
                before = buffer[max(0, start - _BEFORE) : start]
                yield dropped + start, Passage(before, buffer[start:end], buffer[end : end + _AFTER])
            start = end
        kept = max(0, start - _BEFORE)
        buffer, dropped, start = buffer[kept:], dropped + kept, start - kept


def _has_clue(block: bytes) -> bool:
    squeezed = block.translate(_LOWER, b" \t\r\n_-")
    # Without its spaces, "process memory" would pass for "smem".
    return any(clue in squeezed for clue in CLUES) or (b"smem" in squeezed and b"smem" in block.lower())


def _boundary(buffer: bytes, start: int) -> int:
    limit = start + _BLOCK
    if limit >= len(buffer):
        return len(buffer)
    cuts = (buffer.rfind(separator, limit - _BLOCK // 2, limit) for separator in (b"\n", b"\r", b" "))
    return next((cut + 1 for cut in cuts if cut >= 0), limit)
