"""Edits the decorators of a kernel: it adds configs to its autotuner, and makes a heuristic ask for the GPU."""

import ast
from collections.abc import Sequence
from typing import Any

from shmemdoctor.model import Fix, Scalar, Setting
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.patching.guards import Branch
from shmemdoctor.patching.source_files import SourceFile, Splice, UnpatchableError
from shmemdoctor.patching.wording import Arguments, comment_for, tests_of
from shmemdoctor.source.syntax import called_name

_OPTIONS = (*LAUNCH_OPTIONS, "ir_override")


class HeuristicArguments(Arguments):
    """Gives the arguments as a heuristic gets them, in one dictionary. The call may have `changed` some by then."""

    def __init__(self, file: SourceFile, kernel: ast.FunctionDef, knob: str, changed: Sequence[str]) -> None:
        super().__init__(file, kernel)
        tables = (node for one in kernel.decorator_list for node in ast.walk(one) if isinstance(node, ast.Dict))
        entries = [pair for table in tables for pair in zip(table.keys, table.values, strict=True)]
        found = [(key, value) for key, value in entries if key and getattr(key, "value", None) == knob]
        if len(found) != 1 or not isinstance(found[0][1], (ast.Lambda, ast.Name, ast.Attribute)):
            raise UnpatchableError(f"the heuristic that computes {knob} is not written in a decorator of the kernel")
        self.knob, (self.key, self.function), self._changed = knob, found[0], changed
        parameters = self.function.args.args if isinstance(self.function, ast.Lambda) else []
        self.name = parameters[0].arg if parameters else "args"

    def expression(self, name: str) -> str:
        if name in self._changed:
            raise UnpatchableError(f"the heuristic for {self.knob} cannot see what {name} was")
        return self.item(self.name, name)


def changed_heuristic(arguments: HeuristicArguments, branches: Sequence[Branch], asks: str) -> list[Splice]:
    file, knob, function = arguments.file, arguments.knob, arguments.function
    body = function.body if isinstance(function, ast.Lambda) else None
    old = file.text_of(body) if body else f"{file.text_of(function)}(args)"

    def value(branch: Branch) -> Scalar:
        is_limit = branch.lowers(knob) and not isinstance(body, ast.Constant)
        return f"min({old}, {branch.changes[knob]})" if is_limit else branch.changes.get(knob, old)

    choices = [f"{value(one)} if {' and '.join(tests_of(one, arguments, asks))} else" for one in branches]
    new, before = " ".join([*choices, old]), file.text[file.line_start(function.lineno) : file.span(function)[0]]
    if len(f"{before}lambda {arguments.name}: {new},") > file.width:
        indent = file.margin_of(function)
        new = "(" + "".join(f"\n{indent}{file.step}{line}" for line in (*choices, old)) + f"\n{indent})"
    comment = _comment_above(file, arguments.key, [line for one in branches for line in comment_for(one.answers)])
    return [comment, file.replacing(body or function, new if body else f"lambda args: {new}")]


def _comment_above(file: SourceFile, node: ast.expr, sentences: Sequence[str]) -> Splice:
    start = file.line_start(node.lineno)
    indent = file.margin_of(node)
    return Splice(start, start, "".join(f"{indent}{line}\n" for line in file.comment(sentences, indent)))


def added_configs(
    file: SourceFile, kernel: ast.FunctionDef, fixes: Sequence[tuple[Fix, Sequence[str]]]
) -> list[Splice]:
    """Adds configs to the autotuner of a kernel. Each fix comes with the sentences of its comment."""
    given = _configs_given(kernel)
    makers = [node for node in ast.walk(given) if isinstance(node, ast.Call) and called_name(node) == "Config"]
    spelling = file.text_of(makers[0].func) if makers else "triton.Config"
    added = [(_config(file, fix, spelling, _hook(file, given, makers, fix)), comment) for fix, comment in fixes]
    lists = [node for node in ast.walk(given) if isinstance(node, ast.List) and set(node.elts) & set(makers)]
    configs = ", ".join(config for config, _ in added)
    comment = _comment_above(file, given, [sentence for _, sentences in added for sentence in sentences])
    # Of several lists, it is not known which one applies.
    if len(lists) == 1 and not isinstance(given, ast.IfExp):
        (listed,) = lists
        indent, end = file.indent_of(listed.elts[0]), file.span(listed.elts[-1])[1]
        last_line = listed.elts[-1].end_lineno or 0
        next_line = file.line_start(last_line + 1)
        has_comma = file.text[end:next_line].lstrip().startswith(",")
        if indent is not None and has_comma and (listed.end_lineno or 0) > last_line:
            lines = [line for config, comment in added for line in (*file.comment(comment, indent), f"{config},")]
            return [Splice(next_line, next_line, "".join(f"{indent}{line}\n" for line in lines))]
        if ")" not in file.text[end : file.span(listed)[1]].partition("#")[0]:
            return [comment, Splice(end, end, f", {configs}")]
    needs_brackets = isinstance(given, (ast.IfExp, ast.BoolOp, ast.NamedExpr))
    operand = f"({file.text_of(given)})" if needs_brackets else file.text_of(given)
    return [comment, file.replacing(given, f"[*{operand}, {configs}]")]


def _configs_given(kernel: ast.FunctionDef) -> ast.expr:
    for call in (node for node in kernel.decorator_list if isinstance(node, ast.Call)):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "configs"]
        if given := named or (call.args[:1] if "autotune" in called_name(call) else []):
            return given[0]
    raise UnpatchableError("its configs are not given in a decorator of the kernel")


def _config(file: SourceFile, fix: Fix, spelling: str, hook: str | None) -> str:
    assert fix.recipe is not None
    values = {name: fix.recipe.change.get(name, value) for name, value in fix.recipe.config.items()}
    tiles = ", ".join(
        f"{file.literal(name)}: {file.literal(value)}" for name, value in values.items() if name not in _OPTIONS
    )
    arguments = [f"{{{tiles}}}"]
    for name in _OPTIONS:
        if name in values and (name, values[name]) != ("num_ctas", 1):
            arguments.append(f"{name}={values[name]!r}")
    if hook:
        arguments.append(f"pre_hook={hook}")
    return f"{spelling}({', '.join(arguments)})"


def _hook(file: SourceFile, given: ast.expr, makers: Sequence[ast.Call], fix: Fix) -> str | None:
    """Returns the source of the hook that the fix's own config has."""
    assert fix.recipe is not None and fix.wiring is not None
    name = fix.wiring.pre_hook
    if name is None:
        return None
    own = [maker for maker in makers if _may_make(maker, fix.recipe.config)]
    hooks = [keyword.value for maker in own for keyword in maker.keywords if keyword.arg == "pre_hook"]
    loops = (node.target for node in ast.walk(given) if isinstance(node, ast.comprehension))
    local = {node.id for target in loops for node in ast.walk(target) if isinstance(node, ast.Name)}
    used = {node.id for hook in hooks for node in ast.walk(hook) if isinstance(node, ast.Name)}
    if len(set(map(ast.dump, hooks))) == 1 and not used & local:
        return file.text_of(hooks[0])
    if any(isinstance(node, ast.FunctionDef) and node.name == name for node in file.tree.body):
        return name
    raise UnpatchableError("its configs have a pre_hook that cannot be named where they are listed")


def _may_make(maker: ast.Call, config: Setting) -> bool:
    """Tells whether no constant in the call differs from the config."""
    written: dict[Any, ast.expr] = {keyword.arg: keyword.value for keyword in maker.keywords}
    for table in (node for node in (*maker.args[:1], written.get("kwargs")) if isinstance(node, ast.Dict)):
        written |= {getattr(key, "value", None): value for key, value in zip(table.keys, table.values, strict=True)}
    constants = {name: node.value for name, node in written.items() if isinstance(node, ast.Constant)}
    return all(config.get(name, value) == value for name, value in constants.items())
