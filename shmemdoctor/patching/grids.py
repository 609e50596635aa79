"""Writes a launch's grid again for another tile, and leaves the variables that other code may read as they are."""

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shmemdoctor.patching.launch_sites import Site
from shmemdoctor.patching.source_files import Splice, UnpatchableError

_MUTATIONS = ("append", "extend", "insert", "pop", "reverse", "update", "resize_", "squeeze_", "transpose_")
_DIVIDING = (ast.FloorDiv, ast.Div)


def regridded(
    site: Site, axes: Mapping[str, Sequence[int]], names: Mapping[str, str]
) -> tuple[list[Splice], list[str]]:
    """Returns the edits, and the lines that go before the launch. Each tile gets its new size from one of `names`."""
    written = site.call.func.slice
    assignment = _assignment_of(site, written)
    grid = copy.deepcopy(assignment.value if assignment else written)
    sizes = grid.body if isinstance(grid, ast.Lambda) else grid
    if not isinstance(sizes, (ast.Tuple, ast.List)):
        raise UnpatchableError("its grid is not written out beside the launch")
    for tile, counted in axes.items():
        for axis in counted:
            if tile not in site.given or axis >= len(sizes.elts):
                raise UnpatchableError(f"axis {axis} of its grid is not computed from {tile}")
            sizes.elts[axis] = _recounted(site, sizes.elts[axis], tile, names[tile])
    text = site.again(sizes) if sizes is grid else site.file.unparsed(grid)
    uses = [node for node in ast.walk(site.scope) if assignment and getattr(node, "id", None) == written.id]
    if assignment and len(uses) == 2 and site.file.indent_of(assignment) == site.file.indent_of(site.statement):
        lines = site.file.line_start(assignment.lineno), site.file.line_start((assignment.end_lineno or 0) + 1)
        if site.file.text[site.file.span(assignment)[1] : lines[1]].isspace():
            return [Splice(*lines, "")], [f"{written.id} = {text}"]
    return [site.file.replacing(written, text)], []


def _recounted(site: Site, size: ast.expr, tile: str, name: str) -> ast.expr:
    old = ast.dump(site.given[tile])
    size = _expanded(site, size, old)
    divisions = list(divisions_by(size, old))
    is_shared = sum(ast.dump(other) == old for other in site.given.values()) > 1
    if not divisions or (is_shared and len(divisions) > 1):
        raise UnpatchableError(f"`{ast.unparse(size)}` in its grid does not show where {tile} is counted")
    for division in divisions:
        replaced = [node for node in roundings_in(division) if ast.dump(node) == old]
        _Replacing(dict.fromkeys(replaced, ast.Name(name))).visit(division)
    return size


def divisions_by(node: ast.AST, divisor: str) -> Iterator[ast.Call | ast.BinOp]:
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and ast.unparse(part.func).endswith(("cdiv", "ceil_div", "ceildiv")):
            if len(part.args) == 2 and ast.dump(part.args[1]) == divisor:
                yield part
        elif isinstance(part, ast.BinOp) and isinstance(part.op, _DIVIDING) and ast.dump(part.right) == divisor:
            yield part


def roundings_in(division: ast.Call | ast.BinOp) -> list[ast.expr]:
    """Returns the divisor, and the tile in `(size + tile - 1) // tile`."""
    if isinstance(division, ast.Call):
        return [division.args[1]]
    match division.left:
        case ast.BinOp(ast.BinOp(_, ast.Add(), added), ast.Sub(), ast.Constant(1)):
            return [division.right, added]
        case ast.BinOp(_, ast.Add(), ast.BinOp(added, ast.Sub(), ast.Constant(1))):
            return [division.right, added]
        case ast.BinOp(_, ast.Add(), ast.Constant()):
            raise UnpatchableError(f"`{ast.unparse(division)}` in its grid rounds up by a number of its own")
    return [division.right]


def _expanded(site: Site, size: ast.expr, divisor: str) -> ast.expr:
    """Writes out the variables that hold a count of tiles, since other code may need them as they are."""
    values: dict[ast.AST, ast.expr] = {}
    for node in ast.walk(size):
        assignment = None if ast.dump(node) == divisor else _assignment_of(site, node)
        if assignment:
            value = _expanded(site, copy.deepcopy(assignment.value), divisor)
            if any(divisions_by(value, divisor)):
                values[node] = value
    result: ast.expr = _Replacing(values).visit(size)
    return result


def _assignment_of(site: Site, name: ast.AST) -> ast.Assign | None:
    """Returns the assignment that gives a variable its value at the launch, if that would be the same there."""
    if not isinstance(name, ast.Name):
        return None
    file, launch = site.file, site.file.span(site.statement)[0]
    changes = [(changed_by(node), node) for node in ast.walk(site.scope)]
    own = [node for root, node in changes if root == name.id and file.span(node)[0] < launch]
    assignment = next(file.around(max(own, key=file.span))) if own else None
    if not isinstance(assignment, ast.Assign) or [getattr(one, "id", None) for one in assignment.targets] != [name.id]:
        return None
    holders = list(file.around(site.statement))
    bodies = (getattr(node, field, []) for node in holders for field in ("body", "orelse", "finalbody"))
    if not any(assignment in body and any(node in body for node in (site.statement, *holders)) for body in bodies):
        return None
    # A loop that starts after the assignment brings its later changes round to the launch.
    loops = (node for node in holders if isinstance(node, (ast.For, ast.While)) and node not in file.around(assignment))
    start, end = file.span(assignment)[0], max((file.span(loop)[1] for loop in loops), default=launch)
    read = {node.id for node in ast.walk(assignment) if isinstance(node, ast.Name)}
    between = (node for root, node in changes if root in read and start <= file.span(node)[0] < end)
    reads_itself = any(getattr(node, "id", None) == name.id for node in ast.walk(assignment.value))
    return assignment if list(between) == assignment.targets and not reads_itself else None


def changed_by(node: ast.AST) -> str | None:
    """Returns the variable that a node sets, or whose attribute or item it may change."""
    is_mutation = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MUTATIONS
    if not (is_mutation or isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))):
        return None
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


class _Replacing(ast.NodeTransformer):
    def __init__(self, new: Mapping[Any, ast.expr]) -> None:
        self._new = new

    def visit(self, node: ast.AST) -> Any:
        return self._new.get(node) or self.generic_visit(node)
