"""Gives the search the real compiler for one launch."""

from collections.abc import Sequence

from shmemdoctor.analysis.search import Proof
from shmemdoctor.analysis.space import Candidate, Space
from shmemdoctor.model import Footprint, Problem, Setting
from shmemdoctor.probe.compat.layers import grid_of
from shmemdoctor.probe.measuring import Keyed, Measurer
from shmemdoctor.probe.subject import Subject

_SEARCH_SECONDS = 300
_UNBOUND = Footprint(problem=Problem("error", "a heuristic or a hook refuses this setting"))


class LaunchBench:
    def __init__(self, subject: Subject, space: Space, measurer: Measurer, timeout: float) -> None:
        self._subject, self._space, self._measurer = subject, space, measurer
        self._allowance = measurer.pool.seconds_spent + min(_SEARCH_SECONDS, timeout * measurer.pool.jobs)

    def measure(self, candidates: Sequence[Candidate]) -> list[Footprint]:
        kernels = [self._kernel(candidate) for candidate in candidates]
        footprints = iter(self._measurer.measure([kernel for kernel in kernels if kernel], "allocation"))
        return [next(footprints) if kernel else _UNBOUND for kernel in kernels]

    def compile(self, candidate: Candidate) -> Footprint:
        return self._measurer.measure_one(self._subject.kernel(candidate), "binary")

    def setting(self, candidate: Candidate) -> Setting:
        nominal, constants = self._space.setting(candidate), self._subject.kernel(candidate).request.constants
        return {name: constants[name] if type(constants.get(name)) is int else value for name, value in nominal.items()}

    def prove(self, candidate: Candidate) -> Proof | None:
        tiles = [name for name, _ in self._space.tiles_changed(candidate)]
        if not tiles:
            return None
        subject = self._subject
        gridded = [name for name in tiles if name in subject.roles.gridded]
        if gridded and grid_of(subject.call(candidate)) == grid_of(subject.call(Candidate(candidate.base))):
            return Proof("different", f"the grid is fixed, and does not follow {gridded[0]}")
        return Proof("unknown")

    def out_of_time(self) -> bool:
        return self._measurer.pool.seconds_spent > self._allowance

    def _kernel(self, candidate: Candidate) -> Keyed | None:
        try:
            return None if self._subject.is_pruned(candidate) else self._subject.kernel(candidate)
        except Exception:  # raised by the user's heuristics or hooks, which never expected this setting
            return None
