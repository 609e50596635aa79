"""Runs one worker's pytest inside the probe: which tests it runs in which process, and how each of them ends.

It logs no reports: what it finds travels to the user's pytest as events.
"""

import contextlib
import functools
import os
import sys
import unittest
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from shmemdoctor.examination.context import Context
from shmemdoctor.model import SuiteItem
from shmemdoctor.probe.census import report_children
from shmemdoctor.probe.suite_reads import SuiteReads
from shmemdoctor.program.recorder import Recorder
from shmemdoctor.program.rounds import GraceEnded, Repeat, SuiteRound
from shmemdoctor.program.script import ADVICE, summary_of
from shmemdoctor.protocol import Collected, ItemEnded
from shmemdoctor.system import processes
from shmemdoctor.system.starting import WORKER, run_in_one_process
from shmemdoctor.tensors.marks import EXACT
from shmemdoctor.virtual_gpu import VirtualGpu

_ENDED_WELL = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_LONGEST_DETAIL = 4000


class Session:
    """This pytest plugin sets the worker's options and takes over its loop."""

    def __init__(self, context: Context, round_: SuiteRound, worker: int, repeat: Repeat | None) -> None:
        self.__name__ = WORKER  # under which pytest registers it
        self._context, self._round, self._worker = context, round_, worker
        self._firsts = round_.firsts  # all the workers of the suite have the same
        self._first_repeat = repeat

    def run(self, observer: "Observer") -> None:
        task = self._context.task
        sys.argv = ["pytest", *task.program.arguments]
        sys.path[:0] = [entry for entry in task.spread.path if entry not in sys.path]
        if task.spread.workers > 1:
            os.environ["PYTEST_XDIST_WORKER"] = f"gw{self._worker}"
            os.environ["PYTEST_XDIST_WORKER_COUNT"] = str(task.spread.workers)
            os.environ["PYTEST_XDIST_TESTRUNUID"] = self._firsts.folder.name
        # pytest reads a test module by itself to rewrite its asserts, and would miss the patched copy.
        has_patched_test = task.rerun.overlay and any(Path(task.rerun.overlay).rglob("*test*.py"))
        arguments = [*(["--assert=plain"] if has_patched_test else []), *task.program.arguments]
        code = pytest.main(arguments, plugins=[self, observer])
        if code not in _ENDED_WELL:
            reason = getattr(code, "name", f"status {code}").lower().replace("_", " ")
            self._context.gap("pytest-ended", f"pytest ended early ({reason})", advice="its output says why")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        run_in_one_process(config)
        vars(config.option).update(
            xmlpath=None,
            htmlpath=None,
            no_header=True,
            no_summary=True,
            verbose=-2,
            log_cli_level=None,
            basetemp=str(self._firsts.folder / f"gw{self._worker}"),
        )
        yield

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._context.task.spread.workers > 1:
            session.config.pluginmanager.register(_XdistFixtures(f"gw{self._worker}", self._firsts.folder.name))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """pytest-timeout would count the waits for the compiler. The supervisor keeps the time instead."""
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """The tests run in a fork. A repeat gets a fresh one, where no fixture or cache holds a made-up value."""
        context, repeat = self._context, self._first_repeat
        context.channel.send(Collected(tuple(item.nodeid for item in session.items)))
        while True:
            self._round.begin(None)
            status = os.waitpid(processes.fork(functools.partial(self._run_tests, session, repeat)), 0)[1]
            repeat, context.scope.test = self._round.take_repeat(), self._round.running
            if not repeat and (status or context.scope.test):
                who = "the test" if context.scope.test else "pytest"
                context.gap("script-died", f"{who} {processes.describe_end(status)} before its end", advice=ADVICE)
            if context.scope.test is None or (repeat and repeat.needs_fresh_layer):
                return True

    def _run_tests(self, session: pytest.Session, repeat: Repeat | None) -> None:
        self._context.scope.pid = os.getpid()
        mine = self._claimed(session.items)
        following = next(mine, None)
        while following:
            key, item = following
            # pytest must know the next test, to tear down only what that does not share.
            following = next(mine, None)
            is_repeated = repeat is not None and repeat.key == key
            _, is_new = self._firsts.offer("started", key, "yes")
            if not (is_new or is_repeated):  # a process that has since died has started it
                continue
            self._context.scope.test = item.nodeid
            self._context.scope.said.clear()
            self._round.begin(item.nodeid, repeat if is_repeated else None)
            try:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following and following[1])
            except KeyboardInterrupt:
                if not self._round.is_stopping():
                    raise
            if self._round.is_abandoned and not self._round.is_stopping():
                self._round.ask_for_repeat(key)
            if self._round.is_abandoned or self._round.is_stopping():
                session._setupstate.teardown_exact(None)
                return
        self._round.begin(None)

    def _claimed(self, items: list[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
        """Yields this worker's tests, each with a key. The first worker to ask for a group gets it, for good."""
        seen: Counter[str] = Counter()
        for item in items:
            seen[item.nodeid] += 1
            key = f"{item.nodeid} {seen[item.nodeid]}"
            group = _group_of(item, self._context.task.spread.dist) or key
            owner, _ = self._firsts.offer("group", group, str(self._worker))
            if owner == str(self._worker):
                yield key, item


class _XdistFixtures:
    def __init__(self, worker: str, run: str) -> None:
        self._worker, self._run = worker, run

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return self._worker

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return self._run


def _group_of(item: pytest.Item, dist: str) -> str | None:
    """Returns what the tests that must share a worker have in common."""
    if dist == "loadfile":
        return item.nodeid.partition("::")[0]
    if dist == "loadscope":
        return item.nodeid.partition("[")[0].rpartition("::")[0]
    marks = item.iter_markers("xdist_group") if dist == "loadgroup" else ()
    return " ".join(sorted(str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks))


class Observer:
    """This pytest plugin runs each test in place of pytest's own protocol."""

    def __init__(
        self, context: Context, round_: SuiteRound, reads: SuiteReads, gpu: VirtualGpu, recorder: Recorder
    ) -> None:
        self._context, self._round = context, round_
        self._reads, self._gpu, self._recorder = reads, gpu, recorder
        self._errors: list[BaseException] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._round.start_clock()
        report = (yield).get_result()
        if report.failed:
            lines = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._context.scope.test = collector.nodeid
            self._context.gap("test-stopped", f"it could not be collected: {(lines or ['an error'])[-1][:500]}")
            self._context.scope.test = None
        if not report.passed:
            self._end(collector.nodeid, None, [report], has_stopped=report.failed)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        context = self._context
        self._gpu.renew()
        self._reads.made_up, self._recorder.launches = EXACT, 0
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        errors, self._errors = self._errors, []
        if self._reads.made_up and any(isinstance(error, (AssertionError, pytest.fail.Exception)) for error in errors):
            with contextlib.suppress(GraceEnded):
                self._reads.compute_next_round(self._reads.made_up)  # the answer was not the one that it wanted
        if self._round.is_abandoned:
            return True
        report_children(context, self._round)
        # What could not be run here, such as a child process, is mostly also why the test stopped.
        if errors and not any(said.kind == "gap" for said in context.scope.said):
            message = f"the test stopped early with {summary_of(errors[0])}"
            context.gap("test-stopped", message, context.sites.of_error(errors[0]), ADVICE)
        site = context.sites.show(str(item.path), (item.location[1] or 0) + 1)
        self._end(item.nodeid, site, reports, has_stopped=bool(errors))
        return True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()  # by now, the errors of unittest's cases are in `call` too
        if call.excinfo and (report.failed or self._gives_up(call.excinfo.value, report)):
            self._errors.append(call.excinfo.value)
        self._recorder.launches = 0

    def _gives_up(self, error: BaseException, report: pytest.TestReport) -> bool:
        """A test that skips after a launch, or on an error, might have gone on with a real GPU."""
        if hasattr(report, "wasxfail"):
            return report.when != "setup" or not isinstance(error, pytest.xfail.Exception)  # as `run=False` raises it
        has_cause = not isinstance(error.__context__, (type(None), ImportError, unittest.SkipTest))
        return has_cause or (report.when == "call" and self._recorder.launches > 0)

    def _end(self, test: str, site: str | None, reports: list[Any], *, has_stopped: bool) -> None:
        item = SuiteItem(test, "finished", site)
        if has_stopped:
            detail = "\n".join(report.longreprtext for report in reports if not report.passed)
            item = SuiteItem(test, "stopped", site, detail[-_LONGEST_DETAIL:])
        elif skipped := next((report for report in reports if report.skipped), None):
            reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else getattr(skipped, "wasxfail", "")
            item = SuiteItem(test, "skipped", site, reason.removeprefix("Skipped: ")[:_LONGEST_DETAIL])
        self._context.channel.send(ItemEnded(item))
