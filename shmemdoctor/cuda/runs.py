"""Measures and executes the CUDA C++ cases, and gives the same records as for the others.

A worker runs the case, and answers each question in a new process and a new sandbox.
"""

import json
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.merging import merged_notices
from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.checking import machine
from shmemdoctor.checking.assembly import sandbox_of
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import Workspace, workspace
from shmemdoctor.cuda.binaries import HOW_TO_GET
from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.model import Device, Execution, Launch, Notice, Observation, Refusal, Run
from shmemdoctor.model.codec import decode, encode
from shmemdoctor.options import Options
from shmemdoctor.protocol import Allowances, Channel, Contained, Event, Inbox, Noticed, Task, Unusable
from shmemdoctor.sandbox.policy import switches_for
from shmemdoctor.system import debug
from shmemdoctor.system.starting import python_calling

_ERRORS = {
    "shared_memory": ("too much shared data", "error 1 "),
    "threads": ("error 1 ", "error 701"),
    "registers": ("error 701",),
    "device_heap": ("error 700",),
    "address_space": ("error 717",),
}


class _WorkerError(Exception):
    """The worker has ended without an answer."""


class _Asker:
    """Puts questions to the workers of one case, and remembers what their sandboxes report."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._events: list[Event] = []

    def ask(self, task: Task, question: dict[str, Any], gpu: Device | None = None) -> dict[str, Any]:
        with workspace() as space:
            last_words = self._run_worker(space, task, question, gpu)
            self._events += (event for _, event in Inbox(Channel(space.folder)).receive())
            if unusable := next((event for event in self._events if isinstance(event, Unusable)), None):
                raise UnsupportedSystemError(unusable.reason)
            answer = Path(space.folder, "answer.json")
            if not answer.exists():
                raise _WorkerError(f"the case died with {last_words[:300]}")
            return dict(json.loads(answer.read_text()))

    def with_findings(self, run: Run) -> Run:
        """Adds what the sandboxes have refused and discarded."""
        gaps = merged_notices([*run.gaps, *(event.notice for event in self._events if isinstance(event, Noticed))])
        sandbox = sandbox_of([event for event in self._events if isinstance(event, Contained)])
        return replace(run, gaps=gaps, verdict=run_verdict(run.launches, gaps), sandbox=sandbox)

    def _run_worker(self, space: Workspace, task: Task, question: dict[str, Any], gpu: Device | None) -> str:
        """Returns the last line of its errors."""
        allowances, timeout = Allowances.of(self._options), self._options.timeout
        arguments = [space.folder, task.program.target, json.dumps(question), json.dumps(encode(allowances))]
        chosen = gpu.entry_in(os.environ.get("CUDA_VISIBLE_DEVICES")) if gpu else "-1"
        environment = {**os.environ, **switches_for(allowances), **space.variables}
        environment |= {"CUDA_VISIBLE_DEVICES": chosen, "CUDA_CACHE_DISABLE": "1"}
        debug.log("start", f"a worker, in {space.folder}, for the CUDA C++ case {task.subject}")
        try:
            done = subprocess.run(
                [*python_calling("shmemdoctor.cuda.worker"), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise _WorkerError(f"the case did not finish in {timeout:g} s") from None
        return done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"


def run_cuda_tasks(tasks: Sequence[Task], options: Options, progress: Progress) -> list[Run]:
    """A case that cannot be compiled here for want of NVRTC is left out, with a note."""
    subjects = list(dict.fromkeys(task.subject for task in tasks))
    with ThreadPoolExecutor(machine.usable_jobs(options.jobs)) as threads:
        results = []
        for runs in threads.map(lambda name: _case([t for t in tasks if t.subject == name], options), subjects):
            results.append(runs)
            for run in runs:
                progress.measured(run)
    if left_out := [name for name, runs in zip(subjects, results, strict=True) if not runs]:
        progress.note(f"note: left out {', '.join(left_out)}, which need NVRTC: {HOW_TO_GET}")
    return [run for runs in results for run in runs]


def _case(tasks: Sequence[Task], options: Options) -> list[Run]:
    nvidia = [task for task in tasks if not task.device.is_amd]
    asker = _Asker(options)
    runs = {task.device: Run(task.subject, task.device, None, "not_applicable") for task in tasks}
    try:
        answer = asker.ask(tasks[0], {"devices": encode([task.device for task in nvidia])})
        if "unavailable" in answer:
            return []
        for task, (launch, fixed) in zip(nvidia, answer["launches"], strict=True):
            runs[task.device] = _run(task, decode(Launch, launch), fixed, asker)
    except _WorkerError as error:
        gaps = (Notice("script-died", str(error)),)
        runs.update({task.device: Run(task.subject, task.device, None, "incomplete", gaps=gaps) for task in nvidia})
    return [asker.with_findings(run) if run.verdict != "not_applicable" else run for run in runs.values()]


def _run(task: Task, launch: Launch, fixed: Any, asker: _Asker) -> Run:
    gaps, warnings = [], []
    executes = task.host == task.device and launch.verdict in ("fits", "fails")
    if task.host and task.host != task.device:
        warnings.append(Notice("not-executed", "a CUDA C++ case is executed only on a local GPU as itself"))
    if executes:
        own = asker.ask(task, {"kernel": None, "tolerance": task.tolerance}, task.host)
        error = own.get("error")
        agrees = any(sign in (error or "") for sign in _ERRORS[launch.resource]) if launch.resource else not error
        launch = replace(launch, observed=Observation(not error, error=error, agrees=agrees))
        if not agrees:
            message = f"THE PREDICTION WAS WRONG: on the GPU, {error or 'it ran'}"
            gaps.append(Notice("prediction-differs", message, launch.site))
        repaired = asker.ask(task, {"kernel": fixed, "tolerance": task.tolerance}, task.host) if fixed else own
        if (fixed or not error) and not repaired.get("correct"):
            reason = repaired.get("error") or "the result differs from the reference"
            gaps.append(Notice("wrong-result", f"on the GPU, {reason}"))
        launch = _with_result(launch, repaired)
    on = task.device.name if executes else None
    run = Run(task.subject, task.device, None, run_verdict([launch], gaps), launches=(launch,))
    return replace(run, executed=executes, executed_on=on, gaps=tuple(gaps), warnings=tuple(warnings))


def _with_result(launch: Launch, result: dict[str, Any]) -> Launch:
    fix = launch.closest
    if fix is None:
        return launch
    if not result.get("correct"):
        refusal = Refusal(fix.setting, fix.changed_from, None, "does not give the right result on the GPU")
        return replace(launch, closest=None, smallest=None, rejected=(refusal,))
    fix = replace(fix, evidence="executed", execution=Execution(True, result["max_error"], None))
    return replace(launch, closest=fix, smallest=fix)
