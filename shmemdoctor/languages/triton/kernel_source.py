"""Reads the source of a kernel and of all that it calls: for its digest, and for what it does with each parameter.

Triton's own hash is not enough to key a lasting cache: depending on the release it misses global constants,
attributes of modules, and what a plain Python helper does. The reading of parameters ignores control flow, so it may
name too many for a role, but not too few.
"""

import ast
import enum
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from shmemdoctor.languages.triton.launcher_shims import positional_names
from shmemdoctor.model import Scalar
from shmemdoctor.source import syntax
from shmemdoctor.system.digests import digest

_PURE_MODULES = {"builtins", "math", "operator", "enum", "typing"}
_PURE_MODULES |= {"collections", "dataclasses", "functools", "itertools"}
_MAX_DEPTH = 40
_MOST_OBJECTS = 400  # a kernel that asks its library for the platform can reach all of that library
_READS = re.compile(r"load|gather|atomic")
_WRITES = re.compile(r"store|atomic|scatter|to_global|reduce_|asm|extern|specialize")
_ACCESSES = ("load", "store")
_SHAPE_ARGUMENTS = {
    "arange": (1, "end"),
    "zeros": (0, "shape"),
    "full": (0, "shape"),
    "make_block_ptr": (4, "block_shape"),
    "make_tensor_descriptor": (3, "block_shape"),
    "allocate_shared_memory": (1, "shape"),
}
_in_progress: set[Any] = set()


@dataclass(frozen=True)
class SourceDigest:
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


def identity_of(function: Any, constants: Iterable[Any] = ()) -> SourceDigest:
    describer = _Describer()
    text = describer.describe(function)
    describer.describe(list(constants))
    return SourceDigest(digest(text), str(describer.positions), describer.volatile)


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
            if self._depth > _MAX_DEPTH or len(self._seen) > _MOST_OBJECTS:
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
        if isinstance(value, dict) and inspect.isfunction(type(value).items):  # it may import what it holds
            self.volatile = True
            return kind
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
    nodes = list(ast.walk(tree))
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    chains = (syntax.dotted(node) for node in nodes if id(node) not in inner)
    references = {names for names in chains if names and names[0] not in parameters}
    if any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in nodes):
        raise SyntaxError("a function that imports can reach anything")
    return sorted(references)


@dataclass
class Roles:
    written: set[str] = field(default_factory=set)
    """The kernel stores through these pointers."""
    read: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    """These parameters size a tensor."""
    depths: set[str] = field(default_factory=set)
    """These are given to a loop as its `num_stages`."""
    tested: set[str] = field(default_factory=set)
    """The compiler may choose the kernel's code by these."""
    unrolled: set[str] = field(default_factory=set)
    """These bound a loop that the compiler unrolls."""
    returned: set[str] = field(default_factory=set)
    follows_addresses: bool = False
    """Says whether it makes pointers of integers, and so can write memory that is not among its arguments."""


def roles_of(function: Any) -> Roles:
    return _roles(function.fn, function.src)


@functools.lru_cache(maxsize=1024)
def _roles(function: Any, source: str) -> Roles:
    tree = syntax.parse(source)
    if function in _in_progress:
        everything = syntax.local_names(tree)
        return Roles(written=everything, returned=everything)
    _in_progress.add(function)
    try:
        return _RoleFinder(function, tree).read()
    finally:
        _in_progress.remove(function)


def _passed_as(parameters: set[str], callee: Any, call: ast.Call) -> list[ast.AST | None]:
    """Returns the expressions that a call may give to these parameters."""
    is_unpacked = any(isinstance(argument, ast.Starred) for argument in call.args)
    if is_unpacked or len(call.args) > len(positional_names(callee)):
        return [*call.args, *call.keywords] if parameters else []
    passed = {**dict(zip(callee.arg_names, call.args, strict=False)), **{k.arg: k.value for k in call.keywords}}
    return [passed.get(name) for name in parameters]


class _RoleFinder:
    def __init__(self, function: Any, tree: ast.AST) -> None:
        nodes = self._nodes = list(ast.walk(tree))
        parameters = [node.arg for node in nodes if isinstance(node, ast.arg)]
        self._locals = syntax.local_names(tree)
        annotated = (node.target for node in nodes if isinstance(node, ast.AnnAssign))
        self._static = {*parameters, *(target.id for target in annotated if isinstance(target, ast.Name))}
        self._scope = syntax.scope_of(function)
        self._sources: dict[str, set[str]] = defaultdict(set, {name: {name} for name in parameters})
        self._roles = Roles()
        self._calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._addresses = [call.args[0] for call in self._calls if call.args and syntax.called_name(call) in _ACCESSES]

    def read(self) -> Roles:
        nodes = self._nodes
        flows = list(filter(None, map(self._flow, nodes)))
        while any([self._propagate(*flow) for flow in flows]):  # noqa: C419
            pass
        for node in nodes:
            if isinstance(node, ast.Call):
                self._read_call(node)
            elif isinstance(node, ast.Return):
                self._roles.returned |= self._of(node.value)
            elif isinstance(node, (ast.If, ast.IfExp)):
                self._read_test(node.test)
            elif isinstance(node, ast.Compare) and isinstance(
                node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.Is, ast.IsNot)
            ):
                self._read_test(node)
        # A depth that is also used for anything else is not only a matter of scheduling.
        as_depth = [one.value for call in self._calls for one in call.keywords if one.arg == "num_stages"]
        otherwise = {node.id for node in nodes if isinstance(node, ast.Name) and node not in as_depth}
        self._roles.depths = {node.id for node in as_depth if isinstance(node, ast.Name)} - otherwise
        return self._roles

    def _read_test(self, test: ast.expr) -> None:
        """A test that reads a computed value is made as the kernel runs, so both of its branches are compiled."""
        if isinstance(test, ast.BoolOp):
            for operand in test.values:
                self._read_test(operand)
        elif self._variables(test) & self._locals <= self._static:
            self._roles.tested |= self._of(test)

    def _flow(self, node: ast.AST) -> tuple[list[str], set[str]] | None:
        """Returns the variables that an assignment or a loop sets, and those that their value derives from."""
        if isinstance(node, ast.Assign):
            targets, value = node.targets, self._variables(node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            targets, value = [node.target], self._variables(node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            targets, value = [node.target], self._variables(node.iter)
        else:
            return None
        return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)], value

    def _propagate(self, names: list[str], variables: set[str]) -> bool:
        """Passes the parameters of an assigned value on to its targets, and tells whether any was new."""
        sources = self._parameters(variables)
        grown = [name for name in names if not sources <= self._sources[name]]
        for name in grown:
            self._sources[name] |= sources
        return bool(grown)

    def _of(self, *nodes: ast.AST | None) -> set[str]:
        """Returns the parameters that some expressions derive from."""
        return self._parameters(set().union(*map(self._variables, nodes)))

    def _parameters(self, variables: set[str]) -> set[str]:
        return set().union(*(self._sources[name] for name in variables))

    def _variables(self, node: ast.AST | None) -> set[str]:
        """Returns the variables that an expression derives from. A loaded value derives from none."""
        if node is None or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
            return set()
        if isinstance(node, ast.Name):
            return {node.id}
        parts: Iterable[ast.AST | None] = ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            name, callee = self._callee(node)
            if is_kernel(callee) and not belongs_to_triton(callee):
                parts = _passed_as(roles_of(callee).returned, callee, node)
            elif _READS.search(name) and (callee is not syntax.UNRESOLVED or isinstance(node.func, ast.Attribute)):
                return set()
        return set().union(*map(self._variables, parts))

    def _callee(self, call: ast.Call) -> tuple[str, Any]:
        names = syntax.dotted(call.func)
        callee = syntax.resolve(names, self._scope) if names and names[0] not in self._locals else syntax.UNRESOLVED
        written_name = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
        return str(getattr(callee, "__name__", written_name)), callee

    def _argument(self, call: ast.Call, position: int, keyword: str) -> set[str]:
        named = (given.value for given in call.keywords if given.arg == keyword)
        return self._of(call.args[position] if position < len(call.args) else next(named, None))

    def _read_call(self, call: ast.Call) -> None:
        (name, callee), roles = self._callee(call), self._roles
        receiver = self._of(call.func)
        if _READS.search(name):
            roles.read |= receiver | self._argument(call, 0, "pointer")
        if is_kernel(callee) and not belongs_to_triton(callee):
            inner = roles_of(callee)
            for role in ("written", "read", "shapes", "tested", "unrolled"):
                getattr(roles, role).update(self._of(*_passed_as(getattr(inner, role), callee, call)))
            roles.follows_addresses |= inner.follows_addresses
        elif name in _SHAPE_ARGUMENTS:
            roles.shapes |= self._argument(call, *_SHAPE_ARGUMENTS[name])
        elif name == "static_range":
            roles.unrolled |= self._of(*call.args)
        elif name == "pointer_type" or (name in ("to", "cast") and any(map(self._is_parameters_type, call.args))):
            roles.follows_addresses = True
        elif callee is getattr(tl, name, None) and (name == "store" or name.startswith("atomic_")):
            roles.written |= self._argument(call, 0, "pointer")
        elif _WRITES.search(name) or not self._is_known(name, callee, call):
            roles.written |= receiver | self._of(*call.args, *call.keywords)

    def _is_parameters_type(self, node: ast.AST) -> bool:
        """A cast to `pointer.dtype` makes a pointer, where one to `pointer.dtype.element_ty` does not."""
        names = syntax.dotted(node) or ()
        return names[1:] in (("dtype",), ("type",)) and any(names[0] in self._of(one) for one in self._addresses)

    def _is_known(self, name: str, callee: Any, call: ast.Call) -> bool:
        if callee is syntax.UNRESOLVED:  # a function that is passed in may have any name
            return isinstance(call.func, ast.Attribute) and (hasattr(tl.tensor, name) or name in ("load", "gather"))
        return (
            is_jit(callee) or belongs_to_triton(callee) or getattr(callee, "__module__", None) in ("builtins", "math")
        )
