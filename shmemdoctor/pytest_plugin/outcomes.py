"""Gives each test one result over all devices. None is called "passed", since no result was compared."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shmemdoctor.model import Report
from shmemdoctor.report import words
from shmemdoctor.report.content.suites import Outcome, outcomes_of

STATUSES: dict[str, tuple[str, str, Any]] = {
    "fits": ("fit", ".", ("FITS", {"green": True})),
    "excused": ("excused", "k", ("EXCUSED", {"yellow": True})),
    "no_launch": ("without a launch", "-", ("NO LAUNCH", {})),
    "incomplete": ("incomplete", "?", ("INCOMPLETE", {"yellow": True})),
}
_WORST_FIRST = ("fails", "incomplete", "excused", "fits", "no_launch", "skipped")


def reports_of(report: Report, root: Path) -> Iterator[list[pytest.TestReport]]:
    outcomes = (outcome for run in report.runs for outcome in outcomes_of(run))
    for group in words.grouped(outcomes, lambda outcome: outcome.item.id):
        yield _phases(group, root)


def _phases(outcomes: list[Outcome], root: Path) -> list[pytest.TestReport]:
    item, status = outcomes[0].item, min((outcome.status for outcome in outcomes), key=_WORST_FIRST.index)
    file, _, line = (item.site or f"{root / item.id.partition('::')[0]}:1").rpartition(":")
    location = (os.path.relpath(file, root), int(line) - 1, item.id.partition("::")[2].replace("::", "."))

    def phase(when: Any, outcome: Any = "passed", text: Any = None) -> pytest.TestReport:
        scope = [("shmemdoctor", f"{status}; only resources were checked")]
        return pytest.TestReport(item.id, location, {}, outcome, text, when, user_properties=scope, shmem_status=status)

    if status in ("skipped", "no_launch"):  # for other tools, a test that showed nothing is no pass
        reason = outcomes[0].item.detail if status == "skipped" else "it launches no Triton kernel"
        call = phase("call", "skipped", (os.path.abspath(file), int(line), f"Skipped: {words.printable(reason)}"))
    elif status in ("fails", "incomplete"):
        reasons = dict.fromkeys(
            reason for outcome in outcomes if outcome.status in ("fails", "incomplete") for reason in outcome.reasons
        )
        call = phase("call", "failed", words.printable("\n".join(reasons)))
    else:
        call = phase("call")
    return [phase("setup"), call, phase("teardown")]
