"""For the benchmarks that run under `run -d` on an H100 or H200: loads any PTX in a kernel's place, and times it."""

import copy
import fcntl
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from shmemdoctor.healing import building, telling
from shmemdoctor.ptx import with_all_registers

ROOM = 232448  # this card's own limit
heals = []
swaps = []
"""Holds the PTX and the bytes that each swap was given. Both sides of a comparison may use all registers."""


def watch_heals():
    swap = building.swap

    def noted_swap(ptx, shared, *others, **card):
        swaps.append((with_all_registers(ptx), shared))
        return swap(ptx, shared, *others, **card)

    building.swap = noted_swap
    telling.healed = lambda _name, heal, **_: heals.append(heal)
    CUDABackend.make_cubin = lambda _, ptx, *others: ptx.encode()  # the driver compiles every variant alike


def loaded(kernel, ptx, shared):
    """A copy of a compiled kernel that runs other PTX."""
    torch.cuda.set_device(0)
    driver, variant = triton.runtime.driver.active, copy.copy(kernel)
    module, function, _, spills, *_ = driver.utils.load_binary(kernel.name, ptx.encode(), ROOM, 0)
    run = driver.launcher_cls(kernel.src, kernel.metadata)
    vars(variant).update(module=module, function=function, n_spills=spills, _run=run)
    return claiming(variant, shared)


def claiming(kernel, shared):
    variant = copy.copy(kernel)
    variant.metadata = kernel.metadata._replace(shared=shared)
    variant.packed_metadata = triton.compiler.make_backend(kernel.metadata.target).pack_metadata(variant.metadata)
    return variant


def milliseconds(kernel, grid, values):
    """The least of nine launches that claim all shared memory, which leaves as small an L1 as an RTX 4090 has."""
    launch, times = claiming(kernel, ROOM)[grid], []
    with Path(tempfile.gettempdir(), "shmemdoctor-timing").open("w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)
        while len(times) < 9 and (len(times) < 3 or sum(times) < 100):
            before, after = torch.cuda.Event(True), torch.cuda.Event(True)
            torch.cuda._sleep(2_000_000)  # the host is ahead of the card when the launch begins
            before.record()
            launch(*values)
            after.record()
            after.synchronize()
            times.append(before.elapsed_time(after))
    return min(times)


def prepared(function, given, grid, options):
    """The grid and the arguments of a call, as a compiled kernel takes them."""
    bound = function.device_caches[0][-1](*given, **options)[0]
    return (*(grid(bound) if callable(grid) else grid), 1, 1)[:3], list(bound.values())
