"""Reads what a compiled kernel takes: the buffers in its shared memory, and the figures of its binary.

Triton 3.9 notes each buffer's size. Earlier ones note only its offset, so the real allocation pass is asked again,
about a module that holds that one operation.
"""

import functools
import itertools
import linecache
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from triton._C import libtriton

from shmemdoctor.analysis.causes import completed
from shmemdoctor.healing.early_stop import CompileProgress, module_figure, run_passes
from shmemdoctor.languages.triton.ir import VALUE_NAME, IrListing, Operation, without_locations
from shmemdoctor.model import Buffer, Footprint
from shmemdoctor.system import cuobjdump

_KINDS = {
    "convert_layout": "layout_conversion",
    "reduce": "reduction",
    "scan": "scan",
    "gather": "gather",
    "histogram": "histogram",
    "atomic_rmw": "atomic",
    "atomic_cas": "atomic",
    "call": "function_call",
    "func": "warp_specialization",
    "warp_specialize": "warp_specialization",
    "tensormap_create": "descriptor",
}
_DTYPES = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "f8E4M3FN": "fp8e4", "f8E5M2": "fp8e5", "i1": "bool"}
_SHAPED = re.compile(r"(?:tensor|memdesc)<((?:\d+x)*)(!tt\.ptr|\w+)")
_PRODUCTS = re.compile(r"\.(dot|dot_scaled|warp_group_dot|tc_gen5_mma\w*)$")
_VIEWS = re.compile(r"memdesc_|local_load|convert_layout|fp_to_fp|extf|trans")
_SLICES = re.compile(r"memdesc_(index|subview)")
_TENSOR_INSTRUCTION = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)")


def multiplied_types(module: Any) -> set[str]:
    """Returns the element types that the kernel gives to its dots."""
    return _multiplied_types(IrListing(module))


def _multiplied_types(listing: IrListing) -> set[str]:
    shapes = (_shape_of(one.operand_types) for one in listing.operations if _PRODUCTS.search(one.name))
    return {dtype for _, dtype in shapes if dtype}


def read(progress: CompileProgress, total: int, multiplied: set[str]) -> tuple[Buffer, ...]:
    """Returns the buffers. `multiplied` is what `multiplied_types` gave before the module was laid out for a target."""
    reader = _BufferReader(progress)
    narrow = multiplied - _multiplied_types(reader.listing) - {"fp32"}
    widened_from = min(narrow) if narrow and "fp32" not in multiplied else None
    kernel = reader.listing.functions[0]  # a callee's buffers lie within that of its call
    buffers = []
    for operation in (kernel, *kernel.inside()):
        offset = operation.attribute("allocation.offset")
        if offset is not None:
            buffer = reader.buffer(operation, offset)
            is_wide = buffer.kind == "dot_operand" and buffer.dtype == "fp32"
            buffers.append(replace(buffer, widened_from=widened_from) if is_wide else buffer)
    return completed(buffers, total)


class _BufferReader:
    def __init__(self, progress: CompileProgress) -> None:
        self._progress = progress
        self.listing = IrListing(progress.module)
        self._allocated = functools.cache(self._allocate)

    def buffer(self, operation: Operation, offset: int) -> Buffer:
        """Describes the buffer of an operation. Its size is 0 if that cannot be found."""
        short = operation.name.partition(".")[2]
        kind, copies = _KINDS.get(short, "scratch"), 1
        shape, dtype = _shape_of([] if kind == "warp_specialization" else operation.operand_types)
        if short == "local_alloc":
            shape, dtype = _shape_of(operation.result_types)
            users = " ".join(user.name for user in _reached_from(operation))
            kind = _kind_of_allocation(users, is_filled_later=not operation.operand_types, dtype=dtype)
            if len(shape) > 1 and _SLICES.search(users) and not operation.operand_types:
                copies, shape = shape[0], shape[1:]
        place = self.listing.source_of(operation)
        return Buffer(
            offset=offset,
            size=operation.attribute("allocation.size") or self._size(operation, short) or 0,
            kind=kind,
            source=place and f"{place[0]}:{place[1]}",
            shape=shape,
            dtype=dtype,
            copies=copies,
            code=place and linecache.getline(*place).strip(),
        )

    def _size(self, operation: Operation, short: str) -> int | None:
        module = self._progress.module
        if short == "func":  # one byte of state for each warp of the specialized partitions
            return (module_figure(module, "total-num-warps") or 0) - (module_figure(module, "num-warps") or 0)
        if short == "call":
            return None
        if short == "local_alloc":
            kind = re.sub(r"(shared_memory)>$", r"\1, mutable>", operation.result_types[0])
            return self._allocated("", f"%buffer = {operation.name} : () -> {kind}")[0]
        parameters = ", ".join(f"%p{index}: {kind}" for index, kind in enumerate(operation.operand_types))
        if short == "warp_specialize":
            values, kinds = ", ".join(VALUE_NAME.findall(parameters)), ", ".join(operation.operand_types)
            partition = f"partition0({parameters.replace('%p', '%q')}) num_warps(1) {{ ttg.warp_return }}"
            body = f"{operation.name}({values})\ndefault {{ ttg.warp_yield }}\n{partition} : ({kinds}) -> ()"
            return self._allocated(parameters, body)[1]
        return self._allocated(parameters, _alone(operation), *operation.result_types)[0]

    def _allocate(self, parameters: str, body: str, *results: str) -> tuple[int | None, int | None]:
        """Returns what the pass gives a function with this body: its total, and the offset of its own state."""
        result_types = ", ".join(results)
        returned = f"{', '.join(f'%r#{index}' for index in range(len(results)))} : {result_types}" if results else ""
        function = f"tt.func public @alone({parameters}) -> ({result_types}) {{\n{body}\ntt.return {returned}\n}}"
        context, add_pass = self._progress.module.context, self._progress.allocation_pass
        assert add_pass is not None
        with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
            file.write(f"{self.listing.preamble}\n{function}\n}}\n")
            file.flush()
            try:
                module = libtriton.ir.parse_mlir_module(file.name, context)
                manager = libtriton.ir.pass_manager(context)
                add_pass(manager)
                run_passes(manager, module)
            except RuntimeError:
                return None, None
        state = re.search(r"tt\.func.*allocation\.offset = (\d+)", str(module))
        return module_figure(module, "shared"), int(state[1]) if state else None


def _reached_from(operation: Operation) -> Iterator[Operation]:
    """Yields the users of an operation's results, and of views of them."""
    for result in operation.results:
        for user in result.users:
            yield user
            if _VIEWS.search(user.name):
                yield from _reached_from(user)


def _alone(operation: Operation) -> str:
    """Rewrites the operation to work on a function's parameters, with a region that needs nothing from outside."""
    numbers = itertools.count()
    call = VALUE_NAME.sub(lambda _: f"%p{next(numbers)}", operation.opening)
    lines = [f"%r:{len(operation.result_types)} = {call}" if operation.result_types else call]
    if operation.blocks:  # it combines two values, and here gives back the first
        kinds = re.findall(r": ([^,)]+)", without_locations(operation.blocks[0].header))
        half = len(kinds) // 2
        lines.append(f"^bb0({', '.join(f'%a{index}: {kind}' for index, kind in enumerate(kinds))}):")
        lines.append(f"{operation.name}.return {', '.join(f'%a{i}' for i in range(half))} : {', '.join(kinds[:half])}")
        lines.append(operation.closing)
    return without_locations("\n".join(lines)).replace("allocation.offset", "former.offset")


def _kind_of_allocation(users: str, *, is_filled_later: bool, dtype: str | None) -> str:
    holds_data = "copy" in users or "local_" in users
    if "init_barrier" in users or (dtype == "i64" and is_filled_later and not holds_data):
        return "barrier"
    if is_filled_later and _SLICES.search(users):
        return "pipelined_load"
    if any(_PRODUCTS.search(name) for name in users.split()):
        return "dot_operand"
    return "descriptor_tile" if "tma" in users else "allocation"


def _shape_of(types: list[str]) -> tuple[tuple[int, ...], str | None]:
    """Returns the shape and the element type of the first of some types."""
    found = _SHAPED.search(types[0]) if types else None
    if not found:
        return (), None
    shape = tuple(map(int, found[1].split("x")[:-1]))
    return shape, "pointer" if "ptr" in found[2] else _DTYPES.get(found[2], found[2])


def footprint_of(kernel: Any, warp_size: int) -> Footprint:
    metadata = kernel.metadata
    assembly = kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]
    registers, spills = _amd_usage(assembly) if "amdgcn" in kernel.asm else nvidia_usage(kernel.asm["cubin"])
    return Footprint(
        shared=metadata.shared,
        tensor_memory=getattr(metadata, "tmem_size", None),
        threads=metadata.num_warps * warp_size,
        measured="binary",
        registers=registers,
        spills=spills,
        scratch=getattr(metadata, "global_scratch_size", None),
        uses_tensor_cores=bool(_TENSOR_INSTRUCTION.search(assembly)),
    )


def nvidia_usage(cubin: bytes) -> tuple[int | None, int | None]:
    """Returns the registers and the stack of a thread."""
    functions = cuobjdump.usage_of(cubin)
    if not functions:
        return None, None
    return max(one.registers for one in functions), max(one.stack for one in functions)


def _amd_usage(assembly: str) -> tuple[int | None, int | None]:
    registers = re.findall(r"\.vgpr_count:\s*(\d+)", assembly)
    spills = re.findall(r"\.private_segment_fixed_size:\s*(\d+)", assembly)
    return max(map(int, registers), default=None), max(map(int, spills), default=None)
