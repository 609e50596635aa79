"""Describes a TileLang launch that has just overflowed on a real GPU."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shmemdoctor.files.fixes import Entry
from shmemdoctor.languages.interface import Failure, Measure
from shmemdoctor.languages.tilelang import factories, internals
from shmemdoctor.languages.tilelang.applying import Fixes, current_arch
from shmemdoctor.model import Device, Excess


class TileLangFailure(Failure):
    language, overflow_name = "tilelang", "InternalError"

    def __init__(self, kernel: Any, arguments: tuple[Any, ...], error: Exception) -> None:
        call = factories.call_of(kernel)
        assert call is not None
        self._kernel, self._call, self._arguments, self.error = kernel, call, arguments, error
        self.name, self.source, self.identity = call.code.co_name, call.source, kernel
        self.version = internals.version()
        need = re.search(rf"{internals.OVERFLOW} (\d+)", str(error))
        self.excess = Excess("shared_memory", int(need[1]) if need else 0, self.device().shared_memory)

    def device(self) -> Device:
        known = torch.cuda.get_device_properties(torch.cuda.current_device())
        limit, count = known.shared_memory_per_block_optin, known.multi_processor_count
        return Device("this GPU", current_arch(), limit, multiprocessors=count)

    def replay(self, copy: Callable[[Any], Any]) -> Callable[[], object]:
        return lambda: self._call.kernel().adapter.announce()

    def is_current(self, entry: Entry) -> bool:
        return True

    def retry(self, entries: Sequence[Entry], measure: Measure, on_use: Callable[[Entry], object]) -> tuple[Any] | None:
        """The kernel that the program holds becomes the working one."""
        call = Fixes(entries, measure, on_use, lambda _: None).rewritten(self._call)
        if call is self._call:
            return None
        working = call.kernel()
        try:
            result = working.torch_function(*self._arguments)
        except Exception as error:
            if internals.OVERFLOW in str(error):
                return None
            raise
        vars(self._kernel).update(vars(working))
        return (result,)
