"""Does what the commands do, in functions that return records and print nothing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor.checking import Check
from shmemdoctor.cuda.inspection import inspect_path
from shmemdoctor.cuda.nvrtc import HOW_TO_GET
from shmemdoctor.cuda.runs import run_cuda_tasks
from shmemdoctor.devices import common_devices
from shmemdoctor.errors import UnsupportedSystemError, UsageError
from shmemdoctor.files.fixes import start_fixes
from shmemdoctor.gate.scripts import Script, Sweep, swept
from shmemdoctor.gate.settings import Names, Paths, Settings, choice_named, names_in
from shmemdoctor.known_cases import as_reported as reporting
from shmemdoctor.known_cases.registry import Case, find_case, load_cases
from shmemdoctor.known_cases.smoke import expectations_of
from shmemdoctor.model import Choice, Device, Report
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Allowances, Program, Task
from shmemdoctor.runner.measurement import effort_for, measure
from shmemdoctor.runner.placement import Placement
from shmemdoctor.runner.progress import Progress
from shmemdoctor.runner.toolchains import toolchains_for
from shmemdoctor.runtime import attach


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
