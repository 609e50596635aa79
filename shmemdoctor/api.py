"""Does what the commands do, in functions that return records and print nothing.

Checks a project's scripts, or its test suite, under its settings.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shmemdoctor.checking.machine import Placement
from shmemdoctor.checking.measurement import effort_for, measure
from shmemdoctor.checking.packages import toolchains_for
from shmemdoctor.checking.programs import Subject, described, subjects_of, suite_subject
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.reruns import write_patch
from shmemdoctor.checking.session import Interrupted
from shmemdoctor.cuda.inspection import inspect_path
from shmemdoctor.cuda.nvrtc import HOW_TO_GET
from shmemdoctor.cuda.runs import run_cuda_tasks
from shmemdoctor.devices import common_devices
from shmemdoctor.errors import UnsupportedSystemError, UsageError
from shmemdoctor.known_cases import as_reported as reporting
from shmemdoctor.known_cases.as_reported import expectations_of
from shmemdoctor.known_cases.registry import Case, find_case, load_cases
from shmemdoctor.model import Choice, Device, Report
from shmemdoctor.project.rulings import ruled
from shmemdoctor.project.settings import MOST_GPUS, Names, Paths, Settings, choice_named, names_in
from shmemdoctor.project.sweeps import Script, Sweep, swept
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Allowances, Program, Spread, Task, Thoroughness
from shmemdoctor.report import words
from shmemdoctor.running import attach
from shmemdoctor.store.baseline import existing_baseline, read_baseline, write_baseline
from shmemdoctor.store.files import require_writable
from shmemdoctor.store.fixes import Fixes, read_fixes, start_fixes, stored_fixes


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


def check(
    script: str | Path | Sequence[str | Path],
    arguments: Sequence[str] = (),
    *,
    module: bool = False,
    devices: Names = (),
    triton: Names = (),
    tune: Names = (),
    fixes: str | Path | None = None,
    sweep: Sweep | None = None,
    ignore: Names = (),
    headroom: int | str | None = None,
    baseline: str | Path | None = None,
    max_growth: int | str | None = None,
    execute: bool = False,
    retile: bool = False,
    map_all: bool = False,
    quick: bool = False,
    confirm: bool = False,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    until_quiet: float | None = None,
    gpus: int | None = None,
    prefer: Choice | None = None,
    allow_write: Paths = (),
    allow_network: bool = False,
    sandbox: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Runs a program on each device's virtual GPU, and measures every launch.

    It is a script or a notebook, or with `module` a module, or a command that is given as a list of words.
    """
    first, *rest = [script] if isinstance(script, (str, os.PathLike)) else script or [""]
    is_command = not isinstance(script, (str, os.PathLike))
    if is_command and not first:
        raise UsageError("the command is empty")
    scripts = swept(
        [Script(str(first), tuple(map(str, (*rest, *arguments))), module, is_command=is_command)], sweep or {}
    )
    settings = Settings(scripts=scripts, timeout=timeout, until_quiet=until_quiet, gpus=gpus)
    settings = settings.with_flags(devices=devices, triton=triton, tune=tune)
    settings = settings.with_flags(allow_write=allow_write, allow_network=allow_network, has_sandbox=sandbox)
    ruling = {"ignore": ignore, "headroom": headroom, "baseline": baseline, "max_growth": max_growth}
    settings = settings.with_flags("--", fixes=fixes, prefer=prefer, **ruling)
    return Check(settings, quick, confirm, execute, map_all, jobs, retile=retile).of_scripts(progress or Progress())


def scan(
    *,
    devices: Names = (),
    triton: Names = (),
    cases: Paths = (),
    smoke: bool = False,
    diagnose: bool = True,
    execute: bool | None = None,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    allow_write: Paths = (),
    allow_network: bool = False,
    sandbox: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Measures every case on `devices` and the common ones. `smoke` checks each against its manifest instead.

    Without `diagnose` it is much faster: a run that fails has no map, cause or fix, and may omit launches that fit.
    """
    effort = effort_for("default", jobs, timeout, names_in(triton), _allowances(allow_write, allow_network, sandbox))
    known, progress = load_cases(_folders(cases)), progress or Progress()
    placement = Placement(devices, execute, progress)
    asked = placement.asked or placement.local
    tasks: dict[str, list[Task]] = {"triton": [], "cuda": []}
    if left_out := [case.name for case in known if case.lacks_library]:
        progress.note(f"note: left out {', '.join(left_out)}, which needs TileLang: pip install tilelang")
    for case in (case for case in known if not case.lacks_library):
        usual = [expected.device for expected in case.expected] if smoke else common_devices()
        own = (_case_task(case, device, placement) for device in _distinct([*asked, *usual]))
        measured = (task for task in own if not (case.kind == "tilelang" and task.device.is_amd))
        # A manifest promises fixes, and an executed case needs them to get past its failure.
        tasks["cuda" if case.kind == "cuda" else "triton"] += [
            replace(one, diagnoses=diagnose or smoke or bool(one.host), finds_fastest=False) for one in measured
        ]
    report = measure(tasks["triton"], effort, toolchains_for(names_in(triton), progress), progress, portable=False)
    report = replace(report, runs=(*report.runs, *run_cuda_tasks(tasks["cuda"], effort, progress)))
    expectations = tuple(found for case in known for found in expectations_of(case, report.runs)) if smoke else ()
    return replace(report, command="scan", cases=tuple(case.note for case in known), expectations=expectations)


def reproduce(
    case: str,
    *,
    as_reported: bool = False,
    execute: bool | None = None,
    devices: Names = (),
    triton: Names = (),
    cases: Paths = (),
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    allow_write: Paths = (),
    allow_network: bool = False,
    sandbox: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Measures one case, by default on the device that shows its failure and on the local GPUs."""
    effort = effort_for("default", jobs, timeout, names_in(triton), _allowances(allow_write, allow_network, sandbox))
    found = find_case(case, load_cases(_folders(cases)))
    progress = progress or Progress()
    placement = Placement(devices, execute, progress)
    if not as_reported:
        if found.lacks_library:
            raise UnsupportedSystemError(f"{case} needs TileLang: pip install tilelang, or add --as-reported")
        chosen = placement.asked or _distinct([*placement.local, found.device])
        tasks = [_case_task(found, device, placement) for device in chosen]
        if found.kind == "cuda":
            if not (runs := run_cuda_tasks(tasks, effort, Progress())):
                raise UnsupportedSystemError(f"{case} needs NVRTC: {HOW_TO_GET}")
            return Report(tuple(runs), "reproduce", (found.note,))
        report = measure(tasks, effort, toolchains_for(names_in(triton), progress), progress)
        return replace(report, command="reproduce", cases=(found.note,))
    if execute:
        raise UsageError("--as-reported measures for the reporter's GPU, and cannot be combined with --execute")
    reported = reporting.report_of(found)
    toolchains = toolchains_for(names_in(triton) or names_in(reported.triton), progress)
    tasks = [reporting.task_for(found, device) for device in placement.asked or [reported.device]]
    report = measure(tasks, replace(effort, paths=reporting.library_paths(reported, progress)), toolchains, progress)
    note = replace(found.note, cause="", fix="")  # those are about the standalone script
    return replace(
        report, command="reproduce", cases=(note,), reported=tuple(reporting.comparisons(found, report.runs))
    )


def inspect(path: str | Path, *, devices: Names = (), threads: int | None = None, dynamic_shared: int = 0) -> Report:
    """Judges the kernels of a CUDA file or a Triton cache, and with `threads` or `dynamic_shared` a launch of each."""
    if (threads is not None and threads < 1) or dynamic_shared < 0:
        raise UsageError("--threads must be at least 1, and --dynamic-shared at least 0")
    chosen = Placement(devices, False, Progress()).chosen
    return Report(tuple(inspect_path(Path(path), chosen, threads, dynamic_shared)), "inspect")


def apply_fixes(path: str | Path) -> None:
    """From now on, in this process, the kernels that the file names are healed, or use their edits."""
    attach.apply_fixes(Path(path))


def heal(*, write_fixes: str | Path | None = None, prefer: Choice | None = None, always: Names = ()) -> None:
    """From now on, in this process, a kernel that overflows is rebuilt to fit.

    The kernels in `always` are healed even where the program catches their error.
    """
    prefer = choice_named(prefer, "")
    if write_fixes:
        start_fixes(Path(write_fixes))
    attach.heal_from_now_on(os.path.abspath(write_fixes) if write_fixes else None, prefer, names_in(always))
    attach.forget_failures()


def _allowances(allow_write: Paths, allow_network: bool, sandbox: bool) -> Allowances:
    return Settings(allow_network=allow_network, has_sandbox=sandbox).with_flags(allow_write=allow_write).allowances


def _case_task(case: Case, device: Device, placement: Placement) -> Task:
    program, tolerance = Program("case", str(case.script)), (case.rtol, case.atol)
    host = None if case.kind == "tilelang" else placement.host(device)  # executing it would need nvcc
    task = Task(case.name, program, device, case.tune, host=host, tolerance=tolerance)
    return replace(task, uses_torch_compile=case.uses_torch_compile, retiles=True)  # a case studies its edits too


def _distinct(devices: Sequence[Device]) -> list[Device]:
    by_label: dict[str, Device] = {}
    for device in devices:
        by_label.setdefault(device.label, device)
    return list(by_label.values())


def _folders(folders: Paths) -> Sequence[str | Path]:
    return [folders] if isinstance(folders, (str, Path)) else folders
