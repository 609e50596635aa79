"""Swaps the kernels of a module that another compiler than Triton has written.

Such a module may hold several kernels, and each may have static arrays beside its dynamic one. A kernel is cut out,
given one array in place of them all, swapped, and put back. Its barriers are its author's, so only a window moves.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from shmemdoctor.ptx.accesses import round_up
from shmemdoctor.ptx.changes import Swapped, edited
from shmemdoctor.ptx.rewrite import swap
from shmemdoctor.ptx.syntax import NAME, Function, UnswappableError, parse, text_of

_DECLARATION = re.compile(
    r"(?:\.(?:extern|visible|weak)\s+)?\.shared\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.[bsuf](?P<bits>\d+)\s+"
    r"(?P<name>[\w$]+)\s*(?:\[\s*(?P<count>\d*)\s*\])?\s*;"
)


class _Array(NamedTuple):
    size: int | None  # None for the dynamic one
    alignment: int


def swap_kernels(
    ptx: str, dynamic: Mapping[str, int], limit: int, *, multiprocessors: int, capacity: int
) -> tuple[str, dict[str, Swapped]]:
    """The module, and those of its kernels that needed swap. `dynamic` has the bytes that each is launched with.

    A swapped kernel has no static memory left.
    """
    ptx, swapped = text_of(ptx), {}
    for number, (name, size) in enumerate(sorted(dynamic.items())):
        module = parse(ptx, name)
        kernel = module.kernel
        arrays = _arrays_of(ptx, kernel)
        offsets, static = _layout(arrays)
        if static + size <= limit:
            continue
        rest = _DECLARATION.sub("", edited(ptx, [(one.start, one.closing + 1, "") for one in module.kernels]))
        if offsets.keys() & set(NAME.findall(rest)):
            raise UnswappableError("it shares an array of shared memory with a function that is not inlined")
        # A greater alignment would pad the static memory of the module's other kernels.
        alignment = max((array.alignment for array in arrays.values()), default=16)
        one_array = f".extern .shared .align {alignment} .b8 __swap_shared[];\n"
        alone = rest + one_array + _with_one_array(ptx, kernel, offsets)
        moved = swap(alone, static + size, limit, multiprocessors=multiprocessors, capacity=capacity, traces=False)
        code = moved.ptx[moved.ptx.index(one_array) :].replace("__swap_", f"__swap{number}_")
        ptx, swapped[name] = edited(ptx, [(kernel.start, kernel.closing + 1, code)]), moved
    return ptx, swapped


def _arrays_of(ptx: str, kernel: Function) -> dict[str, _Array]:
    used = {name for instruction in kernel.instructions for name in instruction.names}
    arrays: dict[str, _Array] = {}
    for found in _DECLARATION.finditer(ptx):
        if found["name"] in used:
            unit = int(found["bits"]) // 8
            size = None if found["count"] == "" else unit * int(found["count"] or 1)
            array = _Array(size, int(found["alignment"] or unit))
            if arrays.setdefault(found["name"], array) != array:
                raise UnswappableError("two of its arrays of shared memory have the same name")
    return arrays


def _layout(arrays: dict[str, _Array]) -> tuple[dict[str, int], int]:
    """Where each array begins, and how many bytes come before the dynamic ones."""
    offsets, end = {}, 0
    for name, array in arrays.items():
        if array.size is not None:
            offsets[name] = round_up(end, array.alignment)
            end = offsets[name] + array.size
    dynamic = [name for name in arrays if name not in offsets]  # these all begin at one address
    end = round_up(end, max((arrays[name].alignment for name in dynamic), default=1))
    return offsets | dict.fromkeys(dynamic, end), end


def _with_one_array(ptx: str, kernel: Function, offsets: dict[str, int]) -> str:
    """The kernel's text, in which registers that point into __swap_shared stand for its arrays."""
    numbers = {name: number for number, name in enumerate(offsets)}
    setup = ["{"]
    for width in (32, 64):
        setup.append(f".reg .b{width} %all{width}, %array{width}_<{len(offsets) + 1}>;")
        setup.append(f"mov.u{width} %all{width}, __swap_shared;")
        setup += [f"add.u{width} %array{width}_{numbers[name]}, %all{width}, {at};" for name, at in offsets.items()]
    edits = [(kernel.opening, kernel.opening + 1, "\n\t".join(setup))]
    for instruction in kernel.instructions:
        width = 64 if instruction.opcode.endswith("64") and "[" not in instruction.arguments else 32
        for found in NAME.finditer(ptx, instruction.start, instruction.end):
            if found[0] in numbers:
                edits.append((*found.span(), f"%array{width}_{numbers[found[0]]}"))
    edits += [(0, kernel.start, ""), (kernel.closing + 1, len(ptx), "\n")]
    return _DECLARATION.sub("", edited(ptx, edits))
