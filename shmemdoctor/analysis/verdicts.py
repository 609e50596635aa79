"""Works out what a user would meet at a launch in any language, given the footprint of each config.

A kernel meets some limits as it is loaded, and Triton's autotuner skips a config that passes one of those. It meets
the others when the driver launches it, and there one such config ends the program. `LIMITS` has a row for each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shmemdoctor.model import (
    Cause,
    Config,
    Coverage,
    Device,
    Dispatch,
    Excess,
    Footprint,
    Launch,
    Notice,
    Problem,
    Resource,
    RunVerdict,
)
from shmemdoctor.model.device import GRID_LIMITS, HIP_BLOCKS_ON_OTHER_AXES, MAX_THREADS_PER_BLOCK, WITHOUT_OPT_IN
from shmemdoctor.model.dtypes import missing_dtype
from shmemdoctor.model.footprint import round_up

# NVIDIA hands out registers per warp in units of 256, from four equal partitions of the SM's file.
_REGISTER_UNIT = 256
_PARTITIONS = 4
BLOCK_DEPTH = 64
_HIP_THREADS_ON_FIRST_AXIS = 2**32 - 1

NO_BINARY = Problem("fault", "no config was compiled to a binary")
_NOT_MEASURED = Problem("fault", "not every config was measured")
_UNKNOWN_CAPACITY = Problem("fault", "how many blocks of this cooperative grid the GPU holds at once is not known")
_ONE_CONFIG = Cause("one-config", "other configs would launch, but the autotuner does not catch this error")


class DriverRefusal(NamedTuple):
    excess: Excess
    cause: Cause
    remedy: str


@dataclass(frozen=True)
class Limit:
    """Describes a resource of which a launch can need too much: how that is found, and how a report says it."""

    summary: str
    """SARIF has this sentence as its rule."""
    unit: str = "B"
    phrase: str = ""
    """These words follow the amount that is needed."""
    driver_error: str | None = None
    """The launch ends in this error, where the driver refuses it."""
    at_load: Callable[[Footprint, Device], Excess | None] | None = None
    at_launch: Callable[[Footprint, Dispatch, Device], DriverRefusal | None] | None = None
    holds_for_empty_grid: bool = False


def excess(footprint: Footprint, device: Device) -> Excess | None:
    """Returns the first limit that is passed at load. A need equal to the limit fits."""
    found = (limit.at_load(footprint, device) for limit in LIMITS.values() if limit.at_load)
    return next(filter(None, found), None)


def _over(resource: Resource, required: int | None, available: int) -> Excess | None:
    return Excess(resource, required, available) if required is not None and required > available else None


def _shared_memory(footprint: Footprint, device: Device) -> Excess | None:
    static = _over("shared_memory", footprint.static_shared, _static_limit(footprint, device))
    return static or _over("shared_memory", footprint.shared, _shared_limit(footprint, device))


def _tensor_memory(footprint: Footprint, device: Device) -> Excess | None:
    return _over("tensor_memory", footprint.tensor_memory, device.tensor_memory_columns)


def _threads(footprint: Footprint, device: Device) -> Excess | None:
    return _over("threads", footprint.threads, max_threads(footprint.registers, device))


def fits(footprint: Footprint, device: Device) -> bool:
    return footprint.problem is None and footprint.shared is not None and excess(footprint, device) is None


def _static_limit(footprint: Footprint, device: Device) -> int:
    if device.is_amd:
        return device.shared_memory
    raised = device.static_shared_specific_target if footprint.is_specific_target else None
    return raised or device.static_shared


def _shared_limit(footprint: Footprint, device: Device) -> int:
    modes = {"default": WITHOUT_OPT_IN, "opt_in": device.opt_in_shared, "oversized": device.shared_memory}
    return min(modes[footprint.shared_mode], device.shared_memory)


def why_less_shared(footprint: Footprint, device: Device) -> Cause | None:
    """Explains an overflow of a limit that is below the GPU's own."""
    passed = excess(footprint, device)
    if not passed or passed.resource != "shared_memory" or passed.available >= device.shared_memory:
        return None
    if footprint.static_shared > _static_limit(footprint, device):
        return Cause("static-limit", f"arrays of a fixed size may take {passed.available} B, whatever the GPU has")
    if footprint.shared_mode == "default":
        return Cause("no-opt-in", "a launch gets more than 48 KiB only after cuFuncSetAttribute asks for it")
    return Cause("not-oversized", f"only the oversized mode gives {device.shared_memory} B, and it is not asked for")


def max_threads(registers: int | None, device: Device) -> int:
    """Returns the largest block that can launch with this many registers a thread."""
    warps = _warps_by_registers(registers, device)
    return MAX_THREADS_PER_BLOCK if warps is None else min(MAX_THREADS_PER_BLOCK, warps * device.warp_size)


def registers_of_block(registers: int, threads: int, device: Device) -> int:
    warps = round_up(-(-threads // device.warp_size), _PARTITIONS)
    return warps * round_up(registers * device.warp_size, _REGISTER_UNIT)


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
    shared = round_up(footprint.shared + device.reserved_per_block, 128 if device.capability >= (8, 0) else 256)
    return min(
        device.blocks_per_multiprocessor,
        device.threads_per_multiprocessor // device.warp_size // warps,
        warps_by_registers // warps,
        device.shared_per_multiprocessor // max(shared, 1),
    )


def _warps_by_registers(registers: int | None, device: Device) -> int | None:
    if not registers or device.is_amd or not device.registers_per_multiprocessor:
        return None
    per_warp = round_up(registers * device.warp_size, _REGISTER_UNIT)
    return device.registers_per_multiprocessor // _PARTITIONS // per_warp * _PARTITIONS


def refusal_of(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    """Returns the first error that a launch would meet, unless the kernel does not even load."""
    if footprint.shared is None or footprint.problem:
        return None
    passed = excess(footprint, device)
    if passed is None:
        return _first_refusal(footprint, dispatch, device)
    if passed.resource != "threads" or dispatch.checks_threads:
        return None
    return DriverRefusal(
        passed,
        Cause("unchecked-threads", "before 3.4 Triton leaves this limit to the driver, so no autotuner skips it"),
        "use fewer warps, and remove every config that has too many",
    )


def shape_refusal(dispatch: Dispatch, device: Device, threads: int = MAX_THREADS_PER_BLOCK) -> DriverRefusal | None:
    """Returns the first error that the shapes of the block, the cluster and the grid alone would meet.

    Until a kernel is measured, its block is taken to be the largest.
    """
    return _first_refusal(Footprint(threads=threads), dispatch, device)


def _first_refusal(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    limits = (limit for limit in LIMITS.values() if math.prod(dispatch.grid) > 0 or limit.holds_for_empty_grid)
    found = (limit.at_launch(footprint, dispatch, device) for limit in limits if limit.at_launch)
    return next(filter(None, found), None)


def _unchecked_limits(footprint: Footprint, dispatch: Dispatch, device: Device) -> tuple[Resource, ...]:
    """Returns the limits for which the language has given no figure."""
    is_missing: dict[Resource, bool] = {
        "threads": footprint.threads is None,
        "registers": footprint.is_conclusive and footprint.registers is None,
        "tensor_memory": footprint.tensor_memory is None and device.tensor_memory_columns > 0,
    }
    return (*(resource for resource, missing in is_missing.items() if missing), *dispatch.unknown)


def _scratch(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    if not footprint.scratch or dispatch.has_allocator:
        return None
    return DriverRefusal(
        Excess("global_scratch", footprint.scratch * max(math.prod(dispatch.grid), 1), 0),
        Cause(
            "no-allocator",
            "the kernel needs scratch memory in VRAM, usually for a tensor descriptor, and no allocator is set",
        ),
        "call triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda')) "
        "before the launch, in the thread that makes it",
    )


def _block(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    if dispatch.block_depth <= BLOCK_DEPTH:
        return None
    return DriverRefusal(
        Excess("threads", dispatch.block_depth, BLOCK_DEPTH),
        Cause("block-depth", f"axis 2 of a block may have {BLOCK_DEPTH} threads"),
        "count those threads along axis 0 or 1",
    )


def _cluster(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    size = math.prod(dispatch.cluster)
    if size > device.cluster_blocks:
        smaller = f"a cluster of at most {device.cluster_blocks} blocks" if device.cluster_blocks > 1 else "no cluster"
        return DriverRefusal(
            Excess("cluster", size, device.cluster_blocks),
            Cause("cluster-size", f"it asks for a cluster of {size} blocks"),
            f"use {smaller} on this GPU. In Triton, that is num_ctas",
        )
    if "grid" in dispatch.unknown:
        return None
    for blocks, width in zip(dispatch.grid, dispatch.cluster, strict=True):
        if blocks % width:
            return DriverRefusal(
                Excess("cluster", width, math.gcd(blocks, width)),
                Cause("cluster-shape", f"the grid {dispatch.grid} is no multiple of the cluster {dispatch.cluster}"),
                "round each axis of the grid up to a multiple of the cluster's",
            )
    return None


def _grid(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    sizes, limits = dispatch.grid, GRID_LIMITS
    if device.is_amd:
        first = min(limits[0], _HIP_THREADS_ON_FIRST_AXIS // (footprint.threads or 1))
        limits = (first, HIP_BLOCKS_ON_OTHER_AXES, HIP_BLOCKS_ON_OTHER_AXES)
    axis = next((axis for axis, limit in enumerate(limits) if sizes[axis] > limit), None)
    if axis is None or (axis and footprint.heal and footprint.heal.folded_axis == axis):
        return None
    flat = f"count that dimension along axis 0, which may have {limits[0]}, or " if axis else ""
    return DriverRefusal(
        Excess("grid", sizes[axis], limits[axis]),
        Cause("grid-limit", f"the grid is {dispatch.grid}, and its axis {axis} may have {limits[axis]} blocks"),
        f"{flat}split the input over several launches",
    )


def is_undecided(footprint: Footprint, dispatch: Dispatch, device: Device) -> bool:
    """Tells whether a cooperative grid needs several blocks on a multiprocessor whose capacity is not known."""
    is_crowded = dispatch.is_cooperative and math.prod(dispatch.grid) > device.multiprocessors
    return is_crowded and blocks_per_sm(footprint, device) is None


def _cooperative(footprint: Footprint, dispatch: Dispatch, device: Device) -> DriverRefusal | None:
    each = blocks_per_sm(footprint, device) if dispatch.is_cooperative else None
    if each is None:
        return None
    blocks, room = math.prod(dispatch.grid), each * device.multiprocessors
    if blocks <= room:
        return None
    holds = f"each of {device.multiprocessors} multiprocessors holds {each} of them"
    return DriverRefusal(
        Excess("cooperative_grid", blocks, room),
        Cause("cooperative-grid", f"all the blocks of a cooperative grid must run at once, and {holds}"),
        f"launch at most {room} blocks and let each loop over the work, or do without a cooperative launch",
    )


# A launch meets the checks in this order. A row with no check is found only in CUDA C++, by cuda/judging.py.
LIMITS: dict[Resource, Limit] = {
    "shared_memory": Limit("A kernel needs more shared memory than the GPU has", at_load=_shared_memory),
    "tensor_memory": Limit(
        "A kernel needs more tensor memory than the GPU has", "columns", " of tensor memory", at_load=_tensor_memory
    ),
    "global_scratch": Limit(
        "A kernel needs global scratch memory, and no allocator is set",
        phrase=" from an allocator",
        driver_error="Kernel requires a runtime memory allocation, but no allocator was set.",
        at_launch=_scratch,
        holds_for_empty_grid=True,
    ),
    "threads": Limit("A block has more threads than the GPU allows", "threads", at_load=_threads, at_launch=_block),
    "cluster": Limit(
        "A cluster has more blocks than the driver allows",
        "blocks",
        " in a cluster",
        "Triton Error [CUDA]: a kernel launch error has occurred due to cluster misconfiguration",
        at_launch=_cluster,
    ),
    "grid": Limit(
        "A grid has more blocks along an axis than the driver allows",
        "blocks",
        " along one axis of its grid",
        "Triton Error [CUDA]: invalid argument",
        at_launch=_grid,
    ),
    "cooperative_grid": Limit(
        "A cooperative grid has more blocks than the GPU runs at once",
        "blocks",
        " to run at once",
        "Triton Error [CUDA]: too many blocks in cooperative launch",
        at_launch=_cooperative,
    ),
    "registers": Limit("A block needs more registers than the GPU has", "registers", " for a block"),
    "device_heap": Limit("A kernel allocates more than the device heap holds", phrase=" of heap"),
    "address_space": Limit("An atomic reaches a thread's local memory"),
}


def judge(
    launch: Launch,
    footprints: Sequence[Footprint],
    device: Device,
    dispatches: Sequence[Dispatch] = (),
    *,
    quick: bool = False,
) -> Launch:
    """Fills in `launch`, whose configs hold the settings, from the footprint and the dispatch of each config."""
    launch = _judge_loading(launch, footprints, device, quick=quick)
    if launch.verdict == "broken" and launch.problem and (dtype := missing_dtype(launch.problem.message)):
        return replace(launch, causes=(Cause("missing-dtype", dtype.reason),), remedy=dtype.advice)
    pairs = list(zip(footprints, dispatches or [Dispatch()] * len(footprints), strict=True))
    launch = _with_refusals(launch, pairs, device)
    launchable = [pair for pair, config in zip(pairs, launch.configs, strict=True) if config.fits]
    if launch.verdict == "fits" and any(is_undecided(*pair, device) for pair in launchable):
        return replace(launch, verdict="incomplete", problem=_UNKNOWN_CAPACITY)
    unchecked = (resource for pair in launchable for resource in _unchecked_limits(*pair, device))
    return replace(launch, unchecked=tuple(dict.fromkeys(unchecked)))


def _with_refusals(launch: Launch, pairs: Sequence[tuple[Footprint, Dispatch]], device: Device) -> Launch:
    refusals = [refusal_of(*pair, device) for pair in pairs]
    # Where no config has few enough threads, it is an overflow like any other, and has a fix.
    if launch.verdict not in ("fits", "incomplete") or not any(refusals):
        return launch
    configs = tuple(
        replace(config, fits=False, resource=refused.excess.resource) if refused else config
        for config, refused in zip(launch.configs, refusals, strict=True)
    )
    fatal = [
        refused
        for refused, (_, dispatch) in zip(refusals, pairs, strict=True)
        if refused and refused.excess.resource not in dispatch.skipped
    ]
    needs = [config.shared or 0 for config in configs if config.fits]
    if not fatal and any(config.fits is not False for config in configs):
        if launch.verdict == "fits" and needs:
            return replace(launch, configs=configs, required=max(needs))
        # Under --quick, the one config that was seen to fit may be the one that is skipped.
        problem = launch.problem or _NOT_MEASURED
        return replace(launch, verdict="incomplete", configs=configs, required=None, problem=problem)
    first = next(filter(None, (*fatal, *refusals)))
    causes = (first.cause, _ONE_CONFIG) if needs else (first.cause,)
    failed = replace(launch, verdict="fails", configs=configs, causes=causes, remedy=first.remedy, problem=None)
    return replace(failed, **vars(first.excess))


def _judge_loading(launch: Launch, footprints: Sequence[Footprint], device: Device, *, quick: bool) -> Launch:
    configs = tuple(
        _measured(config, footprint, device) for config, footprint in zip(launch.configs, footprints, strict=True)
    )
    launch = replace(launch, configs=configs, available=_shared_limit(footprints[0], device), problem=None)
    problems = [footprint.problem for footprint in footprints if footprint.problem]
    fitting = [footprint for footprint in footprints if fits(footprint, device)]
    largest = max((footprint.shared or 0 for footprint in fitting), default=0)
    oversized = [(footprint, passed) for footprint in footprints if (passed := excess(footprint, device))]

    if fatal := next((problem for problem in problems if problem.kind in ("error", "crash")), None):
        return replace(launch, verdict="broken", problem=fatal)
    if fitting and quick:
        return replace(launch, verdict="fits", required=largest)
    if unanswered := next((problem for problem in problems if not problem.is_final), None):
        return replace(launch, verdict="incomplete", problem=unanswered)
    if any(config.fits is None for config in configs):
        return replace(launch, verdict="incomplete", problem=_NOT_MEASURED)
    if any(footprint.measured == "binary" or footprint.is_conclusive for footprint in fitting):
        return replace(launch, verdict="fits", required=largest)
    if fitting:
        return replace(launch, verdict="incomplete", problem=NO_BINARY)
    if oversized:
        footprint, passed = oversized[0]
        cause = why_less_shared(footprint, device)
        causes = (*launch.causes, cause) if cause else launch.causes
        return replace(launch, verdict="fails", causes=causes, **vars(passed))
    # The autotuner swallowed an error for every config, and meets the first one again when it launches.
    return replace(launch, verdict="broken", problem=problems[0])


def run_verdict(launches: Sequence[Launch], gaps: Sequence[Notice], coverage: Coverage | None = None) -> RunVerdict:
    verdicts = {launch.verdict for launch in launches}
    if coverage:  # a model may run with no launch, or be refused before its first
        verdicts.add("fails" if coverage.refusal else "fits")
    if "broken" in verdicts:
        return "broken"
    if "fails" in verdicts:
        return "fails"
    return "incomplete" if gaps or verdicts != {"fits"} else "fits"


def _measured(config: Config, footprint: Footprint, device: Device) -> Config:
    problem, passed = footprint.problem, excess(footprint, device)
    known = problem.is_final if problem else footprint.shared is not None
    return Config(
        setting=config.setting,
        shared=footprint.shared,
        fits=fits(footprint, device) if known else None,
        measured=footprint.measured,
        tensor_memory=footprint.tensor_memory,
        threads=footprint.threads,
        resource=passed.resource if passed else None,
        problem=problem,
    )
