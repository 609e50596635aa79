"""Sees one script through on one device: its time limit, its output, its rounds, and what it leaves behind."""

import codecs
import functools
import os
import select
import signal
from collections.abc import Callable, Mapping

from shmemdoctor.examination.context import Context
from shmemdoctor.isolation import processes
from shmemdoctor.languages.interface import Language
from shmemdoctor.probe.program.rounds import MAX_ROUNDS, Round
from shmemdoctor.probe.program.trace import Trace
from shmemdoctor.probe.setup import run_script, run_suite
from shmemdoctor.probe.suite.attempts import Attempts
from shmemdoctor.probe.suite.sharing import Share
from shmemdoctor.probe.target_check import check_target
from shmemdoctor.protocol import Channel, Finished, Plan, Printed, Restarted
from shmemdoctor.source.sites import Sites

_MAX_OUTPUT = 1 << 20
_LEAST_GRACE = 3.0


def supervise(plan: Plan, index: int, languages: Mapping[str, Language]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    task = plan.tasks[index]
    if task.program.folder:
        os.chdir(task.program.folder)
    root = os.path.dirname(task.program.target) if task.program.kind == "case" else os.getcwd()
    context = Context(plan, task, Channel(plan.folder, index), Sites(root), languages)
    processes.adopt_orphans()
    helpers = set() if context.plan.thoroughness == "capture" else {processes.fork(lambda: check_target(context))}
    (_supervise_suite if context.task.program.kind == "suite" else _supervise_script)(context, helpers)
    context.channel.send(Finished())


def _supervise_script(context: Context, helpers: set[int]) -> None:
    wanted: dict[str, str] = {}
    owed: dict[str, str] = {}
    for number in range(1, MAX_ROUNDS + 1):
        round_ = Round(context.plan.folder, wanted, is_last=number == MAX_ROUNDS)
        _supervise_round(context, round_, helpers, functools.partial(run_script, context, round_))
        if not round_.is_abandoned:
            break
        wanted, owed = round_.wanted_next(), owed | round_.owed()
        names = ", ".join(dict.fromkeys(name for origin, name in wanted.items() if origin not in round_.wanted))
        context.channel.send(Restarted(f"it reads what {names} would compute, so that now runs on the CPU"))
    if round_.has_ended and (skipped := ", ".join(name for key, name in owed.items() if key not in round_.launched())):
        message = f"the script depends on a value from {skipped}, but did not launch that when it was started again"
        context.gap(
            "uncomputed-value", message, advice="delete what its first start left behind, and switch that cache off"
        )


def _supervise_suite(context: Context, helpers: set[int]) -> None:
    share = Share(context)
    workers = [
        processes.fork(functools.partial(_supervise_worker, context, share, number))
        for number in range(context.task.spread.workers)
    ]
    for pid in (*workers, *helpers):
        if os.waitpid(pid, 0)[1] and pid in workers:
            context.gap("tool-fault", "a process that runs the tests ended early")


def _supervise_worker(context: Context, share: Share, number: int) -> None:
    """After a test that crashes or hangs, a new process goes on with the rest."""
    processes.adopt_orphans()
    while True:
        attempts = Attempts(context.plan.folder)
        _supervise_round(context, attempts, set(), functools.partial(run_suite, context, attempts, share, number))
        if attempts.has_ended or attempts.running is None:
            return


def _supervise_round(context: Context, round_: Round, helpers: set[int], program: Callable[[], None]) -> None:
    output, trace = _Output(context, round_), Trace(round_.folder, context.sites)
    script = processes.fork(lambda: _be_the_script(program, output, trace))
    status = _wait_for_script(context, round_, script, output)
    context.scope.test = round_.running
    who = "the test" if round_.running else "pytest" if context.task.program.kind == "suite" else "the script"
    if round_.is_abandoned:
        pass  # its examiners still finish, since the next round may not make the same launches
    elif status is None:
        message = f"{who} did not finish in {context.plan.timeout:g} s"
        context.gap("timeout", message, trace.interrupt(script), "raise --timeout, or make it do less")
    elif not round_.has_ended:
        message = f"{who} {processes.describe_end(status)} before its end"
        context.gap("script-died", message, trace.site(), "later launches were not seen")
    waiting = round_.spared() | helpers
    processes.kill_descendants(sparing=waiting)
    while waiting := {pid for pid in waiting if not processes.has_ended(pid)}:
        output.forward(0.01)
    processes.kill_descendants()
    output.close()


def _wait_for_script(context: Context, round_: Round, script: int, output: "_Output") -> int | None:
    """Returns its status, or None if it is still running."""
    allowed = context.plan.timeout
    while (elapsed := round_.seconds) < allowed:
        output.forward(0.01)
        pid, status = os.waitpid(script, os.WNOHANG)
        if pid:
            return status
        if round_.is_abandoned and allowed == context.plan.timeout:
            # It may go on for a while on wrong values, to show what else it reads.
            allowed = min(allowed - 1e-3, elapsed + max(_LEAST_GRACE, elapsed))
    return None


def _be_the_script(program: Callable[[], None], output: "_Output", trace: Trace) -> None:
    output.become_writer()
    trace.arm()
    program()


class _Output:
    """Carries what the script prints to the runner, up to a limit."""

    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._reader, self._writer = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._size = 0

    def become_writer(self) -> None:
        for descriptor in (1, 2):
            os.dup2(self._writer, descriptor)
        os.close(self._reader)
        os.close(self._writer)

    def forward(self, patience: float) -> bool:
        if not select.select([self._reader], [], [], patience)[0]:
            return False
        data = os.read(self._reader, 1 << 16)
        if self._size <= _MAX_OUTPUT and not self._round.is_abandoned:
            self._size += len(data)
            cut = "\n[the rest of the script's output is left out]\n" if self._size > _MAX_OUTPUT else ""
            self._context.channel.send(Printed(self._decoder.decode(data) + cut))
        return True

    def close(self) -> None:
        while self.forward(0):
            pass
        os.close(self._reader)
        os.close(self._writer)
