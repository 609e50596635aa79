"""Work that is done once in the probe, so that every fork inherits it."""

import os
import signal
import sys
from collections.abc import Mapping

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import Language
from shmemdoctor.probe.supervisor import supervise
from shmemdoctor.protocol import Channel, Plan
from shmemdoctor.source.sites import Sites


def prepare(plan: Plan, languages: Mapping[str, Language]) -> None:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    for language in languages.values():
        language.prepare(plan.folder)


def start(plan: Plan, index: int, languages: Mapping[str, Language]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    task = plan.tasks[index]
    if task.program.folder:
        os.chdir(task.program.folder)
    root = os.path.dirname(task.program.target) if task.program.kind == "case" else os.getcwd()
    supervise(Context(plan, task, Channel(plan.folder, index), Sites(root), languages))
