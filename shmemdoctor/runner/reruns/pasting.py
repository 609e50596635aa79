"""Confirms the fixes for kernels of `torch.compile`, by compiling the program again with their options."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from shmemdoctor.analysis.options import merged
from shmemdoctor.model import Edit, Fix, Launch, Paste, Recipe, Refusal, Run, Setting
from shmemdoctor.protocol import Task
from shmemdoctor.runner.progress import Progress, Quiet
from shmemdoctor.runner.session import Effort, run_tasks

_MAX_TRIES = 4
_Call = tuple[Literal["kernel_options", "options"], str]
_CUTS_SHORT = ("torch-compile", "script-died", "timeout", "tool-fault")


def with_pastes_confirmed(tasks: Sequence[Task], runs: Sequence[Run], effort: Effort, progress: Progress) -> list[Run]:
    trials = [_Trial(task, run) for task, run in zip(tasks, runs, strict=True)]
    for _ in range(_MAX_TRIES if effort.thoroughness in ("default", "confirm") else 0):
        if not (asked := [trial for trial in trials if trial.task.diagnoses and trial.has_news()]):
            break
        again = [replace(trial.task, pastes=trial.pastes(), host=None, finds_heal=False) for trial in asked]
        for trial, run in zip(asked, run_tasks(again, effort, Quiet(progress, "the script with its fix")), strict=True):
            trial.last = run
    return [trial.conclusion() for trial in trials]


def without_unconfirmed(runs: Sequence[Run]) -> list[Run]:
    return [
        replace(run, launches=tuple(_withdrawn(launch, "was not confirmed") for launch in run.launches)) for run in runs
    ]


class _Trial:
    """Holds the options that are being tried for one run. One call gets one set, whatever kernels it makes."""

    def __init__(self, task: Task, run: Run) -> None:
        self.task, self._first, self.last = task, run, run
        self._chosen: dict[_Call, Setting] = {}
        self._tried: dict[_Call, list[Setting]] = {}
        self._aims: dict[_Call, tuple[str, int | None]] = {}

    def pastes(self) -> tuple[Paste, ...]:
        return tuple(Paste(*call, values) for call, values in self._chosen.items())

    def has_news(self) -> bool:
        """Adds what the kernels that still fail ask for, and tells whether that is anything."""
        before, suggested = dict(self._chosen), set[_Call]()
        for launch in (launch for launch in self.last.launches if launch.verdict in ("fails", "broken")):
            for call in _calls_of(launch):
                if launch.closest and launch.closest.recipe:
                    self._chosen[call] = merged([self._chosen.get(call, {}), launch.closest.recipe.config])
                elif call not in suggested and self._suggest(call, launch):
                    suggested.add(call)
        return self._chosen != before

    def _suggest(self, call: _Call, launch: Launch) -> bool:
        tried, chosen = self._tried.setdefault(call, []), self._chosen.get(call, {})
        values = next((one.config for one in _suggestions(launch) if one.config not in tried), None)
        if values is None:
            return False
        if self._aims.get(call) == (launch.kernel, launch.required):  # the last one had no effect
            chosen = {name: value for name, value in chosen.items() if name not in tried[-1]}
        self._chosen[call], self._aims[call] = {**chosen, **values}, (launch.kernel, launch.required)
        tried.append(values)
        return True

    def conclusion(self) -> Run:
        return replace(self._first, launches=tuple(map(self._concluded, self._first.launches)))

    def _concluded(self, launch: Launch) -> Launch:
        calls = _calls_of(launch)
        if launch.verdict not in ("fails", "broken") or not calls or not all(call in self._chosen for call in calls):
            return _withdrawn(launch, "was not confirmed")
        related = [other for other in self.last.launches if set(calls) & set(_calls_of(other))]
        if obstacle := self._obstacle(related, is_needed=calls[0][0] == "kernel_options"):
            return _withdrawn(launch, f"is not confirmed: with it in the script, {obstacle}")
        values = merged(self._chosen[call] for call in calls)
        shared = max((other.required or 0 for other in related), default=0)
        fix = launch.closest or Fix(
            values, shared, "compiled", listed=True, basis="option", recipe=_suggestions(launch)[0]
        )
        own = launch.generated.options if launch.generated else {}
        pastes = tuple(Paste(*call, {**own, **self._chosen[call]}) for call in calls)
        edits = tuple(Edit(paste.site, _edit_text(paste, has_own=bool(own))) for paste in pastes)
        fix = replace(fix, pastes=pastes, edits=edits, recipe=fix.recipe and replace(fix.recipe, config=values))
        smallest = launch.smallest and replace(launch.smallest, recipe=None)
        return replace(_without_suggestions(launch), closest=fix, smallest=smallest)

    def _obstacle(self, related: Sequence[Launch], *, is_needed: bool) -> str | None:
        """An option of Inductor may leave no kernel at all, where flex attention must still be seen."""
        known = {gap.message for gap in self._first.gaps}
        if gap := next((one for one in self.last.gaps if one.code in _CUTS_SHORT and one.message not in known), None):
            return gap.message
        if failing := next((launch for launch in related if launch.verdict != "fits"), None):
            return f"{failing.kernel} does not fit"
        return "flex attention was not reached" if is_needed and not related else None


def _calls_of(launch: Launch) -> list[_Call]:
    """A hand-written kernel is changed at its own launch, and its setting is compiled as any other's."""
    if launch.generated is None or launch.generated.kind == "hand_written":
        return []
    if launch.generated.kind == "flex_attention":
        return [("kernel_options", line) for line in launch.generated.lines]
    return [("options", launch.site)]


def _suggestions(launch: Launch) -> tuple[Recipe, ...]:
    return launch.generated.suggestions if launch.generated else ()


def _without_suggestions(launch: Launch) -> Launch:
    return replace(launch, generated=launch.generated and replace(launch.generated, suggestions=()))


def _withdrawn(launch: Launch, reason: str) -> Launch:
    launch, fix = _without_suggestions(launch), launch.closest
    if fix is None or fix.pastes or not _calls_of(launch):
        return launch
    refusal = Refusal(fix.setting, fix.changed_from, fix.shared, reason)
    return replace(launch, closest=None, smallest=None, recommended=None, unproven=(*launch.unproven, refusal))


def _edit_text(paste: Paste, *, has_own: bool) -> str:
    if paste.keyword == "kernel_options":
        return f"pass {paste}"
    return f"compile this function with {paste}{', in place of its mode or options' * has_own}"
