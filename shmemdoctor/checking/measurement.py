"""Turns tasks into a report, with each Triton in turn.

A Triton or torch that is newer than any that was tested also gets a self-test, since a hook can fail silently there.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from shmemdoctor._version import __version__
from shmemdoctor.analysis.merging import version_changes
from shmemdoctor.analysis.ranking import with_one_answer_for_each_kind
from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.checking.packages import Toolchain
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.reruns import (
    portable_settings,
    with_pastes_confirmed,
    with_vetoes_shared,
    without_unconfirmed,
    without_vetoed,
)
from shmemdoctor.checking.session import Interrupted, run_tasks
from shmemdoctor.devices import find_device
from shmemdoctor.devices.detection import torch_build
from shmemdoctor.model import Device, Notice, Portable, Report, Run
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task
from shmemdoctor.store.cache import FootprintCache, cache_folder
from shmemdoctor.system.digests import digest

NEWEST_TESTED = {"Triton": (3, 9), "torch": (2, 14)}
_SCRIPT = Path(__file__).parents[1] / "languages" / "triton" / "hook_test.py"
# These say for themselves that something could not be followed, and would do so for the user's program too.
_HONEST_GAPS = ("autotune-key", "uncomputed-value", "torch-compile")


@dataclass(frozen=True)
class _Passed:
    versions: str


def measure(
    tasks: Sequence[Task],
    options: Options,
    toolchains: Sequence[Toolchain],
    progress: Progress,
    *,
    portable: bool = True,
    stops_at: Callable[[Run], bool] = lambda _: False,
) -> Report:
    """With `portable`, a program that fails is run again, to confirm one setting for all of its devices."""
    runs: list[Run] = []
    settings: list[Portable] = []
    for toolchain in toolchains:
        own = options.with_paths(toolchain.paths)
        runnable = list(tasks) if toolchain.can_execute else [replace(task, host=None) for task in tasks]
        if runnable != list(tasks):
            progress.note(
                f"note: Triton {toolchain.version} is measured but not executed; executing needs 3.0 or later"
            )
        found: list[Run] = []
        try:
            found = run_tasks(runnable, own, progress, stops_at)
            found = with_vetoes_shared(runnable, found, own, progress)
            found = with_one_answer_for_each_kind(found)
            found = with_pastes_confirmed(runnable, found, own, progress)
            found = with_hooks_tested(found, own, progress)
            for subject in dict.fromkeys(task.subject for task in tasks) if portable else ():
                its_tasks = [task for task in runnable if task.subject == subject]
                its_runs = [run for run in found if run.subject == subject]
                settings += portable_settings(its_tasks, its_runs, own, progress)
        except KeyboardInterrupt as interrupt:
            so_far = found or (interrupt.report.runs if isinstance(interrupt, Interrupted) else ())
            runs += without_unconfirmed(without_vetoed(so_far))
            if not runs:
                raise
            is_at_failure = isinstance(interrupt, Interrupted) and interrupt.is_at_failure
            raise Interrupted(Report(tuple(runs), portable=tuple(settings)), is_at_failure=is_at_failure) from None
        runs += found
    return Report(tuple(runs), portable=tuple(settings), versions=tuple(version_changes(runs)))


def with_hooks_tested(runs: Sequence[Run], options: Options, progress: Progress) -> list[Run]:
    """The runs come from one probe. Each gets a gap if the test fails."""
    measured = next((run for run in runs if run.launches and run.triton), None)
    if measured is None:
        return list(runs)
    versions = {"Triton": str(measured.triton), "torch": str(torch_build().get("__version__", "0"))}
    untested = [name for name, version in versions.items() if Version(version).release[:2] > NEWEST_TESTED[name]]
    fault = _fault(versions, untested, measured.device, options, progress) if untested else ""
    if not fault:
        return list(runs)
    names = " and ".join(f"{name} {versions[name]}" for name in untested)
    tested = " and ".join("{} {}.{}".format(name, *NEWEST_TESTED[name]) for name in untested)
    message = f"shmemdoctor was not tested with {names}, and fails its self-test there: {fault}"
    gap = Notice("untested-version", message, advice=f"upgrade shmemdoctor, or check with {tested}")
    return [replace(run, gaps=(*run.gaps, gap), verdict=run_verdict(run.launches, [gap])) for run in runs]


def _fault(versions: dict[str, str], untested: list[str], device: Device, options: Options, progress: Progress) -> str:
    cache, passed = FootprintCache(str(cache_folder()), str(cache_folder())), _Passed(repr(versions))
    key = digest(repr((__version__, passed, options.paths, device.is_amd)))
    if cache.get(key, _Passed):
        return ""
    progress.note(f"note: this {' and '.join(untested)} is newer than any that was tested, so a self-test runs once")
    compiles = "torch" in untested
    run = _self_test(find_device("mi300x" if device.is_amd else "a100"), options, compiles=compiles)
    if run.triton != versions["Triton"]:
        return "it belongs to another environment. Install shmemdoctor in that one"
    fault = next(_surprises(run, compiles=compiles), "")
    if not fault:
        cache.put(key, passed)
    return fault


def _self_test(device: Device, options: Options, *, compiles: bool) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        script = shutil.copy(_SCRIPT, folder)  # inside the package, it would not count as a user's code
        program = Program("script", script, ("compile",) if compiles else ())
        own = Options(quick=True, jobs=options.jobs, paths=options.paths, sandbox=options.sandbox)
        own = replace(own, allow_write=options.allow_write, allow_network=options.allow_network)
        (run,) = run_tasks([Task("self-test", program, device, diagnoses=False)], own, Progress())
    return run


def _surprises(run: Run, *, compiles: bool) -> Iterator[str]:
    yield from (gap.message for gap in run.gaps if gap.code not in _HONEST_GAPS)
    gaps = {gap.code for gap in run.gaps}
    outcomes = [(launch.verdict, len(launch.configs)) for launch in run.launches if launch.kernel == "product"]
    if outcomes[:1] != [("fits", 1)]:
        yield "a plain launch is not measured"
    if outcomes[1:2] != [("fits", 2)]:
        yield "an autotuner's configs are not all seen"
    if "autotune-key" not in gaps:
        yield "a cached winner that overflows is not noticed"
    if ("fails", 1) not in outcomes and "uncomputed-value" not in gaps:
        yield "a branch on a kernel's output is not followed"
    if compiles and not any(launch.generated for launch in run.launches) and "torch-compile" not in gaps:
        yield "the kernels of torch.compile are not seen"
