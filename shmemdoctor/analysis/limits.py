"""Sets a footprint against a device's limits, in the order in which Triton checks them at load."""

from shmemdoctor.model import Device, Excess, Footprint

MAX_THREADS_PER_BLOCK = 1024
# NVIDIA hands out registers per warp in units of 256, from four equal partitions of the SM's file.
_REGISTER_UNIT = 256
_PARTITIONS = 4


def excess(footprint: Footprint, device: Device) -> Excess | None:
    """Returns the first limit that is passed. A need equal to the limit fits."""
    if footprint.shared is not None and footprint.shared > device.shared_memory:
        return Excess("shared_memory", footprint.shared, device.shared_memory)
    if footprint.tensor_memory and footprint.tensor_memory > device.tensor_memory_columns:
        return Excess("tensor_memory", footprint.tensor_memory, device.tensor_memory_columns)
    allowed = max_threads(footprint.registers, device)
    if footprint.threads is not None and footprint.threads > allowed:
        return Excess("threads", footprint.threads, allowed)
    return None


def fits(footprint: Footprint, device: Device) -> bool:
    return footprint.problem is None and footprint.shared is not None and excess(footprint, device) is None


def max_threads(registers: int | None, device: Device) -> int:
    """Returns the largest block that can launch with this many registers a thread."""
    warps = _warps_by_registers(registers, device)
    return MAX_THREADS_PER_BLOCK if warps is None else min(MAX_THREADS_PER_BLOCK, warps * device.warp_size)


def registers_of_block(registers: int, threads: int, device: Device) -> int:
    warps = _round_up(-(-threads // device.warp_size), _PARTITIONS)
    return warps * _round_up(registers * device.warp_size, _REGISTER_UNIT)


def blocks_per_sm(footprint: Footprint, device: Device) -> int | None:
    """Returns how many blocks one SM holds at once, or None where a limit or a figure is unknown."""
    warps_by_registers = _warps_by_registers(footprint.registers, device)
    if not (
        warps_by_registers
        and footprint.threads
        and footprint.shared is not None
        and device.shared_per_multiprocessor
        and device.threads_per_multiprocessor
        and device.blocks_per_multiprocessor
    ):
        return None
    warps = -(-footprint.threads // device.warp_size)
    shared = _round_up(footprint.shared + device.reserved_per_block, 128 if device.capability >= (8, 0) else 256)
    return min(
        device.blocks_per_multiprocessor,
        device.threads_per_multiprocessor // device.warp_size // warps,
        warps_by_registers // warps,
        device.shared_per_multiprocessor // max(shared, 1),
    )


def _warps_by_registers(registers: int | None, device: Device) -> int | None:
    if not registers or device.is_amd or not device.registers_per_multiprocessor:
        return None
    per_warp = _round_up(registers * device.warp_size, _REGISTER_UNIT)
    return device.registers_per_multiprocessor // _PARTITIONS // per_warp * _PARTITIONS


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
