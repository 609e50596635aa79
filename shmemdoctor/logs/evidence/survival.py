"""Tells whether the program went on after an error. Without evidence that it did, the error is fatal."""

import itertools
import re
from collections.abc import Sequence
from typing import Literal

from shmemdoctor.logs.lines import Line
from shmemdoctor.logs.scenes import Scene

Outcome = Literal["fatal", "skipped", "fell_back", "healed", "went_on"]

# These two are matched without white space, since a line may be wrapped anywhere.
_SKIPPED = re.compile(
    r"ignoring(?:this)?(?:choice|config)|forbenchmarkchoice|autotuningfailedwith|errorduringautotuning|"
    r"(?:skipp|prun|discard)(?:ing|ed)(?:this|the|failing|\d+|invalid|triton|autotune)*(?:config|candidate|choice|tactic)|"
    r"(?:config|candidate|choice|tactic).{0,300}[,.;:)-](?:skipping|skipped|pruned)"
)
# Only what the program says that it does counts. "You can fall back to eager" and "try using X instead" are advice.
_FELL_BACK = re.compile(
    r"(?<!not)(?<!try)(?<!consider)(?<!by)(?<!without)(?:"
    r"fallingback|fellback|willfallback|[,.;]fallback(?:s)?to|using[\w.'()-]{1,50}(?:instead|fallback)|usingfallback|"
    r"(?:retrying|retried)(?:with|using)|switch(?:ing|ed)to|revertingto)"
)
_HEALED_BELOW = re.compile(r"\s*healed(?: as remembered)?: ")  # as version 0.1 has printed it
_HEALING = re.compile(r"shmemdoctor: (\w+) at ")
_TEST_EXCUSED = re.compile(r"\b(?:SKIPPED|XFAIL)\b")
_TUNERS_LOGGER = re.compile(r"select_algorithm\.py|autotune\w*\.py|coordinate_descent")
_TUNING_ENDED = re.compile(r"AUTOTUNE \w+\(|best config selected|Autotuning complete|Best config")
_PROGRESS = re.compile(
    r"\b(?:step|epoch|iter\w*)\W{1,3}\d|\bloss\W{1,4}\d|\d ?(?:it/s|s/it|tokens?/s|toks/s)|startup complete|200 OK|"
    r"\b(?:ready|finished|completed|succeeded|successfully)\b",
    re.IGNORECASE,
)
_ENDING = re.compile(
    r"most recent call|Aborted|core dumped|\b(?:Killed|exit(?:ed|ing|code)?|shut(?:ting )?down|died|terminat\w+)\b",
    re.IGNORECASE,
)
_OUTERMOST = ("<module>", "_bootstrap", "_bootstrap_inner", "_run_module_as_main")


def outcome_of(scene: Scene) -> Outcome:
    line, after = scene.own[0], [line for line in scene.after if line.text.strip()]
    if (after and _HEALED_BELOW.match(after[0].text)) or _ends_healed(scene):
        return "healed"
    if any("autotune_process" in frame.path for frame in scene.frames) and _SKIPPED.search(_squeezed(scene.later)):
        return "skipped"  # Inductor prints a candidate's traceback, and only afterwards that it ignores it
    # Another error's lines may lie next to this one's, so a neighbour counts only if it is of the same message.
    above = [one for one in scene.before[-1:] if one.text.endswith(":")]
    below = list(itertools.takewhile(lambda one: not _ENDING.search(one.text[:600]), after[:2]))
    if len(scene.after) <= 2 < len(scene.later):
        below = [one for one in below if not one.text.endswith(":")]
    words = _squeezed([*_introduction(scene), *above, *scene.own, *below])
    if _SKIPPED.search(words) or (line.level == "W" and _TUNERS_LOGGER.search(line.prefix)):
        return "skipped"
    if _FELL_BACK.search(words) or any("WON'T CONVERT" in one.text for one in scene.heading):
        return "fell_back"
    if _TEST_EXCUSED.search(scene.message):
        return "went_on"
    later = "\n".join(one.text[:600] for one in scene.later)
    if not scene.frames and _comes_first(_TUNING_ENDED, later):
        return "skipped"
    # Progress alone may be another process's, or the next request's. After a mere warning, it is evidence.
    return "went_on" if line.level == "W" and _comes_first(_PROGRESS, later) else "fatal"


def _ends_healed(scene: Scene) -> bool:
    """Other ranks print too while a kernel is being healed, so the line that tells of its end may come much later."""
    start = _HEALING.search(scene.own[0].text)
    return bool(start and any(re.search(rf"shmemdoctor: healed {start[1]}\b", line.text) for line in scene.later))


def _comes_first(sign: re.Pattern[str], text: str) -> bool:
    """Tells whether the text has the sign before any line that tells of an end."""
    found = sign.search(text)
    return found is not None and not _ENDING.search(text[: found.end()] + text[found.end() :].partition("\n")[0])


def _introduction(scene: Scene) -> Sequence[Line]:
    """Returns the line with which a program announces a traceback that it has caught."""
    # A traceback starts where its error was caught. If it was not, the line above is about something else.
    if not scene.frames or scene.frames[0].function in _OUTERMOST:
        return []
    lines = scene.heading[-2:]
    return lines if re.search("fail|error|exception", _squeezed(lines)) else []


def _squeezed(lines: Sequence[Line]) -> str:
    return re.sub(r"[\s`*]", "", "".join(line.text[:4000] for line in lines)).lower()
