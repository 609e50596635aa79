"""Reads how the host computes a launch's arguments from one of them, and computes them for another value of it. ::

    def choose(group):
        rows = 128
        return {"ROWS": rows, "TOKENS": rows // group}

    config = choose(heads // key_heads)
    kernel[(len(q) // config["TOKENS"] + 1,)](q, **config)

With ROWS as the *lead*, TOKENS has the formula `ROWS // (heads // key_heads)`, and the grid one with that inside it.
Branches are not read. Of several assignments the last counts that gives the value which the variable really has.
A formula is only arithmetic, so none of the user's code runs again.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from shmemdoctor.source import syntax

_ARITHMETIC = re.compile(r"(cdiv|ceil_?div|power_of_2|\b(ceil|floor|log2|min|max|int|len|round|size|stride|numel))$")
_PLACES = (ast.Name, ast.Subscript, ast.Attribute)
_DEEPEST_CALL = 3
_LEAD = "lead: "  # no name of the user's starts like this


@dataclass(frozen=True, eq=False)
class _Scope:
    """The running function, or one that it has called."""

    body: ast.AST
    names: Mapping[str, Any]
    path: str
    given: Mapping[str, "_Term"]
    depth: int = 0


class _Term(NamedTuple):
    node: ast.expr
    scope: _Scope

    @property
    def place(self) -> tuple[_Scope, str]:
        return self.scope, ast.unparse(self.node)


class Formula:
    def __init__(self, node: ast.expr, constants: Mapping[str, Any]) -> None:
        self._code = compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")
        self._constants = constants

    def value(self, frame: FrameType, leads: Mapping[str, int]) -> Any:
        chosen = {_LEAD + name: value for name, value in leads.items()}
        return eval(self._code, {**frame.f_globals, **frame.f_locals, **self._constants, **chosen})


class HostCall:
    """Stands for the call that a frame is making."""

    def __init__(self, frame: FrameType, arguments: Mapping[str, ast.expr], leads: Mapping[str, int]) -> None:
        """`leads` has the present values of the arguments that may change."""
        path = frame.f_code.co_filename
        functions = syntax.functions_at(path, frame.f_code.co_firstlineno)
        body = functions[0] if functions and frame.f_code.co_name != "<module>" else syntax.parse_file(path)
        self._frame, self._scope, self._leads = frame, _Scope(body, frame.f_globals, path, {}), leads
        self._terms = {name: _Term(node, self._scope) for name, node in arguments.items()}
        self._constants: dict[str, Any] = {}
        self._callee, self._formulas = functools.cache(self._enter), functools.cache(self._list_formulas)
        self._aliases = {name: self._aliases_of(self._terms[name]) for name in leads}
        self._roots = {term.place: name for name, terms in self._aliases.items() for term in terms}

    def where_set(self, lead: str) -> tuple[str, int] | None:
        """Returns the line that writes the lead's value as a number, if one does."""
        for source in self._sources(self._aliases[lead][-1]):
            if any(getattr(node, "value", None) == self._leads[lead] for node in ast.walk(source.node)):
                return source.scope.path, source.node.lineno
        return None

    def depends(self, argument: str) -> bool:
        return any(map(_has_lead, self._formulas(self._terms[argument])))

    def formula(self, argument: str, is_right: Callable[[Any], bool]) -> Formula | None:
        """Returns one that has a lead in it, and now gives a value that `is_right`."""
        node = self._first_right(self._terms[argument], is_right)
        return Formula(node, self._constants) if node else None

    def _first_right(self, term: _Term, is_right: Callable[[Any], bool]) -> ast.expr | None:
        for node in filter(_has_lead, self._formulas(term)):
            try:
                if is_right(self._evaluated(node)):
                    return node
            except Exception:  # it is of a branch that was not taken
                continue
        return None

    def _evaluated(self, node: ast.expr) -> Any:
        if not all(_ARITHMETIC.search(syntax.called_name(call)) for call in syntax.calls_in(node)):
            raise ValueError(ast.unparse(node))
        return Formula(node, self._constants).value(self._frame, self._leads)

    def _aliases_of(self, term: _Term) -> list[_Term]:
        """Follows a value back for as long as it is only passed on."""
        sources = {source.place: source for source in self._sources(term)}
        (source, *others) = sources.values() or [None]
        is_passed_on = source and not others and isinstance(source.node, ast.Name)
        return [term, *self._aliases_of(source)] if source and is_passed_on else [term]

    def _list_formulas(self, term: _Term) -> list[ast.expr]:
        """Returns the ways in which the term may have been computed, in the running function's names."""
        node, scope = term
        if term.place in self._roots:
            return [ast.Name(_LEAD + self._roots[term.place], ast.Load())]
        if sources := list(self._sources(term)):
            return [formula for source in sources for formula in self._formulas(source)]
        if isinstance(node, ast.Name) and scope.depth and node.id not in syntax.local_names(scope.body):
            name = f"{scope.path}:{node.id}"
            self._constants[name] = scope.names.get(node.id)
            return [ast.Name(name, ast.Load())]
        return [self._rebuilt(node, scope)]

    def _rebuilt(self, node: Any, scope: _Scope) -> Any:
        def part(child: Any) -> Any:
            if isinstance(child, list):
                return list(map(part, child))
            if isinstance(child, _PLACES):
                return self._chosen(_Term(child, scope))
            return self._rebuilt(child, scope) if isinstance(child, ast.AST) else child

        return type(node)(**{name: part(child) for name, child in ast.iter_fields(node)})

    def _chosen(self, term: _Term) -> ast.expr:
        """A variable of the running function stays as it is, unless it follows a lead."""
        formulas = self._formulas(term)
        following = next(filter(_has_lead, formulas), None)
        if term.scope.depth:
            return following or formulas[0]
        if following is None:
            return term.node
        return self._first_right(term, lambda value: bool(value == self._evaluated(term.node))) or following

    def _sources(self, term: _Term) -> Iterator[_Term]:
        """Yields the expressions that a variable or an entry is given before this line, the last first."""
        node, scope = term
        if not isinstance(node, _PLACES):
            return
        for target, value in _assignments(scope.body):
            if (value.end_lineno or 0) < node.lineno:
                if ast.unparse(target) == ast.unparse(node):
                    yield _Term(value, scope)
                for index, element in enumerate(target.elts if isinstance(target, ast.Tuple) else ()):
                    if ast.unparse(element) == ast.unparse(node):
                        yield from self._parts(_Term(value, scope), index)
        if isinstance(node, ast.Name) and node.id in scope.given:
            yield scope.given[node.id]
        if (
            isinstance(node, ast.Subscript)
            and isinstance(node.value, ast.Name)
            and isinstance(node.slice, ast.Constant)
        ):
            for whole in self._sources(_Term(node.value, scope)):
                yield from self._parts(whole, node.slice.value)

    def _parts(self, whole: _Term, key: Any) -> Iterator[_Term]:
        """Yields the expressions that an element of a tuple, or an entry of a dictionary, may come from."""
        node, scope = whole
        if isinstance(node, ast.Name):
            yield from self._sources(_Term(entry_of(node, key), scope))
        elif isinstance(node, ast.IfExp):
            yield from (part for arm in (node.body, node.orelse) for part in self._parts(_Term(arm, scope), key))
        elif isinstance(node, ast.Call) and (callee := self._callee(whole)):
            returns = (one.value for one in ast.walk(callee.body) if isinstance(one, ast.Return) and one.value)
            yield from (part for value in returns for part in self._parts(_Term(value, callee), key))
        else:
            yield from (_Term(value, scope) for written, value in _entries(node) if written == key)

    def _enter(self, term: _Term) -> _Scope | None:
        call, outer = term
        assert isinstance(call, ast.Call)
        function = syntax.resolve(syntax.dotted(call.func) or ("",), outer.names)
        function = getattr(function, "__wrapped__", function)
        code = syntax.code_of(function) if syntax.has_source(function) and outer.depth < _DEEPEST_CALL else None
        definition = code and syntax.definition_at(code.co_filename, code.co_firstlineno)
        if not (code and definition):
            return None
        passed = passed_by(call, [parameter.arg for parameter in definition.args.args])
        given = {name: _Term(node, outer) for name, node in passed.items()}
        return _Scope(definition, syntax.scope_of(function), code.co_filename, given, outer.depth + 1)


def passed_by(call: ast.Call, parameters: list[str]) -> dict[str, ast.expr]:
    """Returns the expression that a call writes for each parameter."""
    is_spread = any(isinstance(argument, ast.Starred) for argument in call.args)
    positional = {} if is_spread else dict(zip(parameters, call.args, strict=False))
    return positional | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def entry_of(whole: ast.expr, key: Any) -> ast.expr:
    return ast.copy_location(ast.Subscript(whole, ast.copy_location(ast.Constant(key), whole), ast.Load()), whole)


def _entries(node: ast.expr) -> list[tuple[Any, ast.expr]]:
    if isinstance(node, ast.Dict):
        return [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    if isinstance(node, ast.Call) and syntax.called_name(node) == "dict":
        return [(keyword.arg, keyword.value) for keyword in node.keywords]
    return list(enumerate(node.elts)) if isinstance(node, ast.Tuple) else []


@functools.lru_cache(maxsize=256)
def _assignments(body: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Returns the targets and values in a function, the last first. An inner one that only returns is a lambda."""
    found: list[tuple[ast.expr, ast.expr]] = []
    for node in ast.iter_child_nodes(body):
        if isinstance(node, ast.Assign):
            found += [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign) and node.value:
            found.append((node.target, node.value))
        elif isinstance(node, ast.FunctionDef) and isinstance(first := node.body[0], ast.Return) and first.value:
            found.append((ast.Name(node.name), ast.copy_location(ast.Lambda(node.args, first.value), node)))
        elif isinstance(node, ast.stmt) and not isinstance(node, (syntax.Definition, ast.ClassDef)):
            found += _assignments(node)
    return sorted(found, key=lambda pair: -pair[1].lineno)


def _has_lead(formula: ast.expr) -> bool:
    return any(isinstance(node, ast.Name) and node.id.startswith(_LEAD) for node in ast.walk(formula))
