"""Starts one round of a program in its sandbox, and answers and reports for that sandbox."""

import ast
import contextlib
import os
import re
import site
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from shmemdoctor.examination.context import Context
from shmemdoctor.probe import census
from shmemdoctor.probe.census import has_loaded, is_alive
from shmemdoctor.program import gpu_tools
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import Trace
from shmemdoctor.protocol import Allowances
from shmemdoctor.sandbox.enclosure import start
from shmemdoctor.sandbox.policy import SandboxPolicy, Witness
from shmemdoctor.source.sites import is_authored
from shmemdoctor.source.syntax import statements_at
from shmemdoctor.store.cache import footprints_in
from shmemdoctor.system.startup.sitecustomize import SITE

# These count a worker's own time on a CPU, so that a busy machine changes nothing.
_SECONDS_TO_ASK, _SECONDS_TO_REST, _SECONDS_TO_FINISH, _SECONDS_TO_IMPORT = 0.25, 0.5, 3.0, 60.0
_LOOKS_AT_REST, _SECONDS_BETWEEN_LOOKS = 3, 0.1
_AT_WORK = re.compile(rb"\) [RDt] [^)]*$")  # running, reading the disk, or stopped for the tracer
_NEVER_DONE = ("/torch/utils/data/_utils/worker.py", "/sglang/srt/managers/scheduler.py")
_ADVICE = "a check is slower than a GPU, so make the program wait longer for it"


def start_contained(context: Context, round_: Round, program: Callable[[], None]) -> tuple[int, set[int]]:
    """Returns the program's process, and those of the sandbox."""
    plan, words = context.plan, context.task.program.arguments
    gpu_files = {} if context.task.host else gpu_tools.substitutes(round_.folder, context.device, context.gpus)
    caches = (footprints_in(plan.cache),)
    substitutes = {**gpu_files, **census.hidden_clusters()}
    policy = SandboxPolicy(
        plan.folder, Allowances.of(context.options), caches, _libraries(plan.cache), words, substitutes
    )
    return start(program, policy, round_.folder, _Reporter(context, round_))


def _libraries(cache: str) -> tuple[str, ...]:
    """Returns the folders of what is installed, also under their real paths."""
    package = os.path.dirname(os.path.dirname(__file__))
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), package]
    folders += [os.path.join(cache, "packages"), os.path.join(sys.base_prefix, "lib"), "/lib", "/usr/lib"]
    return tuple(dict.fromkeys([*folders, *map(os.path.realpath, folders)]))


class _Reporter(Witness):
    def __init__(self, context: Context, round_: Round) -> None:
        super().__init__(context.channel)
        self._context, self._round = context, round_
        self._stops = _Stops(context, round_)
        self._services: set[int] = set()

    def gap(self, code: str, message: str, advice: str) -> None:
        self._context.scope.test = self._round.running
        self._context.gap(code, message, advice=advice)

    def has_made_up_values(self) -> bool:
        return self._round.has_launched

    def note_change(self) -> None:
        self._round.note_change()

    def note_use(self, pid: int, path: str) -> None:
        census.note_question(self._context, self._round, pid, path)

    def note_service(self, port: int) -> None:
        if port not in self._services:
            self._services.add(port)
            self._context.scope.test = self._round.running
            census.report_service(self._context, port)

    def holds_back(self, pids: list[int]) -> bool:
        self._context.scope.test = self._round.running
        return self._stops.holds_back(pids)


@dataclass
class _Hold:
    news: int
    """The worker had made this many new launches when the signal came."""
    stage: str = ""
    since: float = 0.0
    """It had used so much time when it reached that stage."""
    looks_at_rest: int = 0
    is_asked: bool = False
    is_judged: bool = False


class _Stops:
    """Holds back a program's signal to a worker that is still at work, which it may be only since the check is slow.

    A worker that waits for more work is stopped at once. A busy one first gets time to come to rest, so that what it
    was about to launch is seen.
    """

    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._holds: dict[int, _Hold] = {}
        self._given_up: set[int] = set()
        self._next_looks: dict[frozenset[int], float] = {}

    def holds_back(self, pids: list[int]) -> bool:
        if self._round.is_stopping() or self._round.is_abandoned or self._round.has_death:
            return False
        if time.monotonic() < self._next_looks.get(frozenset(pids), 0):
            return True
        workers = {worker.pid: worker for pid in pids for worker in self._workers_below(pid)}
        is_waiting = [self._waits_for(worker) for worker in workers.values()]
        if any(self._holds[pid].looks_at_rest == 0 for pid in workers) and any(is_waiting):
            # A look takes the tracer's time, and a busy worker needs the tracer.
            self._next_looks[frozenset(pids)] = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if not any(is_waiting):
            for pid in workers:
                self._holds.pop(pid, None)
        return any(is_waiting)

    def _workers_below(self, pid: int) -> list[psutil.Process]:
        """A shell's or a launcher's children are lost with it."""
        try:
            process = psutil.Process(pid)
            family = [process, *process.children(recursive=True)] if self._stage_of(process) != "tool" else []
        except psutil.Error:
            return []
        return [one for one in family if one.pid not in self._given_up and self._stage_of(one) not in ("tool", "other")]

    def _stage_of(self, process: psutil.Process) -> str:
        if process.pid in self._round.members():
            return "joined"
        with contextlib.suppress(psutil.Error):
            if not os.path.basename(process.exe()).startswith("python"):
                return "other"
            if not has_loaded(process.pid):
                return "plain"
            # A fork that has inherited torch and has not joined is this tool's own.
            parent = process.parent()
            is_fork = parent and has_loaded(parent.pid) and parent.cmdline() == process.cmdline()
            return "tool" if is_fork or process.pid in self._round.spared() else "importing"
        return "other"

    def _waits_for(self, worker: psutil.Process) -> bool:
        hold = self._holds.setdefault(worker.pid, _Hold(self._round.news_of(worker.pid)))
        try:
            stage, seconds, site = self._stage_of(worker), sum(worker.cpu_times()[:2]), worker.environ().get(SITE)
            is_busy = any(map(_is_at_work, [worker, *worker.children(recursive=True)]))
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # it, a thread or a child has ended
            stage, seconds, site, is_busy = hold.stage, hold.since, None, is_alive(worker)
        except psutil.AccessDenied:
            return False
        if stage != hold.stage:
            hold.stage, hold.since = stage, seconds
        if self._round.news_of(worker.pid) > hold.news:
            hold.is_judged = True
            self._report("was still launching kernels", site)
        if stage == "joined" and not hold.is_judged:
            self._judge(worker.pid, hold, seconds, site)
        if seconds - hold.since > (_SECONDS_TO_IMPORT if stage == "importing" else _SECONDS_TO_FINISH):
            self._given_up.add(worker.pid)
            return False
        waits_for_compiler = stage == "joined" and self._round.is_clock_stopped()
        hold.looks_at_rest = 0 if is_busy or waits_for_compiler else hold.looks_at_rest + 1
        return hold.looks_at_rest < _LOOKS_AT_REST

    def _judge(self, pid: int, hold: _Hold, seconds: float, site: str | None) -> None:
        """Looks at where a worker is that does not come to rest. It can only answer between two looks."""
        trace = Trace(self._round.folder, self._context.sites, pid)
        if not hold.is_asked and seconds - hold.since > _SECONDS_TO_ASK:
            hold.is_asked, hold.since = True, seconds - _SECONDS_TO_ASK
            trace.ask()
        elif hold.is_asked and seconds - hold.since > _SECONDS_TO_REST:
            frames = trace.frames()
            if _is_starting(frames):
                hold.is_asked, hold.since = False, seconds
                return
            hold.is_judged = True
            if _is_awaited(frames):
                self._report("was still at work", site)

    def _report(self, state: str, site: str | None) -> None:
        message = f"the program stopped a worker that {state}, so it may have gone another way than on a GPU"
        self._context.gap("child-process", message, site, _ADVICE)


def _is_at_work(process: psutil.Process) -> bool:
    return any(_AT_WORK.search(path.read_bytes()) for path in Path(f"/proc/{process.pid}/task").glob("*/stat"))


def _is_starting(frames: list[tuple[str, int]]) -> bool:
    """A spawned worker first imports the main script, and a pool may be done before all of its workers are up."""
    paths = [path for path, _ in frames]
    is_spawned = any(path.endswith("/multiprocessing/spawn.py") for path in paths)
    return is_spawned and not any(path.endswith("/multiprocessing/process.py") for path in paths)


def _is_awaited(frames: list[tuple[str, int]]) -> bool:
    """Nobody waits for an endless loop, for the batches that a data loader fetches ahead, or for a scheduler."""
    if any(path.endswith(_NEVER_DONE) for path, _ in frames):
        return False
    own = [(path, line) for path, line in frames if is_authored(path)]
    return bool(own) and not any(_is_endless(statement) for place in own for statement in statements_at(*place))


def _is_endless(statement: ast.stmt) -> bool:
    is_always = isinstance(statement, ast.While) and isinstance(statement.test, ast.Constant)
    return is_always and not any(isinstance(node, (ast.Break, ast.Return, ast.Yield)) for node in ast.walk(statement))
