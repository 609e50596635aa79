"""Names each program of a check as the report will show it, which is without the secrets on its command line."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shmemdoctor.gate.scripts import Script
from shmemdoctor.model import Notice, Report, Run
from shmemdoctor.projects import project_path
from shmemdoctor.protocol import Program
from shmemdoctor.redaction import Redaction
from shmemdoctor.runner.programs import program_for

_STARTS = {"script": ("python",), "module": ("python", "-m"), "command": ()}


@dataclass(frozen=True)
class Subject:
    program: Program
    """Only this has the words as they were given."""
    redaction: Redaction
    name_in_project: str
    arguments: tuple[str, ...]
    sweep: dict[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()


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

    def without_secrets(notices: tuple[Notice, ...]) -> tuple[Notice, ...]:
        return tuple(replace(notice, message=hide(notice.message)) for notice in notices)

    return replace(
        run,
        program=subject.name_in_project,
        arguments=subject.arguments,
        sweep=subject.sweep,
        command=subject.command,
        gaps=without_secrets(run.gaps),
        warnings=without_secrets(run.warnings),
        tests=tuple(replace(test, detail=hide(test.detail)) for test in run.tests),
    )
