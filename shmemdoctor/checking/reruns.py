"""Confirms fixes by running the program again. Every such run goes through `run_again`, and `Rerun` says what differs.

- vetoes: a knob that is ruled out at one launch counts as ruled out at every launch of that kernel, on every device.
- pastes: the fixes for kernels of `torch.compile` are options, which only compiling the program again can confirm.
- trials: libraries branch on the GPU, so each device confirms the one setting for all devices in a run of its own.
- overlay: `patches.py` checks the patched program on every device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shmemdoctor.analysis.merging import distinct, merged_options
from shmemdoctor.analysis.ranking import with_recommendation
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.session import run_tasks
from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Edit, Fix, Launch, Paste, Portable, Recipe, Refusal, Run, Setting, Veto
from shmemdoctor.model.launch import OptionCall, with_repeats
from shmemdoctor.options import Options
from shmemdoctor.protocol import Rerun, Task, Trial
from shmemdoctor.system import debug

_PASTE_TRIES, _PORTABLE_TRIES = 4, 3
_CUTS_SHORT = ("torch-compile", "script-died", "timeout", "tool-fault")
"""The keyword that takes options, and the site of the call."""
_Place = tuple[str, str, int]
"""A kernel, a site, and how many launches of that kernel came from there before."""


def run_again(
    purpose: str, tasks: Sequence[Task], reruns: Mapping[int, Rerun], options: Options, progress: Progress
) -> dict[int, Run]:
    """Runs the tasks with these indices once more. That is always on the virtual GPU, since only figures are wanted."""
    if not reruns:
        return {}
    again = [replace(tasks[index], host=None, rerun=rerun) for index, rerun in reruns.items()]
    debug.log("start", f"a rerun, to check {purpose}")
    runs = run_tasks(again, options, _Quiet(progress, purpose))
    return dict(zip(reruns, runs, strict=True))


class _Quiet(Progress):
    """Follows a second run of a script, which has already said what it has to say."""

    def __init__(self, outer: Progress, purpose: str) -> None:
        self._outer, self._purpose = outer, purpose

    def planned(self, runs: int) -> None:
        self._outer.planned(runs)
        self._outer.working(self._purpose)

    def finished(self) -> None:
        self._outer.finished()


def with_pastes_confirmed(
    tasks: Sequence[Task], runs: Sequence[Run], options: Options, progress: Progress
) -> list[Run]:
    searches = [_PasteSearch(run) for run in runs]
    options = replace(options, finds_heal=False)
    for _ in range(_PASTE_TRIES if options.is_exhaustive else 0):
        reruns = {
            index: Rerun(pastes=search.pastes())
            for index, search in enumerate(searches)
            if tasks[index].diagnoses and search.has_news()
        }
        if not reruns:
            break
        for index, run in run_again("the script with its fix", tasks, reruns, options, progress).items():
            searches[index].last = run
    return [search.conclusion() for search in searches]


def without_unconfirmed(runs: Sequence[Run]) -> list[Run]:
    return [
        replace(run, launches=tuple(_withdrawn(launch, "was not confirmed") for launch in run.launches)) for run in runs
    ]


class _PasteSearch:
    """Holds the options that are being tried for one run. One call gets one set, whatever kernels it makes."""

    def __init__(self, run: Run) -> None:
        self._first = self.last = run
        self._chosen: dict[OptionCall, Setting] = {}
        self._tried: dict[OptionCall, list[Setting]] = {}
        self._aims: dict[OptionCall, tuple[str, int | None]] = {}

    def pastes(self) -> tuple[Paste, ...]:
        return tuple(Paste(*call, values) for call, values in self._chosen.items())

    def has_news(self) -> bool:
        """Adds what the kernels that still fail ask for, and tells whether that is anything."""
        before, suggested = dict(self._chosen), set[OptionCall]()
        for launch in (launch for launch in self.last.launches if launch.verdict in ("fails", "broken")):
            for call in launch.option_calls:
                if launch.closest and launch.closest.recipe:
                    self._chosen[call] = merged_options([self._chosen.get(call, {}), launch.closest.recipe.config])
                elif call not in suggested and self._suggest(call, launch):
                    suggested.add(call)
        return self._chosen != before

    def _suggest(self, call: OptionCall, launch: Launch) -> bool:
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
        calls = launch.option_calls
        if launch.verdict not in ("fails", "broken") or not calls or not all(call in self._chosen for call in calls):
            return _withdrawn(launch, "was not confirmed")
        related = [other for other in self.last.launches if set(calls) & set(other.option_calls)]
        if obstacle := self._obstacle(related, is_needed=calls[0][0] == "kernel_options"):
            return _withdrawn(launch, f"is not confirmed: with it in the script, {obstacle}")
        values = merged_options(self._chosen[call] for call in calls)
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
        for gap in self.last.gaps:
            if gap.code in _CUTS_SHORT and gap.message not in known:
                return gap.message
        for launch in related:
            if launch.verdict != "fits":
                return f"{launch.kernel} does not fit"
        return "flex attention was not reached" if is_needed and not related else None


def _suggestions(launch: Launch) -> tuple[Recipe, ...]:
    return launch.generated.suggestions if launch.generated else ()


def _without_suggestions(launch: Launch) -> Launch:
    return replace(launch, generated=launch.generated and replace(launch.generated, suggestions=()))


def _withdrawn(launch: Launch, reason: str) -> Launch:
    launch, fix = _without_suggestions(launch), launch.closest
    if fix is None or fix.pastes or not launch.option_calls:
        return launch
    refusal = Refusal(fix.setting, fix.changed_from, fix.shared, reason)
    return replace(launch, closest=None, smallest=None, recommended=None, unproven=(*launch.unproven, refusal))


def _edit_text(paste: Paste, *, has_own: bool) -> str:
    if paste.keyword == "kernel_options":
        return f"pass {paste}"
    text = f"compile this function with {paste}"
    return f"{text}, in place of its mode or options" if has_own else text


def with_vetoes_shared(tasks: Sequence[Task], runs: Sequence[Run], options: Options, progress: Progress) -> list[Run]:
    """Launches are examined side by side, so a run whose fix turns such a knob is made again, knowing of it."""
    vetoes = vetoes_in(runs)
    reruns = {
        index: Rerun(vetoes=vetoes)
        for index, run in enumerate(runs)
        if not tasks[index].host and _withdrawn_vetoes(run, vetoes) != run
    }
    informed = run_again("fixes that no launch rules out", tasks, reruns, options, progress)
    return without_vetoed([informed.get(index, run) for index, run in enumerate(runs)], vetoes)


def without_vetoed(runs: Sequence[Run], others: Sequence[Veto] = ()) -> list[Run]:
    vetoes = (*others, *vetoes_in(runs))
    return [_withdrawn_vetoes(run, vetoes) for run in runs]


def vetoes_in(runs: Sequence[Run]) -> tuple[Veto, ...]:
    """A kernel's digest can change between its launches, with a global that has the name of one of its variables."""
    launches = [launch for run in runs for launch in run.launches]
    sources = {
        (one.definition, one.fix.recipe.source) for one in launches if one.definition and one.fix and one.fix.recipe
    }
    found = ((launch.definition, veto) for launch in launches for veto in launch.vetoes)
    shared = (
        replace(veto, source=source)
        for definition, veto in found
        for source in (veto.source, *sorted(source for place, source in sources if place == definition))
    )
    return tuple(dict.fromkeys(shared))


def _withdrawn_vetoes(run: Run, vetoes: Sequence[Veto]) -> Run:
    return replace(run, launches=tuple(_without_vetoed_fixes(launch, vetoes) for launch in run.launches))


def _without_vetoed_fixes(launch: Launch, vetoes: Sequence[Veto]) -> Launch:
    if launch.survey and _refusal(launch.survey.fix, vetoes):
        launch = replace(launch, survey=None)
    fixes = launch.closest, launch.smallest, launch.fastest
    refusals = [_refusal(fix, vetoes) for fix in fixes]
    if not any(refusals):
        return launch
    _, against_smallest, against_fastest = refusals
    closest = next((fix for fix, refusal in zip(fixes, refusals, strict=True) if fix and not refusal), None)
    smallest = closest if against_smallest else launch.smallest
    # The fastest was compared with the closest, and goes with it.
    fastest = launch.fastest if closest is launch.closest and not against_fastest else None
    rejected = (*launch.rejected, *distinct([one for one in refusals if one]))
    launch = replace(launch, closest=closest, smallest=smallest, fastest=fastest, rejected=rejected, shortlist=())
    return with_recommendation(launch, launch.recommended)


def _refusal(fix: Fix | None, vetoes: Sequence[Veto]) -> Refusal | None:
    if fix and fix.recipe:
        for veto in vetoes:
            is_its_kernel = (veto.kernel, veto.source) == (fix.recipe.kernel, fix.recipe.source)
            if is_its_kernel and veto.knob in fix.recipe.turned_alone:
                return Refusal(fix.setting, fix.changed_from, fix.shared, f"{veto.reason}, at another launch")
    return None


def portable_settings(
    tasks: Sequence[Task], runs: Sequence[Run], options: Options, progress: Progress
) -> list[Portable]:
    """Finds for each launch of one program a setting that fits all its devices. `runs` are those of `tasks`."""
    launches = [_by_place(run) for run in runs]
    makers = {place: [i for i, own in enumerate(launches) if place in own] for own in launches for place in own}
    candidates: dict[_Place, list[Setting]] = {}
    found: dict[_Place, Portable] = {}
    for place, indices in makers.items():
        settings = _candidates([launches[i][place] for i in indices]) if len(indices) > 1 else []
        if settings:
            kernel, site, number = place
            candidates[place] = settings
            found[place] = Portable(runs[0].subject, runs[0].triton, kernel, site, None, {}, number=number)
    for attempt in range(_PORTABLE_TRIES):
        trials = {
            place: own[attempt] for place, own in candidates.items() if attempt < len(own) and not found[place].setting
        }
        reruns = {
            index: Rerun(vetoes=vetoes_in(runs), trials=_trials(own, trials))
            for index, own in enumerate(launches)
            if own.keys() & trials.keys()
        }
        answers = run_again("one setting for all devices", tasks, reruns, options, progress)
        confirmed = {index: _by_place(run) for index, run in answers.items()}
        for place, setting in trials.items():
            tried = {runs[i].device.name: confirmed[i].get(place) for i in makers[place]}
            fixes = {name: launch.closest for name, launch in tried.items() if launch and launch.closest}
            if len(fixes) == len(tried):
                shared = {name: fix.shared for name, fix in fixes.items()}
                interpreted = all(fix.evidence != "compiled" for fix in fixes.values())
                found[place] = replace(
                    found[place], setting=setting, shared=shared, evidence="interpreted" if interpreted else "compiled"
                )
    return list(found.values())


def _trials(launches: dict[_Place, Launch], settings: dict[_Place, Setting]) -> tuple[Trial, ...]:
    outlines = {place: launch.identity.outline for place, launch in launches.items()}
    counted = with_repeats(outlines, outlines.get)
    return tuple(Trial(outlines[place], ordinal, settings[place]) for place, ordinal in counted if place in settings)


def _by_place(run: Run) -> dict[_Place, Launch]:
    launches = [launch for launch in run.launches if not abilities_for(launch).edits_are_options]
    return {(*launch.identity.line, n): launch for launch, n in with_repeats(launches, lambda one: one.identity.line)}


def _candidates(launches: Sequence[Launch]) -> list[Setting]:
    """Returns the recommendations, that of the tightest device first, and last the smallest setting."""
    tightest = sorted(launches, key=lambda launch: (launch.available, launch.fix.shared if launch.fix else 0))
    fixes = [*[launch.fix for launch in tightest if launch.fix][:1], *(launch.closest for launch in tightest)]
    recommended = distinct([fix.setting for fix in fixes if fix])
    smallest = [launch.smallest.setting for launch in tightest if launch.smallest]
    return list(distinct([*recommended[: _PORTABLE_TRIES - 1], *smallest]))
