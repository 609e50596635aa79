"""Checks that each compiler supports the device at all. An early stop gives numbers even where it does not."""

import contextlib
import functools
import hashlib
from pathlib import Path

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation import processes
from shmemdoctor.languages.interface import Language
from shmemdoctor.model import Notice
from shmemdoctor.probe.virtual_gpu import answer_for_device
from shmemdoctor.protocol import Noticed


def start_target_check(context: Context) -> set[int]:
    """Returns the process that checks, unless another run of this probe has found its device to be supported."""
    name = hashlib.sha256(repr((context.device, context.task.host)).encode()).hexdigest()
    passed = Path(context.plan.folder, f"target-{name}")
    return set() if passed.exists() else {processes.fork(functools.partial(_check, context, passed))}


def _check(context: Context, passed: Path) -> None:
    """This runs in a fork of its own, so its patches are never undone."""
    processes.end_with_parent()
    answer_for_device(Monkeypatches(), context)
    is_supported = True
    for language in context.languages.values():
        if reason := " ".join(_obstacle(language, context).split())[:300]:
            message = f"{language.name} {language.version} cannot compile for {context.device.arch} ({reason})"
            notice = Notice("no-target", message, advice=f"try another {language.name} version")
            context.channel.send(Noticed(notice, "no_target"))
            is_supported = False
    if is_supported:
        passed.touch()


def _obstacle(language: Language, context: Context) -> str:
    try:
        kernel = language.trivial_kernel(context.capture_options(context.plan.folder))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    with contextlib.closing((measurer := Measurer(context.plan, context.channel)).pool):
        problem = measurer.measure_one(kernel, "binary").problem if kernel else None
    return problem.message if problem and problem.is_final else ""
