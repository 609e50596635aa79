"""Rewrites a launch's grid so that it counts tiles of a size that is chosen at run time."""

import ast
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shmemdoctor.patching.files import Splice, UnpatchableError
from shmemdoctor.patching.sites import Site

_MUTATIONS = ("append", "extend", "insert", "pop", "reverse", "update", "resize_", "squeeze_", "transpose_")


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
    text = site.again(sizes) if sizes is grid else ast.unparse(grid)
    uses = [node for node in ast.walk(site.scope) if assignment and getattr(node, "id", None) == written.id]
    if assignment and len(uses) == 2 and site.file.indent_of(assignment) == site.file.indent_of(site.statement):
        lines = site.file.line_start(assignment.lineno), site.file.line_start((assignment.end_lineno or 0) + 1)
        if site.file.text[site.file.span(assignment)[1] : lines[1]].isspace():
            return [Splice(*lines, "")], [f"{written.id} = {text}"]
    return [site.file.replacing(written, text)], []


def _recounted(site: Site, size: ast.expr, tile: str, name: str) -> ast.expr:
    old = ast.dump(site.given[tile])
    size = _expanded(site, size, old)
    divisions = list(_divisions(size, old))
    is_shared = sum(ast.dump(other) == old for other in site.given.values()) > 1
    if not divisions or (is_shared and len(divisions) > 1):
        raise UnpatchableError(f"`{ast.unparse(size)}` in its grid does not show where {tile} is counted")
    for division in divisions:
        replaced = [node for node in _roundings(division) if ast.dump(node) == old]
        _Replacing(dict.fromkeys(replaced, ast.Name(name))).visit(division)
    return size


def _divisions(node: ast.expr, divisor: str) -> Iterator[Any]:
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and ast.unparse(part.func).endswith(("cdiv", "ceil_div", "ceildiv")):
            yield from [part] if len(part.args) == 2 and ast.dump(part.args[1]) == divisor else []
        elif isinstance(part, ast.BinOp) and isinstance(part.op, (ast.FloorDiv, ast.Div)):
            yield from [part] if ast.dump(part.right) == divisor else []


def _roundings(division: Any) -> list[ast.expr]:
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
        if ast.dump(node) != divisor and (assignment := _assignment_of(site, node)):
            value = _expanded(site, copy.deepcopy(assignment.value), divisor)
            values |= {node: value} if any(_divisions(value, divisor)) else {}
    result: ast.expr = _Replacing(values).visit(size)
    return result


def _assignment_of(site: Site, name: ast.AST) -> ast.Assign | None:
    """Returns the assignment that gives a variable its value at the launch, if that would be the same there."""
    file, launch = site.file, site.file.span(site.statement)[0]
    changes = [(root, node) for node in ast.walk(site.scope) if (root := _changed_by(node))]
    own = [node for root, node in changes if root == getattr(name, "id", None) and file.span(node)[0] < launch]
    assignment = next(file.around(max(own, key=file.span))) if own else None
    if not (isinstance(assignment, ast.Assign) and [ast.dump(one) for one in assignment.targets] == [_stored(name)]):
        return None
    holders = list(file.around(site.statement))
    if not any(assignment in body and _holds(body, site.statement, holders) for body in _bodies(holders)):
        return None
    # A loop that starts after the assignment brings its later changes round to the launch.
    loops = (node for node in holders if isinstance(node, (ast.For, ast.While)) and node not in file.around(assignment))
    start, end = file.span(assignment)[0], max((file.span(loop)[1] for loop in loops), default=launch)
    read = {node.id for node in ast.walk(assignment) if isinstance(node, ast.Name)}
    between = (node for root, node in changes if root in read and start <= file.span(node)[0] < end)
    return assignment if list(between) == assignment.targets and not _reads_itself(assignment) else None


def _changed_by(node: ast.AST) -> str | None:
    """Returns the variable that a node sets, or whose attribute or item it may change."""
    is_mutation = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MUTATIONS
    if not (is_mutation or isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))):
        return None
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def _stored(name: Any) -> str:
    return ast.dump(ast.Name(name.id, ast.Store()))


def _reads_itself(assignment: Any) -> bool:
    return any(getattr(node, "id", None) == assignment.targets[0].id for node in ast.walk(assignment.value))


def _bodies(holders: Sequence[ast.AST]) -> Iterator[list[Any]]:
    return (getattr(node, field, []) for node in holders for field in ("body", "orelse", "finalbody"))


def _holds(body: list[Any], statement: ast.AST, holders: Sequence[ast.AST]) -> bool:
    return any(node in body for node in (statement, *holders))


class _Replacing(ast.NodeTransformer):
    def __init__(self, new: Mapping[Any, ast.expr]) -> None:
        self._new = new

    def visit(self, node: ast.AST) -> Any:
        return self._new.get(node) or self.generic_visit(node)
