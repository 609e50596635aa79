"""Turns a report into a flat list of remarks on lines of code, for the formats that tools read.

Sites as paths in the repository, which is what a code host needs to put a remark on a line.
"""

import contextlib
import filecmp
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shmemdoctor.model import Launch, Report, Run
from shmemdoctor.report import advice, words
from shmemdoctor.store.paths import project_root

_SOURCE_FOLDERS = ("", "src", "python", "lib")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md")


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
        where = words.run_names(runs)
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
