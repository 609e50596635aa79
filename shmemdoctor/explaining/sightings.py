"""Describes the errors in one passage, process by process, each with what stands around it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shmemdoctor.explaining import evidence
from shmemdoctor.explaining.lines import Line, clean_lines
from shmemdoctor.explaining.recognisers import Statement
from shmemdoctor.explaining.statements import Scene, scene_of, statements, stretches
from shmemdoctor.explaining.stream import Passage
from shmemdoctor.explaining.tracebacks import Caller, caller_of, direction_of
from shmemdoctor.model import Setting
from shmemdoctor.model.finding import Origin

_TUNING = re.compile(r"Autotuning kernel (\w{1,200}) with config (.*)")
_DIGITS = re.compile(r"\d+")
_KNOB = re.compile(r"\b([A-Z][A-Z0-9_]{0,40}|num_[a-z]{1,20})(?:=|: )(\d{1,9})\b")


@dataclass(frozen=True)
class Sighting:
    scene: Scene
    outcome: evidence.Outcome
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
    is_short = len(passage.body) < len(passage.before)
    if is_short and not any(map(statements, _by_speaker([*clean_lines(passage.before[-999:]), *body, *after]))):
        return
    inside = set(map(id, body))
    known: dict[object, Sighting] = {}
    for lines in _by_speaker([*clean_lines(passage.before), *body, *after]):
        yield from _sightings_of_one_speaker(lines, inside, known)


def _sightings_of_one_speaker(lines: list[Line], inside: set[int], known: dict[object, Sighting]) -> Iterator[Sighting]:
    """An error is read once, if its repeats and their surroundings differ only in numbers that are not its figures."""
    shapes = tuple(line.shape for line in lines)
    for stretch in stretches(lines, statements(lines)):
        said, start = stretch.statement, stretch.start
        if id(lines[said.first]) not in inside:
            continue
        facts = said.kind, said.topic, said.required, said.available, said.kernel
        layout = said.first - start, said.last - start, stretch.next_error - start
        key: tuple[object, ...] = facts, layout, shapes[start : stretch.end]
        if (earlier := known.get(key)) and (kernel := earlier.caller.kernel) and _DIGITS.search(kernel):
            end = stretch.end if said.kind == "compiler_crash" else said.last + 1  # its traceback may come below
            key += _names_like(kernel, "\n".join(line.text for line in lines[start:end]))
            earlier = known.get(key)
        yield earlier or known.setdefault(key, _sighting(scene_of(lines, stretch)))


def _names_like(kernel: str, text: str) -> tuple[str, ...]:
    """`kernel_1` and `kernel_2` have one shape. Where the name is wrapped, only the whole text tells them apart."""
    return tuple(re.findall(r"\d+".join(map(re.escape, _DIGITS.split(kernel))), text)) or (text,)


def _by_speaker(lines: Sequence[Line]) -> list[list[Line]]:
    streams: dict[str, list[Line]] = {}
    speaker = ""
    for line in lines:
        speaker = line.speaker or speaker  # the rest of a wrapped line has no prefix
        streams.setdefault(speaker, []).append(line)
    return list(streams.values())


def _sighting(scene: Scene) -> Sighting:
    caller, settings = caller_of(scene.frames), scene.message
    if kernel := scene.statement.kernel or evidence.kernel_named(scene):
        caller = replace(caller, kernel=kernel, direction=direction_of([kernel]) or caller.direction)
    if scene.before and (tuning := _TUNING.search(scene.before[-1].text[:4000])):
        caller, settings = replace(caller, kernel=tuning[1]), tuning[2]
    knobs = _KNOB.findall(settings) if "num_stages" in settings.replace("`num_stages`", "") else []
    config: Setting = {name: int(value) for name, value in knobs}
    return Sighting(scene, evidence.outcome_of(scene), evidence.origin_of(scene), caller, config)
