"""Puts questions to the worker that runs a CUDA C++ case, each time in a new process and a new sandbox."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.merging import merged_notices
from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.hooks.programs import python_calling
from shmemdoctor.model import Device, Run
from shmemdoctor.model.codec import encode
from shmemdoctor.protocol import Channel, Contained, Event, Inbox, Noticed, Task, Unusable
from shmemdoctor.runner.discards import sandbox_of
from shmemdoctor.runner.session import Effort
from shmemdoctor.sandbox.scratch import scratch_folder
from shmemdoctor.sandbox.trackers import switches_for


class WorkerError(Exception):
    pass


class Asker:
    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._events: list[Event] = []

    def ask(self, task: Task, question: dict[str, Any], gpu: Device | None = None) -> dict[str, Any]:
        with scratch_folder() as folder:
            last_words = self._run_worker(folder, task, question, gpu)
            self._events += (event for _, event in Inbox(Channel(folder)).receive())
            if unusable := next((event for event in self._events if isinstance(event, Unusable)), None):
                raise UnsupportedSystemError(unusable.reason)
            answer = Path(folder, "answer.json")
            if not answer.exists():
                raise WorkerError(f"the case died with {last_words[:300]}")
            return dict(json.loads(answer.read_text()))

    def with_findings(self, run: Run) -> Run:
        """Adds what the sandboxes have refused and discarded."""
        gaps = merged_notices([*run.gaps, *(event.notice for event in self._events if isinstance(event, Noticed))])
        sandbox = sandbox_of([event for event in self._events if isinstance(event, Contained)])
        return replace(run, gaps=gaps, verdict=run_verdict(run.launches, gaps), sandbox=sandbox)

    def _run_worker(self, folder: str, task: Task, question: dict[str, Any], gpu: Device | None) -> str:
        """Returns the last line of its errors."""
        allowances, timeout = self._effort.allowances, self._effort.timeout
        arguments = [folder, task.program.target, json.dumps(question), json.dumps(encode(allowances))]
        chosen = gpu.entry_in(os.environ.get("CUDA_VISIBLE_DEVICES")) if gpu else "-1"
        try:
            done = subprocess.run(
                [*python_calling("shmemdoctor.cuda.worker"), *arguments],
                env={
                    **os.environ,
                    **switches_for(allowances),
                    "CUDA_VISIBLE_DEVICES": chosen,
                    "CUDA_CACHE_DISABLE": "1",
                },
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise WorkerError(f"the case did not finish in {timeout:g} s") from None
        return done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
