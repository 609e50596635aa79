"""Holds the phrases that every format shares."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from shmemdoctor.analysis.verdicts import LIMITS, Limit
from shmemdoctor.languages import all_abilities
from shmemdoctor.model import (
    Buffer,
    Choice,
    Config,
    Device,
    Expectation,
    Fix,
    Launch,
    Notice,
    Observation,
    Portable,
    Refusal,
    Resource,
    Run,
    Setting,
)
from shmemdoctor.model.identity import grouped as grouped

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTALLED = r"/\S*/(?:site|dist)-packages/"
_MOST_OPERATORS, _MOST_LINES = 8, 4
_WHY_LESS = {
    "static-limit": " for arrays of a fixed size",
    "no-opt-in": " without opting in",
    "not-oversized": " outside the oversized mode",
}
LANGUAGES = {name: abilities.title for name, abilities in all_abilities().items()}


def printable(text: str) -> str:
    """Spells out control characters, so that nobody's text can drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def kibibytes(size: int) -> str:
    """Writes a size in KiB, rounded up, so that an overflow never looks equal to its limit."""
    return f"{-(-size * 10 // 1024) / 10:.1f}".removesuffix(".0")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"


def amount(value: int | None, resource: Resource | None = None) -> str:
    return "not measured" if value is None else f"{value} {_limit_of(resource).unit}"


def _limit_of(resource: Resource | None) -> Limit:
    """A launch that fits names no resource, and its figures are those of shared memory."""
    return LIMITS[resource or "shared_memory"]


def figure(value: int | None, resource: Resource | None = None) -> str:
    """Returns an amount in the unit of headlines and tables."""
    if value is None:
        return ""
    if resource in (None, "shared_memory"):
        return f"{kibibytes(value)} KiB"
    if _limit_of(resource).unit == "B" and value >= 2**20:
        return f"{kibibytes(-(-value // 1024))} MiB"
    return amount(value, resource)


def count(number: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "x")) else "s"
    return f"1 {noun}" if number == 1 else f"{number} {noun}{ending}"


def listed(names: Iterable[str]) -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} and {last}" if most else last


def run_names(runs: Iterable[Run]) -> str:
    """Names the GPUs of these runs."""
    return listed(run.device.name for run in runs)


def short_site(site: str) -> str:
    return re.sub(_INSTALLED, "", site)


def setting_text(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


def varies(name: str, launch: Launch) -> bool:
    """Tells whether the launch's configs differ in this knob."""
    return len({repr(config.setting.get(name)) for config in launch.configs}) > 1


def command_text(run: Run) -> str:
    return shlex.join(run.command) or "YOUR_COMMAND"


def change_text(change: Fix | Refusal) -> str:
    if isinstance(change, Fix) and change.pastes and not change.changed_from:
        return setting_text(change.setting)
    return ", ".join(f"{name} {before} → {change.setting[name]}" for name, before in change.changed_from.items())


def code_of(launch: Launch) -> str:
    if launch.verdict == "fails":
        return str(launch.resource).replace("_", "-")
    if launch.verdict == "fits" and launch.ruling and launch.ruling.outcome != "ignored":
        return "growth" if launch.ruling.outcome == "grown" else "headroom"
    return {"broken": "compiler", "incomplete": "not-measured"}.get(launch.verdict, launch.verdict)


def label_of(launch: Launch) -> str:
    if launch.is_failure:
        level = "error"
    elif launch.ruling:
        level = launch.ruling.outcome
    else:
        level = "ok" if launch.verdict == "fits" else "incomplete"
    return f"{level}[{code_of(launch)}]"


def tests_text(tests: Sequence[str]) -> str:
    return tests[0] + (f" and {count(len(tests) - 1, 'other test')}" if len(tests) > 1 else "")


def origin_text(launch: Launch) -> str:
    """Says who makes the launch, as far as its site does not."""
    if launch.tests:
        return f"in {tests_text(launch.tests)}"
    parts = [f"called from {short_site(launch.caller)}"] if launch.caller else []
    if launch.ranks:
        parts.append(f"on {'ranks' if launch.ranks[1:] else 'rank'} {listed(map(str, launch.ranks))}")
    return " ".join(parts)


# Only the next three functions word a launch of `torch.compile` differently.


def generated_text(launch: Launch) -> str:
    """Says what `torch.compile` has made the kernel from."""
    origin = launch.generated
    if origin is None:
        return ""
    text = "compiled into a graph by torch.compile" if origin.kind == "hand_written" else "generated by torch.compile"
    if origin.backward:
        text += " for the backward pass"
    operators = list(origin.operators)
    if more := operators[_MOST_OPERATORS:]:
        operators[_MOST_OPERATORS:] = [f"{len(more)} more"]
    if operators:
        text += f" from {listed(operators)}"
    if lines := [short_site(line) for line in origin.lines if line != launch.site]:
        text += f" at {', '.join(lines[:_MOST_LINES])}"
    return text


def nothing_fits_text(launch: Launch, least: str) -> str:
    """Says that a whole search found nothing, in terms of what it could change."""
    if launch.generated is None:
        return f"No safe setting fits.{least}"
    if launch.generated.kind == "hand_written":
        return f"No stages or warps fit.{least} To search its tiles, check a launch of it outside torch.compile."
    return f"No option that was tried fits.{least}"


def error_line(launch: Launch) -> str:
    """Returns the line that the user would see."""
    if launch.error:
        return launch.error
    if error := _limit_of(launch.resource).driver_error:
        return f"RuntimeError: {error}"
    line = (
        f"OutOfResources: out of resource: {str(launch.resource).replace('_', ' ')}, Required: {launch.required}, "
        f"Hardware limit: {launch.available}. Reducing block sizes or `num_stages` may help."
    )
    return f"InductorError: RuntimeError: No valid triton configs. {line}" if launch.generated else line


def figures_text(launch: Launch) -> str:
    return f"required {amount(launch.required, launch.resource)}, available {amount(launch.available, launch.resource)}"


def expectation_text(found: Expectation) -> str:
    return f"{found.case}{f' on {found.device}' if found.device else ''} ({found.statement}): {found.detail}"


def headline(launch: Launch, devices: Sequence[Device], needs: str = "needs") -> str:
    where = listed(device.label for device in devices)
    if launch.verdict == "broken":
        return f"{launch.kernel} does not compile for {where}"
    if launch.verdict == "incomplete":
        return f"{launch.kernel} could not be measured for {where}"
    if launch.resource == "address_space":
        return f"{launch.kernel} has an atomic on local memory, which fails on {where}"
    need = f"{launch.kernel} {needs} {_need_text(launch)}"
    if _limit_of(launch.resource).driver_error:
        return f"{need}, but may have only {launch.available} on {where}"
    limit = figure(launch.available, launch.resource)
    is_lowered = launch.usage or any(cause.code in _WHY_LESS for cause in launch.causes)
    if is_lowered and launch.verdict == "fails":  # the limit is the launch's, not all that the GPU has
        return f"{need}, but may have only {limit} on {where}"
    have = "has" if len({device.label for device in devices}) == 1 else "have"
    return f"{need}, {'and' if launch.verdict == 'fits' else 'but'} {where} {have} {limit}"


def limit_text(launch: Launch) -> str:
    """Returns what a launch fails against, with no names."""
    if launch.resource == "address_space":
        return "has an atomic on local memory, which this GPU cannot do"
    why = next((_WHY_LESS[cause.code] for cause in launch.causes if cause.code in _WHY_LESS), "")
    return f"needs {_need_text(launch)}, and the limit{why} is {figure(launch.available, launch.resource)}"


def _need_text(launch: Launch) -> str:
    return figure(launch.required, launch.resource) + _limit_of(launch.resource).phrase


def config_state(config: Config) -> str:
    if config.problem:
        states = {"rejected": "refused", "error": "error", "crash": "crashes"}
        return states.get(config.problem.kind, "not measured")
    if config.resource == "tensor_memory":
        return f"{config.tensor_memory} columns"
    if _limit_of(config.resource).driver_error:
        return "refused"
    if config.resource == "threads":
        return f"{config.threads} threads"
    return {True: "fits", False: "too large", None: "not measured"}[config.fits]


def buffer_text(buffer: Buffer) -> str:
    copies = f"{buffer.copies} × " if buffer.copies > 1 else ""
    content = f"{copies}{'×'.join(map(str, buffer.shape))} {buffer.dtype}" if buffer.shape else ""
    widened = f" (was {buffer.widened_from})" if buffer.widened_from else ""
    return f"{buffer.name or buffer.kind.replace('_', ' ')} {content}{widened}".strip()


def refusal_text(refusal: Refusal, launch: Launch) -> str:
    has_room = refusal.shared is not None and refusal.shared <= (launch.available or 0)
    fits = "fits but " if has_room and launch.resource == "shared_memory" else ""
    return f"{change_text(refusal)} {fits}{short_site(refusal.reason)}"


def observation_text(seen: Observation, card: str | None) -> str:
    if seen.loaded is None:
        return f"not loaded on the {card}: {seen.error}"
    if seen.required is None:
        verdict = "as predicted" if seen.agrees else "WHICH WAS NOT PREDICTED"
        return f"on the {card}: {seen.error or 'it ran'}, {verdict}"
    outcome = "loaded with" if seen.loaded else "raised OutOfResources with"
    verdict = "as predicted" if seen.agrees else f"BUT {seen.predicted} WAS PREDICTED"
    return f"on the {card} it {outcome} {seen.required} of {seen.available}, {verdict}"


def portable_text(portable: Portable) -> str:
    if portable.setting is None:
        return f"no one setting was found for {portable.kernel} that fits every device"
    needs = ", ".join(f"{name} {shared} B" for name, shared in portable.shared.items())
    return f"{portable.kernel} fits every device with {setting_text(portable.setting)} ({needs})"


def findings(runs: Iterable[Run], *, all_launches: bool = False) -> list[tuple[Launch, list[Run]]]:
    """Returns the launches that do not fit, each once with all the runs in which it came out the same.

    Every format that joins GPUs starts from these.
    """
    every = ((launch, run) for run in runs for launch in run.launches)
    pairs = [(launch, run) for launch, run in every if all_launches or launch.verdict != "fits" or launch.is_failure]
    groups = grouped(pairs, lambda pair: (pair[1].subject, pair[1].triton, as_shown(pair[0])))
    return [(group[0][0], [run for _, run in group]) for group in groups]


def as_shown(launch: Launch) -> str:
    """Is shared by launches that came out the same, but for the speed and the space, which differ on every GPU."""
    fixes = {name: getattr(launch, name) for name in get_args(Choice)}
    plain: dict[str, Any] = {name: fix and replace(fix, speed=None) for name, fix in fixes.items()}
    return repr(replace(launch, shortlist=(), heal=launch.heal and replace(launch.heal, space=0), **plain))


def notices(runs: Iterable[Run]) -> list[tuple[str, Notice, list[Run]]]:
    """Returns gaps and then warnings, each once with all the runs that have it."""
    runs = list(runs)
    entries = [("gap", gap, run) for run in runs for gap in run.gaps]
    entries += [("warning", warning, run) for run in runs for warning in run.warnings]
    groups = grouped(entries, lambda entry: (*entry[:2], entry[2].subject))
    return [(*group[0][:2], [run for *_, run in group]) for group in groups]
