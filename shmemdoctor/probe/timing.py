"""Replaces a launch's estimates of speed by times on the GPU. Its settings run on copies of its tensors."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from shmemdoctor.analysis.ranking import with_recommendation, with_times
from shmemdoctor.languages.interface import Effects, Launcher
from shmemdoctor.model import Choice, Fix, Launch
from shmemdoctor.tensors.arguments import tensors_of, view_on

LauncherOf = Callable[[Fix, Callable[[Any], Any]], Launcher | None]
"""Returns what makes the launch with a fix, on tensors that are passed through the function."""
Timing = float | Literal["different"] | None
_MOST_BYTES = 4 << 30
_CACHE_BYTES = 128 << 20  # more than the L2 cache of any GPU
_ROUNDS, _MOST_MILLISECONDS = 15, 1000
_TOLERANCE, _COMPARED_AT_ONCE = 0.02, 1 << 22


class UntimedError(Exception):
    """The launch cannot be timed, for the reason in the message."""


def timed(launch: Launch, effects: Effects | None, launcher_of: LauncherOf, prefer: Choice | None) -> Launch:
    if not (launch.shortlist and launch.closest):
        return launch
    if effects is None or effects.follows_addresses:
        return replace(launch, untimed="it may write beyond its arguments, which cannot be copied")
    closest = launch.closest.setting
    fixes = sorted(launch.shortlist, key=lambda fix: fix.setting != closest)  # the others are compared with the first
    try:
        times = _time_rivals(effects, fixes, launcher_of)
    except UntimedError as error:
        return replace(launch, untimed=str(error))
    except Exception as error:  # the program can still go on with the setting that is nearest to its own
        launch = replace(launch, fastest=None, shortlist=(), untimed=f"that failed with {error!r:.200}")
        return with_recommendation(launch, prefer)
    finally:
        if can_time():
            torch.cuda.empty_cache()  # a server may size its cache by what is free
    return with_times(launch, list(zip(fixes, times, strict=True)), card_name(), prefer)


def can_time() -> bool:
    return bool(torch.cuda.is_initialized()) and not torch.cuda.is_current_stream_capturing()


def card_name() -> str:
    """Returns the real card's name, also while torch describes another."""
    return str(torch.cuda._get_device_properties(torch.cuda.current_device()).name)


def _time_rivals(effects: Effects, fixes: Sequence[Fix], launcher_of: LauncherOf) -> list[Timing]:
    """The results of the first fix are the right ones."""
    outputs = list(tensors_of(value for name, value in effects.arguments.items() if name in effects.written))
    if not outputs:
        raise UntimedError("it is not known what it writes")
    if not can_time():
        raise UntimedError("a CUDA graph is being captured")
    copies = _Copies(_affordable(list(tensors_of(effects.arguments.values())), outputs), outputs)
    try:
        with torch.no_grad():
            launchers = [launcher_of(fix, copies.of) for fix in fixes]
            if launchers[0] is None:
                raise UntimedError("it cannot be launched again")
            agrees = list(_agreements(launchers, copies))
            rivals = [one for one, same in zip(launchers, agrees, strict=True) if one and same]
            times = iter(_medians(rivals, copies.reset, outputs[0].device))
    except torch.OutOfMemoryError:
        raise UntimedError("the GPU has no room for copies of its tensors") from None
    untimed: dict[bool | None, Timing] = {None: None, False: "different"}
    return [next(times) if same else untimed[same] for same in agrees]


def _affordable(tensors: list[Any], outputs: list[Any]) -> list[Any]:
    """An input such as a server's cache may fill most of the GPU. It is then read where it is."""
    room = min(_MOST_BYTES, torch.cuda.mem_get_info()[0] // 2)
    for chosen in (tensors, outputs):
        if _bytes_in(chosen) + _bytes_in(outputs) + _CACHE_BYTES <= room:  # with the first rival's results
            return chosen
    raise UntimedError("the GPU has no room for copies of its tensors")


def _bytes_in(tensors: list[Any]) -> int:
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


class _Copies:
    """Copies a launch's tensors on the GPU. Views of one storage stay views of one storage."""

    def __init__(self, tensors: list[Any], outputs: list[Any]) -> None:
        self._wanted = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self._storages: dict[int, Any] = {}
        self.outputs = outputs

    def of(self, tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._wanted:
            return tensor
        if storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage.clone()
        return view_on(self._storages[storage.data_ptr()], tensor)

    def reset(self) -> None:
        """A kernel that accumulates, or counts in a lock, must start each time as it would the first time."""
        for output in self.outputs:
            self.of(output).untyped_storage().copy_(output.untyped_storage())


def _agreements(launchers: Sequence[Launcher | None], copies: _Copies) -> Iterator[bool | None]:
    expected: list[Any] = []
    for launcher in launchers:
        if launcher is None:
            yield None
            continue
        copies.reset()
        try:
            launcher()
        except Exception:  # its hook or its loading has failed, which says nothing of the others
            if launcher is launchers[0]:
                raise
            yield None
            continue
        results = [copies.of(output) for output in copies.outputs]
        if launcher is launchers[0]:
            expected = [result.clone() for result in results]
        yield all(map(_is_close, results, expected, copies.outputs))


def _is_close(actual: Any, expected: Any, before: Any) -> bool:
    """What neither run has written may be anything, so it does not count."""
    if not actual.is_floating_point():
        return bool(torch.equal(actual, expected))
    if actual.numel() > _COMPARED_AT_ONCE:
        axis = actual.shape.index(max(actual.shape))
        return all(map(_is_close, *(one.tensor_split(2, axis) for one in (actual, expected, before))))
    tolerance = max(_TOLERANCE, torch.finfo(actual.dtype).eps)
    actual, expected, before = (one.float().nan_to_num(1e9, 2e9, -2e9) for one in (actual, expected, before))
    differs = actual != expected
    scale = torch.where(differs | (expected != before), expected, 0)
    return bool(torch.where(differs, actual - expected, 0).norm() <= tolerance * scale.norm())


def milliseconds(launcher: Launcher) -> float:
    return _medians([launcher], lambda: None, torch.device("cuda"))[0]


def _medians(launchers: Sequence[Launcher], reset: Callable[[], None], device: torch.device) -> list[float]:
    """The rivals take turns, so that a clock that drifts treats them alike."""
    filler = torch.empty(_CACHE_BYTES, dtype=torch.int8, device=device)
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _MOST_MILLISECONDS:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in launchers]
        for launcher, (start, end) in zip(launchers, pairs, strict=True):
            reset()
            for _ in range(4):  # which empties the cache, and keeps the GPU busy while Python makes the launch
                filler.zero_()
            start.record()
            launcher()
            end.record()
        pairs[-1][1].synchronize()
        rounds.append([start.elapsed_time(end) for start, end in pairs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
