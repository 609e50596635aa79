"""Compares a candidate with its base config on the interpreter. This runs in a disposable process."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from shmemdoctor.analysis.search import Safety
from shmemdoctor.files.writing import write_atomically
from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.compat.launcher.layers import Call, bound_arguments, descend, grid_of, layers_of
from shmemdoctor.languages.triton.interpreter import interpret
from shmemdoctor.languages.triton.source.identity import describe_value, identity_of
from shmemdoctor.languages.triton.source.roles import roles_of
from shmemdoctor.tensors import comparison
from shmemdoctor.tensors.arguments import map_tensors, on_plain_cpu, tensors_of
from shmemdoctor.tensors.snapshot import NoDataError, TensorSnapshot

T = TypeVar("T")


@dataclass(frozen=True)
class Experiment:
    call: Call
    config: Any
    changes: dict[str, int]
    scratch: str
    seconds: float
    regrid: tuple[int, str] | None

    def conclude(self) -> Safety:
        named, function = self.call.named, layers_of(self.call.layer)[-1]
        if self.call.keywords.get("warmup") and not list(tensors_of(named.values())):
            return Safety("unknown", "is unproven: a warm-up has no tensors to run on")
        # Signed data first; where that gives NaN, the kernel may be taking a root or a logarithm.
        for positive in (False, True):
            try:
                data = TensorSnapshot(named, roles_of(function).written, positive=positive)
            except NoDataError as error:
                return Safety("unknown", f"is unproven: {error}")
            key = self._key(data, self._prepared(data, {}))
            expected = self._remembered(key, lambda: self._baseline(data))  # noqa: B023
            if isinstance(expected, str):
                return Safety("unknown", f"is unproven: with the author's own setting {expected}")
            with on_plain_cpu():
                emptiness = comparison.emptiness(data, expected)
            if not emptiness:
                key += self._key(data, self._prepared(data, self.changes)) + str(self.regrid)
                return self._remembered(key, lambda: self._judge(data, expected))  # noqa: B023
        return Safety("unknown", f"is unproven: {emptiness}, which proves nothing")

    def _prepared(self, data: TensorSnapshot, changes: dict[str, int]) -> Call:
        """The hooks run on fresh data, as they would before a launch."""
        data.reset()
        with on_plain_cpu():
            call = self.call.with_tensors(data.view)
        return descend(call, self.config, changes)

    def _baseline(self, data: TensorSnapshot) -> dict[int, Any] | str:
        try:
            return self._outputs(data, self._prepared(data, {}))
        except OutOfBoundsError as error:
            return f"it {error}"
        except InterpreterError as error:
            return str(error)

    def _outputs(self, data: TensorSnapshot, call: Call) -> dict[int, Any]:
        interpret(call, data.storages, self.seconds)
        return data.changes()

    def _judge(self, data: TensorSnapshot, expected: dict[int, Any]) -> Safety:
        call = self._prepared(data, self.changes)
        grid = grid_of(call)
        proof = self._compare(data, call, expected)
        if proof.outcome == "different" and self.regrid:
            factor, reason = self.regrid
            for axis in range(3):
                larger = tuple(size * factor if index == axis else size for index, size in enumerate(grid))
                call = self._prepared(data, self.changes)
                if (
                    self._compare(data, replace(call, keywords={**call.keywords, "grid": larger}), expected).outcome
                    == "same"
                ):
                    return Safety(
                        "different",
                        f"{reason}; with {factor} times the programs on axis {axis} the output is the same",
                        fixed_grid=True,
                    )
        return proof

    def _compare(self, data: TensorSnapshot, call: Call, expected: dict[int, Any]) -> Safety:
        try:
            actual = self._outputs(data, call)
        except OutOfBoundsError as error:
            return Safety("different", str(error))
        except InterpreterError as error:
            return Safety("unknown", f"is unproven: {error}")
        with on_plain_cpu():
            difference = comparison.difference(data, expected, actual, call.layer.src)
        return Safety("different", f"changes the result ({difference})") if difference else Safety("same")

    def _key(self, data: TensorSnapshot, call: Call) -> str:
        def outline(tensor: Any) -> str:
            return f"{data.index_of(tensor)} {tensor.dtype} {tensor.storage_offset()}"

        arguments = {name: map_tensors(value, outline) for name, value in bound_arguments(call).items()}
        return f"{identity_of(call.layer).digest} {data.digest} {grid_of(call)} {describe_value(arguments)}"

    def _remembered(self, key: str, compute: Callable[[], T]) -> T:
        """Keeps a result for this command, since candidates share the original's outputs and devices the whole test."""
        path = Path(self.scratch) / f"proof-{hashlib.sha256(key.encode(errors='replace')).hexdigest()}"
        with contextlib.suppress(FileNotFoundError):
            known: T = pickle.loads(path.read_bytes())
            return known
        value = compute()
        with contextlib.suppress(OSError):
            write_atomically(path, pickle.dumps(value))
        return value
