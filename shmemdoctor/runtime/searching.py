"""Searches for a failed launch's setting in a fork, so that nothing which goes wrong there reaches the program."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shmemdoctor import languages
from shmemdoctor.devices import find_device
from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.examiner import start_watchdog
from shmemdoctor.examination.healing import HealSearch
from shmemdoctor.examination.timing import timed
from shmemdoctor.files.footprint_cache import cache_folder
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation import processes
from shmemdoctor.languages.interface import Failure
from shmemdoctor.model import Choice, Device, Launch, Veto
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Channel, Plan, Program, Task
from shmemdoctor.source.sites import Sites
from shmemdoctor.tensors.host_copy import host_copier
from shmemdoctor.tensors.timing import can_time

_MOST_JOBS = 8


def search_for(failure: Failure, device: Device, vetoes: Sequence[Veto], prefer: Choice | None) -> Launch:
    """Stages and warps need no data, so the tensors are copied only if a tile may have to be tested."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # a copy would end that
    task = Task(failure.name, Program("script", ""), device, vetoes=tuple(vetoes), prefer=prefer)
    task = replace(task, finds_fastest=prefer in (None, "fastest") and failure.is_ranked and not is_capturing)
    nearby = None
    with contextlib.suppress(ShmemdoctorError):  # a heuristic may have needed the values after all
        nearby = _in_fork(failure, task, host_copier(with_values=False), turns_tiles=False)
    is_enough = not (task.finds_fastest or prefer == "smallest")
    if nearby and nearby.closest and not nearby.closest.spills_heavily and is_enough:
        return nearby
    try:
        launch = _in_fork(failure, task, host_copier(with_values=not is_capturing), turns_tiles=True)
    except ShmemdoctorError:
        if nearby and nearby.closest:
            return nearby
        raise
    return timed(launch, failure.effects(), failure.launcher, prefer)


def with_limits(device: Device) -> Device:
    """Adds the limits that the catalogue has for the architecture."""
    with contextlib.suppress(ShmemdoctorError):
        known = find_device(device.arch)
        return replace(known, shared_memory=device.shared_memory, multiprocessors=device.multiprocessors)
    return device


def _in_fork(failure: Failure, task: Task, copy: Callable[[Any], Any], *, turns_tiles: bool) -> Launch:
    replay, known, device, is_timed = failure.replay(copy), languages.load_all(), task.device, can_time()
    properties = torch.cuda.get_device_properties(torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-", ignore_cleanup_errors=True) as folder:
        plan = Plan(
            (task,), folder, str(cache_folder()), min(_MOST_JOBS, len(os.sched_getaffinity(0))), DEFAULT_TIMEOUT
        )
        context = Context(plan, task, Channel(folder), Sites(os.getcwd()), known)
        answer, log = Path(folder, "answer"), Path(folder, "log")

        def search() -> None:
            processes.let_go(str(log))
            processes.end_with_parent()
            start_watchdog()
            patches = Monkeypatches()
            sink = HealSearch(context, failure, turns_tiles=turns_tiles, is_timed=is_timed)
            for name, value in {"get_device_properties": properties, "current_device": 0}.items():
                patches.set(torch.cuda, name, lambda *_, _value=value, **__: _value)  # a fork must not ask CUDA
            for language in known.values():
                language.pretend(patches, device)
            for name in (*failure.built_on, failure.language):
                known[name].capture(patches, context.capture_options(folder), sink)
            replay()
            answer.write_bytes(pickle.dumps(sink.conclude()))

        processes.run_in_fork(search)
        if not answer.exists():
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
            raise ShmemdoctorError(f"the search ended early: {(last_words or ['it was killed'])[0][:300]}")
        launch: Launch = pickle.loads(answer.read_bytes())
    return launch
