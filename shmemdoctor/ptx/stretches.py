"""Cuts a kernel into stretches of straight code, at its barriers and branches, and groups those into phases.

A phase is all the code that threads can reach from one another with no barrier on the way. Two threads may be anywhere
in it at one time, even on both sides of a branch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from shmemdoctor.ptx.syntax import Function, Instruction, UntraceableError

_Item = TypeVar("_Item", bound=Hashable)


@dataclass(eq=False, repr=False)
class Stretch:
    """Code that runs from top to bottom. Only its last instruction can be a barrier or a branch."""

    instructions: list[Instruction] = field(default_factory=list)
    following: list["Stretch"] = field(default_factory=list)  # with no barrier on the way
    after_barrier: "Stretch | None" = None
    is_common: bool = False  # all threads run it, since PTX demands that they all reach the same `bar.sync 0`
    phase: int = 0

    @property
    def successors(self) -> list["Stretch"]:
        return [self.after_barrier] if self.after_barrier else self.following


class Groups(Generic[_Item]):
    """Sets that are only ever joined. Each is known by one of its members, its head."""

    def __init__(self) -> None:
        self._parents: dict[_Item, _Item] = {}

    def head(self, item: _Item) -> _Item:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = self._parents.get(parent, parent)  # the next search is shorter
            item = parent
        return item

    def join(self, one: _Item, other: _Item) -> None:
        self._parents[self.head(one)] = self.head(other)

    def sets(self, items: Iterable[_Item]) -> dict[_Item, list[_Item]]:
        members = defaultdict(list)
        for item in items:
            members[self.head(item)].append(item)
        return members


def stretches_of(kernel: Function) -> list[Stretch]:
    """The stretches in the order of the text, or raise UntraceableError."""
    targets = {one.arguments.strip(): Stretch() for one in kernel.instructions if one.family == "bra"}
    if any(len(kernel.labels.get(label, ())) != 1 for label in targets):
        raise UntraceableError("it branches to a label that is not unique")
    if kernel.declares_late:
        raise UntraceableError("an instruction could be moved above the declaration of its register")
    labels_ahead = sorted(targets, key=kernel.labels.__getitem__, reverse=True)
    stretches = [Stretch(is_common=True)]
    for instruction in kernel.instructions:
        while labels_ahead and kernel.labels[labels_ahead[-1]][0] < instruction.start:
            stretches[-1].following.append(targets[labels_ahead[-1]])
            stretches.append(targets[labels_ahead.pop()])
        current, family = stretches[-1], instruction.family
        current.instructions.append(instruction)
        if family in ("bar", "barrier") and instruction.opcode != "bar.warp.sync":
            if instruction.opcode != "bar.sync" or instruction.operands != ["0"] or instruction.guard:
                raise UntraceableError("it has a barrier for only some of its threads")
            current.is_common = True
            current.after_barrier = Stretch(is_common=True)
            stretches.append(current.after_barrier)
        elif family in ("brx", "exit") or (family == "ret" and instruction.guard):
            raise UntraceableError("its threads may go their own ways")
        elif family in ("bra", "ret"):
            stretches.append(Stretch())
            if instruction.guard:
                current.following.append(stretches[-1])
            if family == "bra":
                current.following.append(targets[instruction.arguments.strip()])
    stretches += [targets[label] for label in labels_ahead]
    _number_phases(stretches)
    return stretches


def _number_phases(stretches: list[Stretch]) -> None:
    phases: Groups[Stretch] = Groups()
    for stretch in stretches:
        for successor in stretch.following:
            phases.join(stretch, successor)
    for number, members in enumerate(phases.sets(stretches).values()):
        for stretch in members:
            stretch.phase = number
