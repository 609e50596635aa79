"""Drafts the edits for every launch that has a fix, kernel by kernel: new autotune configs, and changed calls."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shmemdoctor.analysis.merging import families, needs_change, weight_of
from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Device, Fix, Launch, Run, Setting, Unpatched
from shmemdoctor.model.footprint import LAUNCH_OPTIONS
from shmemdoctor.model.launch import grouped
from shmemdoctor.patching.dispatch import Answer, chosen_by_gpu, helpers_for, passed_by, whom_for
from shmemdoctor.patching.source_files import Site, SourceFile, Splice, UnpatchableError
from shmemdoctor.source.syntax import called_name
from shmemdoctor.store.paths import installed_root

_OPTIONS = (*LAUNCH_OPTIONS, "ir_override")
_Locate = Callable[[str], tuple[SourceFile, int]]


@dataclass
class Draft:
    """Holds the edits for one kernel, which stand or fall together."""

    kernel: str
    answers: list[Answer]
    """These are all of its launches, also those that fit."""
    edits: dict[SourceFile, list[Splice]] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)
    chosen: list[Answer] = field(default_factory=list)
    """The patched calls are meant to give these answers."""

    @property
    def failing(self) -> list[Answer]:
        return [one for one in self.answers if needs_change(one.launch)]

    def refused(self, reason: str) -> Unpatched:
        fixes = (one.launch.fix or one.launch.author_fix for one in self.failing)
        return Unpatched(self.kernel, reason, tuple(dict.fromkeys(edit for fix in fixes if fix for edit in fix.edits)))


def drafts_for(runs: Sequence[Run], root: Path) -> tuple[list[Draft], list[Unpatched]]:
    """Returns the drafts, and the kernels that cannot be patched. The launches' sites are relative to `root`."""
    read = functools.cache(SourceFile)

    def locate(site: str) -> tuple[SourceFile, int]:
        path, _, line = site.rpartition(":")
        return read((root / path).resolve()), int(line)

    answers = (Answer(run.device, max(family, key=weight_of)) for run in runs for family in families(run.launches))
    kernels = [Draft(own[0].launch.kernel, own) for own in grouped(answers, lambda one: one.launch.identity.source)]
    drafts: list[Draft] = []
    refused = []
    for draft in (draft for draft in kernels if draft.failing):
        try:
            _fill(draft, locate)
            edited_files([*drafts, draft])
            drafts.append(draft)
        except UnpatchableError as error:
            refused.append(draft.refused(str(error)))
    return drafts, refused


def edited_files(drafts: Sequence[Draft]) -> dict[SourceFile, bytes]:
    edited = {}
    for file in dict.fromkeys(file for draft in drafts for file in draft.edits):
        splices = [splice for draft in drafts for splice in draft.edits.get(file, ())]
        sites = [site for draft in drafts for site in draft.sites if site.file is file]
        edited[file] = file.edited([*helpers_for(file, sites, splices), *splices])
    return edited


def _fill(draft: Draft, locate: _Locate) -> None:
    fixed = [(one, one.launch.fix) for one in draft.failing if one.launch.fix]
    for answer, fix in fixed:
        _require_patchable(answer.launch, fix)
    if not fixed:
        raise UnpatchableError("no safe setting fits")
    file, line = locate(draft.answers[0].launch.definition or ":0")
    kernel = _definition_at(file, line)
    if configs := _new_configs(fixed):
        _require_grids_follow(draft)
        draft.edits[file] = [_added_configs(file, kernel, configs)]
    for place in dict.fromkeys(one.launch.site for one in draft.failing if passed_by(one.launch.fix)):
        site = Site(*locate(place), kernel.args)
        splices, chosen = chosen_by_gpu(site, [one for one in draft.answers if one.launch.site == place])
        draft.edits.setdefault(site.file, []).extend(splices)
        draft.sites.append(site)
        draft.chosen += chosen


def _require_patchable(launch: Launch, fix: Fix) -> None:
    abilities = abilities_for(launch)
    if not abilities.patches_edits:
        raise UnpatchableError(abilities.why_unpatched)
    if launch.verdict == "broken" and launch.autotuned:
        raise UnpatchableError("a config that crashes the compiler has to be taken out by hand")
    if not (fix.recipe and fix.wiring and fix.wiring.turns):
        raise UnpatchableError("it is not launched through Triton's own decorators alone")
    if fix.recipe.reach != "kernel":
        raise UnpatchableError("its tile is known to be safe only at the sizes that were checked")
    if launch.autotuned and len(launch.configs) == 1 and fix.wiring.is_in_place:
        raise UnpatchableError("it works in place, and with a second config the autotuner would run it many times")
    for turn in fix.wiring.turns:
        if turn.origin == "heuristic":
            raise UnpatchableError(f"a heuristic computes {turn.knob}")
        if turn.origin == "config" and turn.axes:
            raise UnpatchableError(f"its grid does not follow {turn.knob}, which the autotuner chooses")


def _require_grids_follow(draft: Draft) -> None:
    """The autotuner may choose a new config at any launch, also at one that fits and was not examined."""
    proven: dict[str, set[str]] = {}
    for launch in (one.launch for one in draft.failing):
        tiles = launch.fix.changed_from if launch.fix and launch.fix.basis != "schedule" else ()
        for knob in (name for name in tiles if not name.startswith("num_")):
            proven.setdefault(knob, set()).add(launch.site)
    for knob, sites in proven.items():
        for launch in (one.launch for one in draft.answers if one.launch.site not in sites):
            if len({config.setting.get(knob) for config in launch.configs}) == 1:
                raise UnpatchableError(f"its launch at {launch.site} may rely on the one value that {knob} has now")


def _new_configs(fixed: Sequence[tuple[Answer, Fix]]) -> list[tuple[Fix, str]]:
    alike: dict[str, list[tuple[Device, Fix]]] = {}
    for answer, fix in fixed:
        if fix.recipe and fix.changed_from.keys() - passed_by(fix).keys():
            alike.setdefault(repr({**fix.recipe.config, **fix.recipe.change}), []).append((answer.device, fix))
    return [(group[0][1], whom_for([device for device, _ in group])) for group in alike.values()]


def _added_configs(file: SourceFile, kernel: ast.FunctionDef, fixes: Sequence[tuple[Fix, str]]) -> Splice:
    """Adds configs to the autotuner of a kernel. Each fix comes with a comment that says whom it is for."""
    given = _configs_given(kernel)
    makers = [node for node in ast.walk(given) if isinstance(node, ast.Call) and called_name(node) == "Config"]
    spelling = file.text_of(makers[0].func) if makers else "triton.Config"
    added = [(_config(fix, spelling, _hook(file, given, makers, fix)), comment) for fix, comment in fixes]
    lists = [node for node in ast.walk(given) if isinstance(node, ast.List) and set(node.elts) & set(makers)]
    configs = ", ".join(config for config, _ in added)
    # Of several lists, it is not known which one applies.
    if len(lists) == 1 and not isinstance(given, ast.IfExp):
        (listed,) = lists
        indent, end = file.indent_of(listed.elts[0]), file.span(listed.elts[-1])[1]
        last_line = listed.elts[-1].end_lineno or 0
        next_line = file.line_start(last_line + 1)
        has_comma = file.text[end:next_line].lstrip().startswith(",")
        if indent is not None and has_comma and (listed.end_lineno or 0) > last_line:
            lines = "".join(f"{indent}# {comment}\n{indent}{config},\n" for config, comment in added)
            return Splice(next_line, next_line, lines)
        if ")" not in file.text[end : file.span(listed)[1]].partition("#")[0]:
            return Splice(end, end, f", {configs}")
    needs_brackets = isinstance(given, (ast.IfExp, ast.BoolOp, ast.NamedExpr))
    operand = f"({file.text_of(given)})" if needs_brackets else file.text_of(given)
    return file.replacing(given, f"[*{operand}, {configs}]")


def _configs_given(kernel: ast.FunctionDef) -> ast.expr:
    for call in (node for node in kernel.decorator_list if isinstance(node, ast.Call)):
        named = [keyword.value for keyword in call.keywords if keyword.arg == "configs"]
        if given := named or (call.args[:1] if "autotune" in called_name(call) else []):
            return given[0]
    raise UnpatchableError("its configs are not given in a decorator of the kernel")


def _config(fix: Fix, spelling: str, hook: str | None) -> str:
    assert fix.recipe is not None
    values = {name: fix.recipe.change.get(name, value) for name, value in fix.recipe.config.items()}
    tiles = ", ".join(f'"{name}": {value!r}' for name, value in values.items() if name not in _OPTIONS)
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


def _definition_at(file: SourceFile, line: int) -> ast.FunctionDef:
    for node in ast.walk(file.tree):
        if isinstance(node, ast.FunctionDef) and line in (node.lineno, *(one.lineno for one in node.decorator_list)):
            return node
    raise UnpatchableError("its definition was not found in its file")


def root_of(file: Path, working: Path) -> Path:
    """Returns the folder in which a patch of the file is applied, since `git apply` takes no path out of it.

    An installed library's files are named as in its own repository, so that the patch serves there too.
    """
    installed = installed_root(file)
    if installed or file.is_relative_to(working):
        return installed or working
    repository = next((one for one in file.parents if (one / ".git").exists()), None)
    return repository or next(one for one in file.parents if not (one / "__init__.py").exists())
