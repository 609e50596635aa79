"""Stands in for a compiled `@cute.jit` function, whose calls report its launches and run nothing."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmemdoctor.languages.cute.launch import CuteLaunch
from shmemdoctor.languages.interface import LaunchSink

_ARTIFACTS = ("__ptx__", "__cubin__", "__sass__", "__mlir__", "artifacts", "ir_module")
_LAUNCH_NOTHING = (*_ARTIFACTS, "execution_args", "function_name", "generate_execution_args", "kernel_info")


class CompiledFunction:
    def __init__(
        self,
        real: Any,
        launches: Sequence[CuteLaunch],
        sink: LaunchSink,
        on_escape: Callable[[str], None],
        arguments: Mapping[str, Any] | None,
    ) -> None:
        """`real` is None if it did not compile. `arguments` are those of a direct call of the function."""
        self._real, self._launches, self._sink = real, launches, sink
        self._on_escape, self._arguments = on_escape, arguments

    def __call__(self, *arguments: Any, **keywords: Any) -> int:
        return self._launch({f"argument {number}": value for number, value in enumerate(arguments, 1)} | keywords)

    def run_compiled_program(self, _packed: Any) -> int:
        return self._launch(self._arguments)

    def to(self, device: Any = None) -> "CompiledFunction":
        return self

    def seal_specialization(self, specialization: Any) -> None:
        if self._real is not None:
            self._real.seal_specialization(specialization)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_real"), name)
        if name not in _LAUNCH_NOTHING and vars(self).get("_real") is not None:
            self._on_escape(name)
        return value

    def _launch(self, arguments: Mapping[str, Any] | None) -> int:
        for launch in map(copy.copy, self._launches):
            launch.arguments = arguments
            self._sink.launched(launch)
        return 0  # cudaSuccess
