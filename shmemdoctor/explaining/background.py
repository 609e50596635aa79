"""Keeps what a log says of the whole run, far from any error."""

import functools
import re
from collections.abc import Iterable, Iterator

from shmemdoctor.explaining.gpus import NamedGpu, gpus_in
from shmemdoctor.explaining.jobs import Job, jobs_in
from shmemdoctor.explaining.stream import Line, clean_lines
from shmemdoctor.healing import telling

_HEAD, _TAIL = 1 << 17, 1 << 17


class Background:
    """Keeps both ends of a log, which tell of the whole run. Ask it nothing until the stream has ended."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name
        self._head = self._tail = b""
        self._found: dict[str, re.Match[str] | None] = {}

    def watching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            room = _HEAD - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-_TAIL:]
            yield chunk

    def find(self, pattern: str) -> re.Match[str] | None:
        """Searches the lines, with their prefixes. Each of many errors asks the same."""
        if pattern not in self._found:
            self._found[pattern] = re.search(pattern, self._text, re.MULTILINE)
        return self._found[pattern]

    @functools.cached_property
    def _text(self) -> str:
        # Most of a long log's lines differ only in their numbers, and the last of each shape stands for the rest.
        lines = {line.shape: line.prefix + line.text for line in self._cleaned}
        first_record = self._head[:1000].partition(b"\n")[0]  # its fields show what has collected the log
        return "\n".join([*lines.values(), first_record.decode(errors="replace")])

    @functools.cached_property
    def _cleaned(self) -> list[Line]:
        return clean_lines(self._head + self._tail)

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.text for line in self._cleaned]

    @functools.cached_property
    def gpus(self) -> list[NamedGpu]:
        return gpus_in(self._lines)

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return list(jobs_in(self._lines))

    @functools.cached_property
    def told(self) -> set[telling.Message]:
        """Returns the kinds of line that shmemdoctor itself has printed."""
        return {reading.message for reading in map(telling.read, self._lines) if reading}
