"""Lets a kernel's heuristics run once for each launch, although an edit must ask them more often than that.

A heuristic may draw a seed, or count. It is only asked again where a value that it has read is another.
"""

import contextlib
import functools
import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Heuristics

from shmemdoctor.languages.triton.compat.launcher.layers import layers_of

_ABSENT = object()


class _Thread(threading.local):
    answers: list[tuple[object, dict[str, Any], Any]] | None = None
    """During a launch, this holds each heuristic that has run, what it has read, and its answer."""


_thread = _Thread()


class _Watched(UserDict[str, Any]):
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.data = arguments
        self.read: dict[str, Any] = {}

    def __contains__(self, name: Any) -> bool:
        self.read[name] = self.data.get(name, _ABSENT)
        return name in self.data

    def __getitem__(self, name: str) -> Any:
        self.read[name] = self.data.get(name, _ABSENT)
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)


def remember_answers(kernel: Any) -> bool:
    """Returns whether the kernel has any heuristics."""
    layers = [layer for layer in layers_of(kernel) if isinstance(layer, Heuristics)]
    for layer in layers:
        layer.values = {name: functools.partial(_answer, heuristic) for name, heuristic in layer.values.items()}
    return bool(layers)


@contextlib.contextmanager
def one_launch() -> Iterator[None]:
    before = _thread.answers
    _thread.answers = [] if before is None else before  # an inner layer of the kernel may have edits too
    try:
        yield
    finally:
        _thread.answers = before


def _answer(heuristic: Callable[[Any], Any], arguments: dict[str, Any]) -> Any:
    if _thread.answers is None:
        return heuristic(arguments)
    for asked, read, answer in _thread.answers:
        if asked is heuristic and all(_is_same(arguments.get(name, _ABSENT), value) for name, value in read.items()):
            return answer
    watched = _Watched(arguments)
    answer = heuristic(watched)
    _thread.answers.append((heuristic, watched.read, answer))
    return answer


def _is_same(one: Any, other: Any) -> bool:
    if type(one) in (int, bool, float, str):
        return type(one) is type(other) and one == other
    return one is other and not hasattr(one, "block_shape")  # a config's hook changes a descriptor in place
