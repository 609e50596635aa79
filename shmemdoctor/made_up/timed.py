"""Follows what would depend on timing, where nothing is timed.

A number such as one of `best_config` is that of one winner, and carries those of all the others through arithmetic.
A launch that is given one can then be checked for each winner, and a branch shows whether the winners would go
different ways. A program may also tune by itself, so `timer` tells when it is timing what it launches.
"""

import copy
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

_BINARY = ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_UNARY: tuple[Any, ...] = (round, abs, math.trunc, math.ceil, math.floor, operator.neg, operator.invert)
_DECIDING = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, bool, int, float, hash)


@dataclass(eq=False)
class Race:
    """Stands for one tuning. The program goes on with the first of its winners."""

    winners: int
    on_doubt: Callable[[], None]
    """This is called when the program does what would differ with another winner, and cannot be followed."""
    has_any: ClassVar[bool] = False

    def timed(self, values: Sequence[Any]) -> Any:
        """Returns what stands for these values, which are one for each winner."""
        if all(value == values[0] for value in values):
            return values[0]
        if not isinstance(values[0], (int, float)):
            return self.agreed(values)
        number = (_TimedInt if isinstance(values[0], int) else _TimedFloat)(values[0])
        number.race, number.values, Race.has_any = self, tuple(values), True
        return number

    def agreed(self, values: Sequence[Any]) -> Any:
        if any(value != values[0] for value in values):
            self.on_doubt()
        return values[0]


class _Timed:
    race: Race
    values: tuple[Any, ...]

    def each(self, function: Callable[..., Any], *others: Any) -> list[Any]:
        winners = range(self.race.winners)
        return [function(*(as_won_by(one, self.race, winner) for one in (self, *others))) for winner in winners]

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.values[0]), self.values[:1]

    def __deepcopy__(self, _: object) -> "_Timed":
        return self


class _TimedInt(_Timed, int):
    def bit_length(self) -> Any:
        return self.race.timed(self.each(int.bit_length))


class _TimedFloat(_Timed, float):
    pass


def races_in(value: Any) -> Iterator[Race]:
    if isinstance(value, _Timed):
        yield value.race
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from races_in(item)
    elif _is_descriptor(value):
        yield from races_in(value.block_shape)


def as_won_by(value: Any, race: Race, winner: int) -> Any:
    """Returns the value with plain numbers in it. One of another race cannot be followed beside this one."""
    if isinstance(value, _Timed):
        return value.values[winner] if value.race is race else value.race.agreed(value.values)
    if not any(races_in(value)):
        return value
    if _is_descriptor(value):
        value = copy.copy(value)
        value.block_shape = as_won_by(value.block_shape, race, winner)
        return value
    items = [as_won_by(item, race, winner) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def of_first_winner(value: Any) -> Any:
    return value.values[0] if isinstance(value, _Timed) else value


def _is_descriptor(value: Any) -> bool:
    return "block_shape" in getattr(value, "__dict__", ())


def _define(name: str, function: Callable[..., Any], conclude: Callable[[Race, Sequence[Any]], Any]) -> None:
    def method(self: _Timed, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        return conclude(self.race, self.each(function, *others))

    setattr(_Timed, f"__{name}__", method)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: function(right, left)


for _name in _BINARY:
    _define(_name, getattr(operator, f"__{_name}__"), Race.timed)
    _define(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")), Race.timed)
for _function in _UNARY:
    _define(_function.__name__, _function, Race.timed)
for _function in _DECIDING:
    _define(_function.__name__, _function, Race.agreed)


@dataclass(frozen=True, eq=False)
class Timing:
    """Stands for one measurement."""

    started_at: tuple[str, int]


class _Timer(threading.local):
    running: Timing | None = None

    def start(self, frame: FrameType | None) -> None:
        """The frame is the program's own, at the line that starts the measurement."""
        self.running = Timing((frame.f_code.co_filename, frame.f_lineno)) if frame else None

    def stop(self) -> None:
        self.running = None

    def time_once(self, work: Callable[[], object], frame: FrameType | None) -> None:
        self.start(frame)
        try:
            work()
        finally:
            self.stop()


timer = _Timer()
