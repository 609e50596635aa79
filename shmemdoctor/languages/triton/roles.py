"""Reads what a kernel does with each parameter, from its source and that of the functions it calls.

The reading ignores control flow, so it may name too many parameters for a role, but not too few.
"""

import ast
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from shmemdoctor.languages.triton.identity import belongs_to_triton, is_jit, is_kernel
from shmemdoctor.languages.triton.launcher_shims import positional_names
from shmemdoctor.source import syntax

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


@dataclass
class Roles:
    written: set[str] = field(default_factory=set)
    """The kernel stores through these pointers."""
    read: set[str] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    """These parameters size a tensor."""
    depths: set[str] = field(default_factory=set)
    """These are given to a loop as its `num_stages`."""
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


class _RoleFinder:
    def __init__(self, function: Any, tree: ast.AST) -> None:
        self._tree = tree
        self._locals = syntax.local_names(tree)
        self._scope = syntax.scope_of(function)
        parameters = [node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)]
        self._sources: dict[str, set[str]] = defaultdict(set, {name: {name} for name in parameters})
        self._roles = Roles()
        self._calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self._addresses = [call.args[0] for call in self._calls if call.args and syntax.called_name(call) in _ACCESSES]

    def read(self) -> Roles:
        nodes = list(ast.walk(self._tree))
        while any([self._propagate(node) for node in nodes]):  # noqa: C419
            pass
        for node in nodes:
            if isinstance(node, ast.Call):
                self._read_call(node)
            elif isinstance(node, ast.Return):
                self._roles.returned |= self._of(node.value)
        # A depth that is also used for anything else is not only a matter of scheduling.
        as_depth = [one.value for call in self._calls for one in call.keywords if one.arg == "num_stages"]
        otherwise = {node.id for node in nodes if isinstance(node, ast.Name) and node not in as_depth}
        self._roles.depths = {node.id for node in as_depth if isinstance(node, ast.Name)} - otherwise
        return self._roles

    def _propagate(self, node: ast.AST) -> bool:
        """Passes the parameters of an assigned value on to its targets, and tells whether any was new."""
        if isinstance(node, ast.Assign):
            targets, sources = node.targets, self._of(node.value)
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)):
            targets, sources = [node.target], self._of(node.value)
        elif isinstance(node, (ast.For, ast.comprehension)):
            targets, sources = [node.target], self._of(node.iter)
        else:
            return False
        names = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
        grown = [name for name in names if not sources <= self._sources[name]]
        for name in grown:
            self._sources[name] |= sources
        return bool(grown)

    def _of(self, node: ast.AST | None) -> set[str]:
        """Returns the parameters that an expression derives from. A loaded value derives from none."""
        if node is None or (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")):
            return set()
        if isinstance(node, ast.Name):
            return self._sources[node.id]
        if isinstance(node, ast.Call):
            name, callee = self._callee(node)
            if is_kernel(callee) and not belongs_to_triton(callee):
                return self._passed_as(roles_of(callee).returned, callee, node)
            if _READS.search(name) and (callee is not syntax.UNRESOLVED or isinstance(node.func, ast.Attribute)):
                return set()
        return set().union(*map(self._of, ast.iter_child_nodes(node)))

    def _callee(self, call: ast.Call) -> tuple[str, Any]:
        names = syntax.dotted(call.func)
        callee = syntax.resolve(names, self._scope) if names and names[0] not in self._locals else syntax.UNRESOLVED
        written_name = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
        return str(getattr(callee, "__name__", written_name)), callee

    def _passed_as(self, parameters: set[str], callee: Any, call: ast.Call) -> set[str]:
        is_unpacked = any(isinstance(argument, ast.Starred) for argument in call.args)
        if is_unpacked or len(call.args) > len(positional_names(callee)):
            return self._of_arguments(call) if parameters else set()
        passed = {**dict(zip(callee.arg_names, call.args, strict=False)), **{k.arg: k.value for k in call.keywords}}
        return set().union(*(self._of(passed.get(name)) for name in parameters))

    def _of_arguments(self, call: ast.Call) -> set[str]:
        return set().union(*map(self._of, [*call.args, *call.keywords]))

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
            for role in ("written", "read", "shapes"):
                getattr(roles, role).update(self._passed_as(getattr(inner, role), callee, call))
            roles.follows_addresses |= inner.follows_addresses
        elif name in _SHAPE_ARGUMENTS:
            roles.shapes |= self._argument(call, *_SHAPE_ARGUMENTS[name])
        elif name == "pointer_type" or (name in ("to", "cast") and any(map(self._is_parameters_type, call.args))):
            roles.follows_addresses = True
        elif callee is getattr(tl, name, None) and (name == "store" or name.startswith("atomic_")):
            roles.written |= self._argument(call, 0, "pointer")
        elif _WRITES.search(name) or not self._is_known(name, callee, call):
            roles.written |= receiver | self._of_arguments(call)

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
