"""Knows a file's variables: where each lives, where it is read, and which object it holds while the code runs."""

import ast
import builtins
import csv
import functools
import inspect
import io
import itertools
import logging
import pathlib
import re
import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    Function,
    arguments_of,
    attribute_of,
    called_name,
    code_of,
    definition_at,
    dotted,
    has_source,
    one_for_each,
    parents_in,
    parse_file,
    text_of,
)

_NEW_OBJECTS = (ast.Constant, ast.JoinedStr, ast.List, ast.Tuple, ast.Dict, ast.Set, ast.BinOp, ast.UnaryOp)
_COMPREHENSIONS = (ast.ListComp, ast.DictComp, ast.SetComp)
_CONSTRUCTORS = {"list", "dict", "set", "float", "int", "str", "defaultdict", "deque", "OrderedDict", "Counter"}
_CONSTRUCTORS |= {"empty", "zeros", "empty_like", "zeros_like", "new_empty", "new_zeros"}
_REFLECTION = {"locals", "globals", "vars", "eval", "exec"}
_MOST_FILES_OF_A_LIBRARY = 40
CSV_WRITER = type(csv.writer(io.StringIO()))


@dataclass(eq=False)
class Variable:
    home: ast.AST
    """This is the function, the class or the module that it belongs to."""
    loads: list[ast.Name] = field(default_factory=list)
    values: list[ast.expr | None] = field(default_factory=list)
    """It is given these. None stands for one that comes from elsewhere, as a parameter's does."""
    targets: list[ast.AST] = field(default_factory=list)
    """These nodes bind it."""


class Variables:
    """Holds what the syntax of one file says about its names."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._tree = tree = parse_file(path)
        self.parents = parents_in(tree)
        self._by_name = defaultdict[ast.AST, dict[str, Variable]](dict)
        nodes = list(ast.walk(tree))
        declared = (node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)))
        outer = {(self.scope_of(node), name) for node in declared for name in node.names}
        bindings = [(node, _bound_name(node)) for node in filter(_bound_name, nodes)]
        for node, name in bindings:
            scope = self.scope_of(node)
            if (scope, name) not in outer:
                self._by_name[scope].setdefault(name, Variable(scope))
        for node, name in bindings:
            self.named(name, node).targets.append(node)
            if not isinstance(self.parents[node], ast.AugAssign):
                self.named(name, node).values.append(self.value_given(node))
        self.reflecting: set[ast.AST] = set()
        """These scopes may read their variables through `locals()` and the like."""
        self.attributes = defaultdict[str, list[ast.Attribute]](list)
        self.float_formats = list(filter(_formats_a_float, nodes))
        for node in nodes:
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.named(node.id, node).loads.append(node)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                self.attributes[node.attr].append(node)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in _REFLECTION and not _is_vars_of(node):
                self.reflecting |= {self.scope_of(node), tree}

    @functools.cached_property
    def text(self) -> str:
        return ast.unparse(self._tree)

    def scope_of(self, node: ast.AST) -> ast.AST:
        """A function's defaults and decorators belong to the scope around it."""
        while True:
            parent = self.parents.get(node, self._tree)
            is_scope = isinstance(parent, (ast.Module, ast.ClassDef, Function))
            if is_scope and node not in getattr(parent, "decorator_list", ()):
                return parent
            is_default = isinstance(parent, ast.arguments) and not isinstance(node, ast.arg)
            node = self.parents[parent] if is_default else parent

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def following(self, statement: ast.AST) -> list[ast.stmt]:
        """Returns the later statements of its own block."""
        blocks = (part for _, part in ast.iter_fields(self.parents[statement]) if isinstance(part, list))
        block = next(block for block in blocks if statement in block)
        return block[block.index(statement) + 1 :]

    def after(self, statement: ast.AST) -> list[ast.stmt]:
        """Returns the statements that follow, up to the end of the loop's body or of the function."""
        parent = self.parents[statement]
        further = self.after(parent) if isinstance(parent, (ast.If, ast.With, ast.Try)) else []
        return self.following(statement) + further

    def loop_around(self, node: ast.AST) -> ast.For | ast.While | None:
        inner = itertools.takewhile(lambda block: not isinstance(block, Function), self.around(node))
        return next((block for block in inner if isinstance(block, (ast.For, ast.While))), None)

    def named(self, name: str, at: ast.AST) -> Variable:
        scope = self.scope_of(at)
        while scope is not self._tree and name not in self._by_name[scope]:
            scope = self.scope_of(scope)
            while isinstance(scope, ast.ClassDef):  # a method does not see its class's names
                scope = self.scope_of(scope)
        return self._by_name[scope].setdefault(name, Variable(scope))

    def value_given(self, target: ast.AST) -> ast.expr | None:
        parent = self.parents[target]
        if isinstance(parent, ast.Assign):
            return parent.value if len(parent.targets) == 1 or isinstance(parent.value, ast.Constant) else None
        if isinstance(parent, ast.Tuple):
            whole = self.value_given(parent)
            parts = whole.elts if isinstance(whole, ast.Tuple) else []
            return next((value for one, value in zip(parent.elts, parts, strict=False) if one is target), None)
        if isinstance(parent, ast.withitem):
            return parent.context_expr
        return parent.value if isinstance(parent, (ast.AnnAssign, ast.AugAssign, ast.NamedExpr)) else None


variables_in = one_for_each(Variables)


class Objects:
    """Finds what an expression stands for, in one function that is running or about to be called."""

    def __init__(self, variables: Variables, function: ast.AST, own: Mapping[str, Any], module: dict[str, Any]) -> None:
        self.variables, self.function = variables, function
        self._own, self._module = own, ChainMap(module, vars(builtins))
        self.module_name = module.get("__name__")
        self.is_given_values = False
        """Says whether its parameters can only hold tensors and numbers, as an operator's do."""
        self.given: Callable[[str], list[tuple[ast.AST, Objects]]] = lambda _: []
        """Returns a parameter's arguments in the call that is followed, each with the caller's view."""

    @property
    def body(self) -> list[ast.stmt]:
        return getattr(self.function, "body", [])

    def of(self, node: ast.AST | None, depth: int = 0) -> Any:
        """Where the object is not made yet, its class stands for it."""
        if isinstance(node, ast.Name):
            return self._of_name(node, depth)
        if isinstance(node, ast.Attribute):
            return attribute_of(self.of(node.value, depth), node.attr)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            left = self.of(node.left, depth)
            return pathlib.Path if left is pathlib.Path or isinstance(left, pathlib.Path) else UNRESOLVED
        if isinstance(node, ast.Call):
            return _class_made_by(self.of(node.func, depth), node)
        if isinstance(node, (ast.Constant, ast.JoinedStr)):
            return getattr(node, "value", "")
        return {ast.List: list, ast.Dict: dict}.get(type(node), UNRESOLVED)

    def _of_name(self, node: ast.Name, depth: int) -> Any:
        variable = self.variables.named(node.id, node)
        is_running = self.function in (self.variables.scope_of(node), variable.home)
        if isinstance(variable.home, ast.Module):
            if node.id in self._module:
                return self._module[node.id]
        elif is_running and node.id in self._own:
            return self._own[node.id]
        imports = [one for one in variable.targets if isinstance(one, ast.alias)]
        if imports and imports == variable.targets:
            return the_same([_imported(one, self.variables.parents[one]) for one in imports])
        return the_same([self.of(value, depth + 1) for value in variable.values if depth < 4])

    def is_in_sight(self, variable: Variable) -> bool:
        """Tells whether the variable's loads in this file are all that can read it."""
        if isinstance(variable.home, ast.Module):  # the other cells of a notebook see its names too
            is_private = self.module_name == "__main__" and "get_ipython" not in self._module
        else:
            is_private = isinstance(variable.home, Function)
        return is_private and variable.home not in self.variables.reflecting

    def holds_own_object(self, variable: Variable, *, throughout: bool) -> bool:
        """Tells whether changing it in place changes nothing else. `throughout` asks the same of what it holds."""
        values = list(variable.values)
        if throughout:
            items = (self.variables.parents[load] for load in variable.loads)
            stored = (item for item in items if isinstance(getattr(item, "ctx", None), ast.Store))
            values += map(self.variables.value_given, stored)
            values += [part for value in values if value for part in _elements(value)]
        return bool(values) and all(map(self._is_new, values))

    def _is_new(self, value: ast.expr | None) -> bool:
        if not isinstance(value, ast.Call):
            return isinstance(value, (*_NEW_OBJECTS, *_COMPREHENSIONS))
        maker = self.of(value.func)
        if isinstance(maker, type) and maker.__module__.partition(".")[0] == "pandas":
            return True
        is_other_class = isinstance(maker, type) and not is_pythons_class(maker)
        return called_name(value) in _CONSTRUCTORS and not is_other_class and not has_source(maker)


def is_pythons_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ in ("builtins", "collections")


def the_same(values: list[Any]) -> Any:
    """Returns the one object that all of these are."""
    return values[0] if values and all(one is values[0] for one in values) else UNRESOLVED


def objects_in(frame: FrameType, node: ast.AST) -> Objects:
    """Returns the view from `node`, which lies in the code that the frame runs."""
    variables = variables_in(frame.f_code.co_filename)
    own = ChainMap(*(dict(one.f_locals) for one in frames_of_function(frame)))
    return Objects(variables, variables.scope_of(node), own, frame.f_globals)


def frames_of_function(frame: FrameType) -> list[FrameType]:
    """Returns the frame, and if it is a comprehension's then also those of the code around it."""
    is_comprehension = frame.f_code.co_name in ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
    if is_comprehension and frame.f_back and frame.f_back.f_globals is frame.f_globals:
        return [frame, *frames_of_function(frame.f_back)]
    return [frame]


def inside_call(callee: Any, call: ast.Call | None, outer: Objects | None) -> Objects | None:
    """Returns the view from inside a Python function, if its source can be had."""
    code = code_of(callee)
    definition = definition_at(code.co_filename, code.co_firstlineno) if code else None
    if code is None or definition is None:
        return None

    def given(argument: Any) -> Any:
        node = argument.value if isinstance(argument, ast.keyword) else argument
        return outer.of(node) if outer and isinstance(node, ast.AST) else node

    arguments = arguments_by_parameter(callee, call) if call else {}
    own = {name: given(nodes[0]) for name, nodes in arguments.items() if nodes and name not in gathering(definition)}
    inner = Objects(variables_in(code.co_filename), definition, own, callee.__globals__)
    if call and outer and arguments:
        inner.given = lambda name: [(one, outer) for one in arguments.get(name, ()) if isinstance(one, ast.AST)]
    return inner


def gathering(function: Any) -> set[str]:
    """Returns the names of its `*args` and `**kwargs`."""
    return {one.arg for one in (function.args.vararg, function.args.kwarg) if one}


def arguments_by_parameter(callee: Any, call: ast.Call) -> dict[str, list[Any]]:
    """Returns the syntax of each parameter's arguments, and the object itself for a method's `self`."""
    function, own = (callee.__func__, [callee.__self__]) if inspect.ismethod(callee) else (callee, [])
    try:
        named = {str(one.arg): one for one in call.keywords}
        bound = inspect.signature(function, follow_wrapped=False).bind(*own, *call.args, **named).arguments
    except (TypeError, ValueError):
        return {}
    if any(isinstance(one, ast.Starred) for one in call.args) and len(bound) > len(own) + 1:
        return {}
    return {name: _spread(argument) for name, argument in bound.items()}


def _spread(argument: Any) -> list[Any]:
    if type(argument) is dict:
        return list(argument.values())
    return list(argument) if type(argument) is tuple else [argument]


def _imported(alias: Any, statement: ast.AST) -> Any:
    """Returns what an import that has yet to run will give, if its module is loaded."""
    if isinstance(statement, ast.ImportFrom):
        module = UNRESOLVED if statement.level else sys.modules.get(statement.module or "", UNRESOLVED)
        return attribute_of(module, alias.name)
    return sys.modules.get(alias.name if alias.asname else alias.name.partition(".")[0], UNRESOLVED)


def _class_made_by(callee: Any, call: ast.Call) -> Any:
    if callee is csv.writer:
        return CSV_WRITER
    if callee is open or code_of(callee) is pathlib.Path.open.__code__:
        options = call.args[1:] if callee is open else call.args
        is_also_read = any("+" in ast.unparse(one) for one in (*options, *call.keywords))
        return UNRESOLVED if is_also_read else io.TextIOWrapper
    if callee is logging.getLogger:
        return logging.Logger
    return callee if isinstance(callee, type) else UNRESOLVED


def _formats_a_float(node: ast.AST) -> bool:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
        return False
    return re.search(r"%[^a-zA-Z%]*[efg]", str(getattr(node.left, "value", ""))) is not None


def _is_vars_of(call: ast.Call) -> bool:
    return called_name(call) == "vars" and bool(call.args)


def _bound_name(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else ""
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None) or ""


def _elements(value: ast.expr) -> list[ast.expr]:
    if isinstance(value, ast.Call):
        parts = arguments_of(value)
        if called_name(value) == "defaultdict" and parts:  # its items are what its factory makes
            parts[0] = parts[0].body if isinstance(parts[0], ast.Lambda) else ast.Call(parts[0], [], [])
    else:
        single = getattr(value, "value" if isinstance(value, ast.DictComp) else "elt", None)
        parts = [*getattr(value, "elts", ()), *getattr(value, "values", ()), *([single] if single else [])]
    return [*parts, *(inner for part in parts for inner in _elements(part))]


def loads_of_attribute(target: ast.Attribute, objects: Objects) -> list[tuple[ast.AST, Objects]] | None:
    """Returns where the project and the owner's library read an attribute of this name, or None if others may."""
    owner = objects.of(target.value)
    home = (owner if isinstance(owner, type) else type(owner)).__module__
    modules = modules_near(library=home.partition(".")[0])
    paths = [module["__file__"] for module in modules.values()]
    if owner is UNRESOLVED or (home not in modules and home != objects.module_name):
        return None
    if sum(map(sites.is_installed, paths)) > _MOST_FILES_OF_A_LIBRARY:
        return None
    name = (dotted(target.value) or ("",))[-1]
    as_whole = rf"(asdict|astuple|vars|getattr)\([\w.]*\b{name}\b|\b{name}\.(__dict__|_asdict|model_dump|to_dict)"
    texts = [objects.variables.text, *(map(text_of, paths) if name != "self" else ())]
    if any(re.search(as_whole, text) for text in texts):
        return None
    readers = [module for module in modules.values() if target.attr in text_of(module["__file__"])]
    files = [(variables_in(module["__file__"]), module) for module in readers]
    if not any(variables is objects.variables for variables, _ in files):
        files.append((objects.variables, vars(sys.modules[home]) if home in sys.modules else {}))
    if "get_ipython" in files[-1][1]:
        return None  # any cell of a notebook may read it
    return [
        (load, _view_from(load, variables, module, owner))
        for variables, module in files
        for load in variables.attributes.get(target.attr, ())
    ]


def _view_from(load: ast.AST, variables: Variables, module: dict[str, Any], owner: Any) -> Objects:
    """Of a function that is not running, only a method's object is known."""
    scope = variables.scope_of(load)
    for frame in sites.frames():
        if frame.f_globals is module and definition_at(frame.f_code.co_filename, frame.f_code.co_firstlineno) is scope:
            return objects_in(frame, load)
    kinds = [kind.__name__ for kind in type(owner).__mro__ if kind.__module__ == module.get("__name__")]
    own = {}
    if isinstance(scope, ast.FunctionDef) and getattr(variables.parents[scope], "name", None) in kinds:
        own = {parameter.arg: owner for parameter in scope.args.args[:1]}
    return Objects(variables, scope, own, module)


@functools.lru_cache(maxsize=256)
def roundings_of(attribute: str, _modules_loaded: int) -> list[tuple[ast.AST, Objects]]:
    """Returns where the project has `float("%.2f" % one.attribute)`, which takes a float without asking it."""
    found: list[tuple[ast.AST, Objects]] = []
    for module in modules_near(library="").values():
        if not re.search(r"float\(.*%", text_of(module["__file__"])):
            continue
        variables = variables_in(module["__file__"])
        for node in variables.float_formats:
            call = variables.parents[node]
            is_of_it = any(getattr(part, "attr", None) == attribute for part in ast.walk(node))
            if is_of_it and isinstance(call, ast.Call) and called_name(call) == "float":
                found.append((call, Objects(variables, variables.scope_of(call), {}, module)))
    return found


def modules_near(library: str) -> dict[str, dict[str, Any]]:
    """Returns the globals of each loaded module of the project and of one installed library."""
    found = {}
    for name, module in list(sys.modules.items()):
        is_module = issubclass(type(module), type(sys))  # a library of cffi claims to be one
        path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        is_source = isinstance(path, str) and path.endswith(".py") and not sites.is_machinery(path)
        if is_source and (not sites.is_installed(str(path)) or name.partition(".")[0] == library):
            found[name] = vars(module)
    return found
