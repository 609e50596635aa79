"""Joins the launches that fail in one way at one line, on all GPUs, into one entry of a report."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shmemdoctor.analysis.merging import families, weight_of
from shmemdoctor.model import Device, Launch, Notice, Portable, Ruling, Run
from shmemdoctor.model.launch import grouped
from shmemdoctor.report import advice, words

_MOST_ROWS, _MOST_RULINGS, _MOST_NAMES = 16, 3, 3


class Siblings:
    """Tells apart the launches that one line makes in one run."""

    def __init__(self, run: Run, kernel: str, site: str) -> None:
        same_kernel = [one for one in run.launches if one.kernel == kernel]
        self.launches = [one for one in same_kernel if one.site == site]
        self._rows = {id(one): number for number, one in enumerate(same_kernel, 1)}
        self._numbers = {words.as_shown(one): number for number, one in reversed(list(enumerate(self.launches)))}
        self._constants = _varying([list(one.constants.items()) for one in self.launches])
        self._dtypes = _varying([one.dtypes for one in self.launches])

    def number_of(self, launch: Launch) -> int:
        """Counts the launches of the line that come before it."""
        return self._numbers[words.as_shown(launch)]

    def name_of(self, launch: Launch, *, has_rivals: bool) -> str:
        """Returns the constants and types that not all of them have, or else its number in the table of kernels."""
        own = {name: value for name, value in launch.constants.items() if repr((name, value)) in self._constants}
        parts = [words.setting_text(own), *(one for one in launch.dtypes if repr(one) in self._dtypes)]
        traits = " ".join(parts).strip()
        return f"#{self._rows[id(self.launches[self.number_of(launch)])]}" if has_rivals and not traits else traits


def _varying(groups: Sequence[Sequence[object]]) -> set[str]:
    sets = [set(map(repr, group)) for group in groups]
    return set.union(*sets) - set.intersection(*sets) if sets else set()


class Variant(NamedTuple):
    """Holds a launch, and the runs in which it came out the same."""

    launch: Launch
    runs: list[Run]

    @property
    def names(self) -> str:
        return words.run_names(self.runs)

    @property
    def alone(self) -> "Finding":
        return Finding([self], self.runs, [])


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    figures: list[int]
    """These columns hold numbers."""
    omitted: int


@dataclass(frozen=True)
class Finding:
    variants: list[Variant]
    runs: list[Run]
    """These are all the runs of the program, also those in which the line fits."""
    portable: list[Portable]

    @cached_property
    def deciding(self) -> list[Variant]:
        """Returns the variants that need an answer. In a family, the largest stands for those that need no more."""
        chosen = []
        for run in self.runs:
            own = [one.launch for one in self.variants if any(run is other for other in one.runs)]
            for family in families(own):
                leader = max(family, key=weight_of)
                chosen += [(one, run) for one in family if one is leader or not _is_covered(one, leader)]
        groups = grouped(chosen, lambda pair: id(pair[0]))
        return [Variant(group[0][0], [run for _, run in group]) for group in groups]

    @cached_property
    def launch(self) -> Launch:
        """Returns the launch that is shown in detail, with the tests and the ranks of all the variants."""
        tests = dict.fromkeys(test for one in self.variants for test in one.launch.tests)
        ranks = sorted({rank for one in self.variants for rank in one.launch.ranks})
        return replace(self.deciding[0].launch, tests=tuple(tests), ranks=tuple(ranks))

    @property
    def devices(self) -> list[Device]:
        labels = {run.device.label for one in self.variants for run in one.runs}
        return list({run.device.label: run.device for run in self.runs if run.device.label in labels}.values())

    @property
    def headline(self) -> str:
        launches = [one.launch for one in self.deciding]
        if len({(one.required, one.available) for one in launches}) == 1 or self.launch.verdict != "fails":
            return words.headline(self.launch, self.devices)
        if len({one.available for one in launches}) == 1:
            neediest = max(launches, key=lambda one: one.required or 0)
            return words.headline(neediest, self.devices, needs="needs up to")
        names = [device.name for device in self.devices]
        where = words.listed(names) if len(names) <= _MOST_NAMES else f"{len(names)} of {len(self.runs)} GPUs"
        return f"{self.launch.kernel} does not fit on {where}"

    @property
    def title(self) -> str:
        return f"{self.launch.kernel} ({words.short_site(self.launch.site).rpartition('/')[2]})"

    @property
    def answer(self) -> str:
        if all(one.launch.heal for one in self.deciding):
            return f"run heals it; edit: {self._edit}" if self.has_fix else "run heals it"
        return self._edit

    @property
    def _edit(self) -> str:
        if self.launch.verdict == "broken" and not self.has_fix:
            return self.launch.remedy or "it does not compile"
        if self.has_one_answer:
            return advice.answer_of(self.launch)
        text = f"the change depends on the {self.varies_by}"
        return f"{text}, and some have none" if self.stuck else text

    @property
    def has_fix(self) -> bool:
        return any(one.launch.fix for one in self.deciding)

    @property
    def stuck(self) -> list[Variant]:
        """Returns the deciding variants that have neither a fix nor a remedy."""
        return [one for one in self.deciding if not (one.launch.fix or one.launch.remedy)]

    @property
    def varies_by(self) -> str:
        return "GPU" if len(self.devices) > 1 else "launch"

    @cached_property
    def has_one_answer(self) -> bool:
        def answer(launch: Launch) -> object:
            detail = (launch.fix.basis, launch.fix.edits) if launch.fix else advice.no_fix_text(launch)
            return advice.answer_of(launch), detail

        return len({answer(one.launch) for one in self.deciding}) == 1

    @cached_property
    def table(self) -> Table | None:
        """Gives each GPU's need and setting, where there is more than one."""
        if self.launch.verdict != "fails" and not self.has_fix:
            return None
        pairs = [(one.launch, run) for one in self.deciding for run in one.runs] + self.fitting
        pairs.sort(key=lambda pair: pair[1].device.shared_memory)
        cells = [(run.device.name, self.which(launch, run), *self._cells(launch)) for launch, run in pairs]
        groups = grouped(dict.fromkeys(cells), lambda row: row[1:])
        rows = [[", ".join(row[0] for row in group), *group[0][1:]] for group in groups]
        if len(rows) < 2 and self.has_one_answer:
            return None
        if len(rows) > _MOST_ROWS:
            rows.sort(key=lambda row: bool(row[-1]) or row[-2] == advice.FITS)  # those with no fix must be seen
        header = ["GPU", "launch", "has", "needs", "change", "after"]
        used = [index for index in range(len(header)) if any(row[index] for row in rows)]
        figures = [place for place, index in enumerate(used) if header[index] in ("has", "needs", "after")]
        shown = [[row[index] for index in used] for row in rows[:_MOST_ROWS]]
        return Table([header[index] for index in used], shown, figures, len(rows) - len(shown))

    @property
    def rulings(self) -> list[Ruling]:
        return list(dict.fromkeys(one.launch.ruling for one in self.variants if one.launch.ruling))[:_MOST_RULINGS]

    def caption(self, variant: Variant) -> str:
        which = self.which(variant.launch, variant.runs[0], is_needed=True)
        return f"On {variant.names}, launch {which}" if which else f"On {variant.names}"

    def which(self, launch: Launch, run: Run, *, is_needed: bool = False) -> str:
        """Tells a launch from the others of its line that the run makes."""
        siblings = self.siblings[id(run)]
        has_rivals = len(siblings.launches) > 1 if is_needed else self._deciding_in[id(run)] > 1
        return siblings.name_of(launch, has_rivals=has_rivals)

    @cached_property
    def siblings(self) -> dict[int, Siblings]:
        return {id(run): Siblings(run, *self.launch.identity.line) for run in self.runs}

    @cached_property
    def _deciding_in(self) -> Counter[int]:
        return Counter(id(run) for one in self.deciding for run in one.runs)

    @cached_property
    def fitting(self) -> list[tuple[Launch, Run]]:
        """Returns the largest launch of each run in which the line never fails."""
        found = []
        for run in self.runs if self.launch.resource in (None, "shared_memory") else ():
            own = self.siblings[id(run)].launches
            if own and all(one.verdict == "fits" for one in own):
                found.append((max(own, key=lambda one: one.required or 0), run))
        return found

    def _cells(self, launch: Launch) -> tuple[str, str, str, str]:
        has, needs = (words.figure(one, launch.resource) for one in (launch.available, launch.required))
        is_measured = launch.fix and launch.fix.shared and launch.resource in (None, "shared_memory")
        after = words.figure(launch.fix.shared) if launch.fix and is_measured else ""
        return has, needs, advice.answer_of(launch), after


def findings_of(runs: Sequence[Run], portable: Sequence[Portable] = (), *, all_launches: bool = False) -> list[Finding]:
    """Returns the findings in the runs of one program with one Triton."""
    variants = itertools.starmap(Variant, words.findings(runs, all_launches=all_launches))
    found = []
    for group in grouped(variants, _kind_of):
        line = group[0].launch.identity.line
        found.append(Finding(group, list(runs), [one for one in portable if (one.kernel, one.site) == line]))
    return found


def _kind_of(variant: Variant) -> Hashable:
    launch = variant.launch
    if launch.verdict == "fits":
        return id(launch)
    problem = launch.problem and launch.problem.headline
    return launch.identity.line, words.label_of(launch), problem


def _is_covered(launch: Launch, leader: Launch) -> bool:
    """Tells whether a reader loses no warning if only the leader is shown."""
    if (launch.required or 0) > (leader.required or 0) or launch.remedy != leader.remedy:
        return False
    if bool(launch.heal) != bool(leader.heal):
        return False
    if launch.fix and leader.fix:
        return not (advice.doubts_of(launch.fix) or advice.doubts_of(leader.fix))
    return not (launch.fix or leader.fix) and launch.search == leader.search


def notices_of(runs: Sequence[Run]) -> list[tuple[str, Notice, list[Run]]]:
    """Returns gaps and then warnings, each once with all the runs that have it."""
    entries = [("gap", gap, run) for run in runs for gap in run.gaps]
    entries += [("warning", warning, run) for run in runs for warning in run.warnings]
    groups = grouped(entries, lambda entry: (*entry[:2], entry[2].subject))
    return [(*group[0][:2], [run for *_, run in group]) for group in groups]
