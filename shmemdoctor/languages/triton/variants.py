"""Makes up the launches around a Triton launch, one argument at a time, and reads the kernel's code at each."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shmemdoctor.languages.interface import Compilation, Variants
from shmemdoctor.languages.triton.kernel_source import plain, roles_of
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, constexpr_names, descend, origin_of
from shmemdoctor.languages.triton.tiles.retiling import Retiling
from shmemdoctor.model import Setting, Variation
from shmemdoctor.model.launch import grouped
from shmemdoctor.model.patch import OTHER
from shmemdoctor.tensors.arguments import blank, map_tensors, tensors_of

# Triton compiles one kernel for 1, one for the multiples of 16, and one for all other numbers.
_ALIGNED, _RAGGED = 4096, 777
_HALVES = ("torch.float16", "torch.bfloat16")
_SINGLE = "torch.float32"
_LEAST_SIZE = 16
_MODES = range(5)  # a small number that the kernel branches on is taken for one of these, or for -1


class TritonVariants(Variants):
    def __init__(self, call: Call, config: Any, compile_call: Callable[[Call], Compilation]) -> None:
        self._call, self._config, self._compile_call = call, config, compile_call
        reached = self._reached({})
        self._roles, self._constexprs = roles_of(reached.layer), constexpr_names(reached.layer)
        self._first_line = reached.layer.fn.__code__.co_firstlineno
        self._bound = bound_arguments(reached)
        self._given = {name: value for name, value in self._bound.items() if origin_of(call, config, name) == "call"}
        self._tensors = {name: tensor for name, value in self._given.items() for tensor in tensors_of([value])}
        dtypes = {name: str(tensor.dtype) for name, tensor in self._tensors.items()}
        self.arguments = {**{name: plain(one) for name, one in self._bound.items() if name not in dtypes}, **dtypes}
        plain_tensors = (name for name, tensor in self._tensors.items() if tensor is self._given[name])
        self.tensors = tuple(name for name in plain_tensors if name not in self._roles.tested)

    @functools.cached_property
    def variations(self) -> list[Variation]:
        found = [one for name in self._given for one in self._of_argument(name)]
        lengths = dict.fromkeys(name for one in found if one.kind == "length" for name in one.values)
        # A stride of 1 stays, since with no contiguous dimension left a kernel needs the least.
        together = [name for name in lengths if self._given[name] != 1]
        found += [Variation("length", dict.fromkeys(together, value)) for value in (_ALIGNED, _RAGGED) if together[1:]]
        return [
            *found,
            *_of_two_tiles(found, self.arguments),
            *_of_equal_widths(found, self.arguments),
            *self._of_derived_flags(found),
            *self._of_all_flags(),
            *self._of_dtypes(),
        ]

    def compilation(self, values: Setting, changes: Mapping[str, int]) -> Compilation | None:
        try:
            return self._compile_call(self._reached({**self._completed(values), **self._limited(values, changes)}))
        except Exception:  # raised by the user's heuristics or hooks, which never expected these values
            return None

    def doubts(self, values: Setting, changes: Mapping[str, int]) -> set[str] | None:
        if OTHER in values.values():
            return None
        has_flag = any(type(value) is bool for value in values.values())
        varied, values = set(values), self._completed(values)
        try:
            retiling = Retiling.of(lambda made: self._reached({**values, **made}), self._limited(values, changes))
        except Exception:  # as above, so the launch cannot be made as written either
            return set()
        objections = [
            *retiling.objections,
            *((step.name, one) for step in retiling.steps for one in step.all_objections),
        ]
        # Where the reading gives up inside the kernel, it says nothing of the code that a flag brings in.
        if any(one.kind == "unknown" and one.place.line != self._first_line for _, one in objections) and (
            has_flag or self._roles.tested & varied
        ):
            return None
        return retiling.doubts | {f"{name} {one.kind} {one.place}" for name, one in objections}

    def _limited(self, values: Setting, changes: Mapping[str, int]) -> dict[str, int]:
        """A patch lowers a knob only where it is higher."""
        written = bound_arguments(self._reached(values))
        is_lowered = {name: value < self._bound.get(name, 0) for name, value in changes.items()}
        return {name: min(value, written[name]) if is_lowered[name] else value for name, value in changes.items()}

    def _reached(self, values: Mapping[str, Any]) -> Call:
        return descend(self._call, self._config, {name: self._argument(name, one) for name, one in values.items()})

    def _argument(self, name: str, value: Any) -> Any:
        if not (isinstance(value, str) and value.startswith("torch.")):
            return value
        dtype = getattr(torch, value.removeprefix("torch."))
        if name in self._tensors:
            return map_tensors(self._given[name], lambda tensor: blank(tensor.shape, dtype))
        return blank((1,), dtype)

    def _completed(self, values: Setting) -> Setting:
        """A flag may say that an optional argument is there."""
        has_flag = any(type(value) is bool or self.is_tested(name) for name, value in values.items())
        return {**dict.fromkeys(self._flagged if has_flag else (), _SINGLE), **values}

    @functools.cached_property
    def _flagged(self) -> list[str]:
        """Returns the absent tensors that neither the kernel nor a heuristic asks about, so that a flag must."""
        absent = (name for name, value in self._given.items() if value is None and name not in self._constexprs)
        unasked = (name for name in absent if name not in self._roles.tested)
        return [name for name in unasked if self._derived({name: _SINGLE}) == self._derived({})]

    def _of_argument(self, name: str) -> Iterator[Variation]:
        value, is_constexpr = self._given[name], name in self._constexprs
        if type(value) is bool and is_constexpr:
            yield Variation("flag", {name: not value})
        elif type(value) is int and name not in self._roles.depths:
            yield from self._of_number(name, value)
        elif value is None and not is_constexpr and name not in self._flagged:
            yield Variation("flag", {name: _SINGLE})
        elif name in self._tensors:
            if name in self._roles.tested or self._derived({name: None}) not in (None, self._derived({})):
                yield Variation("flag", {name: None})
        elif is_constexpr and name in self._roles.tested and (value is None or isinstance(value, str)):
            yield Variation("flag", {name: OTHER})

    def _of_number(self, name: str, value: int) -> Iterator[Variation]:
        roles, is_constexpr = self._roles, name in self._constexprs
        is_size = is_constexpr and name in roles.shapes | roles.unrolled
        long, longer = (self._derived({name: length}, roles.shapes) for length in (_ALIGNED, 2 * _ALIGNED))
        if is_size or long != longer:  # a heuristic may make a size of it
            below = (1 << power for power in range((value - 1).bit_length()))
            sizes = [*(size for size in below if size >= min(_LEAST_SIZE, value // 2)), 2 * value or 1]
            is_counted = name in roles.shapes and self._is_counted(name, value)
            yield from (Variation("tile" if is_counted else "width", {name: size}) for size in sizes)
        elif is_constexpr and name in roles.tested and value <= max(_MODES):
            yield from (Variation("flag", {name: other}) for other in _MODES if other != value)
        else:
            lengths = (length for length in (1, _RAGGED, _ALIGNED) if length != value)
            yield from (Variation("length", {name: length}) for length in lengths)

    def _is_counted(self, name: str, value: int) -> bool:
        try:
            return any(step.axes or step.loops for step in Retiling.of(self._reached, {name: value // 2}).steps)
        except Exception:  # raised by the user's heuristics or hooks
            return False

    def _derived(self, values: Setting, among: set[str] | None = None) -> Setting | None:
        """Returns what the heuristics make of these values, or None if they refuse them."""
        try:
            bound = bound_arguments(self._reached(values))
        except Exception:
            return None
        return {name: plain(bound[name]) for name in bound if name not in self._given and name in (among or bound)}

    def _of_derived_flags(self, others: list[Variation]) -> Iterator[Variation]:
        """Yields the flags of heuristics that no argument was seen to flip."""
        derived = [self._derived(one.values) or {} for one in others if OTHER not in one.values.values()]
        for name, value in (self._derived({}) or {}).items():
            if type(value) is bool and all(one.get(name, value) == value for one in derived):
                yield Variation("flag", {name: not value})

    def _of_all_flags(self) -> Iterator[Variation]:
        """Some code runs only under two flags."""
        flags = {name: value for name, value in self._given.items() if type(value) is bool and name in self._constexprs}
        for wanted in (True, False):
            flipped: Setting = {name: wanted for name, value in flags.items() if value != wanted}
            if len(flipped) > 1:
                yield Variation("flag", flipped)

    def _of_dtypes(self) -> Iterator[Variation]:
        """The large tensors of one type change together, since small statistics and scales keep theirs."""
        largest = max((tensor.numel() for tensor in self._tensors.values()), default=0)
        for dtype in (_SINGLE, *_HALVES):
            own = [name for name in self._tensors if self.arguments[name] == dtype]
            names = [name for name in own if dtype in _HALVES or self._tensors[name].numel() * 16 >= largest]
            others = (other for other in (*_HALVES, _SINGLE) if other != dtype and names)
            yield from (Variation("dtype", dict.fromkeys(names, other)) for other in others)

    def is_tested(self, name: str) -> bool:
        return name in self._constexprs and name in self._roles.tested


def _of_two_tiles(others: list[Variation], arguments: Mapping[str, Any]) -> Iterator[Variation]:
    """A host's setting for small inputs often halves two tiles."""
    tiles = dict.fromkeys(name for one in others if one.kind == "tile" for name in one.values)
    for pair in itertools.combinations((name for name in tiles if arguments[name] > _LEAST_SIZE), 2):
        yield Variation("tile", {name: arguments[name] // 2 for name in pair})


def _of_equal_widths(others: list[Variation], arguments: Mapping[str, Any]) -> Iterator[Variation]:
    """The heads of keys and of values are mostly as wide as each other, and neither alone may decide the need."""
    widths = [pair for one in others if one.kind == "width" for pair in one.values.items()]
    for alike in grouped(widths, lambda pair: (arguments[pair[0]], pair[1])):
        if len(values := dict(alike)) > 1:
            yield Variation("width", values)
