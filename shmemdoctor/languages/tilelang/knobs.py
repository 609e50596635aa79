"""Decides which arguments of a factory may be turned, and how far."""

import ast
import re
from collections.abc import Collection, Sequence

from shmemdoctor.analysis.space import Kind, Knob
from shmemdoctor.model import Setting

_ROLES: dict[tuple[str, str], Kind] = {("Pipelined", "num_stages"): "stages", ("Kernel", "threads"): "warps"}
_COUNTS_THREADS = re.compile(
    r"get_(thread|warp|lane)|thread_binding|\.ws\(|alloc_(local|barrier)|shfl|warp_reduce|Fragment\("
)
_LEAST_THREADS, LEAST_TILE = 128, 16


def schedule_of(definition: ast.FunctionDef | None) -> dict[str, Kind]:
    """Returns the arguments that only give a pipeline its stages, or a kernel its threads."""
    if definition is None:
        return {}
    nodes = list(ast.walk(definition))
    given: dict[ast.AST, Kind] = {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).rpartition(".")[2]
        given |= {one.value: _ROLES[name, one.arg] for one in call.keywords if one.arg and (name, one.arg) in _ROLES}
    # An assertion, or a comparison that chooses a layout, makes no number from it.
    harmless = {part for node in nodes if isinstance(node, ast.Assert) for part in ast.walk(node)}
    harmless |= {node.left for node in nodes if isinstance(node, ast.Compare) and _is_constant(node.comparators)}
    otherwise = {node.id for node in nodes if isinstance(node, ast.Name) and node not in given and node not in harmless}
    parameters = {node.arg for node in (*definition.args.args, *definition.args.kwonlyargs)} - otherwise
    found = {node.id: kind for node, kind in given.items() if isinstance(node, ast.Name) and node.id in parameters}
    is_by_thread = _COUNTS_THREADS.search(ast.unparse(definition))
    return {name: kind for name, kind in found.items() if not (kind == "warps" and is_by_thread)}


def knobs_for(bases: Sequence[Setting], schedule: dict[str, Kind], named: Collection[str]) -> list[Knob]:
    """A tile takes the values that the author's configs list, and halvings if the user has `named` it."""
    knobs = []
    for name in bases[0]:
        listed = {value for base in bases if type(value := base.get(name)) is int and value > 0}
        if schedule.get(name) == "stages":
            listed |= set(range(1, max(listed, default=0)))
        elif name in schedule or name in named:
            least = _LEAST_THREADS if name in schedule else LEAST_TILE if min(listed, default=0) >= LEAST_TILE else 1
            halves = (value >> steps for value in listed for steps in range(1, (value & -value).bit_length()))
            listed |= {value for value in halves if value >= least}
        knobs.append(Knob(name, schedule.get(name, "tile"), tuple(sorted(listed))))
    return [knob for knob in knobs if len(knob.values) > 1]


def _is_constant(nodes: Sequence[ast.expr]) -> bool:
    return all(isinstance(node, ast.Constant) for node in nodes)
