"""Describes one launch of a CuTe DSL kernel. Its tiles are constants in the user's Python, so it has no knobs."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from shmemdoctor.analysis.space import Candidate, Kind, Space
from shmemdoctor.analysis.verdicts import excess
from shmemdoctor.languages.common import outline_of
from shmemdoctor.languages.cute import internals
from shmemdoctor.languages.cute.compilation import HealCompilation, TracedKernel
from shmemdoctor.languages.cute.modules import summary_of
from shmemdoctor.languages.cute.swapping import Traced
from shmemdoctor.languages.interface import CapturedLaunch, CaptureOptions, Compilation, Effects, LaunchSink
from shmemdoctor.model import Choice, Config, Dispatch, Excess, Launch
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import align

_DLPACK_CUDA = 2
_SOURCE = "_shmemdoctor_source"
_HOLD_NO_TENSOR = ("CUstream", "Stream", "FakeStream", "Numeric")
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DlTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class _OnGpu:
    """The DSL compiles other code for a host tensor, whose pointer is generic and not global."""

    def __init__(self, tensor: Any, place: int) -> None:
        self._tensor, self._place = tensor, place

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._place

    def __dlpack__(self, **_: Any) -> Any:
        with torch._C.DisableTorchFunction():
            capsule = self._tensor.__dlpack__()
        head = _DlTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_id = self.__dlpack_device__()
        return capsule


def import_tensor(original: Any, imported: Any, tensor: Any, *rest: Any, **options: Any) -> None:
    """Hands a tensor of the virtual GPU to the DSL, in place of the constructor behind `from_dlpack`."""
    if not isinstance(tensor, torch.Tensor):
        original(imported, tensor, *rest, **options)
        return
    place = marks.place_of(tensor)
    if place is not None:
        storage = marks.storage_of(tensor)
        if storage not in marks.exposed:
            align(storage)
            marks.exposed.add(storage)
    original(imported, tensor if place is None else _OnGpu(tensor, place), *rest, **options)
    setattr(imported, _SOURCE, tensor)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _leaves(item)
    else:
        yield getattr(value, "__dict__", {}).get(_SOURCE, value)


def _may_hide_tensor(value: Any) -> bool:
    is_plain = value is None or isinstance(value, (torch.Tensor, int, float, str, type))
    is_address = type(value).__name__ in ("Int64", "Uint64")
    return is_address or not (is_plain or any(kind.__name__ in _HOLD_NO_TENSOR for kind in type(value).__mro__))


def _driver_error() -> Exception:
    error: Exception = internals.find("cutlass.base_dsl.common:DSLCudaRuntimeError")(1, "cudaErrorInvalidValue")
    return error


class CuteLaunch(CapturedLaunch):
    """Describes a kernel that compiles. If it is too large, the driver refuses it."""

    language, compiler, overflow_name = "cute", f"CuTe DSL {internals.version()}", "DSLCudaRuntimeError"
    schedule: ClassVar[dict[str, Kind]] = {}
    shrink: ClassVar[str] = "what the kernel allocates, or the smem= of its launch,"
    traced: Traced

    def __init__(
        self, kernel: TracedKernel, compilation: Compilation, options: CaptureOptions, sink: LaunchSink
    ) -> None:
        self.name, self.configs = kernel.name, [compilation]
        self.arguments: Mapping[str, Any] | None = None  # None if they are already packed
        self._kernel, self._options, self._sink = kernel, options, sink

    def outline(self) -> Launch:
        kernel, sites = self._kernel, self._options.sites
        return replace(
            outline_of(self, kernel.site, [Config(kernel.setting)], self._options.device),
            definition=kernel.definition,
            module=kernel.module,
            dtypes=kernel.dtypes,
            caller=sites.caller() or internals.users_line(sites),
            remedy=self._remedy(),
            grid=kernel.dispatch.grid,
            version=internals.version(),
        )

    def _remedy(self) -> str | None:
        """Says what to shrink. A launch with a remedy is not searched."""
        passed = excess(self._sink.footprint(self.configs[0], "allocation"), self._options.device)
        if passed is None:
            return None
        over = passed.required - passed.available
        change = f"its block by {over} threads" if passed.resource == "threads" else f"{self.shrink} by {over} B"
        return f"reduce {change} or more, and check again. No settings are searched for in CuTe DSL"

    def space(self, usable: Sequence[int], *, below_listed: bool = False) -> Space:
        return Space([self._kernel.setting], [], usable)

    def compilation(self, candidate: Candidate) -> Compilation:
        return self.configs[candidate.base]

    def dispatch(self, candidate: Candidate) -> Dispatch:
        return self._kernel.dispatch

    def healing(self, config: int, prefer: Choice | None, *, is_broken: bool = False) -> HealCompilation | None:
        kernel = self._kernel
        return None if is_broken else HealCompilation(kernel.symbol, self.traced, kernel.threads, self._options.device)

    def overflow_error(self, excess: Excess) -> Exception:
        return _driver_error()

    def error_line(self, launch: Launch) -> str:
        return summary_of(_driver_error())

    def effects(self) -> Effects:
        """The kernel's code is not read, so it may write any tensor."""
        leaves = {name: tuple(_leaves(value)) for name, value in (self.arguments or {}).items()}
        named = {name: found[0] if len(found) == 1 else found for name, found in leaves.items()}
        may_hide = any(_may_hide_tensor(leaf) for found in leaves.values() for leaf in found)
        is_opaque = self.arguments is None or may_hide
        return Effects(self._kernel.definition, named, written=named, constants=named, follows_addresses=is_opaque)


class RefusedLaunch(CuteLaunch):
    """The compiler itself has refused the kernel."""

    overflow_name, shrink = "CompilerDiagnosticError", "what the kernel allocates"
    error: Exception
    message: str

    def overflow_error(self, excess: Excess) -> Exception:
        return self.error

    def error_line(self, launch: Launch) -> str:
        return f"{type(self.error).__name__}: {self.message}"
