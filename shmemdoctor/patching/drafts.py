"""Drafts the edits for every launch that has a fix, kernel by kernel."""

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shmemdoctor.analysis.answers import Answer, leaders, needs_change
from shmemdoctor.model import Device, Fix, Launch, Run, Unpatched
from shmemdoctor.patching.calls import chosen_by_gpu, helpers_for, passed_by, whom_for
from shmemdoctor.patching.configs import added_configs
from shmemdoctor.patching.files import SourceFile, Splice, UnpatchableError
from shmemdoctor.patching.sites import Site

_Locate = Callable[[str], tuple[SourceFile, int]]


@dataclass
class Draft:
    """Holds the edits for one kernel, which stand or fall together."""

    kernel: str
    answers: list[Answer] = field(default_factory=list)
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
    """The sites of the launches are relative to `root`."""
    read = functools.cache(SourceFile)

    def locate(site: str) -> tuple[SourceFile, int]:
        path, _, line = site.rpartition(":")
        return read((root / path).resolve()), int(line)

    kernels: dict[object, Draft] = {}
    for run in runs:
        for launch in leaders(run.launches):
            draft = kernels.setdefault((launch.kernel, launch.definition), Draft(launch.kernel))
            draft.answers.append(Answer(run.device, launch))
    drafts: list[Draft] = []
    refused = []
    for draft in (draft for draft in kernels.values() if draft.failing):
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
    fixed = [(one.device, fix) for one in draft.failing if (fix := _patchable_fix(one.launch))]
    if not fixed:
        raise UnpatchableError("no safe setting fits")
    file, line = locate(draft.answers[0].launch.definition or ":0")
    kernel = _definition_at(file, line)
    if configs := _new_configs(fixed):
        _require_grids_follow(draft)
        draft.edits[file] = [added_configs(file, kernel, configs)]
    for place in dict.fromkeys(one.launch.site for one in draft.failing if passed_by(one.launch.fix)):
        site = Site(*locate(place), kernel.args)
        splices, chosen = chosen_by_gpu(site, [one for one in draft.answers if one.launch.site == place])
        draft.edits.setdefault(site.file, []).extend(splices)
        draft.sites.append(site)
        draft.chosen += chosen


def _patchable_fix(launch: Launch) -> Fix | None:
    if (fix := launch.fix) is None:
        return None
    if launch.generated:
        raise UnpatchableError("torch.compile makes its launch")
    if launch.language != "triton":
        raise UnpatchableError("only Triton's own kernels are patched")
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
    return fix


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


def _new_configs(fixed: Sequence[tuple[Device, Fix]]) -> list[tuple[Fix, str]]:
    alike: dict[str, list[tuple[Device, Fix]]] = {}
    for device, fix in fixed:
        if fix.recipe and fix.changed_from.keys() - passed_by(fix).keys():
            alike.setdefault(repr({**fix.recipe.config, **fix.recipe.change}), []).append((device, fix))
    return [(group[0][1], whom_for([device for device, _ in group])) for group in alike.values()]


def _definition_at(file: SourceFile, line: int) -> ast.FunctionDef:
    for node in ast.walk(file.tree):
        if isinstance(node, ast.FunctionDef) and line in (node.lineno, *(one.lineno for one in node.decorator_list)):
            return node
    raise UnpatchableError("its definition was not found in its file")
