"""Checks the programs that the user named, and describes each: whole for a probe, and without secrets for a report."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shmemdoctor.errors import UsageError
from shmemdoctor.model import Notice, Report, Run
from shmemdoctor.project.settings import Script
from shmemdoctor.protocol import Program
from shmemdoctor.store.files import read_cells
from shmemdoctor.store.paths import project_path
from shmemdoctor.store.redaction import Redaction

_STARTS = {"script": ("python",), "module": ("python", "-m"), "command": ()}


def program_for(
    script: str | Path, arguments: Sequence[str], *, module: bool, command: bool = False, folder: Path | None = None
) -> Program:
    """With `command`, it may be any program. A Python file is a script either way."""
    words, where = tuple(map(str, arguments)), str(folder) if folder else None
    if module:
        if not all(part.replace("-", "_").isidentifier() for part in str(script).split(".")):
            raise UsageError(f"{str(script)!r} is not the name of a module")
        return Program("module", str(script), words, where)
    path = folder / script if folder else Path(script)
    name = path if folder else script
    start = _command_for(str(script), path) if command else None
    if start:
        return Program("command", start[0], (*start[1:], *words), where)
    if not path.is_file():
        hint = "; put -- before a command" if shutil.which(str(script)) else ""
        raise UsageError(f"{name} is a folder, not a script" if path.is_dir() else f"there is no script {name}{hint}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {name}: permission denied")
    if path.suffix == ".ipynb":
        if words:
            raise UsageError(f"a notebook takes no arguments, and {name} is given {words[0]!r}: put flags before it")
        read_cells(path)
    return Program("notebook" if path.suffix == ".ipynb" else "script", os.path.abspath(path), words, where)


def _command_for(word: str, path: Path) -> list[str] | None:
    """Returns the words that start it, or None if it is Python's to run."""
    if path.suffix in (".py", ".ipynb"):
        return None
    if sys.platform == "win32":
        from shmemdoctor.system.windows import command_for

        if start := command_for(word):
            return start
    if not (path.is_file() and os.access(path, os.R_OK)):
        if os.sep not in word and shutil.which(word):
            return [word]
        if path.exists():
            return None
        hint = "; set a variable with `env NAME=VALUE COMMAND`" if "=" in word else ""
        hint = hint or ("; give its words apart, without quotes around them all" if " " in word else "")
        raise UsageError(f"there is no command or script {word}{hint}")
    with path.open("rb") as file:
        head = file.readline(256)
    absolute = os.path.abspath(path)
    if head.startswith((b"#!", b"\x7fELF")) and os.access(path, os.X_OK):
        return [absolute]
    if head.startswith(b"#!") and b"python" not in head:
        return [*os.fsdecode(head[2:]).split(), absolute]
    return ["bash", absolute] if path.suffix in (".sh", ".bash") else None


@dataclass(frozen=True)
class Subject:
    """A program of a check, as its report will show it."""

    program: Program
    """Only this has the words as they were given."""
    redaction: Redaction
    name_in_project: str
    arguments: tuple[str, ...]
    sweep: dict[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    conclude: Callable[[Run], Run] = field(default=lambda run: run)
    """This adds what else is known of each of its runs."""


def subjects_of(scripts: Sequence[Script]) -> dict[str, Subject]:
    subjects: dict[str, Subject] = {}
    for script in scripts:
        for sweep, arguments in script.variants():
            subject = _subject(script, sweep, arguments)
            is_whole = script.folder or sweep or subject.program.kind == "command"
            name = shlex.join((script.target, *subject.arguments)) if is_whole else script.target
            if name in subjects and subjects[name].program != subject.program:  # they differ only in a secret
                name = f"{name} #{len(subjects) + 1}"
            subjects[name] = subject
    return subjects


def suite_subject(arguments: Sequence[str]) -> dict[str, Subject]:
    redaction = Redaction()
    program = Program("suite", "pytest", tuple(arguments))
    return {"pytest": Subject(program, redaction, "pytest", redaction.words(arguments))}


def described(report: Report, subjects: dict[str, Subject]) -> Report:
    is_suite = any(subject.program.kind == "suite" for subject in subjects.values())
    runs = tuple(_described(run, subjects[run.subject]) for run in report.runs)
    return replace(report, runs=runs, command="pytest" if is_suite else report.command)


def _subject(script: Script, sweep: dict[str, str], arguments: tuple[str, ...]) -> Subject:
    program = program_for(
        script.target, arguments, module=script.is_module, command=script.is_command, folder=script.folder
    )
    is_file = program.kind != "module" and (program.kind != "command" or os.sep in script.target)
    name = project_path(Path(script.folder or "", script.target)) if is_file else script.target
    redaction = Redaction()
    shown = redaction.words((os.path.basename(script.target), *arguments))[1:]
    is_here = script.folder is None or script.folder.resolve() == Path.cwd()
    command = (*_STARTS[program.kind], script.target, *shown) if is_here and program.kind in _STARTS else ()
    values = {key: redaction.message(value) for key, value in sweep.items()}
    return Subject(program, redaction, name, shown, values, command)


def _described(run: Run, subject: Subject) -> Run:
    hide = subject.redaction.message
    run = subject.conclude(replace(run, command=subject.command))

    def without_secrets(notices: tuple[Notice, ...]) -> tuple[Notice, ...]:
        return tuple(replace(notice, message=hide(notice.message)) for notice in notices)

    return replace(
        run,
        program=subject.name_in_project,
        arguments=subject.arguments,
        sweep=subject.sweep,
        gaps=without_secrets(run.gaps),
        warnings=without_secrets(run.warnings),
        tests=tuple(replace(test, detail=hide(test.detail)) for test in run.tests),
    )
