"""Read PTX into functions and instructions, each with its place in the text."""

import math
import re
from dataclasses import dataclass, field

NAME = re.compile(r"(?<![\w$.])[A-Za-z_$%][\w$]*")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?\*/")
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<ignored>\.(?:loc|file|version|target|address_size)\b[^\n]* | \.section\b[^{{]*\{{[^}}]*\}} | ; | \Z)
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<instruction>(?:@\s*(?P<guard>!?\s*[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);)
      | (?P<brace>[{{}}])
      | (?P<header>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b[^;{{]*)
      | (?P<directive>\.[^;"]*(?:{_STRING}[^;"]*)*;)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,])+")
_INTEGER = re.compile(r"(-?(?:0[xX][\da-fA-F]+|[1-9]\d*|0))U?")
_FUNCTION_NAME = re.compile(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)")


class UnswappableError(Exception):
    """The kernel cannot be swapped. The message is a clause that can follow "because"."""


class UntraceableError(Exception):
    """The kernel's buffers cannot be told apart, so that only a window can move. The message says why."""


@dataclass(slots=True, eq=False)
class Instruction:
    """One instruction, such as `@!%p1 ld.shared.b32 %r2, [%r1+4];`."""

    guard: str  # "!%p1", or empty
    opcode: str
    arguments: str
    start: int
    end: int
    block: int  # how many labels and branches come before it: control enters a block only at its top
    is_scoped: bool  # it stands in braces of its own, as inline assembly and calls do

    @property
    def operands(self) -> list[str]:
        """The operands, without any white space."""
        return _OPERAND.findall("".join(self.arguments.split()))

    @property
    def as_written(self) -> str:
        return self.written([self.arguments.strip()])

    @property
    def names(self) -> list[str]:
        """The registers and variables that it mentions."""
        return NAME.findall(f"{self.guard} {self.arguments}")

    @property
    def is_matrix(self) -> bool:
        """Whether a warp loads or stores whole matrices with it."""
        return self.family in ("ldmatrix", "stmatrix")

    @property
    def family(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.partition(".")[0]

    def written(self, operands: list[str], opcode: str = "") -> str:
        """This instruction's text under the same guard, with other operands and perhaps another opcode."""
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{opcode or self.opcode} {', '.join(operands)};"


@dataclass
class Function:
    """A kernel or a device function that has a body."""

    header: str
    start: int
    opening: int = 0  # where the braces of the body are
    closing: int = 0
    instructions: list[Instruction] = field(default_factory=list)
    loops: list[range] = field(default_factory=list)  # the text from a label to a branch back to it
    labels: dict[str, list[int]] = field(default_factory=dict)  # inline assembly may use one name again
    predicates: set[str] = field(default_factory=set)
    scoped: set[str] = field(default_factory=set)  # registers of inner scopes, whose names need not be unique
    declares_late: bool = False  # inline assembly without braces has declared a name in the midst of the code

    @property
    def name(self) -> str:
        """The name by which the function is called."""
        found = _FUNCTION_NAME.search(self.header)
        return found[1] if found else ""

    @property
    def threads(self) -> int:
        """The most threads that a block of this kernel can have."""
        found = re.search(r"\.(?:reqntid|maxntid)\s+(\d+(?:\s*,\s*\d+)*)", self.header)
        if not found:
            raise UnswappableError("its PTX does not say how many threads a block has")
        return math.prod(int(side) for side in found[1].split(","))


@dataclass
class Module:
    """A PTX file, and the kernel of it that matters. All positions refer to `text`, which has no comments."""

    text: str
    kernel: Function
    kernels: list[Function]
    helpers: list[Function]
    directives: list[str]  # of every scope


def integer(operand: str) -> int | None:
    """The value of a decimal or hexadecimal literal, and None for anything else."""
    found = _INTEGER.fullmatch(operand)
    return int(found[1], 0) if found else None


def text_of(ptx: str) -> str:
    """PTX without its comments."""
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", ptx)


def parse(ptx: str, name: str | None = None) -> Module:
    """Split PTX into statements, and refuse any text that is not one. A module with several kernels needs a `name`."""
    text = text_of(ptx)
    functions: list[Function] = []
    directives: list[str] = []
    function = Function("", 0)
    position = depth = block = 0
    while position < len(text):
        found = _STATEMENT.match(text, position)
        if not found or not found.lastgroup:
            raise UnswappableError("its PTX could not be read")
        kind = found.lastgroup
        start, position = found.span(kind)
        if kind == "instruction":
            guard = "".join((found["guard"] or "").split())
            instruction = Instruction(guard, found["opcode"], found["operands"], start, position, block, depth > 1)
            function.instructions.append(instruction)
            if instruction.opcode.startswith(("bra", "brx")):
                block += 1
                target = instruction.arguments.strip()
                if target in function.labels:
                    function.loops.append(range(function.labels[target][-1], position))
        elif kind == "label":
            function.labels.setdefault(found[kind], []).append(start)
            block += 1
            position = found.end()
        elif kind == "header":
            function = Function(found[kind], start)
        elif kind == "directive":
            directives.append(found[kind])
            _declare(function, found[kind], depth)
            function.declares_late |= depth == 1 and bool(function.instructions) and found[kind].startswith(".reg")
        elif found["brace"] == "{":
            depth += 1
            if depth == 1:
                function.opening = start
                functions.append(function)
        elif found["brace"] == "}":
            depth -= 1
            function.closing = start
    kernels = [function for function in functions if ".entry" in function.header]
    named = [kernel for kernel in kernels if name in (None, kernel.name)]
    if depth or len(named) != 1:
        raise UnswappableError("its PTX does not hold exactly one whole kernel")
    return Module(text, named[0], kernels, [one for one in functions if ".entry" not in one.header], directives)


def _declare(function: Function, directive: str, depth: int) -> None:
    """Note the registers of a `.reg` directive, if they are predicates or belong to an inner scope."""
    is_predicate = ".pred" in directive
    if not directive.startswith(".reg") or not (is_predicate or depth > 1):
        return
    for name, count in re.findall(rf"({NAME.pattern})\s*(?:<\s*(\d+)\s*>)?", directive):
        names = [f"{name}{number}" for number in range(int(count))] if count else [name]
        if is_predicate:
            function.predicates.update(names)
        if depth > 1:
            function.scoped.update(names)
