"""Makes a launch choose its setting by the GPU that it runs on.

A variable that only this launch and its grid read is changed where it is, and all that is derived from it follows:

    if _max_shared_memory(x.device.index) <= 101376 and head > 64:
        # With BLOCK=128, this needs 131072 bytes of shared memory; the RTX 4090 has 101376.
        block = min(block, 64)
    grid = (triton.cdiv(n, block),)
    kernel[grid](x, n, HEAD=head, BLOCK=block)

Any other value gets a new variable, and the grid is written again for that.
"""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shmemdoctor.patching.grids import changed_by, divisions_by, regridded, roundings_in
from shmemdoctor.patching.guards import Branch
from shmemdoctor.patching.launch_sites import Site, names_in
from shmemdoctor.patching.source_files import Splice, UnpatchableError
from shmemdoctor.patching.wording import comment_for, tests_of

_Axes = Mapping[str, Sequence[int]]


class _Variable(NamedTuple):
    """Describes a variable that is changed where it is."""

    name: str
    knobs: list[str]
    derived: list[str]
    """The host computes these knobs from it."""
    followers: list[ast.stmt]
    """These statements compute the grid and those knobs from it."""


def changed_call(site: Site, branches: Sequence[Branch], asks: str, *, is_plain: bool) -> list[Splice]:
    """A plain edit changes none of the author's variables."""
    turns = [turn for one in branches for it in one.answers if it.fix.wiring for turn in it.fix.wiring.turns]
    knobs = list(dict.fromkeys(knob for branch in branches for knob in branch.changes))
    axes = {knob: next((turn.axes for turn in turns if turn.knob == knob and turn.axes), ()) for knob in knobs}
    variables = [] if is_plain else _variables(site, branches, axes)
    # What the branches read may be set only after the grid, and then they cannot stand before that.
    for chosen in (variables, [one for one in variables if not one.followers]):
        with contextlib.suppress(UnpatchableError):
            return _edits(site, branches, asks, axes, chosen)
    return _edits(site, branches, asks, axes, [])


def _edits(site: Site, branches: Sequence[Branch], asks: str, axes: _Axes, kept: Sequence[_Variable]) -> list[Splice]:
    file = site.file
    anchor = min((site.statement, *(node for one in kept for node in one.followers)), key=file.span)
    names = {knob: one.name for one in kept for knob in one.knobs}
    others = [knob for knob in axes if not any(knob in (*one.knobs, *one.derived) for one in kept)]
    fresh = {knob: site.fresh(knob.lower() if knob in site.given else "options") for knob in others}
    lines, splices = [], []
    for knob, name in fresh.items():
        source = site.source_of(knob)
        lines.append(f"{name} = {file.unparsed(source) if source else '{}'}")
        splices.append(file.replacing(source, name) if source else _with_options(site, name))
    lines, indent = list(dict.fromkeys(lines)), file.indent_for(anchor)
    for number, branch in enumerate(branches):
        tests = [*site.kernel_tests, *tests_of(branch, site, asks)]
        head = [f"{'elif' if number else 'if'} {' and '.join(tests)}:"]
        if len(indent + head[0]) > file.width:
            joined = [tests[0], *(f"and {test}" for test in tests[1:])]
            head = [f"{'elif' if number else 'if'} (", *(file.step + line for line in joined), "):"]
        comment = file.comment(comment_for(branch.answers), indent + file.step)
        lines += [*head, *(file.step + line for line in (*comment, *_assignments(site, branch, names | fresh)))]
    _require_unchanged(site, anchor, names_in(ast.parse("\n".join(lines))))
    if counted := {knob: axes[knob] for knob in others if axes[knob]}:
        edits, moved = regridded(site, counted, fresh)
        splices += edits
        if anchor is site.statement:
            lines += moved
        elif moved:
            splices += file.above(site.statement, moved)
    return [*splices, *file.above(anchor, lines)]


def _assignments(site: Site, branch: Branch, names: Mapping[str, str]) -> Iterator[str]:
    """A knob that may be lower already is left so."""
    items: dict[str, list[str]] = {}
    given = {}
    for knob, value in ((knob, value) for knob, value in branch.changes.items() if knob in names):
        name, is_limit = names[knob], branch.lowers(knob) and site.varies(knob)
        if knob in site.given:
            given[name] = f"min({name}, {value})" if is_limit else str(value)
        else:
            old = site.item(name, knob, value if knob.startswith("num_") else None) if is_limit else None
            entry = f"{site.file.literal(knob)}: {f'min({old}, {value})' if old else value}"
            items.setdefault(name, [f"**{name}"] if site.spread else []).append(entry)
    yield from (f"{name} = {value}" for name, value in given.items())
    for name, entries in items.items():  # in a copy, since the dictionary may be the caller's, or cached
        line = f"{name} = {{{', '.join(entries)}}}"
        is_short = len(site.file.indent_for(site.statement) + site.file.step + line) <= site.file.width
        yield from [line] if is_short else [f"{name} = {{", *(f"{site.file.step}{one}," for one in entries), "}"]


def _with_options(site: Site, options: str) -> Splice:
    """Passes the options, only where they are chosen, since Triton's defaults differ between GPUs."""
    file, closing = site.file, site.file.span(site.call)[1] - 1
    last = max((*site.call.args, *site.call.keywords), key=file.span, default=None)
    if last is None:
        return Splice(closing, closing, f"**{options}")
    end, indent = file.span(last)[1], file.indent_of(last)
    between = re.sub("#.*", "", file.text[end:closing])
    if indent is not None and "," in between and not file.text[file.line_start(site.call.end_lineno) : closing].strip():
        at = file.line_start(site.call.end_lineno)
        return Splice(at, at, f"{indent}**{options},\n")
    if ")" in between:  # the last argument is in brackets of its own
        return Splice(closing, closing, f"{'' if ',' in between else ','} **{options}")
    return Splice(end, end, f", **{options}")


def _require_unchanged(site: Site, anchor: ast.stmt, names: set[str]) -> None:
    block = site.file.block_of(site.statement)
    between = block[block.index(anchor) : block.index(site.statement)]
    if any(changed_by(node) in names for statement in between for node in ast.walk(statement)):
        raise UnpatchableError("what its branch reads is set after its grid")


def _variables(site: Site, branches: Sequence[Branch], axes: _Axes) -> list[_Variable]:
    sources = {knob: site.source_of(knob) for knob in axes}
    names = dict.fromkeys(source.id for source in sources.values() if isinstance(source, ast.Name))
    found: list[_Variable] = []
    for name in names:
        with contextlib.suppress(UnpatchableError):
            found += filter(None, [_variable(site, name, branches, axes)])
    return [one for one in found if not any(set(one.knobs) & set(other.derived) for other in found)]


def _variable(site: Site, name: str, branches: Sequence[Branch], axes: _Axes) -> _Variable | None:
    """Returns None if another value of it would reach anything but this launch's grid and changed knobs."""
    file, grid = site.file, site.call.func.slice
    block = file.block_of(site.statement)
    before = block[: block.index(site.statement)]
    sources = {knob: source for knob in axes if (source := site.source_of(knob))}
    knobs = [knob for knob, source in sources.items() if getattr(source, "id", None) == name]
    is_table = knobs[0] not in site.given

    def reads(nodes: Sequence[ast.AST], names: set[str]) -> list[ast.Name]:
        loads = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names)
        others = (one for one in loads if isinstance(one.ctx, ast.Load))
        return [one for one in others if not is_table or one.id != name or _key_of(site, one) in (None, *knobs)]

    # Backwards to what the grid and the tiles are made of, and then forwards to what of that follows the variable.
    tiles = {knob: one for knob, one in sources.items() if knob not in knobs and not knob.startswith("num_")}
    wanted, makers = names_in(grid, *tiles.values()), list[ast.stmt]()
    for statement in reversed(before):
        if any(changed_by(node) == name for node in ast.walk(statement)):
            break
        if _target_of(statement) in wanted:
            wanted |= names_in(statement)
            makers.insert(0, statement)
    changed, followers = {name}, []
    for statement in makers:
        if reads([statement], changed):
            changed.add(_target_of(statement))
            followers.append(statement)
    derived = [knob for knob, source in tiles.items() if reads([source], changed)]
    start = file.span(followers[0] if followers else site.statement)[0]
    allowed = reads([*followers, grid, *(sources[knob] for knob in (*knobs, *derived))], changed)
    affected = (one for one in reads([site.scope], changed) if file.span(one)[0] >= start or site.is_deferred(one))
    is_set_each_turn = not site.loops or changed <= set(map(_target_of, before))
    if not site.bindings_of(name) or not is_set_each_turn or not set(affected) <= set(allowed):
        return None
    for changes in (branch.changes for branch in branches):
        has_one_value = is_table or len({changes.get(knob) for knob in knobs}) == 1
        if not has_one_value or any((knob in changes) != (knobs[0] in changes) for knob in derived):
            return None
    counted = sum(len(axes[knob]) for knob in (*knobs, *derived))
    if bool(counted) != bool(reads([grid], changed)):
        return None
    # A grid that divides by the variable more often than the kernel counts the tile has another use for it.
    counting = [one for one in followers if not any(_target_of(one) in names_in(tiles[knob]) for knob in derived)]
    loads = reads([*counting, grid], changed)
    divisors = {ast.dump(next(file.around(one)) if is_table and one.id == name else one) for one in loads}
    divisions = [one for node in (*counting, grid) for divisor in divisors for one in divisions_by(node, divisor)]
    is_sound = len(divisions) <= counted and all(map(roundings_in, divisions))
    return _Variable(name, knobs, derived, followers) if is_sound else None


def _target_of(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.FunctionDef(name, decorator_list=[]):
            return name
    return ""


def _key_of(site: Site, table: ast.Name) -> object:
    """Returns the one key that is read of a dictionary here, or None."""
    match list(site.file.around(table))[:2]:
        case [ast.Subscript(_, ast.Constant(key)), _] | [ast.Attribute(_, "get"), ast.Call(_, [ast.Constant(key), *_])]:
            return key
    return None
