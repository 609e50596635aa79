"""Makes a launch choose its setting and its grid by the GPU that it runs on.

Writes the tests by which patched code knows the GPUs and the launches that need another setting.

Rewrites a launch's grid so that it counts tiles of a size that is chosen at run time.
"""

import ast
import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shmemdoctor.analysis.merging import weight_of
from shmemdoctor.model import Device, Fix, Launch
from shmemdoctor.patching.source_files import Site, SourceFile, Splice, UnpatchableError

SHARED_MEMORY, ARCHITECTURE = "_gpu_shared_memory", "_gpu_architecture"
_TORCH_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "i8": "int8",
    "u8": "uint8",
}
_TORCH_NAMES |= {"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}
HELPERS = {
    SHARED_MEMORY: f'''\
_SHARED_MEMORY_OF = {{}}


def {SHARED_MEMORY}():
    """Returns the bytes of shared memory that one block may use on the current GPU."""
    from triton.runtime import driver

    try:
        device = driver.active.get_current_device()
    except RuntimeError:  # there is no GPU, as under TRITON_INTERPRET
        return float("inf")
    if device not in _SHARED_MEMORY_OF:
        _SHARED_MEMORY_OF[device] = driver.active.utils.get_device_properties(device)["max_shared_mem"]
    return _SHARED_MEMORY_OF[device]''',
    ARCHITECTURE: f"""\
def {ARCHITECTURE}():
    from triton.runtime import driver

    return driver.active.get_current_target().arch""",
}


class Answer(NamedTuple):
    """Holds the launch that decides a family's setting on one GPU."""

    device: Device
    launch: Launch


def device_tests(choices: Mapping[Device, str | None]) -> Iterator[tuple[str, list[Device]]]:
    """Yields a test for each group with one choice. None keeps the author's setting. No GPU passes two tests."""
    limits = sorted({device.shared_memory for device in choices})
    at = {limit: [device for device in choices if device.shared_memory == limit] for limit in limits}
    below = dict(zip(limits, [0, *limits], strict=False))

    def shared_choice(limit: int) -> object:
        found = {choices[device] for device in at[limit]}
        return found.pop() if len(found) == 1 else limit

    for choice, group in itertools.groupby(limits, shared_choice):
        own = list(group)
        test = f"{below[own[0]]} < " * bool(below[own[0]]) + f"{SHARED_MEMORY}() <= {own[-1]}"
        devices = [device for limit in own for device in at[limit]]
        if isinstance(choice, str):
            yield test, devices
        for one in dict.fromkeys(filter(None, map(choices.get, devices))) if isinstance(choice, int) else ():
            alike = [device for device in devices if choices[device] == one]
            archs = tuple(dict.fromkeys(d.arch if d.is_amd else int(d.arch.removeprefix("sm_")) for d in alike))
            among = (f"== {archs[0]!r}" if len(archs) == 1 else f"in {archs}").replace("'", '"')
            yield f"{SHARED_MEMORY}() == {choice} and {ARCHITECTURE}() {among}", alike


def launch_tests(site: Site, launch: Launch, failing: Sequence[Launch], *, by_dtype: bool) -> list[str]:
    """Returns what tells this launch from others that its line could make, for which nothing was measured."""
    values = {**launch.constants, **launch.configs[0].setting}
    fixes = [one.fix for one in failing if one.fix]
    names = [name for fix in fixes if fix.recipe for name in (*fix.recipe.when, *fix.recipe.was) if name in values]
    names += [name for name in launch.configs[0].setting if name in site.given]
    tests = []
    for name in dict.fromkeys(names):
        if operand := site.expression(name, value := values[name]):
            tests.append(f"{'not ' * (not value)}{operand}" if type(value) is bool else f"{operand} == {value!r}")
    # Which code a kernel runs often depends on an argument that is None, and a tile is proved for that code alone.
    absent = (name for fix in fixes if fix.basis != "schedule" and fix.wiring for name in fix.wiring.absent)
    own = launch.fix.wiring.absent if launch.fix and launch.fix.wiring else None
    for name in dict.fromkeys(absent):
        if operand := site.expression(name, None):
            tests.append(f"{operand} is {'' if own is None or name in own else 'not '}None")
    if by_dtype and site.given and (dtype := _TORCH_NAMES.get(launch.dtypes[0] if launch.dtypes else "")):
        tests.append(f'str({site.again(next(iter(site.given.values())))}.dtype) == "torch.{dtype}"')
    return list(dict.fromkeys(tests))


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


_LONGEST_LINE = 120


def passed_by(fix: Fix | None) -> dict[str, object]:
    """Returns the changes that the call has to make."""
    turns = fix.wiring.turns if fix and fix.wiring else ()
    return {turn.knob: fix.setting[turn.knob] for turn in turns if fix and turn.origin == "call"}


def chosen_by_gpu(site: Site, answers: Sequence[Answer]) -> tuple[list[Splice], list[Answer]]:
    """Returns the edits, and the answers that they give."""
    fixes = [one.launch.fix for one in answers if one.launch.fix]
    knobs = dict.fromkeys(knob for fix in fixes for knob in passed_by(fix))
    names = {knob: site.fresh(knob.lower()) for knob in knobs if knob in site.given}
    options = site.fresh("options") if knobs.keys() - names.keys() else None
    lines = [f"{names[knob]} = {ast.unparse(site.given[knob])}" for knob in names] + [f"{options} = {{}}"] * bool(
        options
    )
    branches = list(_branches(site, answers))
    for number, (tests, group) in enumerate(branches):
        changes = passed_by(group[0].launch.fix)
        body = [f"{names[knob]} = {value}" for knob, value in changes.items() if knob in names]
        others = ", ".join(f'"{knob}": {value}' for knob, value in changes.items() if knob not in names)
        body += [f"{options} = {{{others}}}"] if others else []
        lines += _branch(site, "elif" if number else "if", tests, [whom_for([one.device for one in group]), *body])
    splices = [site.file.replacing(site.given[knob], name) for knob, name in names.items()]
    splices += [_with_options(site, options)] if options else []
    turns = [turn for fix in fixes if fix.wiring for turn in fix.wiring.turns if turn.axes]
    if turns:
        edits, before = regridded(site, {turn.knob: turn.axes for turn in turns}, names)
        splices, lines = splices + edits, lines + before
    return [*splices, site.file.above(site.statement, lines)], [one for _, group in branches for one in group]


def helpers_for(file: SourceFile, sites: Sequence[Site], splices: Sequence[Splice]) -> list[Splice]:
    """Returns the functions that the edits call, unless an earlier patch has put them there."""
    called = (name for name in HELPERS if any(name in splice.text for splice in splices))
    texts = [HELPERS[name] for name in called if f"def {name}(" not in file.text]
    if not texts:
        return []
    text = "\n\n\n".join(texts)
    return [file.above(min((site.top for site in sites), key=file.span), [*text.split("\n"), "", ""])]


def whom_for(devices: Sequence[Device]) -> str:
    names = ", ".join(dict.fromkeys(re.sub(r"[^\w .#+-]", "", device.name, flags=re.ASCII) for device in devices))
    return f"For {names}."


def _branches(site: Site, answers: Sequence[Answer]) -> Iterator[tuple[list[str], list[Answer]]]:
    failing = [one.launch for one in answers if passed_by(one.launch.fix)]
    by_dtype = len({one.launch.dtypes[:1] for one in answers}) > 1
    kinds: dict[tuple[str, ...], dict[tuple[str, int], Launch]] = {}
    devices: dict[tuple[str, ...], list[Device]] = {}
    for answer in sorted(answers, key=lambda one: weight_of(one.launch)):
        tests = tuple(launch_tests(site, answer.launch, failing, by_dtype=by_dtype))
        deciding, kind = kinds.setdefault(tests, {}), (answer.device.arch, answer.device.shared_memory)
        if kind in deciding and passed_by(deciding[kind].fix) not in ({}, passed_by(answer.launch.fix)):
            raise UnpatchableError("its line makes launches that need different settings, and cannot tell them apart")
        deciding[kind] = answer.launch
        devices.setdefault(tests, []).append(answer.device)
    for tests, deciding in kinds.items():
        launches = {device: deciding[device.arch, device.shared_memory] for device in devices[tests]}
        choices = {device: str(passed_by(one.fix) or "") or None for device, one in launches.items()}
        for test, group in device_tests(choices):
            yield [test, *tests], [Answer(device, launches[device]) for device in group]


def _branch(site: Site, keyword: str, tests: Sequence[str], body: Sequence[str]) -> list[str]:
    indent = site.file.indent_of(site.statement) or ""
    step = "\t" if "\t" in (indent or site.file.text) else "    "
    head = [f"{keyword} {' and '.join(tests)}:"]
    if len(indent + head[0]) > _LONGEST_LINE:
        head = [f"{keyword} (", f"{step}{tests[0]}", *(f"{step}and {test}" for test in tests[1:]), "):"]
    return [*head, f"{step}# {body[0]}", *(f"{step}{line}" for line in body[1:])]


def _with_options(site: Site, options: str) -> Splice:
    """These are passed only where they are chosen, since Triton's defaults differ between GPUs."""
    if site.spread:
        return site.file.replacing(site.spread[0], f"{{**{site.again(site.spread[0])}, **{options}}}")
    last = max((*site.call.args, *site.call.keywords), key=site.file.span)
    end, closing = site.file.span(last)[1], site.file.span(site.call)[1] - 1
    between, indent = site.file.text[end:closing], site.file.indent_of(last)
    if ")" in re.sub("#.*", "", between):
        raise UnpatchableError("its last argument is in brackets of its own")
    if indent is not None and between.lstrip().startswith(",") and "\n" in between:
        return Splice(at := site.file.line_start(site.call.end_lineno), at, f"{indent}**{options},\n")
    return Splice(end, end, f", **{options}")
