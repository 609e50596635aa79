"""Measures one launch and searches for its fix, in a fork that holds the kernel and its arguments as they were."""

import math
import signal
import traceback
from dataclasses import replace

from shmemdoctor.analysis.limits import fits
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.verdicts import judge
from shmemdoctor.model import Footprint, Launch, Setting
from shmemdoctor.probe.bench import LaunchBench
from shmemdoctor.probe.context import Context
from shmemdoctor.probe.measuring import Measurer
from shmemdoctor.probe.subject import Subject, keyed
from shmemdoctor.protocol import Found

_WATCHDOG_SECONDS = 120


class Examiner:
    def __init__(self, index: int, launch: Launch, subject: Subject, context: Context) -> None:
        self._found = Found(index, launch)
        self._subject, self._context = subject, context
        # The user's heuristics run in this process. If one hangs, the alarm ends it.
        self._measurer = Measurer(context, heartbeat=lambda: signal.alarm(_WATCHDOG_SECONDS))

    def run(self) -> None:
        for number in (signal.SIGALRM, signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_WATCHDOG_SECONDS)
        try:
            self._examine()
        except Exception as error:
            traceback.print_exc()
            launch = self._found.launch
            self._context.gap("tool-fault", f"examining {launch.kernel} failed: {error!r}", launch.site)
        finally:
            self._measurer.pool.close()

    def _examine(self) -> None:
        quick = self._context.plan.thoroughness == "quick"
        footprints = self._first_fit() if quick else self._all_configs()
        if not quick and (inherited := self._subject.captured.inherited):
            outline = replace(self._found.launch, configs=self._subject.configs(inherited))
            measured = self._measurer.measure([keyed(variant) for variant in inherited], "allocation")
            self._found = replace(self._found, inherited=judge(outline, measured, self._context.device).configs)
        self._publish(judge(self._found.launch, footprints, self._context.device, quick=quick))
        if self._found.launch.verdict == "fails" and not quick:
            self._publish(replace(self._found.launch, search="cut_short"))
            self._search(footprints)

    def _publish(self, launch: Launch) -> None:
        self._found = replace(self._found, launch=launch)
        self._context.channel.send(self._found)

    def _first_fit(self) -> list[Footprint]:
        kernels, configs = self._subject.kernels, self._found.launch.configs
        footprints = [Footprint()] * len(kernels)
        for index in sorted(range(len(kernels)), key=lambda i: _bulk(configs[i].setting)):
            found = footprints[index] = self._measurer.measure_one(kernels[index], "allocation")
            if fits(found, self._context.device) or (found.problem and found.problem.kind != "rejected"):
                break
        return footprints

    def _all_configs(self) -> list[Footprint]:
        kernels, device = self._subject.kernels, self._context.device
        footprints = self._measurer.measure(kernels, "allocation")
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

    def _search(self, footprints: list[Footprint]) -> None:
        space = self._subject.space([index for index, found in enumerate(footprints) if not found.problem])
        bench = LaunchBench(self._subject, space, self._measurer, self._context.plan.timeout)
        search = Search(space, bench, self._context.device)
        closest = search.closest()
        self._publish(replace(self._found.launch, closest=closest))
        smallest = search.smallest() or closest
        self._publish(
            replace(
                self._found.launch,
                closest=closest or smallest,
                smallest=smallest,
                least=search.least(),
                search="cut_short" if search.cut_short else "complete",
                rejected=tuple(search.rejected),
                unproven=tuple(search.unproven),
            )
        )


def _effort(footprint: Footprint) -> tuple[float, int]:
    """Compile time grows with the share of a tile that each thread handles."""
    threads = footprint.threads or 1
    return (footprint.shared or 0) / threads, -threads


def _bulk(setting: Setting) -> int:
    """Orders configs so that the one most likely to fit comes first. No verdict rests on it."""
    return math.prod(value for name, value in setting.items() if type(value) is int and value and name != "num_warps")
