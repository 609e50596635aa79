"""Sees one script through on one device: its time limit, its output, its rounds, and what it leaves behind."""

import codecs
import os
import select
import time

from shmemdoctor.probe import processes
from shmemdoctor.probe.context import Context
from shmemdoctor.probe.rounds import Round
from shmemdoctor.probe.staging import play_script
from shmemdoctor.probe.target_check import check_target
from shmemdoctor.probe.trace import Trace
from shmemdoctor.protocol import Finished, Printed, Restarted

_MAX_ROUNDS = 5
_MAX_OUTPUT = 1 << 20
_LEAST_GRACE = 3.0


def supervise(context: Context) -> None:
    processes.adopt_orphans()
    helpers = set() if context.plan.thoroughness == "capture" else {processes.fork(lambda: check_target(context))}
    wanted: dict[str, str] = {}
    for number in range(1, _MAX_ROUNDS + 1):
        round_ = Round(context.plan.folder, wanted, is_last=number == _MAX_ROUNDS)
        _play(context, round_, helpers)
        if not round_.is_abandoned:
            break
        wanted = round_.wanted_next()
        names = ", ".join(dict.fromkeys(name for origin, name in wanted.items() if origin not in round_.wanted))
        context.channel.send(Restarted(f"it reads what {names} would compute, so that now runs on the CPU"))
    context.channel.send(Finished())


def _play(context: Context, round_: Round, helpers: set[int]) -> None:
    output, trace = _Output(context, round_), Trace(round_.folder, context.sites)
    script = processes.fork(lambda: _be_the_script(context, round_, output, trace))
    status = _wait_for_script(context, round_, script, output)
    if round_.is_abandoned:
        processes.kill_descendants(sparing=helpers)
        output.close()
        return
    if status is None:
        message = f"the script did not finish in {context.plan.timeout:g} s"
        context.gap("timeout", message, trace.interrupt(script), "raise --timeout, or make it do less")
    elif not round_.has_ended:
        message = f"the script {processes.describe_end(status)} before its end"
        context.gap("script-died", message, trace.site(), "later launches were not seen")
    waiting = round_.spared() | helpers
    processes.kill_descendants(sparing=waiting)
    while waiting := {pid for pid in waiting if not processes.has_ended(pid)}:
        output.forward(0.01)
    processes.kill_descendants()
    output.close()


def _wait_for_script(context: Context, round_: Round, script: int, output: "_Output") -> int | None:
    """Its status, or None if it is still running."""
    started, allowed = time.monotonic(), context.plan.timeout
    while (elapsed := time.monotonic() - started - round_.seconds_stopped) < allowed:
        output.forward(0.01)
        pid, status = os.waitpid(script, os.WNOHANG)
        if pid:
            return status
        if round_.is_abandoned and allowed == context.plan.timeout:
            # It may go on for a while on wrong values, to show what else it reads.
            allowed = min(allowed - 1e-3, elapsed + max(_LEAST_GRACE, elapsed))
    return None


def _be_the_script(context: Context, round_: Round, output: "_Output", trace: Trace) -> None:
    output.become_writer()
    trace.arm()
    play_script(context, round_)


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
