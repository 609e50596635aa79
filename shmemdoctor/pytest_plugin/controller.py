"""Runs in the user's pytest, and imports none of their code. The probe runs the suite, and this reports it.

Each test gets one result over all devices. None is called "passed", since no result was compared.
"""

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from shmemdoctor.api import check_suite
from shmemdoctor.checking import machine
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import Interrupted
from shmemdoctor.cli.output import (
    Destination,
    Interrupts,
    exit_of_check,
    files_named,
    files_read_by,
    require_sound_outputs,
    saved_fixes,
    terminal_view,
)
from shmemdoctor.errors import ShmemdoctorError, UsageError, require_linux
from shmemdoctor.flags import flags_of, given_flags
from shmemdoctor.model import Report
from shmemdoctor.model.launch import grouped
from shmemdoctor.project.settings import chosen_settings
from shmemdoctor.protocol import Spread
from shmemdoctor.report import FORMATS, render, words
from shmemdoctor.report.summaries import ItemOutcome, outcomes_of
from shmemdoctor.store.paths import installed_root
from shmemdoctor.system.starting import run_in_one_process

STATUSES: dict[str, tuple[str, str, Any]] = {
    "fits": ("fit", ".", ("FITS", {"green": True})),
    "excused": ("excused", "k", ("EXCUSED", {"yellow": True})),
    "no_launch": ("without a launch", "-", ("NO LAUNCH", {})),
    "incomplete": ("incomplete", "?", ("INCOMPLETE", {"yellow": True})),
}
_WORST_FIRST = ("fails", "incomplete", "excused", "fits", "no_launch", "skipped")
_FLAGS_OF_CHECK = r"(?<!\S)--(?=(quick|confirm|format|write-(baseline|fixes|patch)|retile|no-config|no-sandbox)\b)"
_SECONDS_BETWEEN_NEWS = 15
_OUTPUT_KEPT = 1 << 13


def _reports_of(report: Report, root: Path) -> list[list[pytest.TestReport]]:
    outcomes = (outcome for run in report.runs for outcome in outcomes_of(run))
    return [_phases(group, root) for group in grouped(outcomes, lambda outcome: outcome.item.id)]


def _phases(outcomes: list[ItemOutcome], root: Path) -> list[pytest.TestReport]:
    item, status = outcomes[0].item, min((outcome.status for outcome in outcomes), key=_WORST_FIRST.index)
    file, _, line = (item.site or f"{root / item.id.partition('::')[0]}:1").rpartition(":")
    location = (os.path.relpath(file, root), int(line) - 1, item.id.partition("::")[2].replace("::", "."))

    def phase(when: Any, outcome: Any = "passed", text: Any = None) -> pytest.TestReport:
        scope = [("shmemdoctor", f"{status}; only resources were checked")]
        return pytest.TestReport(item.id, location, {}, outcome, text, when, user_properties=scope, shmem_status=status)

    if status in ("skipped", "no_launch"):  # for other tools, a test that showed nothing is no pass
        reason = outcomes[0].item.detail if status == "skipped" else "it launches no Triton kernel"
        call = phase("call", "skipped", (os.path.abspath(file), int(line), f"Skipped: {words.printable(reason)}"))
    elif status in ("fails", "incomplete"):
        reasons = dict.fromkeys(
            reason for outcome in outcomes if outcome.status in ("fails", "incomplete") for reason in outcome.reasons
        )
        call = phase("call", "failed", words.printable("\n".join(reasons)))
    else:
        call = phase("call")
    return [phase("setup"), call, phase("teardown")]


def take_over(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """A conftest.py may need a GPU as it is imported. So only the probe loads it, and knows its flags."""
    unknown = parser.parse_known_and_unknown_args(args)[1]
    args[:] = ["--noconftest", *(argument for argument in args if argument not in unknown)]
    config.known_args_namespace.noconftest = True
    for plugin in filter(_is_the_projects, config.pluginmanager.get_plugins()):
        config.pluginmanager.unregister(plugin)
    config.pluginmanager.register(Controller(), "shmemdoctor-controller")


def _is_the_projects(plugin: object) -> bool:
    """Such a plugin, as from `-p`, is like a conftest.py. Its hooks must only run in the sandbox."""
    if not isinstance(plugin, ModuleType) or plugin.__name__.partition(".")[0] in ("_pytest", "shmemdoctor"):
        return False
    return installed_root(Path(plugin.__file__ or "")) is None


class Controller(Progress):
    def __init__(self) -> None:
        self._report: Report | None = None
        self._output = self._saved = ""
        self._last_news = time.monotonic()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        self._config = config
        self._asked_workers = getattr(config.option, "numprocesses", None)
        self._dist = str(getattr(config.option, "dist", "load"))
        run_in_one_process(config)
        vars(config.option).update(cacheclear=False, log_file=os.devnull)  # this process is outside the sandbox
        config._warn_or_fail_if_strict = lambda _: None  # type: ignore[assignment]  # keys that a conftest.py adds
        yield

    def pytest_sessionstart(self) -> None:
        option = self._config.option
        with _as_usage_error():
            if getattr(option, "usepdb", False) or getattr(option, "trace", False):
                raise UsageError("the tests run in other processes, so --pdb and --trace cannot reach them")
            require_linux()
            parsed = {flag.keyword: getattr(option, f"shmem_{flag.keyword}") for flag in flags_of("pytest")}
            flags = given_flags("pytest", parsed)
            format_name, output = flags.pop("format_name") or "text", flags.pop("output", None)
            settings = self._settings = chosen_settings("--shmem-", **flags)
            path = Path(output) if output else None
            self._destination = Destination(format_name, path, FORMATS, verbose=settings.verbose)
            named = [self._config.inipath, *files_named(self._words_for_pytest())]
            if settings.retile and not settings.write_fixes:
                raise UsageError("--retile chooses what --write-fixes writes: add that")
            require_sound_outputs(settings, named)
            written = (settings.write_baseline, settings.write_fixes, settings.write_patch)
            self._destination.spare(*files_read_by(settings), *written, *named)
        if hasattr(self._config, "cache"):  # or --lf would take these outcomes for real ones
            vars(self._config.cache)["set"] = lambda *_: None

    def _words_for_pytest(self) -> list[str]:
        """Returns the words of the command that are not this plugin's flags, nor their values."""
        given = [os.fspath(word) for word in self._config.invocation_params.args]
        own = ("--shmem-output", "--shmem-write-baseline", "--shmem-write-fixes", "--shmem-write-patch")
        pairs = itertools.pairwise(["", *given])
        return [word for before, word in pairs if before not in own and not word.startswith(own)]

    def pytest_report_header(self) -> str:
        return "shmemdoctor: the tests run on a virtual GPU, to see whether their kernels can launch"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.items = []
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = self._config
        spread = Spread(self._workers(), self._dist, tuple(os.path.abspath(entry) for entry in sys.path))
        arguments = list(map(os.fspath, config.invocation_params.args))
        with _as_usage_error(), Interrupts():
            try:
                self._report = check_suite(self._settings, arguments, spread, self)
            except Interrupted as interrupt:
                self._report = interrupt.report
                raise
            if path := self._settings.write_fixes:
                self._saved = saved_fixes(self._report, path, retile=self._settings.retiles, prefix="--shmem-")
        tests = _reports_of(self._report, config.rootpath)
        session.testscollected = len(tests)
        for reports in tests:
            where = {"nodeid": reports[0].nodeid, "location": reports[0].location}
            config.hook.pytest_runtest_logstart(**where)
            for report in reports:
                config.hook.pytest_runtest_logreport(report=report)
            config.hook.pytest_runtest_logfinish(**where)
        return True

    def _workers(self) -> int:
        asked = self._asked_workers
        if isinstance(asked, str):  # auto or logical
            chosen = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
            asked = int(chosen) if chosen.isdigit() else machine.usable_jobs(None)
        return max(1, min(asked or 1, getattr(self._config.option, "maxprocesses", None) or sys.maxsize))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, Any] | None:
        return STATUSES.get(getattr(report, "shmem_status", "")) if report.when == "call" else None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report = self._report
        if not report:
            return
        if _pytest_ended(report):
            terminalreporter.section("pytest on the virtual GPU")
            terminalreporter.write_line(words.printable(self._output.strip()))
        view = replace(terminal_view(self._settings.verbose), color=self._config.get_terminal_writer().hasmarkup)
        terminalreporter.section("shmemdoctor")
        terminalreporter.write(render(report, "text", view))
        if self._saved:
            terminalreporter.write_line(self._saved)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, None]:
        report = self._report
        if report and session.exitstatus != pytest.ExitCode.INTERRUPTED:
            session.exitstatus = _status_of(report)
        yield
        option = self._config.option
        if report and (option.shmem_output or self._destination.format != "text"):
            try:
                self._destination.write_report(report)
            except ShmemdoctorError as error:
                self.note(f"error: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def printed(self, run: str, text: str) -> None:
        self._output = (self._output + text)[-_OUTPUT_KEPT:]
        if self._config.option.capture == "no":
            self.note(text.rstrip("\n"))

    def working(self, what: str) -> None:
        if time.monotonic() - self._last_news > _SECONDS_BETWEEN_NEWS:
            self._last_news = time.monotonic()
            self.note(what)

    def note(self, text: str) -> None:
        print(words.printable(text), file=sys.stderr, flush=True)


def _pytest_ended(report: Report) -> int:
    return sum(any(gap.code == "pytest-ended" for gap in run.gaps) for run in report.runs)


def _status_of(report: Report) -> int:
    if not any(run.tests or run.launches for run in report.runs):
        if _pytest_ended(report) == len(report.runs):
            return pytest.ExitCode.USAGE_ERROR
        if all(gap.code == "no-launch" for run in report.runs for gap in run.gaps):
            return pytest.ExitCode.NO_TESTS_COLLECTED
    return int(exit_of_check(report))


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except ShmemdoctorError as error:
        message = re.sub(_FLAGS_OF_CHECK, "--shmem-", words.printable(str(error)))
        raise pytest.UsageError(f"shmemdoctor: {message}") from None
