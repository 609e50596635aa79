"""Finds the remedies of a launch that fails. `REMEDIES`, at the end, lists them in the order in which they are sought.

A new remedy is one function, which publishes what it finds, and one row there.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shmemdoctor.analysis.estimate import UnmodelledError
from shmemdoctor.analysis.ranking import Ranking, with_more_stages, with_recommendation
from shmemdoctor.analysis.search import Search
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.analysis.verdicts import excess, fits, refusal_of, why_less_shared
from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer
from shmemdoctor.examination.safety import LaunchEvaluator, SafetyCheck
from shmemdoctor.examination.survey import fix_to_patch, survey_of
from shmemdoctor.healing.room import Oversized, most_promising
from shmemdoctor.languages import abilities_for
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Config, Device, Dispatch, Fix, Footprint, Heal, Launch, Refusal, Resource, Setting, Veto
from shmemdoctor.model.footprint import HEALABLE, LAUNCH_OPTIONS
from shmemdoctor.protocol import Found
from shmemdoctor.source.sites import excerpts_for
from shmemdoctor.system import debug
from shmemdoctor.system.slots import Purpose

_TIMED = 5  # settings on a shortlist that a GPU times


class Examination:
    """Holds one launch, and what has been found out about it so far."""

    def __init__(self, found: Found, captured: CapturedLaunch, context: Context, measurer: Measurer) -> None:
        self.found, self.captured, self.context, self.measurer = found, captured, context, measurer
        self.footprints: list[Footprint] = []
        """There is one for each config."""
        self.candidates: dict[str, Candidate] = {}
        """These are the candidates behind the fixes, by `key_of`."""
        self.search: Search | None = None
        """This is the last search for an edit."""
        self.uses_tensor_cores: bool | None = None
        """The heal's binary shows this."""

    @functools.cached_property
    def vetoes(self) -> dict[str, str]:
        """Returns the knobs that change the kernel's results, here or at another launch, each with its reason."""
        named = (veto for veto in self.context.vetoes if veto.kernel == self.captured.name)
        return {veto.knob: veto.reason for veto in named if veto.source == self.captured.source}

    @property
    def launch(self) -> Launch:
        return self.found.launch

    @property
    def usable(self) -> list[int]:
        """Returns the configs from which an edit may start."""
        overflows = self.launch.verdict == "fails"
        return [index for index, found in enumerate(self.footprints) if not (overflows and found.problem)]

    def publish(self, launch: Launch | None = None, **findings: Any) -> None:
        """Sends a finding at once, so that it survives whatever happens to the next step."""
        launch = replace(launch or self.launch, **findings)
        if launch.verdict in ("fails", "broken"):
            error = self.captured.error_line(launch) if launch.verdict == "fails" else None
            launch = replace(launch, excerpts=excerpts_for(launch, self.context.sites), error=error)
        self.found = replace(self.found, launch=launch)
        self.context.channel.send(self.found)

    @functools.cached_property
    def led(self) -> CapturedLaunch:
        """Returns the launch whose knobs also turn what the host derives from them."""
        return self.captured.led_by_host() or self.captured

    def evaluator(self, safety: SafetyCheck | None = None, captured: CapturedLaunch | None = None) -> LaunchEvaluator:
        is_widened = any(buffer.widened_from for buffer in self.launch.buffers)
        has_none = is_widened if self.uses_tensor_cores is None else not self.uses_tensor_cores
        unrolls = has_none and abilities_for(self.launch).ranks_edits and not self.context.device.is_amd
        captured = captured or self.captured
        return LaunchEvaluator(captured, self.launch, self.measurer, self.context, safety, unrolls_dots=unrolls)

    def search_in(self, space: Space, headroom: int = 0, *, is_led: bool = False) -> Search:
        """Starts a search that accepts only safe settings."""
        device, captured = self.context.device, self.led if is_led else self.captured
        vetoes = {name: reason for name, reason in self.vetoes.items() if name not in captured.leads}
        safety = SafetyCheck(captured, space, self.measurer.pool.sibling(), self.context.plan, vetoes)
        room = replace(device, shared_memory=device.shared_memory - headroom)
        return Search(space, self.evaluator(safety, captured), room, is_patient=self.measurer.is_patient)

    def vetoes_any(self, fixes: Iterable[Fix | None], search: Search) -> bool:
        """Takes note of what the search has ruled out, and tells whether that includes a knob of these fixes."""
        self.vetoes.update({name: safety.objection for name, safety in search.vetoed.items()})
        return any(name in self.vetoes for fix in fixes if fix for name in fix.changed_from)


def key_of(fix: Fix) -> str:
    return repr((fix.setting, fix.changed_from))


class Healed(NamedTuple):
    footprints: list[Footprint]
    """These are the launch's own, with the heal's in place of each config that it has healed."""
    heal: Heal | None = None
    reason: str | None = None
    """This is why there is none, if one was tried."""


def _add_heal(exam: Examination) -> None:
    healed = heal_of(exam, exam.launch)
    exam.publish(heal=healed.heal, unhealed=healed.reason)
    if healed.heal:
        exam.uses_tensor_cores = healed.footprints[healed.heal.config].uses_tensor_cores


def heal_of(exam: Examination, launch: Launch) -> Healed:
    """Builds the heal that `run` would make of a launch, with the code that `run` uses."""
    is_broken, device, dispatches = launch.verdict == "broken", exam.context.device, exam.captured.dispatches()
    footprints, heals, reasons = list(exam.footprints), [], []
    # An autotuner needs one config that fits, but none that is broken or that the driver refuses.
    needs_all = is_broken or _is_refused_at_launch(launch)
    configs = _broken(launch) if is_broken else _failing(launch, footprints, dispatches, device)
    for batch in [configs] if needs_all else [[config] for config in configs]:
        wanted = (exam.captured.healing(config, exam.context.options.prefer, is_broken=is_broken) for config in batch)
        compilations = [compilation for compilation in wanted if compilation]
        if len(compilations) < len(batch):
            break
        for config, found in zip(batch, exam.measurer.measure(compilations, "binary"), strict=True):
            reason = _reason_in(found, dispatches[config], device)
            if reason:
                reasons.append(reason)
            elif found.heal:
                footprints[config] = found
                heals.append(replace(found.heal, config=config))
            outcome = f"has no heal: {reason}" if reason else f"is healed to {found.shared} B"
            debug.log("search", f"{launch.kernel} {launch.configs[config].setting} {outcome}")
        if heals and not (needs_all and reasons):
            return Healed(footprints, heals[0])
    return Healed(footprints, None, next(iter(reasons), None))


def has_healable_limit(launch: Launch) -> bool:
    return launch.resource in _healable_in(launch)


def _healable_in(launch: Launch) -> set[Resource | None]:
    abilities = abilities_for(launch)
    has_heal: dict[Resource, object] = {
        "shared_memory": True,
        "tensor_memory": abilities.heals_tensor_memory,
        "grid": abilities.folds_grids_on,
        "threads": abilities.caps_registers_on,
    }
    return {resource for resource, has_one in has_heal.items() if has_one}


def _is_refused_at_launch(launch: Launch) -> bool:
    """A language with no search has a `remedy` for an overflow too."""
    return launch.is_refused and launch.resource not in HEALABLE


def _failing(launch: Launch, footprints: list[Footprint], dispatches: Sequence[Dispatch], device: Device) -> list[int]:
    """Returns the configs to heal: all that the driver refuses, or else the best of those that do not load."""
    if launch.verdict != "fails" or not has_healable_limit(launch):
        return []
    if _is_refused_at_launch(launch):
        return [
            index for index, pair in enumerate(zip(footprints, dispatches, strict=True)) if refusal_of(*pair, device)
        ]
    indices = [index for index, config in enumerate(launch.configs) if config.resource in _healable_in(launch)]
    # `run` heals only against the GPU's own limit, and never sees a kernel that a lower one has stopped.
    indices = [index for index in indices if not why_less_shared(footprints[index], device)]
    return [indices[place] for place in most_promising([_described(launch.configs[index]) for index in indices])]


def _described(config: Config) -> Oversized:
    tiles = {name: value for name, value in config.setting.items() if name not in LAUNCH_OPTIONS}
    return Oversized(config.shared or 0, int(config.setting.get("num_warps") or 0), repr(tiles))


def _broken(launch: Launch) -> list[int]:
    """Returns the configs to heal. A compiler that aborts ends the program first, and no heal mends a kernel's code."""
    problems = {index: config.problem for index, config in enumerate(launch.configs) if config.problem}
    fatal = {index: problem for index, problem in problems.items() if problem.kind != "rejected"}
    deciding = fatal or dict(list(problems.items())[:1])  # an autotuner that has skipped them all launches the first
    is_hopeless = any(one.kind == "crash" or one.stage in (None, "frontend", "ttir") for one in deciding.values())
    return [] if is_hopeless or launch.remedy else list(deciding)


def _reason_in(found: Footprint, dispatch: Dispatch, device: Device) -> str | None:
    """Says why this is no heal, if it is none. A heal must load, and pass the driver too."""
    if found.problem:
        return f"building it ended early ({found.problem.headline})"
    if not found.heal:
        return found.unhealed or "the compiler gave no answer"
    if passed := excess(found, device):
        return f"its new binary still needs too much ({passed.resource.replace('_', ' ')}: {passed.required})"
    refusal = refusal_of(found, dispatch, device)
    return refusal.cause.message if refusal else None


class Shortlist(NamedTuple):
    search: Search
    entries: Sequence[tuple[Candidate, Fix]] = ()
    """The fastest comes first."""
    unmodelled: str | None = None


def _add_edits(exam: Examination) -> None:
    """Finds the closest, the smallest and the fastest setting."""
    options = exam.context.options
    is_timed = exam.context.task.host is not None and options.retiles
    while True:  # looking for the smallest or the fastest setting may rule out a knob of another
        search, closest = _closest(exam)
        exam.publish(closest=closest, smallest=None)
        smallest = search.smallest() or closest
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
    found = [(search.candidate_of(fix), fix) for fix in (closest, smallest) if fix]
    exam.candidates = {key_of(fix): candidate for candidate, fix in (*found, *shortlist.entries)}
    exam.search = search


def _closest(exam: Examination) -> tuple[Search, Fix | None]:
    """Tiles below those that the author listed come second, and those below the usual least come last."""
    listed, smaller = (exam.captured.space(exam.usable, below_listed=below) for below in (False, True))
    search, closest = _first_found(exam, (listed, smaller) if listed.knobs != smaller.knobs else (listed,))
    return search, closest or _closest_with_finer_tiles(exam, search)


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
    space = with_more_stages(space, exam.captured.schedule, device)
    search = exam.search_in(space, device.shared_memory - done.device.shared_memory)
    search.inherit(done)
    search.screen()
    if not search.space.knobs.keys() >= closest.changed_from.keys():
        return Shortlist(search)
    try:
        return Shortlist(search, Ranking(search, start).shortlist(length))
    except UnmodelledError as error:
        return Shortlist(search, unmodelled=str(error))


def _add_led_edit(exam: Examination) -> None:
    """Turns tiles together with what the host derives from them. The test must agree, or the user vouch."""
    search, fix = _first_found(exam, [exam.led.space(exam.usable, below_listed=True)], is_led=True)
    if fix is None or (fix.basis == "doubted" and fix.evidence != "interpreted"):
        return

    def of_others(refusals: Iterable[Refusal]) -> tuple[Refusal, ...]:
        return tuple(one for one in refusals if fix.changed_from.keys().isdisjoint(one.changed_from))

    rejected, unproven = of_others(exam.launch.rejected), of_others(exam.launch.unproven)
    exam.candidates = {key_of(fix): search.candidate_of(fix)}
    exam.publish(
        closest=fix, smallest=fix, recommended="closest", least=fix.shared, rejected=rejected, unproven=unproven
    )


def _add_unproven_fix(exam: Examination) -> None:
    """Turns every tile that nothing has ruled out, as `--tune` would."""
    _, fix = _first_found(exam, [exam.led.space(exam.usable, below_listed=True).vouched()], is_led=True)
    if fix:
        exam.publish(unproven_fix=replace(fix, basis="unproven", recipe=None, wiring=None))


def _add_author_fix(exam: Examination) -> None:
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


def _add_survey(exam: Examination) -> None:
    fix = fix_to_patch(exam.launch, exam.context.options.prefer)
    if fix and abilities_for(exam.launch).patches_edits:
        exam.publish(survey=survey_of(exam, fix, exam.candidates[key_of(fix)]))


def try_setting(exam: Examination, setting: Setting) -> None:
    """Confirms a setting that was found for another device, in place of any search. It is published as `closest`."""
    space = exam.captured.space(range(len(exam.captured.configs))).reaching(setting, exam.captured.schedule)
    if candidate := space.nearest({**space.bases[0], **setting}):
        search = exam.search_in(space)
        if fits(search.evaluator.measure([candidate])[0], exam.context.device):
            exam.publish(closest=search.confirm(candidate))


def _may_have_unproven_fix(exam: Examination) -> bool:
    return not exam.launch.closest and bool(exam.launch.unproven or exam.led.leads)


class RemedyStep(NamedTuple):
    name: str
    add: Callable[[Examination], None]
    is_wanted: Callable[[Examination], bool] = lambda _: True
    purpose: Purpose = "search"


HEAL = RemedyStep("a heal", _add_heal, lambda exam: exam.context.options.finds_heal, "heal")
REMEDIES = (
    HEAL,
    RemedyStep("edits", _add_edits),
    RemedyStep(
        "an edit that the host follows", _add_led_edit, lambda exam: not exam.launch.closest and bool(exam.led.leads)
    ),
    RemedyStep("an unproven edit", _add_unproven_fix, _may_have_unproven_fix),
    RemedyStep("a change by its author", _add_author_fix, lambda exam: exam.launch.closest is None),
    RemedyStep("what decides its need", _add_survey, lambda exam: exam.context.options.write_patch is not None),
)
