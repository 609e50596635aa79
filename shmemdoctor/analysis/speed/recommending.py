"""Chooses the one setting that is recommended, from estimates or from times on a GPU."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.model import Choice, Fix, Launch, Refusal, Run, Speed

_CLEARLY_FASTER = {"estimated": 1.1, "timed": 1.03}
_LAUNCH_MILLISECONDS = 0.02  # which Python takes to make a launch: a kernel gains nothing below that


def with_recommendation(launch: Launch, prefer: Choice | None) -> Launch:
    speed = launch.fastest.speed if launch.fastest else None
    is_faster = speed is not None and speed.gain >= _CLEARLY_FASTER[speed.method]
    choice: Choice = prefer or ("fastest" if is_faster else "closest")
    is_open = getattr(launch, choice) and not launch.generated  # whose graph is only compiled again with `closest`
    return replace(launch, recommended=(choice if is_open else "closest") if launch.closest else None)


def with_times(
    launch: Launch, times: Sequence[tuple[Fix, float | str | None]], card: str, prefer: Choice | None
) -> Launch:
    """`closest` comes first. In place of its milliseconds, a setting has a text if it wrote other results."""
    taken = [(fix, time) for fix, time in times if isinstance(time, float)]
    usual = max(taken[0][1], _LAUNCH_MILLISECONDS)
    is_small = any(fix.speed and fix.speed.is_small_launch for fix, _ in taken)
    speeds = (
        Speed("timed", card, round(usual / max(time, _LAUNCH_MILLISECONDS), 3), round(time, 4), is_small)
        for _, time in taken
    )
    fixes = [replace(fix, speed=speed) for (fix, _), speed in zip(taken, speeds, strict=True)]
    ranked = sorted(fixes, key=lambda fix: -fix.speed.gain if fix.speed else 0)
    reason = f"gives other results than the closest setting on the {card}"
    wrong = [Refusal(fix.setting, fix.changed_from, fix.shared, reason) for fix, time in times if isinstance(time, str)]
    launch = replace(launch, closest=fixes[0], fastest=ranked[0], shortlist=tuple(ranked))
    if launch.smallest and any(one.setting == launch.smallest.setting for one in wrong):
        launch = replace(launch, smallest=launch.closest)
    return with_recommendation(replace(launch, rejected=(*launch.rejected, *wrong)), prefer)


def with_one_answer_for_each_kind(runs: Sequence[Run]) -> list[Run]:
    """Neither a fixes file nor a patch tells GPUs of one architecture and limit apart, so the largest decides."""

    def kind(run: Run, launch: Launch) -> object:
        closest = launch.closest and (launch.closest.setting, launch.closest.shared)
        return repr((run.subject, run.triton, run.device.arch, run.device.shared_memory, launch.outline, closest))

    def answered(run: Run, launch: Launch) -> Launch:
        leader = leaders.get(kind(run, launch), launch) if launch.fastest else launch
        return replace(launch, fastest=leader.fastest, recommended=leader.recommended)

    ordered = sorted(runs, key=lambda run: (run.executed_on is not None, run.device.multiprocessors))
    leaders = {kind(run, launch): launch for run in ordered for launch in run.launches if launch.fastest}
    return [replace(run, launches=tuple(answered(run, launch) for launch in run.launches)) for run in runs]
