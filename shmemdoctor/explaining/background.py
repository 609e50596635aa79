"""Keeps what a log says of the whole run, far from any error."""

import functools
from collections.abc import Iterable, Iterator

from shmemdoctor.explaining.gpus import NamedGpu, gpus_in
from shmemdoctor.explaining.jobs import Job, jobs_in
from shmemdoctor.explaining.stream import clean_lines
from shmemdoctor.healing import telling

_HEAD, _TAIL = 1 << 17, 1 << 17


class Background:
    """Keeps both ends of a log, which tell of the whole run. Ask it nothing until the stream has ended."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def watching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            room = _HEAD - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-_TAIL:]
            yield chunk

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.text for line in clean_lines(self._head + self._tail)]

    @functools.cached_property
    def gpus(self) -> list[NamedGpu]:
        return gpus_in(self._lines)

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return list(jobs_in(self._lines))

    @functools.cached_property
    def healing_failed(self) -> bool:
        readings = filter(None, map(telling.read, self._lines))
        return any(reading.message is telling.Message.NOT_HEALED for reading in readings)
