"""Turns tasks into a report, with each Triton in turn."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.versions import version_changes
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Portable, Report, Run
from shmemdoctor.protocol import Task, Thoroughness
from shmemdoctor.runner.portability import portable_settings
from shmemdoctor.runner.progress import Progress
from shmemdoctor.runner.session import Effort, run_tasks
from shmemdoctor.runner.toolchains import Toolchain, specifier_of
from shmemdoctor.runner.vetoes import with_vetoes_shared


def effort_for(thoroughness: Thoroughness, jobs: int | None, timeout: float, triton: Sequence[str]) -> Effort:
    """Wrong usage is refused before anything is detected, downloaded or said."""
    for name in triton:
        specifier_of(name)
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs must be at least 1, not {jobs}")
    if not 0 < timeout < float("inf"):
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout:g}")
    return Effort(thoroughness, jobs, timeout)


def measure(
    tasks: Sequence[Task], effort: Effort, toolchains: Sequence[Toolchain], progress: Progress, *, portable: bool = True
) -> Report:
    """With `portable`, a program that fails is run again, to confirm one setting for all of its devices."""
    runs: list[Run] = []
    settings: list[Portable] = []
    for toolchain in toolchains:
        own = replace(effort, paths=(*toolchain.paths, *effort.paths))
        runnable = list(tasks) if toolchain.can_execute else [replace(task, host=None) for task in tasks]
        if runnable != list(tasks):
            progress.note(
                f"note: Triton {toolchain.version} is measured but not executed; executing needs 3.0 or later"
            )
        runs += (found := with_vetoes_shared(runnable, run_tasks(runnable, own, progress), own, progress))
        for subject in dict.fromkeys(task.subject for task in tasks) if portable else ():
            its_tasks = [task for task in runnable if task.subject == subject]
            settings += portable_settings(its_tasks, [run for run in found if run.subject == subject], own, progress)
    return Report(tuple(runs), portable=tuple(settings), versions=tuple(version_changes(runs)))
