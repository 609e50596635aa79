"""Finds the handlers around running code, and tells what they would do with an error.

    try:
        return fused(q, k, v)
    except Exception:
        return reference(q, k, v)

`handlers_at` finds the `except`, and each question about an error is a filter on what it finds. Inside `fused`,
`is_caught()` and `tries_another_way("OutOfResources")` are true. `is_expected("OutOfResources")` is false, since the
handler does not name that error.
"""

import ast
import functools
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from shmemdoctor.source import sites
from shmemdoctor.source.syntax import (
    UNRESOLVED,
    Definition,
    called_name,
    calls_in,
    dotted,
    ends_in_jump,
    resolve,
    statements_at,
    text_of,
)
from shmemdoctor.source.variables import Variables, variables_in

ANY_ERROR = {"Exception", "BaseException"}
RAISES = re.compile(r"raise\b")
_GIVES_UP = re.compile(r"(raise|assert)\b|(sys\.|os\._)?exit\(")
_ENDS_THE_TEST = re.compile(r"raise\b|\w+\.(fail|skip|xfail|skipTest)\(")
_NO_ERROR_OF_A_GUARD = re.compile(r"(\w+\.)*(KeyboardInterrupt|OutOfMemoryError|OutOfResources|ImportError|OSError)")
_LOGS = re.compile(r"(print|[\w.]*\.(debug|info|warn\w*|error|exception|critical|print_exc|write))\(")
_KEEPS_A_NOTE = re.compile(r"(str|repr|type|[\w.]*\.(append|format_exc))\(")
_OVERFLOW = re.compile(r"out ?of ?resource|shared memory", re.IGNORECASE)
_USES_TORCH = re.compile(r"\b(torch|F)\.(?!cuda|distributed)")
# A handler for one of the first classes is meant for such an error, and one for the second happens to catch it.
_BASES = {
    "InductorError": ({"BackendCompilerFailed", "TorchDynamoException"}, {"RuntimeError"}),
    "InternalError": ({"TVMError"}, {"RuntimeError"}),
}
_NOT_A_LAUNCH = {"len", "str", "repr", "range", "int"}
_PLAIN = (int, str, bool, type(None))
_NEAR = 2  # the launch's own function, and its caller
_fallbacks: dict[tuple[CodeType, int, str, bool], list[ast.stmt]] = {}


@dataclass(frozen=True)
class Handler:
    """Stands for an `except`, or for a `with`, which may catch as `contextlib.suppress` and `pytest.raises` do."""

    block: ast.Try | ast.With
    clause: ast.ExceptHandler | None
    written: str
    """This is the text that says what it catches."""
    is_in_function: bool
    """If not, it lies around the function's definition."""

    @property
    def body(self) -> list[ast.stmt]:
        return self.clause.body if self.clause else []

    def classes(self, frame: FrameType) -> set[str]:
        """Returns the names of what it catches, both as they are written and as they are defined."""
        if isinstance(self.block, ast.With):
            nodes = [node for item in self.block.items for node in getattr(item.context_expr, "args", ())]
        else:
            nodes = [self.clause.type] if self.clause and self.clause.type else []
        defined = (name for node in nodes for name in _classes_in(node, frame))
        return {name.lstrip("_") for name in (*re.findall(r"\w+", self.written), *defined)}

    def may_catch_any(self) -> bool:
        """Tells whether it may keep an error whose class is not known, such as that of a guard for NaN."""
        if not self.clause:
            return re.search(r"suppress|[rR]aises", self.written) is not None
        return not _NO_ERROR_OF_A_GUARD.fullmatch(self.written) and not isinstance(self.body[0], ast.Raise)

    def ends_in(self, ending: re.Pattern[str]) -> bool:
        """Tells whether every way through it ends in such a statement."""
        inside = (node for statement in self.body for node in ast.walk(statement))
        may_leave = any(isinstance(node, (ast.Return, ast.Break, ast.Continue)) for node in inside)
        return not may_leave and _ends_in(self.body, ending)

    def runs(self, variables: Variables) -> list[ast.stmt]:
        """Returns the code that an error leads to, and that may not run without one."""
        is_rest_reached = not self.clause or (ends_in_jump(self.block.body) and not ends_in_jump(self.body))
        return self.body + variables.after(self.block) if is_rest_reached else self.body


@functools.lru_cache(maxsize=4096)
def handlers_at(path: str, line: int) -> list[Handler]:
    """Returns the handlers around a line, in the order in which an error meets them."""
    found, is_in_function = [], True
    for block in reversed(statements_at(path, line)):
        is_in_function &= not isinstance(block, Definition)
        if not isinstance(block, (ast.Try, ast.With)):
            continue
        if not block.body[0].lineno <= line <= (block.body[-1].end_lineno or 0):
            continue
        if isinstance(block, ast.With):
            written = " ".join(ast.unparse(item.context_expr) for item in block.items)
            found.append(Handler(block, None, written, is_in_function))
        for clause in getattr(block, "handlers", ()):
            written = ast.unparse(clause.type) if clause.type else "BaseException"
            found.append(Handler(block, clause, written, is_in_function))
    return found


def handlers_in(frame: FrameType) -> list[Handler]:
    return handlers_at(frame.f_code.co_filename, frame.f_lineno or 0)


def _ends_in(block: list[ast.stmt], ending: re.Pattern[str]) -> bool:
    if not block:
        return False
    last = block[-1]
    if isinstance(last, ast.If):
        return _ends_in(last.body, ending) and _ends_in(last.orelse, ending)
    return ending.match(ast.unparse(last)) is not None


def _classes_in(node: ast.expr, frame: FrameType) -> list[str]:
    """Returns the real names of the classes in a name or a tuple. It runs no property, as a `with` may name any."""
    if isinstance(node, ast.Tuple):
        return [name for part in node.elts for name in _classes_in(part, frame)]
    first, *attributes = dotted(node) or ("",)
    value = ChainMap(frame.f_locals, frame.f_globals).get(first) if first else None
    for name in attributes:
        value = inspect.getattr_static(value, name, None)
    return _names_of_classes(value)


def _names_of_classes(value: Any) -> list[str]:
    if isinstance(value, tuple):
        return [name for item in value for name in _names_of_classes(item)]
    return [value.__name__] if isinstance(value, type) else []


def is_expected(error_name: str) -> bool:
    """Tells whether the user's code, or their library's, is inside a handler that names this error."""
    frames = (frame for frame in sites.user_frames() if error_name in text_of(frame.f_code.co_filename))
    return any(error_name in handler.written for frame in frames for handler in handlers_in(frame))


def is_caught() -> bool:
    """Tells whether the project's code may go on by another way if an assertion failed here."""
    return any(_forgiving_handlers())


def is_forgiven() -> bool:
    """Tells whether the project's code is ready for an overflow here. This asks more of a handler than `is_caught`.

    One that ends in `raise` counts only if it tests for the overflow first. Any other early way out may be a retry.
    """
    for handler in _forgiving_handlers():
        tests = (node.test for statement in handler.body for node in ast.walk(statement) if isinstance(node, ast.If))
        if not _ends_in(handler.body, _ENDS_THE_TEST) or any(_OVERFLOW.search(ast.unparse(test)) for test in tests):
            return True
    return False


def _forgiving_handlers() -> Iterator[Handler]:
    frames = (frame for frame in sites.user_frames() if not sites.is_installed(frame.f_code.co_filename))
    for frame in frames:
        for handler in handlers_in(frame):
            if handler.classes(frame) & {"AssertionError", *ANY_ERROR} and not handler.ends_in(_ENDS_THE_TEST):
                yield handler


def tries_another_way(error_name: str) -> bool:
    """Tells whether the code around a launch answers this error with other work, so that it needs no heal.

    A handler that only reports the error, as a server has around each request, does not count.
    """
    for depth, frame in enumerate(sites.authored_frames()):
        key = frame.f_code, frame.f_lineno, error_name, depth < _NEAR
        if key not in _fallbacks:  # a library may catch the error at every call
            _fallbacks[key] = list(_fallbacks_in(frame, error_name, is_near=depth < _NEAR))
        for block in _fallbacks[key]:
            giving_up = _raise_after_last_try(block, frame)
            if giving_up is None:
                return True
            if isinstance(giving_up.exc, ast.Call):  # this is then the error that a caller would have to catch
                error_name = called_name(giving_up.exc)
    return False


def _fallbacks_in(frame: FrameType, error_name: str, *, is_near: bool) -> Iterator[ast.stmt]:
    """Yields the blocks around the running line that would go on by another way, from the innermost out."""
    if getattr(frame.f_code, "co_exceptiontable", None) == b"":  # from Python 3.11; its file need not be parsed
        return
    meant, incidental = _BASES.get(error_name, (set(), set()))
    meant = meant | {error_name}
    catching = meant | incidental | ANY_ERROR | {"TritonError"}
    decided = None
    for handler in handlers_in(frame):
        classes = handler.classes(frame)
        if not handler.is_in_function or handler.block is decided or not classes & catching:
            continue
        decided = handler.block  # by the first of its clauses that catches the error
        if _goes_on(handler, variables_in(frame.f_code.co_filename), bool(classes & meant), is_near):
            yield handler.block


def _goes_on(handler: Handler, variables: Variables, is_meant: bool, is_near: bool) -> bool:
    """The further a handler for any error lies from the launch, the more it must look like a second try."""
    block, clause = handler.block, handler.clause
    if clause is None or isinstance(block, ast.With):
        return is_meant or is_near
    if handler.ends_in(_GIVES_UP):
        return False
    in_loop = variables.loop_around(block) is not None
    ends_search = isinstance([*block.body, *block.orelse][-1], (ast.Break, ast.Return))
    following = variables.following(block)
    instead = clause.body + following if ends_search else clause.body
    tried, later = _callees(block.body) - _NOT_A_LAUNCH, _callees(instead)
    is_retry = (in_loop and ends_search) or not later.isdisjoint(tried) or any(name.endswith("]") for name in later)
    if is_meant or _OVERFLOW.search(ast.unparse(clause)):
        return in_loop or is_retry or not all(map(_is_logging, clause.body)) or any(map(_works, instead))
    if any(_stands_in(other, block.body, clause.name) for other in instead):
        return True
    is_silent = all(isinstance(one, (ast.Pass, ast.Continue)) for one in clause.body)
    does_more = any(_works(one, clause.name) or _sets_a_flag(one, following) for one in clause.body)
    return is_near and (is_retry or is_silent or does_more)


def _gives_up(statement: ast.stmt) -> bool:
    return _GIVES_UP.match(ast.unparse(statement)) is not None


def _is_logging(node: ast.AST) -> bool:
    return _LOGS.match(ast.unparse(node)) is not None


def _works(statement: ast.stmt, error: str | None = None) -> bool:
    """Tells whether a statement computes something. One that is given the `error` only reports it."""
    reports = isinstance(statement, (ast.Assign, ast.Expr, ast.Return)) and error in _names_in([statement])
    if reports or _gives_up(statement) or _is_logging(statement):
        return False
    if any(isinstance(node, ast.MatMult) for node in ast.walk(statement)):
        return True
    return not all(_is_logging(call) or _KEEPS_A_NOTE.match(ast.unparse(call)) for call in calls_in(statement))


def _callees(statements: Sequence[ast.stmt]) -> set[str]:
    return {ast.unparse(call.func) for call in calls_in(*statements) if not _is_logging(call)}


def _sets_a_flag(statement: ast.stmt, later: Sequence[ast.stmt]) -> bool:
    """A flag that leads to an exit or an assertion only notes the failure."""
    if not (isinstance(statement, ast.Assign) and isinstance(getattr(statement.value, "value", None), bool)):
        return False
    readers = [one for one in later if not _names_in(statement.targets).isdisjoint(_names_in([one]))]
    return not any(_gives_up(part) for one in readers for part in ast.walk(one) if isinstance(part, ast.stmt))


def _stands_in(other: ast.stmt, tried: Sequence[ast.stmt], error: str | None) -> bool:
    """Tells whether `other` computes, from the inputs of the `try`, what that was to give."""
    inputs = _names_in([part for call in calls_in(*tried) for part in (*call.args, *call.keywords)])
    is_same_result = _destination(other) is not None and _destination(other) in map(_destination, tried)
    is_result = is_same_result or _USES_TORCH.search(ast.unparse(other)) is not None
    return is_result and _works(other, error) and not inputs.isdisjoint(_names_in([other]))


def _destination(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return "return" if isinstance(statement, ast.Return) else None


def _names_in(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for one in nodes for node in ast.walk(one) if isinstance(node, ast.Name)}


def _raise_after_last_try(block: ast.stmt, frame: FrameType) -> ast.Raise | None:
    """Returns the statement that gives up, if an error in this block is sure to lead there.

        for stages in (7, 5):
            try:
                return kernel[grid](x, num_stages=stages)
            except OutOfResources as error:
                last = error
        raise last

    With `stages` at 5, the error ends the program although it is caught. Whatever is not known counts as another try.
    """
    found = _loop_that_gives_up(block, frame.f_code.co_filename)
    if found is None:
        return None
    loop, giving_up = found
    scope = ChainMap(frame.f_locals, frame.f_globals)
    items, current = _value_of(loop.iter, scope), _value_of(loop.target, scope)
    if not isinstance(items, (list, tuple, range)):
        return None
    places = [place for place, item in enumerate(items) if _is_same(item, current)]
    return giving_up if places == [len(items) - 1] else None


@functools.lru_cache(maxsize=512)
def _loop_that_gives_up(block: ast.stmt, path: str) -> tuple[ast.For, ast.Raise] | None:
    variables = variables_in(path)
    loop = variables.parents.get(block)
    if not (isinstance(loop, ast.For) and loop.body[-1] is block) or _is_changed_in(loop):
        return None
    handling = [statement for handler in getattr(block, "handlers", ()) for statement in handler.body]
    after = [*handling, *loop.orelse, *variables.following(loop)]
    first = next((statement for statement in after if not _only_notes(statement)), None)
    return (loop, first) if isinstance(first, ast.Raise) and first not in handling else None


def _only_notes(statement: ast.stmt) -> bool:
    return isinstance(statement, (ast.Assign, ast.Expr, ast.Pass, ast.Continue)) and not _works(statement)


def _value_of(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Works out a name, a constant, a display of those or a `range`, and calls no function of the user's."""
    if names := dotted(node):
        return resolve(names, scope)
    if isinstance(node, (ast.Tuple, ast.List)):
        return tuple(_value_of(part, scope) for part in node.elts)
    if isinstance(node, ast.Call) and dotted(node.func) == ("range",) and "range" not in scope:
        bounds = [_value_of(part, scope) for part in node.args]
        return range(*bounds) if all(type(bound) is int for bound in bounds) else UNRESOLVED
    try:
        return ast.literal_eval(node)
    except ValueError:
        return UNRESOLVED


def _is_changed_in(loop: ast.For) -> bool:
    """Tells whether the loop's body sets its variable, or touches what it runs over."""
    own = _names_in([loop.target])
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    is_set = any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in own for node in inside)
    return is_set or (dotted(loop.iter) is not None and any(dotted(node) == dotted(loop.iter) for node in inside))


def _is_same(item: Any, current: Any) -> bool:
    if isinstance(item, (tuple, list)) and isinstance(current, (tuple, list)):
        return len(item) == len(current) and all(map(_is_same, item, current))
    if type(item) is dict and type(current) is dict:
        return _is_same(list(item.items()), list(current.items()))
    is_plain = type(item) in _PLAIN and type(current) in _PLAIN
    return item is not UNRESOLVED and (item is current or (is_plain and item == current))
