"""Checks a project's scripts, or its test suite, under its settings."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shmemdoctor.devices import common_devices
from shmemdoctor.errors import UsageError
from shmemdoctor.files.baseline import existing_baseline, read_baseline, write_baseline
from shmemdoctor.files.fixes import read_fixes, stored_vetoes
from shmemdoctor.files.writing import require_writable
from shmemdoctor.gate.rulings import ruled
from shmemdoctor.gate.settings import Settings
from shmemdoctor.model import Report
from shmemdoctor.projects import project_path
from shmemdoctor.protocol import Program, Spread, Task, Thoroughness
from shmemdoctor.report import words
from shmemdoctor.runner.measurement import effort_for, measure
from shmemdoctor.runner.placement import Placement
from shmemdoctor.runner.programs import program_for
from shmemdoctor.runner.progress import Progress
from shmemdoctor.runner.toolchains import toolchains_for


@dataclass(frozen=True)
class _Subject:
    program: Program
    name_in_project: str
    sweep: dict[str, str]


@dataclass(frozen=True)
class Check:
    settings: Settings
    quick: bool = False
    confirm: bool = False
    execute: bool = False
    map_all: bool = False
    jobs: int | None = None
    new_baseline: Path | None = None
    """What is found is written to this file, and then counts as known."""
    new_fixes: Path | None = None
    """The fixes will be added to this file, so the knobs that it vetoes are not turned."""

    def of_scripts(self, progress: Progress) -> Report:
        subjects = {}
        for script in self.settings.scripts:
            for sweep, arguments in script.variants():
                program = program_for(script.target, arguments, module=script.is_module, folder=script.folder)
                name = shlex.join((script.target, *arguments)) if script.folder or sweep else script.target
                own = script.target if script.is_module else project_path(Path(program.target))
                subjects[name] = _Subject(program, own, sweep)
        return self._run(subjects, None, progress)

    def of_suite(self, arguments: Sequence[str], spread: Spread, progress: Progress) -> Report:
        subjects = {"pytest": _Subject(Program("suite", "pytest", tuple(arguments)), "pytest", {})}
        return replace(self._run(subjects, spread, progress), command="pytest")

    def _run(self, subjects: dict[str, _Subject], spread: Spread | None, progress: Progress) -> Report:
        settings = self.settings
        effort = replace(
            effort_for(self._thoroughness(), self.jobs, settings.timeout, settings.triton), map_all=self.map_all
        )
        if settings.fixes:
            read_fixes(settings.fixes)
        vetoes = tuple(veto for path in (settings.fixes, self.new_fixes) if path for veto in stored_vetoes(path))
        if self.new_baseline:
            require_writable(self.new_baseline)
            existing_baseline(self.new_baseline)
        baseline = read_baseline(settings.baseline) if settings.baseline and not self.new_baseline else None
        placement = Placement(settings.devices, self.execute, progress)
        devices = placement.chosen
        if full := next((d for d in devices if settings.headroom.of(d.shared_memory) >= d.shared_memory), None):
            raise UsageError(
                f"a headroom of {settings.headroom} leaves nothing of the {full.shared_memory} B of {full.label}"
            )
        fixes, tasks = str(settings.fixes) if settings.fixes else None, []
        for (name, subject), device in itertools.product(subjects.items(), devices):
            task = Task(name, subject.program, device, settings.tune, fixes, host=placement.host(device))
            larger = (one for one in common_devices() if one.is_amd == device.is_amd)
            task = replace(
                task, vetoes=vetoes, roomier=tuple(one for one in larger if one.shared_memory > device.shared_memory)
            )
            tasks.append(replace(task, headroom=settings.headroom.of(device.shared_memory), spread=spread or Spread()))
        report = measure(tasks, effort, toolchains_for(settings.triton, progress), progress, portable=spread is None)
        described = [
            replace(run, program=own.name_in_project, arguments=own.program.arguments, sweep=own.sweep)
            for run in report.runs
            for own in [subjects[run.subject]]
        ]
        report = replace(report, runs=tuple(described))
        if self.new_baseline:
            written = write_baseline(report, self.new_baseline)
            progress.note(f"recorded {words.count(written, 'launch')} in {self.new_baseline}")
            baseline = read_baseline(self.new_baseline)
        return ruled(report, settings, baseline)

    def _thoroughness(self) -> Thoroughness:
        if self.quick and self.confirm:
            raise UsageError("--quick compiles no binary and --confirm compiles them all: choose one")
        if self.quick and self.execute:
            raise UsageError("--execute needs the binaries that --quick leaves out: choose one")
        if self.quick and (self.settings.baseline or self.new_baseline or self.settings.headroom.number):
            where = f"; --no-config sets {self.settings.file} aside" if self.settings.file else ""
            raise UsageError(f"a baseline or a headroom needs every config measured, which --quick leaves out{where}")
        return "quick" if self.quick else "confirm" if self.confirm else "default"
