"""Decides what happens when the host reads a value that was never computed."""

import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.source import sites
from shmemdoctor.source.uses import use_of_read
from shmemdoctor.tensors.marks import EXACT, Origin, Origins

_GRAD_SCALER = os.path.join("amp", "grad_scaler.py")
_INITIALIZERS = os.path.join("torch", "nn", "init.py")
_TRACEABLE = ("item", "tolist")


class Reads:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_

    def is_wanted(self, origin: Origin) -> bool:
        return origin.key in self._round.wanted

    def deliver(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value that the script gets from `tensor.item()` and the like."""
        frame = next(frame for frame in sites.frames() if not frame.f_code.co_filename.endswith(_FORWARDERS))
        if frame.f_code.co_filename.endswith(_GRAD_SCALER) and frame.f_code.co_name != "get_scale":
            return type(value)(0)  # no infinities, so that the optimizer's own kernels are seen
        if frame.f_code.co_filename.endswith(_INITIALIZERS) and how == "__bool__":
            return False  # no sample is rejected; the weights stay marked
        return self._follow(frame, value, origins, how)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        traced = self._traced(value, origins, how)
        use = "decides" if how in ("__bool__", "__index__") else use_of_read(frame, plain=traced is None)
        if use == "shown":
            return value
        if use == "kept":
            return traced
        self.decide(origins)
        return value

    def compared(self, result: Any, origins: Origins) -> Any:
        """Returns what the script gets from comparing such a number, or from making an integer of it."""
        self.decide(origins)
        return result

    def size_by(self, origins: Origins) -> None:
        """An operator's result takes its shape, or a number that it is given, from such values."""
        self.decide(origins)

    def compute_next_round(self, origins: Origins) -> bool:
        """Abandons this round, if another can compute the values."""
        unasked = {origin.key: origin.label for origin in origins if not self.is_wanted(origin)}
        if not unasked or self._round.is_last or any(origin.obstacle for origin in origins):
            return False
        self._round.abandon(unasked)
        return True

    def decide(self, origins: Origins) -> None:
        """The script is about to branch on such a value, or to size something by it."""
        if not self.compute_next_round(origins):
            blocked = sorted((origin for origin in origins if origin.obstacle), key=lambda origin: origin.key)
            origin = blocked[0] if blocked else min(origins, key=lambda origin: origin.key)
            why = f" ({origin.obstacle})" if origin.obstacle else ""
            message = f"the script depends on a value from {origin.label}, which was not computed{why}"
            advice = "use smaller inputs, or give this value as a constant"
            self._context.gap("uncomputed-value", message, self._context.sites.here(), advice)

    def _traced(self, value: Any, origins: Origins, how: str) -> Any:
        if how not in _TRACEABLE:
            return None
        if isinstance(value, list):
            items = [self._traced(item, origins, how) for item in value]
            return None if any(item is None for item in items) else items
        return Uncomputed(value, origins, self) if isinstance(value, float) else None


_FORWARDERS = (os.path.join("torch", "overrides.py"), os.path.join("utils", "_device.py"), "_tensor.py")


class Uncomputed(float):
    """This number may be added up, logged and printed. Comparing it, or making an integer of it, is a decision."""

    origins: Origins
    reads: Reads

    def __new__(cls, value: float, origins: Origins, reads: Reads) -> "Uncomputed":
        number = super().__new__(cls, value)
        number.origins, number.reads = origins, reads
        return number

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float.__float__(self),)

    def __float__(self) -> float:
        value: float = self.reads.deliver(float.__float__(self), self.origins, "__float__")
        return value

    def __deepcopy__(self, _: object) -> "Uncomputed":
        return self

    @staticmethod
    def origins_in(values: Iterable[Any]) -> Origins:
        origins = EXACT
        for value in values:
            if isinstance(value, Uncomputed):
                origins |= value.origins
            elif type(value) is list and value and isinstance(value[0], (float, list)):
                origins |= Uncomputed.origins_in(value)
        return origins


def _carrying(name: str, *, deciding: bool) -> Callable[..., Any]:
    def method(self: Uncomputed, *others: Any) -> Any:
        origins = Uncomputed.origins_in((self, *others))
        try:
            result = getattr(float, name)(self, *others)
        except (ZeroDivisionError, OverflowError):  # only because the value is made up
            result = 0.0
        if type(result) is float:
            return Uncomputed(result, origins, self.reads)
        return self.reads.compared(result, origins) if deciding and result is not NotImplemented else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Uncomputed, _method, _carrying(_method, deciding=False))
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
for _name in ("neg", "pos", "abs", "round", "bool", "int", "trunc", "floor", "ceil", *_COMPARISONS):
    setattr(Uncomputed, f"__{_name}__", _carrying(f"__{_name}__", deciding=True))
