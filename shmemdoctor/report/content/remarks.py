"""Turns a report into a flat list of remarks on lines of code, for the formats that tools read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import advice, words
from shmemdoctor.report.content.locations import Location, location_of

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Remark:
    level: Level
    code: str
    title: str
    text: str
    location: Location | None = None
    launch: Launch | None = None
    runs: tuple[Run, ...] = ()


def remarks_of(report: Report) -> Iterator[Remark]:
    """What was not checked is a warning. A failure that the project has excused is a note."""
    several = len({(run.subject, run.triton) for run in report.runs}) > 1
    for launch, runs in words.findings(report.runs):
        devices, run = [run.device for run in runs], runs[0]
        level: Level = "error" if launch.is_failure else "warning" if launch.is_unmeasured else "note"
        lines = [advice.brief(launch, devices)]
        lines += [f"in {run.subject}" + (f" with Triton {run.triton}" if run.triton else "")] if several else []
        lines += [f"in {words.tests_text(launch.tests)}"] if launch.tests else []
        location = location_of([launch.site, launch.caller, *_test_sites(launch.tests, run), _script_site(run)])
        title = words.headline(launch, devices)
        yield Remark(level, words.code_of(launch), title, "\n".join(lines), location, launch, tuple(runs))
    for kind, notice, runs in words.notices(report.runs):
        where = words.listed(run.device.name for run in runs)
        lines = [words.short_site(str(notice)), *([f"in {words.tests_text(notice.tests)}"] if notice.tests else [])]
        location = location_of([notice.site, *_test_sites(notice.tests, runs[0]), _script_site(runs[0])])
        title = f"not fully checked on {where}" if kind == "gap" else f"on {where}"
        text = "\n".join([*lines[:1], title, *lines[1:]])
        yield Remark("warning" if kind == "gap" else "note", notice.code, title, text, location, runs=tuple(runs))
    for expectation in report.expectations:
        if expectation.outcome != "holds":
            level = "error" if expectation.outcome == "violated" else "warning"
            yield Remark(
                level, "expectation", f"{expectation.case}: {expectation.outcome}", words.expectation_text(expectation)
            )
    for comparison in report.reported:
        if comparison.matches is False:
            text = (
                f"{comparison.case} gives {comparison.required}, and was reported with {comparison.reported_required}"
            )
            yield Remark("error", "as-reported", f"{comparison.case} differs from its report", text)


def _test_sites(tests: tuple[str, ...], run: Run) -> list[str | None]:
    if not tests:
        return []
    return [next((item.site for item in run.tests if item.id == tests[0]), None), f"{tests[0].partition('::')[0]}:1"]


def _script_site(run: Run) -> str | None:
    script = run.program or run.subject
    return f"{script}:1" if script.endswith(".py") else None
