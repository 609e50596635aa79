"""Work that is done once in the probe, so that every fork inherits it."""

import os
import signal
import sys

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.languages.triton.compat.compiler import amd_linker, caches
from shmemdoctor.probe.supervisor import supervise
from shmemdoctor.protocol import Channel, Plan
from shmemdoctor.source.sites import Sites


def prepare(plan: Plan) -> str:
    """Returns the identity of this Triton."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    caches.use_folder(os.path.join(plan.folder, "triton"))
    caches.skip_build_hash()
    amd_linker.do_without()
    return caches.build_identity()


def start(plan: Plan, index: int, build: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    task = plan.tasks[index]
    if task.program.folder:
        os.chdir(task.program.folder)
    root = os.path.dirname(task.program.target) if task.program.kind == "case" else os.getcwd()
    supervise(Context(plan, task, Channel(plan.folder, index), Sites(root), build))
