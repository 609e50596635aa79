"""Works out whether the driver would refuse to launch a kernel that it has loaded.

An autotuner skips a config that does not load, but does not catch these errors, so one such config ends the program.
"""

import math
from typing import NamedTuple

from shmemdoctor.analysis.limits import blocks_per_sm, excess
from shmemdoctor.model import Cause, Device, Dispatch, Excess, Footprint

GRID_LIMITS = (2**31 - 1, 65535, 65535)
_HIP_THREADS_PER_AXIS = 2**32 - 1
_CLUSTER_LIMIT = 16  # 8 is portable, and Triton opts in to 16


class Refused(NamedTuple):
    excess: Excess
    cause: Cause
    remedy: str


def refusal_of(footprint: Footprint, dispatch: Dispatch, device: Device) -> Refused | None:
    """Returns the first error that a launch would meet, unless the kernel does not even load."""
    if footprint.shared is None or footprint.problem:
        return None
    if passed := excess(footprint, device):
        return _threads(passed) if passed.resource == "threads" and not dispatch.checks_threads else None
    blocks = math.prod(dispatch.grid) * dispatch.cluster
    if footprint.scratch and not dispatch.has_allocator:
        return Refused(
            Excess("global_scratch", footprint.scratch * max(blocks, 1), 0),
            Cause(
                "no-allocator",
                "the kernel needs scratch memory in VRAM, usually for a tensor descriptor, and no allocator is set",
            ),
            "call triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda')) "
            "before the launch, in the thread that makes it",
        )
    if blocks <= 0:  # Triton launches nothing
        return None
    if dispatch.cluster > _CLUSTER_LIMIT:
        return Refused(
            Excess("cluster", dispatch.cluster, _CLUSTER_LIMIT),
            Cause("cluster-size", f"num_ctas={dispatch.cluster} asks for a cluster of that many blocks"),
            f"use a num_ctas of at most 8, or {_CLUSTER_LIMIT} on a GPU that allows it",
        )
    return grid_refusal(dispatch, device, footprint.threads or 1) or _cooperative(footprint, dispatch, blocks, device)


def grid_refusal(dispatch: Dispatch, device: Device, threads: int) -> Refused | None:
    limits = (_HIP_THREADS_PER_AXIS // threads, *[_HIP_THREADS_PER_AXIS] * 2) if device.is_amd else GRID_LIMITS
    sizes = dispatch.grid[0] * dispatch.cluster, *dispatch.grid[1:]
    axis = next((axis for axis, limit in enumerate(limits) if sizes[axis] > limit), None)
    if axis is None:
        return None
    flat = f"count that dimension along axis 0, which may have {limits[0]}, or " if axis else ""
    return Refused(
        Excess("grid", sizes[axis], limits[axis]),
        Cause("grid-limit", f"the grid is {dispatch.grid}, and its axis {axis} may have {limits[axis]} blocks"),
        f"{flat}split the input over several launches",
    )


def is_undecided(footprint: Footprint, dispatch: Dispatch, device: Device) -> bool:
    """Tells whether a cooperative grid needs several blocks on a multiprocessor whose capacity is not known."""
    is_crowded = dispatch.is_cooperative and math.prod(dispatch.grid) * dispatch.cluster > device.multiprocessors
    return is_crowded and blocks_per_sm(footprint, device) is None


def _cooperative(footprint: Footprint, dispatch: Dispatch, blocks: int, device: Device) -> Refused | None:
    each = blocks_per_sm(footprint, device) if dispatch.is_cooperative else None
    if each is None or blocks <= (room := each * device.multiprocessors):
        return None
    holds = f"each of {device.multiprocessors} multiprocessors holds {each} of them"
    return Refused(
        Excess("cooperative_grid", blocks, room),
        Cause("cooperative-grid", f"all the blocks of a cooperative grid must run at once, and {holds}"),
        f"launch at most {room} blocks and let each loop over the work, or drop launch_cooperative_grid",
    )


def _threads(passed: Excess) -> Refused:
    return Refused(
        passed,
        Cause("unchecked-threads", "before 3.4 Triton leaves this limit to the driver, so no autotuner skips it"),
        "use fewer warps, and remove every config that has too many",
    )
