"""Makes a list of buffers account for exactly the compiler's total."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.model import Buffer


def completed(buffers: Sequence[Buffer], total: int) -> tuple[Buffer, ...]:
    """Sorts the buffers and marks overlaps. One whose size is unknown (0) or impossible is shown as unattributed."""
    placed = []
    for buffer in buffers:
        if 0 < buffer.size <= total - buffer.offset:
            placed.append(buffer)
        elif buffer.offset < total:
            end = min((other.offset for other in buffers if other.offset > buffer.offset), default=total)
            placed.append(Buffer(buffer.offset, end - buffer.offset, "unattributed", buffer.source, code=buffer.code))
    extent = max((buffer.offset + buffer.size for buffer in placed), default=0)
    if extent < total:
        placed.append(Buffer(extent, total - extent, "unattributed"))
    distinct = sorted(dict.fromkeys(placed), key=lambda buffer: (buffer.offset, -buffer.size))
    return tuple(
        replace(buffer, shares_space=any(other is not buffer and _overlap(buffer, other) for other in distinct))
        for buffer in distinct
    )


def _overlap(one: Buffer, other: Buffer) -> bool:
    return one.offset < other.offset + other.size and other.offset < one.offset + one.size
