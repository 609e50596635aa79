"""Words what to do about a launch or a finding: the heal and the edit, their evidence and their cost."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from shmemdoctor.model import Device, Evidence, Execution, Fix, Launch
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import words

if TYPE_CHECKING:
    from shmemdoctor.report.findings import Finding, Variant

_CONFIRM = "Run your tests to confirm it."
_GROUNDS = {
    "schedule": f"The tiles do not change. {_CONFIRM}",
    "option": f"The kernel's generator offers this choice. {_CONFIRM}",
    "code": f"The evidence is the kernel's code{{reason}}. {_CONFIRM}",
    "code_and_test": f"The evidence is a test on the CPU, and the kernel's code{{reason}}. {_CONFIRM}",
    "doubted": f"The code leaves a doubt, so watch for this{{reason}}. {_CONFIRM}",
    "test": f"A test on the CPU saw no difference at these sizes. The code alone is no evidence{{reason}}. {_CONFIRM}",
    "vouched": f"There is NO EVIDENCE for this tile, beyond your word{{reason}}. {_CONFIRM}",
    "unproven": "It is UNPROVEN{reason}.",
    "unchecked": "By the code this SIZE HAS A MEANING, so all code that shares it must change too{reason}.",
}
_DOUBTS = {
    "doubted": "with a doubt",
    "test": "only tested",
    "vouched": "NO EVIDENCE",
    "unproven": "UNPROVEN",
    "unchecked": "A SHARED SIZE",
}
_NAMES = {"fastest": "the most speed", "closest": "the least change", "smallest": "the least memory"}
FITS = "fits as written"
_OTHER_TRITONS = "Another Triton may need less. That was not measured: --triton VERSION compares them."
_MOST_SHOWN = 3
WAYS_OUT = ("half-precision-fits", "unsearched", "untried-tiles", "fits-elsewhere")


class Passage(NamedTuple):
    kind: Literal["answer", "plain", "warning", "code", "table"]
    """Code is never wrapped. A table stands for the finding's own, and may have a sentence that can replace it."""
    text: str = ""
    label: str = ""
    """This word starts a new part of the prescription."""


def _change_of(fix: Fix) -> str:
    return words.change_text(fix) or f"use only the kernel's own config {words.setting_text(fix.setting)}"


def _config_of(fix: Fix, launch: Launch) -> str:
    """Names the autotune config that the fix starts from, where the same change to another may not fit."""
    varying = (name for name in fix.setting if words.varies(name, launch))
    others = {name: fix.setting[name] for name in varying if name not in fix.changed_from}
    return f" in the config with {words.setting_text(others)}" if others and fix.changed_from and not fix.pastes else ""


def _whole_change_of(fix: Fix, launch: Launch) -> str:
    return _change_of(fix) + _config_of(fix, launch)


def fix_of(fix: Fix, launch: Launch, purpose: str = "") -> list[Passage]:
    """Says what changes and to what effect, and then what the fix rests on and how fast it is."""
    effect = "It then compiles and fits." if launch.verdict == "broken" else "It then fits."
    if launch.resource == "shared_memory" and fix.shared:
        effect = f"It then needs {words.kibibytes(fix.shared)} KiB."
    answer = Passage("answer", f"{purpose}{_whole_change_of(fix, launch)}. {effect}")
    evidence = " ".join([*_grounds_of(fix), *_speed_of(fix, launch)])
    return [answer, Passage("warning" if doubts_of(fix) else "plain", evidence)]


def doubts_of(fix: Fix) -> list[str]:
    """Returns what a reader must know even where there is room for only a word."""
    doubts = [_DOUBTS[fix.basis]] if fix.basis in _DOUBTS else []
    return [*doubts, "slow: spills heavily"] if fix.spills_heavily else doubts


def _grounds_of(fix: Fix) -> list[str]:
    reason = words.short_site(fix.reason)
    found = [_GROUNDS[fix.basis].format(reason=reason and f": {reason}")] if fix.basis else []
    if fix.has_only_fewer_stages:
        found = ["Only the stages change."]
    if not fix.basis and fix.evidence != "executed":
        is_tested = fix.evidence == "interpreted"
        found.append("A test on the CPU saw no difference." if is_tested else "It was compiled, and not run.")
    if fix.basis == "unproven":
        found += ["A test on the CPU saw no difference."] if fix.evidence == "interpreted" else []
        found.append("Run your tests with it before you rely on it.")
    if fix.pastes:
        found.append("The program was compiled again with it, to confirm that it fits.")
    if fix.evidence == "executed":
        found.append(_execution_text(fix.execution))
    return found


def _execution_text(execution: Execution | None) -> str:
    error = execution and execution.max_error
    return f"It ran correctly on the GPU{'' if error is None else f', within {error:.2g} of the reference'}."


def heal_text(launch: Launch, *, with_space: bool = True) -> str:
    heal = launch.heal
    assert heal is not None
    changes = []
    if heal.stages != heal.stages_before:
        changes.append(f"{words.count(heal.stages, 'stage')} instead of {heal.stages_before}")
    if heal.has_older_instructions:
        changes.append("older matrix instructions")
    if heal.swapped:
        space = f" ({heal.space / (1 << 20):.1f} MiB for all blocks)" if with_space else ""
        changes.append(f"{words.kibibytes(heal.swapped)} KiB swapped to global memory{space}")
    if heal.registers:
        changes.append(f"at most {heal.registers} registers a thread")
    if heal.folded_axis:
        changes.append(f"axis {heal.folded_axis} of its grid folded into axis 0")
    one_config = "Each config that needs it" if launch.is_refused else "One of its configs"
    subject = one_config if launch.configs[1:] else "The kernel"
    rebuilt = f"{subject} is rebuilt with {words.listed(changes)}" if changes else f"{subject} is rebuilt"
    need = f", and then needs {words.kibibytes(heal.shared)} KiB" if heal.saves_memory else ""
    need += " of shared memory" if need and launch.resource not in (None, "shared_memory") else ""
    sentences = [f"{rebuilt}{need}."]
    if heal.folded_axis:
        sentences.append("Each block sees the ids that it would have seen.")
    if heal.has_older_instructions:
        sentences.append("The last bits of its result may differ.")
    if heal.execution:
        sentences.append(_execution_text(heal.execution))
    if heal.execution and heal.execution.milliseconds is not None:
        sentences.append(f"It took {heal.execution.milliseconds:.3g} ms.")
    return " ".join(sentences)


def _speed_of(fix: Fix, launch: Launch) -> list[str]:
    found = []
    speed = fix.speed
    if speed and speed.milliseconds is not None:
        found.append(f"It took {speed.milliseconds:.3g} ms on the {speed.card}.")
    elif fix.execution and fix.execution.milliseconds is not None:
        found.append(f"It took {fix.execution.milliseconds:.3g} ms.")
    if speed and speed.gain != 1 and launch.closest:
        how = f"By an estimate for the {speed.card}, it is" if speed.method == "estimated" else "That is"
        found.append(f"{how} {speed.factor} times as fast as the least change ({_change_of(launch.closest)}).")
        if speed.is_small_launch:
            found.append(
                "This launch leaves most of the GPU idle, which favours small tiles. "
                "If yours are larger, check those, or give --prefer closest."
            )
    if launch.untimed:
        found.append(f"The settings were not timed, because {launch.untimed}.")
    if fix.spills_heavily:
        found.append(f"Expect it to be slow: it SPILLS HEAVILY, {fix.spills} B of registers a thread.")
    return found


def details_of(fix: Fix) -> str:
    facts = [words.setting_text(fix.setting), f"{fix.shared} B of shared memory"]
    if fix.registers is not None:
        facts.append(f"{fix.registers} registers")
    if fix.spills is not None:
        facts.append(f"{fix.spills} B spilled a thread" if fix.spills else "no spills")
    if fix.blocks_per_sm is not None:
        facts.append(f"{words.count(fix.blocks_per_sm, 'block')} per SM")
    if not fix.listed:
        facts.append("these tiles and warps are not among the kernel's own configs")
    return "; ".join(facts)


def choices_of(launch: Launch) -> list[tuple[list[str], Fix]]:
    """Returns each working setting once, with the values of `--prefer` that choose it."""
    fixes = [(name, getattr(launch, name)) for name in _NAMES if getattr(launch, name)]
    found = []
    for group in grouped(fixes, lambda pair: repr(pair[1].setting)):
        speed = next((fix.speed for _, fix in group if fix.speed), None)
        found.append(([name for name, _ in group], replace(group[0][1], speed=speed)))
    return found


def alternatives_of(launch: Launch) -> list[tuple[str, Fix]]:
    """Returns the working settings that are not recommended, with what each is best at."""
    others = (pair for pair in choices_of(launch) if launch.fix and pair[1].setting != launch.fix.setting)
    return [(words.listed(_NAMES[name] for name in names), fix) for names, fix in others]


def no_fix_text(launch: Launch) -> str:
    if launch.search == "skipped" and launch.heal:
        return "None was searched for, since the kernel is the engine's. --write-patch asks for one."
    if launch.search == "skipped":
        return "No setting was searched for." + ("" if launch.usage else " Run without --quick to get one.")
    if launch.unproven_fix:
        return "No edit is shown to be safe, but one fits."
    least = f" The smallest that was tried needs {words.kibibytes(launch.least)} KiB." if launch.least else ""
    if launch.search == "cut_short":
        return f"The search was cut short before it found a safe setting.{least}"
    return words.nothing_fits_text(launch, least)


def brief(launch: Launch, devices: Sequence[Device]) -> str:
    """Returns what, where and what to do, in a few plain lines."""
    lines = [words.headline(launch, devices), f"at {words.short_site(launch.site)}"]
    if launch.required is not None:
        lines[1] += f": {words.figures_text(launch)}"
    lines += filter(None, ("" if launch.tests else words.origin_text(launch), words.generated_text(launch)))
    if launch.ruling:
        lines.append(f"{launch.ruling.outcome}: {launch.ruling.message}")
    if launch.problem:
        lines.append(launch.problem.message)
    if launch.heal and launch.verdict != "fits":
        lines.append(f"fix: start the program with `shmemdoctor run -- COMMAND`. {heal_text(launch, with_space=False)}")
    elif launch.verdict == "fails" and not (launch.fix or launch.remedy):
        lines.append(no_fix_text(launch))
    others = ("to try", launch.unproven_fix), ("fix for the author", launch.author_fix)
    for label, fix in (("edit" if launch.heal else "fix", launch.fix), *others):
        if fix:
            text = " ".join(passage.text for passage in fix_of(fix, launch))
            lines.append(f"{label}: {text}")
            lines += [f"  {words.short_site(edit.site)}: {edit.text}" for edit in fix.edits]
    if launch.remedy:
        lines.append(f"{'fix' if launch.is_refused_when_healed else 'edit'}: {launch.remedy}")
    return "\n".join(lines)


def failure_line(launch: Launch, device: Device) -> str:
    """Returns the line that tells of a failure before there is a report."""
    return _one_line(f"found: {words.headline(launch, [device])}, at {words.short_site(launch.site)}")


def heal_line(launch: Launch, device: Device) -> str:
    which = f"{launch.kernel} on {device.name}, at {words.short_site(launch.site)}"
    if launch.heal is None:
        return _one_line(f"no heal: `shmemdoctor run` cannot heal {which}, because {launch.unhealed}")
    return _one_line(f"heal: `shmemdoctor run` heals {which}. {heal_text(launch, with_space=False)}")


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def answer_of(launch: Launch) -> str:
    """Returns what to do about a launch, in a few words."""
    if fix := launch.fix:
        doubts = ["in one autotune config", *doubts_of(fix)] if _config_of(fix, launch) else doubts_of(fix)
        return _change_of(fix) + (f" ({', '.join(doubts)})" if doubts else "")
    if launch.verdict == "fits":
        return FITS
    if launch.remedy or launch.search == "skipped":
        return launch.remedy or "no fix was searched for"
    if fix := launch.unproven_fix:
        return f"{_change_of(fix)} ({', '.join(doubts_of(fix))})"
    if launch.heal:
        return "no edit; run heals it"
    return "only its author can fix it" if launch.author_fix else "no fix was found"


def prescription_of(finding: Finding, *, with_command: bool = True) -> list[Passage]:
    """The heal comes first, since it needs no evidence. The edit follows as the way to more speed."""
    heal = list(_heal_passages(finding, with_command=with_command))
    edit = list(_edit_passages(finding, with_command=with_command))
    if heal and edit:
        pairs = [(launch.heal, launch.fix) for launch, _ in finding.deciding if launch.heal and launch.fix]
        is_faster = any(healed.swapped or (fix.speed and fix.speed.gain > 1) for healed, fix in pairs)
        edit[0] = edit[0]._replace(label="faster" if is_faster else "edit")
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
    is_folded = any(one.launch.heal and one.launch.heal.folded_axis for one in healed)
    yield Passage("plain", f"Its {'' if is_folded else 'launch, '}tiles and warps stay as they are.")


def _unhealed_passages(finding: Finding) -> Iterator[Passage]:
    unhealed = [one for one in finding.deciding if one.launch.unhealed]
    for group in grouped(unhealed, lambda one: one.launch.unhealed)[:_MOST_SHOWN]:
        where = "" if len(group) == len(finding.deciding) else f" on {_some(one.names for one in group)}"
        yield Passage("plain", f"`shmemdoctor run` cannot heal it{where}, because {group[0].launch.unhealed}.")


def _command_for(findings: Sequence[Finding]) -> Passage:
    """Returns the line that starts the program with these findings healed."""
    # Of a program's own tries, `run` heals the last by itself if it knows that to be the last.
    caught = (one for one in findings if {launch.heal.is_caught for launch, _ in one.variants if launch.heal} == {True})
    always = list(dict.fromkeys(finding.launch.healed_as for finding in caught))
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


def _heal_text(variant: Variant) -> str:
    """GPUs that share a heal differ in its space, so that is told only for one."""
    return heal_text(variant.launch, with_space=len(variant.runs) == 1)


def _edit_passages(finding: Finding, *, with_command: bool) -> Iterator[Passage]:
    launch = finding.launch
    if launch.verdict == "broken" and launch.remedy:
        yield from (Passage("answer", f"{text}.") for text in _remedies_of(finding))
        return
    if launch.verdict != "fails" and not finding.has_fix:
        yield from _broken_config(finding)
        return
    yield from _one_answer(finding) if finding.has_one_answer else _several_answers(finding)
    if with_command:
        yield from _without_heals([finding])
    yield from _edits_of(launch.fix) if finding.has_one_answer and launch.fix else _edits_for_each(finding)
    for remedy in dict.fromkeys(one.launch.remedy for one in finding.deciding if one.launch.fix and one.launch.remedy):
        yield Passage("warning", f"The driver then refuses the launch: {remedy}")
    yield from _last_resort(finding, "author_fix", "For the kernel's author")


def _remedies_of(finding: Finding) -> list[str]:
    return list(dict.fromkeys(one.launch.remedy for one in finding.variants if one.launch.remedy))


def _broken_config(finding: Finding) -> Iterator[Passage]:
    curable = [one for one in finding.variants if any(config.fits for config in one.launch.configs)]
    if finding.launch.verdict != "broken" or not curable:
        return
    yield Passage("answer", "Remove the config that does not compile. It ends the whole autotune, though others fit.")
    if len(curable) < len(finding.variants):
        yield Passage("warning", f"That is enough only here: {_some(map(finding.caption, curable))}.")


def how_to_apply(findings: Sequence[Finding]) -> list[Passage]:
    """Says how to get past these failures with no change to the source, and what would still fail."""
    if steps := _without_heals(findings):
        return steps
    if not any(one.launch.heal for finding in findings for one in finding.deciding):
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
    if (run.program or "").endswith(".ipynb"):
        return []
    flags = "--retile --write-fixes" if needs_retile else "--write-fixes"
    text = f"{opening}, check again with {flags} fixes.toml, and start the program like this:"
    command = f"shmemdoctor run --fixes fixes.toml -- {words.command_text(run)}"
    return [Passage("plain", text), Passage("code", command), *still]


def _still_failing(findings: Sequence[Finding], is_served: Callable[[Launch], bool]) -> list[Passage]:
    pairs = [(finding, one) for finding in findings for one in finding.deciding]
    stuck = [(finding, one) for finding, one in pairs if one.launch.is_refused_when_healed or not is_served(one.launch)]
    left = [f"{finding.title} on {one.names}" for finding, one in stuck]
    return [Passage("warning", f"That still leaves a failure of {_some(left)}.")] if left else []


def others_text(finding: Finding, *, with_alternatives: bool = True) -> str:
    """Counts what `--verbose` would add."""
    launch, parts = finding.launch, []
    number = len(alternatives_of(launch))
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
        yield answer if is_alike else Passage("answer", f"{_whole_change_of(fix, launch)}.")
        yield grounds
    else:
        yield Passage("answer", finding.launch.remedy or no_fix_text(finding.launch))
        yield from _last_resort(finding, "unproven_fix", "Try this")
    if finding.table:
        fitting = [run.device.name for _, run in finding.fitting]
        is_simple = fitting and len({(one.launch.required, one.launch.available) for one in finding.deciding}) == 1
        yield Passage("table", f"It was seen to fit as written on {words.listed(fitting)}." if is_simple else "")
    yield from _reach(finding)
    if not fixed:
        yield from _ways_out(finding, finding.deciding[0])


def _several_answers(finding: Finding) -> Iterator[Passage]:
    yield Passage("answer", f"It depends on the {finding.varies_by}.")
    yield Passage("table")
    fixes = [one.launch.fix for one in finding.deciding if one.launch.fix]
    if any(fix.basis in (*_DOUBTS, None) for fix in fixes):
        yield Passage("warning", "Not every change has evidence from the code: --verbose says what each rests on.")
    elif not all(fix.has_only_fewer_stages for fix in fixes):
        yield Passage("plain", "Run your tests to confirm each change. --verbose has the evidence for it.")
    if speeds := {fix.speed.method for fix in fixes if fix.speed and fix.speed.gain > 1}:
        text = f"They were chosen for their {words.listed(sorted(speeds))} speed; --prefer closest changes less."
        yield Passage("plain", text)
    yield from _reach(finding)
    stuck = finding.stuck
    for alike in grouped(stuck, lambda one: no_fix_text(one.launch))[:_MOST_SHOWN]:
        yield Passage("plain", f"{_some(map(finding.caption, alike))}: {no_fix_text(alike[0].launch)}")
    if stuck:
        yield from _last_resort(finding, "unproven_fix", "Try this")
        yield from _ways_out(finding, stuck[0])


def _reach(finding: Finding) -> Iterator[Passage]:
    """Says for which GPUs and which sizes the answer holds."""
    variants = finding.deciding if finding.portable else ()
    texts = dict.fromkeys(text for variant in variants for text in _portable_texts(finding, variant))
    yield from [Passage("plain", text) for text in texts][:_MOST_SHOWN]
    if sum(len(one.runs) for one in finding.variants) > sum(len(one.runs) for one in finding.deciding):
        yield Passage("plain", "The line fails at several sizes. This is for the largest; --verbose has the rest.")


def _portable_texts(finding: Finding, variant: Variant) -> Iterator[str]:
    launch, run = variant.launch, variant.runs[0]
    number, which = finding.siblings[id(run)].number_of(launch), finding.which(launch, run)
    for portable in (one for one in finding.portable if one.number == number):
        if portable.setting is None:
            whose = f", for launch {which}" if which else ""
            yield f"No one setting was found for all of these GPUs{whose}."
        fixes = (launch.fix, launch.closest, launch.smallest)
        if fix := next((one for one in fixes if one and one.setting == portable.setting), None):
            is_everywhere = portable.shared.keys() >= {one.device.name for one in finding.runs}
            gpus = "all of the GPUs that were checked" if is_everywhere else ", ".join(portable.shared)
            where = f"launch {which} on {gpus}" if which else f"on {gpus}"
            change = _whole_change_of(fix, launch) + "".join(f" ({doubt})" for doubt in doubts_of(fix))
            is_said = finding.has_one_answer and fix is launch.fix
            yield f"The fix fits {where}." if is_said else f"One setting fits {where}: {change}."


def _ways_out(finding: Finding, variant: Variant) -> Iterator[Passage]:
    launch, where = variant.launch, f"{finding.caption(variant)}, " if len(finding.deciding) > 1 else ""
    if launch.remedy:
        return
    # The reader would only try a setting that has room, and the notes say which sizes cannot be tiled.
    refusals = [one for one in (*launch.unproven, *launch.rejected) if words.has_room(one, launch)]
    if refusals and not launch.unproven_fix:
        yield Passage("plain", f"{where}{words.refusal_text(refusals[0], launch)}.")
    for cause in launch.causes:
        if cause.code in WAYS_OUT:
            text = f"{where}{cause.message}."
            yield Passage("plain", text[0].upper() + text[1:])
    if launch.search == "complete" and not (launch.usage or launch.error or launch.unproven_fix):
        yield Passage("plain", _OTHER_TRITONS)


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


def _last_resort(finding: Finding, kind: Literal["unproven_fix", "author_fix"], opening: str) -> list[Passage]:
    for variant in finding.deciding:
        if fix := getattr(variant.launch, kind):
            where = f" on {variant.names}" if len(finding.deciding) > 1 else ""
            return [*fix_of(fix, variant.launch, f"{opening}{where}: "), *_edits_of(fix, "The edit is")]
    return []


def _has_recipe(launch: Launch) -> bool:
    return bool(launch.fix and launch.fix.recipe)
