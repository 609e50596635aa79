"""Makes a knob that is ruled out at one launch count as ruled out at every launch of that kernel, on every device."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.analysis.merging import distinct
from shmemdoctor.analysis.speed.recommending import with_recommendation
from shmemdoctor.model import Fix, Launch, Refusal, Run, Veto
from shmemdoctor.protocol import Task
from shmemdoctor.runner.progress import Progress, Quiet
from shmemdoctor.runner.session import Effort, run_tasks


def with_vetoes_shared(tasks: Sequence[Task], runs: Sequence[Run], effort: Effort, progress: Progress) -> list[Run]:
    """Launches are examined side by side, so a run whose fix turns such a knob is made again, knowing of it."""
    runs, vetoes = list(runs), vetoes_in(runs)
    again = [n for n, run in enumerate(runs) if not tasks[n].host and _withdrawn(run, vetoes) != run]
    if again:
        informed = [replace(tasks[n], vetoes=(*tasks[n].vetoes, *vetoes)) for n in again]
        for number, run in zip(
            again, run_tasks(informed, effort, Quiet(progress, "fixes that no launch rules out")), strict=True
        ):
            runs[number] = run
    return without_vetoed(runs, vetoes)


def without_vetoed(runs: Sequence[Run], others: Sequence[Veto] = ()) -> list[Run]:
    vetoes = (*others, *vetoes_in(runs))
    return [_withdrawn(run, vetoes) for run in runs]


def vetoes_in(runs: Sequence[Run]) -> tuple[Veto, ...]:
    return tuple(dict.fromkeys(veto for run in runs for launch in run.launches for veto in launch.vetoes))


def _withdrawn(run: Run, vetoes: Sequence[Veto]) -> Run:
    return replace(run, launches=tuple(_without_vetoed_fixes(launch, vetoes) for launch in run.launches))


def _without_vetoed_fixes(launch: Launch, vetoes: Sequence[Veto]) -> Launch:
    def refusal(fix: Fix | None) -> Refusal | None:
        if fix is None or fix.recipe is None:
            return None
        kernel = fix.recipe.kernel, fix.recipe.source
        own = (veto for veto in vetoes if (veto.kernel, veto.source) == kernel)
        veto = next((veto for veto in own if veto.knob in fix.changed_from), None)
        if veto is None:
            return None
        return Refusal(fix.setting, fix.changed_from, fix.shared, f"{veto.reason}, at another launch")

    refusals = [refusal(fix) for fix in (launch.closest, launch.smallest, launch.fastest)]
    if not any(refusals):
        return launch
    fastest = None if refusals[2] else launch.fastest
    kept = [fix for fix in (launch.closest, launch.smallest, fastest) if fix and not refusal(fix)]
    closest = next(iter(kept), None)
    if closest is not launch.closest:  # with which the fastest was compared
        fastest = None
    rejected = (*launch.rejected, *distinct([one for one in refusals if one]))
    launch = replace(launch, closest=closest, smallest=closest if refusals[1] else launch.smallest, rejected=rejected)
    launch = replace(launch, fastest=fastest, shortlist=())
    return with_recommendation(launch, launch.recommended)
