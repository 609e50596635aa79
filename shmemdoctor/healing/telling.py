"""Holds every line that `run` prints, prints them, and recognises them in a log. It needs only the standard library.

To print a new line, add a `Message`, and call `say(Message.NAME.text(field=...))`. The lines go to standard error,
and printing one can never end the program.
"""

import contextlib
import enum
import functools
import re
import string
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, NewType

if TYPE_CHECKING:
    from shmemdoctor.model import Heal

Text = NewType("Text", str)
"""A `Message` with its fields filled in. Nothing else can be printed."""

NAMELESS = "a TileLang kernel"
"""This stands for a name that could not be found."""
_SIGNATURE = "shmemdoctor: "
_WARNING = "warning: "
_MEBIBYTE = 1 << 20
_MOST_OF_AN_ERROR = 200
_KERNEL = rf"(?:{NAMELESS}|(?P<kernel>[^\s:]{{1,400}}))"
_ANY_FIELD = r".{1,1000}?"
_FIELDS = {"kernel": _KERNEL, "place": rf"{_KERNEL}(?: at {_ANY_FIELD})?"}


@enum.unique
class Message(enum.Enum):
    """Names the template of each line. A `place` is a kernel's name, with " at FILE:LINE" where that is known."""

    HEALING = "{place} {trouble}. Healing it"
    HEALED = "healed {kernel}: {summary}"
    HEALED_AS_REMEMBERED = "healed {kernel} as remembered: {summary}"
    NOT_HEALED = "{kernel} was not healed, because {reason}. `shmemdoctor check -- COMMAND` looks for an edit"
    LEFT_TO_CALLER = (
        "{place} does not fit, and its caller catches that. "
        "If the program gives up, use `shmemdoctor run --always {name}`, or set SHMEMDOCTOR_ALWAYS={name}"
    )
    LACKS_DTYPE = "{kernel} has no heal, because {reason}. Instead, {advice}"
    OUT_OF_REACH = "healing does not reach {target}, since {reason}. {step}"
    UNKNOWN_SWITCH = "nothing is healed: SHMEMDOCTOR_HEAL is {value}, and must be 1 or 0"
    NOT_HOOKED = "no kernel of {language} is healed: {error}"
    TRITON_TOO_OLD = "nothing is healed with Triton {version}: that needs 3.0 or later"
    LAUNCHED_WITH_FIX = "{kernel} is launched with {change}"
    BUILT_WITH_FIX = "{kernel} is built with {change}"
    APPLIED_FIX = "applied {change} to {subject}"
    # The start-up hook prints this one by itself, since it cannot import the package then.
    NOT_INSTALLED = "it does nothing in this process ({problem}); install shmemdoctor for {python}"

    # The rest are warnings. Under `check`, those about a fix go into the report.
    HEAL_NOT_SAVED = "a heal was not saved: {error}"
    STALE_FIX = "the fix for {kernel} is stale and is not applied: it {reason}; write it again with --write-fixes"
    FIX_FOR_OTHER_VERSIONS = "the fix for {subject} is for {written}, not {now}, and is not applied"
    FIX_WITHOUT_GRID = "the fix for {kernel} is not applied to a launch: {error}"
    FIX_WITHOUT_EVIDENCE = "{change} is not applied to a launch of {kernel} that its evidence does not reach"
    NO_INDUCTOR_FIXES = "no fix can be applied to a kernel of torch.compile ({error})"
    NO_HELION_FIXES = "the fixes for Helion's kernels are not applied, since {obstacle}"
    NO_TILELANG_FIXES = "no fix is applied to TileLang {version}; {known} work"
    TILELANG_ON_OTHER_DEVICE = "TileLang's kernels for {device} cannot run on the local {host}; leave out --device"

    def text(self, **fields: object) -> Text:
        return Text(self.value.format(**fields))


# The first release has printed these. A line of `HEALING` that a terminal has wrapped reads as the last one too.
_FORMER = {
    "healed: ": Message.HEALED,
    "healed as remembered: ": Message.HEALED_AS_REMEMBERED,
    _SIGNATURE + "{place} and was not healed": Message.NOT_HEALED,
    _SIGNATURE + "{kernel} at {site}": Message.HEALING,
}


class KnownLine(NamedTuple):
    """Says which message a line of a log is, and the kernel that it names."""

    message: Message
    kernel: str | None


class _Thread(threading.local):
    held: list[Text] | None = None


_thread = _Thread()


def say(text: Text) -> None:
    if _thread.held is not None:
        _thread.held.append(text)
        return
    line = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
        sys.stderr.write(f"{_SIGNATURE}{line}\n")  # in one piece, since other ranks write too
        sys.stderr.flush()


@functools.cache
def say_once(text: Text) -> None:
    say(text)


def warn(text: Text) -> None:
    """Prints each distinct warning once."""
    say_once(Text(_WARNING + text))


@contextlib.contextmanager
def afterwards() -> Iterator[None]:
    """Holds the lines back until the block has ended, for a library that swallows all output in it."""
    lines: list[Text] = []
    _thread.held = lines
    try:
        yield
    finally:
        _thread.held = None
        for text in lines:
            say(text)


def read(line: str) -> KnownLine | None:
    """Recognises a line that `run` has printed. A progress bar may have left some text in front of it."""
    if _SIGNATURE not in line and "healed" not in line:
        return None
    start = max(0, line.find(_SIGNATURE))
    text = line[start:].lstrip().replace(_SIGNATURE + _WARNING, _SIGNATURE, 1)
    for pattern, message in _patterns():
        if found := pattern.match(text):
            return KnownLine(message, found.groupdict().get("kernel"))
    return None


@functools.cache
def _patterns() -> list[tuple[re.Pattern[str], Message]]:
    """A long line may be wrapped or cut short in a log, so each message is known by its first clause."""
    clauses = {_SIGNATURE + re.split("(?<=[,:;])", message.value)[0]: message for message in Message}
    return [(_pattern_of(template), message) for template, message in (clauses | _FORMER).items()]


def _pattern_of(template: str) -> re.Pattern[str]:
    pattern = ""
    for words, field, _, _ in string.Formatter().parse(template):
        pattern += re.escape(words)
        if field:
            pattern += _FIELDS.get(field, _ANY_FIELD)
    return re.compile(pattern)


def healed(kernel: str, heal: "Heal", *, is_remembered: bool = False) -> None:
    summary = summary_of(heal)
    if heal.has_older_instructions:
        summary += ". The last bits may differ"
    if heal.swapped or heal.registers:
        summary += ". `shmemdoctor check` may find a faster edit"
    message = Message.HEALED_AS_REMEMBERED if is_remembered else Message.HEALED
    say(message.text(kernel=kernel, summary=summary))


def gave_up(kernel: str, reason: str) -> None:
    say_once(Message.NOT_HEALED.text(kernel=kernel, reason=reason))


def summary_of(heal: "Heal") -> str:
    text = ", ".join([f"now {heal.shared} B", *heal.changes] if heal.saves_memory else heal.changes)
    return f"{text} ({heal.space / _MEBIBYTE:.1f} MiB of global memory)" if heal.swapped else text


def overflow(need: int, limit: int, unit: str = "B of shared memory") -> str:
    """Returns the `trouble` of a kernel that needs too much."""
    return f"needs {need} {unit}, and the GPU has {limit}"


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MOST_OF_AN_ERROR]}"
