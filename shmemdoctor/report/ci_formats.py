"""Renders the formats that tools read, from one list of remarks on lines: GitHub's commands, JUnit and SARIF 2.1.0."""

import contextlib
import filecmp
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote
from xml.etree import ElementTree

from shmemdoctor._version import __version__
from shmemdoctor.analysis.merging import numbered
from shmemdoctor.analysis.verdicts import LIMITS
from shmemdoctor.model import Launch, Notice, Report, Run
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import View, advice, answers, summaries, words
from shmemdoctor.report.findings import notices_of
from shmemdoctor.report.summaries import status_of
from shmemdoctor.store.paths import project_root
from shmemdoctor.system.digests import digest

_SOURCE_FOLDERS = ("", "src", "python", "lib")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md")

Level = Literal["error", "warning", "note"]
_LEVELS: dict[str, Level] = {"fails": "error", "incomplete": "warning"}
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
_MOST_IN_ONE = 8
_TAGS = {"fails": "failure", "incomplete": "error", "excused": "skipped", "skipped": "skipped", "no_launch": "skipped"}
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_RULES = {
    **{resource.replace("_", "-"): limit.summary for resource, limit in LIMITS.items()},
    "compiler": "A kernel does not compile for the GPU",
    "not-measured": "A launch could not be measured",
    "refused": "An engine does not take the model on the GPU",
    "covered": "What the check of a model has covered",
    "growth": "A kernel's shared memory has grown past the baseline",
    "headroom": "A kernel leaves less shared memory free than the project asks",
}
_BASELINE_STATES = {"new": "new", "grown": "updated"}


@dataclass(frozen=True)
class Location:
    path: str
    """The path is absolute only if it is outside the repository."""
    line: int | None


def location_of(sites: Sequence[str | None]) -> Location | None:
    """Returns the first that is in the repository, or else the first."""
    places = [_split(site) for site in sites if site and site != "unknown:0"]
    for place in places:
        with contextlib.suppress(OSError, ValueError):  # a saved report may name anything
            if path := _in_repository(place.path):
                return Location(path, place.line)
    return places[0] if places else None


def project_location() -> Location:
    """Returns a file that stands for the whole project, for a remark that is about no line."""
    files = sorted(path.name for path in Path.cwd().iterdir() if path.is_file())
    name = next((name for name in (*_PROJECT_FILES, *files) if name in files), _PROJECT_FILES[0])
    return Location(_in_repository(name) or name, 1)


def _split(site: str) -> Location:
    if cell := re.fullmatch(r"(.*):cell \d+:\d+", site, re.DOTALL):
        return Location(cell[1], None)  # a cell's line is no line of the file
    found = re.fullmatch(r"(.*):(\d{1,9})", site, re.DOTALL)
    return Location(found[1], int(found[2]) or None) if found else Location(site, None)


def _in_repository(path: str) -> str | None:
    here, workspace = Path.cwd(), os.environ.get("GITHUB_WORKSPACE")
    root = project_root(here, (".git",)) or (Path(workspace) if workspace and here.is_relative_to(workspace) else here)
    # The scripts of a settings file run in its folder, which may lie above this one.
    bases = [folder for folder in (here, *here.parents) if folder.is_relative_to(root)]
    if installed := re.search(r"(?:site|dist)-packages/(.*)", path):
        copies = (base / folder / installed[1] for base in bases for folder in _SOURCE_FOLDERS)
        found = next((copy for copy in copies if copy.is_file() and _is_copy(copy, Path(path))), None)
    else:
        found = next((base / path for base in bases if (base / path).is_file()), None)
        if found is None and not os.path.isabs(path):
            return path  # a saved report, rendered without its checkout
    found = found and Path(os.path.normpath(found))
    return found.relative_to(root).as_posix() if found and found.is_relative_to(root) else None


def _is_copy(source: Path, installed: Path) -> bool:
    return not installed.exists() or filecmp.cmp(source, installed, shallow=False)


@dataclass(frozen=True)
class Remark:
    level: Level
    code: str
    title: str
    text: str
    location: Location | None = None
    launch: Launch | None = None
    runs: Sequence[Run] = ()
    """The launch came out the same in these runs."""


def remarks_of(report: Report) -> Iterator[Remark]:
    """Yields the remarks. What was not checked is a warning, and a failure that the project has excused is a note."""
    several = len({(run.subject, run.triton) for run in report.runs}) > 1
    for launch, runs in words.findings(report.runs):
        devices, run = [run.device for run in runs], runs[0]
        text = advice.brief(launch, devices)
        if several:
            text += f"\nin {run.subject} with Triton {run.triton}" if run.triton else f"\nin {run.subject}"
        location = location_of([launch.site, launch.caller, *_other_sites(launch.tests, run)])
        title = words.headline(launch, devices)
        level = _LEVELS.get(status_of([launch]), "note")
        yield Remark(level, words.code_of(launch), title, _with_tests(text, launch), location, launch, runs)
    for kind, notice, runs in notices_of(report.runs):
        where = words.run_names(runs)
        title = f"not fully checked on {where}" if kind == "gap" else f"on {where}"
        text = _with_tests(f"{words.short_site(str(notice))}\n{title}", notice)
        location = location_of([notice.site, *_other_sites(notice.tests, runs[0])])
        yield Remark("warning" if kind == "gap" else "note", notice.code, title, text, location)
    for run in (run for run in report.runs if run.coverage):
        title = f"{run.subject} on {run.device.name}"
        if run.coverage and run.coverage.refusal:
            yield Remark("error", "refused", title, f"{title}: {answers.reason_for(run)}")
        yield Remark("note", "covered", title, answers.brief(run))
    for found in report.expectations:
        if found.outcome != "holds":
            level = "error" if found.outcome == "violated" else "warning"
            yield Remark(level, "expectation", f"{found.case}: {found.outcome}", str(found))
    for one in report.reported:
        if one.matches is False:
            text = f"{one.case} gives {one.required}, and was reported with {one.reported_required}"
            yield Remark("error", "as-reported", f"{one.case} differs from its report", text)


def _with_tests(text: str, subject: Launch | Notice) -> str:
    return f"{text}\nin {words.tests_text(subject.tests)}" if subject.tests else text


def _other_sites(tests: tuple[str, ...], run: Run) -> Iterator[str | None]:
    """Yields where a remark can go whose own line is not in the repository: to its first test, or to the script."""
    if tests:
        yield next((item.site for item in run.tests if item.id == tests[0]), None)
        yield f"{tests[0].partition('::')[0]}:1"
    script = run.program or run.subject
    if script.endswith(".py"):
        yield f"{script}:1"


def render_github(report: Report, view: View) -> str:
    """Returns the commands that GitHub Actions shows as annotations on the lines of a pull request."""
    shown = [remark for remark in remarks_of(report) if view.verbose or not (remark.launch and remark.level == "note")]
    # GitHub shows ten annotations of a level for each step, so those on one line are joined.
    groups = grouped(shown, lambda remark: (remark.level, remark.code, remark.location))
    # Nothing of the user's is in the closing line, which is no command.
    closing = f"shmemdoctor: {summaries.outcome(report)[1]}"
    return "".join(f"{line}\n" for line in (*map(_command, groups), closing))


def _command(remarks: Sequence[Remark]) -> str:
    first, properties = remarks[0], {}
    if first.location and not os.path.isabs(first.location.path):
        properties["file"] = first.location.path
        if first.location.line:
            properties["line"] = str(first.location.line)
    properties["title"] = f"shmemdoctor[{first.code}]: {first.title}"
    texts = [remark.text for remark in remarks[:_MOST_IN_ONE]]
    if more := remarks[_MOST_IN_ONE:]:
        texts.append(f"and {len(more)} more on this line")
    fields = ",".join(
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items()
    )
    message = _escaped("\n\n".join(texts))
    return f"::{_COMMANDS[first.level]} {fields}::{message}"


def _escaped(text: str) -> str:
    return words.printable(text).replace("→", "->").replace("%", "%25").replace("\n", "%0A")


def render_junit(report: Report, view: View) -> str:
    """Returns a suite for each run, and a case for each launch, or for each test where there are tests."""
    root = ElementTree.Element("testsuites", name="shmemdoctor")
    for run in report.runs:
        compiler = f", Triton {run.triton}" if run.triton else ""
        _add_suite(root, f"{run.subject} on {run.device.label}{compiler}", _cases(run), is_quick=not run.exhaustive)
    if report.expectations:
        statuses = {"holds": "fits", "violated": "fails", "unchecked": "incomplete"}
        cases = [
            (f"{one.case} {one.device}: {one.statement}", statuses[one.outcome], one.detail)
            for one in report.expectations
        ]
        _add_suite(root, "expectations", cases, is_quick=False)
    _count(root)
    ElementTree.indent(root)
    # As ASCII it is right in whatever encoding it is printed.
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "us-ascii").decode()}\n'


def _cases(run: Run) -> Iterator[tuple[str, str, str]]:
    """Yields the name, the status and the text of each case."""
    for outcome in summaries.outcomes_of(run):
        usual = {"no_launch": "it launches no Triton kernel", "excused": "its failure is known or ignored"}
        text = "\n".join(outcome.reasons) or usual.get(outcome.status, outcome.item.detail)
        yield outcome.item.id, outcome.status, text
    for name, launch in numbered(run).items():
        if not launch.tests:
            yield name, summaries.status_of([launch]), advice.brief(launch, [run.device])
    for gap in run.gaps:
        if not gap.tests:
            yield f"gap: {gap.code}", "incomplete", str(gap)
    if run.coverage:
        yield from ((step, "fits", "") for step in run.coverage.covered)
        yield from ((step, "skipped", step) for step in run.coverage.skipped)
        if run.coverage.refusal:
            yield "the engine takes the model", "fails", answers.reason_for(run)
    if run.verdict == "not_applicable":
        yield "not applicable", "skipped", summaries.tally(run)


def _add_suite(root: ElementTree.Element, name: str, cases: Iterable[Sequence[str]], *, is_quick: bool) -> None:
    suite = ElementTree.SubElement(root, "testsuite", name=_text(name))
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="scope", value="only resources were checked")
    if is_quick:
        ElementTree.SubElement(properties, "property", name="depth", value="--quick: not every config, and no binary")
    for case, status, text in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=_text(name), name=_text(case))
        if tag := _TAGS.get(status):
            ElementTree.SubElement(element, tag, message=_text(text.partition("\n")[0])).text = _text(text)
    _count(suite)


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in _COUNTED.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))


def _text(text: str) -> str:
    """XML has no way to write some characters."""
    return re.sub("[\ufffe\uffff]", "\ufffd", words.printable(text))


def render_sarif(report: Report, view: View) -> str:
    # GitHub ignores `suppressions`, so a failure that the project has excused would become an open alert.
    remarks = [one for one in remarks_of(report) if not (one.launch and one.launch.is_excused)]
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
    identity = repr((*launch.identity.specialization, devices, remark.runs[0].sweep))
    largest = sorted(launch.buffers, key=lambda buffer: -buffer.size)[:6]
    related = [
        {"id": number, "message": _message(f"{buffer.size} B: {words.buffer_text(buffer)}"), **_location(where)}
        for number, buffer in enumerate(largest)
        if (where := location_of([buffer.source]))
    ]
    fields = {
        "partialFingerprints": {"launch/v1": digest(ascii(identity))[:32]},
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
