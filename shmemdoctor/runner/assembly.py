"""Builds one run from the events of its task."""

from dataclasses import replace

from shmemdoctor import protocol
from shmemdoctor.analysis.cached_winners import stale_winners
from shmemdoctor.analysis.causes import with_next_failures
from shmemdoctor.analysis.merging import merged_notices
from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.errors import suggestion
from shmemdoctor.model import Launch, Notice, Problem, Run
from shmemdoctor.protocol import Event, Found, SharedWinner, Task, Thoroughness
from shmemdoctor.runner.suite_assembly import SuiteAssembly

_NEVER_MEASURED = Problem("fault", "the process that measures it ended without an answer")


class Assembly:
    def __init__(self, task: Task, thoroughness: Thoroughness) -> None:
        self._task, self._thoroughness = task, thoroughness
        self._finished = False
        self._compilations = 0
        self._no_target: Notice | None = None
        self._suite = SuiteAssembly()
        self._gaps: list[Notice] = []
        self._warnings: list[Notice] = []
        self._earlier: list[Launch] = []
        """Abandoned rounds found these launches while their values were still right."""
        self._start_round()

    @property
    def tests_done(self) -> tuple[int, int]:
        return self._suite.progress

    def _start_round(self) -> None:
        self._found: dict[int, Found] = {}
        self._tentative: dict[int, bool] = {}
        self._survived: set[int] = set()
        self._shared_winners: list[SharedWinner] = []
        self._is_abandoned = False

    def take(self, event: Event) -> None:
        if isinstance(event, protocol.Found):
            self._found[event.index] = event
        elif isinstance(event, protocol.LaunchRelied):
            self._tentative[event.index] = event.tentative
            self._survived.update([event.index] if event.survived else [])
        elif isinstance(event, protocol.SharedWinner):
            self._shared_winners.append(event)
        elif isinstance(event, protocol.Noticed) and event.kind == "no_target":
            self._no_target = event.notice
        elif isinstance(event, protocol.Abandoned):
            self._is_abandoned = True
        elif isinstance(event, protocol.Noticed) and not self._is_abandoned:
            (self._gaps if event.kind == "gap" else self._warnings).append(event.notice)
        elif isinstance(event, protocol.Compiled):
            self._compilations += event.count
        elif isinstance(event, protocol.Restarted):
            relied = (found.launch for index, found in self._found.items() if not self._tentative.get(index))
            self._earlier = _merged(self._earlier, list(map(_settled, relied)))
            self._start_round()
        elif isinstance(event, protocol.Finished):
            self._finished = True
        elif isinstance(event, protocol.SuiteEvent):
            self._suite.take(event)

    def run(self, triton: str, last_words: str) -> Run:
        gaps, warnings = list(self._gaps), list(self._warnings)
        launches = []
        for index, found in sorted(self._found.items()):
            if self._was_only_tried(index):
                warnings.append(_fallback_notice(found.launch, self._suite.tests_of(index)))
            else:
                launches.append(replace(_settled(found.launch), tests=self._suite.tests_of(index)))
        launches = _merged(self._earlier, launches)
        gaps += self._suite.gaps(gaps, self._found)
        for shared in self._shared_winners:
            if not {shared.earlier, shared.later} <= self._found.keys():
                continue
            earlier, later = self._found[shared.earlier], self._found[shared.later]
            if finding := stale_winners(earlier.launch, later.launch, later.inherited, shared.key):
                (gaps if finding.certain else warnings).append(finding.notice)
        constexprs = {name for launch in launches for name in (*launch.constants, *launch.configs[0].setting)}
        for name in self._task.tune if launches else ():
            if name not in constexprs:
                message = f"no launched kernel has a constexpr named {name} to tune{suggestion(name, constexprs)}"
                warnings.append(Notice("unknown-knob", message))
        if self._no_target:
            gaps, warnings, launches = [self._no_target], [], []
        if not self._finished:
            gaps.append(Notice("tool-fault", f"the probe ended early: {last_words or 'it was killed'}"))
        if not launches and not gaps:
            what = (
                "tests are selected, and call their" if self._task.program.kind == "suite" else "the script calls its"
            )
            advice = f"make sure that {what} kernels on device='cuda'"
            gaps.append(Notice("no-launch", "no Triton kernel was launched", advice=advice))
        executed = any(found.launch.observed for found in self._found.values())
        return Run(
            subject=self._task.subject,
            device=self._task.device,
            triton=triton,
            verdict=run_verdict(launches, gaps),
            executed=executed,
            executed_on=self._task.host.name if executed and self._task.host else None,
            exhaustive=self._thoroughness in ("default", "confirm"),
            gaps=merged_notices(gaps),
            warnings=merged_notices(warnings),
            launches=self._suite.in_order(launches)
            if self._task.program.kind == "suite"
            else with_next_failures(launches),
            tests=self._suite.items(),
            compilations=self._compilations,
        )

    def _was_only_tried(self, index: int) -> bool:
        """Tells whether the script tried a setting that overflows, and then launched the kernel with one that fits."""
        tried = self._found[index].launch
        if self._task.program.kind == "suite":
            return tried.verdict == "fails" and self._suite.only_tries(index)
        if tried.verdict != "fails" or not self._tentative.get(index):
            return False
        return index in self._survived or any(
            found.launch.definition == tried.definition and found.launch.verdict == "fits"
            for other, found in self._found.items()
            if not self._tentative.get(other) and (other > index or other in self._tentative)
        )


def _merged(earlier: list[Launch], later: list[Launch]) -> list[Launch]:
    def outline(launch: Launch) -> str:
        settings = [config.setting for config in launch.configs]
        return repr((launch.kernel, launch.site, launch.signature, launch.constants, settings, launch.remedy))

    repeated = set(map(outline, later))
    return [*(launch for launch in earlier if outline(launch) not in repeated), *later]


def _settled(launch: Launch) -> Launch:
    return replace(launch, problem=_NEVER_MEASURED) if launch.verdict == "incomplete" and not launch.problem else launch


def _fallback_notice(launch: Launch, tests: tuple[str, ...]) -> Notice:
    needs = f"{launch.kernel} needs {launch.required} against {launch.available} here"
    why = "the code expects that" if tests else "the script only tries that setting and uses another"
    return Notice("handled-overflow", f"{needs}, but {why}", launch.site, tests=tests)
