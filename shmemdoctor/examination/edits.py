"""Finds the edits of a launch that fails, from those with the best evidence to those with none."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmemdoctor.analysis.estimate import UnmodelledError
from shmemdoctor.analysis.ranking import Ranking, with_more_stages, with_recommendation
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.analysis.verdicts import fits
from shmemdoctor.examination.examination import Examination, key_of
from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Fix, Refusal, Setting, Veto

_TIMED = 5  # settings on a shortlist that a GPU times


class Shortlist(NamedTuple):
    search: Search
    entries: Sequence[tuple[Candidate, Fix]] = ()
    """The fastest comes first."""
    unmodelled: str | None = None


def add_edits(exam: Examination) -> None:
    """Finds the closest, the smallest and the fastest setting."""
    options = exam.context.options
    is_timed = exam.context.task.host is not None and options.retiles
    while True:  # looking for the smallest or the fastest setting may rule out a knob of another
        search, found = _closest(exam)
        closest = _if_grounded(exam, found)
        exam.publish(closest=closest, smallest=None)
        smallest = _if_grounded(exam, search.smallest()) or closest
        if exam.vetoes_any((closest, smallest), search):
            continue
        if not closest or (closest.spills_heavily and smallest and (smallest.spills or 0) < (closest.spills or 0)):
            closest = smallest
        exam.publish(closest=closest, smallest=smallest)
        shortlist = Shortlist(search)
        if closest and options.finds_fastest:
            shortlist = _shortlist(exam, search, closest, _TIMED if is_timed else 1)
        ranked = tuple(fix for _, fix in shortlist.entries)
        if not exam.vetoes_any((closest, smallest, *ranked), shortlist.search):
            break
    launch = replace(
        exam.launch,
        unproven_fix=_as_unproven(found) if found and not closest else None,
        fastest=next(iter(ranked), None),
        shortlist=ranked if is_timed else (),
        unmodelled=shortlist.unmodelled,
        least=search.least(),
        search="cut_short" if search.cut_short else "complete",
        rejected=tuple(search.rejected),
        unproven=tuple(search.unproven),
        vetoes=tuple(Veto(exam.captured.name, exam.captured.source, *pair) for pair in exam.vetoes.items()),
    )
    exam.publish(with_recommendation(launch, options.prefer))
    searched = [(search.candidate_of(fix), fix) for fix in (closest, smallest) if fix]
    exam.candidates = {key_of(fix): candidate for candidate, fix in (*searched, *shortlist.entries)}
    exam.search = search


def _if_grounded(exam: Examination, fix: Fix | None) -> Fix | None:
    """An edit with a doubt counts only if a test has had the chance to refute it, or the user has named its tiles."""
    if fix is None or fix.basis != "doubted" or fix.evidence == "interpreted":
        return fix
    tiles = fix.changed_from.keys() - exam.captured.schedule.keys()
    return fix if tiles and tiles <= set(exam.context.options.tune) else None


def _as_unproven(fix: Fix) -> Fix:
    return replace(fix, basis="unproven", recipe=None, wiring=None)


def _closest(exam: Examination) -> tuple[Search, Fix | None]:
    """Tiles below those that the author listed come second, and those below the usual least come last."""
    listed, smaller = (exam.captured.space(exam.usable, below_listed=below) for below in (False, True))
    search, closest = _first_found(exam, (listed, smaller) if listed.knobs != smaller.knobs else (listed,))
    closest = closest or _closest_with_finer_tiles(exam, search)
    if closest and closest.basis == "doubted":
        closest = _without_doubt(exam, search, closest)
    return search, closest


def _without_doubt(exam: Examination, done: Search, doubted: Fix) -> Fix:
    """A larger change that is shown to be safe goes before a smaller one with a doubt."""
    search = _search_after(exam, done, _undoubted(exam, done.space))
    fix = search.closest()
    if fix is None or fix.basis == "doubted" or (fix.spills_heavily and _if_grounded(exam, doubted)):
        return doubted
    return done.confirm(search.candidate_of(fix)) or doubted


def _undoubted(exam: Examination, space: Space) -> Space:
    steps = _first_steps(space).items()
    return space.without([name for name, step in steps if exam.captured.structure(step).kind == "doubtful"])


def _first_steps(space: Space) -> dict[str, Candidate]:
    steps = {name: space.first_step(name) for name in space.knobs}
    return {name: step for name, step in steps.items() if step}


def _search_after(exam: Examination, done: Search, space: Space) -> Search:
    """Starts a search that knows what another has found, and leaves as much headroom."""
    search = exam.search_in(space, exam.context.device.shared_memory - done.device.shared_memory)
    search.inherit(done)
    search.screen()
    return search


def _first_found(exam: Examination, spaces: Sequence[Space], *, is_led: bool = False) -> tuple[Search, Fix | None]:
    """A fit that leaves no headroom counts only if no space has another."""
    wanted = exam.context.options.headroom.of(exam.context.device.shared_memory)
    for headroom, space in itertools.product(dict.fromkeys((wanted, 0)), spaces):
        search = exam.search_in(space, headroom, is_led=is_led)
        search.screen()
        if closest := search.closest():
            return search, closest
    return search, None


def _closest_with_finer_tiles(exam: Examination, search: Search) -> Fix | None:
    """Lets the tiles go below the usual least, one halving at a time, for as long as that lowers the need."""
    least = None
    while not search.cut_short and (not least or search.least() != least):
        least, usual = search.least(), search.space.without(search.vetoed)
        finer = usual.finer(lambda step: not exam.evaluator().measure([step], "code")[0].problem)
        if finer.knobs == usual.knobs:
            break
        search.space = finer
        search.screen()
        if closest := search.closest():
            return closest
    return None


def _shortlist(exam: Examination, done: Search, closest: Fix, length: int) -> Shortlist:
    """Ranks the settings that are as safe as `closest` and leave as much headroom, which `done` has found."""
    start, device, abilities = done.candidate_of(closest), exam.context.device, abilities_for(exam.launch)
    if not abilities.ranks_edits:
        return Shortlist(done, unmodelled=abilities.why_unranked)
    if not start.changes or done.evaluator.refusal(start):  # the autotuner can choose, or the grid is wrong
        return Shortlist(done)
    space = exam.captured.space(exam.usable, below_listed=True)
    if space.nearest(done.space.setting(start)) is None:  # it has a finer tile
        space = done.space
    has_doubt = closest.basis == "doubted"
    space = space if has_doubt else _undoubted(exam, space)
    search = _search_after(exam, done, with_more_stages(space, exam.captured.schedule, device))
    if not search.space.knobs.keys() >= closest.changed_from.keys():
        return Shortlist(search)
    try:
        ranked = Ranking(search, start).shortlist(length)
    except UnmodelledError as error:
        return Shortlist(search, unmodelled=str(error))
    grounded = ((one, fix) for one, fix in ranked if _if_grounded(exam, fix))
    return Shortlist(search, [(one, fix) for one, fix in grounded if has_doubt or fix.basis != "doubted"])


def add_led_edit(exam: Examination) -> None:
    """Turns tiles together with what the host derives from them. The test must agree, or the user vouch."""
    if not exam.led.leads:
        return
    search, fix = _first_found(exam, [exam.led.space(exam.usable, below_listed=True)], is_led=True)
    if fix is None or not _if_grounded(exam, fix):
        return

    def of_others(refusals: Iterable[Refusal]) -> tuple[Refusal, ...]:
        return tuple(one for one in refusals if fix.changed_from.keys().isdisjoint(one.changed_from))

    exam.candidates = {key_of(fix): search.candidate_of(fix)}
    launch = replace(exam.launch, rejected=of_others(exam.launch.rejected), unproven=of_others(exam.launch.unproven))
    exam.publish(launch, closest=fix, smallest=fix, unproven_fix=None, recommended="closest", least=fix.shared)


def add_unproven_fix(exam: Examination) -> None:
    """Also turns the tiles that could not be judged, as `--tune` would."""
    failed, space = exam.search, exam.led.space(exam.usable, below_listed=True)
    assert failed is not None
    steps = (pair for pair in _first_steps(space).items() if pair[0] not in exam.led.leads)
    space = space.without([name for name, step in steps if exam.captured.looks_like_width(step)])
    unjudged = {*exam.led.leads, *(space.knobs.keys() - failed.space.knobs.keys() - exam.vetoes.keys())}
    _, fix = _first_found(exam, [space.vouched()], is_led=True) if unjudged else (None, None)
    if fix and unjudged & fix.changed_from.keys():
        exam.publish(unproven_fix=_as_unproven(fix))


def add_author_fix(exam: Examination) -> None:
    """Also turns, unchecked, the knobs that cut up a range but mean something more, such as the length of a chunk."""
    failed = exam.search
    assert failed is not None
    chunks = {name: safety for name, safety in failed.vetoed.items() if safety.is_chunk}
    if not chunks:
        return
    space = exam.captured.space(exam.usable, below_listed=True)
    others = space.knobs.keys() - chunks.keys() - (failed.space.knobs.keys() - failed.vetoed.keys())
    search = Search(space.without(others), exam.evaluator(), exam.context.device, is_patient=exam.measurer.is_patient)
    fix = search.closest()
    if fix is None:
        return
    reasons = [chunks[name].reason for name in fix.changed_from if name in chunks]
    if reasons:
        exam.publish(author_fix=replace(fix, reason="; ".join(reasons), recipe=None))


def try_setting(exam: Examination, setting: Setting) -> None:
    """Confirms a setting that was found for another device, in place of any search. It is published as `closest`."""
    space = exam.captured.space(range(len(exam.captured.configs))).reaching(setting, exam.captured.schedule)
    if candidate := space.nearest({**space.bases[0], **setting}):
        search = exam.search_in(space)
        if fits(search.evaluator.measure([candidate])[0], exam.context.device):
            exam.publish(closest=_if_grounded(exam, search.confirm(candidate)))
