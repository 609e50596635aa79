"""Turns a log into findings: each failure once, with its GPU, its case and its remedy."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import IO, NamedTuple

from shmemdoctor.devices import architectures
from shmemdoctor.explaining.background import Background
from shmemdoctor.explaining.failures import Failure, is_case
from shmemdoctor.explaining.known_errors import REASONS, TOPICS
from shmemdoctor.explaining.next_steps import NextSteps
from shmemdoctor.explaining.sightings import Sighting, sightings
from shmemdoctor.explaining.stream import chunks, passages
from shmemdoctor.known_cases.registry import Case
from shmemdoctor.model.device import WITHOUT_OPT_IN, Device
from shmemdoctor.model.finding import Explanation, LoggedFailure

_MAX_FINDINGS = 200


class _Key(NamedTuple):
    kind: str
    fatal: bool
    topic: str | None
    required: int | None
    available: int | None
    kernel: str | None


def explain_stream(file: IO[bytes], name: str, cases: Sequence[Case]) -> Explanation:
    background = Background(PurePath(name).name)
    stream = background.watching(chunks(file, name))
    counted, omitted = _count(found for passage in passages(stream) for found in sightings(passage))
    findings = [_finding(Failure(found, background), count, cases) for found, count in _with_reasons(counted)]
    findings.sort(key=lambda finding: (not finding.fatal, finding.kind == "unrelated", finding.kind == "unclear"))
    matched = tuple(case.note for case in cases if any(finding.case == case.name for finding in findings))
    return Explanation(tuple(findings), matched, omitted)


def _count(found: Iterable[Sighting]) -> tuple[list[tuple[Sighting, int]], int]:
    seen: dict[_Key, tuple[Sighting, int]] = {}
    omitted = 0
    for one in found:
        said, is_fatal = one.said, one.outcome == "fatal"
        topic = said.topic if said.required is None else None
        key = _Key(said.kind, is_fatal, topic, said.required, said.available, one.caller.kernel)
        # Skipped candidates come by the hundred, and must not crowd out the error that ends the log.
        most = 2 * _MAX_FINDINGS if is_fatal else _MAX_FINDINGS
        if key not in seen and len(seen) >= most:
            omitted += 1
            continue
        first, count = seen.get(key, (one, 0))
        seen[key] = (first if first.frames or not one.frames else one), count + 1
    # An error that is raised again, cut short, or logged without its traceback is the same failure.
    for key in list(seen):
        if twin := next((other for other in seen if _says_less(key, other, seen[other][0].said.topic)), None):
            seen[twin] = seen[twin][0], seen[twin][1] + seen.pop(key)[1]
    return list(seen.values()), omitted


def _says_less(key: _Key, other: _Key, others_topic: str) -> bool:
    if key == other or (key.kind, key.fatal) != (other.kind, other.fatal) or key.topic not in (None, others_topic):
        return False
    facts = (key.required, other.required), (key.available, other.available), (key.kernel, other.kernel)
    return all(own in (None, theirs) for own, theirs in facts)


def _with_reasons(counted: Sequence[tuple[Sighting, int]]) -> list[tuple[Sighting, int]]:
    """A compiler may print its reason far from Python's error, which has the traceback. The two are one failure."""
    joined, reasons = [], []
    for seen, count in counted:
        topics = REASONS.get(seen.said.topic, ())
        reason = next((other for other, _ in counted if other.said.topic in topics), None)
        joined.append((replace(seen, said=reason.said, reason=reason.excerpt) if reason else seen, count))
        reasons.append(id(reason))
    return [(seen, count) for seen, count in joined if id(seen) not in reasons]


def _finding(failure: Failure, count: int, cases: Sequence[Case]) -> LoggedFailure:
    seen, said, caller = failure.seen, failure.seen.said, failure.seen.caller
    limits = _limits(failure)
    suspects = [one for one, limit in limits.items() if limit == said.available]
    archs = tuple(one.arch for one in suspects if failure.devices or one.vendor in failure.vendors)
    steps = tuple(NextSteps(failure, archs).steps())
    commands = (command for step in steps for command in step.commands)
    meaning = TOPICS[failure.topic].meaning
    return LoggedFailure(
        kind=said.kind,
        required=said.required,
        available=said.available,
        kernel=failure.kernel,
        fatal=seen.outcome == "fatal",
        architectures=archs,
        case=next((case.name for case in cases if is_case(failure, case)), None),
        count=count,
        library=caller.library,
        site=caller.site,
        direction=caller.direction,
        config=seen.config,
        room=tuple(one.arch for one, limit in limits.items() if said.required and limit >= said.required),
        message=seen.excerpt,
        meaning=meaning.format(said.dtype.reason) if said.dtype else meaning,
        advice=steps[0].text,
        command=next((one for one in commands if one.startswith(("shmemdoctor check", "shmemdoctor inspect"))), None),
        device=failure.gpus[0].name if len(failure.gpus) == 1 else None,
        origin=failure.origin,
        steps=steps,
        systems=failure.systems,
        dtype=said.dtype.name if said.dtype else None,
    )


def _limits(failure: Failure) -> dict[Device, int]:
    """Returns each architecture's limit on the resource, where that says something about the GPU."""
    said = failure.seen.said
    field = {"shared_memory": "shared_memory", "tensor_memory": "tensor_memory_columns"}.get(said.kind)
    if field is None or (failure.topic in ("static", "no_opt_in") and said.available == WITHOUT_OPT_IN):
        return {}
    return {one: getattr(one, field) for one in architectures() if one.is_amd or failure.vendor != "amd"}
