"""Runs tasks in one probe process."""

import contextlib
import json
import math
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from shmemdoctor import protocol
from shmemdoctor.checking import machine
from shmemdoctor.checking.assembly import Assembly
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import ShmemdoctorError, UnsupportedSystemError
from shmemdoctor.model import Report, Run
from shmemdoctor.model.codec import encode
from shmemdoctor.protocol import DEFAULT_TIMEOUT, Allowances, Channel, Inbox, Plan, Task, Thoroughness
from shmemdoctor.sandbox.policy import switches_for
from shmemdoctor.sandbox.scratch import scratch_folder
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.system.starting import python_calling
from shmemdoctor.system.startup.sitecustomize import ROUND, RUN

_UNWANTED = ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH", "TRITON_CACHE_AUTOTUNING", "PYTHONINSPECT", ROUND, RUN)
_SECONDS_TO_FINISH = 8  # after Ctrl-C, for the program to clean up, and for the launches that are being measured
_MADE_UP = "note: with no GPU, the numbers that the program prints below are made up"


@dataclass(frozen=True)
class Effort:
    thoroughness: Thoroughness = "default"
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    map_all: bool = False
    paths: tuple[str, ...] = ()
    """These folders are put first on the probe's path."""
    until_quiet: float | None = None
    allowances: Allowances = field(default_factory=Allowances)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C has ended the work, which had come as far as the report says."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def run_tasks(tasks: Sequence[Task], effort: Effort, progress: Progress) -> list[Run]:
    machine.require_linux()
    progress.planned(len(tasks))
    with scratch_folder() as folder:
        limits = str(cache_folder()), machine.usable_jobs(effort.jobs), effort.timeout
        plan = Plan(
            tuple(tasks), folder, *limits, effort.thoroughness, effort.map_all, effort.until_quiet, effort.allowances
        )
        listener, log, is_interrupted = _Listener(plan, progress), Path(folder, "log"), False
        with _probe(plan, log, effort.paths) as probe:
            try:
                listener.follow(probe)
            except KeyboardInterrupt:
                if listener.triton is None:
                    raise
                is_interrupted = True
                plan.stop_file.touch()
                with contextlib.suppress(KeyboardInterrupt):
                    listener.follow(probe, _SECONDS_TO_FINISH)
        last_words = " ".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    if listener.triton is None:
        raise ShmemdoctorError(
            f"the process that loads torch and Triton ended at once: {last_words or probe.returncode}"
        )
    runs = [one.run(listener.triton, last_words, is_interrupted=is_interrupted) for one in listener.assemblies]
    if is_interrupted:
        raise Interrupted(Report(tuple(runs)))
    return runs


class _Listener:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._tasks, self._progress, self._inbox = plan.tasks, progress, Inbox(Channel(plan.folder))
        self.assemblies = [Assembly(task, plan.thoroughness, plan.until_quiet) for task in plan.tasks]
        self.triton: str | None = None
        self._has_warned = False
        self._unread: deque[tuple[int, protocol.Event]] = deque()

    def follow(self, probe: "subprocess.Popen[bytes]", seconds: float = math.inf) -> None:
        deadline, has_ended = time.monotonic() + seconds, False
        while not has_ended and time.monotonic() < deadline:
            time.sleep(0.03)  # a wait with a timeout would wake up six times as often
            has_ended = probe.poll() is not None
            self._unread += self._inbox.receive()  # so that Ctrl-C loses none
            while self._unread:
                self._take(*self._unread.popleft())
            self._tell_of_running()

    def _take(self, index: int, event: protocol.Event) -> None:
        if isinstance(event, protocol.Unusable):
            raise UnsupportedSystemError(event.reason)
        if isinstance(event, protocol.Ready):
            self.triton = event.triton
        else:
            self.assemblies[index].take(event)
            if isinstance(event, protocol.Printed) and not (self._has_warned or self._tasks[index].host):
                self._has_warned = True
                self._progress.note(_MADE_UP)
            _tell(self._progress, self._tasks[index], event, self.assemblies[index])
            if isinstance(event, protocol.Finished) and self.triton:
                self._progress.measured(self.assemblies[index].run(self.triton, ""))

    def _tell_of_running(self) -> None:
        pairs = zip(self._tasks, self.assemblies, strict=True)
        running = (pair for pair in pairs if pair[1].kernels and not pair[1].ending and pair[0].program.kind != "suite")
        if found := next(running, None):
            self._progress.watching(found[0].device.name, len(found[1].kernels), time.monotonic() - found[1].last_news)


def _tell(progress: Progress, task: Task, event: object, assembly: Assembly) -> None:
    name = f"{task.subject} on {task.device.name}"
    if isinstance(event, protocol.Printed):
        progress.printed(name, event.text)
    elif isinstance(event, protocol.Restarted):
        progress.note(f"note: the program starts again for {task.device.name}: at {assembly.read_at} {event.reason}")
    elif isinstance(event, protocol.ItemEnded):
        done, total = assembly.tests_done
        progress.working(f"{task.device.name}: {done} of {total} tests")
    elif isinstance(event, protocol.Found) and task.program.kind != "suite":
        progress.working(f"{task.device.name}: {event.launch.kernel}")
    elif isinstance(event, protocol.Finished):
        progress.finished()


@contextlib.contextmanager
def _probe(plan: Plan, log: Path, paths: Sequence[str]) -> Iterator["subprocess.Popen[bytes]"]:
    plan_file = Path(plan.folder, "plan.json")
    plan_file.write_text(json.dumps(encode(plan)))
    with log.open("wb") as output:
        probe = subprocess.Popen(
            [*python_calling("shmemdoctor.probe.server"), str(plan_file)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_environment(plan, paths),
            start_new_session=True,
        )
    try:
        yield probe
    finally:
        # The probe ends all that it has started, and then itself.
        probe.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            probe.wait(5)
        probe.kill()
        probe.communicate()
        if probe.returncode:
            _kill_strays(plan)


def _kill_strays(plan: Plan) -> None:
    """Ends what a probe that was killed has left running. All of it has the probe's variables."""
    running = psutil.process_iter(["environ"])
    strays = [one for one in running if (one.info["environ"] or {}).get("TRITON_HOME") == plan.folder]
    for stray in strays:
        with contextlib.suppress(psutil.Error):
            stray.kill()
    psutil.wait_procs(strays, timeout=2)


def _environment(plan: Plan, paths: Sequence[str]) -> dict[str, str]:
    # Each downloaded package has a folder of its own, where another's shared libraries do not look for it.
    libraries = [str(folder) for path in paths for folder in Path(path).glob("*/lib") if any(folder.glob("*.so*"))]
    linked = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
    return {
        **{name: value for name, value in os.environ.items() if name not in _UNWANTED},
        **switches_for(plan.allowances),
        **({"LD_LIBRARY_PATH": linked} if libraries else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "TRITON_HOME": plan.folder,
        "TRITON_CACHE_DIR": os.path.join(plan.folder, "triton"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(plan.folder, "inductor"),
        # A pool of threads does not survive a fork. After `torch.set_num_threads`, a fork's threads race to renew one.
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }
