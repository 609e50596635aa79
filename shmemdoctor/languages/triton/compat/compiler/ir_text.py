"""Parses Triton's IR as text. Its Python bindings give an operation's types, but not its attributes or location."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
