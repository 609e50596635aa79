"""Reads what Triton's compiler gives: a kernel, whose binary it can also change, or an error and whose that is."""

import collections
import contextlib
import functools
import re
import sys
import traceback
from typing import TYPE_CHECKING, Any

import triton

from shmemdoctor.healing import telling
from shmemdoctor.healing.room import REAL_LIMIT, Room
from shmemdoctor.source import sites

if TYPE_CHECKING:
    from shmemdoctor.healing.remembered import Built

_KILLED = re.compile(r"error code -(1|2|3|9|15)\b")  # as Triton says that a signal from outside has ended ptxas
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


def trouble_of(kernel: Any, room: Room) -> str | None:
    """Says how a kernel passes the GPU's memory, if it does."""
    shared, columns = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", None) or 0
    if shared > room.limit:
        return telling.overflow(shared, room.limit)
    if columns > room.columns:
        return telling.overflow(columns, room.columns, "columns of tensor memory")
    return None


def refusal_of(kernel: Any, room: Room) -> Exception:
    """Returns the error that Triton raises at the load of a kernel that has such trouble."""
    shared, columns = kernel.metadata.shared, kernel.metadata.tmem_size
    excess = (shared, room.limit, "shared memory") if shared > room.limit else (columns, room.columns, "tensor memory")
    error: Exception = triton.OutOfResources(*excess)
    return error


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
    unloaded = dict.fromkeys(("module", "function", "_run", "_module_pid"))
    names = {"src": source, "hash": built.metadata["hash"], "metadata_group": {}}
    vars(kernel).update(**unloaded, **names, **fields_with(built, target, {}))
    return kernel


def is_the_programs(error: BaseException) -> bool:
    """Tells whether the program's own code has raised the error, as a signal's handler does, and so must get it."""
    paths = _paths_of(error)
    return bool(paths) and sites.is_authored(paths[-1])


def is_the_compilers(error: BaseException) -> bool:
    """Tells whether the error says something of the kernel, and so would come again."""
    is_the_machines = isinstance(error, (OSError, MemoryError)) or _KILLED.search(str(error))
    return not (is_the_machines or is_the_programs(error))


def is_the_backends(error: BaseException) -> bool:
    """Tells whether fewer stages may avoid the error: one in a backend, but none in the kernel's own code."""
    paths = _paths_of(error)
    is_in_backend = any("/backends/" in path and path.endswith("/compiler.py") for path in paths)
    is_in_kernel = any(path.endswith("/code_generator.py") for path in paths)
    return is_in_backend and not is_in_kernel and is_the_compilers(error)


def _paths_of(error: BaseException) -> list[str]:
    return [sites.path_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
