"""Loads and launches Helion's kernels on the local GPU, as the Triton kernels that they become."""

import functools
from collections.abc import Callable
from typing import Any

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.languages.triton.compat.launcher import loading
from shmemdoctor.languages.triton.loader import TritonLoader
from shmemdoctor.model import Fix


class HelionLoader(TritonLoader):
    def launcher(self, launch: Any, candidate: Candidate, fix: Fix | None) -> Callable[[], None] | None:
        call = launch.real_call(candidate)
        if fix is None and call is None:
            candidate = Candidate(0)  # the host code has made its tensors for this config, which fits if any does
            call = launch.real_call(candidate)
        return functools.partial(loading.launch, self.loadable(launch.compilation(candidate)), call) if call else None
