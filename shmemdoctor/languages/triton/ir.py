"""Parses Triton's IR, from its text, into a tree of operations in which each operand is the value that it names.

Triton's Python bindings give an operation's types, but not its attributes or its location. And the cache keeps text.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shmemdoctor.analysis.estimate import UnmodelledError

VALUE_NAME = re.compile(r"%[\w.$#-]+")
_OPERATION = re.compile(r'(?:(%[^=]*?) = )?("?([a-z_]+\.[\w.]+)"?(.*))')
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(!tt\.ptr<)?([a-z]+)(\d+)")
_TYPE = re.compile(r"!?[\w.]+(?:<(?:[^<>]|<[^<>]*>)*>)?")
_BINDING = re.compile(r"(%[\w.$-]+) = (%[\w.$#-]+)")
_DECLARATION = re.compile(rf"(%[\w.$-]+): ({_TYPE.pattern})")
_UNREADABLE = "its IR could not be read"


@dataclass(frozen=True)
class Tile:
    shape: tuple[int, ...]
    is_float: bool
    width: float
    """The bytes of an element, or of what a pointer points to."""
    is_pointer: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.elements * self.width


@dataclass(eq=False)
class IrValue:
    tile: Tile | None = None
    """None for a scalar."""
    maker: "Operation | None" = None
    start: "IrValue | None" = None
    """What a variable of a loop holds before the first trip."""
    users: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Block:
    arguments: list[IrValue] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)
    header: str = ""
    """The line that opens the block, such as `^bb1(%a: f32):`, if it has one."""

    @property
    def label(self) -> str:
        return re.split("[(:]", self.header)[0]

    def walk(self) -> Iterator["Operation"]:
        for operation in self.operations:
            yield operation
            yield from operation.inside()


@dataclass(eq=False)
class Operation:
    name: str
    opening: str
    """Its first line, without the names of its results."""
    text: str
    """What follows its name on that line."""
    closing: str = ""
    """The line after its blocks, which holds a loop's attributes."""
    operands: list[IrValue] = field(default_factory=list)
    results: list[IrValue] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    operand_types: list[str] = field(default_factory=list)
    """These types and the next are not all in the text, so only an `IrListing` has them."""
    result_types: list[str] = field(default_factory=list)

    def inside(self) -> Iterator["Operation"]:
        for block in self.blocks:
            yield from block.walk()

    def attribute(self, name: str) -> int | None:
        found = re.search(rf"\b{re.escape(name)} = (\d+)", f"{self.text} {self.closing}")
        return int(found[1]) if found else None


class IrListing:
    """The operations of a module that the compiler still holds, with their exact types and their source lines."""

    def __init__(self, module: Any) -> None:
        text = text_of(module)
        lines = text.splitlines()
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
        aliases = [line for line in lines if line.startswith("#") and not line.startswith("#loc")]
        self.preamble = "\n".join([*aliases, next(line for line in lines if line.startswith("module"))])
        self.functions = _Parser(text).functions()
        self.operations = [one for function in self.functions for one in (function, *function.inside())]
        types = _types(module)
        for operation in self.operations:
            if types[operation.name]:
                operation.operand_types, operation.result_types = types[operation.name].pop(0)

    def source_of(self, operation: Operation) -> tuple[str, int] | None:
        """Returns the innermost line that is not in Triton's own library."""
        reference = re.search(r"loc\((#loc\d*)\)$", operation.closing or operation.text)
        places = self._places(reference[1]) if reference else iter(())
        return next((place for place in places if not re.search(r"/triton/(language|experimental)/", place[0])), None)

    def _places(self, reference: str) -> Iterator[tuple[str, int]]:
        for path, line, inner in re.findall(r'"((?:[^"\\]|\\.)*)":(\d+)|(#loc\d*)', self._locations.get(reference, "")):
            if inner:
                yield from self._places(inner)
            else:
                yield _unescaped(path), int(line)


def kernel_of(code: str) -> Operation:
    """Returns the kernel's function. It has several blocks if it can return early."""
    for function in _Parser(code).functions():
        if function.text.startswith(" public"):
            return function
    raise UnmodelledError(_UNREADABLE)


def text_of(module: Any) -> str:
    return str(module.str() if hasattr(module, "str") else module)


def without_locations(text: str) -> str:
    return _LOCATION.sub("", text)


def tiles_in(text: str) -> list[Tile]:
    return [
        Tile(tuple(map(int, sizes.split("x")[:-1])), kind.endswith("f"), int(bits) / 8, bool(pointer))
        for sizes, pointer, kind, bits in _TENSOR.findall(text)
    ]


class _Parser:
    def __init__(self, text: str) -> None:
        self._lines = (line.strip() for line in text.splitlines())
        self._named: dict[str, IrValue] = {}  # a name is given anew only where its last value is out of scope

    def functions(self) -> list[Operation]:
        functions = []
        for line in self._lines:
            if line.startswith("tt.func ") and line.endswith("{"):
                function = Operation("tt.func", line, line.removeprefix("tt.func"))
                self._read_blocks(function, self._declared(line))
                functions.append(function)
        return functions

    def _read_blocks(self, owner: Operation, arguments: list[IrValue]) -> None:
        """Reads up to the line that closes the owner's last block."""
        owner.blocks.append(Block(arguments))
        for line in self._lines:
            operations = owner.blocks[-1].operations
            if line.startswith("}") and not line.endswith("{"):
                owner.closing = line
                return
            if line.startswith("}"):  # else, or do
                owner.blocks.append(Block())
            elif line.startswith("^"):
                if not operations:
                    owner.blocks.pop()
                owner.blocks.append(Block(self._declared(line), header=line))
            elif found := _OPERATION.match(line):
                results, opening, name, text = found.groups("")
                operations.append(self._completed(Operation(name, opening, text), results))
            elif line.endswith("{") and operations:  # each partition of a warp_specialize opens on a line of its own
                self._read_blocks(operations[-1], self._declared(line))
        raise UnmodelledError(_UNREADABLE)

    def _completed(self, operation: Operation, results: str) -> Operation:
        """Gives an operation its operands, its blocks and its results."""
        text, is_control = operation.text, operation.name.startswith("scf.")
        # A loop binds its variables as in `iter_args(%sum = %zero)`, of which only the right side is an operand.
        variables = [name for name, _ in _BINDING.findall(text)] if is_control else []
        for name in VALUE_NAME.findall(_BINDING.sub(r"\2", text) if variables else text):
            operand = self._named.get(name) or IrValue()
            operand.users.append(operation)
            operation.operands.append(operand)
        kinds = _TYPE.findall(text.rpartition("->")[2]) if is_control and "->" in text else []
        if text.endswith("{"):
            # The counter of a `for` comes first, and is not among the results.
            arguments = self._defined(variables, ["", *kinds] if operation.name == "scf.for" else kinds)
            for argument, start in zip(reversed(arguments), reversed(operation.operands), strict=False):
                argument.start = start
            self._read_blocks(operation, arguments)
            kinds = kinds or _TYPE.findall(operation.closing.partition("->")[2])
        names = [name for result in results.split(", ") if result for name in _result_names(result)]
        operation.results = self._defined(names, kinds, otherwise=text)
        for result in operation.results:
            result.maker = operation
        return operation

    def _declared(self, line: str) -> list[IrValue]:
        return [self._define(name, kind) for name, kind in _DECLARATION.findall(line)]

    def _defined(self, names: list[str], kinds: list[str], otherwise: str = "") -> list[IrValue]:
        """Defines each name with the type at its place, or with `otherwise` where the types have run out."""
        return [self._define(name, kinds[at] if at < len(kinds) else otherwise) for at, name in enumerate(names)]

    def _define(self, name: str, kind: str) -> IrValue:
        tiles = tiles_in(kind)
        self._named[name] = value = IrValue(tiles[-1] if tiles else None)
        return value


def _result_names(result: str) -> list[str]:
    name, _, count = result.partition(":")
    return [f"{name}#{number}" for number in range(int(count))] if count else [name]


def _types(module: Any) -> dict[str, list[tuple[list[str], list[str]]]]:
    """Returns the types of the operands and of the results of all operations, in order for each name."""
    found = defaultdict(list)

    def note(operation: Any) -> None:
        operands = [str(operation.get_operand(i).get_type()) for i in range(operation.get_num_operands())]
        results = [str(operation.get_result(i).get_type()) for i in range(operation.get_num_results())]
        found[operation.get_name()].append((operands, results))

    module.walk(note)
    return found


def _unescaped(text: str) -> str:
    data = re.sub(rb"\\([0-9A-F]{2}|\\)", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())
    return data.decode(errors="replace")
