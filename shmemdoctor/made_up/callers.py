"""Follows a made-up value up the stack, from the frame that reads it through each caller that it is returned to."""

import ast
import re
from types import FrameType
from typing import Any

from shmemdoctor.made_up.flow import Flow
from shmemdoctor.made_up.libraries import (
    Does,
    known_of,
    known_of_frame,
)
from shmemdoctor.made_up.uses import Form, HostRead, Use, escaped, worst
from shmemdoctor.source import sites
from shmemdoctor.source.syntax import (
    called_name,
    running_nodes,
    tested_nodes,
)
from shmemdoctor.source.variables import (
    frames_of_function,
    objects_in,
)

_MAKES_TEXT = ("__str__", "__repr__", "__format__", "__rich__", "format", "formatMessage", "filter")
_LIBRARY = re.compile(r"transformers\.trainer|\w+")  # the models of transformers are no part of its Trainer


def reading_frame(also: Does = Does.FORWARD) -> FrameType:
    """Returns the frame that is to get the value, past those that only hand it on."""

    def forwards(frame: FrameType) -> bool:
        is_generated = frame.f_code.co_filename == "<string>" and frame.f_code.co_name == "__repr__"
        return is_generated or bool(known_of_frame(frame) & (Does.FORWARD | also))

    return next(frame for frame in sites.frames() if not forwards(frame))


def fetching_call(frame: FrameType) -> str | None:
    """Returns the name of the running call, if all that it does is to return what a file holds."""
    calls = [node for node in running_nodes(frame, "") if isinstance(node, ast.Call)]
    is_fetching = len(calls) == 1 and Does.FETCH in known_of(objects_in(frame, calls[0]).of(calls[0].func))
    return called_name(calls[0]) if is_fetching else None


def use_of_read(frame: FrameType, reading: HostRead, form: Form) -> Use:
    if reading.how == "__index__":  # it counts or sizes something, as in `trange`, unless a logger's `%d` asks for it
        is_formatted = any(isinstance(node, ast.BinOp) for node in running_nodes(frame, reading.how))
        return "shown" if is_formatted and Does.LOG in known_of_frame(frame) else "decides"
    return _use_in(frame, reading.how, form, reading, reading.value, is_returned=False)


def _use_in(frame: FrameType, callee: str, form: Form, reading: HostRead, value: Any, *, is_returned: bool) -> Use:
    """Follows what the frame is about to get from `callee`, and on into its caller if it returns that."""
    module = frame.f_globals.get("__name__") or ""
    if is_returned and module.startswith("_pytest.fixtures"):
        return escaped(form)
    # A logger passes on what a function returns to it, as `tqdm(map(...))` does, unless it has asked for a text.
    is_logged = Does.LOG in known_of_frame(frame) and (not is_returned or callee in _MAKES_TEXT)
    if is_logged or _is_bookkeeping(frame):
        return "shown"
    tested = tested_nodes(frame) if callee == "__bool__" else []
    nodes = tested or running_nodes(frame, callee)
    if not nodes:
        return escaped(form)
    objects = objects_in(frame, nodes[0])
    frame = frames_of_function(frame)[-1]
    flow = Flow(objects, reading, {node: value for node in nodes if tested or _gives_it(node, callee)})
    uses = [
        flow.use(node, form) if tested else flow.result_of(node, callee, form, is_returned=is_returned)
        for node in nodes
    ]
    if worst(uses).startswith("kept"):  # `%` takes a float unasked, so any in the file may be where this one ends
        uses += [flow.use(node, "plain") for node in objects.variables.float_formats]
    name = frame.f_code.co_name
    caller = frame.f_back if getattr(objects.function, "name", "<lambda>") == name else None
    for one, result in flow.returned:
        uses.append(_use_in(caller, name, one, reading, result, is_returned=True) if caller else escaped(one))
    return worst([*uses, *(_tests_in(caller, name, reading, one) for one in flow.unusual if caller)])


def _tests_in(frame: FrameType, callee: str, reading: HostRead, unusual: Any) -> Use:
    """Follows a result that is `unusual` only if a value is not finite, such as the None of a failed attempt."""
    uses: list[Use] = []
    for node in running_nodes(frame, callee):
        flow = Flow(objects_in(frame, node), reading, {})
        uses.append(flow.tests_of(node, unusual))
        if caller := frame.f_back:
            name = frame.f_code.co_name
            uses += [_tests_in(caller, name, reading, one) for one in flow.unusual]
            uses += [_use_in(caller, name, one, reading, result, is_returned=True) for one, result in flow.returned]
    return worst(uses)


def _is_bookkeeping(frame: FrameType | None) -> bool:
    """Tells whether the read is a bookkeeper's, or that of another part of its library that it calls."""
    library = _LIBRARY.match(frame.f_globals.get("__name__") or "") if frame else None
    while frame and library and (frame.f_globals.get("__name__") or "").startswith(library[0]):
        if Does.KEEP_BOOKS in known_of_frame(frame):
            return True
        frame = frame.f_back
    return False


def _gives_it(node: ast.AST, callee: str) -> bool:
    """Tells whether the expression's value is the very one that was read."""
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1 and not isinstance(node.ops[0], (ast.In, ast.NotIn)) and callee != "__bool__"
    return isinstance(node, ast.Call) and called_name(node) in (callee, callee.strip("_"))
