"""Lowers one TileLang function until its shared memory is laid out. That needs neither a GPU nor nvcc.

Reads a kernel's shared memory from its IR, before and after TileLang has merged its buffers.

Reads the grid, the cluster and the block of each kernel in a TileLang function, as its author wrote them.

Works out a launch's tensors from its function: the outputs that TileLang would allocate, and what it writes.
"""

import ast
import functools
import hashlib
import itertools
import linecache
import math
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch

from shmemdoctor._version import __version__
from shmemdoctor.analysis.verdicts import shape_refusal
from shmemdoctor.languages.interface import Compilation, Goal
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.languages.tilelang.internals import dtype_name, kind_of, nodes_of, operator_of, package, tir
from shmemdoctor.model import Buffer, Device, Dispatch, Footprint, Problem, Resource
from shmemdoctor.source.syntax import parse_file
from shmemdoctor.system.monkeypatches import Monkeypatches

_DYNAMIC = "shared.dyn"
_DYNAMIC_ALIGNMENT = 1024  # as the generated code declares it, so the static part is padded to this
_STATIC_ALIGNMENT = 16


class _Allocation(NamedTuple):
    scope: str
    size: int


def footprint_of(written: Any, before: Any, after: Any) -> Footprint:
    """The arguments are the author's function, and one of its kernels on both sides of the merge."""
    merged = _allocations(after)
    dynamic = sum(one.size for one in merged.values() if one.scope == _DYNAMIC)
    tiles, buffers, end = _tiles(written), [], 0
    for name, one in merged.items():
        if one.scope != _DYNAMIC:
            kind = "barrier" if "barrier" in one.scope else "static"
            buffers.append(_described(Buffer(end, one.size, kind, name=name), tiles))
            end = _round_up(end + one.size, _STATIC_ALIGNMENT)
    static = _round_up(end, _DYNAMIC_ALIGNMENT) if dynamic else end
    buffers += [_described(replace(one, offset=static + one.offset), tiles) for one in _placed(before, after, dynamic)]
    return Footprint(
        shared=static + dynamic,
        static_shared=static,
        shared_mode="opt_in",
        tensor_memory=_tensor_memory(after),
        threads=_threads(after),
        measured="allocation",
        buffers=tuple(sorted(_with_sharing(buffers), key=lambda one: one.offset)),
        is_conclusive=True,
    )


def dynamic_part(buffers: tuple[Buffer, ...], total: int) -> int:
    return total - min((one.offset for one in buffers if one.kind not in ("static", "barrier")), default=total)


def written_bytes(function: Any) -> int:
    """Adds up the shared buffers as the author has declared them, before any pass."""
    return sum(_bytes(one.shape, one.dtype) for one in _tiles(function).values() if one.scope().startswith("shared"))


def _allocations(function: Any) -> dict[str, _Allocation]:
    found: dict[str, _Allocation] = {}
    for node in nodes_of(function.body):
        if kind_of(node) == "Allocate":  # 0.1.8
            variable, shape, dtype = node.buffer_var, node.extents, node.dtype
        elif kind_of(node) == "AllocBuffer" or (kind_of(node) == "DeclBuffer" and "barrier" in node.buffer.scope()):
            variable, shape, dtype = node.buffer.data, node.buffer.shape, node.buffer.dtype
        else:
            continue
        scope = str(variable.type_annotation.storage_scope)
        if scope.startswith("shared") and "tmem" not in scope:
            name, allocation = str(variable.name), _Allocation(scope, _bytes(shape, dtype))
            is_new = name in found and kind_of(node) != "DeclBuffer" and "barrier" not in scope
            found[f"{name} #{len(found)}" if is_new else name] = allocation
    return found


def _placed(before: Any, after: Any, total: int) -> list[Buffer]:
    sizes = {name: one.size for name, one in _allocations(before).items() if one.scope == _DYNAMIC}
    offsets = dict.fromkeys(sizes, 0) if len(sizes) < 2 else _bound_offsets(after) or _moved_accesses(before, after)
    buffers = [Buffer(offsets[name], size, "allocation", name=name) for name, size in sizes.items() if name in offsets]
    buffers = [one for one in buffers if one.offset >= 0 and one.offset + one.size <= total]
    end = max((one.offset + one.size for one in buffers), default=0)
    return [*buffers, *([Buffer(end, total - end, "unattributed")] if end < total else [])]


def _bound_offsets(after: Any) -> dict[str, int]:
    """Newer releases give each buffer a pointer into the merged one."""
    bound = re.findall(r"(\w+): T\.handle\(.*\) = T\.handle_add_byte_offset\(\S+, (\d+)\)", after.script())
    return {name: int(offset) for name, offset in bound}


def _moved_accesses(before: Any, after: Any) -> dict[str, int]:
    """0.1.8 adds a buffer's offset to each access, so the accesses on both sides are paired."""
    old, new, analyzer = _accesses(before), _accesses(after), package().tvm.arith.Analyzer()
    offsets: dict[str, int] = {}
    for (name, index, dtype), (_, moved, _) in zip(old, new, strict=True) if len(old) == len(new) else ():
        if name not in offsets:
            shift = analyzer.simplify(getattr(moved, "base", moved) - getattr(index, "base", index))
            offsets |= {name: _bytes([shift], dtype)} if kind_of(shift) == "IntImm" else {}
    return offsets


def _accesses(function: Any) -> list[tuple[str, Any, Any]]:
    found = []

    def note(node: Any) -> None:
        if operator_of(node) == "tir.tvm_access_ptr":
            variable, index, dtype = node.args[1], node.args[2], node.args[0].dtype
        elif kind_of(node) != "Call":
            variable, index, dtype = node.buffer.data, node.indices[-1], node.buffer.dtype
        else:
            return
        if getattr(getattr(variable, "type_annotation", None), "storage_scope", None) == _DYNAMIC:
            found.append((str(variable.name), index, dtype))

    tir().stmt_functor.ir_transform(function.body, None, note, ["tir.Call", "tir.BufferLoad", "tir.BufferStore"])
    return found


def _tiles(written: Any) -> dict[str, Any]:
    return {str(one.name): one for node in nodes_of(written.body) for one in getattr(node, "alloc_buffers", ())}


def _described(buffer: Buffer, tiles: Mapping[str, Any]) -> Buffer:
    if (tile := tiles.get(buffer.name or "")) is None:
        return buffer
    copies, rest = divmod(buffer.size, _bytes(tile.shape, tile.dtype))
    kind = "pipelined_load" if copies > 1 and not rest and buffer.kind == "allocation" else buffer.kind
    dtype = dtype_name(tile.dtype)
    return replace(buffer, kind=kind, shape=tuple(map(int, tile.shape)), dtype=dtype, copies=1 if rest else copies)


def _with_sharing(buffers: list[Buffer]) -> Iterator[Buffer]:
    for one in buffers:
        others = (other for other in buffers if other is not one)
        overlaps = any(one.offset < o.offset + o.size and o.offset < one.offset + one.size for o in others)
        yield replace(one, shares_space=overlaps)


def _threads(function: Any) -> int | None:
    launches = (node for node in nodes_of(function.body) if getattr(node, "attr_key", None) == "thread_extent")
    extents = {str(node.node.thread_tag): node.value for node in launches}
    return math.prod(int(value) for tag, value in extents.items() if tag.startswith("threadIdx")) if extents else None


def _tensor_memory(function: Any) -> int:
    """Returns the most columns that the kernel holds at once."""
    signs = {"tl.ptx_init_tensor_memory": 1, "tl.ptx_deallocate_tensor_memory": -1}
    calls = (node for node in nodes_of(function.body) if operator_of(node) in signs)
    return max(itertools.accumulate((signs[operator_of(call)] * int(call.args[1]) for call in calls), initial=0))


def _bytes(shape: Any, dtype: Any) -> int:
    kind = package().tvm.DataType(dtype)
    bits = max(kind.bits, 8 * (str(dtype) == "bool"))
    return -(-math.prod(map(int, shape)) * int(bits * kind.lanes) // 8)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


_WITHOUT_EFFECT = ("CACHE", "TMP_DIR", "AUTO_TUNING", "PRINT")


class _Merged(BaseException):
    """Carries the kernels out of the compiler, which might catch an Exception."""


@dataclass(frozen=True, eq=False)
class TileLangCompilation(Compilation):
    function: Any
    target: Any
    pass_configs: dict[str, Any]
    is_tuned: bool = False
    """The autotuner skips a config whatever its error."""

    only_goal: ClassVar[Goal | None] = "allocation"
    slowness: ClassVar[int] = 8

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        variables = {k: v for k, v in os.environ.items() if k.startswith(("TILELANG_", "TL_")) and "PATH" not in k}
        settings = {k: v for k, v in variables.items() if not any(word in k for word in _WITHOUT_EFFECT)}
        options = sorted(map(str, {**self.pass_configs, **settings}.items()))
        parts = (__version__, internals.version(), self.target, options, self.is_tuned, self._sites)
        text = self.function.script(show_meta=True)  # the metadata holds the layouts that the author gives
        return hashlib.sha256(f"{parts}\n{text}".encode(errors="replace")).hexdigest()

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        try:
            before, after = self._merge()
        except MemoryError:
            raise
        except Exception as error:
            return Footprint(problem=Problem("rejected" if self.is_tuned else "error", reason_of(error)))
        try:
            kernels = [footprint_of(self.function, before[name], one) for name, one in after.functions.items()]
        except TypeError:
            return Footprint(problem=Problem("fault", "the size of its shared memory is known only at run time"))
        largest = max(kernels, key=lambda one: one.shared or 0)
        return replace(  # each limit is met by the kernel that asks most of it
            largest,
            static_shared=max(one.static_shared for one in kernels),
            threads=max(one.threads or 0 for one in kernels) or None,
            tensor_memory=max(one.tensor_memory or 0 for one in kernels),
            is_specific_target=str(self.target.attrs.get("arch", "")).endswith("a"),
            buffers=tuple(map(self._with_source, largest.buffers)),
        )

    def _merge(self) -> Any:
        tilelang, owner = internals.package(), threading.get_ident()  # a healed program has other threads

        def stop_after(make_pass: Any, /, *arguments: Any, **options: Any) -> Any:
            def run(module: Any) -> None:
                raise _Merged(module, make_pass(*arguments, **options)(module))

            return run if threading.get_ident() == owner else make_pass(*arguments, **options)

        with Monkeypatches() as patches:
            patches.wrap(tilelang.transform, "MergeSharedMemoryAllocations", stop_after)
            try:
                with tilelang.tvm.transform.PassContext(opt_level=3, config=self.pass_configs), self.target:
                    tilelang.lower(self.function, target=self.target)
            except _Merged as merged:
                return merged.args
        raise RuntimeError(f"its buffers were never merged, as they are in TileLang {internals.KNOWN_VERSIONS}")

    @functools.cached_property
    def _sites(self) -> dict[str, tuple[str, int]]:
        """Returns the line that allocates each buffer, which the IR does not keep."""
        if (code := getattr(getattr(self.function, "orig_func", None), "__code__", None)) is None:
            return {}
        nodes = [node for node in ast.walk(parse_file(code.co_filename)) if isinstance(node, ast.Assign)]
        found = {}
        for node in sorted(nodes, key=lambda one: (one.lineno >= code.co_firstlineno, -one.lineno)):
            if isinstance(node.value, ast.Call) and "alloc_" in ast.unparse(node.value.func):
                found[ast.unparse(node.targets[0])] = code.co_filename, node.lineno
        return found

    def _with_source(self, buffer: Buffer) -> Buffer:
        if (site := self._sites.get(buffer.name or "")) is None:
            return buffer
        return replace(buffer, source="{}:{}".format(*site), code=linecache.getline(*site).strip())


def reason_of(error: Exception) -> str:
    """A stack of TVM's may come before the reason, and an excerpt of the source after it."""
    text = str(error).partition("\n  --> ")[0].strip()
    return f"{type(error).__name__}: {' '.join(text.splitlines()[-1:])[:400]}"


_TAKES_ADDRESS = re.compile(r"address_of|access_ptr|atomic|copy|fill|region|extern|store|stg")
_READ_ONLY = 1


def with_outputs(function: Any, outputs: Sequence[int], given: Sequence[Any]) -> dict[str, Any]:
    """Returns every argument by name. An output's shape may depend on the sizes of the inputs."""
    inputs = [parameter for number, parameter in enumerate(function.params) if number not in outputs]
    if len(given) != len(inputs):
        raise ValueError(f"Kernel expected {len(inputs)} inputs, but {len(given)} are provided.")
    passed = {_name(function, parameter): value for parameter, value in zip(inputs, given, strict=True)}
    blanks = {_name(function, function.params[n]): _allocated(function, function.params[n], passed) for n in outputs}
    arguments, in_order = passed | blanks, (_name(function, one) for one in function.params)
    return {name: arguments[name] for name in in_order}


def evaluated(size: Any, function: Any, arguments: Mapping[str, Any]) -> int | None:
    """Works out an expression of the function's scalars and dynamic shapes, or returns None if it needs more."""
    if not isinstance(size, int) and kind_of(size) != "IntImm":
        size = tir().stmt_functor.substitute(size, _variables(function, arguments))
        size = package().tvm.arith.Analyzer().simplify(size)
    return int(size) if isinstance(size, int) or kind_of(size) == "IntImm" else None


def written_by(function: Any) -> set[str]:
    stored = set()
    for node in nodes_of(function.body):
        if kind_of(node) == "BufferStore":
            stored.add(node.buffer.data.name)
        elif name := operator_of(node):
            stored |= {one.name for one in node.args if kind_of(one) == "Var"}
            is_read = name.endswith("region") and int(node.args[1]) == _READ_ONLY
            if _TAKES_ADDRESS.search(name) and not is_read:
                stored |= {one.buffer.data.name for one in node.args if kind_of(one) in ("BufferLoad", "BufferRegion")}
    return {str(buffer.name) for buffer in function.buffer_map.values() if buffer.data.name in stored}


def dtypes_of(function: Any) -> tuple[str, ...]:
    names = (dtype_name(function.buffer_map[one].dtype) for one in function.params if one in function.buffer_map)
    return tuple(dict.fromkeys(names))


def _name(function: Any, parameter: Any) -> str:
    return str(function.buffer_map.get(parameter, parameter).name)


def _variables(function: Any, arguments: Mapping[str, Any]) -> dict[Any, Any]:
    sizes = {}
    for parameter in function.params:
        value = arguments.get(_name(function, parameter))
        if parameter not in function.buffer_map:
            sizes[parameter] = value
        elif isinstance(value, torch.Tensor):
            declared = zip(function.buffer_map[parameter].shape, value.shape, strict=False)
            sizes.update({size: actual for size, actual in declared if kind_of(size) in ("Var", "SizeVar")})
    return {size: tir().IntImm(size.dtype, value) for size, value in sizes.items() if type(value) is int}


def _allocated(function: Any, parameter: Any, arguments: Mapping[str, Any]) -> Any:
    buffer = function.buffer_map[parameter]
    shape = [evaluated(size, function, arguments) for size in buffer.shape]
    dtype = package().engine.param.KernelParam.from_buffer(buffer).torch_dtype()
    return torch.empty(shape, dtype=dtype, device="cuda")


_GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_ANY_REFUSAL: tuple[Resource, ...] = ("grid", "cluster", "cooperative_grid", "threads")


@dataclass
class _Kernel:
    extents: dict[str, Any] = field(default_factory=dict)
    """These are expressions, by the name of their axis."""
    cluster: tuple[int, ...] = (1, 1, 1)
    is_cooperative: bool = False


def dispatch_of(compilation: TileLangCompilation, arguments: Mapping[str, Any] | None, device: Device) -> Dispatch:
    """Returns the dispatch of the kernel that is nearest to being refused. There are no `arguments` before a call."""

    def demand(dispatch: Dispatch) -> tuple[bool, bool, bool, int]:
        is_refused = shape_refusal(dispatch, device, threads=1) is not None
        return is_refused, dispatch.is_cooperative, bool(dispatch.unknown), math.prod(dispatch.grid)

    dispatches = [_dispatch(kernel, compilation, arguments) for kernel in _kernels(compilation)]
    return max(dispatches, key=demand, default=Dispatch(unknown=("grid", "cluster", "cooperative_grid")))


def _dispatch(kernel: _Kernel, compilation: TileLangCompilation, arguments: Mapping[str, Any] | None) -> Dispatch:
    def size_of(axis: str) -> int | None:
        return evaluated(kernel.extents.get(axis, 1), compilation.function, arguments or {})

    sizes = [size_of(axis) for axis in _GRID_AXES]
    # A dynamic grid may have been accepted while the autotuner chose, and be refused only now.
    is_static = all(kind_of(extent) in ("int", "IntImm") for extent in kernel.extents.values())
    return Dispatch(
        grid=tuple(width if size is None else size for size, width in zip(sizes, kernel.cluster, strict=True)),
        cluster=kernel.cluster,
        is_cooperative=kernel.is_cooperative,
        block_depth=size_of("threadIdx.z") or 1,
        skipped=_ANY_REFUSAL if compilation.is_tuned and is_static else (),
        unknown=("grid",) if None in sizes and arguments is not None else (),
    )


@functools.cache
def _kernels(compilation: TileLangCompilation) -> list[_Kernel]:
    """Inner nodes come first, and a kernel's outermost one is the first axis of its grid."""
    kernels, kernel = [], _Kernel()
    for node in nodes_of(compilation.function.body):
        notes = getattr(node, "annotations", None) or {}
        if "cluster_dims" in notes:
            kernel.cluster = tuple(map(int, notes["cluster_dims"]))
        if "tl.launch_threads" in notes:
            kernel.extents["threadIdx.z"] = notes["tl.launch_threads"][2]
        if operator_of(node) == "tl.sync_grid":
            kernel.is_cooperative = True
        if kind_of(node) == "For" and node.thread_binding is not None:
            kernel.extents[str(node.thread_binding.thread_tag)] = node.extent
        elif getattr(node, "attr_key", None) == "thread_extent":  # as older releases write it
            kernel.extents[str(node.node.thread_tag)] = node.value
        if _GRID_AXES[0] in kernel.extents:
            kernels.append(kernel)
            kernel = _Kernel()
    return kernels
