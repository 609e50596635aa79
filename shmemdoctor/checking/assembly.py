"""Builds one run from the events of its task: its launches, its gaps, its tests, and what its sandboxes discarded."""

import copy
import os
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor import protocol
from shmemdoctor.analysis.causes import with_next_failures
from shmemdoctor.analysis.merging import merged_notices
from shmemdoctor.analysis.verdicts import NO_BINARY, run_verdict
from shmemdoctor.errors import suggestion
from shmemdoctor.languages import abilities_of
from shmemdoctor.model import Launch, Notice, Problem, Run, Sandbox, SuiteItem
from shmemdoctor.options import Options
from shmemdoctor.protocol import Collected, Contained, Ending, Event, Found, LaunchInProcess, LaunchInTest, Task

_NEVER_MEASURED = Problem("fault", "the process that measures it ended without an answer")
_NO_LAUNCH = "no kernel of Triton, TileLang, Helion or CuTe DSL was launched"
_MOST_LISTED = 100


def sandbox_of(rounds: Sequence[Contained]) -> Sandbox | None:
    """Sums up the rounds. Paths in the working folder come first, as the likeliest to be the program's results."""
    if not rounds:
        return None
    paths = {_shown(Path(path)) for one in rounds for path in one.discarded}
    listed = sorted(paths, key=lambda path: (path.startswith("/"), path.startswith("~"), path))
    return Sandbox(rounds[-1].protection, tuple(listed[:_MOST_LISTED]), len(listed))


def _shown(path: Path) -> str:
    for folder, name in ((Path.cwd(), ""), (Path(os.path.realpath(os.path.expanduser("~"))), "~")):
        if path.is_relative_to(folder) and folder != folder.parent:
            return str(name / path.relative_to(folder))
    return str(path)


class SuiteAssembly:
    """Builds the tests of a run. They come out in the order of collection, however the workers shared the tests."""

    def __init__(self) -> None:
        self._order: dict[str, int] = {}
        self._ended: dict[str, SuiteItem] = {}
        self._ties: dict[int, set[LaunchInTest]] = {}

    def take(self, event: protocol.SuiteEvent) -> None:
        if isinstance(event, LaunchInTest):
            self._ties.setdefault(event.index, set()).add(event)
        elif isinstance(event, Collected):
            for test in event.tests:
                self._order.setdefault(test, len(self._order))
        else:
            self._order.setdefault(event.item.id, len(self._order))
            self._ended[event.item.id] = event.item

    @property
    def progress(self) -> tuple[int, int]:
        return len(self._ended), len(self._order)

    def items(self) -> tuple[SuiteItem, ...]:
        return tuple(self._ended.get(test) or SuiteItem(test, "stopped") for test in self._order)

    def tests_of(self, index: int) -> tuple[str, ...]:
        return tuple(sorted({tie.test for tie in self._ties.get(index, ()) if tie.test}, key=self._position))

    def only_tries(self, index: int) -> bool:
        """Tells whether every test that makes the launch is ready for it to overflow, and then runs to its end."""
        ends = [self._ended[test].end if test in self._ended else None for test in self.tests_of(index)]
        return index in self._ties and all(tie.tentative for tie in self._ties[index]) and set(ends) <= {"finished"}

    def in_order(self, launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(sorted(launches, key=lambda launch: self._position(launch.tests[0]) if launch.tests else -1))

    def gaps(self, known: Sequence[Notice], found: Collection[int]) -> Iterator[Notice]:
        """Yields a gap for whatever a dead worker took with it."""
        explained = {test for gap in known for test in gap.tests}
        lost = tuple(item.id for item in self.items() if item.end == "stopped" and item.id not in explained)
        if lost:
            yield Notice("test-stopped", "the test did not run to its end", tests=lost)
        for index in self._ties.keys() - set(found):
            yield Notice("tool-fault", "a launch was lost with the process that made it", tests=self.tests_of(index))

    def _position(self, test: str) -> int:
        return self._order.get(test, len(self._order))


class Assembly:
    """Takes the events of one task as they come, and can tell its run at any moment."""

    def __init__(self, task: Task, options: Options) -> None:
        self._task, self._options = task, options
        self._finished = False
        self.ending: Ending | None = None
        self.kernels: set[str] = set()
        self.last_news, self.read_at = 0.0, ""
        self._compilations = 0
        self._no_target: Notice | None = None
        self.suite = SuiteAssembly()
        self._gaps: list[Notice] = []
        self._warnings: list[Notice] = []
        self._contained: list[Contained] = []
        self._earlier: dict[str, Assembly] = {}
        """Abandoned rounds, by name, found their launches while their values were still right."""
        self._is_target_supported = False
        self._start_round()

    def _start_round(self) -> None:
        self._found: dict[int, Found] = {}
        self._tried: set[int] = set()
        self._relied: set[int] = set()
        self._caught: set[int] = set()
        self._makers: dict[int, list[LaunchInProcess]] = {}
        self._survived: set[int] = set()
        self._untold: set[int] = set()
        """These fail, and there is more to tell of them."""
        self._told: set[int] = set()
        self._is_abandoned = False

    def _keep(self, found: Found) -> None:
        self._found[found.index] = found
        if found.launch.verdict not in ("fails", "broken"):
            self._untold.discard(found.index)
        elif found.index not in self._told:
            self._untold.add(found.index)

    def take(self, event: Event) -> None:
        if isinstance(event, protocol.Found) and event.round_name in self._earlier:
            self._earlier[event.round_name]._keep(event)
        elif isinstance(event, protocol.Found):
            if event.index not in self._found:
                self.kernels.add(event.launch.kernel)
                self.last_news = time.monotonic()
            self._keep(event)
        elif isinstance(event, protocol.LaunchRelied):
            (self._tried if event.tentative else self._relied).add(event.index)
            if event.survived:
                self._survived.add(event.index)
        elif isinstance(event, protocol.LaunchCaught):
            self._caught.add(event.index)
        elif isinstance(event, protocol.LaunchInProcess):
            self._makers.setdefault(event.index, []).append(event)
        elif isinstance(event, protocol.Stopped):
            self.ending = event.ending
        elif isinstance(event, protocol.Contained):
            self._contained.append(event)
        elif isinstance(event, protocol.Noticed) and event.kind == "no_target":
            self._no_target = event.notice
        elif isinstance(event, protocol.TargetSupported):
            self._is_target_supported = True
        elif isinstance(event, protocol.Abandoned):
            self._is_abandoned, self.read_at = True, event.site
        elif isinstance(event, protocol.Noticed) and not self._is_abandoned:
            (self._gaps if event.kind == "gap" else self._warnings).append(event.notice)
        elif isinstance(event, protocol.Compiled):
            self._compilations += event.count
        elif isinstance(event, protocol.Restarted):
            self._earlier[event.round_name] = copy.copy(self)
            self.ending = None
            self._start_round()
        elif isinstance(event, protocol.Finished):
            self._finished = True
        elif isinstance(event, protocol.SuiteEvent):
            self.suite.take(event)

    def news(self) -> Iterator[tuple[Launch, bool]]:
        """Yields each failure that the program relies on without a handler: once, and again with True for its heal."""
        for round_ in (*self._earlier.values(), self) if self._is_target_supported else ():
            for index in sorted((round_._untold & round_._relied) - round_._caught):
                launch = round_._found[index].launch
                if index not in round_._told:
                    round_._told.add(index)
                    yield launch, False
                if launch.heal or launch.unhealed:
                    round_._untold.remove(index)
                    yield launch, True

    def run(self, triton: str, last_words: str, *, stop: str | None = None) -> Run:
        """`stop` says what has ended the check early."""
        is_cut_off = stop is not None and not self._finished
        gaps, warnings = list(self._gaps), list(self._warnings)
        launches = []
        unless_measured = Problem("fault", f"{stop} before it was measured") if is_cut_off else _NEVER_MEASURED
        for index in self._in_order():
            launch = self._launch(index, unless_measured)
            if self._was_only_tried(index):
                warnings.append(_fallback_notice(launch, self.suite.tests_of(index)))
            else:
                launches.append(replace(launch, tests=self.suite.tests_of(index)))
        for round_ in reversed(self._earlier.values()):
            relied = (index for index in round_._in_order() if not round_._is_tentative(index))
            launches = _merged([round_._launch(index, unless_measured) for index in relied], launches)
        if not self._task.diagnoses and any(launch.verdict == "fails" for launch in launches):
            launches = [launch for launch in launches if launch.problem != NO_BINARY]  # they were left at that
        gaps += self.suite.gaps(gaps, self._found)
        warnings += self._unknown_knobs(launches)
        needs_triton = not launches or any(abilities_of(one.language).compiles_with_triton for one in launches)
        if self._no_target and needs_triton:
            gaps, warnings, launches = [self._no_target], [], []
        tritons = sorted({one.triton for makers in self._makers.values() for one in makers if one.triton})
        if tritons[1:]:
            message = f"its processes use Triton {' and '.join(tritons)}, and a report is for one Triton"
            advice = "check each environment's work by a command of its own"
            gaps.append(Notice("child-process", message, advice=advice))
        if is_cut_off or self.ending == "interrupted":
            gaps.append(
                Notice("interrupted", f"{stop or 'the check was stopped'}, so this is only what it had found by then")
            )
        elif not self._finished:
            gaps.append(Notice("tool-fault", f"the probe ended early: {last_words or 'it was killed'}"))
        if not launches and not gaps:
            gaps.append(_no_launch(self._task.program.kind))
        in_order = self.suite.in_order if self._task.program.kind == "suite" else with_next_failures
        executed = any(found.launch.observed for found in self._found.values())
        return Run(
            subject=self._task.subject,
            device=self._task.device,
            triton=tritons[0] if tritons else triton,
            verdict=run_verdict(launches, gaps),
            executed=executed,
            executed_on=self._task.host.name if executed and self._task.host else None,
            exhaustive=self._options.is_exhaustive,
            gaps=merged_notices(gaps),
            warnings=merged_notices(_with_operators_listed(warnings)),
            launches=in_order(launches),
            tests=self.suite.items(),
            compilations=self._compilations,
            stopped_when_quiet=self._options.until_quiet if self.ending == "quiet" else None,
            sandbox=sandbox_of(self._contained),
        )

    def _unknown_knobs(self, launches: Sequence[Launch]) -> Iterator[Notice]:
        constexprs = {name for launch in launches for name in (*launch.constants, *launch.configs[0].setting)}
        for name in (*self._options.tune, *self._task.tune):
            if launches and name not in constexprs:
                message = f"no launched kernel has a constexpr named {name} to tune{suggestion(name, constexprs)}"
                yield Notice("unknown-knob", message)

    def _in_order(self) -> list[int]:
        """Ranks launch side by side, so each rank's own order is the one that holds from run to run."""

        def place(index: int) -> tuple[int, int]:
            ranked = [(one.rank, one.ordinal) for one in self._makers.get(index, ()) if one.rank is not None]
            return min(ranked, default=(-1, index))

        return sorted(self._found, key=lambda index: (place(index), index))

    def _launch(self, index: int, unless_measured: Problem) -> Launch:
        launch = self._judged(index)
        ranks = {one.rank for one in self._makers.get(index, ()) if one.rank is not None}
        problem = launch.problem or (unless_measured if launch.verdict == "incomplete" else None)
        return replace(launch, ranks=tuple(sorted(ranks)), problem=problem)

    def _judged(self, index: int) -> Launch:
        found = self._found[index]
        if not (index in self._caught and found.launch.heal):
            return found.launch
        return replace(found.as_written or found.launch, heal=replace(found.launch.heal, is_caught=True))

    def _is_tentative(self, index: int) -> bool:
        return index in self._tried and index not in self._relied

    def _was_only_tried(self, index: int) -> bool:
        """Tells whether the script tried a setting that overflows, and then launched the kernel with one that fits."""
        tried = self._judged(index)
        if index in self._survived and index not in self._relied:
            return tried.verdict in ("fails", "broken")
        if self._task.program.kind == "suite":
            return tried.verdict == "fails" and self.suite.only_tries(index)
        if tried.verdict != "fails" or not self._is_tentative(index):
            return False
        return any(
            found.launch.definition == tried.definition and self._judged(other).verdict == "fits"
            for other, found in self._found.items()
            if not self._is_tentative(other) and (other > index or other in self._tried)
        )


def _merged(earlier: list[Launch], later: list[Launch]) -> list[Launch]:
    repeated = {(launch.identity.outline, launch.remedy) for launch in later}
    return [*(launch for launch in earlier if (launch.identity.outline, launch.remedy) not in repeated), *later]


def _with_operators_listed(warnings: list[Notice]) -> list[Notice]:
    names = sorted({one.message for one in warnings if one.code == protocol.PRECOMPILED})
    message = f"these CUDA operators come ready-made with their library, and were not measured: {', '.join(names)}"
    listed = [Notice(protocol.PRECOMPILED, message)] if names else []
    return [*(one for one in warnings if one.code != protocol.PRECOMPILED), *listed]


def _no_launch(kind: str) -> Notice:
    noun = kind if kind in ("command", "notebook") else "script"
    what = "tests are selected, and call their" if kind == "suite" else f"the {noun} calls its"
    return Notice("no-launch", _NO_LAUNCH, advice=f"make sure that {what} kernels on device='cuda'")


def _fallback_notice(launch: Launch, tests: tuple[str, ...]) -> Notice:
    needs = f"{launch.kernel} needs {launch.required} against {launch.available} here"
    why = "the code expects that" if tests else "the script only tries that setting and uses another"
    return Notice("handled-overflow", f"{needs}, but {why}", launch.site, tests=tests)
