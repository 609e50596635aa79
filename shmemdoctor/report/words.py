"""The phrases that every format shares."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from shmemdoctor.model import (
    Buffer,
    Config,
    Device,
    Fix,
    Launch,
    Observation,
    Portable,
    Refusal,
    Report,
    Resource,
    Run,
    Setting,
)

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTALLED = r"/\S*/(?:site|dist)-packages/"
_EVIDENCE = {
    "compiled": "compiled, not run",
    "interpreted": "same output on the CPU interpreter",
    "executed": "ran correctly on the GPU",
}


def printable(text: str) -> str:
    """Control characters spelt out, so that nobody's text can drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def kibibytes(size: int) -> str:
    """Rounded up, so that an overflow never looks equal to its limit."""
    return f"{-(-size * 10 // 1024) / 10:.1f}".removesuffix(".0")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def amount(value: int | None, resource: Resource | None = None) -> str:
    if value is None:
        return "not measured"
    unit = {"tensor_memory": "columns", "threads": "threads", "registers": "registers"}.get(resource or "", "B")
    return f"{value} {unit}"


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
    return {"broken": "compiler", "incomplete": "not-measured"}.get(launch.verdict, launch.verdict)


def headline(launch: Launch, devices: Sequence[Device]) -> str:
    where = listed(device.label for device in devices)
    if launch.verdict == "broken":
        return f"{launch.kernel} does not compile for {where}"
    if launch.verdict == "incomplete":
        return f"{launch.kernel} could not be measured for {where}"
    if launch.resource == "address_space":
        return f"{launch.kernel} has an atomic on local memory, which fails on {where}"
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
    """The line that the user would see."""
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
    facts = [_EVIDENCE[fix.evidence]]
    if fix.execution and fix.execution.max_error is not None:
        facts[0] += f" (at most {fix.execution.max_error:.2g} from the reference)"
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
        return "no setting was searched for; run without --quick to get one"
    least = f"; the least need is {launch.least} B" if launch.least is not None else ""
    if launch.search == "cut_short":
        return f"the search was cut short before it found a safe setting{least}"
    return f"no safe setting fits{least}"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def findings(runs: Iterable[Run], *, all_launches: bool = False) -> list[tuple[Launch, list[Run]]]:
    """The launches that do not fit, each once with all the runs in which it came out the same."""
    pairs = [(launch, run) for run in runs for launch in run.launches if all_launches or launch.verdict != "fits"]
    groups = grouped(pairs, lambda pair: (pair[1].subject, pair[1].triton, repr(pair[0])))
    return [(group[0][0], [run for _, run in group]) for group in groups]


def tally(run: Run) -> str:
    """What a run came to, in a line."""
    if run.verdict == "not_applicable":
        return "CUDA C++ does not run there"
    total = len(run.launches)
    states = {"fails": "cannot fit", "broken": "cannot be compiled", "incomplete": "could not be measured"}
    # A file does not say how its kernels are launched.
    is_static = total > 0 and all(launch.usage and not launch.configs[0].setting for launch in run.launches)
    noun = "kernel" if is_static else "launch"
    parts = [
        f"the one {noun} {phrase}" if total == 1 else f"{number} of {count(total, noun)} {phrase}"
        for verdict, phrase in states.items()
        if (number := sum(launch.verdict == verdict for launch in run.launches))
    ]
    if not parts and total:
        which = f"the one {noun}" if total == 1 else f"all {count(total, noun)}"
        which += " seen" if run.gaps else ""
        static = f"the static shared memory of {which} fits; no launch was judged"
        parts.append(static if is_static else f"{which} {'fits' if total == 1 else 'fit'}")
    configs = [config for launch in run.launches if launch.verdict == "fits" for config in launch.configs]
    if skipped := sum(config.fits is False for config in configs):
        parts.append(f"the autotuner skips {count(skipped, 'config')}")
    if run.gaps:
        parts.append(count(len(run.gaps), "gap"))
    return "; ".join(parts)


def caveats(report: Report) -> list[str]:
    versions = [run.triton for run in report.runs if run.triton]
    notes = []
    executed = [run for run in report.runs if run.executed]
    if versions:
        ran = f"executed for {listed(run.device.name for run in executed)} only" if executed else "nothing ran on a GPU"
        ran = "executed on a GPU" if len(executed) == len(report.runs) else ran
        notes.append(f"Measured with the compiler of Triton {listed(versions)}; {ran}.")
    for runs in grouped((run for run in executed if run.executed_on != run.device.name), lambda run: run.executed_on):
        card, names = runs[0].executed_on, listed(run.device.name for run in runs)
        notes.append(f"The code for {names} ran on the local {card}, under that limit: timings are the {card}'s.")
    if not all(run.exhaustive for run in report.runs):
        notes.append(
            "--quick stopped at each launch's first fit and compiled no binary. It cannot rule out a config that "
            "crashes the compiler, a kernel that fails late in compilation, or a cached winner that overflows."
        )
    return notes
