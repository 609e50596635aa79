"""Holds the phrases that every format shares."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from shmemdoctor.model import Buffer, Device, Expectation, Notice, Portable, Resource, Run, Setting
from shmemdoctor.model.launch import Config, Fix, Launch, Observation, Refusal

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTALLED = r"/\S*/(?:site|dist)-packages/"
_EVIDENCE = {
    "compiled": "compiled, not run",
    "interpreted": "same output on the CPU interpreter",
    "executed": "ran correctly on the GPU",
}
_BASES = {
    "code": "same result, shown from the code",
    "code_and_test": "same result, shown from the code and tested on the CPU",
    "test": "same result at these sizes, only tested on the CPU",
    "vouched": "NO EVIDENCE that the result is the same, beyond your word for the tile",
    "unchecked": "CHANGES WHAT THIS KERNEL COMPUTES: right only if all that shares this size is changed with it",
}

# What the figures count, and the error of a real launch.
_REFUSALS = {
    "grid": ("along one axis of its grid", "Triton Error [CUDA]: invalid argument"),
    "cooperative_grid": ("to run at once", "Triton Error [CUDA]: too many blocks in cooperative launch"),
    "cluster": (
        "in a cluster",
        "Triton Error [CUDA]: a kernel launch error has occurred due to cluster misconfiguration",
    ),
    "global_scratch": ("from an allocator", "Kernel requires a runtime memory allocation, but no allocator was set."),
}


def printable(text: str) -> str:
    """Spells out control characters, so that nobody's text can drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def kibibytes(size: int) -> str:
    """The size is rounded up, so that an overflow never looks equal to its limit."""
    return f"{-(-size * 10 // 1024) / 10:.1f}".removesuffix(".0")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def amount(value: int | None, resource: Resource | None = None) -> str:
    if value is None:
        return "not measured"
    unit = {"tensor_memory": "columns", "threads": "threads", "registers": "registers"}
    unit |= dict.fromkeys(("grid", "cooperative_grid", "cluster"), "blocks")
    return f"{value} {unit.get(resource or '', 'B')}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}{'es' if noun.endswith(('ch', 'x')) else 's'}"


def listed(names: Iterable[str]) -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} and {last}" if most else last


def short_site(site: str) -> str:
    return re.sub(_INSTALLED, "", site)


def setting_text(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


def change_text(change: Fix | Refusal) -> str:
    return ", ".join(f"{name} {before} → {change.setting[name]}" for name, before in change.changed_from.items())


def code_of(launch: Launch) -> str:
    if launch.verdict == "fails":
        return str(launch.resource).replace("_", "-")
    if launch.verdict == "fits" and launch.ruling and launch.ruling.outcome != "ignored":
        return "growth" if launch.ruling.outcome == "grown" else "headroom"
    return {"broken": "compiler", "incomplete": "not-measured"}.get(launch.verdict, launch.verdict)


def label_of(launch: Launch) -> str:
    excused = launch.ruling.outcome if launch.ruling else {"incomplete": "incomplete", "fits": "ok"}.get(launch.verdict)
    return f"{'error' if launch.is_failure else excused}[{code_of(launch)}]"


def tests_text(tests: Sequence[str]) -> str:
    return tests[0] + (f" and {count(len(tests) - 1, 'other test')}" if len(tests) > 1 else "")


def named_fixes(launch: Launch) -> list[tuple[str, Fix]]:
    closest, smallest = launch.closest, launch.smallest
    if closest and (smallest is None or smallest.setting == closest.setting):
        return [("closest and smallest", closest)]
    return [(name, fix) for name, fix in (("closest", closest), ("smallest", smallest)) if fix]


def figures_text(launch: Launch) -> str:
    return f"required {amount(launch.required, launch.resource)}, available {amount(launch.available, launch.resource)}"


def brief(launch: Launch, devices: Sequence[Device]) -> str:
    """Returns what, where and what to do, in a few plain lines."""
    lines = [headline(launch, devices), f"at {short_site(launch.site)}"]
    if launch.required is not None:
        lines[1] += f": {figures_text(launch)}"
    lines += [f"{launch.ruling.outcome}: {launch.ruling.message}"] if launch.ruling else []
    lines += [launch.problem.message] if launch.problem else []
    if fix := launch.closest:
        lines.append(f"help: {change_text(fix) or setting_text(fix.setting)} fits ({fix.shared} B); {fix_facts(fix)}")
        lines += [f"  {short_site(edit.site)}: {edit.text}" for edit in fix.edits]
    elif launch.verdict == "fails" and not launch.remedy:
        lines.append(no_fix_text(launch))
    lines += [f"help: {launch.remedy}"] if launch.remedy else []
    if fix := launch.author_fix:
        lines.append(f"help for the author: {change_text(fix)} fits ({fix.shared} B); {fix_facts(fix)}")
        lines += [f"  {short_site(edit.site)}: {edit.text}" for edit in fix.edits]
    return "\n".join(lines)


def expectation_text(found: Expectation) -> str:
    return f"{found.case}{f' on {found.device}' if found.device else ''} ({found.statement}): {found.detail}"


def headline(launch: Launch, devices: Sequence[Device]) -> str:
    where = listed(device.label for device in devices)
    if launch.verdict == "broken":
        return f"{launch.kernel} does not compile for {where}"
    if launch.verdict == "incomplete":
        return f"{launch.kernel} could not be measured for {where}"
    if launch.resource == "address_space":
        return f"{launch.kernel} has an atomic on local memory, which fails on {where}"
    if what := _REFUSALS.get(launch.resource or ""):
        needed = amount(launch.required, launch.resource)
        return f"{launch.kernel} needs {needed} {what[0]}, and may have {launch.available} on {where}"
    have = "has" if len({device.label for device in devices}) == 1 else "have"
    if launch.usage and launch.verdict == "fails":  # the limit is the launch's, not all that the GPU has
        needed = amount(launch.required, launch.resource)
        return f"{launch.kernel} needs {needed} and may have {launch.available} on {where}"
    if launch.resource in (None, "shared_memory") and launch.required is not None and launch.available is not None:
        return (
            f"{launch.kernel} needs {kibibytes(launch.required)} KiB, {where} {have} {kibibytes(launch.available)} KiB"
        )
    of = " of tensor memory" if launch.resource == "tensor_memory" else ""
    return f"{launch.kernel} needs {amount(launch.required, launch.resource)}{of}, {where} {have} {launch.available}"


def triton_error(launch: Launch) -> str:
    """Returns the line that the user would see."""
    if what := _REFUSALS.get(launch.resource or ""):
        return f"RuntimeError: {what[1]}"
    return (
        f"OutOfResources: out of resource: {str(launch.resource).replace('_', ' ')}, Required: {launch.required}, "
        f"Hardware limit: {launch.available}. Reducing block sizes or `num_stages` may help."
    )


def config_state(config: Config) -> str:
    if config.problem:
        states = {"rejected": "refused", "error": "error", "crash": "crashes"}
        return states.get(config.problem.kind, "not measured")
    if config.resource == "tensor_memory":
        return f"{config.tensor_memory} columns"
    if config.resource in _REFUSALS:
        return "refused"
    if config.resource == "threads":
        return f"{config.threads} threads"
    return {True: "fits", False: "too large", None: "not measured"}[config.fits]


def buffer_text(buffer: Buffer) -> str:
    copies = f"{buffer.copies} × " if buffer.copies > 1 else ""
    content = f"{copies}{'×'.join(map(str, buffer.shape))} {buffer.dtype}" if buffer.shape else ""
    widened = f" (was {buffer.widened_from})" if buffer.widened_from else ""
    return f"{buffer.kind.replace('_', ' ')} {content}{widened}".strip()


def refusal_text(refusal: Refusal, launch: Launch) -> str:
    fits = (
        launch.resource == "shared_memory" and refusal.shared is not None and refusal.shared <= (launch.available or 0)
    )
    return f"{change_text(refusal)} {'fits but ' if fits else ''}{re.sub(_INSTALLED, '', refusal.reason)}"


def observation_text(seen: Observation, card: str | None) -> str:
    if seen.loaded is None:
        return f"not loaded on the {card}: {seen.error}"
    if seen.required is None:
        return (
            f"on the {card}: {seen.error or 'it ran'}, {'as predicted' if seen.agrees else 'WHICH WAS NOT PREDICTED'}"
        )
    outcome = "loaded with" if seen.loaded else "raised OutOfResources with"
    verdict = "as predicted" if seen.agrees else f"BUT {seen.predicted} WAS PREDICTED"
    return f"on the {card} it {outcome} {seen.required} of {seen.available}, {verdict}"


def portable_text(portable: Portable) -> str:
    if portable.setting is None:
        return f"no one setting was found for {portable.kernel} that fits every device"
    needs = ", ".join(f"{name} {shared} B" for name, shared in portable.shared.items())
    return f"{portable.kernel} fits every device with {setting_text(portable.setting)} ({needs})"


def fix_facts(fix: Fix) -> str:
    facts = [_BASES[fix.basis]] if fix.basis in _BASES else []
    facts += [_EVIDENCE[fix.evidence]] if fix.evidence == "executed" or not facts else []
    if fix.execution and fix.execution.max_error is not None:
        facts[-1] += f" (at most {fix.execution.max_error:.2g} from the reference)"
    if fix.execution and fix.execution.milliseconds is not None:
        facts.append(f"{fix.execution.milliseconds:.3g} ms")
    if fix.registers is not None:
        facts.append(f"{fix.registers} registers")
    if fix.spills is not None:
        spilled = f"{fix.spills} B spilled a thread" if fix.spills else "no spills"
        facts.append(
            f"SPILLS HEAVILY ({fix.spills} B a thread), expect it to be slow" if fix.spills_heavily else spilled
        )
    if fix.blocks_per_sm is not None:
        facts.append(f"{count(fix.blocks_per_sm, 'block')} per SM")
    if not fix.listed:
        facts.append("a combination that the author never listed")
    return "; ".join(facts)


def no_fix_text(launch: Launch) -> str:
    if launch.search == "skipped":
        return "no setting was searched for" + ("" if launch.usage else "; run without --quick to get one")
    least = f"; the least need is {launch.least} B" if launch.least is not None else ""
    if launch.search == "cut_short":
        return f"the search was cut short before it found a safe setting{least}"
    return f"no safe setting fits{least}"


OTHER_TRITONS = "another Triton may need less, which was not measured: --triton VERSION compares them"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def findings(runs: Iterable[Run], *, all_launches: bool = False) -> list[tuple[Launch, list[Run]]]:
    """Returns the launches that do not fit, each once with all the runs in which it came out the same."""
    every = ((launch, run) for run in runs for launch in run.launches)
    pairs = [(launch, run) for launch, run in every if all_launches or launch.verdict != "fits" or launch.is_failure]
    groups = grouped(pairs, lambda pair: (pair[1].subject, pair[1].triton, repr(pair[0])))
    return [(group[0][0], [run for _, run in group]) for group in groups]


def notices(runs: Iterable[Run]) -> list[tuple[str, Notice, list[Run]]]:
    """Returns gaps and then warnings, each once with all the runs that have it."""
    runs = list(runs)
    entries = [("gap", gap, run) for run in runs for gap in run.gaps]
    entries += [("warning", warning, run) for run in runs for warning in run.warnings]
    groups = grouped(entries, lambda entry: (*entry[:2], entry[2].subject))
    return [(*group[0][:2], [run for *_, run in group]) for group in groups]
