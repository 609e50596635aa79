"""Lets a test's checks pass on values that were never computed, so that it goes on to its other launches."""

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.branches import Check, check_here
from shmemdoctor.made_up.uses import HostRead, Use
from shmemdoctor.program.rounds import Round
from shmemdoctor.source.catching import is_caught
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.marks import EXACT, Origins
from shmemdoctor.virtual_gpu.reads import Reads

_NUMPY_ASSERTS = ("allclose", "array_equal", "almost_equal", "array_almost_equal", "array_less")


class SuiteReads(Reads):
    def __init__(self, context: Context, round_: Round) -> None:
        super().__init__(context, round_)
        self.made_up = EXACT
        """These origins lie behind the last answer that was given to a check."""

    def install(self, patches: Monkeypatches) -> None:
        super().install(patches)
        asserts = [(torch.testing, "assert_close"), (torch.testing, "assert_allclose")]
        asserts += [one for language in self._context.languages.values() for one in language.asserts]
        for home, name in (*asserts, *((np.testing, f"assert_{kind}") for kind in _NUMPY_ASSERTS)):
            if hasattr(home, name):
                self._wrap(patches, home, name, self._assert)
        for home, name in ((np, "allclose"), (np, "array_equal"), (math, "isclose")):
            self._wrap(patches, home, name, self._compare)

    def _wrap(self, patches: Monkeypatches, home: Any, name: str, instead: Callable[..., Any]) -> None:
        original = getattr(home, name)
        patches.wrap(home, name, instead)
        getattr(home, name).__module__ = original.__module__

    @property
    def _is_the_test(self) -> bool:
        """An examiner is a fork of the test, and its comparisons must be real."""
        return self._context.in_script

    def _check(self, *, sizing: bool = False) -> Check | None:
        return self.analysed(lambda: check_here(sizing=sizing), None)

    def _is_caught(self) -> bool:
        return self.analysed(is_caught, True)

    def _assert(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_the_test or self._is_caught():
            original(*args, **kwargs)

    def _compare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        check = self._check() if self.made_up and self._is_the_test else None
        return check.passes_with if check and check.passes_with is not None else original(*args, **kwargs)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        if not self._is_the_test:
            return super()._follow(frame, value, origins, how)
        check = self._check(sizing=how == "__index__")
        is_traceable = self._traced(value, origins, how) is not None
        use: Use = "shown"
        reading = HostRead(how, value)
        if not check:
            reading.excuses_asserts = not self._is_caught() and how != "__bool__"
            use = self._use(frame, reading, origins, is_traced=is_traceable)
        self.settle(use, origins, reading)
        if use == "decides" or (not check and how == "__bool__"):
            return value
        self.made_up = origins
        if isinstance(value, bool):
            known = check.passes_with if check else None
            return known if known is not None else value or how in ("allclose", "equal")
        if how in ("item", "__int__", "__float__"):
            value = type(value)(0)  # what is read for a check is mostly an error, or a count of errors
        return self._traced(value, origins, how) if is_traceable else value

    def compared(self, result: Any, origins: Origins, how: str) -> Any:
        check = self._check(sizing=not isinstance(result, bool)) if self._is_the_test else None
        if not check:
            return super().compared(result, origins, how)
        self.made_up = origins
        return check.passes_with if isinstance(result, bool) and check.passes_with is not None else result

    def _use(self, frame: FrameType, reading: HostRead, origins: Origins, *, is_traced: bool = False) -> Use:
        if reading.how in ("__repr__", "__str__", "__format__") and self._check():
            return "shown"
        return super()._use(frame, reading, origins, is_traced=is_traced)

    def size_by(self, origins: Origins) -> None:
        if self._is_the_test and self._check(sizing=True):
            self.made_up = origins
        else:
            self.decide(origins)
