"""Reads what the drivers print, and adds to each run what its driver has covered."""

import re
from collections import defaultdict
from dataclasses import replace

from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.checking.progress import Progress
from shmemdoctor.errors import UsageError, without_colours
from shmemdoctor.model import Coverage, Notice, Run

_LAST_LINES = 15
_NOT_COVERED = "not-covered"
_MAY_CAUSE_A_REFUSAL = ("tool-fault", "device-query")
_FOLLOWS_FROM_A_REFUSAL = ("script-died", "child-process")


class Transcripts(Progress):
    """Passes all on to the caller's progress but the engines' own output, unless that is wanted."""

    def __init__(self, outer: Progress, *, is_verbose: bool) -> None:
        self._outer, self._is_verbose = outer, is_verbose
        self._printed: dict[str, list[str]] = defaultdict(list)
        for name in vars(Progress).keys() - vars(Transcripts).keys():
            if not name.startswith("_"):
                setattr(self, name, getattr(outer, name))

    def printed(self, run: str, text: str) -> None:
        self._printed[run].append(text)
        if self._is_verbose:
            self._outer.printed(run, text)

    def watching(self, device: str, kernels: int, quiet_seconds: float) -> None:
        """A driver ends by itself."""

    def note(self, text: str) -> None:
        if self._is_verbose or "prints below" not in text:
            self._outer.note(text)

    def lines(self, run: str) -> list[str]:
        return [line for line in without_colours("".join(self._printed[run])).splitlines() if line.strip()]

    def told(self, run: str, label: str) -> tuple[str, ...]:
        """A program that starts again, or has several ranks, says everything more than once."""
        lines = (line.removeprefix(f"{label}: ") for line in self.lines(run) if line.startswith(f"{label}: "))
        return tuple(dict.fromkeys(lines))

    def concluded(self, run: Run, plan: Coverage, plain_weights: int | None) -> Run:
        name = f"{run.subject} on {run.device.name}"
        refusal, doubts = next(iter(self.told(name, "refused")), None), self.told(name, "unknown")
        if refusal and any(gap.code in _MAY_CAUSE_A_REFUSAL for gap in run.gaps):
            refusal, doubts = None, (*doubts, f"{plan.engine} refused it, perhaps only in this check: {refusal}")
        coverage = replace(plan, covered=self.told(name, "covered"), skipped=self.told(name, "skipped"))
        coverage = replace(coverage, refusal=refusal, gpu_memory=run.device.memory)
        if widened := self.told(name, "widened"):
            coverage = replace(coverage, skipped=(*coverage.skipped, *widened), weights=plain_weights)
        # A model may well run on torch's own kernels alone.
        gaps = [gap for gap in run.gaps if gap.code != "no-launch"]
        if refusal:
            gaps = [gap for gap in gaps if gap.code not in _FOLLOWS_FROM_A_REFUSAL and "DSL raised" not in gap.message]
        gaps += (Notice(_NOT_COVERED, reason) for reason in doubts)
        if any(gap.code == "script-died" for gap in gaps):
            self._tell_of_death(name, plan)
        if not (gaps or refusal or coverage.covered):
            gaps.append(Notice(_NOT_COVERED, f"{plan.engine} finished no step", advice="--verbose shows its output"))
        if variables := self.told(name, "assumed"):
            run = replace(run, command=("env", *variables, *run.command))
        return replace(run, gaps=tuple(gaps), coverage=coverage, verdict=run_verdict(run.launches, gaps, coverage))

    def _tell_of_death(self, name: str, plan: Coverage) -> None:
        last = self.lines(name)[-_LAST_LINES:]
        for line in last:
            if wrong_flag := re.fullmatch(r"[\w. -]+: error: (.*argument.*)", line):
                raise UsageError(f"{plan.engine} does not take these flags: {wrong_flag[1]}")
        if last and not self._is_verbose:
            self._outer.printed(name, "\n".join(["The engine's last lines; --verbose shows all:", *last, ""]))
