"""Puts one launch's fix into sentences: what changes, why the result stays the same, and what it costs."""

from collections.abc import Sequence
from dataclasses import replace

from shmemdoctor.model import Device, Fix, Launch
from shmemdoctor.report import words

_GROUNDS = {
    "schedule": "The result stays the same, because the tiles do not change.",
    "option": "The result stays the same, because the kernel's generator offers this choice.",
    "code": "The result stays the same{reason}.",
    "code_and_test": "The result stays the same{reason}. A test on the CPU agrees.",
    "test": "A test on the CPU gave the same result at these sizes. The code alone does not show that{reason}.",
    "vouched": "There is NO EVIDENCE that the result stays the same, beyond your word for the tile{reason}.",
    "unchecked": "This CHANGES WHAT THE KERNEL COMPUTES, so all code that shares this size must change too{reason}.",
}
_DOUBTS = {"test": "only tested", "vouched": "NO EVIDENCE", "unchecked": "CHANGES THE RESULT"}
_NAMES = {"fastest": "the most speed", "closest": "the least change", "smallest": "the least memory"}
_FROM_OUTSIDE = "  or, if that file is not yours to change, start the program with `shmemdoctor run -- COMMAND`"
OTHER_TRITONS = "Another Triton may need less. That was not measured: --triton VERSION compares them."


def change_of(fix: Fix) -> str:
    return words.change_text(fix) or f"use only the kernel's own config {words.setting_text(fix.setting)}"


def config_of(fix: Fix, launch: Launch) -> str:
    """Names the autotune config that the fix starts from, where the same change to another may not fit."""
    varying = (name for name in fix.setting if words.varies(name, launch))
    others = {name: fix.setting[name] for name in varying if name not in fix.changed_from}
    return f" in the config with {words.setting_text(others)}" if others and fix.changed_from and not fix.pastes else ""


def whole_change_of(fix: Fix, launch: Launch) -> str:
    return change_of(fix) + config_of(fix, launch)


def effect_of(fix: Fix, launch: Launch) -> str:
    if launch.resource == "shared_memory" and fix.shared:
        return f"It then needs {words.kibibytes(fix.shared)} KiB."
    return "It then compiles and fits." if launch.verdict == "broken" else "It then fits."


def doubts_of(fix: Fix) -> list[str]:
    """Returns what a reader must know even where there is room for only a word."""
    return [*filter(None, [_DOUBTS.get(fix.basis or "")]), *["slow: spills heavily"] * fix.spills_heavily]


def grounds_of(fix: Fix) -> list[str]:
    """Returns what the fix rests on."""
    reason = words.short_site(fix.reason.removeprefix("is unproven: "))
    found = [_GROUNDS[fix.basis].format(reason=reason and f": {reason}")] if fix.basis else []
    if not fix.basis and fix.evidence != "executed":
        is_tested = fix.evidence == "interpreted"
        found.append("A test on the CPU gave the same result." if is_tested else "It was compiled, and not run.")
    if fix.pastes:
        found.append("The program was compiled again with it, to confirm that it fits.")
    if fix.evidence == "executed":
        error = fix.execution and fix.execution.max_error
        found.append(f"It ran correctly on the GPU{'' if error is None else f', within {error:.2g} of the reference'}.")
    return found


def speed_of(fix: Fix, launch: Launch) -> list[str]:
    found = []
    if (speed := fix.speed) and speed.milliseconds is not None:
        found.append(f"It took {speed.milliseconds:.3g} ms on the {speed.card}.")
    elif fix.execution and fix.execution.milliseconds is not None:
        found.append(f"It took {fix.execution.milliseconds:.3g} ms.")
    if speed and speed.gain != 1 and launch.closest:
        how = f"By an estimate for the {speed.card}, it is" if speed.method == "estimated" else "That is"
        found.append(f"{how} {speed.factor} times as fast as the least change ({change_of(launch.closest)}).")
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
    facts += [f"{fix.registers} registers"] if fix.registers is not None else []
    if fix.spills is not None:
        facts.append(f"{fix.spills} B spilled a thread" if fix.spills else "no spills")
    facts += [f"{words.count(fix.blocks_per_sm, 'block')} per SM"] if fix.blocks_per_sm is not None else []
    facts += [] if fix.listed else ["these tiles and warps are not among the kernel's own configs"]
    return "; ".join(facts)


def choices_of(launch: Launch) -> list[tuple[list[str], Fix]]:
    """Returns each working setting once, with the values of `--prefer` that choose it."""
    fixes = [(name, fix) for name in _NAMES if (fix := getattr(launch, name))]
    found = []
    for group in words.grouped(fixes, lambda pair: repr(pair[1].setting)):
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
    if launch.generated and launch.generated.kind == "hand_written":
        return f"No stages or warps fit.{least} To search its tiles, check a launch of it outside torch.compile."
    return f"No {'option that was tried' if launch.generated else 'safe setting'} fits.{least}"


def brief(launch: Launch, devices: Sequence[Device]) -> str:
    """Returns what, where and what to do, in a few plain lines."""
    lines = [words.headline(launch, devices), f"at {words.short_site(launch.site)}"]
    if launch.required is not None:
        lines[1] += f": {words.figures_text(launch)}"
    lines += [origin] if (origin := words.origin_text(launch)) and not launch.tests else []
    lines += [words.generated_text(launch)] if launch.generated else []
    lines += [f"{launch.ruling.outcome}: {launch.ruling.message}"] if launch.ruling else []
    lines += [launch.problem.message] if launch.problem else []
    if launch.verdict == "fails" and not (launch.fix or launch.remedy):
        lines.append(no_fix_text(launch))
    for label, fix in (("fix", launch.fix), ("fix for the author", launch.author_fix)):
        if fix:
            sentences = [effect_of(fix, launch), *grounds_of(fix), *speed_of(fix, launch)]
            lines.append(f"{label}: {whole_change_of(fix, launch)}. {' '.join(sentences)}")
            lines += [f"  {words.short_site(edit.site)}: {edit.text}" for edit in fix.edits]
            lines += [_FROM_OUTSIDE] if fix.pastes and launch.caller else []
    return "\n".join([*lines, *([f"fix: {launch.remedy}"] if launch.remedy else [])])
