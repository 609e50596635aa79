"""Says in words what a patch changes, and for which other launches that was seen to hold."""

import re
from collections.abc import Iterator, Sequence

from shmemdoctor.model import Patched
from shmemdoctor.model.launch import grouped
from shmemdoctor.model.patch import OTHER, Outcome
from shmemdoctor.report import words

_MOST_NAMED = 2
_LONGEST_TESTS = 100
_ORDER = ("length", "width", "dtype", "flag", "tile")
_SENTENCES = {
    (True, True): "It also fits with {}.",
    (False, True): "It leaves alone what fits as written, all else being equal: {}.",
    (True, False): "It still fails with {}.",
    (False, False): "It is not applied, and the launch still fails, with {}.",
    (False, None): "It is not applied with {}.",
    (True, None): "It was not measured with {}.",
}


def headline_of(change: Patched, *, is_whole: bool) -> str:
    turns = ", ".join(f"{name} {change.was[name]} → {value}" for name, value in change.change.items())
    turns = f"one more config, with {turns}" if change.adds_config else turns
    return f"{change.kernel} on {words.listed(change.devices)}: {turns}{_reach_of(change, is_whole=is_whole)}."


def _reach_of(change: Patched, *, is_whole: bool) -> str:
    tests, (first, *others) = " and ".join(change.conditions), change.conditions or ("",)
    if change.doubt and tests and not is_whole:
        return ", only with the tiles, widths and flags that were checked"
    if len(tests) > _LONGEST_TESTS and others and not is_whole:
        return f", where {first} and the patch's other tests hold"
    is_bracketed = re.fullmatch(r"\([^()]*\)", tests)
    return f", where {tests[1:-1] if is_bracketed else tests}" if tests else ""


def outcomes_in_words(change: Patched, *, is_whole: bool) -> Iterator[str]:
    if change.doubt:
        yield f"Watch for this: {change.doubt}."
    if lengths := [one for one in change.outcomes if one.kind == "length" and one.fits]:
        names = words.listed(list(dict.fromkeys(name for one in lengths for name in one.values)))
        values = words.listed(sorted({str(value) for one in lengths for value in one.values.values()}, key=int))
        but = ", except as below" if any(one.kind == "length" and not one.fits for one in change.outcomes) else ""
        # The host may derive a tile or a width from a length, and only the kernel's arguments were varied.
        yield f"With the same tiles and widths, it fits with {names if is_whole else 'lengths'} at {values}{but}."
    others = sorted((one for one in change.outcomes if one not in lengths), key=lambda one: _ORDER.index(one.kind))
    for key, sentence in _SENTENCES.items():
        own = [one for one in others if (one.is_changed, one.fits) == key]
        if not is_whole and key == (True, True):  # that a limit holds for other values of its knob is no news
            own = [one for one in own if not one.values.keys() <= change.change.keys()]
        if change.adds_config and key == (True, False):  # the autotuner may have another that fits
            sentence = "It is too large with {}."
        if own:
            alike = grouped(own, lambda one: (one.kind, tuple(one.values)))
            yield sentence.format(_some(list(map(_values_text, alike)), is_whole=is_whole))
    if change.unused_query:
        yield f"The program did not pass with the package's {change.unused_query}, so the patch asks Triton."


def _values_text(outcomes: Sequence[Outcome]) -> str:
    """These vary the same arguments."""
    kind, (name, *others) = outcomes[0].kind, outcomes[0].values
    values = "/".join(str(one.values[name]).removeprefix("torch.") for one in outcomes)
    if kind == "dtype":
        return f"{name} in {values}"
    if others and kind == "width":
        return "=".join([name, *others, values])
    if others and kind == "tile":
        return " with ".join(f"{name}={value}" for name, value in outcomes[0].values.items())
    if others and str(outcomes[0].values[others[0]]).startswith("torch."):
        return f"{name}={values} with {others[0]} in {str(outcomes[0].values[others[0]]).removeprefix('torch.')}"
    if others:
        return f"all {'lengths' if kind == 'length' else 'flags'} {values}"
    if str(outcomes[0].values[name]).startswith("torch."):
        return f"a tensor for {name}"
    return f"another {name}" if values == OTHER else f"{name}={values}"


def _some(texts: Sequence[str], *, is_whole: bool) -> str:
    if is_whole or len(texts) <= _MOST_NAMED + 1:
        return words.listed(texts)
    return f"{', '.join(texts[:_MOST_NAMED])} and {len(texts) - _MOST_NAMED} more"
