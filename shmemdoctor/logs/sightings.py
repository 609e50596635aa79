"""Describes the errors in one passage, process by process, each with what stands around it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shmemdoctor.logs.evidence import origins, survival, symbols
from shmemdoctor.logs.frames import Caller, caller_of, direction_of
from shmemdoctor.logs.lines import Line, clean_lines
from shmemdoctor.logs.passages import Passage
from shmemdoctor.logs.recognisers import Statement
from shmemdoctor.logs.scenes import Scene, scenes
from shmemdoctor.logs.statements import statements
from shmemdoctor.model import Setting
from shmemdoctor.model.finding import Origin

_TUNING = re.compile(r"Autotuning kernel (\w{1,200}) with config (.*)")
_KNOB = re.compile(r"\b([A-Z][A-Z0-9_]{0,40}|num_[a-z]{1,20})(?:=|: )(\d{1,9})\b")


@dataclass(frozen=True)
class Sighting:
    scene: Scene
    outcome: survival.Outcome
    origin: Origin | None
    caller: Caller
    config: Setting

    @property
    def said(self) -> Statement:
        return self.scene.statement

    @property
    def fatal(self) -> bool:
        return self.outcome == "fatal"


def sightings(passage: Passage) -> Iterator[Sighting]:
    body, after = clean_lines(passage.body), clean_lines(passage.after)
    # A traceback may start just before the body. The rest of what came before is read only if there is an error.
    if passage.before and not any(map(statements, _by_speaker([*clean_lines(passage.before[-999:]), *body, *after]))):
        return
    inside = set(map(id, body))
    for lines in _by_speaker([*clean_lines(passage.before), *body, *after]):
        found = statements(lines)
        wanted = {one for one in found if id(lines[one.first]) in inside}
        yield from map(_sighting, scenes(lines, found, wanted))


def _by_speaker(lines: Sequence[Line]) -> list[list[Line]]:
    streams: dict[str, list[Line]] = {}
    speaker = ""
    for line in lines:
        speaker = line.speaker or speaker  # the rest of a wrapped line has no prefix
        streams.setdefault(speaker, []).append(line)
    return list(streams.values())


def _sighting(scene: Scene) -> Sighting:
    caller, settings = caller_of(scene.frames), scene.message
    if kernel := scene.statement.kernel or symbols.kernel_named(scene):
        caller = replace(caller, kernel=kernel, direction=direction_of([kernel]) or caller.direction)
    if scene.before and (tuning := _TUNING.search(scene.before[-1].text[:4000])):
        caller, settings = replace(caller, kernel=tuning[1]), tuning[2]
    knobs = _KNOB.findall(settings) if "num_stages" in settings.replace("`num_stages`", "") else []
    config: Setting = {name: int(value) for name, value in knobs}
    return Sighting(scene, survival.outcome_of(scene), origins.origin_of(scene), caller, config)
