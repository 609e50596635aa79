"""Checks a project's scripts, or its test suite, under its settings."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shmemdoctor.devices import common_devices
from shmemdoctor.errors import UsageError
from shmemdoctor.files.baseline import existing_baseline, read_baseline, write_baseline
from shmemdoctor.files.fixes import Fixes, read_fixes, stored_fixes
from shmemdoctor.files.writing import require_writable
from shmemdoctor.gate.rulings import ruled
from shmemdoctor.gate.settings import MOST_GPUS, Settings
from shmemdoctor.model import Report
from shmemdoctor.protocol import Spread, Task, Thoroughness
from shmemdoctor.report import words
from shmemdoctor.runner.measurement import effort_for, measure
from shmemdoctor.runner.placement import Placement
from shmemdoctor.runner.progress import Progress
from shmemdoctor.runner.reruns.patches import write_patch
from shmemdoctor.runner.session import Interrupted
from shmemdoctor.runner.toolchains import toolchains_for
from shmemdoctor.subjects import Subject, described, subjects_of, suite_subject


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
    new_patch: Path | None = None
    retile: bool = False

    @property
    def retiles(self) -> bool:
        """Tells whether the user has asked for edits in place of heals. Naming a tile to tune does so too."""
        return self.retile or bool(self.settings.tune)

    def of_scripts(self, progress: Progress) -> Report:
        return self._run(subjects_of(self.settings.scripts), None, progress)

    def of_suite(self, arguments: Sequence[str], spread: Spread, progress: Progress) -> Report:
        return self._run(suite_subject(arguments), spread, progress)

    def _run(self, subjects: dict[str, Subject], spread: Spread | None, progress: Progress) -> Report:
        settings = self.settings
        until_quiet = None if spread else settings.until_quiet
        effort = effort_for(
            self._thoroughness(), self.jobs, settings.timeout, settings.triton, settings.allowances, until_quiet
        )
        effort = replace(effort, map_all=self.map_all)
        if settings.gpus is not None and not 1 <= settings.gpus <= MOST_GPUS:
            raise UsageError(f"--gpus must be between 1 and {MOST_GPUS}, not {settings.gpus}")
        applied = read_fixes(settings.fixes) if settings.fixes else Fixes()
        vetoes = (*applied.vetoes, *(stored_fixes(self.new_fixes).vetoes if self.new_fixes else ()))
        if self.new_patch:
            require_writable(self.new_patch)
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
            task = Task(
                name, subject.program, device, settings.tune, fixes, host=placement.host(device), gpus=settings.gpus
            )
            larger = (one for one in common_devices() if one.is_amd == device.is_amd)
            task = replace(
                task, vetoes=vetoes, roomier=tuple(one for one in larger if one.shared_memory > device.shared_memory)
            )
            task = replace(task, prefer=settings.prefer, retiles=self.retiles)
            task = replace(task, healed=applied.healed, always_healed=applied.always_healed)
            tasks.append(replace(task, headroom=settings.headroom.of(device.shared_memory), spread=spread or Spread()))
        toolchains = toolchains_for(settings.triton, progress)
        try:
            report = described(measure(tasks, effort, toolchains, progress, portable=spread is None), subjects)
        except Interrupted as interrupt:
            raise Interrupted(ruled(described(interrupt.report, subjects), settings, baseline)) from None
        if self.new_baseline:
            written = write_baseline(report, self.new_baseline)
            progress.note(f"recorded {words.count(written, 'launch')} in {self.new_baseline}")
            baseline = read_baseline(self.new_baseline)
        report = ruled(report, settings, baseline)
        try:
            patch = (
                write_patch(path, tasks, report.runs, effort, toolchains, progress)
                if (path := self.new_patch)
                else None
            )
        except KeyboardInterrupt:  # which holds the runs of the patched program
            raise Interrupted(report) from None
        return replace(report, patch=patch)

    def _thoroughness(self) -> Thoroughness:
        if self.quick and self.confirm:
            raise UsageError("--quick compiles no binary and --confirm compiles them all: choose one")
        if self.quick and self.new_patch:
            raise UsageError("--write-patch needs the search, which --quick leaves out")
        if self.quick and self.execute:
            raise UsageError("--execute needs the binaries that --quick leaves out: choose one")
        if self.quick and (self.settings.baseline or self.new_baseline or self.settings.headroom.number):
            where = f"; --no-config sets {self.settings.file} aside" if self.settings.file else ""
            raise UsageError(f"a baseline or a headroom needs every config measured, which --quick leaves out{where}")
        return "quick" if self.quick else "confirm" if self.confirm else "default"
