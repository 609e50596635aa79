"""Makes a digest of a kernel's source and of everything that it reaches.

Triton's own hash is not enough to key a lasting cache: depending on the release it misses global constants,
attributes of modules, and what a plain Python helper does.
"""

import ast
import enum
import functools
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shmemdoctor.model import Scalar
from shmemdoctor.source import syntax
from shmemdoctor.system.digests import digest

_PURE_MODULES = {"builtins", "math", "operator", "enum", "typing"}
_PURE_MODULES |= {"collections", "dataclasses", "functools", "itertools"}
_MAX_DEPTH = 40


@dataclass(frozen=True)
class Identity:
    digest: str
    """The same wherever the source lies."""
    positions: str
    """The files and lines, which results quote."""
    volatile: bool
    """Says whether the kernel consults something, such as the environment, that the digest cannot hold."""


def is_jit(value: object) -> bool:
    return any(kind.__name__ in ("JITFunction", "JITCallable") for kind in type(value).__mro__)


def is_kernel(value: object) -> bool:
    """A `constexpr_function` is also JIT-callable, but runs in Python as the kernel is compiled."""
    return is_jit(value) and hasattr(value, "arg_names")


def belongs_to_triton(value: object) -> bool:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "triton"


def identity_of(function: Any, constants: Iterable[Any] = ()) -> Identity:
    describer = _Describer()
    text = describer.describe(function)
    describer.describe(list(constants))
    return Identity(digest(text), str(describer.positions), describer.volatile)


def specialization_of(request: Any) -> str:
    """Returns a digest of what a kernel is compiled with, the same on any machine."""
    options = {name: value for name, value in request.options.items() if name not in ("extern_libs", "arch")}
    text = f"{request.argument_types} {describe_value(request.constants)} {describe_value(sorted(options.items()))}"
    return digest(text)


def describe_value(value: Any) -> str:
    """Works like repr, but goes by content and is the same in every process."""
    return _Describer().describe(value)


def plain(value: Any) -> Scalar:
    """Returns a value that JSON can hold: the value itself, or else its name."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and abs(value) < float("inf")):
        return value  # type: ignore[no-any-return]
    return str(getattr(value, "__name__", value))[:80]


class _Describer:
    """Writes values out as text. Users' files hold digests of that text, so it must never change."""

    def __init__(self) -> None:
        self.positions: list[tuple[str, int]] = []
        self.volatile = False
        self._seen: dict[int, tuple[int, Any]] = {}
        self._depth = 0

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, (bool, int, float, str, bytes, enum.Enum)):
            return repr(value)
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                self.volatile = True
                return "..."
            return self._describe_object(value)
        finally:
            self._depth -= 1

    def _describe_object(self, value: Any) -> str:
        kind = type(value).__name__
        if isinstance(value, (tuple, list)):
            return f"{kind}{getattr(value, '_fields', '')}({', '.join(map(self.describe, value))})"
        if isinstance(value, (set, frozenset)):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, Mapping):
            return str([(self.describe(key), self.describe(item)) for key, item in value.items()])
        if kind == "constexpr":
            return self.describe(value.value)
        if kind == "dtype":
            return str(value)
        if inspect.ismodule(value):
            self.volatile |= not belongs_to_triton(value) and value.__name__ not in _PURE_MODULES
            return value.__name__
        if inspect.isroutine(value) or inspect.isclass(value) or is_jit(value):
            return self._describe_code(value)
        if belongs_to_triton(value) and " at 0x" not in repr(value):
            return repr(value)
        if not hasattr(value, "__dict__") or str(type(value).__module__).startswith(("torch", "os")):
            self.volatile = True
            return kind
        return self._visit_once(value) or f"{self.describe(type(value))}{self.describe(vars(value))}"

    def _describe_code(self, value: Any) -> str:
        module = str(getattr(value, "__module__", None)).partition(".")[0]
        name = f"{module}.{getattr(value, '__qualname__', getattr(value, '__name__', '?'))}"
        if module == "triton" or module in _PURE_MODULES:
            return name
        if module in sys.stdlib_module_names or module == "torch":
            self.volatile = True
            return name
        if again := self._visit_once(value):
            return again
        if inspect.isclass(value):
            members = {key: getattr(member, "__func__", member) for key, member in vars(value).items()}
            own = {key: member for key, member in members.items() if not key.startswith("__") or callable(member)}
            return f"{value.__name__}{self.describe(value.__bases__)}{self.describe(own)}"
        function = value.fn if is_jit(value) else inspect.unwrap(value)
        try:
            source = value.src if is_jit(value) else inspect.getsource(function)
            scope, references = syntax.scope_of(function), _references(source)
        except (OSError, TypeError, SyntaxError, AttributeError):
            self.volatile = True
            return name
        self.positions.append((function.__code__.co_filename, function.__code__.co_firstlineno))
        parts = [source, self.describe(function.__defaults__), str(getattr(value, "noinline", None))]
        parts += [self._describe_reference(names, scope) for names in references]
        return digest("\n".join(parts))

    def _describe_reference(self, names: tuple[str, ...], scope: Mapping[str, Any]) -> str:
        # Follow modules to the attribute that is used; any other object counts with all that it holds.
        length = 1
        while length < len(names) and inspect.ismodule(syntax.resolve(names[:length], scope)):
            length += 1
        value = syntax.resolve(names[:length], scope)
        return "" if value is syntax.UNRESOLVED else self.describe(value)

    def _visit_once(self, value: Any) -> str | None:
        """Returns None at the first visit of an object, and its number at any later one."""
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        return None


@functools.lru_cache(maxsize=1024)
def _references(source: str) -> list[tuple[str, ...]]:
    """Returns the dotted names that a function may look up outside itself."""
    tree = syntax.parse(source)
    if isinstance(tree, ast.FunctionDef):
        tree = ast.Module([ast.Expr(ast.Lambda(tree.args, ast.Constant(None))), *tree.body], [])  # no decorators
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    chains = (syntax.dotted(node) for node in ast.walk(tree) if id(node) not in inner)
    references = {names for names in chains if names and names[0] not in parameters}
    if any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.walk(tree)):
        raise SyntaxError("a function that imports can reach anything")
    return sorted(references)
