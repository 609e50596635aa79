"""Changes a launch's tiles where the host sets them, so that what it derives from them changes too.

A tile that the kernel's code rules out by itself may be fine together with its followers, as BLOCK_M is with
`BLOCK_Q = BLOCK_M // group`. The reading cannot show that, so it stays a doubt, and the test decides what it can.
"""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from shmemdoctor.analysis.space import Candidate, Knob, Space
from shmemdoctor.languages import common
from shmemdoctor.languages.triton.followers import GRID, Followers
from shmemdoctor.languages.triton.launch import TritonLaunch, is_size_of_data
from shmemdoctor.languages.triton.launcher_shims import Call, OtherLaunchError, descend, grid_follows
from shmemdoctor.languages.triton.tiles.reading import Objection, SourceLine
from shmemdoctor.languages.triton.tiles.retiling import Retiling, TileChange
from shmemdoctor.model import Edit, Fix, Launch, Safety

_UNREAD = Objection("unknown", "what the host derives", SourceLine("", 0, ""))


class WrittenLaunch(TritonLaunch):
    """A launch that a person has written, and no code generator."""

    def led_by_host(self) -> "LedLaunch | None":
        return LedLaunch(self) if self.intercepted.call and self.is_replayable else None


class LedLaunch(TritonLaunch):
    def __init__(self, plain: WrittenLaunch) -> None:
        super().__init__(plain.intercepted, plain._options)
        assert plain.intercepted.call is not None
        self._plain, self._call = plain, plain.intercepted.call
        self._followers = functools.cache(self._find_followers)
        found = {name: self._objection_to(name) for name in self.integer_constexprs(set(self._call.named))}
        self._objections = {name: objection for name, objection in found.items() if objection}
        self.leads = tuple(self._objections)

    def _objection_to(self, name: str) -> Objection | None:
        """Returns what speaks against a constexpr alone, if the host chooses it and its followers may mend that."""
        followers, value = self._followers((name,)), self._call.named[name]
        if value % 2 or not (followers and followers.formulas and self.roles.shapes & {name, *followers.arguments}):
            return None
        if is_size_of_data(name, self._call.named) and not followers.where_set[name]:
            return None
        halved = self._plain._retiling(Candidate(0, ((name, value // 2),)))
        _, objection = next(iter(halved.objections), (name, None))
        if objection is None or halved.is_beyond_mending or not (followers.arguments or objection.kind == "unknown"):
            return None
        # A width that nothing steps over is only enough by luck, as for a head that is padded more than it needs.
        reached = self._plain.call(Candidate(0))
        moves_grid = GRID in followers.formulas or any(grid_follows(reached, one) for one in followers.arguments)
        return objection if moves_grid or objection.kind != "extent" else None

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        plain, named = self._plain.space(usable, below_listed=below_listed), self._call.named
        knobs = dict(plain.knobs)
        for name in self.leads:
            least = common.MIN_TILE if name in self.roles.shapes else 1
            knobs[name] = Knob(name, "tile", common.halvings({named[name]}, least), name in self._options.tune)
        following = {name for lead in self.leads for name in self._arguments_after((lead,))} - {*self.leads}
        bases = [{**base, **{name: named[name] for name in self.leads}} for base in plain.bases]
        return Space(bases, list(knobs.values()), usable).without(following)

    def call(self, candidate: Candidate) -> Call:
        changes, turned = dict(candidate.changes), self._turned(candidate)
        if turned:
            followers = self._followers(turned)
            if followers is None:
                raise OtherLaunchError
            changes |= followers.values({name: changes[name] for name in turned})
        return descend(self._call, self.intercepted.configs[candidate.base].config, changes)

    def structure(self, candidate: Candidate) -> Safety:
        leads = [change for change in candidate.changes if self._arguments_after(self._leads_among([change]))]
        rest = self._plain.structure(Candidate(candidate.base, tuple(sorted({*candidate.changes} - {*leads}))))
        if not leads or rest.is_refuted or rest.kind == "unknown":
            return rest
        reasons = (self._doubt(name) for name, _ in leads)
        return Safety("doubtful", "; ".join([*reasons, *filter(None, [rest.reason])]), (*dict(leads), *rest.knobs))

    def _doubt(self, name: str) -> str:
        objection = self._objections[name]
        where = f"line {objection.place.line} of {os.path.basename(objection.place.file)}"
        return f"{name} is no tile by itself ({where}), so nothing but {self._listed((name,))} may depend on it"

    def describe(self, candidate: Candidate, fix: Fix, launch: Launch) -> Fix:
        turned, before, after = self._turned(candidate), self._call.named, self.call(candidate).named
        followers = self._followers(turned) if turned else None
        if followers is None:
            return super().describe(candidate, fix, launch)
        moved = [name for name in self.integer_constexprs({*followers.arguments}) if before[name] != after[name]]
        setting = {**fix.setting, **{name: after[name] for name in moved}}
        was = {**{name: before[name] for name in (*turned, *moved)}, **fix.changed_from}
        fix = super().describe(candidate, replace(fix, setting=setting, changed_from=was), launch)
        assert fix.recipe is not None
        recipe = replace(fix.recipe, tested=self.overlaps(), leads=turned, followers=tuple(sorted(followers.formulas)))
        return replace(fix, recipe=recipe, edits=tuple(self._edits(candidate, followers, launch)))

    def _edits(self, candidate: Candidate, followers: Followers, launch: Launch) -> Iterator[Edit]:
        for name, value in candidate.changes:
            place = followers.where_set.get(name)
            site = self._options.sites.show(*place) if place else launch.site
            if name not in self.leads:
                yield Edit(launch.site, f"set {name} to {value}")
            else:
                where = "" if place else " where the host chooses it"
                yield Edit(site, f"set {name} to {value}{where}, so that {self._listed((name,))} can follow")

    def _retiling(self, candidate: Candidate) -> Retiling:
        turned = self._turned(candidate)
        return Retiling(tuple(TileChange(name, _UNREAD) for name in turned)) if turned else super()._retiling(candidate)

    def _turned(self, candidate: Candidate) -> tuple[str, ...]:
        """With a lead, the grid is the host's, and so must follow the other tiles too."""
        constexprs = self.integer_constexprs(dict(candidate.changes).keys() & self._call.named.keys())
        return tuple(constexprs) if self._leads_among(candidate.changes) else ()

    def _leads_among(self, changes: Iterable[tuple[str, Any]]) -> tuple[str, ...]:
        return tuple(name for name, _ in changes if name in self.leads)

    def _arguments_after(self, leads: tuple[str, ...]) -> list[str]:
        followers = self._followers(leads) if leads else None
        return followers.arguments if followers else []

    def _listed(self, leads: tuple[str, ...]) -> str:
        followers = self._followers(leads)
        names = [*self._arguments_after(leads), *(["the grid"] if followers and GRID in followers.formulas else [])]
        return " and ".join(names)

    def _find_followers(self, leads: tuple[str, ...]) -> Followers | None:
        return Followers.of(self._call, self._plain.call(Candidate(0)), leads)
