"""Finds what else counts on a setting: a heuristic, the host, another kernel, or code that knows the warps."""

import ast
import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from shmemdoctor.languages.triton.kernel_source import belongs_to_triton, describe_value, is_kernel, roles_of
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, constexpr_names, descend, layers_of
from shmemdoctor.languages.triton.tiles.operations import KNOWS_THREADS
from shmemdoctor.languages.triton.tiles.reading import Reading, SourceLine
from shmemdoctor.languages.triton.tiles.walker import place_of, unwrapped
from shmemdoctor.source import sites, syntax

_NAMES_WARPS = re.compile(r"warps|waves|threads|warp_?(count|num)|n(um)?_?warp", re.IGNORECASE)
_PROBES = (1, 11, 13, 1 << 20)  # the first three tell a test of divisibility from a threshold


def followers_of(call: Call, name: str, new: int) -> frozenset[str]:
    """Returns the arguments that heuristics derive from a knob, even where its two sizes give them the same value.

    A constexpr that only says whether the knob divides a length is left out: it stays true for a divisor of the knob.
    """
    if call.outer is None or not any(isinstance(layer, Heuristics) for layer in layers_of(call.outer.layer)):
        return frozenset()
    outer, written = call.outer, {**call.named, **bound_arguments(call)}

    def derived(value: object) -> dict[str, str]:
        named = descend(outer, call.config, {name: value}, runs_hook=False).named
        return {other: _outline(named[other]) for other in names}

    layers = (layer for layer in layers_of(outer.layer) if isinstance(layer, Heuristics))
    names = {other for layer in layers for other in layer.values if other in written} - {name}
    probed = []
    for value in (*_PROBES, new):
        with contextlib.suppress(Exception):  # the author's heuristic never expected this value
            probed.append(derived(value))
    again = derived(written[name])
    steady = (other for other in names if again[other] == _outline(written[other]))  # unlike a drawn seed
    following = {other for other in steady if any(one[other] != again[other] for one in probed)}
    flags = {other for other in following if {one[other] for one in probed[:3]} == {"True", "False"}}
    return frozenset(following - (flags & {*constexpr_names(call.layer)}))


def _outline(value: Any) -> str:
    """A heuristic may make a workspace, or a table of tiles, whose size follows the tile."""
    return str(value.shape) if hasattr(value, "data_ptr") else describe_value(value)


def check_warps(reading: Reading, call: Call, warps: int) -> None:
    """Triton's own operations give the same result with any warps. `warps` is the author's number."""
    counts, arguments = (warps, 32 * warps, 64 * warps), bound_arguments(call)
    passed = filter(is_kernel, map(unwrapped, arguments.values()))
    for function in (one for root in (call.layer, *passed) for one in _reached_from(root)):
        # A parameter that is itself called num_warps follows the warps, and is read like any other constexpr.
        parameters = {name: arguments.get(name) if function is call.layer else None for name in function.arg_names}
        known = {**syntax.scope_of(function.fn), **parameters, **dict.fromkeys(parameters.keys() & {"num_warps"})}
        for line, names, text in _mentions(function.src):
            value = unwrapped(syntax.resolve(names, known)) if names else text
            place, name = place_of(function.fn, line), names[-1] if names else ""
            if isinstance(value, str) and KNOWS_THREADS.search(value):
                reading.object_to("decides which thread holds a value, and assembly asks for the thread", place=place)
            elif callable(value) and name in ("num_warps", "num_threads"):
                reading.object_to("is a value in the kernel", place=place)
            elif type(value) is int and value in counts and _NAMES_WARPS.search(name):
                reading.doubt(f"{name} stays {value}, so it must not stand for the warps", place)


@functools.lru_cache(maxsize=1024)
def _mentions(source: str) -> list[tuple[int, tuple[str, ...] | None, object]]:
    """Returns each dotted name and each constant in a function's body, with its line."""
    tree: Any = syntax.parse(source)
    body = tree.body[ast.get_docstring(tree) is not None :]
    nodes = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.expr))
    found = ((node.lineno, syntax.dotted(node), isinstance(node, ast.Constant) and node.value) for node in nodes)
    return [(line, names, constant) for line, names, constant in found if names or constant]


def check_best_config(reading: Reading, call: Call, name: str, value: int) -> None:
    """A host that takes a tile from `best_config` is only prepared for those that the author has listed."""
    layers = layers_of(call.outer.layer) if call.outer else []
    tuners = (layer for layer in layers if isinstance(layer, Autotuner))
    listed = {config.kwargs[name] for tuner in tuners for config in tuner.configs if name in config.kwargs}
    if not listed or value in listed:
        return
    frame = sites.user_frame()
    scopes = [call.layer.fn.__globals__, *([frame.f_globals] if frame else [])]
    for scope in scopes:
        path = scope.get("__file__") or call.layer.fn.__code__.co_filename
        for line, names in _reads_of_best_config(path):
            owner = syntax.resolve(names[: names.index("best_config")], scope)
            place, is_own = SourceLine(path, line, "best_config"), any(owner is layer for layer in layers)
            if is_own and names[-1].endswith("kwargs"):
                reading.object_to("leaves the listed values, though the host takes it from best_config", "value", place)
            elif is_own or owner is syntax.UNRESOLVED:
                reading.doubt("the host must accept a value that is not listed, since it reads best_config", place)


@functools.lru_cache(maxsize=64)
def _reads_of_best_config(path: str) -> list[tuple[int, tuple[str, ...]]]:
    nodes = ast.walk(syntax.parse_file(path)) if "best_config" in syntax.text_of(path) else ()
    reads = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    named = ((node.lineno, syntax.dotted(node) or ("", node.attr)) for node in reads)
    return [(line, names) for line, names in named if "best_config" in names[1:]]


def check_recomputations(reading: Reading, function: Any, name: str, loops: Sequence[SourceLine]) -> None:
    """Another tile adds in another order. That matters where a kernel finds a stored sum again by its very bits."""
    layers = (value for value in function.fn.__globals__.values() if issubclass(type(value), (Autotuner, Heuristics)))
    values = (*function.fn.__globals__.values(), *(layers_of(layer)[-1] for layer in layers))
    summing = {place.label.rpartition("+")[0] for place in loops} - {function.__name__}
    for other in (one for one in values if is_kernel(one) and not belongs_to_triton(one)):
        reached = _reached_from(other)
        place = next(filter(None, (_equality_in(one.fn, one.src) for one in reached)), None)
        if place and summing & {one.__name__ for one in reached[1:]}:
            text = f"decides the order of a sum, and {other.__name__} compares the same sum with a stored one"
            reading.object_to(text, "harm", place)
        elif place and name in constexpr_names(other):
            reading.doubt(f"the last bits may change, and {other.__name__} compares a sum with a stored value", place)


def stores_in_a_loop(function: Any) -> bool:
    for one in _reached_from(function):
        loops = (node for node in ast.walk(syntax.parse(one.src)) if isinstance(node, (ast.For, ast.While)))
        for call in syntax.calls_in(*loops):
            callee = _callee(call, one.fn)
            if re.match("store|atomic", syntax.called_name(call)) or (callee and roles_of(callee).written):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _equality_in(function: Any, source: str) -> SourceLine | None:
    """Returns the line that tests a computed product for equality with a value that was only loaded."""
    tree = syntax.parse(source)
    tests = [one for one in ast.walk(tree) if isinstance(one, ast.Compare) and type(one.ops[0]) in (ast.Eq, ast.NotEq)]
    made: dict[str, set[str]] = {}

    def makers(node: ast.AST) -> set[str]:
        """Returns the names of the functions that a value comes from."""
        if isinstance(node, ast.Call) and syntax.called_name(node) == "load":
            return {"load"}
        found = set(made.get(getattr(node, "id", ""), ()))
        if isinstance(node, ast.Call):
            callee = _callee(node, function)
            bodies = [syntax.parse(one.src) for one in _reached_from(callee)] if callee else []
            found |= {syntax.called_name(one) for one in (node, *syntax.calls_in(*bodies))}
        return found.union(*map(makers, ast.iter_child_nodes(node)))

    assignments = (one for one in ast.walk(tree) if isinstance(one, (ast.Assign, ast.AugAssign)) and tests)
    for node in sorted(assignments, key=lambda one: one.lineno):
        for target in syntax.local_names(node):
            made[target] = made.get(target, set()) | makers(node.value)
    for test in tests:
        sides = [makers(test.left), makers(test.comparators[0])]
        if any("dot" in one and "load" in other and "dot" not in other for one, other in (sides, sides[::-1])):
            return place_of(function, test.lineno)
    return None


def _callee(call: ast.Call, function: Any) -> Any:
    names = syntax.dotted(call.func)
    callee = syntax.resolve(names, syntax.scope_of(function)) if names else None
    return callee if is_kernel(callee) and not belongs_to_triton(callee) else None


def _reached_from(function: Any) -> list[Any]:
    """Returns a kernel, and then the author's functions that it calls."""
    found = [function]
    for one in found:
        found += (callee for callee in _callees(one.fn, one.src) if not any(callee is known for known in found))
    return found


@functools.lru_cache(maxsize=1024)
def _callees(function: Any, source: str) -> list[Any]:
    """A function that is only named counts too, since a helper or a reduction may call it."""
    scope = syntax.scope_of(function)
    named = (unwrapped(syntax.resolve(names, scope)) for _, names, _ in _mentions(source) if names)
    return [one for one in named if is_kernel(one) and not belongs_to_triton(one)]
