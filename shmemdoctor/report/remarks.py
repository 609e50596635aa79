"""Turns a report into a flat list of remarks on lines of the repository, for the formats that tools read."""

import contextlib
import filecmp
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shmemdoctor.model import Launch, Notice, Report, Run
from shmemdoctor.report import advice, words
from shmemdoctor.report.findings import notices_of
from shmemdoctor.report.summaries import status_of
from shmemdoctor.store.paths import project_root

_SOURCE_FOLDERS = ("", "src", "python", "lib")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md")

Level = Literal["error", "warning", "note"]
_LEVELS: dict[str, Level] = {"fails": "error", "incomplete": "warning"}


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
