"""Puts one launch's heal and edit into sentences: what changes, on what evidence, and what it costs."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.model import Device, Execution, Fix, Launch
from shmemdoctor.model.identity import grouped
from shmemdoctor.report import words

_CONFIRM = "Run your tests to confirm it."
_GROUNDS = {
    "schedule": f"The tiles do not change. {_CONFIRM}",
    "option": f"The kernel's generator offers this choice. {_CONFIRM}",
    "code": f"The evidence is the kernel's code{{reason}}. {_CONFIRM}",
    "code_and_test": f"The evidence is a test on the CPU, and the kernel's code{{reason}}. {_CONFIRM}",
    "test": f"A test on the CPU saw no difference at these sizes. The code alone is no evidence{{reason}}. {_CONFIRM}",
    "vouched": f"There is NO EVIDENCE for this tile, beyond your word{{reason}}. {_CONFIRM}",
    "unchecked": "This CHANGES WHAT THE KERNEL COMPUTES, so all code that shares this size must change too{reason}.",
}
_DOUBTS = {"test": "only tested", "vouched": "NO EVIDENCE", "unchecked": "CHANGES THE RESULT"}
_NAMES = {"fastest": "the most speed", "closest": "the least change", "smallest": "the least memory"}
FITS = "fits as written"
OTHER_TRITONS = "Another Triton may need less. That was not measured: --triton VERSION compares them."


def _change_of(fix: Fix) -> str:
    return words.change_text(fix) or f"use only the kernel's own config {words.setting_text(fix.setting)}"


def _config_of(fix: Fix, launch: Launch) -> str:
    """Names the autotune config that the fix starts from, where the same change to another may not fit."""
    varying = (name for name in fix.setting if words.varies(name, launch))
    others = {name: fix.setting[name] for name in varying if name not in fix.changed_from}
    return f" in the config with {words.setting_text(others)}" if others and fix.changed_from and not fix.pastes else ""


def whole_change_of(fix: Fix, launch: Launch) -> str:
    return _change_of(fix) + _config_of(fix, launch)


def effect_of(fix: Fix, launch: Launch) -> str:
    if launch.resource == "shared_memory" and fix.shared:
        return f"It then needs {words.kibibytes(fix.shared)} KiB."
    return "It then compiles and fits." if launch.verdict == "broken" else "It then fits."


def evidence_text(fix: Fix, launch: Launch) -> str:
    """Says what the fix rests on, and how fast it is."""
    return " ".join([*_grounds_of(fix), *_speed_of(fix, launch)])


def doubts_of(fix: Fix) -> list[str]:
    """Returns what a reader must know even where there is room for only a word."""
    doubts = [_DOUBTS[fix.basis]] if fix.basis in _DOUBTS else []
    return [*doubts, "slow: spills heavily"] if fix.spills_heavily else doubts


def _grounds_of(fix: Fix) -> list[str]:
    reason = words.short_site(fix.reason.removeprefix("is unproven: "))
    found = [_GROUNDS[fix.basis].format(reason=reason and f": {reason}")] if fix.basis else []
    if fix.has_only_fewer_stages:
        found = ["Only the stages change."]
    if not fix.basis and fix.evidence != "executed":
        is_tested = fix.evidence == "interpreted"
        found.append("A test on the CPU saw no difference." if is_tested else "It was compiled, and not run.")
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
    subject = "One of its configs" if launch.configs[1:] else "The kernel"
    rebuilt = f"{subject} is rebuilt with {words.listed(changes)}" if changes else f"{subject} is rebuilt"
    sentences = [f"{rebuilt}, and then needs {words.kibibytes(heal.shared)} KiB."]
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
    if launch.search == "skipped":
        return "No setting was searched for." + ("" if launch.usage else " Run without --quick to get one.")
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
    for label, fix in (("edit" if launch.heal else "fix", launch.fix), ("fix for the author", launch.author_fix)):
        if fix:
            text = f"{whole_change_of(fix, launch)}. {effect_of(fix, launch)} {evidence_text(fix, launch)}"
            lines.append(f"{label}: {text}")
            lines += [f"  {words.short_site(edit.site)}: {edit.text}" for edit in fix.edits]
    if launch.remedy:
        lines.append(f"fix: {launch.remedy}")
    return "\n".join(lines)


def answer_of(launch: Launch) -> str:
    """Returns what to do about a launch, in a few words."""
    if fix := launch.fix:
        doubts = ["in one autotune config", *doubts_of(fix)] if _config_of(fix, launch) else doubts_of(fix)
        return _change_of(fix) + (f" ({', '.join(doubts)})" if doubts else "")
    if launch.verdict == "fits":
        return FITS
    if launch.remedy or launch.search == "skipped":
        return launch.remedy or "no fix was searched for"
    if launch.heal:
        return "no edit; run heals it"
    return "only its author can fix it" if launch.author_fix else "no fix was found"
