"""Says in words what a patch changes, and for which other launches that was seen to hold."""

from collections.abc import Iterator, Sequence

from shmemdoctor.model import Patched
from shmemdoctor.model.launch import grouped
from shmemdoctor.model.patch import OTHER, Outcome
from shmemdoctor.report import words

_MOST_NAMED = 4
_SENTENCES = {
    (True, True): "It also fits with {}.",
    (False, True): "It leaves alone what fits as written: {}.",
    (True, False): "It still fails with {}.",
    (False, False): "It is not applied, and the launch still fails, with {}.",
    (False, None): "It is not applied with {}.",
    (True, None): "It was not measured with {}.",
}


def headline_of(change: Patched) -> str:
    turns = ", ".join(f"{name} {change.was[name]} → {value}" for name, value in change.change.items())
    where = f", where {' and '.join(change.conditions)}" if change.conditions else ""
    return f"{change.kernel} on {words.listed(change.devices)}: {turns}{where}."


def outcomes_in_words(change: Patched, *, is_whole: bool) -> Iterator[str]:
    if change.doubt:
        yield f"Watch for this: {change.doubt}."
    lengths = [one for one in change.outcomes if one.kind == "length"]
    others = list(change.outcomes)
    if lengths and all(one.fits for one in lengths):
        names = list(dict.fromkeys(name for one in lengths for name in one.values))
        values = words.listed(sorted({str(value) for one in lengths for value in one.values.values()}, key=int))
        yield f"It fits at other lengths and strides: {_some(names, is_whole=is_whole)}, each at {values}."
        others = [one for one in others if one.kind != "length"]
    for (is_changed, fits), sentence in _SENTENCES.items():
        own = [one for one in others if (one.is_changed, one.fits) == (is_changed, fits)]
        if own:
            alike = grouped(own, lambda one: (one.kind, tuple(one.values)))
            yield sentence.format(_some(list(map(_values_text, alike)), is_whole=is_whole))


def _values_text(outcomes: Sequence[Outcome]) -> str:
    """These vary the same arguments."""
    kind, (name, *others) = outcomes[0].kind, outcomes[0].values
    values = "/".join(str(one.values[name]).removeprefix("torch.") for one in outcomes)
    if kind == "dtype":
        return f"{name} in {values}"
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
