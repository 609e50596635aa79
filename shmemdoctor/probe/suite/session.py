"""One worker's pytest, inside the probe. It logs no reports: what it finds travels to the user's pytest as events."""

import os
import sys
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from shmemdoctor.model import SuiteItem
from shmemdoctor.probe.context import Context
from shmemdoctor.probe.recorder import Recorder
from shmemdoctor.probe.script import ADVICE, summary_of
from shmemdoctor.probe.suite.attempts import Attempts
from shmemdoctor.probe.suite.reads import SuiteReads
from shmemdoctor.probe.suite.sharing import Share
from shmemdoctor.probe.virtual_gpu import VirtualGpu
from shmemdoctor.probe.virtual_gpu.state import EXACT
from shmemdoctor.protocol import Collected, Intent, ItemEnded
from shmemdoctor.runtime.pytest_options import WORKER, run_in_one_process

_LONGEST_DETAIL = 4000
_ENDED_WELL = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Session:
    """A pytest plugin."""

    def __init__(
        self,
        context: Context,
        attempts: Attempts,
        share: Share,
        worker: int,
        reads: SuiteReads,
        gpu: VirtualGpu,
        recorder: Recorder,
    ) -> None:
        self.__name__ = WORKER  # under which pytest registers it
        self._context, self._attempts, self._share, self._worker = context, attempts, share, worker
        self._reads, self._gpu, self._recorder = reads, gpu, recorder
        self._errors: list[BaseException] = []

    def run(self) -> None:
        task = self._context.task
        sys.argv = ["pytest", *task.program.arguments]
        sys.path[:0] = [entry for entry in task.spread.path if entry not in sys.path]
        if task.spread.workers > 1:
            os.environ["PYTEST_XDIST_WORKER"] = f"gw{self._worker}"
            os.environ["PYTEST_XDIST_WORKER_COUNT"] = str(task.spread.workers)
        if (code := pytest.main(list(task.program.arguments), plugins=[self])) not in _ENDED_WELL:
            reason = getattr(code, "name", f"status {code}").lower().replace("_", " ")
            self._context.gap("pytest-ended", f"pytest ended early ({reason})", advice="its output says why")
        self._gpu.finish()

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
            self._end(collector.nodeid, None, [report])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._context.channel.send(Collected(tuple(item.nodeid for item in session.items)))
        mine = self._claimed(session.items)
        following = next(mine, None)
        while current := following:
            # pytest must know the next test, to tear down only what that does not share.
            following, (key, item) = next(mine, None), current
            if self._share.start(key):
                self._context.scope.test = item.nodeid
                self._attempts.begin(item.nodeid)
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following and following[1])
        self._context.scope.test = None
        self._attempts.begin(None)
        return True

    def _claimed(self, items: list[pytest.Item]) -> Iterator[tuple[str, pytest.Item]]:
        seen: Counter[str] = Counter()
        for item in items:
            seen[item.nodeid] += 1
            key = f"{item.nodeid} {seen[item.nodeid]}"
            if self._share.claim(_group_of(item, self._context.task.spread.dist) or key, self._worker):
                yield key, item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        reports = self._attempt(item, nextitem)
        while self._attempts.is_abandoned:
            self._attempts.repeat()
            reports = self._attempt(item, nextitem)
        for error in self._errors[:1]:
            self._context.gap(
                "test-stopped",
                f"the test stopped early with {summary_of(error)}",
                self._context.sites.of_error(error),
                ADVICE,
            )
        for index in () if self._errors else self._recorder.refused:  # the test expected the overflow
            self._context.channel.send(Intent(index, tentative=True, survived=True))
        self._gpu.finish()
        line = item.location[1]
        self._end(item.nodeid, self._context.sites.show(str(item.path), (line or 0) + 1), reports)
        self._errors.clear()  # their tracebacks hold the test's tensors
        return True

    def _attempt(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        self._gpu.renew()
        self._reads.made_up, self._recorder.refused, self._errors = EXACT, [], []
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        failed_a_check = any(isinstance(error, (AssertionError, pytest.fail.Exception)) for error in self._errors)
        if failed_a_check and self._reads.made_up and not self._attempts.is_abandoned:
            self._reads.compute_next_round(self._reads.made_up)  # the answer was not the one that it wanted
        return reports

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        report = (yield).get_result()  # by now, the errors of unittest's cases are in `call` too
        skips = (pytest.skip.Exception, pytest.xfail.Exception)
        if (
            call.excinfo
            and not isinstance(call.excinfo.value, skips)
            and (report.failed or hasattr(report, "wasxfail"))
        ):
            self._errors.append(call.excinfo.value)

    def _end(self, test: str, site: str | None, reports: list[Any]) -> None:
        item = SuiteItem(test, "finished", site)
        if self._errors or (site is None and reports[0].failed):
            detail = "\n".join(report.longreprtext for report in reports if not report.passed)
            item = SuiteItem(test, "stopped", site, detail[-_LONGEST_DETAIL:])
        elif skipped := next((report for report in reports if report.skipped), None):
            reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else getattr(skipped, "wasxfail", "")
            item = SuiteItem(test, "skipped", site, reason.removeprefix("Skipped: ")[:_LONGEST_DETAIL])
        self._context.channel.send(ItemEnded(item))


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
    """What the tests that must share a worker have in common."""
    if dist == "loadfile":
        return item.nodeid.partition("::")[0]
    if dist == "loadscope":
        return item.nodeid.partition("[")[0].rpartition("::")[0]
    marks = item.iter_markers("xdist_group") if dist == "loadgroup" else ()
    return " ".join(sorted(str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks))
