"""Edits the decorators of a kernel: it adds configs to its autotuner, and makes a heuristic ask for the GPU."""

import ast
from collections.abc import Sequence
from typing import Any

from shmemdoctor.model import Fix, Setting
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.patching.guards import Answer, Branch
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
    is_lowered = all(one.lowers(knob) for one in branches if knob in one.changes)
    is_limit = is_lowered and not isinstance(body, ast.Constant)
    usual = f"float({file.literal('inf')})" if is_limit else old
    choices = [f"{one.changes.get(knob, usual)} if {' and '.join(tests_of(one, arguments, asks))}" for one in branches]
    opening, parts = "(", [choices[0], *(f"else {one}" for one in (*choices[1:], usual))]
    if is_limit:
        others = map(file.text_of, body.args) if isinstance(body, ast.Call) and _is_least_of_several(body) else [old]
        opening, parts = "min(", [*(f"{one}," for one in others), *parts]
    new = f"min({' '.join(parts)})" if is_limit else " ".join(parts)
    if len(file.margin_of(function) + f"{knob!r}: lambda {arguments.name}: {new},") > file.width:
        indent = file.margin_of(function)
        new = opening + "".join(f"\n{indent}{file.step}{line}" for line in parts) + f"\n{indent})"
    start, margin = file.line_start(arguments.key.lineno), file.margin_of(arguments.key)
    comment = file.comment((line for one in branches for line in comment_for(one.answers)), margin)
    changed = file.replacing(body or function, new if body else f"lambda args: {new}")
    return [Splice(start, start, "".join(f"{margin}{line}\n" for line in comment)), changed]


def _is_least_of_several(call: ast.Call) -> bool:
    return getattr(call.func, "id", "") == "min" and len(call.args) > 1 and not call.keywords


def added_configs(file: SourceFile, kernel: ast.FunctionDef, groups: Sequence[Sequence[Answer]]) -> Splice:
    """Adds a config to the autotuner of a kernel for each group of launches."""
    given = _configs_given(kernel)
    makers = [node for node in ast.walk(given) if isinstance(node, ast.Call) and called_name(node) == "Config"]
    spelling = file.text_of(makers[0].func) if makers else "triton.Config"
    order = [str(keyword.arg) for maker in makers for keyword in maker.keywords]

    def entries(indent: str) -> str:
        lines = []
        for group in groups:
            arguments = _config(file, group[0].fix, order, _hook(file, given, makers, group[0].fix))
            config = [f"{spelling}({', '.join(arguments)}),"]
            if len(indent + config[0]) > file.width:
                config = [f"{spelling}(", *(f"{file.step}{one}," for one in arguments), "),"]
            lines += [*file.comment(comment_for(group), indent), *config]
        return "".join(f"{indent}{line}\n" for line in lines)

    lists = [node for node in ast.walk(given) if isinstance(node, ast.List) and set(node.elts) & set(makers)]
    # Of several lists, it is not known which one applies.
    if len(lists) == 1 and not isinstance(given, ast.IfExp):
        (listed,) = lists
        indent, last = file.indent_of(listed.elts[0]), listed.elts[-1]
        next_line = file.line_start((last.end_lineno or 0) + 1)
        has_comma = file.text[file.span(last)[1] : next_line].lstrip().startswith(",")
        if indent is not None and has_comma and listed.end_lineno != last.end_lineno:
            return Splice(next_line, next_line, entries(indent))
    margin, end = file.margin_of(given), file.span(given)[1]
    if isinstance(given, (ast.List, ast.ListComp)):
        return Splice(end, end, f" + [\n{entries(margin + file.step)}{margin}]")
    needs_brackets = isinstance(given, (ast.IfExp, ast.BoolOp, ast.NamedExpr))
    operand = f"({file.text_of(given)})" if needs_brackets else file.text_of(given)
    return file.replacing(given, f"[\n{margin}{file.step}*{operand},\n{entries(margin + file.step)}{margin}]")


def _configs_given(kernel: ast.FunctionDef) -> ast.expr:
    for call in (node for node in kernel.decorator_list if isinstance(node, ast.Call)):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "configs"]
        if given := named or (call.args[:1] if "autotune" in called_name(call) else []):
            return given[0]
    raise UnpatchableError("its configs are not given in a decorator of the kernel")


def _config(file: SourceFile, fix: Fix, order: Sequence[str], hook: str | None) -> list[str]:
    """Returns the arguments of its `Config`, with the options in the `order` of the others."""
    assert fix.recipe is not None
    values = {name: fix.recipe.change.get(name, value) for name, value in fix.recipe.config.items()}
    tiles = ", ".join(
        f"{file.literal(name)}: {file.literal(value)}" for name, value in values.items() if name not in _OPTIONS
    )
    arguments = [f"{{{tiles}}}"]
    for name in dict.fromkeys((*order, *_OPTIONS)):
        if name in _OPTIONS and name in values and (name, values[name]) != ("num_ctas", 1):
            arguments.append(f"{name}={values[name]!r}")
    if hook:
        arguments.append(f"pre_hook={hook}")
    return arguments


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
