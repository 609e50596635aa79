"""Does what the commands do, in functions that return records and print nothing."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from shmemdoctor.checking.machine import Placement
from shmemdoctor.checking.measurement import measure
from shmemdoctor.checking.packages import specifier_of, toolchains_for
from shmemdoctor.checking.patches import write_patch
from shmemdoctor.checking.programs import Subject, described, subjects_of, suite_subject
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import Interrupted
from shmemdoctor.cuda.binaries import HOW_TO_GET
from shmemdoctor.cuda.inspection import inspect_path
from shmemdoctor.cuda.runs import run_cuda_tasks
from shmemdoctor.devices import common_devices
from shmemdoctor.engines.preparation import Request, prepared
from shmemdoctor.errors import UnsupportedSystemError, UsageError, require_linux
from shmemdoctor.flags import DEFAULT_TIMEOUT
from shmemdoctor.known_cases import as_reported as reporting
from shmemdoctor.known_cases.as_reported import expectations_of
from shmemdoctor.known_cases.registry import Case, find_case, load_cases
from shmemdoctor.model import Choice, Device, Report, Run
from shmemdoctor.options import Names, names_in, require_known_channels
from shmemdoctor.project.rulings import counts_at_once, ruled
from shmemdoctor.project.settings import Paths, Script, Settings, Sweep, swept
from shmemdoctor.protocol import Program, Spread, Task
from shmemdoctor.report import words
from shmemdoctor.store.baseline import existing_baseline, read_baseline, write_baseline
from shmemdoctor.store.files import require_writable
from shmemdoctor.store.fixes import Fixes, read_fixes, stored_fixes


def check(
    script: str | Path | Sequence[str | Path] | None = None,
    arguments: Sequence[str] = (),
    *,
    model: str | Path | None = None,
    engines: Names = (),
    dtype: str | None = None,
    trust_remote_code: bool = False,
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
    fail_fast: bool = False,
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
    In its place, a `model` is put through the `engines`, and `arguments` are then the engine's own flags.
    """
    settings = Settings().with_flags(
        devices=devices,
        triton=triton,
        tune=tune,
        fixes=fixes,
        ignore=ignore,
        headroom=headroom,
        baseline=baseline,
        max_growth=max_growth,
        execute=execute,
        retile=retile,
        verbose=map_all,
        quick=quick,
        fail_fast=fail_fast,
        confirm=confirm,
        jobs=jobs,
        timeout=timeout,
        until_quiet=until_quiet,
        gpus=gpus,
        prefer=prefer,
        allow_write=allow_write,
        allow_network=allow_network,
        sandbox=sandbox,
    )
    if model is not None and script is None and not (module or sweep):
        request = Request(str(model), names_in(engines), dtype, trust_remote_code, tuple(map(str, arguments)))
        return check_model(request, settings, progress or Progress())
    if script is None or model is not None or engines or dtype or trust_remote_code:
        raise UsageError("check takes either a script, or a model with its engines, dtype and trust_remote_code")
    is_command = not isinstance(script, (str, os.PathLike))
    first, *rest = [script] if isinstance(script, (str, os.PathLike)) else script or [""]
    if is_command and not first:
        raise UsageError("the command is empty")
    program = Script(str(first), tuple(map(str, (*rest, *arguments))), module, is_command=is_command)
    return check_scripts(replace(settings, scripts=swept([program], sweep or {})), progress or Progress())


def check_model(request: Request, settings: Settings, progress: Progress) -> Report:
    _require_sound(settings)
    Placement(settings.devices, settings.execute, Progress())  # a wrong name is refused before any download
    with prepared(request, settings, progress) as model:
        return _check(model.subjects, model.settings, None, model.progress)


def check_scripts(settings: Settings, progress: Progress) -> Report:
    return _check(subjects_of(settings.scripts), settings, None, progress)


def check_suite(settings: Settings, arguments: Sequence[str], spread: Spread, progress: Progress) -> Report:
    return _check(suite_subject(arguments), replace(settings, until_quiet=None), spread, progress)


def _check(subjects: dict[str, Subject], settings: Settings, spread: Spread | None, progress: Progress) -> Report:
    _require_sound(settings)
    applied = read_fixes(settings.fixes) if settings.fixes else Fixes()
    stored = stored_fixes(settings.write_fixes) if settings.write_fixes else Fixes()
    vetoes = (*applied.vetoes, *stored.vetoes)
    settings = replace(settings, healed=applied.healed, always_healed=applied.always_healed, vetoes=vetoes)
    if settings.write_patch:
        require_writable(settings.write_patch)
    baseline = None
    if settings.write_baseline:
        require_writable(settings.write_baseline)
        existing_baseline(settings.write_baseline)
    elif settings.baseline:
        baseline = read_baseline(settings.baseline)
    tasks = _tasks_for(subjects, settings, spread or Spread(), progress)
    toolchains = toolchains_for(settings.triton, progress)
    if settings.fail_fast and (settings.write_baseline or settings.write_fixes or settings.write_patch):
        progress.note(
            "note: the file that is to be written needs every failure, so the check does not stop at the first"
        )
        settings = replace(settings, fail_fast=False)

    def stops_at(run: Run) -> bool:
        return settings.fail_fast and counts_at_once(described(Report((run,)), subjects), settings, baseline)

    try:
        # A suite or an engine takes too long to be run again for one setting that fits all devices.
        portable = bool(settings.scripts) and spread is None
        measured = measure(tasks, settings, toolchains, progress, portable=portable, stops_at=stops_at)
        report = described(measured, subjects)
    except Interrupted as interrupt:
        report = ruled(described(interrupt.report, subjects), settings, baseline)
        if interrupt.is_at_failure:
            return report
        raise Interrupted(report) from None
    if settings.write_baseline:
        written = write_baseline(report, settings.write_baseline)
        progress.note(f"recorded {words.count(written, 'launch')} in {settings.write_baseline}")
        baseline = read_baseline(settings.write_baseline)
    report = ruled(report, settings, baseline)
    if not settings.write_patch:
        return report
    try:
        patch = write_patch(settings.write_patch, tasks, report.runs, settings, toolchains, progress)
    except KeyboardInterrupt:  # which holds the runs of the patched program
        raise Interrupted(report) from None
    return replace(report, patch=patch)


def _require_sound(settings: Settings) -> None:
    """Wrong usage is refused before anything is detected, downloaded or said."""
    require_linux()
    if settings.quick and settings.confirm:
        raise UsageError("--quick compiles no binary and --confirm compiles them all: choose one")
    if settings.quick and settings.write_patch:
        raise UsageError("--write-patch needs the search, which --quick leaves out")
    if settings.quick and settings.execute:
        raise UsageError("--execute needs the binaries that --quick leaves out: choose one")
    if settings.quick and (settings.baseline or settings.write_baseline or settings.headroom.number):
        where = f"; --no-config sets {settings.file} aside" if settings.file else ""
        raise UsageError(f"a baseline or a headroom needs every config measured, which --quick leaves out{where}")
    for name in settings.triton:
        specifier_of(name)
    require_known_channels()


def _tasks_for(subjects: dict[str, Subject], settings: Settings, spread: Spread, progress: Progress) -> list[Task]:
    placement = Placement(settings.devices, settings.execute, progress)
    tasks = []
    for (name, subject), device in itertools.product(subjects.items(), placement.chosen):
        limit = device.shared_memory
        if settings.headroom.of(limit) >= limit:
            raise UsageError(f"a headroom of {settings.headroom} leaves nothing of the {limit} B of {device.label}")
        roomier = tuple(one for one in common_devices() if one.is_amd == device.is_amd and one.shared_memory > limit)
        tasks.append(Task(name, subject.program, device, host=placement.host(device), spread=spread, roomier=roomier))
    return tasks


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
    options = _case_options(triton, jobs, timeout, allow_write, allow_network, sandbox)
    options = replace(options, finds_fastest=False)
    known = load_cases(_folders(cases))
    progress = progress or Progress()
    placement = Placement(devices, execute, progress)
    asked = placement.asked or placement.local
    if left_out := [case.name for case in known if case.lacks_library]:
        progress.note(f"note: left out {', '.join(left_out)}, which needs TileLang: pip install tilelang")
    tasks: list[Task] = []
    cuda_tasks: list[Task] = []
    for case in known:
        usual = [expected.device for expected in case.expected] if smoke else common_devices()
        for device in _distinct([*asked, *usual]):
            if case.lacks_library or not case.is_measured_on(device):
                continue
            task = _case_task(case, device, placement)
            # A manifest promises fixes, and an executed case needs them to get past its failure.
            task = replace(task, diagnoses=diagnose or smoke or bool(task.host))
            (cuda_tasks if case.kind == "cuda" else tasks).append(task)
    toolchains = toolchains_for(options.triton, progress)
    with ThreadPoolExecutor(1) as thread:
        cuda_runs = thread.submit(run_cuda_tasks, cuda_tasks, options, progress)  # while the probe imports torch
        if options.jobs == 1 or any(task.host for task in cuda_tasks):  # some of them make the GPU fault
            cuda_runs.result()
        report = measure(tasks, options, toolchains, progress, portable=False)
    report = replace(report, runs=(*report.runs, *cuda_runs.result()))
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
    options = _case_options(triton, jobs, timeout, allow_write, allow_network, sandbox)
    found = find_case(case, load_cases(_folders(cases)))
    progress = progress or Progress()
    placement = Placement(devices, execute, progress)
    if as_reported:
        if execute:
            raise UsageError("--as-reported measures for the reporter's GPU, and cannot be combined with --execute")
        return _reproduce_as_reported(found, placement.asked, options, progress)
    if found.lacks_library:
        raise UnsupportedSystemError(f"{case} needs TileLang: pip install tilelang, or add --as-reported")
    chosen = placement.asked or _distinct([*placement.local, found.device])
    tasks = [_case_task(found, device, placement) for device in chosen]
    if found.kind == "cuda":
        report = Report(tuple(run_cuda_tasks(tasks, options, Progress())))
        if not report.runs:
            raise UnsupportedSystemError(f"{case} needs NVRTC: {HOW_TO_GET}")
    else:
        report = measure(tasks, options, toolchains_for(options.triton, progress), progress)
    return replace(report, command="reproduce", cases=(found.note,))


def _reproduce_as_reported(case: Case, devices: Sequence[Device], options: Settings, progress: Progress) -> Report:
    reported = reporting.report_of(case)
    toolchains = toolchains_for(options.triton or names_in(reported.triton), progress)
    tasks = [reporting.task_for(case, device) for device in devices or [reported.device]]
    options = replace(options, retile=False, paths=reporting.library_paths(reported, progress))
    report = measure(tasks, options, toolchains, progress)
    note = replace(case.note, cause="", fix="")  # those are about the standalone script
    return replace(report, command="reproduce", cases=(note,), reported=tuple(reporting.comparisons(case, report.runs)))


def inspect(path: str | Path, *, devices: Names = (), threads: int | None = None, dynamic_shared: int = 0) -> Report:
    """Judges the kernels of a CUDA file or a Triton cache, and with `threads` or `dynamic_shared` a launch of each."""
    if (threads is not None and threads < 1) or dynamic_shared < 0:
        raise UsageError("--threads must be at least 1, and --dynamic-shared at least 0")
    chosen = Placement(devices, False, Progress()).chosen
    return Report(tuple(inspect_path(Path(path), chosen, threads, dynamic_shared)), "inspect")


def _case_options(
    triton: Names, jobs: int | None, timeout: float, allow_write: Paths, allow_network: bool, sandbox: bool
) -> Settings:
    settings = Settings(retile=True)  # a case studies its edits too
    settings = settings.with_flags(triton=triton, jobs=jobs, timeout=timeout)
    settings = settings.with_flags(allow_write=allow_write, allow_network=allow_network, sandbox=sandbox)
    _require_sound(settings)
    return settings


def _case_task(case: Case, device: Device, placement: Placement) -> Task:
    program, tolerance = Program("case", str(case.script)), (case.rtol, case.atol)
    host = None if case.kind == "tilelang" else placement.host(device)  # executing it would need nvcc
    return Task(case.name, program, device, case.tune, host, tolerance, uses_torch_compile=case.uses_torch_compile)


def _distinct(devices: Sequence[Device]) -> list[Device]:
    by_label: dict[str, Device] = {}
    for device in devices:
        by_label.setdefault(device.label, device)
    return list(by_label.values())


def _folders(folders: Paths) -> Sequence[str | Path]:
    return [folders] if isinstance(folders, (str, Path)) else folders
