"""Works out what a launch does, from its kernel's IR, its real arguments and its real grid."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from shmemdoctor.analysis.speed.work import UnmodelledError, Work
from shmemdoctor.languages.triton.workload.hazards import may_load_own_stores
from shmemdoctor.languages.triton.workload.parsing import kernel_of
from shmemdoctor.languages.triton.workload.tallies import LOOPS, most_held, stretch_of
from shmemdoctor.languages.triton.workload.tracing import Reader, Tracer
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import bytes_of, on_plain_cpu, tensors_of

_SAMPLED_PROGRAMS = 96


def work_of(code: str, arguments: Mapping[str, Any], constants: Mapping[str, Any], grid: Sequence[int]) -> Work:
    """`constants` names the arguments that were compiled in, and so are no parameters of the IR."""
    if not all(grid):
        raise UnmodelledError("its grid is empty")
    if "#ttg." in code:
        raise UnmodelledError("it is written in Gluon, below the IR that is read")
    kernel = kernel_of(code)
    statements = [one for block in kernel.blocks for one in block.walk()]
    if any(one.name == "tt.call" for one in statements):
        raise UnmodelledError("it calls a function that is not inlined")
    stretches = {block: stretch_of(block, is_loop=False) for block in kernel.blocks}
    for one in (one for one in statements if one.name.startswith("scf.")):
        stretches |= {block: stretch_of(block, is_loop=one.name in LOOPS) for block in one.blocks}
    passed = [value for name, given in arguments.items() for value in _passed(name, given, constants)]
    names = kernel.blocks[0].arguments
    parameters = _spread(passed, len(names))
    with on_plain_cpu():
        tracer = Tracer(kernel, [one if isinstance(one, int) else _reader(one) for one in parameters], grid)
        storages = {name: _storage(one) for name, one in zip(names, parameters, strict=True)}
        runs = [tracer.runs(program) for program in _sample(grid)]
        data = sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(passed))
    rows = tuple(tuple(found[block] for block in stretches) for found in runs)
    held, stores = max(map(most_held, kernel.blocks)), any(may_load_own_stores(one, storages) for one in statements)
    return Work(math.prod(grid), tuple(stretches.values()), rows, held, data, stores)


def _passed(name: str, value: Any, constants: Mapping[str, Any]) -> Iterator[Any]:
    if name in constants or value is None:
        return
    if isinstance(value, tuple):
        for number, item in enumerate(value):
            yield from _passed(f"{name}.{number}", item, constants)
    else:
        yield value


def _spread(passed: Sequence[Any], count: int) -> list[Any]:
    """A tensor descriptor is spread over several parameters. How many depends on the GPU and on Triton."""
    for per_axis, others in itertools.product((2, 4), (1, 2, 3, 4)):
        found = []
        for value in passed:
            axes = len(getattr(value, "block_shape", ()))
            found += [value] * (per_axis * axes + others if axes else 1)
        if len(found) == count:
            return found
    raise UnmodelledError("its arguments could not be matched with its IR")


def _storage(argument: Any) -> int | None:
    return next((marks.storage_of(tensor).data_ptr() for tensor in tensors_of([argument])), None)


def _reader(tensor: Any) -> Reader | None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
        return None
    storage = marks.storage_of(tensor)
    if storage.device.type != "cpu" or marks.origins_of([storage]):
        return None
    width, first, memory = tensor.element_size(), tensor.storage_offset(), bytes_of(storage)

    def read(offset: int) -> int | None:
        at = (first + offset) * width
        data = memory[at : at + width].tobytes() if at >= 0 else b""
        return int.from_bytes(data, "little", signed=tensor.dtype.is_signed) if data else None

    return read


def _sample(grid: Sequence[int]) -> list[tuple[int, ...]]:
    """Spreads the programs evenly along each axis, in an order that no other axis shares."""
    if math.prod(grid) <= _SAMPLED_PROGRAMS:
        return list(itertools.product(*map(range, grid)))
    generator, places = random.Random(0), [(number + 0.5) / _SAMPLED_PROGRAMS for number in range(_SAMPLED_PROGRAMS)]
    axes = [[int(place * size) for place in generator.sample(places, len(places))] for size in grid]
    return list(zip(*axes, strict=True))
