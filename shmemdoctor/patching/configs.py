"""Adds working configs to a kernel's autotuner, each beside the config that it starts from."""

import ast
from collections.abc import Sequence
from typing import Any

from shmemdoctor.model import Fix, Setting
from shmemdoctor.patching.files import SourceFile, Splice, UnpatchableError

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


def added_configs(file: SourceFile, kernel: ast.FunctionDef, fixes: Sequence[tuple[Fix, str]]) -> Splice:
    """Each fix comes with a comment that says whom it is for."""
    given = _configs_given(kernel)
    makers = [node for node in ast.walk(given) if isinstance(node, ast.Call) and _name_of(node.func) == "Config"]
    spelling = file.text_of(makers[0].func) if makers else "triton.Config"
    added = [(_config(fix, spelling, _hook(file, given, makers, fix)), comment) for fix, comment in fixes]
    lists = (node for node in ast.walk(given) if isinstance(node, ast.List) and set(node.elts) & set(makers))
    # Of several lists, it is not known which one applies.
    listed = found[0] if len(found := list(lists)) == 1 and not isinstance(given, ast.IfExp) else None
    if listed and (indent := file.indent_of(listed.elts[0])) is not None:
        end = file.span(listed.elts[-1])[1]
        rest = file.text[end : file.line_start((listed.elts[-1].end_lineno or 0) + 1)]
        if rest.lstrip().startswith(",") and (listed.end_lineno or 0) > (listed.elts[-1].end_lineno or 0):
            lines = "".join(f"{indent}# {comment}\n{indent}{config},\n" for config, comment in added)
            return Splice(end + len(rest), end + len(rest), lines)
    configs = ", ".join(config for config, _ in added)
    if listed:
        end = file.span(listed.elts[-1])[1]
        if ")" not in file.text[end : file.span(listed)[1]].partition("#")[0]:
            return Splice(end, end, f", {configs}")
    return file.replacing(given, f"[*{_as_operand(file, given)}, {configs}]")


def _configs_given(kernel: ast.FunctionDef) -> ast.expr:
    for call in (node for node in kernel.decorator_list if isinstance(node, ast.Call)):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "configs"]
        if given := named or (call.args[:1] if "autotune" in _name_of(call.func) else []):
            return given[0]
    raise UnpatchableError("its configs are not given in a decorator of the kernel")


def _config(fix: Fix, spelling: str, hook: str | None) -> str:
    assert fix.recipe is not None
    values = {name: fix.recipe.change.get(name, value) for name, value in fix.recipe.config.items()}
    tiles = ", ".join(f'"{name}": {value!r}' for name, value in values.items() if name not in _OPTIONS)
    options = [
        f"{name}={values[name]!r}" for name in _OPTIONS if name in values and (name, values[name]) != ("num_ctas", 1)
    ]
    return f"{spelling}({', '.join([f'{{{tiles}}}', *options, *([f'pre_hook={hook}'] if hook else [])])})"


def _hook(file: SourceFile, given: ast.expr, makers: Sequence[ast.Call], fix: Fix) -> str | None:
    """Returns the source of the hook that the fix's own config has."""
    assert fix.recipe is not None and fix.wiring is not None
    if (name := fix.wiring.pre_hook) is None:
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


def _as_operand(file: SourceFile, node: ast.expr) -> str:
    needs_brackets = isinstance(node, (ast.IfExp, ast.BoolOp, ast.NamedExpr))
    return f"({file.text_of(node)})" if needs_brackets else file.text_of(node)


def _name_of(function: ast.expr) -> str:
    return str(getattr(function, "attr", getattr(function, "id", "")))
