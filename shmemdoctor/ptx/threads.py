"""Works out an operand's exact value in each thread, where it depends on the thread's number alone.

Without a pipeline, that holds for all of Triton's addresses in shared memory: they are bits of `%tid.x`, mixed.
"""

import operator
import re
from collections.abc import Callable

from shmemdoctor.ptx.bounds import RegisterFlow, Source
from shmemdoctor.ptx.syntax import NAME, Function, Instruction, UntraceableError, integer

WARP = 32
PerThread = tuple[int, ...]

_ONE_ROW = re.compile(r"\.reqntid\s+\d+(\s*,\s*1)*\s*(\.|$)")
_KNOWN = re.compile(
    r"(mov|add|sub|neg|not|and|or|xor|min|max|shl|shr|bfe|prmt|selp|(?:mul|mad)\.(?:lo|wide)|setp\.(?:lt|le|gt|ge|eq|ne)"
    r"|shfl\.sync\.idx|cvt\.[su]\d+)\.(?:([bsu])(8|16|32|64)|pred)"
)
_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "xor")},
    **{f"setp.{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "mov": operator.pos,
    "cvt": operator.pos,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "shl": lambda number, count: number << min(count, 64),
    "shr": operator.rshift,
    "mul": operator.mul,
    "mad": lambda first, second, third: first * second + third,
    "prmt": lambda low, high, picks: sum(_byte(high << 32 | low, picks >> 4 * at) << 8 * at for at in range(4)),
    "selp": lambda first, second, holds: first if holds else second,
}


class _VariesError(Exception):
    """A value depends on more than the thread's number, or is made in a way that is not followed."""


def _byte(both: int, pick: int) -> int:
    """The byte that `prmt` takes for four bits of its selector. The highest of them asks for the byte's sign."""
    byte = both >> 8 * (pick & 7) & 0xFF
    return 0xFF * (byte >> 7) if pick & 8 else byte


def _wrapped(values: PerThread, width: int, signed: bool) -> PerThread:
    """The low `width` bits of each value."""
    mask = (1 << width) - 1
    sign = 1 << width - 1 if signed else 0
    return tuple((value + sign & mask) - sign for value in values)


class ThreadValues:
    """The registers of each thread of a block, where the array `base` has the address 0."""

    def __init__(self, kernel: Function, base: str, flow: RegisterFlow) -> None:
        if not _ONE_ROW.search(kernel.header) or kernel.threads % WARP:
            raise UntraceableError("its block may be other than a row of whole warps")
        self._flow = flow
        self._threads = kernel.threads
        self._fixed = {
            base: (0,) * self._threads,
            "%tid.x": tuple(range(self._threads)),
            "%laneid": tuple(thread % WARP for thread in range(self._threads)),
        }
        # Each source has the width of its values, since `cvt` may leave the further bits of a register open.
        self._known: dict[Source, tuple[int, PerThread] | None] = {}
        self._answers: dict[tuple[Source, int, bool], PerThread | None] = {}

    def of(self, operand: str, at: Instruction, width: int, *, signed: bool = False) -> PerThread | None:
        """The low `width` bits of an operand in each thread when `at` reads it, or None if they can vary."""
        source = self._flow.source(operand, at)
        key = source or operand, width, signed  # thousands of accesses share a few registers
        if key not in self._answers:
            if source is not None:
                self._solve(source)
            try:
                self._answers[key] = self._read(operand, at, width, signed)
            except _VariesError:
                self._answers[key] = None
        return self._answers[key]

    def _solve(self, goal: Source) -> None:
        """Evaluate each source after its inputs. One that depends on itself finds that input unknown."""
        stack = [(goal, False)]
        while stack:
            source, is_ready = stack.pop()
            if is_ready:
                try:
                    self._known[source] = self._evaluate(source)
                except _VariesError:
                    continue
            elif source not in self._known:
                self._known[source] = None
                stack += [(source, True), *((needed, False) for needed in self._inputs(source))]

    def _inputs(self, source: Source) -> list[Source]:
        if isinstance(source, str):
            return list(self._flow.definitions[source])
        if not _KNOWN.fullmatch(source.opcode):
            return []
        sources = (self._flow.source(operand, source) for operand in source.operands[1:])
        return [found for found in sources if found]

    def _read(self, operand: str, at: Instruction, width: int, signed: bool) -> PerThread:
        source, number = self._flow.source(operand, at), integer(operand)
        if source is not None:
            known = self._known[source]
            values = known[1] if known and known[0] >= width else None
        elif number is not None:
            values = (int(number != 0) if width == 1 else number,) * self._threads
        else:
            values = self._fixed.get(operand)
        if values is None:
            raise _VariesError
        return _wrapped(values, width, signed)

    def _evaluate(self, source: Source) -> tuple[int, PerThread] | None:
        if isinstance(source, str):  # whichever of its definitions has run last, they must all give the same
            results = {self._known[definition] for definition in self._flow.definitions[source]}
            return results.pop() if len(results) == 1 else None
        found = _KNOWN.fullmatch(source.opcode)
        if not found or not NAME.fullmatch(source.operands[0]):
            return None
        operation, signed, width = found[1], found[2] == "s", int(found[3] or 1)
        result = _result_width(operation, width)
        # The third operand of `selp` is a predicate, and that of `mad` is as wide as the result.
        widths = {"selp": (width, width, 1), "mad": (width, width, result)}.get(source.family, (width,) * 4)
        is_counted = source.family in ("shl", "shr", "bfe", "shfl")  # their further operands are always u32
        inputs = [
            self._read(operand, source, 32, False) if at and is_counted else self._read(operand, source, size, signed)
            for at, (operand, size) in enumerate(zip(source.operands[1:], widths, strict=False))
        ]
        if source.family == "bfe":
            return width, _bit_field(inputs[0], inputs[1], inputs[2], width, signed)
        if source.family == "shfl":
            return width, _shuffled(*inputs)
        function = _OPERATIONS.get(operation) or _OPERATIONS[source.family]
        return result, _wrapped(tuple(map(function, *inputs)), result, False)


def _result_width(operation: str, width: int) -> int:
    if operation.startswith("cvt"):
        return int(operation[len("cvt.u") :])
    if operation.startswith("setp"):
        return 1
    return 2 * width if operation.endswith("wide") else width


def _bit_field(values: PerThread, positions: PerThread, lengths: PerThread, width: int, signed: bool) -> PerThread:
    position, length = positions[0], lengths[0]
    if len({*positions}) > 1 or len({*lengths}) > 1 or not 0 < length <= width - position:
        raise _VariesError
    field = _wrapped(tuple(value >> position for value in values), length, signed)
    return _wrapped(field, width, False)


def _shuffled(values: PerThread, lanes: PerThread, clamps: PerThread, members: PerThread) -> PerThread:
    """A shuffle over whole warps, as Triton makes one of the warp's number."""
    if {*clamps} != {WARP - 1} or {*members} != {(1 << WARP) - 1}:
        raise _VariesError
    return tuple(values[thread - thread % WARP + lane % WARP] for thread, lane in enumerate(lanes))
