"""Reads a kernel that Triton has compiled, and the room that its GPU gives it. It can also change its binary."""

import collections
import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import triton

from shmemdoctor.healing import telling
from shmemdoctor.healing.room import REAL_LIMIT, Room, most_registers
from shmemdoctor.model.device import MAX_THREADS_PER_BLOCK
from shmemdoctor.source import sites

if TYPE_CHECKING:
    from shmemdoctor.healing.remembered import Built

LAUNCHER = "_run" if isinstance(vars(triton.compiler.CompiledKernel).get("run"), property) else "run"
"""A loaded kernel keeps its launcher under this name."""
OutOfResources = triton.OutOfResources
_UNLOADED = dict.fromkeys(("module", "function", "_run", "_module_pid"))
_OF_A_LOAD = ("run", "n_regs", "n_spills", "n_max_threads", "is_watched")
_ROOMS: dict[Any, Room] = {}


def current_room() -> Room:
    return _room_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _room_of(device: int) -> Room:
    driver = triton.runtime.driver.active
    known = driver.utils.get_device_properties(device)
    target = driver.get_current_target()
    _ROOMS[target] = Room.of(target.arch, known["max_shared_mem"], known["multiprocessor_count"], known.get(REAL_LIMIT))
    return _ROOMS[target]


def expected_room(target: Any) -> Room | None:
    """Returns the room of a GPU that this process uses, if one has this target.

    The driver is asked only if it has started. A compile ahead of time, or in a worker, must not start it.
    """
    if target not in _ROOMS:
        cuda = sys.modules.get("torch.cuda")
        is_launching = any(path.endswith("triton/runtime/jit.py") for path in sites.paths())
        if is_launching or (cuda and cuda.is_initialized()):
            with contextlib.suppress(Exception):  # as in a fork, which cannot use its parent's CUDA
                current_room()
    return _ROOMS.get(target)


class Excess(NamedTuple):
    """Describes a limit that a kernel passes, as Triton's error does."""

    required: int
    available: int
    resource: str
    is_met_at_launch: bool = False
    """Before 3.4, Triton leaves the threads to the driver."""


def excess_of(kernel: Any, room: Room) -> Excess | None:
    """Returns the first limit that it passes. That of its threads is known only once it is loaded."""
    metadata = kernel.metadata
    shared, columns = metadata.shared, getattr(metadata, "tmem_size", None) or 0
    if shared > room.limit:
        return Excess(shared, room.limit, "shared memory")
    if columns > room.columns:
        return Excess(columns, room.columns, "tensor memory")
    if not hasattr(kernel, "n_regs") or metadata.target.backend != "cuda":
        return None
    threads = metadata.num_warps * metadata.target.warp_size
    if hasattr(kernel, "n_max_threads"):
        return Excess(threads, kernel.n_max_threads, "threads") if threads > kernel.n_max_threads else None
    is_refused = threads > MAX_THREADS_PER_BLOCK or kernel.n_regs > most_registers(metadata.num_warps)
    return Excess(threads, MAX_THREADS_PER_BLOCK, "threads", is_met_at_launch=True) if is_refused else None


def trouble_of(kernel: Any, excess: Excess) -> str:
    if excess.resource != "threads":
        unit = "B" if excess.resource == "shared memory" else "columns"
        return telling.overflow(excess.required, excess.available, f"{unit} of {excess.resource}")
    if excess.required > MAX_THREADS_PER_BLOCK:
        return telling.overflow(excess.required, MAX_THREADS_PER_BLOCK, "threads in a block")
    unit = f"registers for each of {excess.required} threads"
    return telling.overflow(kernel.n_regs, most_registers(kernel.metadata.num_warps), unit)


def name_of(source: Any) -> str:
    """Returns the name that a kernel's author has given it."""
    function = getattr(source, "fn", None)
    return str(function.__name__ if function else source.name).removeprefix("_helion_")


def as_metadata(values: dict[str, Any]) -> Any:
    return collections.namedtuple("KernelMetadata", sorted(values))(**values)


def fields_with(built: "Built", target: Any, code: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes with which a compiled kernel loads this binary. `code` holds its earlier stages."""
    metadata = as_metadata({**built.metadata, "target": target})
    backend = triton.compiler.make_backend(target)
    assembly = "ptx" if target.backend == "cuda" else "amdgcn"
    asm = type(code)({**code, assembly: built.assembly, backend.binary_ext: built.binary})
    asm.pop("sass", None)
    packed = backend.pack_metadata(metadata)
    return {"name": metadata.name, "metadata": metadata, "packed_metadata": packed, "asm": asm, "kernel": built.binary}


def new_kernel(source: Any, target: Any, built: "Built") -> Any:
    """Returns a compiled kernel as `triton.compile` would. Its constructor only reads from Triton's cache."""
    kernel = object.__new__(triton.compiler.CompiledKernel)
    names = {"src": source, "hash": built.metadata["hash"], "metadata_group": {}}
    vars(kernel).update(**_UNLOADED, **names, **fields_with(built, target, {}))
    return kernel


def unloaded_copy(kernel: Any) -> Any:
    twin = object.__new__(type(kernel))
    vars(twin).update({name: value for name, value in vars(kernel).items() if name not in _OF_A_LOAD}, **_UNLOADED)
    return twin
