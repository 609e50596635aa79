"""Tells which known case an error is. A figure is never evidence, since many kernels need the same bytes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from shmemdoctor.known_cases.registry import Case
from shmemdoctor.logs.failures import Failure

_ORIGINS = {"triton": ("triton", "inductor", "helion"), "tilelang": ("tilelang",), "cuda": ("cuda",)}


def case_of(failure: Failure, cases: Sequence[Case]) -> Case | None:
    if failure.seen.outcome == "skipped":
        return None
    return next((case for case in cases if _is_case(failure, case)), None)


def _is_case(failure: Failure, case: Case) -> bool:
    signs, scene = case.signs, failure.seen.scene
    if failure.origin and failure.origin not in _ORIGINS[case.kind]:
        return False
    is_of_kind = scene.statement.kind in signs.kinds
    if is_of_kind and case.reported and case.reported.error and case.reported.error.lower() in scene.excerpt.lower():
        return True
    is_kernel = any(fnmatchcase((failure.kernel or "").lower(), name.lower()) for name in signs.kernels)
    is_library = bool(failure.seen.caller.folders & set(signs.libraries))
    archs = [gpu.device.arch for gpu in failure.gpus if gpu.device]
    around = " ".join([scene.nearby, failure.kernel or "", *(frame.path for frame in scene.frames), *archs]).lower()
    has_word = not signs.words or any(word in around for word in signs.words)
    return has_word and (failure.topic in signs.errors or (is_of_kind and (is_kernel or is_library)))
