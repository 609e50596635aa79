"""Works out from the surveys which launches a patch changes, and how: its branches, each with few conditions.

A limit keeps an edit from launches for which it is not shown to be safe. A saving leaves alone launches that fit as
written at every length that was tried. Only a limit may be about a length.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from shmemdoctor.analysis.merging import needs_change
from shmemdoctor.model import Device, Fix, Launch, Setting, Survey, Variation
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.model.launch import grouped
from shmemdoctor.model.patch import ArgumentKind, Outcome

_MOST_SAVINGS = 3
_SIZES = ("width", "tile")


class Condition(NamedTuple):
    name: str
    operator: Literal[">", "<=", "==", "!=", "multiple of"]
    value: Any
    alternative: "Condition | None" = None
    """A launch may pass this instead."""

    @property
    def choices(self) -> list["Condition"]:
        return [self._replace(alternative=None), *(self.alternative.choices if self.alternative else ())]

    def allows(self, arguments: Setting) -> bool:
        """A launch whose argument is not known may pass."""
        if self.name not in arguments or (self.alternative and self.alternative.allows(arguments)):
            return True
        own: Any = arguments[self.name]
        if self.operator in ("==", "!="):
            return bool(own == self.value) == (self.operator == "==")
        if type(own) is not int:
            return False
        bound = int(self.value)
        return own % bound == 0 if self.operator == "multiple of" else (own > bound) == (self.operator == ">")


class Answer(NamedTuple):
    """Holds the launch that decides a family's setting on one GPU."""

    device: Device
    launch: Launch

    @property
    def survey(self) -> Survey:
        assert self.launch.survey is not None
        return self.launch.survey

    @property
    def fix(self) -> Fix:
        return self.survey.fix

    @property
    def is_patched(self) -> bool:
        return needs_change(self.launch) and self.launch.survey is not None

    @property
    def arguments(self) -> Setting:
        launch = self.launch
        return {**launch.constants, **launch.configs[0].setting, **(launch.survey.arguments if launch.survey else {})}

    def changes(self, origin: str) -> Setting:
        """Returns the new values of the knobs that get theirs from there."""
        turns = self.fix.wiring.turns if self.is_patched and self.fix.wiring else ()
        return {turn.knob: self.fix.setting[turn.knob] for turn in turns if turn.origin == origin}


@dataclass(frozen=True)
class Gpus:
    """Describes the GPUs with more shared memory than `above`, and at most `most`."""

    above: int = 0
    most: int = 0
    only: tuple[Device, ...] = ()
    """Of those with exactly that much, these are meant, and not the `others`."""
    others: tuple[Device, ...] = ()


@dataclass(frozen=True)
class Branch:
    changes: Setting
    answers: tuple[Answer, ...]
    limits: tuple[Condition, ...] = ()
    savings: tuple[Condition, ...] = ()
    gpus: Gpus = field(default_factory=Gpus)

    @property
    def conditions(self) -> list[Condition]:
        """Of two lower bounds for one argument the greater is enough, and beside an equality neither is needed."""
        every = list(dict.fromkeys((*self.savings, *self.limits)))
        bounds = [one for one in every if one.operator == ">" and not one.alternative]
        weaker = [one for one in bounds if any(one.name == it.name and one.value < it.value for it in bounds)]
        known = {one.name for one in every if one.operator == "=="}
        return [one for one in every if one not in weaker and (one.operator == "==" or one.name not in known)]

    def allows(self, arguments: Setting) -> bool:
        return all(condition.allows(arguments) for condition in self.conditions)

    def lowers(self, knob: str) -> bool:
        """Tells whether the knob may be lower already than its new value."""
        new: Any = self.changes.get(knob)
        is_known = any(one.name == knob and one.operator == "==" for one in self.limits)
        return new is not None and not is_known and all(new < one.fix.changed_from[knob] for one in self.answers)


class Sight(NamedTuple):
    """Says what the place of an edit knows of each argument."""

    varies: Callable[[str], bool]
    can_test: Callable[[str], bool]

    def is_worth_testing(self, condition: Condition) -> bool:
        return all(self.varies(one.name) and self.can_test(one.name) for one in condition.choices)


def branches_for(answers: Sequence[Answer], origin: str, sight: Sight, *, shares: bool) -> list[Branch]:
    """Returns the branches of one `if`, in their order. `answers` include the launches that fit.

    With `shares`, launches that need the same bytes get the first one's edit, which only the patched program confirms.
    """
    plans: dict[Device, list[Branch]] = {}
    choices: dict[Device, str | None] = {}
    for alike in grouped(answers, lambda one: one.device.kind):
        fitting = [one.arguments for one in alike if one.launch.verdict == "fits"]
        plan = _plan([one for one in alike if one.changes(origin)], fitting, origin, sight, shares=shares)
        # Savings are given up to share a branch with another GPU, unless the program has launches that they spare.
        choice = [(one.changes, one.limits, one.savings if fitting or plan[1:] else ()) for one in plan]
        for one in alike:
            plans[one.device], choices[one.device] = plan, repr(choice) if plan else None
    branches: list[Branch] = []
    for gpus, devices in _gpu_groups(choices):
        is_all_below_taken = any(one.gpus == Gpus(0, gpus.above) and not one.conditions for one in branches)
        for branch in map(_joined, zip(*(plans[device] for device in devices), strict=True)):
            # A crash of one vendor's compiler says nothing of the other's GPUs, whatever their memory.
            is_crash = all(one.launch.verdict == "broken" for one in branch.answers)
            only = tuple(devices) if is_crash and len({one.vendor for one in devices}) == 1 else gpus.only
            above = 0 if is_all_below_taken else gpus.above
            branches.append(replace(branch, gpus=replace(gpus, above=above, only=only)))
    return branches


def _plan(
    failing: Sequence[Answer], fitting: Sequence[Setting], origin: str, sight: Sight, *, shares: bool
) -> list[Branch]:
    """Returns the branches for one kind of GPU. The launch that needs most comes first."""
    rules: list[Branch] = []
    for answer in sorted(failing, key=lambda one: -(one.launch.required or 0)):
        savings = tuple(filter(sight.is_worth_testing, _savings(answer.survey)))
        rule = Branch(answer.changes(origin), (answer,), limits_of(answer.survey, sight.varies), savings)
        for number, other in enumerate(rules):
            if other.changes == rule.changes and (limits := _union(other.limits, rule.limits)) is not None:
                rules[number] = replace(_joined([other, rule]), limits=limits)
                break
        else:
            rules.append(rule)
    plan: list[Branch] = []
    for rule in (replace(rule, savings=_few_savings(rule, fitting)) for rule in rules):
        for number, answer in itertools.product(range(len(plan)), rule.answers):
            is_shared = shares and plan[number].answers[0].launch.required == answer.launch.required
            if plan[number].changes != rule.changes and plan[number].allows(answer.arguments) and not is_shared:
                parting = itertools.islice(_partings(plan[number], answer.arguments, sight), 1)
                plan[number] = replace(plan[number], limits=(*plan[number].limits, *parting))
        # Launches that differ only in their lengths all get the edit of the one that needs most.
        if left := tuple(one for one in rule.answers if not any(other.allows(one.arguments) for other in plan)):
            plan.append(replace(rule, answers=left))
    return plan


def limits_of(survey: Survey, varies: Callable[[str], bool]) -> tuple[Condition, ...]:
    harmful = [one for one in survey.variations if not one.is_safe or (one.fits is False and one.fits_as_written)]
    # What follows a lead is known only for the values that were seen.
    pinned = survey.fix.changed_from if survey.fix.is_led else {}
    limits = [Condition(name, "==", old) for name, old in pinned.items() if varies(name) and name not in LAUNCH_OPTIONS]
    for variation in sorted(harmful, key=lambda one: len(one.values)):
        names = variation.varied
        is_excluded = not all(limit.allows(variation.values) for limit in limits)
        is_of_all_lengths = variation.kind == "length" and names[1:]
        if not is_excluded and not is_of_all_lengths and all(map(varies, names)):
            limits += [_limit(survey, variation, name, harmful) for name in names]
    return tuple(limits)


def _limit(survey: Survey, variation: Variation, name: str, harmful: Sequence[Variation]) -> Condition:
    own: Any = survey.arguments[name]
    other: Any = variation.values[name]
    if variation.kind in _SIZES:
        if all({name: size} in [one.values for one in harmful] for size in (own // 2, own * 2)):
            return Condition(name, "==", own)
        return Condition(name, "<=", own) if other > own else Condition(name, ">", other)
    if variation.kind == "length":
        values: list[Any] = [one.values[name] for one in harmful if list(one.values) == [name]]
        tiles = [old for old in survey.fix.changed_from.values() if type(old) is int and old >= 16]
        unit = max(tiles, default=16)
        if own % unit == 0 and all(value % unit for value in values):
            return Condition(name, "multiple of", unit)
        if values == [1]:
            return Condition(name, ">", 1)
    is_by_exclusion = other is None or variation.kind == "dtype"
    return Condition(name, "!=", other) if is_by_exclusion else Condition(name, "==", own)


def _savings(survey: Survey) -> Iterator[Condition]:
    measured = (one for one in survey.variations if one.fits_as_written is not None and one.kind != "length")
    for own in grouped(measured, lambda one: (one.kind, tuple(one.values))):
        kind, (name, *others) = own[0].kind, own[0].varied
        value: Any = survey.arguments[name]
        fitting: list[Any] = [one.values[name] for one in own if one.fits_as_written]
        failing: list[Any] = [one.values[name] for one in own if not one.fits_as_written]
        if kind in _SIZES and survey.fix.changed_from.keys().isdisjoint(own[0].values):
            if below := [size for size in fitting if size < min([value, *failing])]:
                largest, alternative = next(one.values for one in own if one.values[name] == max(below)), None
                for other in reversed(others):
                    alternative = Condition(other, ">", largest[other], alternative)
                yield Condition(name, ">", max(below), alternative)
        elif kind == "dtype" and fitting and name in survey.tensors:
            yield Condition(name, "!=", fitting[0]) if failing else Condition(name, "==", value)
        elif kind == "flag" and type(value) is bool and fitting and not others:
            yield Condition(name, "==", value)


def _kinds(branch: Branch) -> dict[str, ArgumentKind]:
    """A tensor that may be left out is also varied as a flag, and its dtype comes later."""
    return {name: one.kind for answer in branch.answers for one in answer.survey.variations for name in one.varied}


def _few_savings(branch: Branch, fitting: Sequence[Setting]) -> tuple[Condition, ...]:
    """A dtype and the largest width are always worth a test.

    A tile or a flag is tested only to spare one of the program's own launches, since the host may choose it by length.
    """
    kinds = _kinds(branch)
    widths = sorted((one for one in branch.savings if kinds[one.name] == "width"), key=lambda one: -one.value)
    chosen = [*widths[:1], *(one for one in branch.savings if kinds[one.name] == "dtype")][:2]
    while len(chosen) < _MOST_SAVINGS:
        caught = list(filter(replace(branch, savings=tuple(chosen)).allows, fitting))
        spared = {one: sum(not one.allows(arguments) for arguments in caught) for one in branch.savings}
        if not any(spared.values()):
            break
        chosen.append(max(spared, key=spared.__getitem__))
    return tuple(chosen)


def _joined(branches: Sequence[Branch]) -> Branch:
    """Returns one branch that takes the launches of them all. They have the same changes."""
    savings = []
    for own in grouped(
        (one for branch in branches for one in branch.savings), lambda one: (one.name, one.operator, one.alternative)
    ):
        if len(own) == len(branches) and (own[0].operator == ">" or len(set(own)) == 1):
            savings.append(min(own, key=lambda one: one.value))
    answers = [one for branch in branches for one in branch.answers]
    return replace(branches[0], answers=tuple({id(one): one for one in answers}.values()), savings=tuple(savings))


def _union(first: Sequence[Condition], second: Sequence[Condition]) -> tuple[Condition, ...] | None:
    """Returns limits that allow just what either of these does, if one list can say so."""
    common = tuple(one for one in first if one in second)
    match [one for one in first if one not in common], [one for one in second if one not in common]:
        case ([], _) | (_, []):
            return common
        case [one], [other] if one.name == other.name:
            if one.operator == other.operator and one.operator in (">", "<="):
                return (*common, (min if one.operator == ">" else max)(one, other))
            if type(one.value) is type(other.value) is bool or one.value is other.value is None:
                return common
    return None


def _partings(branch: Branch, other: Setting, sight: Sight) -> Iterator[Condition]:
    """Yields conditions that all the branch's launches pass, and the other does not."""
    own, kinds = [one.arguments for one in branch.answers], _kinds(branch)
    for name in (name for kind in ("width", "dtype", "flag", "tile") for name in kinds if kinds[name] == kind):
        value: Any = other.get(name)
        if kinds[name] in _SIZES and type(value) is int:
            conditions = [Condition(name, ">", value), Condition(name, "<=", own[0].get(name) or 0)]
        else:
            conditions = [Condition(name, "!=", None) if value is None else Condition(name, "==", own[0].get(name))]
        if sight.can_test(name) and all(name in one for one in own):
            yield from (one for one in conditions if all(map(one.allows, own)) and not one.allows(other))


def _gpu_groups(choices: Mapping[Device, str | None]) -> Iterator[tuple[Gpus, list[Device]]]:
    """Yields each group with one choice. None keeps the author's setting. No GPU is in two groups."""
    by_limit = grouped(sorted(choices, key=lambda device: device.shared_memory), lambda device: device.shared_memory)

    def common_choice(alike: list[Device]) -> str | int | None:
        """Where GPUs with one limit disagree, that limit stands in, and keeps them in a group of their own."""
        found = {choices[device] for device in alike}
        return found.pop() if len(found) == 1 else alike[0].shared_memory

    below = 0
    for choice, group in itertools.groupby(by_limit, common_choice):
        devices = [device for alike in group for device in alike]
        limit = devices[-1].shared_memory
        if isinstance(choice, str):
            yield Gpus(below, limit), devices
        elif choice is not None:
            for alike in grouped(filter(choices.get, devices), choices.get):
                yield Gpus(below, limit, tuple(alike), tuple(one for one in devices if one not in alike)), alike
        below = limit


def outcomes_of(branch: Branch, siblings: Iterable[Branch], varies: Callable[[str], bool]) -> tuple[Outcome, ...]:
    """Says what becomes of the variations of a branch's launches. Where those disagree, the worst counts."""
    rivals = [one for one in siblings if one.gpus.most == branch.gpus.most and one.gpus.others == branch.gpus.others]
    found = []
    for answer in branch.answers:
        for one in answer.survey.variations:
            if (any if one.kind == "length" else all)(map(varies, one.varied)):
                taker = next((rival for rival in rivals if rival.allows({**answer.arguments, **one.values})), None)
                if taker and taker.changes == branch.changes:
                    found.append(Outcome(one.kind, one.values, True, one.fits, one.shared))
                elif one.kind in _SIZES or not one.varied[1:]:  # of all lengths or flags, each says so by itself
                    found.append(Outcome(one.kind, one.values, bool(taker), None if taker else one.fits_as_written))
    alike = grouped(found, lambda one: repr(one.values))
    return tuple(min(group, key=lambda one: (False, None, True).index(one.fits)) for group in alike)
