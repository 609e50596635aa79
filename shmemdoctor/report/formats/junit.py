"""Renders JUnit XML: a suite for each run, and a case for each launch, or for each test where there are tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from shmemdoctor.analysis.versions import numbered
from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import View, advice, words
from shmemdoctor.report.content import summaries
from shmemdoctor.report.content.suites import outcomes_of

_TAGS = {"fails": "failure", "incomplete": "error", "excused": "skipped", "skipped": "skipped", "no_launch": "skipped"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    name: str
    status: str
    text: str = ""


def render(report: Report, view: View) -> str:
    root = ElementTree.Element("testsuites", name="shmemdoctor")
    for run in report.runs:
        compiler = f", Triton {run.triton}" if run.triton else ""
        _add_suite(
            root, f"{run.subject} on {run.device.label}{compiler}", list(_cases(run)), is_quick=not run.exhaustive
        )
    if report.expectations:
        statuses = {"holds": "fits", "violated": "fails", "unchecked": "incomplete"}
        cases = [
            _Case(f"{one.case} {one.device}: {one.statement}", statuses[one.outcome], one.detail)
            for one in report.expectations
        ]
        _add_suite(root, "expectations", cases)
    _count(root)
    ElementTree.indent(root)
    # As ASCII it is right in whatever encoding it is printed.
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "us-ascii").decode()}\n'


def _cases(run: Run) -> Iterator[_Case]:
    for outcome in outcomes_of(run):
        usual = {"no_launch": "it launches no Triton kernel", "excused": "its failure is known or ignored"}
        text = "\n".join(outcome.reasons) or usual.get(outcome.status, outcome.item.detail)
        yield _Case(outcome.item.id, outcome.status, text)
    for name, launch in numbered(run).items():
        if not launch.tests:
            yield _Case(name, _status(launch), advice.brief(launch, [run.device]))
    for gap in run.gaps:
        if not gap.tests:
            yield _Case(f"gap: {gap.code}", "incomplete", str(gap))
    if run.verdict == "not_applicable":
        yield _Case("not applicable", "skipped", summaries.tally(run))


def _status(launch: Launch) -> str:
    if launch.is_failure or launch.is_unmeasured:
        return "fails" if launch.is_failure else "incomplete"
    return "fits" if launch.verdict == "fits" else "excused"


def _add_suite(root: ElementTree.Element, name: str, cases: list[_Case], *, is_quick: bool = False) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=_text(name))
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="scope", value="only resources were checked")
    if is_quick:
        ElementTree.SubElement(properties, "property", name="depth", value="--quick: not every config, and no binary")
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=_text(name), name=_text(case.name))
        if tag := _TAGS.get(case.status):
            ElementTree.SubElement(element, tag, message=_text(case.text.partition("\n")[0])).text = _text(case.text)
    _count(suite)


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in {"tests": "testcase", **_COUNTED}.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))


def _text(text: str) -> str:
    """XML has no way to write some characters."""
    return re.sub("[\ufffe\uffff]", "\ufffd", words.printable(text))
