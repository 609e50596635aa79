"""Judges a place where code goes one way or another by a made-up value."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from shmemdoctor.made_up.branches import Consequences
from shmemdoctor.made_up.guards import after, catchers, handlers_at, run_after_error, ways_of
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import UNRESOLVED, called_name, definition_at, dotted, parse_file
from shmemdoctor.source.variables import Objects, objects_in, variables_in

Test = ast.If | ast.IfExp | ast.BoolOp | ast.Assert
_MOST_FILES_OF_A_LIBRARY = 40


class Fork:
    """With `is_assumed`, the test only goes the other way if a value is not finite, and then it may leave or skip."""

    def __init__(self, test: Test, node: ast.AST, outcome: Any, objects: Objects, *, is_assumed: bool) -> None:
        self._test, self._objects, self._is_assumed = test, objects, is_assumed
        self._truth = truth = None if outcome is None else bool(outcome)
        self.is_value = isinstance(test, ast.expr)
        taken: Sequence[ast.AST] = []
        other: Sequence[ast.AST] = []
        if isinstance(test, ast.If):
            taken, other = ways_of(test, truth, objects)
        elif isinstance(test, ast.BoolOp):
            other = test.values[test.values.index(node) + 1 :]  # type: ignore[arg-type]
        elif isinstance(test, ast.IfExp):
            ways = [test.orelse, test.body] if truth is False else [test.body, test.orelse]
            taken, other = ([], ways) if truth is None else (ways[:1], ways[1:])
            self.is_value = not (is_assumed and taken and isinstance(objects.of(taken[0]), torch.Tensor))
        self._taken = Consequences().of([] if is_assumed else taken, objects)
        self._other = Consequences(is_assumed=is_assumed).of(other, objects)
        self._other.raises |= isinstance(test, ast.Assert)
        self._fails = any(isinstance(one, ast.Raise) for one in taken) or (
            isinstance(test, ast.Assert) and truth is False
        )
        self.matters = self._matters()
        """Says whether a kernel may depend on it, other than through what is `changed`."""
        self.files = not is_assumed and (self._taken.files or self._other.files)
        self.would_save = not is_assumed and truth is not None and self._other.files and not self._taken.files
        self.would_raise = self._other.raises
        changed = [*self._taken.changed, *self._other.changed]
        self.changed = [one for one in changed if not self._is_of_no_account(*one, [*taken, *other])]
        results = (jump.value for jump in self._other.jumps if isinstance(jump, ast.Return))
        self.returns_flag = any(isinstance(getattr(value, "value", None), (int, str)) for value in results)
        self._ways = taken, other

    def unusual_results(self) -> list[Any]:
        """Returns the constants that the function, or this expression, gives only if a value is not finite."""
        taken, other = self._ways
        if isinstance(self._test, ast.IfExp):
            return [_constant(one) for one in other]
        results = [_constant(jump.value) for jump in self._other.jumps if isinstance(jump, ast.Return)]
        falls_off = taken and isinstance(taken[-1], ast.Return) and not results
        return [None] if falls_off else results

    def unset_flags(self) -> Iterator[tuple[ast.Name, Any]]:
        """Yields the later uses of a name that stays None, True or False only if a value is not finite."""
        is_left = isinstance(self._test, ast.If) and self._other.jumps
        skipped = [*self._ways[0], *(after(self._test, self._objects) if is_left else ())]
        for statement in (one for one in skipped if isinstance(one, ast.Assign)):
            target = statement.targets[0]
            kept = self._objects.of(target) if isinstance(target, ast.Name) else UNRESOLVED
            if (kept is None or type(kept) is bool) and kept is not _constant(statement.value):
                yield from ((load, kept) for load in self._loads(target, skipped) if load.lineno > statement.lineno)

    def compared_scales(self) -> Iterator[ast.AST]:
        """Yields the comparisons of a float that changes only if a value is not finite, as a loss scale does."""
        for target, objects in self._other.changed:
            if objects is self._objects and isinstance(target, ast.Name) and isinstance(objects.of(target), float):
                uses = (objects.variables.parents[load] for load in self._loads(target, self._ways[1]))
                yield from (use for use in uses if isinstance(use, ast.Compare))

    def _loads(self, name: Any, outside: Sequence[ast.AST]) -> Iterator[ast.Name]:
        variables = self._objects.variables
        loads = variables.named(name.id, name).loads
        return (load for load in loads if not any(block in outside for block in variables.around(load)))

    def _is_of_no_account(self, target: ast.expr, objects: Objects, branches: Sequence[ast.AST]) -> bool:
        """Tells whether it is a float that finite values leave as it is, or a name that only the branches read."""
        if self._is_assumed and isinstance(objects.of(target), float):
            return True
        if objects is not self._objects or not isinstance(target, ast.Name) or isinstance(target.ctx, ast.Load):
            return False
        variable = objects.variables.named(target.id, target)

        def is_apart(load: ast.Name) -> bool:
            around = list(objects.variables.around(load))
            loops = (loop for inner, loop in pairwise(around) if isinstance(loop, ast.For) and inner in loop.body)
            binders = (*loops, *(loop for block in around for loop in getattr(block, "generators", ())))
            own = (loop for loop in binders if loop not in objects.variables.around(self._test))
            is_rebound = any(getattr(loop.target, "id", None) == load.id for loop in own)
            return is_rebound or any(block in branches for block in around)

        return objects.variables.is_in_sight(variable, is_main=objects.is_main) and all(map(is_apart, variable.loads))

    def _matters(self) -> bool:
        taken, other = self._taken, self._other
        if self._fails or taken.may_launch or other.may_launch:
            return True
        handlers = list(catchers(self._test, self._objects)) if other.raises else []
        if not self._is_assumed:
            return bool(
                taken.jumps or other.jumps or taken.raises or handlers or (other.raises and self._truth is None)
            )
        for statements, objects in handlers:
            other.of(statements, objects, depth=int(objects is not self._objects))
        skips = any(isinstance(jump, ast.Continue) for jump in other.jumps) and isinstance(self._test, ast.If)
        rest = after(self._test, self._objects) if skips else []
        # A loop that ends at its first good try would go on to other tries.
        return other.may_launch or any(isinstance(statement, (ast.Break, ast.Return)) for statement in rest)


def _constant(node: ast.AST | None) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_constant, node.elts))
    return None if node is None else node.value if isinstance(node, ast.Constant) else UNRESOLVED


def has_fallback(error: type[Exception], sign: re.Pattern[str] | None = None) -> bool:
    """Tells whether this error, raised here, could lead to another launch. A handler with `sign` in it can."""
    names = "|".join(kind.__name__.lstrip("_") for kind in error.__mro__[: error.__mro__.index(Exception)])
    frames = (frame for frame in sites.frames() if not sites.is_machinery(frame.f_code.co_filename))
    for distance, frame in enumerate(frames):
        for block, handler in handlers_at(frame.f_code.co_filename, frame.f_lineno):
            if sign and sign.search(ast.unparse(handler)):
                return True
            caught = ast.unparse(handler.type) if handler.type else "Exception"
            # A handler of everything is meant for this line only if it is close. Around a whole run, it cleans up.
            is_close = not distance and not any(isinstance(node, (ast.For, ast.While)) for node in ast.walk(block))
            if re.search(rf"({names})\b", caught) or (is_close and re.search(r"\b(Base)?Exception\b", caught)):
                objects = objects_in(frame, block)
                found = Consequences().of(run_after_error(block, handler, objects), objects)
                if found.may_launch or any(_is_a_setting(*one) for one in found.changed):
                    return True
    return False


def _is_a_setting(target: ast.expr, objects: Objects) -> bool:
    given = objects.of(getattr(objects.variables.parents[target], "value", None))
    return isinstance(given, (int, str, torch.dtype))


@functools.lru_cache(maxsize=256)
def roundings_of(attribute: str, _modules_loaded: int) -> list[tuple[ast.AST, Objects]]:
    """Returns where the project has `float("%.2f" % one.attribute)`, which takes a float without asking it."""
    modules = [vars(module) for name, module in list(sys.modules.items()) if _is_near(name, module, "")]
    found: list[tuple[ast.AST, Objects]] = []
    for module in (one for one in modules if re.search(r"float\(.*%", _text_of(one["__file__"]))):
        variables = variables_in(parse_file(module["__file__"]))
        for node in variables.float_formats:
            call = variables.parents[node]
            is_of_it = any(getattr(part, "attr", None) == attribute for part in ast.walk(node))
            if is_of_it and isinstance(call, ast.Call) and called_name(call) == "float":
                found.append((call, Objects(variables, variables.scope_of(call), {}, module)))
    return found


def loads_of_attribute(target: ast.Attribute, objects: Objects) -> Iterator[tuple[ast.AST, Objects]] | None:
    """Returns where the project and the owner's library read an attribute of this name, or None if others may."""
    owner = objects.of(target.value)
    home = (owner if isinstance(owner, type) else type(owner)).__module__
    library = home.partition(".")[0]
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if _is_near(name, module, library)}
    if owner is UNRESOLVED or (home not in modules and home != objects.module_name):
        return None
    if sum("-packages/" in module["__file__"] for module in modules.values()) > _MOST_FILES_OF_A_LIBRARY:
        return None
    name = re.escape((dotted(target.value) or ("",))[-1])
    as_whole = re.compile(
        rf"(asdict|astuple|vars|getattr)\([\w.]*\b{name}\b|\b{name}\.(__dict__|_asdict|model_dump|to_dict)"
    )
    if as_whole.search(objects.variables.text) or (
        name != "self" and any(as_whole.search(_text_of(one["__file__"])) for one in modules.values())
    ):
        return None
    readers = [module for module in modules.values() if target.attr in _text_of(module["__file__"])]
    files = [(variables_in(parse_file(module["__file__"])), module) for module in readers]
    if not any(variables is objects.variables for variables, _ in files):
        files.append((objects.variables, vars(sys.modules[home]) if home in sys.modules else {}))
    if "get_ipython" in files[-1][1]:
        return None  # any cell of a notebook may read it

    def around(load: ast.AST, variables: Any, module: dict[str, Any]) -> Objects:
        """Of a function that is not running, only a method's object is known."""
        scope = variables.scope_of(load)
        for frame in (one for one in sites.frames() if one.f_globals is module):
            if definition_at(frame.f_code.co_filename, frame.f_code.co_firstlineno) is scope:
                return objects_in(frame, load)
        kinds = [kind.__name__ for kind in type(owner).__mro__ if kind.__module__ == module.get("__name__")]
        is_method = getattr(variables.parents.get(scope), "name", None) in kinds and isinstance(scope, ast.FunctionDef)
        return Objects(variables, scope, {one.arg: owner for one in scope.args.args[:1]} if is_method else {}, module)

    return ((load, around(load, *file)) for file in files for load in file[0].attributes.get(target.attr, ()))


@functools.lru_cache(maxsize=4096)
def _text_of(path: str) -> str:
    return "".join(linecache.getlines(path))


def _is_near(name: str, module: Any, library: str) -> bool:
    is_module = issubclass(type(module), type(sys))  # a library of cffi claims to be one
    path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    if not (isinstance(path, str) and path.endswith(".py")) or sites.is_machinery(path):
        return False
    return "-packages/" not in path or name.partition(".")[0] == library
