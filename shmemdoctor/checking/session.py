"""Runs tasks in one probe: starts it in a scratch folder, follows its events, and ends all that it has started."""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from shmemdoctor import protocol
from shmemdoctor.checking import machine
from shmemdoctor.checking.assembly import Assembly
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import ShmemdoctorError, UnsupportedSystemError, require_linux
from shmemdoctor.model import Report, Run
from shmemdoctor.options import Options
from shmemdoctor.protocol import Allowances, Channel, Inbox, Plan, Task
from shmemdoctor.sandbox.policy import switches_for
from shmemdoctor.sandbox.scratch import scratch_folder
from shmemdoctor.store.cache import cache_folder
from shmemdoctor.system import debug
from shmemdoctor.system.journal import lines_after
from shmemdoctor.system.starting import python_calling
from shmemdoctor.system.startup.sitecustomize import HEAL, ROUND, RUN

_UNWANTED = ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH", "TRITON_CACHE_AUTOTUNING", "PYTHONINSPECT", HEAL, ROUND, RUN)
_SECONDS_TO_FINISH = 8  # after Ctrl-C, for the program to clean up, and for the launches that are being measured
_AT_INTERRUPT = "the check was interrupted"
_AT_FAILURE = "--fail-fast stopped the check"
_MADE_UP = "note: with no GPU, the numbers that the program prints below are made up"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or the first failure has ended the work, which had come as far as the report says."""

    def __init__(self, report: Report, *, is_at_failure: bool = False) -> None:
        super().__init__()
        self.report, self.is_at_failure = report, is_at_failure


class Workspace:
    """The scratch folder of a probe or a worker, with the debug log that the processes below it write there."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._log = Path(folder, "debug.log")
        self._relayed = 0

    @property
    def variables(self) -> dict[str, str]:
        return {debug.FILE: str(self._log)} if debug.channels() else {}

    def relay_log(self) -> None:
        """Copies the log's new lines to standard error."""
        with contextlib.suppress(OSError):
            if lines := lines_after(self._log, self._relayed):
                self._relayed += os.write(2, lines)


@contextlib.contextmanager
def workspace() -> Iterator[Workspace]:
    with scratch_folder() as folder:
        space = Workspace(folder)
        try:
            yield space
        finally:
            if debug.channels():
                space.relay_log()
                _keep(Path(folder))


def _keep(folder: Path) -> None:
    """Under another name, a scratch folder is not removed now, nor taken for a stale one later."""
    with contextlib.suppress(OSError):
        (folder / Plan.FILE).unlink(missing_ok=True)  # it has the secrets of the command line
        kept = folder.rename(folder.with_name(f"kept-{folder.name}"))
        os.write(2, b"shmemdoctor debug: the scratch folder is kept in " + os.fsencode(kept) + b"\n")


def run_tasks(
    tasks: Sequence[Task], options: Options, progress: Progress, stops_at: Callable[[Run], bool] = lambda _: False
) -> list[Run]:
    """`stops_at` is shown each failure, and says whether that is enough."""
    require_linux()
    progress.planned(len(tasks))
    is_interrupted = False
    with workspace() as space:
        jobs = machine.usable_jobs(options.jobs)
        plan = Plan(tuple(tasks), space.folder, str(cache_folder()), jobs, options)
        listener = _Listener(plan, space, progress, stops_at)
        log = Path(space.folder, "log")
        with _probe(plan, log, space.variables) as probe:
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
    is_at_failure = listener.has_stopped and not is_interrupted
    stop = _AT_FAILURE if is_at_failure else _AT_INTERRUPT if is_interrupted else None
    runs = [one.run(listener.triton, last_words, stop=stop) for one in listener.assemblies]
    if is_at_failure:
        runs = list(map(_without_unmeasured, runs))
    if stop:
        raise Interrupted(Report(tuple(runs)), is_at_failure=is_at_failure)
    return runs


def _without_unmeasured(run: Run) -> Run:
    """The gap of a run that was cut short stands for the launches that had no answer yet."""
    if all(gap.code != "interrupted" for gap in run.gaps):
        return run
    return replace(run, launches=tuple(launch for launch in run.launches if launch.verdict != "incomplete"))


class _Listener:
    def __init__(self, plan: Plan, space: Workspace, progress: Progress, stops_at: Callable[[Run], bool]) -> None:
        self._plan, self._space, self._stops_at = plan, space, stops_at
        self.has_stopped = False
        """Says whether a failure has been enough. Its heal may still be on the way."""
        self._has_answer = False
        self._tasks, self._progress, self._inbox = plan.tasks, progress, Inbox(Channel(plan.folder))
        self.assemblies = [Assembly(task, plan.options) for task in plan.tasks]
        self.triton: str | None = None
        self._has_warned = False
        self._unread: deque[tuple[int, protocol.Event]] = deque()

    def follow(self, probe: "subprocess.Popen[bytes]", seconds: float = math.inf) -> None:
        deadline, has_ended = time.monotonic() + seconds, False
        while not (has_ended or self._is_done()) and time.monotonic() < deadline:
            time.sleep(0.03)  # a wait with a timeout would wake up six times as often
            has_ended = probe.poll() is not None
            self._space.relay_log()
            self._unread += self._inbox.receive()  # so that Ctrl-C loses none
            while self._unread:
                self._take(*self._unread.popleft())
            self._tell_of_running()

    def _is_done(self) -> bool:
        """The programs get to clean up, but no search is waited for."""
        return self._has_answer and all(one.ending for one in self.assemblies if one.kernels)

    def _note_failure(self, task: Task, run: Run, *, has_tried_heal: bool) -> None:
        is_answered = has_tried_heal or self._plan.options.quick
        if (is_answered or not task.host) and self._stops_at(run):  # on a real GPU the program itself seeks the heal
            self.has_stopped, self._has_answer = True, self._has_answer or is_answered
            self._plan.stop_file.touch()

    def _take(self, index: int, event: protocol.Event) -> None:
        if isinstance(event, protocol.Unusable):
            raise UnsupportedSystemError(event.reason)
        if isinstance(event, protocol.Ready):
            self.triton = event.triton
            return
        task, assembly, progress = self._tasks[index], self.assemblies[index], self._progress
        assembly.take(event)
        for failure, has_tried_heal in assembly.news():
            tell = progress.heal_tried if has_tried_heal else progress.failed
            run = Run(task.subject, task.device, self.triton, failure.verdict, launches=(failure,))
            tell(run, failure)
            self._note_failure(task, run, has_tried_heal=has_tried_heal)
        match event:
            case protocol.Printed(text):
                if not (self._has_warned or task.host):
                    self._has_warned = True
                    progress.note(_MADE_UP)
                progress.printed(task.name, text)
            case protocol.Restarted(reason):
                progress.note(f"note: the program starts again for {task.device.name}: at {assembly.read_at} {reason}")
            case protocol.ItemEnded():
                done, total = assembly.suite.progress
                progress.working(f"{task.device.name}: {done} of {total} tests")
            case protocol.Found(launch=launch) if task.program.kind != "suite":
                progress.working(f"{task.device.name}: {launch.kernel}")
            case protocol.Finished():
                progress.finished()
                if self.triton:
                    progress.measured(assembly.run(self.triton, "", stop=_AT_FAILURE if self.has_stopped else None))

    def _tell_of_running(self) -> None:
        for task, assembly in zip(self._tasks, self.assemblies, strict=True):
            if assembly.kernels and not assembly.ending and task.program.kind != "suite":
                self._progress.watching(task.device.name, len(assembly.kernels), time.monotonic() - assembly.last_news)
                return


@contextlib.contextmanager
def _probe(plan: Plan, log: Path, variables: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    plan.write()
    debug.log("start", f"a probe, in {plan.folder}, for: {'; '.join(task.name for task in plan.tasks)}")
    with log.open("wb") as output:
        probe = subprocess.Popen(
            [*python_calling("shmemdoctor.probe.server"), plan.folder],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_environment(plan) | variables,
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


def _environment(plan: Plan) -> dict[str, str]:
    paths = plan.options.paths
    # Each downloaded package has a folder of its own, where another's shared libraries do not look for it.
    libraries = [str(folder) for path in paths for folder in Path(path).glob("*/lib") if any(folder.glob("*.so*"))]
    linked = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
    return {
        **{name: value for name, value in os.environ.items() if name not in _UNWANTED},
        **switches_for(Allowances.of(plan.options)),
        **({"LD_LIBRARY_PATH": linked} if libraries else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "TRITON_HOME": plan.folder,
        "TRITON_CACHE_DIR": os.path.join(plan.folder, "triton"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(plan.folder, "inductor"),
        "VLLM_DISABLE_COMPILE_CACHE": "1",  # its graphs may be another GPU's, and would not be seen as they are made
        # A pool of threads does not survive a fork. After `torch.set_num_threads`, a fork's threads race to renew one.
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    }
