"""Describes the room that a GPU gives a kernel, and picks the configs that are worth healing where none has room."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from shmemdoctor.model import Device

HEALED_CONFIGS = 3
_TRIED_CONFIGS = 6
_QUICK_LINES = 15_000  # this much assembly compiles in about ten seconds
REAL_LIMIT = "real_max_shared_mem"
"""A card that passes for a smaller one gives its own limit under this name, among Triton's properties."""
FIRST_WITH_PINNED_BUFFERS = 90  # wgmma and bulk copies came with Hopper
WITH_TENSOR_MEMORY = range(100, 120)
_RESERVED = 1024  # from Ampere on, a multiprocessor has this much more than one block may use


class UnhealableError(Exception):
    """No binary of this kernel fits. The message can follow "because"."""


class Room(NamedTuple):
    limit: int
    """One block may use this much shared memory."""
    columns: int
    """It may use this many columns of tensor memory."""
    multiprocessors: int
    capacity: int
    """One multiprocessor has at most this much shared memory."""

    @classmethod
    def of(cls, arch: object, limit: int, multiprocessors: int, real_limit: int | None = None) -> "Room":
        """A card that passes for a smaller one has a `real_limit`, and so holds more blocks at once."""
        columns = 576 if arch == 107 else 512  # as Triton's own check has it
        return cls(limit, columns, multiprocessors, (real_limit or limit) + _RESERVED)

    def holds(self, shared: int, tensor_memory: int) -> bool:
        return shared <= self.limit and tensor_memory <= self.columns


def room_of(device: "Device") -> Room:
    return Room.of(device.arch, device.shared_memory, device.multiprocessors)


def most_registers(warps: int) -> int:
    """Returns how many registers each thread of such a block may have, on any of NVIDIA's GPUs.

    A multiprocessor has four partitions, each with 512 for a lane of its warps, which it hands out in eights.
    """
    return 512 // -(-warps // 4) // 8 * 8


class Oversized(NamedTuple):
    """Describes one of an autotuner's configs."""

    need: int
    warps: int
    tiles: str
    """Configs that agree in this and their warps would be healed to much the same binary."""


def are_enough(assemblies: Sequence[str]) -> bool:
    """Tells whether an autotuner is to choose among the heals that have this code, and get no further one.

    Huge kernels, as on a T4, take minutes each. Their size decides, since ranks would not agree on a time.
    """
    return len(assemblies) == HEALED_CONFIGS or sum(text.count("\n") for text in assemblies) > _QUICK_LINES


def most_promising(configs: Sequence[Oversized]) -> list[int]:
    """Returns the indices of the configs to heal, in order.

    Those that need the least have the least to give up. Among equals, more warps leave each thread less code, which
    compiles sooner and spills less.
    """
    first_with: dict[tuple[int, str], int] = {}
    for index, config in sorted(enumerate(configs), key=lambda pair: (pair[1].need, -pair[1].warps)):
        first_with.setdefault((config.warps, config.tiles), index)
    return list(first_with.values())[:_TRIED_CONFIGS]
