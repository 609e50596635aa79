"""Cuts a stream into the passages that may hold an error, each with its surroundings, in constant memory."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shmemdoctor.logs.recognisers import CLUES

_BLOCK, _BEFORE, _AFTER = 1 << 15, 3 << 15, 1 << 13
_READ_WHOLE, _MARGIN = 1 << 18, 512
_LOWER = bytes(range(256)).lower()


@dataclass(frozen=True)
class Passage:
    before: bytes
    body: bytes
    """Errors that start here belong to this passage."""
    after: bytes


def passages(chunks: Iterable[bytes]) -> Iterator[Passage]:
    """Most of a large log is passed over, by a search for a few words that costs far less than reading it."""
    buffer, start, is_small = b"", 0, True
    for chunk in itertools.chain(chunks, [None]):
        buffer += chunk or b""
        is_small = is_small and len(buffer) <= _READ_WHOLE
        if is_small and chunk is None:
            yield Passage(b"", buffer, b"")
        if is_small:
            continue
        while len(buffer) - start > (0 if chunk is None else _BLOCK + _AFTER):
            end = _boundary(buffer, start)
            if _has_clue(buffer[max(0, start - _MARGIN) : end + _MARGIN]):
                yield Passage(buffer[max(0, start - _BEFORE) : start], buffer[start:end], buffer[end : end + _AFTER])
            start = end
        kept = max(0, start - _BEFORE)
        buffer, start = buffer[kept:], start - kept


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
