"""Finds what each launch was in the baseline, also where its tiles have changed since."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from packaging.version import InvalidVersion, Version

from shmemdoctor.files.baseline import Entry, entries_of
from shmemdoctor.model import Run


def earlier_entries(run: Run, baseline: Sequence[Entry]) -> list[Entry | None]:
    """Returns one for each launch. An entry stands for one changed launch at most, and only if its own is gone."""
    by_kernel: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for entry in _for(run, baseline):
        by_kernel[entry.kernel, entry.module, entry.dtypes].append(entry)
    now = entries_of(run)
    options = [by_kernel[entry.kernel, entry.module, entry.dtypes] for entry in now]
    found = [
        min((old for old in olds if old.launch == new.launch), key=lambda old: _distance(new, old), default=None)
        for new, olds in zip(now, options, strict=True)
    ]
    pairs = [
        (_distance(new, old), index, old)
        for index, new in enumerate(now)
        if found[index] is None
        for old in options[index]
        if not set(old.origins).isdisjoint(new.origins)
    ]
    taken = set(found)
    for _, index, old in sorted(pairs, key=lambda pair: pair[:2]):
        if found[index] is None and old not in taken:
            found[index] = old
            taken.add(old)
    return found


def _distance(new: Entry, old: Entry) -> tuple[int, bool, bool, int]:
    """In doubt, a launch is taken for one that used to fit, so that no failure is excused by mistake."""
    differences = len(set(new.launch.split()) ^ set(old.launch.split()))
    is_unchanged = not differences and (new.verdict, new.bytes) == (old.verdict, old.bytes)
    return differences, not is_unchanged, old.verdict != "fits", abs((new.bytes or 0) - (old.bytes or 0))


def _for(run: Run, baseline: Sequence[Entry]) -> Iterator[Entry]:
    """A Triton that the baseline does not know is compared with the newest that it does."""
    entries = [entry for entry in baseline if entry.arch == run.device.arch]
    versions = {entry.triton for entry in entries}
    triton = run.triton if run.triton in versions else max(versions, key=_version, default=None)
    return (entry for entry in entries if entry.triton == triton)


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        return Version("0")
