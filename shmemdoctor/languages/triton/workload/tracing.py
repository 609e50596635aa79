"""Follows one program through a kernel's scalar arithmetic, to count how often each block of its IR runs."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from shmemdoctor.analysis.speed.work import UnmodelledError
from shmemdoctor.languages.triton.workload.parsing import Block, Statement, Value

Reader = Callable[[int], int | None]
"""Gives the element of an integer tensor at an offset, or None where that is not known."""

_MOST_TRIPS_FOLLOWED = 8
_MOST_TRIPS_IN_ORDER = 128
_MOST_TRIPS_OF_WHILE = 2048
_MOST_STEPS = 200_000
_UNKNOWN_LENGTH = "the length of one of its loops depends on values that are not known"


def _quotient(whole: int, divisor: int) -> int:
    return int(whole / divisor)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"{name}i": getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "and", "or", "xor")},
    "shli": operator.lshift,
    "ceildivsi": lambda whole, divisor: -(-whole // divisor),
    **dict.fromkeys(("divsi", "divui"), _quotient),
    **dict.fromkeys(("remsi", "remui"), lambda whole, divisor: whole - _quotient(whole, divisor) * divisor),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    **dict.fromkeys(("minsi", "minui"), min),
    **dict.fromkeys(("maxsi", "maxui"), max),
    **dict.fromkeys(("extsi", "extui", "trunci", "index_cast", "bitcast"), int),
    "select": lambda condition, first, second: first if condition else second,
    "addptr": lambda pointer, offset: lambda at: pointer(at + offset),
    "load": lambda pointer, mask=True, other=0: pointer(0) if mask else other,
}


class Tracer:
    def __init__(self, kernel: Statement, arguments: Sequence[int | Reader | None], grid: Sequence[int]) -> None:
        self._kernel, self._grid = kernel, grid
        self._arguments = dict(zip(kernel.blocks[0].arguments, arguments, strict=True))
        self._known: dict[Value, Any] = {}
        self._runs: dict[Block, float] = {}
        self._program: Sequence[int] = ()
        self._followed: dict[Block, list[Statement]] = {}
        self._steps = 0
        self._deciding = _deciding_values(kernel)

    def runs(self, program: Sequence[int]) -> dict[Block, float]:
        self._known, self._runs, self._program = dict(self._arguments), defaultdict(float), program
        labelled, block = {one.label: one for one in self._kernel.blocks}, self._kernel.blocks[0]
        for _ in self._kernel.blocks:
            self._run(block, (), 1)
            last = block.statements[-1]
            if not (targets := [labelled[label] for label in re.findall(r"\^\w+", last.text)]):
                break
            condition = self._known.get(last.operands[0]) if len(targets) > 1 else True
            # A program that may or may not return early is taken to do its work.
            block = max(targets, key=lambda one: len(one.statements)) if condition is None else targets[not condition]
        return self._runs

    def _run(self, block: Block, arguments: Sequence[Any], weight: float) -> list[Any]:
        """Returns what the block yields."""
        self._runs[block] += weight
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise UnmodelledError("its loops take too long to follow")
        self._known.update(zip(block.arguments, arguments, strict=False))
        if block not in self._followed:
            self._followed[block] = [one for one in block.statements if self._decides(one)]
        for statement in self._followed[block]:
            given = [self._known.get(one) for one in statement.operands]
            control = {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}.get(statement.name)
            results = control(statement, given, weight) if control else [self._scalar(statement, given)]
            self._known.update(dict.fromkeys(statement.results))
            self._known.update(zip(statement.results, results, strict=False))
        last = block.statements[-1:]
        return [self._known.get(value) for one in last if one.name.startswith("scf.") for value in one.operands]

    def _decides(self, statement: Statement) -> bool:
        is_control = statement.name.startswith("scf.") and bool(statement.blocks)
        return is_control or not self._deciding.isdisjoint(statement.results)

    def _scalar(self, statement: Statement, given: list[Any]) -> Any:
        name, word = statement.name.partition(".")[2], statement.text.strip().partition(" ")[0].rstrip(",")
        if name == "constant":
            return int(word) if word.lstrip("-").isdigit() else {"true": True, "false": False}.get(word)
        if name in ("get_program_id", "get_num_programs"):
            return (self._program if name == "get_program_id" else self._grid)["xyz".index(word)]
        function = getattr(operator, word[-2:]) if name == "cmpi" else _ARITHMETIC.get(name)
        try:
            return None if function is None or None in given else function(*given)
        except (ZeroDivisionError, ValueError):
            return None

    def _if(self, statement: Statement, given: list[Any], weight: float) -> list[Any]:
        if given[0] is None:
            for block in statement.blocks:
                self._run(block, (), weight / 2)
            return []
        taken = statement.blocks[:1] if given[0] else statement.blocks[1:]
        return self._run(taken[0], (), weight) if taken else []

    def _for(self, statement: Statement, given: list[Any], weight: float) -> list[Any]:
        (start, end, step, *carried), (body,) = given, statement.blocks
        if start is None or end is None or not step:
            raise UnmodelledError(_UNKNOWN_LENGTH)
        trips = range(start, end, step)
        if not self._deciding.isdisjoint((*body.arguments[1:], *statement.results)):  # each trip needs the last
            followed = trips[:_MOST_TRIPS_IN_ORDER]
        elif any(one.name.startswith("scf.") and one.blocks for one in body.statements):
            followed = trips[:: max(1, len(trips) // _MOST_TRIPS_FOLLOWED)]
        else:
            followed = trips[:1]
        for counter in followed:
            carried = self._run(body, [counter, *carried], weight * len(trips) / len(followed))
        return carried if len(followed) == len(trips) else []

    def _while(self, statement: Statement, given: list[Any], weight: float) -> list[Any]:
        test, body = statement.blocks
        for _ in range(_MOST_TRIPS_OF_WHILE):
            goes_on, *given = self._run(test, given, weight)
            if goes_on is None and any(value.tile for one in body.walk() for value in one.results):
                raise UnmodelledError(_UNKNOWN_LENGTH)
            if not goes_on:  # which includes a loop that waits for a lock
                return given if goes_on is not None else []
            given = self._run(body, given, weight)
        raise UnmodelledError(f"one of its loops makes more than {_MOST_TRIPS_OF_WHILE} trips of unknown step")


def _deciding_values(kernel: Statement) -> set[Value]:
    """Returns the scalars on which a loop's length or a branch depends. Nothing else is worked out."""
    statements = [one for block in kernel.blocks for one in block.walk()]
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending = []
    for one in statements:
        pending += one.operands[: {"scf.for": 3, "scf.if": 1, "scf.condition": 1, "cf.cond_br": 1}.get(one.name, 0)]
        if one.name.startswith("scf.") and one.blocks:
            ends = [block.statements[-1].operands for block in one.blocks if block.statements]
            rows = [one.operands, one.results, *ends, *(block.arguments for block in one.blocks)]
            # Counted from the end, the values at one place are the forms of one variable.
            for place in range(1, len(one.results) + 1):
                forms = [row[-place] for row in rows[one.name == "scf.if" :] if len(row) >= place]
                for form in (value for value in forms if value.maker in (None, one)):
                    sources[form] += forms
        else:
            sources.update(dict.fromkeys(one.results, one.operands))
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found and value.tile is None:
            found.add(value)
            pending += sources[value]
    return found
