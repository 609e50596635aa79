"""Writes the tests of a branch as source, and the comment that gives its reason."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from shmemdoctor.patching.gpu_query import HELPER
from shmemdoctor.patching.guards import Answer, Branch, Condition, Gpus, Sight
from shmemdoctor.patching.source_files import SourceFile, UnpatchableError

_PAIRS = ((ast.Is, ast.IsNot), (ast.Eq, ast.NotEq), (ast.Gt, ast.LtE), (ast.Lt, ast.GtE))
_OPPOSITES: dict[type, type[ast.cmpop]] = {**dict(_PAIRS), **{second: first for first, second in _PAIRS}}
_LINES = re.compile(r" \(line [^()]*\)| on line \d+( of \S+\.py)?")  # in a comment, their numbers would go stale
_EQUALITY = re.compile(r"""([\w.\[\]"']+) == (\d+)""")
_MOST_SEPARATE = 4  # more tests than this are grouped by their form
_NEEDS = {"shared_memory": "bytes of shared memory", "tensor_memory": "columns of tensor memory"}


class Arguments(ABC):
    """Gives a kernel's arguments as source, at the place of an edit."""

    def __init__(self, file: SourceFile, kernel: ast.FunctionDef) -> None:
        signature = kernel.args
        self.file = file
        self.parameters = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        defaults = [*zip(reversed(self.parameters), reversed(signature.defaults), strict=False)]
        named = zip((parameter.arg for parameter in signature.kwonlyargs), signature.kw_defaults, strict=True)
        self._defaults = {name: node for name, node in (*defaults, *named) if node}

    @abstractmethod
    def expression(self, name: str) -> str:
        """Returns an operand that gives the argument, or raises UnpatchableError."""

    def varies(self, name: str) -> bool:
        return True

    def can_test(self, name: str) -> bool:
        try:
            return bool(self.expression(name))
        except UnpatchableError:
            return False

    @property
    def sight(self) -> Sight:
        return Sight(self.varies, self.can_test)

    def item(self, table: str, name: str, absent: object = None) -> str:
        """Returns source for an argument in a dictionary. `absent` stands in for an option that it lacks."""
        default = self._defaults.get(name, None if absent is None else ast.Constant(absent))  # type: ignore[arg-type]
        if default is None:
            return f"{table}[{self.file.literal(name)}]"
        if not isinstance(default, ast.Constant):
            raise UnpatchableError(f"the default of {name} is no constant")
        return f"{table}.get({self.file.literal(name)}, {self.file.unparsed(default)})"

    def tensor_for(self, answers: Sequence[Answer]) -> str | None:
        """Returns a tensor of the launch that costs nothing to name again. A later one may be optional."""
        firsts = answers[0].survey.tensors[:2]
        shared = (name for name in firsts if all(name in one.survey.tensors for one in answers))
        expressions = (self.expression(name) for name in shared if self.can_test(name))
        return next((text for text in expressions if "(" not in text), None)


def tests_of(branch: Branch, arguments: Arguments, asks: str) -> list[str]:
    """`asks` is the function that gives a GPU's shared memory."""
    tensor = arguments.tensor_for(branch.answers)
    index = f"{tensor}.device.index" if tensor else "torch.cuda.current_device()"
    gpus = branch.gpus
    limit = f"{asks}({index}) <= {gpus.most}"
    tests = [f"{gpus.above} < {limit}" if gpus.above else limit]
    if tensor and asks != HELPER:  # a package's own function may raise on the CPU, or on Intel's GPUs
        tests.insert(0, f"{tensor}.is_cuda")
    if gpus.only:
        tests.append(_architecture_test(gpus, index, arguments.file))
    return [*tests, *conditions_of(branch, arguments)]


def conditions_of(branch: Branch, arguments: Arguments) -> list[str]:
    """Leaves out a test that reads only what others fix, since the checked launch passes them all."""
    texts = dict.fromkeys(_text_of(condition, arguments) for condition in branch.conditions)
    fixed = {text: ast.unparse(ast.parse(found[1])) for text in texts if (found := _EQUALITY.fullmatch(text))}
    needed = [text for text in texts if text in fixed or not _reads_only(ast.parse(text), set(fixed.values()))]
    return needed if len(needed) <= _MOST_SEPARATE else _by_form(needed)


def _by_form(tests: Sequence[str]) -> list[str]:
    """Joins the sizes into tuples, and the flags that are off into one negation."""
    pairs = {text: found.groups() for text in tests if (found := _EQUALITY.fullmatch(text)) and found[2] != "0"}
    unset = {text: text.removeprefix("not ") for text in tests if re.fullmatch(r"not [\w.]+", text)}
    sizes = _in_threes(sorted(pairs.values(), key=lambda pair: "[" not in pair[0]))
    equalities = (" == ".join(_bracketed(side, ", ") for side in zip(*group, strict=True)) for group in sizes)
    negations = (f"not {_bracketed(group, ' or ')}" for group in _in_threes(list(unset.values())))
    return [*equalities, *(text for text in tests if text not in (*pairs, *unset)), *negations]


def _in_threes(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + 3] for start in range(0, len(items), 3)]


def _reads_only(node: ast.AST, operands: set[str]) -> bool:
    if isinstance(node, ast.expr) and ast.unparse(node) in operands:
        return True
    if isinstance(node, ast.Call) and re.fullmatch(r"((triton|math)\.)?\w+", ast.unparse(node.func)):
        return all(_reads_only(one, operands) for one in (*node.args, *node.keywords))
    return not isinstance(node, ast.Name) and all(_reads_only(one, operands) for one in ast.iter_child_nodes(node))


def _bracketed(texts: Sequence[str], separator: str) -> str:
    return f"({separator.join(texts)})" if texts[1:] else texts[0]


def _architecture_test(gpus: Gpus, index: str, file: SourceFile) -> str:
    vendors = {device.vendor for device in gpus.only}
    if len(vendors) == 1 and not any(device.vendor in vendors for device in gpus.others):
        return "torch.version.hip" if gpus.only[0].is_amd else "not torch.version.hip"
    # ROCm derives a capability from the gfx number, so that gfx1100 and gfx1101 share one, and only the name differs.
    if any(one.capability == other.capability for one in gpus.only for other in gpus.others):
        names = ast.Tuple([ast.Constant(arch) for arch in dict.fromkeys(device.arch for device in gpus.only)])
        return f"torch.cuda.get_device_properties({index}).gcnArchName.startswith({file.unparsed(names)})"
    first, *others = dict.fromkeys(device.capability for device in gpus.only)
    return f"torch.cuda.get_device_capability({index}) {f'in {(first, *others)}' if others else f'== {first}'}"


def _text_of(condition: Condition, arguments: Arguments) -> str:
    name, operator, value, alternative = condition
    if alternative:
        return _bracketed(list(dict.fromkeys(_text_of(one, arguments) for one in condition.choices)), " or ")
    operand = arguments.expression(name)
    if value is None:
        return f"{operand} is {'' if operator == '==' else 'not '}None"
    if type(value) is bool:
        return _truth_of(operand, arguments.file, is_wanted=value)
    if operator in (">", "<=") and value.bit_count() == 1:  # rounding up to a power of two changes no such test
        operand = re.sub(r"^[\w.]*next_power_of_2\((\w+)\)$", r"\1", operand)
    if operator == "multiple of":
        return f"{operand} % {value} == 0"
    if isinstance(value, str) and value.startswith("torch."):
        return f"{operand}.dtype {operator} {value}"
    return f"{operand} {operator} {arguments.file.literal(value)}"


def _truth_of(operand: str, file: SourceFile, *, is_wanted: bool) -> str:
    match ast.parse(operand, mode="eval").body:
        case ast.UnaryOp(ast.Not(), inner) if isinstance(inner, (ast.Name, ast.Attribute)):
            return _truth_of(file.unparsed(inner), file, is_wanted=not is_wanted)
        case ast.Compare(left, [operator], right) if is_wanted or type(operator) in _OPPOSITES:
            return file.unparsed(ast.Compare(left, [operator if is_wanted else _OPPOSITES[type(operator)]()], right))
    return operand if is_wanted else f"not {operand}"


def comment_for(answers: Sequence[Answer]) -> list[str]:
    """Returns sentences about the largest of the GPUs, and the launch that comes nearest to fitting there."""
    answer = min(answers, key=lambda one: (-one.device.shared_memory, one.launch.required or 0))
    launch, name = answer.launch, answer.device.name
    was = ", ".join(f"{knob}={value}" for knob, value in answer.fix.changed_from.items())
    if launch.verdict == "broken":
        reason = f"With {was}, this does not compile for the {name}."
    else:
        unit = _NEEDS.get(str(launch.resource), str(launch.resource))
        subject = "The other configs need at least" if launch.autotuned else f"With {was}, this needs"
        required = launch.least_shared if launch.resource == "shared_memory" else launch.required
        reason = f"{subject} {required} {unit}; the {name} has {launch.available}."
    doubts = (_LINES.sub("", doubt_of(one)) for one in answers)
    return [reason, *(f"Watch for this: {doubt}." for doubt in dict.fromkeys(doubts) if doubt)]


def doubt_of(answer: Answer) -> str:
    """The test's outcome ends the reason, and is nothing to watch for."""
    return answer.fix.reason.partition("; a test on the CPU")[0] if answer.fix.basis == "doubted" else ""
