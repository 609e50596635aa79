"""Decides what a finding tells the reader to do, in an order that every format keeps."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Evidence, Fix, Launch
from shmemdoctor.model.identity import grouped
from shmemdoctor.report import advice, words
from shmemdoctor.report.findings import Finding, Variant
from shmemdoctor.store.fixes import healed_as

_MOST_SHOWN = 3
WAYS_OUT = ("half-precision-fits", "unsearched", "untried-tiles", "fits-elsewhere")


class Passage(NamedTuple):
    kind: Literal["answer", "plain", "warning", "code", "table"]
    """Code is never wrapped. A table stands for the finding's own, and may have a sentence that can replace it."""
    text: str = ""
    label: str = ""
    """This word starts a new part of the prescription."""


def prescription_of(finding: Finding, *, with_command: bool = True) -> list[Passage]:
    """The heal comes first, since it needs no evidence. The edit follows as the way to more speed."""
    heal = list(_heal_passages(finding, with_command=with_command))
    edit = list(_edit_passages(finding, with_command=with_command))
    if heal and edit:
        edit[0] = edit[0]._replace(label="faster" if _is_edit_faster(finding) else "edit")
    return [*heal, *edit, *_unhealed_passages(finding)]


def _heal_passages(finding: Finding, *, with_command: bool) -> Iterator[Passage]:
    healed = [one for one in finding.deciding if one.launch.heal and one.launch.verdict != "fits"]
    if not healed:
        return
    yield _command_for([finding]) if with_command else Passage("answer", "`shmemdoctor run` heals it.")
    groups = grouped(healed, _heal_text)
    is_alike = len(groups) == 1 and len(healed) == len(finding.deciding)
    for group in groups[:_MOST_SHOWN]:
        where = "" if is_alike else f"{_some(map(finding.caption, group))}: "
        yield Passage("plain", where + _heal_text(group[0]))
    if groups[_MOST_SHOWN:]:
        yield Passage("plain", "--verbose shows the other heals.")
    yield Passage("plain", "Its launch, tiles and warps stay as they are.")


def _unhealed_passages(finding: Finding) -> Iterator[Passage]:
    unhealed = [one for one in finding.deciding if one.launch.unhealed]
    for group in grouped(unhealed, lambda one: one.launch.unhealed)[:_MOST_SHOWN]:
        where = "" if len(group) == len(finding.deciding) else f" on {_some(one.names for one in group)}"
        yield Passage("plain", f"`shmemdoctor run` cannot heal it{where}, because {group[0].launch.unhealed}.")


def _command_for(findings: Sequence[Finding]) -> Passage:
    """Returns the line that starts the program with these findings healed."""
    caught = [finding.launch for finding in findings if _is_caught(finding)]
    always = list(dict.fromkeys(map(healed_as, caught)))
    run = findings[0].runs[0]
    if (run.program or "").endswith(".ipynb"):
        arguments = f"always={always}" if always else ""
        return Passage("code", f"import shmemdoctor; shmemdoctor.heal({arguments})  # in the first cell")
    flags = "".join(f"--always {shlex.quote(name)} " for name in always)
    return Passage("code", f"shmemdoctor run {flags}-- {words.command_text(run)}")


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_SHOWN
    return "; ".join(distinct[:_MOST_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _is_caught(finding: Finding) -> bool:
    """Of a program's own tries, `run` heals the last by itself if it knows that to be the last."""
    heals = [one.launch.heal for one in finding.variants if one.launch.heal]
    return bool(heals) and all(heal.is_caught for heal in heals)


def _heal_text(variant: Variant) -> str:
    """GPUs that share a heal differ in its space, so that is told only for one."""
    return advice.heal_text(variant.launch, with_space=len(variant.runs) == 1)


def _is_edit_faster(finding: Finding) -> bool:
    launches = [one.launch for one in finding.deciding]
    pairs = [(launch.heal, launch.fix) for launch in launches if launch.heal and launch.fix]
    return any(heal.swapped or (fix.speed and fix.speed.gain > 1) for heal, fix in pairs)


def _edit_passages(finding: Finding, *, with_command: bool) -> Iterator[Passage]:
    launch = finding.launch
    if launch.verdict != "fails" and not finding.has_fix:
        yield from _broken_config(finding)
        return
    yield from _one_answer(finding) if finding.has_one_answer else _several_answers(finding)
    if with_command:
        yield from _without_heals([finding])
    yield from _edits_of(launch.fix) if finding.has_one_answer and launch.fix else _edits_for_each(finding)
    for remedy in dict.fromkeys(one.launch.remedy for one in finding.deciding if one.launch.fix and one.launch.remedy):
        yield Passage("warning", f"The driver then refuses the launch: {remedy}")
    yield from _for_the_author(finding)


def _broken_config(finding: Finding) -> Iterator[Passage]:
    curable = [one for one in finding.variants if any(config.fits for config in one.launch.configs)]
    if finding.launch.verdict != "broken" or not curable:
        return
    yield Passage("answer", "Remove the config that does not compile. It ends the whole autotune, though others fit.")
    if len(curable) < len(finding.variants):
        yield Passage("warning", f"That is enough only here: {_some(map(finding.caption, curable))}.")


def fix_of(fix: Fix, launch: Launch, purpose: str = "") -> list[Passage]:
    answer = f"{purpose}{advice.whole_change_of(fix, launch)}. {advice.effect_of(fix, launch)}"
    sentences = advice.evidence_text(fix, launch)
    return [Passage("answer", answer), Passage("warning" if advice.doubts_of(fix) else "plain", sentences)]


def how_to_apply(findings: Sequence[Finding]) -> list[Passage]:
    """Says how to get past these failures with no change to the source, and what would still fail."""
    if steps := _without_heals(findings):
        return steps
    if not any(finding.has_heal for finding in findings):
        return []
    opening = Passage("plain", "To have them healed, start the program on the GPU like this:")
    return [opening, _command_for(findings), *_still_failing(findings, lambda launch: launch.heal is not None)]


def _without_heals(findings: Sequence[Finding]) -> list[Passage]:
    """Says how to apply, from outside, the edits of launches that have no heal."""
    launches = (one.launch for finding in findings for one in finding.deciding)
    ready = [launch for launch in launches if _has_recipe(launch) and not launch.heal]
    if not ready:
        return []
    run = findings[0].runs[0]
    opening = f"To get the {'fix' if len(findings) == 1 else 'fixes'} with no edit"
    still = _still_failing(findings, lambda launch: launch.heal is not None or _has_recipe(launch))
    needs_retile = not all(launch.fix is launch.fewer_stages for launch in ready)
    if not needs_retile and all(map(_is_healed_unforeseen, ready)):
        return [Passage("plain", f"{opening}, start the program on the GPU like this:"), _command_for(findings), *still]
    if (run.program or "").endswith(".ipynb"):
        return []
    flags = "--retile --write-fixes" if needs_retile else "--write-fixes"
    text = f"{opening}, check again with {flags} fixes.toml, and start the program like this:"
    command = f"shmemdoctor run --fixes fixes.toml -- {words.command_text(run)}"
    return [Passage("plain", text), Passage("code", command), *still]


def _is_healed_unforeseen(launch: Launch) -> bool:
    """Tells whether `run` lowers the stages in this language, although `check` builds no heal to show for it."""
    abilities = abilities_for(launch)
    return bool(abilities.fewer_stages_on) and not abilities.foresees_heals


def _still_failing(findings: Sequence[Finding], is_served: Callable[[Launch], bool]) -> list[Passage]:
    pairs = [(finding, one) for finding in findings for one in finding.deciding]
    stuck = [(finding, one) for finding, one in pairs if one.launch.remedy or not is_served(one.launch)]
    left = [f"{finding.title} on {one.names}" for finding, one in stuck]
    return [Passage("warning", f"That still leaves a failure of {_some(left)}.")] if left else []


def others_text(finding: Finding, *, with_alternatives: bool = True) -> str:
    """Counts what `--verbose` would add."""
    launch, parts = finding.launch, []
    number = len(advice.alternatives_of(launch))
    if number and with_alternatives:
        parts.append(f"{words.count(number, 'other setting')} that {'fits' if number == 1 else 'fit'}")
    if number := len(launch.rejected) + len(launch.unproven):
        parts.append(f"{words.count(number, 'setting')} that {'was' if number == 1 else 'were'} ruled out")
    if len(finding.variants) > 1:
        parts.append("each GPU and launch in full" if len(finding.devices) > 1 else "each launch in full")
    return f"--verbose shows {words.listed(parts)}." if parts else ""


def _one_answer(finding: Finding) -> Iterator[Passage]:
    fixed = [(one.launch.fix, one.launch) for one in finding.deciding if one.launch.fix]
    if fixed:
        fix, launch = min(fixed, key=lambda pair: get_args(Evidence).index(pair[0].evidence))  # it speaks for all
        answer, grounds = fix_of(fix, launch)
        is_alike = len({one.shared for one, _ in fixed}) == 1
        yield answer if is_alike else Passage("answer", f"{advice.whole_change_of(fix, launch)}.")
        yield grounds
    else:
        yield Passage("answer", finding.launch.remedy or advice.no_fix_text(finding.launch))
    if finding.table:
        fitting = [run.device.name for _, run in finding.fitting]
        is_simple = fitting and len({(one.launch.required, one.launch.available) for one in finding.deciding}) == 1
        yield Passage("table", f"It was seen to fit as written on {words.listed(fitting)}." if is_simple else "")
    yield from _portable(finding)
    yield from _sizes(finding)
    if not fixed:
        yield from _ways_out(finding, finding.deciding[0])


def _several_answers(finding: Finding) -> Iterator[Passage]:
    yield Passage("answer", f"It depends on the {finding.varies_by}.")
    yield Passage("table")
    fixes = [one.launch.fix for one in finding.deciding if one.launch.fix]
    if any(fix.basis in ("test", "vouched", "unchecked", None) for fix in fixes):
        yield Passage("warning", "Not every change has evidence from the code: --verbose says what each rests on.")
    elif not all(fix.has_only_fewer_stages for fix in fixes):
        yield Passage("plain", "Run your tests to confirm each change. --verbose has the evidence for it.")
    if speeds := {fix.speed.method for fix in fixes if fix.speed and fix.speed.gain > 1}:
        text = f"They were chosen for their {words.listed(sorted(speeds))} speed; --prefer closest changes less."
        yield Passage("plain", text)
    yield from _portable(finding)
    yield from _sizes(finding)
    stuck = finding.stuck
    for alike in grouped(stuck, lambda one: advice.no_fix_text(one.launch))[:_MOST_SHOWN]:
        yield Passage("plain", f"{_some(map(finding.caption, alike))}: {advice.no_fix_text(alike[0].launch)}")
    if stuck:
        yield from _ways_out(finding, stuck[0])


def _sizes(finding: Finding) -> Iterator[Passage]:
    if sum(len(one.runs) for one in finding.variants) > sum(len(one.runs) for one in finding.deciding):
        yield Passage("plain", "The line fails at several sizes. This is for the largest; --verbose has the rest.")


def _portable(finding: Finding) -> list[Passage]:
    if not finding.portable:
        return []
    texts = dict.fromkeys(text for variant in finding.deciding for text in _portable_texts(finding, variant))
    return [Passage("plain", text) for text in texts][:_MOST_SHOWN]


def _portable_texts(finding: Finding, variant: Variant) -> Iterator[str]:
    launch, run = variant.launch, variant.runs[0]
    number, which = finding.siblings(run).number_of(launch), finding.which(launch, run)
    for portable in (one for one in finding.portable if one.number == number):
        if portable.setting is None:
            whose = f", for launch {which}" if which else ""
            yield f"No one setting was found for all of these GPUs{whose}."
        fixes = (launch.fix, launch.closest, launch.smallest)
        if fix := next((one for one in fixes if one and one.setting == portable.setting), None):
            is_everywhere = portable.shared.keys() >= {one.device.name for one in finding.runs}
            gpus = "all of the GPUs that were checked" if is_everywhere else ", ".join(portable.shared)
            where = f"launch {which} on {gpus}" if which else f"on {gpus}"
            change = advice.whole_change_of(fix, launch) + "".join(f" ({doubt})" for doubt in advice.doubts_of(fix))
            is_said = finding.has_one_answer and fix is launch.fix
            yield f"The fix fits {where}." if is_said else f"One setting fits {where}: {change}."


def _ways_out(finding: Finding, variant: Variant) -> Iterator[Passage]:
    launch, where = variant.launch, f"{finding.caption(variant)}, " if len(finding.deciding) > 1 else ""
    if launch.remedy:
        return
    if refusals := launch.rejected or launch.unproven:
        yield Passage("plain", f"{where}{words.refusal_text(refusals[0], launch)}.")
    for cause in launch.causes:
        if cause.code in WAYS_OUT:
            text = f"{where}{cause.message}."
            yield Passage("plain", text[0].upper() + text[1:])
    if launch.search == "complete" and not (launch.usage or launch.error):
        yield Passage("plain", advice.OTHER_TRITONS)


def _edits_of(fix: Fix, opening: str = "To make the change yourself,") -> Iterator[Passage]:
    for edits in grouped(fix.edits, lambda edit: edit.site):
        yield Passage("plain", f"{opening} at {words.short_site(edits[0].site)}:")
        yield from (Passage("code", edit.text) for edit in edits)
        opening = "And"


def _edits_for_each(finding: Finding) -> Iterator[Passage]:
    fixed = [(one, one.launch.fix) for one in finding.deciding if one.launch.fix and one.launch.fix.edits]
    groups = grouped(fixed, lambda pair: (pair[1].edits, finding.which(pair[0].launch, pair[0].runs[0])))
    for group in groups[:_MOST_SHOWN]:
        first, fix = group[0]
        names = words.run_names(run for variant, _ in group for run in variant.runs)
        which = finding.which(first.launch, first.runs[0])
        yield from _edits_of(fix, f"The edit for {names}, launch {which}, is" if which else f"The edit for {names} is")
    if groups[_MOST_SHOWN:]:
        yield Passage("plain", "--verbose shows the other edits.")
    if not finding.runs[0].tests and any(fix.wiring for _, fix in fixed):
        yield Passage("plain", "--write-patch FILE writes such edits as one diff, where it safely can.")


def _for_the_author(finding: Finding) -> list[Passage]:
    for variant in finding.deciding:
        if fix := variant.launch.author_fix:
            where = f" on {variant.names}" if len(finding.deciding) > 1 else ""
            passages = fix_of(fix, variant.launch, f"For the kernel's author{where}: ")
            return [*passages, *_edits_of(fix, "The edit is")]
    return []


def _has_recipe(launch: Launch) -> bool:
    return bool(launch.fix and launch.fix.recipe)
