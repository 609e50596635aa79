"""Sees one program through on one device: its rounds, its time limit, its output, and what it leaves behind."""

import codecs
import contextlib
import functools
import os
import select
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.languages.interface import Language
from shmemdoctor.model import Notice
from shmemdoctor.probe import census
from shmemdoctor.probe.containment import start_contained
from shmemdoctor.probe.setup import run_command, run_script, run_suite
from shmemdoctor.program.rounds import MAX_ROUNDS, Firsts, Round, SuiteRound
from shmemdoctor.program.script import Trace
from shmemdoctor.protocol import Channel, Ending, Finished, Noticed, Plan, Printed, Restarted, Stopped, TargetSupported
from shmemdoctor.sandbox.process_calls import ask_to_stop
from shmemdoctor.source.sites import Sites
from shmemdoctor.system import debug, processes
from shmemdoctor.system.digests import digest
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.processes import pause_after
from shmemdoctor.virtual_gpu import answer_for_device

_MAX_OUTPUT = 1 << 20
_CENSUS_SECONDS = 0.25
_SECONDS_TO_CLEAN_UP = 3.0
_MOST_NAMES = 3


@dataclass
class _Helpers:
    """Holds the processes that are the probe's own. They may outlast the round that they serve."""

    examiners: set[int] = field(default_factory=set)
    sandboxes: set[int] = field(default_factory=set)
    """Each ends with the last process that was started in it."""

    @property
    def all(self) -> set[int]:
        return self.examiners | self.sandboxes

    def see_out(self) -> None:
        _wait_for(self.examiners)
        processes.kill_descendants(sparing=lambda: self.sandboxes)
        _wait_for(self.sandboxes)


def _wait_for(pids: set[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def supervise(plan: Plan, index: int, languages: Mapping[str, Language]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    processes.end_with_parent()
    task = plan.tasks[index]
    if task.program.folder:
        os.chdir(task.program.folder)
    root = os.path.dirname(task.program.target) if task.program.kind == "case" else os.getcwd()
    context = Context(plan, task, Channel(plan.folder, index), Sites(root), languages)
    processes.adopt_orphans()
    helpers = _Helpers(_start_target_check(context))
    if task.program.kind == "suite":
        _supervise_suite(context, helpers)
    else:
        _supervise_script(context, helpers)
        if task.diagnoses:
            plan.end_file(os.getpid()).touch()
        helpers.see_out()
    context.channel.send(Finished())


def _start_target_check(context: Context) -> set[int]:
    """Checks in a fork that each compiler supports the device, since an early stop gives numbers even if it does not.

    Returns that fork, unless another run of this probe has passed the check.
    """
    passed = Path(context.plan.folder, f"target-{digest(repr((context.device, context.task.host)))}")

    def check() -> None:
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
            context.channel.send(TargetSupported())

    if passed.exists():
        context.channel.send(TargetSupported())
        return set()
    return set() if context.options.only_captures else {processes.fork(check)}


def _obstacle(language: Language, context: Context) -> str:
    try:
        kernel = language.trivial_kernel(context.capture_options(context.plan.folder))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    measurer = Measurer(context.plan, context.channel)
    with contextlib.closing(measurer.pool):
        problem = measurer.measure_one(kernel, "binary").problem if kernel else None
    return problem.message if problem and problem.is_final else ""


def _supervise_script(context: Context, helpers: _Helpers) -> None:
    wanted: dict[str, str] = {}
    owed: dict[str, str] = {}
    run = run_command if context.task.program.kind == "command" else run_script
    why = ""
    for number in range(1, MAX_ROUNDS + 1):
        debug.log("start", f"round {number} of {context.task.name}{why}")
        round_ = Round(context.plan.folder, wanted, is_last=number == MAX_ROUNDS)
        context.scope.is_superseded = functools.partial(_is_superseded, round_)
        ending = _Watch(context, round_, helpers).see_through(functools.partial(run, context, round_))
        if ending != "abandoned":
            break
        wanted, owed = round_.wanted_next(), owed | round_.owed()
        names = list(dict.fromkeys(name for origin, name in wanted.items() if origin not in round_.wanted))
        shown = ", ".join(names[:_MOST_NAMES])
        if len(names) > _MOST_NAMES:
            shown += f" and {len(names) - _MOST_NAMES} more"
        reason = f"it reads what {shown} would compute, so that now runs on the CPU"
        context.channel.send(Restarted(reason, round_.folder.name))
        why = f", since {reason}"
    skipped = ", ".join(name for key, name in owed.items() if key not in round_.launched())
    if skipped and (round_.has_ended or ending == "quiet"):
        message = f"the script depends on a value from {skipped}, but did not launch that when it was started again"
        context.gap("uncomputed-value", message, advice="keep it from reusing what an earlier start has left for real")


def _is_superseded(round_: Round) -> bool:
    return round_.is_abandoned and round_.is_stopping()


def _supervise_suite(context: Context, helpers: _Helpers) -> None:
    firsts = Firsts(Path(tempfile.mkdtemp(dir=context.plan.folder)))
    workers = [
        processes.fork(functools.partial(_supervise_worker, context, firsts, number))
        for number in range(context.task.spread.workers)
    ]
    for pid in (*workers, *helpers.examiners):
        if os.waitpid(pid, 0)[1] and pid in workers:
            context.gap("tool-fault", "a process that runs the tests ended early")


def _supervise_worker(context: Context, firsts: Firsts, number: int) -> None:
    """After a test that crashes or hangs, a new process goes on with the rest.

    A new one also repeats a test that has changed files while it went on wrong values, since it has a fresh layer.
    """
    processes.end_with_parent()
    processes.adopt_orphans()
    repeat, why, helpers = None, "", _Helpers()
    while True:
        debug.log("start", f"worker {number} of {context.task.name}{why}")
        round_ = SuiteRound(context.plan.folder, firsts)
        run = functools.partial(run_suite, context, round_, number, repeat)
        ending = _Watch(context, round_, helpers).see_through(run)
        repeat = round_.take_repeat()
        if ending == "interrupted" or not (repeat or (round_.running and not round_.has_ended)):
            helpers.see_out()
            return
        why = ", again, to repeat a test" if repeat else ", again, after a test that crashed or hung"


class _Watch:
    """Follows one round of a program."""

    def __init__(self, context: Context, round_: Round, helpers: _Helpers) -> None:
        self._context, self._round, self._helpers = context, round_, helpers
        self._output = _Output(context, round_)
        self._status: int | None = None
        self._started = time.monotonic()

    def see_through(self, program: Callable[[], None]) -> Ending:
        def start() -> None:
            self._output.become_writer()
            try:
                program()
            except BaseException:
                if not self._round.is_stopping():  # the signal to stop may arrive in this tool's own code
                    raise

        self._pid, sandbox = start_contained(self._context, self._round, start)
        self._helpers.sandboxes |= sandbox
        self._census = census.Census(self._context, self._round, self._helpers.all)
        self._clusters = census.Clusters(self._context, self._round, self._census.living)
        ending = self._wait()
        if ending not in ("abandoned", "interrupted"):
            self._report(ending)
        if self._round.is_abandoned and ending != "interrupted":
            ending = "abandoned"
        self._let_clean_up()
        # An abandoned round's examiners finish too, since the next round may not make the same launches.
        processes.kill_descendants(sparing=lambda: self._round.spared() | self._helpers.all)
        self._helpers.examiners |= self._round.spared()
        self._round.end_turn()
        self._output.close()
        self._context.channel.send(Stopped(ending))
        return ending

    def _let_clean_up(self) -> None:
        self._round.begin_stop()
        ask_to_stop(self._census.living)
        asked = time.monotonic()
        while self._census.living() and time.monotonic() < asked + _SECONDS_TO_CLEAN_UP:
            self._output.forward(pause_after(asked))

    def _wait(self) -> Ending:
        options, round_ = self._context.options, self._round
        census_due, grace = time.monotonic() + _CENSUS_SECONDS, None
        while not self._context.plan.stop_file.exists():
            self._output.forward(pause_after(self._started))
            round_.tick()
            if self._reap() or time.monotonic() > census_due:
                self._context.scope.test = round_.running
                census_due = time.monotonic() + _CENSUS_SECONDS
                self._census.take()
                if self._clusters.report_new() and options.sandbox and not options.allow_network:
                    return "ended"  # the sandbox refuses the connection, and Ray would try again for minutes
            if round_.is_abandoned:
                grace = grace or min(options.timeout, round_.end_of_grace())
                if self._status is not None or round_.seconds > grace:
                    return "abandoned"
            elif self._status is not None and (self._status or round_.has_death or self._census.is_idle):
                return "ended"
            elif options.until_quiet and round_.quiet_seconds > options.until_quiet:
                return "quiet"
            elif round_.seconds > options.timeout:
                return "timeout"
        return "interrupted"

    def _reap(self) -> bool:
        """Returns whether the program's first process has just ended. Its orphans end here too."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == self._pid:
                    self._status = status
                    self._census.note_activity()
                    return True
        return False

    def _report(self, ending: Ending) -> None:
        context, round_, kind = self._context, self._round, self._context.task.program.kind
        context.scope.test = round_.running
        trace = Trace(round_.folder, context.sites, self._pid)
        who = "the test" if round_.running else {"suite": "pytest", "command": "the command"}.get(kind, "the script")
        was_replaced = self._pid in round_.ended_on_purpose()
        census.report_children(context, round_)
        self._clusters.report_new()
        census.report_questions(context, round_)
        if ending == "timeout":
            site = self._census.busiest_site() if was_replaced or self._status is not None else trace.interrupt()
            advice = "raise --timeout, or " + ("make it do less" if kind == "suite" else "use --until-quiet")
            context.gap("timeout", f"{who} did not finish in {context.options.timeout:g} s", site, advice)
        elif self._status is None:
            pass
        elif round_.has_ended or (was_replaced and not self._status):
            round_.mark_ended()
            if ending == "ended" and not round_.has_death:
                self._census.report_leftovers()
        elif round_.note_death() or not was_replaced:
            message = f"{who} {processes.describe_end(self._status)}{'' if was_replaced else ' before its end'}"
            context.gap("script-died", message, None if was_replaced else trace.site(), "later launches were not seen")


class _Output:
    """Sends on what a program prints, up to a limit."""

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
