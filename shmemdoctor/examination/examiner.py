"""Measures one launch and searches for its fix, in a fork that holds the kernel and its arguments as they were."""

import math
import signal
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shmemdoctor.analysis.causes import causes_of
from shmemdoctor.analysis.limits import excess, fits
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Kind, Space
from shmemdoctor.analysis.verdicts import judge
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.evaluator import LaunchEvaluator
from shmemdoctor.examination.measuring import Measurer, NotCachedError
from shmemdoctor.examination.observations import observe
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Buffer, Footprint, Launch, Setting
from shmemdoctor.protocol import Found, Trial
from shmemdoctor.source.excerpts import excerpts_for

_WATCHDOG_SECONDS = 120


class Examiner:
    def __init__(
        self, index: int, launch: Launch, captured: CapturedLaunch, context: Context, trial: Trial | None
    ) -> None:
        self.found, self._trial = Found(index, launch), trial
        self._captured, self._context = captured, context
        self.candidates: dict[str, Candidate] = {}
        """These are the candidates behind `closest` and `smallest`."""
        # The user's heuristics run in this process. If one hangs, the alarm ends it.
        self._measurer = Measurer(context, heartbeat=lambda: signal.alarm(_WATCHDOG_SECONDS))

    def answer_from_cache(self) -> bool:
        """Judges in the script's own process, which saves a fork. Returns False if there is more to do."""
        self._measurer.may_compile = False
        try:
            self._judge()
            return self._launch.verdict != "fails" and not self._context.plan.map_all
        except NotCachedError:
            return False
        finally:
            self._measurer.may_compile = True

    def run(self) -> None:
        for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_WATCHDOG_SECONDS)
        try:
            if self._trial:
                self._try(self._trial)
            else:
                self._examine()
        except Exception as error:
            traceback.print_exc()
            launch = self.found.launch
            self._context.gap("tool-fault", f"examining {launch.kernel} failed: {error!r}", launch.site)
        finally:
            self._measurer.pool.close()

    def _judge(self) -> list[Footprint]:
        quick = self._context.plan.thoroughness == "quick"
        footprints = self._first_fit() if quick else self._all_configs()
        if not quick and (inherited := self._captured.inherited()):
            outline = replace(self._launch, configs=tuple(config for config, _ in inherited))
            measured = self._measurer.measure([compilation for _, compilation in inherited], "allocation")
            self.found = replace(self.found, inherited=judge(outline, measured, self._context.device).configs)
        self.found = replace(self.found, launch=judge(self._launch, footprints, self._context.device, quick=quick))
        self._publish()
        return footprints

    def _examine(self) -> None:
        footprints = self._judge()
        if self._launch.verdict == "fails" and self._context.plan.thoroughness != "quick":
            self._diagnose(footprints)
        elif self._context.plan.map_all and self._launch.resource in (None, "shared_memory") and self._launch.required:
            self._publish(buffers=self._map([found.shared for found in footprints].index(self._launch.required)))

    @property
    def _launch(self) -> Launch:
        return self.found.launch

    def _publish(self, **findings: Any) -> None:
        launch = replace(self._launch, **findings)
        if launch.verdict in ("fails", "broken"):
            launch = replace(launch, excerpts=excerpts_for(launch, self._context.sites))
        self.found = replace(self.found, launch=launch)
        self._context.channel.send(self.found)

    def _first_fit(self) -> list[Footprint]:
        kernels, configs = self._captured.configs, self._launch.configs
        footprints = [Footprint()] * len(kernels)
        for index in sorted(range(len(kernels)), key=lambda i: _bulk(configs[i].setting, self._captured.schedule)):
            found = footprints[index] = self._measurer.measure_one(kernels[index], "allocation")
            if fits(found, self._context.device) or (found.problem and found.problem.kind != "rejected"):
                break
        return footprints

    def _all_configs(self) -> list[Footprint]:
        kernels, device = self._captured.configs, self._context.device
        footprints = self._measurer.measure(kernels, "allocation")
        if any(found.measured == "binary" for found in footprints):
            message = f"{self._captured.compiler} could not be stopped early, so every config is compiled to the end"
            self._context.warn("no-early-stop", message, advice="the figures are exact, but this is slow")
        if any(found.problem and found.problem.kind != "rejected" for found in footprints):
            return footprints
        fitting = [index for index, found in enumerate(footprints) if fits(found, device)]
        fitting.sort(key=lambda i: _effort(footprints[i]))
        batches = [fitting] if self._context.plan.thoroughness == "confirm" else [[index] for index in fitting]
        for batch in batches:
            binaries = self._measurer.measure([kernels[index] for index in batch], "binary")
            for index, binary in zip(batch, binaries, strict=True):
                footprints[index] = replace(footprints[index], problem=binary.problem) if binary.problem else binary
            if any(fits(found, device) or (found.problem and found.problem.kind != "rejected") for found in binaries):
                break
        return footprints

    def _search_for(self, space: Space, headroom: int = 0) -> Search:
        device = replace(self._context.device, shared_memory=self._context.device.shared_memory - headroom)
        evaluator = LaunchEvaluator(self._captured, self._launch, space, self._measurer, self._context.plan)
        return Search(space, evaluator, device)

    def _diagnose(self, footprints: list[Footprint]) -> None:
        """Each finding is published as it comes, so that it survives whatever happens to the next step."""
        device = self._context.device
        first = next(index for index, found in enumerate(footprints) if excess(found, device))
        self._publish(search="cut_short", buffers=self._map(first))
        space = self._captured.space([i for i, found in enumerate(footprints) if not found.problem])
        for headroom in dict.fromkeys((self._context.task.headroom, 0)):  # a tight fit beats none
            search = self._search_for(space, headroom)
            search.screen()
            if closest := search.closest():
                break
        self._publish(closest=closest)
        smallest = search.smallest() or closest
        self._publish(
            closest=closest or smallest,
            smallest=smallest,
            least=search.least(),
            search="cut_short" if search.cut_short else "complete",
            rejected=tuple(search.rejected),
            unproven=tuple(search.unproven),
        )
        for name in ("closest", "smallest"):
            if fix := getattr(self._launch, name):
                self.candidates[name] = search.candidate_of(fix)
        observed = observe(self._captured, search, self._measurer, footprints, first)
        self._publish(causes=tuple(causes_of(self._launch, observed, device)))

    def _map(self, index: int) -> tuple[Buffer, ...]:
        buffers = self._measurer.measure_one(self._captured.configs[index], "map").buffers
        if not buffers and (shared := self._launch.configs[index].shared):
            message = f"{self._captured.compiler} gave no memory map for {self._launch.kernel}"
            self._context.warn("no-map", message, self._launch.site)
            return (Buffer(0, shared, "unattributed"),)
        return tuple(
            replace(found, source=found.source and self._context.sites.shorten(found.source)) for found in buffers
        )

    def _try(self, trial: Trial) -> None:
        """The answer travels as the launch's `closest`."""
        space = self._captured.space(range(len(self._captured.configs)))
        space = space.reaching(trial.setting, self._captured.schedule)
        if candidate := space.nearest({**space.bases[0], **trial.setting}):
            search = self._search_for(space)
            if fits(search.evaluator.measure([candidate])[0], self._context.device):
                self._publish(closest=search.confirm(candidate))


def _effort(footprint: Footprint) -> tuple[float, int]:
    """Compile time grows with the share of a tile that each thread handles."""
    threads = footprint.threads or 1
    return (footprint.shared or 0) / threads, -threads


def _bulk(setting: Setting, schedule: Mapping[str, Kind]) -> int:
    """Orders configs so that the one most likely to fit comes first. No verdict rests on it."""
    sizes = (value for name, value in setting.items() if schedule.get(name) != "warps")
    return math.prod(size for size in sizes if type(size) is int and size)
