"""Makes a launch choose its setting by the GPU that it runs on.

A variable that only this launch and its grid read is changed where it is, so that the grid follows:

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
    """The host computes these other arguments from it."""
    followers: list[ast.stmt]
    """These statements compute the grid and those arguments from it."""
    moves_grid: bool
    last_other_use: int
    """Up to this character, other code needs its old value."""


def changed_call(site: Site, branches: Sequence[Branch], asks: str, *, is_plain: bool) -> list[Splice]:
    """A plain edit changes none of the author's variables."""
    turns = [turn for one in branches for it in one.answers if it.fix.wiring for turn in it.fix.wiring.turns]
    knobs = list(dict.fromkeys(knob for branch in branches for knob in branch.changes))
    axes = {knob: next((turn.axes for turn in turns if turn.knob == knob and turn.axes), ()) for knob in knobs}
    if any(one.fix.is_led for branch in branches for one in branch.answers):
        return _edits(site, branches, asks, axes, _leading_variables(site, branches, axes))
    variables = [] if is_plain else _variables(site, branches, axes)
    # What the branches read may be set only after the grid, and then they cannot stand before that.
    for chosen in (variables, [one for one in variables if not one.followers]):
        with contextlib.suppress(UnpatchableError):
            return _edits(site, branches, asks, axes, chosen)
    return _edits(site, branches, asks, axes, [])


def _edits(site: Site, branches: Sequence[Branch], asks: str, axes: _Axes, kept: Sequence[_Variable]) -> list[Splice]:
    file = site.file
    anchor = _anchor(site, kept)
    names = {knob: one.name for one in kept for knob in one.knobs}
    others = [knob for knob in axes if knob not in names]
    # A launch between the anchor and this one may be patched too, and get the same names.
    calls = (node for one in _between(site, anchor) for node in ast.walk(one) if isinstance(node, ast.Call))
    suffix = f"_{site.kernel.strip('_')}" if any(isinstance(one.func, ast.Subscript) for one in calls) else ""
    fresh = {knob: site.fresh(_name_for(knob, site) + suffix) for knob in others}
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
        said = {sentence for earlier in branches[:number] for sentence in comment_for(earlier.answers)[1:]}
        comment = file.comment((one for one in comment_for(branch.answers) if one not in said), indent + file.step)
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


def _name_for(knob: str, site: Site) -> str:
    if knob not in site.given:
        return "options"
    return f"fitting_{knob.lower()}" if isinstance(site.given[knob], ast.Name) else knob.lower()


def _assignments(site: Site, branch: Branch, names: Mapping[str, str]) -> Iterator[str]:
    """A knob that may be lower already is left so."""
    items: dict[str, list[str]] = {}
    given = {}
    for knob, value in ((knob, value) for knob, value in branch.changes.items() if knob in names):
        name, is_limit = names[knob], value != 1 and branch.lowers(knob) and site.varies(knob)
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


def _between(site: Site, anchor: ast.stmt) -> list[ast.stmt]:
    block = site.file.block_of(site.statement)
    return block[block.index(anchor) : block.index(site.statement)]


def _require_unchanged(site: Site, anchor: ast.stmt, names: set[str]) -> None:
    if any(changed_by(node) in names for statement in _between(site, anchor) for node in ast.walk(statement)):
        raise UnpatchableError("what its branch reads is set after its grid")


def _variables(site: Site, branches: Sequence[Branch], axes: _Axes) -> list[_Variable]:
    sources = {knob: site.source_of(knob) for knob in axes}
    names = dict.fromkeys(source.id for source in sources.values() if isinstance(source, ast.Name))
    found: list[_Variable] = []
    for name in names:
        with contextlib.suppress(UnpatchableError):
            found += filter(None, [_variable(site, name, branches, axes)])
    found = [one for one in found if one.last_other_use < site.file.span(_anchor(site, [one]))[0]]
    return [one for one in found if one.last_other_use < site.file.span(_anchor(site, found))[0]]


def _anchor(site: Site, variables: Sequence[_Variable]) -> ast.stmt:
    """Returns the statement before which they are changed."""
    return min((site.statement, *(node for one in variables for node in one.followers)), key=site.file.span)


def _leading_variables(site: Site, branches: Sequence[Branch], axes: _Axes) -> list[_Variable]:
    """Only the host's own code can compute what follows a lead, so every tile must be changed where it is."""
    variables, followers = _variables(site, branches, axes), _followers_of(branches)
    reached = {name for one in variables for name in (*one.knobs, *one.derived, *["grid"] * one.moves_grid)}
    if missed := [name for name in (*axes, *followers) if name not in reached and not name.startswith("num_")]:
        raise UnpatchableError(f"{missed[0]} must follow its tile, and is not computed from that beside the launch")
    return variables


def _followers_of(branches: Sequence[Branch]) -> list[str]:
    return [name for one in branches for it in one.answers if it.fix.recipe for name in it.fix.recipe.followers]


def _variable(site: Site, name: str, branches: Sequence[Branch], axes: _Axes) -> _Variable | None:
    """Returns None if it cannot be changed where it is, or the grid would not follow it as the tile does."""
    file, grid = site.file, site.call.func.slice
    block = file.block_of(site.statement)
    before = block[: block.index(site.statement)]
    sources = {knob: source for knob in axes if (source := site.source_of(knob))}
    knobs = [knob for knob, source in sources.items() if getattr(source, "id", None) == name]
    led = _followers_of(branches)
    arguments = {one: site.given[one] for one in led if one in site.given and one not in axes}
    is_table = knobs[0] not in site.given

    def reads(nodes: Sequence[ast.AST], names: set[str]) -> list[ast.Name]:
        loads = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names)
        others = (one for one in loads if isinstance(one.ctx, ast.Load))
        return [one for one in others if not is_table or one.id != name or _key_of(site, one) in (None, *knobs)]

    # Backwards to what the grid is made of, and then forwards to what of that follows the variable.
    wanted, makers = names_in(grid, *arguments.values()), list[ast.stmt]()
    for statement in reversed(before):
        if any(changed_by(node) == name for node in ast.walk(statement)):
            break
        if _target_of(statement) in wanted - names_in(*sources.values()):  # another knob is changed by itself
            wanted |= names_in(statement)
            makers.insert(0, statement)
    changed, followers = {name}, []
    for statement in makers:
        if reads([statement], changed):
            changed.add(_target_of(statement))
            followers.append(statement)
    derived = [one for one, source in arguments.items() if reads([source], changed)]
    checks = [one for one in before if led and isinstance(one, ast.Assert)]
    allowed = reads([*followers, *checks, grid, *arguments.values(), *(sources[knob] for knob in knobs)], changed)
    others = set(reads([site.scope], changed)) - {*allowed, *reads(site.other_branches, changed)}
    last_use = max((len(file.text) if site.is_deferred(one) else file.span(one)[0] for one in others), default=-1)
    is_set_each_turn = not site.loops or changed <= set(map(_target_of, before))
    has_one_value = is_table or all(len({one.changes.get(knob) for knob in knobs}) == 1 for one in branches)
    if not (site.bindings_of(name) and is_set_each_turn and has_one_value):
        return None
    variable = _Variable(name, knobs, derived, followers, bool(reads([grid], changed)), last_use)
    if led:
        return None if _has_stale_sibling(site, name, [*makers, grid]) else variable
    counted = sum(len(axes[knob]) for knob in knobs)
    if bool(counted) != variable.moves_grid:
        return None
    # A grid that divides by the variable more often than the kernel counts the tile has another use for it.
    loads = reads([*followers, grid], changed)
    divisors = {ast.dump(next(file.around(one)) if is_table and one.id == name else one) for one in loads}
    divisions = [one for node in (*followers, grid) for divisor in divisors for one in divisions_by(node, divisor)]
    is_sound = len(divisions) <= counted and all(map(roundings_in, divisions))
    return variable if is_sound else None


def _has_stale_sibling(site: Site, name: str, makers: Sequence[ast.AST]) -> bool:
    """Tells whether the grid reads something that came with the variable, and may be derived from its old value."""
    loads = [part for node in makers for part in ast.walk(node) if isinstance(part, ast.Name)]
    keys = {_key_of(site, one) for one in loads if one.id == name} - {None, *site.parameters}
    targets = (next(site.file.around(one)) for one in site.bindings_of(name))
    siblings = names_in(*(one for one in targets if isinstance(one, ast.Tuple))) - names_in(*site.given.values())
    return bool(keys) or any(one.id in siblings for one in loads)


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
