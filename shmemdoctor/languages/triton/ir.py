"""Parses Triton's IR as text. Its Python bindings give an operation's types, but not its attributes or location.

Parses Triton IR, from the text that the cache keeps, into a tree in which each operand is the value it names.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shmemdoctor.analysis.estimate import UnmodelledError

VALUE = re.compile(r"%[\w.$#-]+")
_OPERATION = re.compile(r'\s*(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)')
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


@dataclass(frozen=True)
class Operation:
    name: str
    results: str
    lines: list[str]
    """These run from its first line to the one that closes its regions."""
    operand_types: list[str]
    result_types: list[str]
    function: int
    """This is the number of the function that it is in; the kernel is 0."""

    @property
    def own_text(self) -> str:
        return f"{self.lines[0]} {self.lines[-1]}" if len(self.lines) > 1 else self.lines[0]

    @property
    def operands(self) -> list[str]:
        return VALUE.findall(self.lines[0].split(" = ", 1)[1] if self.results else self.lines[0])

    def attribute(self, name: str) -> int | None:
        found = re.search(rf"\b{re.escape(name)} = (\d+)", self.own_text)
        return int(found[1]) if found else None


class Listing:
    def __init__(self, module: Any) -> None:
        lines = text_of(module).splitlines()
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", "\n".join(lines), re.MULTILINE))
        aliases = [line for line in lines if line.startswith("#") and not line.startswith("#loc")]
        self.preamble = "\n".join([*aliases, next(line for line in lines if line.startswith("module"))])
        self.operations = list(_operations(lines, _types(module)))

    def source_of(self, operation: Operation) -> tuple[str, int] | None:
        """Returns the innermost line that is not in Triton's own library."""
        reference = re.search(r"loc\((#loc\d*)\)$", operation.lines[-1])
        places = self._places(reference[1]) if reference else iter(())
        return next((place for place in places if not re.search(r"/triton/(language|experimental)/", place[0])), None)

    def _places(self, reference: str) -> Iterator[tuple[str, int]]:
        for path, line, inner in re.findall(r'"((?:[^"\\]|\\.)*)":(\d+)|(#loc\d*)', self._locations.get(reference, "")):
            if inner:
                yield from self._places(inner)
            else:
                yield _unescaped(path), int(line)


def text_of(module: Any) -> str:
    return str(module.str() if hasattr(module, "str") else module)


def without_locations(text: str) -> str:
    return _LOCATION.sub("", text)


def _unescaped(text: str) -> str:
    data = re.sub(rb"\\([0-9A-F]{2}|\\)", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())
    return data.decode(errors="replace")


def _types(module: Any) -> dict[str, list[tuple[list[str], list[str]]]]:
    found = defaultdict(list)

    def note(operation: Any) -> None:
        operands = [str(operation.get_operand(i).get_type()) for i in range(operation.get_num_operands())]
        results = [str(operation.get_result(i).get_type()) for i in range(operation.get_num_results())]
        found[operation.get_name()].append((operands, results))

    module.walk(note)
    return found


def _operations(lines: list[str], types: dict[str, list[tuple[list[str], list[str]]]]) -> Iterator[Operation]:
    seen: Counter[str] = Counter()
    for number, line in enumerate(lines):
        if not (found := _OPERATION.match(line)) or seen[found[2]] >= len(types.get(found[2], ())):
            continue
        name, end = found[2], number
        if line.endswith("{") or name.endswith(".warp_specialize"):
            closing = f"{line[: len(line) - len(line.lstrip())]}}}"
            end = next(n for n in range(number, len(lines)) if lines[n].startswith(closing) and lines[n].endswith(")"))
        operands, results = types[name][seen[name]]
        seen[name] += 1
        yield Operation(name, found[1] or "", lines[number : end + 1], operands, results, seen["tt.func"] - 1)


_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(!tt\.ptr<)?([a-z]+)(\d+)")
_TYPE = re.compile(r"!?[\w.]+(?:<(?:[^<>]|<[^<>]*>)*>)?")
_BINDING = re.compile(r"(%[\w.$-]+) = (%[\w.$#-]+)")
_DECLARATION = re.compile(rf"(%[\w.$-]+): ({_TYPE.pattern})")


@dataclass(frozen=True)
class Tile:
    shape: tuple[int, ...]
    is_float: bool
    width: float
    """An element, or what a pointer points to, has this many bytes."""
    is_pointer: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.elements * self.width


@dataclass(eq=False)
class Value:
    tile: Tile | None = None
    """This is None for a scalar."""
    maker: "Statement | None" = None
    start: "Value | None" = None
    """A variable of a loop has this value before the first trip."""
    users: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    statements: list["Statement"] = field(default_factory=list)
    label: str = ""

    def walk(self) -> Iterator["Statement"]:
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()


@dataclass(eq=False)
class Statement:
    name: str
    text: str
    """This is what follows its name."""
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    closing: str = ""
    """This is the line after its blocks, which holds a loop's attributes."""


def tiles_in(text: str) -> list[Tile]:
    return [
        Tile(tuple(map(int, sizes.split("x")[:-1])), kind.endswith("f"), int(bits) / 8, bool(pointer))
        for sizes, pointer, kind, bits in _TENSOR.findall(text)
    ]


def kernel_of(code: str) -> Statement:
    """Returns the kernel's function. It has several blocks if it can return early."""
    lines = (line.strip() for line in code.splitlines())
    if (head := next((line for line in lines if line.startswith("tt.func public")), None)) is None:
        raise UnmodelledError("its IR could not be read")
    parser, function = _Parser(lines), Statement("tt.func", head)
    parser.read_blocks(function, parser.declared(head))
    return function


class _Parser:
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._named: dict[str, Value] = {}  # a name is given anew only where its last value is out of scope

    def declared(self, text: str) -> list[Value]:
        return [self._define(name, kind) for name, kind in _DECLARATION.findall(text)]

    def read_blocks(self, owner: Statement, arguments: list[Value]) -> str:
        """Returns the line that closes the last block."""
        owner.blocks.append(Block(arguments))
        for line in self._lines:
            if line.startswith("}") and not line.endswith("{"):
                return line
            if line.startswith("}"):  # else, or do
                owner.blocks.append(Block())
            elif line.startswith("^"):
                if not owner.blocks[-1].statements:
                    owner.blocks.pop()
                owner.blocks.append(Block(self.declared(line), label=re.split("[(:]", line)[0]))
            elif found := _STATEMENT.match(line):
                owner.blocks[-1].statements.append(self._statement(found[1] or "", found[2], found[3]))
        raise UnmodelledError("its IR could not be read")

    def _statement(self, results: str, name: str, text: str) -> Statement:
        statement, bound = Statement(name, text), _BINDING.findall(text) if name.startswith("scf.") else []
        used = VALUE.findall(_BINDING.sub(r"\2", text) if bound else text)
        statement.operands = [self._named.get(one) or Value() for one in used]
        for operand in statement.operands:
            operand.users.append(statement)
        kinds = _TYPE.findall(text.rpartition("->")[2]) if name.startswith("scf.") and "->" in text else []
        if text.endswith("{"):
            given = [""] * (name == "scf.for") + kinds + [""] * len(bound)
            arguments = [self._define(pair[0], kind) for pair, kind in zip(bound, given, strict=False)]
            for argument, start in zip(reversed(arguments), reversed(statement.operands), strict=False):
                argument.start = start
            statement.closing = self.read_blocks(statement, arguments)
            kinds = kinds or _TYPE.findall(statement.closing.partition("->")[2])
        names = [part for one in results.split(", ") if one for part in _result_names(one)]
        for number, result in enumerate(names):
            statement.results.append(value := self._define(result, kinds[number] if number < len(kinds) else text))
            value.maker = statement
        return statement

    def _define(self, name: str, kind: str) -> Value:
        tiles = tiles_in(kind)
        self._named[name] = value = Value(tiles[-1] if tiles else None)
        return value


def _result_names(result: str) -> list[str]:
    name, _, count = result.partition(":")
    return [f"{name}#{number}" for number in range(int(count))] if count else [name]
