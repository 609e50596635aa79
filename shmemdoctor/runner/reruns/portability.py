"""Finds one setting for all devices. Libraries branch on the GPU, so each confirms it in a run of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shmemdoctor.analysis.merging import distinct
from shmemdoctor.model import Launch, Portable, Run, Setting
from shmemdoctor.protocol import Task, Trial
from shmemdoctor.runner.progress import Progress, Quiet
from shmemdoctor.runner.reruns.vetoes import vetoes_in
from shmemdoctor.runner.session import Effort, run_tasks

_MAX_TRIES = 3
_Place = tuple[str, str, int]


def portable_settings(tasks: Sequence[Task], runs: Sequence[Run], effort: Effort, progress: Progress) -> list[Portable]:
    """This is for one program, and `runs` are those of `tasks`."""
    launches = [dict(_by_place(run)) for run in runs]
    hosts = {place: [i for i, own in enumerate(launches) if place in own] for own in launches for place in own}
    options = {
        place: _options([launches[i][place] for i in indices]) for place, indices in hosts.items() if len(indices) > 1
    }
    options = {place: settings for place, settings in options.items() if settings}
    subject = runs[0].subject, runs[0].triton
    found = {place: Portable(*subject, *place[:2], None, {}, number=place[2]) for place in options}
    for attempt in range(_MAX_TRIES):
        trials = {
            place: own[attempt] for place, own in options.items() if attempt < len(own) and not found[place].setting
        }
        asked = {index: task for index, task in enumerate(tasks) if any(index in hosts[place] for place in trials)}
        if not asked:
            break
        wanted = {index: tuple(_trials(launches[index], trials)) for index in asked}
        answers = run_tasks(
            [replace(task, trials=wanted[index], host=None, vetoes=vetoes_in(runs)) for index, task in asked.items()],
            effort,
            Quiet(progress, "one setting for all devices"),
        )
        confirmed = {index: dict(_by_place(run)) for index, run in zip(asked, answers, strict=True)}
        for place, setting in trials.items():
            tried = {runs[i].device.name: confirmed[i].get(place) for i in hosts[place]}
            fixes = {name: launch.closest for name, launch in tried.items() if launch and launch.closest}
            if len(fixes) == len(tried):
                shared = {name: fix.shared for name, fix in fixes.items()}
                interpreted = all(fix.evidence != "compiled" for fix in fixes.values())
                found[place] = replace(
                    found[place], setting=setting, shared=shared, evidence="interpreted" if interpreted else "compiled"
                )
    return list(found.values())


def _trials(launches: dict[_Place, Launch], settings: dict[_Place, Setting]) -> Iterator[Trial]:
    seen: Counter[str] = Counter()
    for place, launch in launches.items():
        if place in settings:
            yield Trial(launch.outline, seen[launch.outline], settings[place])
        seen[launch.outline] += 1


def _by_place(run: Run) -> Iterator[tuple[_Place, Launch]]:
    seen: Counter[tuple[str, str]] = Counter()
    for launch in (launch for launch in run.launches if not launch.generated):  # their options are per device
        yield (launch.kernel, launch.site, seen[launch.kernel, launch.site]), launch
        seen[launch.kernel, launch.site] += 1


def _options(launches: Sequence[Launch]) -> list[Setting]:
    """Returns the recommendations, that of the tightest device first, and last the smallest setting."""
    tightest = sorted(launches, key=lambda launch: (launch.available, launch.fix.shared if launch.fix else 0))
    fixes = [*[launch.fix for launch in tightest if launch.fix][:1], *(launch.closest for launch in tightest)]
    recommended = distinct([fix.setting for fix in fixes if fix])
    smallest = [launch.smallest.setting for launch in tightest if launch.smallest]
    return list(distinct([*recommended[: _MAX_TRIES - 1], *smallest]))
