"""Starts a supervisor for each task, a few at a time, once it has imported what each would import for itself."""

import ctypes
import functools
import gc
import importlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from shmemdoctor.languages.interface import Language
from shmemdoctor.model import Device
from shmemdoctor.probe.supervisor import supervise
from shmemdoctor.protocol import Plan
from shmemdoctor.system import processes
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.torch_internals import run_without_dynamo
from shmemdoctor.virtual_gpu import hide_real_gpus, torch_cuda

_DECLINED = 3
_MANY_TASKS = 16
_MADV_COLLAPSE = 25
Pause = Callable[[float], object]
"""Waits for some seconds, and returns something true to end all the work."""


def preload(plan: Plan, languages: Mapping[str, Language]) -> None:
    """Imports what most runs need.

    A small check of eight devices takes 4.3 s of processor time. It takes 5.9 s without the languages' part of this,
    and 6.9 s without sympy.
    """
    for language in languages.values():
        language.preload()
    run_without_dynamo()
    if len(plan.tasks) > plan.jobs:  # torch's rules for shapes use it and sympy, but not every program gets to them
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if len(plan.tasks) > _MANY_TASKS:
        _use_huge_pages()


def _use_huge_pages() -> None:
    """This takes 0.25 s, and cuts each later fork from 10 ms to 3 ms. Linux before 6.1 ignores it."""
    advise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, mode, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        if mode == b"rw-p" and inode == b"0":
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def run_plan(plan: Plan, languages: Mapping[str, Language], pause: Pause) -> None:
    """The tasks that use torch.compile take the longest, so they come last, and keep no other answer waiting."""
    by_vendor: dict[bool, list[int]] = {False: [], True: []}  # Inductor reads the vendor as it is imported
    others = []
    for index, task in enumerate(plan.tasks):
        if task.uses_torch_compile and not task.host:
            by_vendor[task.device.is_amd].append(index)
        else:
            others.append(index)
    for group in by_vendor.values():  # where a kernel fits it gets a binary, which must not be left for the very end
        group.sort(key=lambda index: -plan.tasks[index].device.shared_memory)
    groups = [functools.partial(_run_group, plan, group, languages) for group in by_vendor.values() if group]
    _run_side_by_side(plan, [*_supervisors(plan, others, languages), *groups], pause)


def _run_group(plan: Plan, indices: Sequence[int], languages: Mapping[str, Language]) -> None:
    """Runs tasks that share one import of torch.compile.

    For flex attention on eight devices, that cuts the processor time from 32 s to 20 s.
    """

    def after_preloading() -> None:
        processes.end_with_parent()
        if not _preload_torch_compile(plan.tasks[indices[0]].device, languages):
            os._exit(_DECLINED)
        run()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    processes.end_with_parent()
    run = functools.partial(_run_side_by_side, plan, _supervisors(plan, indices, languages), time.sleep)
    _, status = os.waitpid(processes.fork(after_preloading), 0)
    if os.waitstatus_to_exitcode(status) == _DECLINED:
        run()


def _preload_torch_compile(device: Device, languages: Mapping[str, Language]) -> bool:
    """Returns whether this process can now serve any virtual GPU of the same vendor. If not, it can serve none."""
    questions: list[str] = []
    gc.disable()
    with Monkeypatches() as patches:
        hide_real_gpus(patches)
        for language in languages.values():
            language.pretend(patches, cast(Device, _Watched(device, questions)))
        torch_cuda.answer_in_torch(patches, device, 1)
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


def _supervisors(plan: Plan, indices: Sequence[int], languages: Mapping[str, Language]) -> list[Callable[[], None]]:
    return [functools.partial(supervise, plan, index, languages) for index in indices]


def _run_side_by_side(plan: Plan, works: Sequence[Callable[[], None]], pause: Pause) -> None:
    waiting = list(reversed(works))
    running: set[int] = set()
    # One more than there are jobs, so that a core has work while a run waits for its last compile.
    width = plan.jobs + 1 if plan.jobs > 1 else 1
    if any(task.program.kind == "suite" for task in plan.tasks):
        width = 1  # tests may use fixed ports or files, so a suite runs beside itself only as far as -n says
    started = time.monotonic()
    while waiting or running:
        # One whose program has ended only waits for its searches.
        while waiting and sum(not plan.end_file(pid).exists() for pid in running) < width:
            running.add(processes.fork(waiting.pop()))
            started = time.monotonic()
        if pause(processes.pause_after(started)):
            return
        running = {pid for pid in running if not processes.has_ended(pid)}
