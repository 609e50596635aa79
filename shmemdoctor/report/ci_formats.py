"""Renders workflow commands, which GitHub Actions shows as annotations on the lines of a pull request.

Renders JUnit XML: a suite for each run, and a case for each launch, or for each test where there are tests.

Renders SARIF 2.1.0, for code scanning.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from shmemdoctor._version import __version__
from shmemdoctor.analysis.merging import numbered
from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import View, advice, summaries, words
from shmemdoctor.report.remarks import Location, Remark, location_of, project_location, remarks_of
from shmemdoctor.report.summaries import outcomes_of

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_IN_ONE = 8


def render_github(report: Report, view: View) -> str:
    shown = [remark for remark in remarks_of(report) if view.verbose or not (remark.launch and remark.level == "note")]
    # GitHub shows ten annotations of a level for each step, so those on one line are joined.
    groups = words.grouped(shown, lambda remark: (remark.level, remark.code, remark.location))
    # Nothing of the user's is in the closing lines, which are no commands.
    closing = [f"shmemdoctor: {summaries.outcome(report)[1]}"]
    return "".join(f"{line}\n" for line in (*map(_command, groups), *closing))


def _command(remarks: Sequence[Remark]) -> str:
    first, properties = remarks[0], {}
    if first.location and not os.path.isabs(first.location.path):
        properties["file"] = first.location.path
        properties.update({"line": str(first.location.line)} if first.location.line else {})
    properties["title"] = f"shmemdoctor[{first.code}]: {first.title}"
    texts = [remark.text for remark in remarks[:_MOST_IN_ONE]]
    texts += [f"and {len(remarks) - len(texts)} more on this line"] if len(remarks) > len(texts) else []
    fields = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    message = _escaped("\n\n".join(texts))
    return f"::{_COMMANDS[first.level]} {fields}::{message}"


def _escaped(text: str) -> str:
    return words.printable(text).replace("→", "->").replace("%", "%25").replace("\n", "%0A")


_TAGS = {"fails": "failure", "incomplete": "error", "excused": "skipped", "skipped": "skipped", "no_launch": "skipped"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    name: str
    status: str
    text: str = ""


def render_junit(report: Report, view: View) -> str:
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


_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_RULES = {
    "shared-memory": "A kernel needs more shared memory than the GPU has",
    "tensor-memory": "A kernel needs more tensor memory than the GPU has",
    "threads": "A block has more threads than the GPU allows",
    "registers": "A block needs more registers than the GPU has",
    "device-heap": "A kernel allocates more than the device heap holds",
    "address-space": "An atomic reaches a thread's local memory",
    "grid": "A grid has more blocks along an axis than the driver allows",
    "cooperative-grid": "A cooperative grid has more blocks than the GPU runs at once",
    "cluster": "A cluster has more blocks than the driver allows",
    "global-scratch": "A kernel needs global scratch memory, and no allocator is set",
    "compiler": "A kernel does not compile for the GPU",
    "not-measured": "A launch could not be measured",
    "growth": "A kernel's shared memory has grown past the baseline",
    "headroom": "A kernel leaves less shared memory free than the project asks",
}
_BASELINE_STATES = {"new": "new", "grown": "updated"}


def render_sarif(report: Report, view: View) -> str:
    # GitHub ignores `suppressions`, so a failure that the project has excused would become an open alert.
    remarks = [
        one for one in remarks_of(report) if not (one.launch and one.launch.ruling and not one.launch.is_failure)
    ]
    codes = list(dict.fromkeys(remark.code for remark in remarks))
    rules = [_rule(code) for code in codes]
    run = {
        "tool": {"driver": {"name": "shmemdoctor", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": report.is_complete}],
        "results": [{"ruleIndex": codes.index(remark.code), **_result(remark)} for remark in remarks],
        "properties": {"caveats": summaries.caveats(report)},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(code: str) -> dict[str, Any]:
    """GitHub wants all three texts."""
    summary = _message(_RULES.get(code, f"The check reports {code}"))
    advice = _message("The result's message says what to do. `shmemdoctor check` shows the memory map and the causes.")
    return {"id": code, "shortDescription": summary, "fullDescription": summary, "help": advice}


def _result(remark: Remark) -> dict[str, Any]:
    result: dict[str, Any] = {"ruleId": remark.code, "level": remark.level, "message": _message(remark.text)}
    # GitHub refuses a whole file in which one result has no place.
    result["locations"] = [_location(remark.location or project_location())]
    return {**result, **_of_launch(remark.launch, remark)} if remark.launch else result


def _of_launch(launch: Launch, remark: Remark) -> dict[str, Any]:
    devices = [run.device.name for run in remark.runs]
    identity = repr((launch.kernel, launch.constants, launch.signature, devices, remark.runs[0].sweep))
    largest = sorted(launch.buffers, key=lambda buffer: -buffer.size)[:6]
    related = [
        {"id": number, "message": _message(f"{buffer.size} B: {words.buffer_text(buffer)}"), **_location(where)}
        for number, buffer in enumerate(largest)
        if (where := location_of([buffer.source]))
    ]
    fields = {
        "partialFingerprints": {"launch/v1": hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]},
        "relatedLocations": related,
        "properties": {
            "kernel": launch.kernel,
            "devices": devices,
            "required": launch.required,
            "available": launch.available,
        },
    }
    if launch.ruling and launch.ruling.outcome in _BASELINE_STATES:
        fields["baselineState"] = _BASELINE_STATES[launch.ruling.outcome]
    return fields


def _location(location: Location) -> dict[str, Any]:
    uri = quote(location.path, errors="backslashreplace")
    artifact = {"uri": f"file://{uri}"} if os.path.isabs(location.path) else {"uri": uri, "uriBaseId": "%SRCROOT%"}
    region = {"region": {"startLine": location.line}} if location.line else {}
    return {"physicalLocation": {"artifactLocation": artifact, **region}}


def _message(text: str) -> dict[str, str]:
    """In SARIF's plain text, `[a](b)` is a link, and a brace that is not doubled belongs to a placeholder."""
    unlinked = re.sub(r"\](?=\()", r"\\]", words.printable(text))
    return {"text": unlinked.replace("{", "{{").replace("}", "}}")}
