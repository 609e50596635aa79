"""Runs the host function that Helion generates for one config, and catches the Triton launch that it makes."""

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shmemdoctor.languages.helion import configs
from shmemdoctor.languages.helion.compilation import HelionCompilation
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.languages.triton import capture
from shmemdoctor.languages.triton.capture import BoundConfig
from shmemdoctor.languages.triton.compat.launcher.layers import Call, grid_of
from shmemdoctor.model import Setting
from shmemdoctor.tensors.arguments import map_tensors

_ALIGNMENT = 16


class _Thread(threading.local):
    waiting: "tuple[Host, Callable[[BoundConfig], None]] | None" = None


class _Reached(BaseException):
    def __init__(self, launch: BoundConfig) -> None:
        self.launch = launch


_thread = _Thread()


@dataclass(frozen=True)
class Variant:
    """Describes the launch that one config gives for one call."""

    host: "Host"
    launch: BoundConfig
    compilation: HelionCompilation


class Host:
    def __init__(self, bound: Any, config: Any, generate: Callable[[Any, Any], Any], options: CaptureOptions) -> None:
        self.bound, self.config, self._generate, self._options = bound, config, generate, options
        self.function = generate(bound, config)
        self.code = Path(self.function.__code__.co_filename).read_text(encoding="utf-8")
        self._compilations: dict[str, HelionCompilation] = {}

    @functools.cached_property
    def setting(self) -> Setting:
        return configs.setting_of(self.bound, self.config)

    def changed(self, changes: dict[str, int]) -> "Host":
        return Host(self.bound, configs.changed(self.bound, self.config, changes), self._generate, self._options)

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any], report: Callable[[Variant], None]) -> Any:
        before, _thread.waiting = _thread.waiting, (self, lambda launch: report(self._variant(launch)))
        try:
            return self.function(*arguments, **keywords)
        finally:
            _thread.waiting = before

    def rehearse(self, arguments: tuple[Any, ...]) -> Variant:
        """Stops at the launch. The host's own code may write to its arguments, so it is given blank ones."""

        def stop(variant: Variant) -> None:
            raise _Reached(variant.launch)

        try:
            self.run(blanks(arguments), {}, stop)
        except _Reached as reached:
            return self._variant(reached.launch)
        raise RuntimeError(f"{self.bound.kernel.name} launches nothing with {self.config}")

    def _variant(self, launch: BoundConfig) -> Variant:
        if (key := launch.kernel.hash) not in self._compilations:
            request, function = launch.kernel.request, self.bound.kernel.fn
            self._compilations[key] = HelionCompilation.of_code(request, self.code, function, self._options)
        return Variant(self, launch, self._compilations[key])


def divert(run: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Wraps Triton's launcher, so that the launch of a running host is not reported as Triton's too."""
    waiting = _thread.waiting
    is_awaited = waiting is not None and function.fn.__globals__ is waiting[0].function.__globals__
    with capture.muted() if is_awaited else contextlib.nullcontext():
        kernel = run(function, *arguments, **keywords)
    if waiting and is_awaited and not keywords.get("warmup"):
        call = Call(function, arguments, keywords)
        waiting[1](BoundConfig(kernel, None, call, grid_of(call)))
    return kernel


def blanks(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns arguments that compile alike, and share no memory with these."""

    def blank(tensor: Any) -> Any:
        offset = tensor.storage_offset() % _ALIGNMENT
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        memory = torch.empty(offset + span, dtype=tensor.dtype, device=tensor.device)
        return memory.as_strided(tensor.shape, tensor.stride(), offset)

    return tuple(map_tensors(arguments, blank))
