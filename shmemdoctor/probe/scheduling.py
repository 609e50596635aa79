"""Starts a supervisor for each run, a few at a time.

Imports once what every run would import for itself, which takes longer than a small program does.
"""

import functools
import gc
import importlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from shmemdoctor.languages.interface import Language
from shmemdoctor.model import Device
from shmemdoctor.probe.supervisor import supervise
from shmemdoctor.protocol import Plan
from shmemdoctor.system import processes
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.processes import pause_after
from shmemdoctor.tensors.torch_internals import run_without_dynamo
from shmemdoctor.virtual_gpu import hide_real_gpus, torch_cuda


def preload(plan: Plan, languages: Mapping[str, Language]) -> None:
    for language in languages.values():
        language.preload()
    run_without_dynamo()
    if len(plan.tasks) > plan.jobs:  # torch's rules for shapes use it, but not every program gets to them
        importlib.import_module("sympy")


def preload_torch_compile(device: Device, languages: Mapping[str, Language]) -> bool:
    """Returns whether this process can now serve any virtual GPU of the same vendor. If not, it can serve none."""
    questions: list[str] = []
    gc.disable()
    with Monkeypatches() as patches:
        hide_real_gpus(patches)
        for language in languages.values():
            language.pretend(patches, cast(Device, _Watched(device, questions)))
        torch_cuda.install(patches, device, 1)
        patches.set(torch_cuda.machine, "facts", _Watched(torch_cuda.machine.facts, questions))
        questions.clear()
        try:
            for language in languages.values():
                language.preload_torch_compile()
        except Exception:  # each run then meets it for itself, and reports it
            return False
    gc.freeze()
    gc.enable()
    return not questions  # a module may have kept the answer


class _Watched:
    def __init__(self, target: object, questions: list[str]) -> None:
        self._target, self._questions = target, questions

    def __getattr__(self, name: str) -> Any:
        self._questions.append(name)
        return getattr(self._target, name)


_DECLINED = 3
Pause = Callable[[float], object]
"""Waits for some seconds, and returns something true to end all the work."""


def run_plan(plan: Plan, languages: Mapping[str, Language], pause: Pause) -> None:
    """The runs that compile take the longest, so they come first."""
    groups = [group for is_amd in (False, True) if (group := _compiling(plan, is_amd=is_amd))]
    grouped = {index for group in groups for index in group}
    works = [functools.partial(_run_group, plan, group, languages) for group in groups]
    others = [index for index in range(len(plan.tasks)) if index not in grouped]
    _run_side_by_side(plan, [*works, *_supervisors(plan, others, languages)], pause)


def _compiling(plan: Plan, *, is_amd: bool) -> list[int]:
    """Inductor reads the vendor as it is imported."""
    tasks = enumerate(plan.tasks)
    return [
        index for index, task in tasks if task.uses_torch_compile and not task.host and task.device.is_amd == is_amd
    ]


def _run_group(plan: Plan, indices: Sequence[int], languages: Mapping[str, Language]) -> None:
    def after_preloading() -> None:
        processes.end_with_parent()
        if not preload_torch_compile(plan.tasks[indices[0]].device, languages):
            os._exit(_DECLINED)
        run()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    processes.end_with_parent()
    run = functools.partial(_run_side_by_side, plan, _supervisors(plan, indices, languages), time.sleep)
    if os.waitstatus_to_exitcode(os.waitpid(processes.fork(after_preloading), 0)[1]) == _DECLINED:
        run()


def _supervisors(plan: Plan, indices: Sequence[int], languages: Mapping[str, Language]) -> list[Callable[[], None]]:
    return [functools.partial(supervise, plan, index, languages) for index in indices]


def _run_side_by_side(plan: Plan, works: Sequence[Callable[[], None]], pause: Pause) -> None:
    waiting = list(reversed(works))
    running: set[int] = set()
    # One more than there are jobs, so that a core has work while a run waits for its last compile.
    width = plan.jobs + (plan.jobs > 1)
    if any(task.program.kind == "suite" for task in plan.tasks):
        width = 1  # tests may use fixed ports or files, so a suite runs beside itself only as far as -n says
    started = time.monotonic()
    while waiting or running:
        while waiting and len(running) < width:
            running.add(processes.fork(waiting.pop()))
            started = time.monotonic()
        if pause(pause_after(started)):
            return
        running = {pid for pid in running if not processes.has_ended(pid)}
