"""Makes a launch choose its setting and its grid by the GPU that it runs on.

bm = BM
if _gpu_shared_memory() <= 101376 and BM == 128:
    # For RTX 4090.
    bm = 64
kernel[(triton.cdiv(M, bm),)](x, BM=bm)
"""

import ast
import copy
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shmemdoctor.analysis.merging import weight_of
from shmemdoctor.model import Device, Fix, Launch
from shmemdoctor.model.launch import grouped
from shmemdoctor.patching.source_files import Site, SourceFile, Splice, UnpatchableError

_SHARED_MEMORY, _ARCHITECTURE = "_gpu_shared_memory", "_gpu_architecture"
_TORCH_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "i8": "int8",
    "u8": "uint8",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
}
_MUTATIONS = ("append", "extend", "insert", "pop", "reverse", "update", "resize_", "squeeze_", "transpose_")
_DIVIDING = (ast.FloorDiv, ast.Div)
_LONGEST_LINE = 120
_HELPERS = {
    _SHARED_MEMORY: f'''\
_SHARED_MEMORY_OF = {{}}


def {_SHARED_MEMORY}():
    """Returns the bytes of shared memory that one block may use on the current GPU."""
    from triton.runtime import driver

    try:
        device = driver.active.get_current_device()
    except RuntimeError:  # there is no GPU, as under TRITON_INTERPRET
        return float("inf")
    if device not in _SHARED_MEMORY_OF:
        _SHARED_MEMORY_OF[device] = driver.active.utils.get_device_properties(device)["max_shared_mem"]
    return _SHARED_MEMORY_OF[device]''',
    _ARCHITECTURE: f"""\
def {_ARCHITECTURE}():
    from triton.runtime import driver

    return driver.active.get_current_target().arch""",
}


class Answer(NamedTuple):
    """Holds the launch that decides a family's setting on one GPU."""

    device: Device
    launch: Launch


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
    lines = [f"{names[knob]} = {ast.unparse(site.given[knob])}" for knob in names]
    if options:
        lines.append(f"{options} = {{}}")
    branches = list(_branches(site, answers))
    for number, (tests, group) in enumerate(branches):
        changes = passed_by(group[0].launch.fix)
        body = [f"{names[knob]} = {value}" for knob, value in changes.items() if knob in names]
        others = ", ".join(f'"{knob}": {value}' for knob, value in changes.items() if knob not in names)
        if others:
            body.append(f"{options} = {{{others}}}")
        lines += _branch(site, "elif" if number else "if", tests, [whom_for([one.device for one in group]), *body])
    splices = [site.file.replacing(site.given[knob], name) for knob, name in names.items()]
    if options:
        splices.append(_with_options(site, options))
    turns = [turn for fix in fixes if fix.wiring for turn in fix.wiring.turns if turn.axes]
    if turns:
        edits, before = _regridded(site, {turn.knob: turn.axes for turn in turns}, names)
        splices, lines = splices + edits, lines + before
    return [*splices, site.file.above(site.statement, lines)], [one for _, group in branches for one in group]


def helpers_for(file: SourceFile, sites: Sequence[Site], splices: Sequence[Splice]) -> list[Splice]:
    """Returns the functions that the edits call, unless an earlier patch has put them there."""
    called = (name for name in _HELPERS if any(name in splice.text for splice in splices))
    texts = [_HELPERS[name] for name in called if f"def {name}(" not in file.text]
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
        tests = tuple(_launch_tests(site, answer.launch, failing, by_dtype=by_dtype))
        deciding, kind = kinds.setdefault(tests, {}), answer.device.kind
        if kind in deciding and passed_by(deciding[kind].fix) not in ({}, passed_by(answer.launch.fix)):
            raise UnpatchableError("its line makes launches that need different settings, and cannot tell them apart")
        deciding[kind] = answer.launch
        devices.setdefault(tests, []).append(answer.device)
    for tests, deciding in kinds.items():
        launches = {device: deciding[device.kind] for device in devices[tests]}
        choices = {device: str(passed_by(one.fix) or "") or None for device, one in launches.items()}
        for test, group in _device_tests(choices):
            yield [test, *tests], [Answer(device, launches[device]) for device in group]


def _branch(site: Site, keyword: str, tests: Sequence[str], body: Sequence[str]) -> list[str]:
    indent = site.file.indent_of(site.statement) or ""
    step = "\t" if "\t" in (indent or site.file.text) else "    "
    head = [f"{keyword} {' and '.join(tests)}:"]
    if len(indent + head[0]) > _LONGEST_LINE:
        head = [f"{keyword} (", f"{step}{tests[0]}", *(f"{step}and {test}" for test in tests[1:]), "):"]
    return [*head, f"{step}# {body[0]}", *(f"{step}{line}" for line in body[1:])]


def _with_options(site: Site, options: str) -> Splice:
    """Passes the options, only where they are chosen, since Triton's defaults differ between GPUs."""
    if site.spread:
        return site.file.replacing(site.spread[0], f"{{**{site.again(site.spread[0])}, **{options}}}")
    last = max((*site.call.args, *site.call.keywords), key=site.file.span)
    end, closing = site.file.span(last)[1], site.file.span(site.call)[1] - 1
    between, indent = site.file.text[end:closing], site.file.indent_of(last)
    if ")" in re.sub("#.*", "", between):
        raise UnpatchableError("its last argument is in brackets of its own")
    if indent is not None and between.lstrip().startswith(",") and "\n" in between:
        at = site.file.line_start(site.call.end_lineno)
        return Splice(at, at, f"{indent}**{options},\n")
    return Splice(end, end, f", **{options}")


def _device_tests(choices: Mapping[Device, str | None]) -> Iterator[tuple[str, list[Device]]]:
    """Yields a test for each group with one choice. None keeps the author's setting. No GPU passes two tests."""
    by_limit = grouped(sorted(choices, key=lambda device: device.shared_memory), lambda device: device.shared_memory)

    def common_choice(alike: list[Device]) -> str | int | None:
        """Where GPUs with one limit disagree, that limit stands in, and keeps them in a group of their own."""
        found = {choices[device] for device in alike}
        return found.pop() if len(found) == 1 else alike[0].shared_memory

    below = 0
    for choice, group in itertools.groupby(by_limit, common_choice):
        devices = [device for alike in group for device in alike]
        limit = devices[-1].shared_memory
        if isinstance(choice, str):
            test = f"{_SHARED_MEMORY}() <= {limit}"
            yield f"{below} < {test}" if below else test, devices
        elif choice is not None:
            for alike in grouped(filter(choices.get, devices), choices.get):
                yield f"{_SHARED_MEMORY}() == {limit} and {_architecture_test(alike)}", alike
        below = limit


def _architecture_test(devices: Sequence[Device]) -> str:
    archs = tuple(dict.fromkeys(one.arch if one.is_amd else int(one.arch.removeprefix("sm_")) for one in devices))
    among = f"== {archs[0]!r}" if len(archs) == 1 else f"in {archs}"
    return f"{_ARCHITECTURE}() {among}".replace("'", '"')


def _launch_tests(site: Site, launch: Launch, failing: Sequence[Launch], *, by_dtype: bool) -> list[str]:
    """Returns what tells this launch from others that its line could make, for which nothing was measured."""
    values = {**launch.constants, **launch.configs[0].setting}
    fixes = [one.fix for one in failing if one.fix]
    names = [name for fix in fixes if fix.recipe for name in (*fix.recipe.when, *fix.recipe.was) if name in values]
    names += [name for name in launch.configs[0].setting if name in site.given]
    tests = []
    for name in dict.fromkeys(names):
        value = values[name]
        operand = site.expression(name, value)
        if operand and type(value) is bool:
            tests.append(operand if value else f"not {operand}")
        elif operand:
            tests.append(f"{operand} == {value!r}")
    # Which code a kernel runs often depends on an argument that is None, and a tile is proved for that code alone.
    absent = (name for fix in fixes if fix.basis != "schedule" and fix.wiring for name in fix.wiring.absent)
    own = launch.fix.wiring.absent if launch.fix and launch.fix.wiring else None
    for name in dict.fromkeys(absent):
        if operand := site.expression(name, None):
            tests.append(f"{operand} is {'' if own is None or name in own else 'not '}None")
    if by_dtype and site.given and launch.dtypes and launch.dtypes[0] in _TORCH_NAMES:
        first = site.again(next(iter(site.given.values())))
        tests.append(f'str({first}.dtype) == "torch.{_TORCH_NAMES[launch.dtypes[0]]}"')
    return list(dict.fromkeys(tests))


def _regridded(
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


def _divisions(node: ast.expr, divisor: str) -> Iterator[ast.Call | ast.BinOp]:
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and ast.unparse(part.func).endswith(("cdiv", "ceil_div", "ceildiv")):
            if len(part.args) == 2 and ast.dump(part.args[1]) == divisor:
                yield part
        elif isinstance(part, ast.BinOp) and isinstance(part.op, _DIVIDING) and ast.dump(part.right) == divisor:
            yield part


def _roundings(division: ast.Call | ast.BinOp) -> list[ast.expr]:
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
            if any(_divisions(value, divisor)):
                values[node] = value
    result: ast.expr = _Replacing(values).visit(size)
    return result


def _assignment_of(site: Site, name: ast.AST) -> ast.Assign | None:
    """Returns the assignment that gives a variable its value at the launch, if that would be the same there."""
    if not isinstance(name, ast.Name):
        return None
    file, launch = site.file, site.file.span(site.statement)[0]
    changes = [(_changed_by(node), node) for node in ast.walk(site.scope)]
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


def _changed_by(node: ast.AST) -> str | None:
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
