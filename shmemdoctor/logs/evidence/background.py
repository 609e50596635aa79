"""Gathers what a log says about the whole run. That stands at its start or its end, often far from the error."""

import functools
from collections.abc import Iterable, Iterator

from shmemdoctor.logs.evidence import gpus, jobs
from shmemdoctor.logs.lines import clean_lines

_HEAD, _TAIL = 1 << 17, 1 << 17


class Background:
    """It keeps both ends of a stream, and reads them only when it is asked, after the stream has ended."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def watching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            room = _HEAD - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-_TAIL:] if len(chunk) - room < _TAIL else chunk[-_TAIL:]
            yield chunk

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.text for line in clean_lines(self._head + self._tail)]

    @functools.cached_property
    def gpus(self) -> list[gpus.Gpu]:
        return gpus.named_in(self._lines)

    @functools.cached_property
    def jobs(self) -> list[jobs.Job]:
        return list(jobs.jobs_in(self._lines))

    @functools.cached_property
    def healing_failed(self) -> bool:
        return any("was not healed" in line for line in self._lines)
