"""Runs one worker's pytest inside the probe, and decides which tests it runs in which process.

Runs each test, and says how it ended. It logs no reports: what it finds travels to the user's pytest as events.

Lets a test's checks pass on values that were never computed, so that it goes on to its other launches.
"""

import contextlib
import functools
import math
import os
import sys
import unittest
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

import numpy as np
import pytest
import torch
from _pytest.runner import runtestprotocol

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.checks import Check, check_here
from shmemdoctor.made_up.flow import Reading, Use
from shmemdoctor.model import SuiteItem
from shmemdoctor.probe.census import report_children
from shmemdoctor.probe.suite_rounds import AttemptAbandoned, Attempts, Repeat, Share
from shmemdoctor.program.recorder import Recorder
from shmemdoctor.program.rounds import Round
from shmemdoctor.program.script import ADVICE, summary_of
from shmemdoctor.protocol import Collected, ItemEnded
from shmemdoctor.source.catching import is_caught
from shmemdoctor.system import processes
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.starting import WORKER, run_in_one_process
from shmemdoctor.tensors.marks import EXACT, Origins
from shmemdoctor.virtual_gpu import VirtualGpu
from shmemdoctor.virtual_gpu.reads import Reads

_ENDED_WELL = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Session:
    """This pytest plugin sets the worker's options and takes over its loop."""

    def __init__(self, context: Context, attempts: Attempts, share: Share, worker: int, repeat: Repeat | None) -> None:
        self.__name__ = WORKER  # under which pytest registers it
        self._context, self._attempts, self._share, self._worker = context, attempts, share, worker
        self._first_repeat = repeat

    def run(self, observer: object) -> None:
        task = self._context.task
        sys.argv = ["pytest", *task.program.arguments]
        sys.path[:0] = [entry for entry in task.spread.path if entry not in sys.path]
        if task.spread.workers > 1:
            os.environ["PYTEST_XDIST_WORKER"] = f"gw{self._worker}"
            os.environ["PYTEST_XDIST_WORKER_COUNT"] = str(task.spread.workers)
            os.environ["PYTEST_XDIST_TESTRUNUID"] = self._share.folder.name
        if (code := pytest.main(list(task.program.arguments), plugins=[self, observer])) not in _ENDED_WELL:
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
            basetemp=str(self._share.folder / f"gw{self._worker}"),
        )
        yield

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._context.task.spread.workers > 1:
            session.config.pluginmanager.register(_XdistFixtures(f"gw{self._worker}", self._share.folder.name))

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
            self._attempts.begin(None)
            status = os.waitpid(processes.fork(functools.partial(self._run_tests, session, repeat)), 0)[1]
            repeat, context.scope.test = self._attempts.take_repeat(), self._attempts.running
            if not repeat and (status or context.scope.test):
                who = "the test" if context.scope.test else "pytest"
                context.gap("script-died", f"{who} {processes.describe_end(status)} before its end", advice=ADVICE)
            if context.scope.test is None or (repeat and repeat.needs_fresh_layer):
                return True

    def _run_tests(self, session: pytest.Session, repeat: Repeat | None) -> None:
        self._context.scope.pid = os.getpid()
        mine = self._claimed(session.items)
        following = next(mine, None)
        while current := following:
            # pytest must know the next test, to tear down only what that does not share.
            following, (key, item) = next(mine, None), current
            is_repeated = repeat is not None and repeat.key == key
            if not (is_repeated or self._share.start(key)):
                continue
            self._context.scope.test = item.nodeid
            self._context.scope.said.clear()
            self._attempts.begin(item.nodeid, repeat if is_repeated else None)
            try:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following and following[1])
            except KeyboardInterrupt:
                if not self._attempts.is_stopping():
                    raise
            if self._attempts.is_abandoned and not self._attempts.is_stopping():
                self._attempts.ask_for_repeat(key)
            if self._attempts.is_abandoned or self._attempts.is_stopping():
                session._setupstate.teardown_exact(None)
                return
        self._attempts.begin(None)

    def _claimed(self, items: list[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
        seen: Counter[str] = Counter()
        for item in items:
            seen[item.nodeid] += 1
            key = f"{item.nodeid} {seen[item.nodeid]}"
            if self._share.claim(_group_of(item, self._context.task.spread.dist) or key, self._worker):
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


_NUMPY_ASSERTS = ("allclose", "array_equal", "almost_equal", "array_almost_equal", "array_less")


class SuiteReads(Reads):
    def __init__(self, context: Context, round_: Round) -> None:
        super().__init__(context, round_)
        self.made_up = EXACT
        """These origins lie behind the last answer that was given to a check."""

    def install(self, patches: Monkeypatches) -> None:
        super().install(patches)
        asserts = [(torch.testing, "assert_close"), (torch.testing, "assert_allclose")]
        asserts += [one for language in self._context.languages.values() for one in language.asserts]
        for home, name in (*asserts, *((np.testing, f"assert_{kind}") for kind in _NUMPY_ASSERTS)):
            if hasattr(home, name):
                self._wrap(patches, home, name, self._assert)
        for home, name in ((np, "allclose"), (np, "array_equal"), (math, "isclose")):
            self._wrap(patches, home, name, self._compare)

    def _wrap(self, patches: Monkeypatches, home: Any, name: str, instead: Callable[..., Any]) -> None:
        original = getattr(home, name)
        patches.wrap(home, name, instead)
        getattr(home, name).__module__ = original.__module__

    @property
    def _is_the_test(self) -> bool:
        """An examiner is a fork of the test, and its comparisons must be real."""
        return self._context.in_script

    def _check(self, *, sizing: bool = False) -> Check | None:
        return self.analysed(lambda: check_here(sizing=sizing), None)

    def _is_caught(self) -> bool:
        return self.analysed(is_caught, True)

    def _assert(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_the_test or self._is_caught():
            original(*args, **kwargs)

    def _compare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        check = self._check() if self.made_up and self._is_the_test else None
        return check.passes_with if check and check.passes_with is not None else original(*args, **kwargs)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        if not self._is_the_test:
            return super()._follow(frame, value, origins, how)
        check = self._check(sizing=how == "__index__")
        is_traceable = self._traced(value, origins, how) is not None
        use = (
            "shown"
            if check
            else self._use(
                frame, Reading(how, value, not self._is_caught() and how != "__bool__"), origins, is_traced=is_traceable
            )
        )
        self._settle(use, origins)
        if use == "decides" or (not check and how == "__bool__"):
            return value
        self.made_up = origins
        if isinstance(value, bool):
            known = check.passes_with if check else None
            return known if known is not None else value or how in ("allclose", "equal")
        if how == "item" or how in ("__int__", "__float__"):
            value = type(value)(0)  # what is read for a check is mostly an error, or a count of errors
        return self._traced(value, origins, how) if is_traceable else value

    def compared(self, result: Any, origins: Origins, how: str) -> Any:
        if not (self._is_the_test and (check := self._check(sizing=not isinstance(result, bool)))):
            return super().compared(result, origins, how)
        self.made_up = origins
        return check.passes_with if isinstance(result, bool) and check.passes_with is not None else result

    def _use(self, frame: FrameType, reading: Reading, origins: Origins, *, is_traced: bool = False) -> Use:
        if reading.how in ("__repr__", "__str__", "__format__") and self._check():
            return "shown"
        return super()._use(frame, reading, origins, is_traced=is_traced)

    def size_by(self, origins: Origins) -> None:
        if self._is_the_test and self._check(sizing=True):
            self.made_up = origins
        else:
            self.decide(origins)


_LONGEST_DETAIL = 4000


class Observer:
    """This pytest plugin runs each test in place of pytest's own protocol."""

    def __init__(
        self, context: Context, attempts: Attempts, reads: SuiteReads, gpu: VirtualGpu, recorder: Recorder
    ) -> None:
        self._context, self._attempts = context, attempts
        self._reads, self._gpu, self._recorder = reads, gpu, recorder
        self._errors: list[BaseException] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._attempts.start_clock()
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
            with contextlib.suppress(AttemptAbandoned):
                self._reads.compute_next_round(self._reads.made_up)  # the answer was not the one that it wanted
        if self._attempts.is_abandoned:
            return True
        report_children(context, self._attempts)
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
