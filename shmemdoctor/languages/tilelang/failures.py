"""Describes a TileLang launch that has just overflowed on a real GPU, or an autotuner that has found no config."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmemdoctor.errors import ShmemdoctorError
from shmemdoctor.files.fixes import Entry
from shmemdoctor.languages.interface import Failure, Measure
from shmemdoctor.languages.tilelang import internals, tuning
from shmemdoctor.languages.tilelang.applying import current_arch, entry_for
from shmemdoctor.languages.tilelang.factories import following
from shmemdoctor.languages.tilelang.factories.calls import FactoryCall
from shmemdoctor.model import Device, Excess


class _TileLangFailure(Failure):
    language, overflow_name = "tilelang", "InternalError"

    def __init__(self, call: FactoryCall, identity: object, error: Exception) -> None:
        self._call, self.identity, self.error = call, identity, error
        self.name, self.source, self.version = call.code.co_name, call.source, internals.version()

    def device(self) -> Device:
        known = torch.cuda.get_device_properties(torch.cuda.current_device())
        limit, count = known.shared_memory_per_block_optin, known.multi_processor_count
        return Device("this GPU", current_arch(), limit, multiprocessors=count)


class LaunchFailure(_TileLangFailure):
    def __init__(self, kernel: Any, arguments: tuple[Any, ...], error: Exception) -> None:
        call = following.call_of(kernel)
        assert call is not None
        super().__init__(call, kernel, error)
        self._kernel, self._arguments = kernel, arguments
        need = re.search(rf"{internals.OVERFLOW} (\d+)", str(error))
        self.excess = Excess("shared_memory", int(need[1]) if need else 0, self.device().shared_memory)

    def replay(self, copy: Callable[[Any], Any]) -> Callable[[], object]:
        return lambda: self._call.kernel().adapter.announce()

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        """The kernel that the program holds becomes the working one."""
        if (entry := entry_for(self._call, entries, measure)) is None:
            return None
        working = self._call.changed(entry.recipe.change).kernel()
        try:
            result = working.torch_function(*self._arguments)
        except Exception as error:
            if internals.OVERFLOW in str(error):
                return None
            raise
        vars(self._kernel).update(vars(working))
        on_use(entry)
        return (result,)


class TunerFailure(_TileLangFailure):
    overflow_name, is_from_autotuner = "RuntimeError", True

    def __init__(self, tuner: Any, tune: Callable[[], Any], error: Exception) -> None:
        """`tune` runs the autotuner again."""
        made = tuning.kernels_of(tuner, tuning.configs_of(tuner))
        self._calls = [(config, call) for config, kernel in made if (call := following.call_of(kernel))]
        if not self._calls:
            raise ShmemdoctorError("its autotuner has no config that compiles from a factory that can be called again")
        super().__init__(self._calls[0][1], tuner, error)
        self._tuner, self._tune = tuner, tune

    def replay(self, copy: Callable[[Any], Any]) -> Callable[[], object]:
        def announce() -> None:
            made = [(config, call.kernel()) for config, call in self._calls]
            made[0][1].adapter.announce(made)

        return announce

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        """The autotuner is given the working kernel alone, and still checks it against the author's reference."""
        found = ((config, call, entry_for(call, entries, measure)) for config, call in self._calls)
        config, call, entry = next((one for one in found if one[2]), ({}, self._call, None))
        if entry is None:
            return None
        working = call.changed(entry.recipe.change).kernel()
        self._tuner.configs = [{name: entry.recipe.change.get(name, value) for name, value in config.items()}]
        self._tuner.jit_compile = lambda **_: working
        try:
            result = self._tune()
        except RuntimeError as error:
            raise ShmemdoctorError(f"its autotuner has refused {entry.change} too: see autotuner.log") from error
        on_use(entry)
        return (result,)
