"""Works out what each test of a suite came to, as far as resources go."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shmemdoctor.model import Launch, Notice, Run, SuiteItem
from shmemdoctor.report import advice, words

Status = Literal["fails", "incomplete", "excused", "fits", "no_launch", "skipped"]
_PHRASES: dict[Status, str] = {
    "fits": "fit",
    "fails": "failed",
    "excused": "excused",
    "incomplete": "incomplete",
    "no_launch": "without a launch",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Outcome:
    item: SuiteItem
    status: Status
    reasons: tuple[str, ...]


def outcomes_of(run: Run) -> Iterator[Outcome]:
    launches: dict[str, list[Launch]] = defaultdict(list)
    gaps: dict[str, list[Notice]] = defaultdict(list)
    for launch in run.launches:
        for test in launch.tests:
            launches[test].append(launch)
    for gap in run.gaps:
        for test in [item.id for item in run.tests] if gap.code == "no-target" else gap.tests:
            gaps[test].append(gap)
    expecting = {test for warning in run.warnings if warning.code == "handled-overflow" for test in warning.tests}
    for item in run.tests:
        own = launches[item.id]
        reasons = [advice.brief(launch, [run.device]) for launch in own if launch.is_failure or launch.is_unmeasured]
        reasons += [f"gap[{gap.code}] on {run.device.name}: {words.short_site(str(gap))}" for gap in gaps[item.id]]
        reasons += [item.detail] if item.end == "stopped" and item.detail else []
        status = _status(item, own, gaps[item.id])
        yield Outcome(item, "excused" if status == "no_launch" and item.id in expecting else status, tuple(reasons))


def _status(item: SuiteItem, launches: list[Launch], gaps: list[Notice]) -> Status:
    if any(launch.is_failure for launch in launches):
        return "fails"
    if gaps or item.end == "stopped" or any(launch.is_unmeasured for launch in launches):
        return "incomplete"
    if item.end == "skipped":
        return "skipped"
    if any(launch.verdict != "fits" for launch in launches):
        return "excused"
    return "fits" if launches else "no_launch"


def tally(run: Run) -> str:
    counts = Counter(outcome.status for outcome in outcomes_of(run))
    parts = (f"{counts[status]} {phrase}" for status, phrase in _PHRASES.items() if counts[status])
    return f"tests: {', '.join(parts)}" if counts else "no tests"
