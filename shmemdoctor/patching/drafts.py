"""Drafts the edits for every launch that has a fix, kernel by kernel: in its calls, and in its decorators."""

import ast
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shmemdoctor.analysis.merging import families, needs_change, weight_of
from shmemdoctor.languages import abilities_for
from shmemdoctor.model import Edit, Fix, Launch, Patched, Run, Unpatched
from shmemdoctor.model.launch import grouped
from shmemdoctor.patching.calls import changed_call
from shmemdoctor.patching.decorators import HeuristicArguments, added_configs, changed_heuristic
from shmemdoctor.patching.gpu_query import HELPER, additions_for, own_query
from shmemdoctor.patching.guards import Answer, Branch, branches_for, limits_of, outcomes_of
from shmemdoctor.patching.launch_sites import Site
from shmemdoctor.patching.source_files import SourceFile, Splice, UnpatchableError, import_root
from shmemdoctor.patching.wording import Arguments, conditions_of, doubt_of
from shmemdoctor.store.paths import installed_root

_Locate = Callable[[str], tuple[SourceFile, int]]


class Style(NamedTuple):
    """Says how much an edit relies on that only the patched program can confirm."""

    shares_edits: bool
    uses_own_query: bool
    uses_own_variables: bool


STYLES = (Style(True, True, True), Style(False, True, True), Style(False, False, True), Style(False, False, False))
"""Where the patched program does not pass, the next is tried."""


@dataclass
class Draft:
    """Holds the edits for one kernel, which stand or fall together."""

    kernel: str
    answers: list[Answer]
    """These are all of its launches, also those that fit."""
    style: Style = STYLES[0]
    edits: dict[SourceFile, list[Splice]] = field(default_factory=dict)
    branches: list[Branch] = field(default_factory=list)
    changes: list[Patched] = field(default_factory=list)

    @property
    def failing(self) -> list[Answer]:
        return [one for one in self.answers if needs_change(one.launch)]

    def refused(self, reason: str) -> Unpatched:
        fixes = ((one.device.name, one.launch.fix or one.launch.author_fix) for one in self.failing)
        pairs = [(edit, name) for name, fix in fixes if fix for edit in fix.edits]
        edits = []
        for same in grouped(pairs, lambda pair: pair[0]):
            names = ", ".join(dict.fromkeys(name for _, name in same))
            edits.append(Edit(same[0][0].site, f"for {names}: {same[0][0].text}"))
        return Unpatched(self.kernel, reason, tuple(edits))

    def asks_in(self, file: SourceFile) -> str:
        query = own_query(file) if self.style.uses_own_query else None
        return query.name if query else HELPER

    def add(self, place: str, arguments: Arguments, branches: Sequence[Branch], splices: Sequence[Splice]) -> None:
        self.edits.setdefault(arguments.file, []).extend(splices)
        self.branches += branches
        for branch in branches:
            self.note(place, branch, branches, arguments.varies, tuple(conditions_of(branch, arguments)))
        if not self.style.uses_own_query and (query := own_query(arguments.file)):
            self.changes[-1] = replace(self.changes[-1], unused_query=query.name)

    def note(
        self,
        place: str,
        branch: Branch,
        siblings: Sequence[Branch],
        varies: Callable[[str], bool],
        conditions: tuple[str, ...] = (),
    ) -> None:
        devices = tuple(dict.fromkeys(one.device.name for one in branch.answers))
        was = {knob: branch.answers[0].fix.changed_from[knob] for knob in branch.changes}
        doubt = "; ".join(dict.fromkeys(filter(None, map(doubt_of, branch.answers))))
        outcomes = outcomes_of(branch, siblings, varies)
        change = Patched(self.kernel, place, devices, branch.changes, was, conditions, doubt, outcomes)
        self.changes.append(replace(change, adds_config=branch.changes == branch.answers[0].changes("config")))


def drafts_for(runs: Sequence[Run], root: Path, styles: Mapping[str, Style]) -> tuple[list[Draft], list[Unpatched]]:
    """Returns the drafts, and the kernels that cannot be patched. The launches' sites are relative to `root`."""
    read = functools.cache(SourceFile)

    def locate(site: str) -> tuple[SourceFile, int]:
        path, _, line = site.rpartition(":")
        return read((root / path).resolve()), int(line)

    answers = (Answer(run.device, max(family, key=weight_of)) for run in runs for family in families(run.launches))
    drafts: list[Draft] = []
    refused = []
    for own in grouped(answers, lambda one: one.launch.identity.source):
        draft = Draft(own[0].launch.kernel, own, styles.get(own[0].launch.kernel, STYLES[0]))
        try:
            if draft.failing:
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
        edited[file] = file.edited([*additions_for(file, splices), *splices])
    return edited


def _fill(draft: Draft, locate: _Locate) -> None:
    for launch in (one.launch for one in draft.failing):
        if fix := launch.survey.fix if launch.survey else launch.fix:
            _require_patchable(launch, fix)
    patched = [one for one in draft.answers if one.is_patched]
    if not patched:
        raise UnpatchableError("no safe setting fits")
    definition = patched[0].launch.definition or ":0"
    file, line = locate(definition)
    kernel = _definition_at(file, line)
    for place in dict.fromkeys(one.launch.site for one in patched if one.changes("call")):
        site = Site(*locate(place), kernel)
        own = [one for one in draft.answers if one.launch.site == place]
        branches = branches_for(own, "call", site.sight, shares=draft.style.shares_edits)
        is_plain = not draft.style.uses_own_variables
        draft.add(place, site, branches, changed_call(site, branches, draft.asks_in(site.file), is_plain=is_plain))
    passed = [knob for one in patched for knob in one.changes("call")]
    if derived := dict.fromkeys(knob for one in patched for knob in one.changes("heuristic")):
        _require_grids_follow(draft, "heuristic", file)
        views = [HeuristicArguments(file, kernel, knob, [*passed, *derived]) for knob in derived]
        branches = branches_for(draft.answers, "heuristic", views[0].sight, shares=draft.style.shares_edits)
        splices = [splice for view in views for splice in changed_heuristic(view, branches, draft.asks_in(file))]
        draft.add(definition, views[0], branches, splices)
    if tuned := [one for one in patched if one.changes("config")]:
        _require_grids_follow(draft, "config", file)
        _add_configs(draft, tuned, kernel, locate)


def _add_configs(draft: Draft, tuned: Sequence[Answer], kernel: ast.FunctionDef, locate: _Locate) -> None:
    sites = []
    places = dict.fromkeys(one.launch.site for one in draft.answers)
    for place in places:
        with contextlib.suppress(UnpatchableError):
            sites.append(Site(*locate(place), kernel))

    def varies(name: str) -> bool:
        return len(sites) != 1 or len(places) > 1 or sites[0].varies(name)

    for answer in tuned:  # the autotuner may choose a config at any launch, so it can have no limits
        unsafe = replace(answer.survey, variations=tuple(one for one in answer.survey.variations if not one.is_safe))
        for limit in limits_of(unsafe, varies):
            raise UnpatchableError(f"its new config may be wrong for another {limit.name}, and would be used there too")
    definition = tuned[0].launch.definition or ":0"
    groups = grouped(tuned, lambda one: repr(one.fix.recipe and {**one.fix.recipe.config, **one.changes("config")}))
    file, _ = locate(definition)
    draft.edits.setdefault(file, []).append(added_configs(file, kernel, groups))
    for branch in (Branch(group[0].changes("config"), tuple(group)) for group in groups):
        draft.note(definition, branch, [branch], varies)


def _require_patchable(launch: Launch, fix: Fix) -> None:
    abilities = abilities_for(launch)
    if not abilities.patches_edits:
        raise UnpatchableError(abilities.why_unpatched)
    if launch.verdict == "broken" and launch.autotuned:
        raise UnpatchableError("a config that crashes the compiler has to be taken out by hand")
    if not (fix.recipe and fix.wiring and fix.wiring.turns):
        raise UnpatchableError("it is not launched through Triton's own decorators alone")
    if not fix.holds_at_any_size:
        raise UnpatchableError("its tile is known to be safe only at the sizes that were checked")
    if not launch.survey:
        raise UnpatchableError("its edit was not measured at other sizes")
    origins = [turn.origin for turn in fix.wiring.turns]
    if fix.is_led and set(origins) != {"call"}:
        raise UnpatchableError("the host must follow its tiles, and a decorator chooses one of its knobs")
    if "config" in origins and len(launch.configs) == 1 and fix.wiring.is_in_place:
        raise UnpatchableError("it works in place, and with a second config the autotuner would run it many times")
    for turn in (turn for turn in fix.wiring.turns if turn.origin != "call" and turn.axes):
        chooser = "the autotuner chooses" if turn.origin == "config" else "a heuristic computes"
        raise UnpatchableError(f"its grid does not follow {turn.knob}, which {chooser}")


def _require_grids_follow(draft: Draft, origin: str, file: SourceFile) -> None:
    """A decorator serves every launch, also one that fits and was not examined, or that the program did not make."""
    proven: dict[str, set[str]] = {}
    for answer in (one for one in draft.answers if one.is_patched and one.fix.basis != "schedule"):
        for knob in (name for name in answer.changes(origin) if not name.startswith("num_")):
            proven.setdefault(knob, set()).add(answer.launch.site)
    launched = (node.value for node in ast.walk(file.tree) if isinstance(node, ast.Subscript))
    written = sum(getattr(node, "id", None) == draft.kernel for node in launched)
    for knob, sites in proven.items():
        for launch in (one.launch for one in draft.answers if one.launch.site not in sites):
            if len({config.setting.get(knob) for config in launch.configs}) == 1:
                raise UnpatchableError(f"its launch at {launch.site} may rely on the one value that {knob} has now")
        if origin == "heuristic" and written > len(sites):
            raise UnpatchableError(f"a launch that the program did not make may rely on the heuristic for {knob}")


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
    return repository or import_root(file)
