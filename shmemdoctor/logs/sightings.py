"""Finds the errors in one passage, process by process."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shmemdoctor.logs.frames import Origin, direction_of, frames_in, origin_of
from shmemdoctor.logs.lines import Line, clean_lines
from shmemdoctor.logs.passages import Passage
from shmemdoctor.logs.recognisers import RECOGNISERS, Recogniser, figure
from shmemdoctor.model import Setting

_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
_NOISE = re.compile(r"[\s*`\ufffd\ufeff\u200b]+")
_REST_OF_A_NUMBER = re.compile(r"\s*\d{1,9}(?:,\d{3})*(?:[,.](?: |$)|\)| ?(?:B|bytes|Hard|Redu)|$)", re.IGNORECASE)
_SKIPPED = re.compile(
    r"ignoringthischoice|forbenchmarkchoice|autotuningfailedwith|errorduringautotuning|skipping(?:this)?config"
)
_TUNING = re.compile(r"Autotuning kernel (\w{1,200}) with config (.*)")
_KNOB = re.compile(r"\b([A-Z][A-Z0-9_]{0,40}|num_[a-z]{1,20})(?:=|: )(\d{1,9})\b")
_NEAR, _ONE_CRASH, _TRACEBACK = 3, 40, 300


@dataclass(frozen=True)
class Sighting:
    recogniser: Recogniser
    required: int | None
    available: int | None
    fatal: bool
    origin: Origin
    config: Setting
    text: str


def sightings(passage: Passage) -> Iterator[Sighting]:
    body, after = clean_lines(passage.body), clean_lines(passage.after)
    if passage.before and not any(_Stream(lines).has_clue for lines in _by_speaker([*body, *after]).values()):
        return
    before = clean_lines(passage.before)
    inside = set(map(id, body))
    for lines in _by_speaker([*before, *body, *after]).values():
        yield from (found for line, found in _Stream(lines).read() if id(line) in inside)


def _by_speaker(lines: Sequence[Line]) -> dict[str, list[Line]]:
    streams: dict[str, list[Line]] = {}
    speaker = ""
    for line in lines:
        speaker = line.speaker or speaker  # the rest of a wrapped line has no prefix
        streams.setdefault(speaker, []).append(line)
    return streams


class _Stream:
    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines
        pieces = [_NOISE.sub("", line.text) for line in lines]
        for number in range(1, len(lines)):
            if pieces[number][:1].isdigit() and pieces[number - 1][-1:].isdigit() and not self._is_wrapped(number):
                pieces[number - 1] += ";"
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self._text = "".join(pieces)
        self._lower = self._text.translate(_LOWER)

    def _is_wrapped(self, number: int) -> bool:
        """Tells whether a terminal broke one number in two, as opposed to a line that happens to start with another."""
        widest = max(line.width for line in self._lines[max(0, number - 3) : number + 2])
        return self._lines[number - 1].width == widest and bool(_REST_OF_A_NUMBER.match(self._lines[number].text))

    @property
    def has_clue(self) -> bool:
        return any(one.clue in self._lower and one.regex.search(self._lower) for one in RECOGNISERS)

    def _line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def read(self) -> Iterator[tuple[Line, Sighting]]:
        accepted: list[tuple[int, int, Recogniser, re.Match[str]]] = []
        for recogniser in (one for one in RECOGNISERS if one.clue in self._lower):
            for found in recogniser.regex.finditer(self._lower):
                at = bisect.bisect(accepted, found.start(), key=lambda entry: entry[0])
                if not any(self._repeats(recogniser, found, other) for other in accepted[max(0, at - 2) : at + 2]):
                    accepted.insert(at, (found.start(), found.end(), recogniser, found))
        previous = 0
        for start, end, recogniser, found in accepted:
            first, last = self._line_at(start), self._line_at(end - 1)
            yield self._lines[first], self._describe(recogniser, found, previous, first, last)
            previous = last

    def _repeats(
        self, recogniser: Recogniser, found: re.Match[str], other: tuple[int, int, Recogniser, object]
    ) -> bool:
        """Tells whether it only says again, or more vaguely, what an earlier row has found."""
        start, end, earlier, _ = other
        if found.start() < end and start < found.end():
            return True
        distance = abs(self._line_at(found.start()) - self._line_at(start))
        if earlier is recogniser:
            return distance == 0 and figure(found, "need") is None
        if earlier.kind == recogniser.kind:
            return figure(found, "need") is None and distance <= (
                _ONE_CRASH if earlier.kind == "compiler_crash" else _NEAR
            )
        return distance == 0 and recogniser.kind in ("unclear", "shared_memory") and figure(found, "need") is None

    def _describe(self, recogniser: Recogniser, found: re.Match[str], previous: int, first: int, last: int) -> Sighting:
        lead = [line.text for line in self._lines[max(previous, first - _TRACEBACK) : first]]
        starts = [number for number, text in enumerate(lead) if "most recent call last" in text[:200].lower()]
        frames = frames_in(lead[starts[-1] :] if starts else lead)
        following = [line.text[:4000] for line in self._lines[first : last + 60]]
        if recogniser.kind == "compiler_crash" and not frames:
            frames = frames_in(following)
            frames = frames[::-1] if any("most recent call first" in text for text in following) else frames
        origin, config = origin_of(frames), {}
        if found.groupdict().get("kernel"):
            kernel = self._text[slice(*found.span("kernel"))]
            origin = replace(origin, kernel=kernel, direction=direction_of([kernel]) or origin.direction)
        if lead and (tuning := _TUNING.search(lead[-1][:4000])):
            origin, following = replace(origin, kernel=tuning[1]), [tuning[2]]
        if "num_stages" in (own := " ".join(following[: last - first + 1]).replace("`num_stages`", "")):
            config = {name: int(value) for name, value in _KNOB.findall(own)}
        # Not as far as the next or the last error, whose own words those would be.
        nearby = self._lower[
            max(found.start() - 130, self._starts[min(previous + 1, first)] if previous else 0) : found.end() + 90
        ]
        required, extra = figure(found, "need"), figure(found, "extra")
        return Sighting(
            recogniser=recogniser,
            required=required + extra if required and extra else required,
            available=figure(found, "limit"),
            fatal=not _SKIPPED.search(nearby),
            origin=origin,
            config=dict(config),
            text=" ".join(
                " ".join(
                    line.text[:400]
                    for line in self._lines[max(first - (recogniser.clue == "unreachable"), 0) : last + 1][:4]
                ).split()
            )[:400],
        )
