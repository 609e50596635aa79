"""Lowers one TileLang function until its shared memory is laid out, and reads that. It needs no GPU and no nvcc."""

import ast
import contextlib
import functools
import itertools
import linecache
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from shmemdoctor.languages.common import cache_key
from shmemdoctor.languages.interface import Compilation, Goal
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.languages.tilelang.internals import dtype_name, kind_of, nodes_of, operator_of, package, tir
from shmemdoctor.model import Buffer, Footprint, Problem
from shmemdoctor.model.footprint import round_up
from shmemdoctor.source.syntax import parse_file
from shmemdoctor.system.monkeypatches import Monkeypatches

_DYNAMIC = "shared.dyn"
_DYNAMIC_ALIGNMENT = 1024  # as the generated code declares it, so the static part is padded to this
_STATIC_ALIGNMENT = 16
_WITHOUT_EFFECT = ("CACHE", "TMP_DIR", "AUTO_TUNING", "PRINT")


class _Allocation(NamedTuple):
    scope: str
    size: int


def _footprint_of(written: Any, before: Any, after: Any) -> Footprint:
    """Reads one kernel of the `written` function, from its IR before and after TileLang has merged its buffers."""
    merged = _allocations(after)
    dynamic = sum(one.size for one in merged.values() if one.scope == _DYNAMIC)
    tiles, buffers, end, static = _tiles(written), [], 0, static_part(after)
    for name, one in merged.items():
        if one.scope != _DYNAMIC:
            kind = "barrier" if "barrier" in one.scope else "static"
            buffers.append(_described(Buffer(end, one.size, kind, name=name), tiles))
            end = round_up(end + one.size, _STATIC_ALIGNMENT)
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


def static_part(function: Any) -> int:
    """Returns the bytes that come before a lowered kernel's dynamic memory."""
    found = _allocations(function).values()
    end = sum(round_up(one.size, _STATIC_ALIGNMENT) for one in found if one.scope != _DYNAMIC)
    return round_up(end, _DYNAMIC_ALIGNMENT) if any(one.scope == _DYNAMIC for one in found) else end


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
    offsets = dict.fromkeys(sizes, 0)
    if len(sizes) > 1:
        offsets = _bound_offsets(after) or _moved_accesses(before, after)
    buffers = [Buffer(offsets[name], size, "allocation", name=name) for name, size in sizes.items() if name in offsets]
    buffers = [one for one in buffers if one.offset >= 0 and one.offset + one.size <= total]
    end = max((one.offset + one.size for one in buffers), default=0)
    if end < total:
        buffers.append(Buffer(end, total - end, "unattributed"))
    return buffers


def _bound_offsets(after: Any) -> dict[str, int]:
    """Newer releases give each buffer a pointer into the merged one."""
    bound = re.findall(r"(\w+): T\.handle\(.*\) = T\.handle_add_byte_offset\(\S+, (\d+)\)", after.script())
    return {name: int(offset) for name, offset in bound}


def _moved_accesses(before: Any, after: Any) -> dict[str, int]:
    """0.1.8 adds a buffer's offset to each access, so the accesses on both sides are paired."""
    old, new, analyzer = _accesses(before), _accesses(after), package().tvm.arith.Analyzer()
    if len(old) != len(new):
        return {}
    offsets: dict[str, int] = {}
    for (name, index, dtype), (_, moved, _) in zip(old, new, strict=True):
        if name not in offsets:
            shift = analyzer.simplify(getattr(moved, "base", moved) - getattr(index, "base", index))
            if kind_of(shift) == "IntImm":
                offsets[name] = _bytes([shift], dtype)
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
    tile = tiles.get(buffer.name or "")
    if tile is None:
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
    bits = 8 if str(dtype) == "bool" else kind.bits
    return -(-math.prod(map(int, shape)) * int(bits * kind.lanes) // 8)


class _Merged(BaseException):
    """Carries the kernels out of the compiler, which might catch an Exception."""


@contextlib.contextmanager
def _watching_merges(tell: Callable[[Any, Any], None]) -> Iterator[None]:
    """Gives `tell` each module that this thread lowers, before and after its buffers are merged."""
    owner = threading.get_ident()  # a healed program has other threads

    def watched(make_pass: Any, /, *arguments: Any, **options: Any) -> Any:
        merge = make_pass(*arguments, **options)

        def run(module: Any) -> Any:
            merged = merge(module)
            tell(module, merged)
            return merged

        return run if threading.get_ident() == owner else merge

    with Monkeypatches() as patches:
        patches.wrap(package().transform, "MergeSharedMemoryAllocations", watched)
        yield


@dataclass(frozen=True, eq=False)
class TileLangCompilation(Compilation):
    function: Any
    target: Any
    pass_configs: dict[str, Any]
    flags: tuple[str, ...] = ()
    """These are for nvcc."""
    is_tuned: bool = False
    """The autotuner skips a config whatever its error."""

    only_goal: ClassVar[Goal | None] = "allocation"
    slowness: ClassVar[int] = 8

    @classmethod
    def of(cls, function: Any, target: Any, pass_configs: Any, flags: Any) -> "TileLangCompilation":
        """Takes the options in any form that TileLang takes."""
        options = {getattr(name, "value", name): value for name, value in (pass_configs or {}).items()}
        return cls(function, target, options, tuple(internals.listed(flags)))

    @classmethod
    def of_kernel(cls, kernel: Any) -> "TileLangCompilation":
        return cls.of(kernel.prim_func, kernel.target, kernel.pass_configs, kernel.compile_flags)

    @functools.cached_property
    def key(self) -> str:  # type: ignore[override]
        variables = {k: v for k, v in os.environ.items() if k.startswith(("TILELANG_", "TL_")) and "PATH" not in k}
        settings = {k: v for k, v in variables.items() if not any(word in k for word in _WITHOUT_EFFECT)}
        options = sorted(map(str, {**self.pass_configs, **settings}.items()))
        text = self.function.script(show_meta=True)  # the metadata holds the layouts that the author gives
        return cache_key(internals.version(), self.target, options, self.flags, self.is_tuned, self._sites, text)

    def measure(self, goal: Goal, scratch: str) -> Footprint:
        try:
            before, after = self._merge()
        except MemoryError:
            raise
        except Exception as error:
            return Footprint(problem=Problem("rejected" if self.is_tuned else "error", reason_of(error)))
        return self._footprint(before, after)

    def measure_during(self, compile_: Callable[[], object]) -> Footprint:
        """Reads the footprint from a compile of this function that is made anyway, since lowering can take minutes."""
        merges: list[tuple[Any, Any]] = []
        with _watching_merges(lambda before, after: merges.append((before, after))):
            compile_()
        return self._footprint(*merges[0])

    def _footprint(self, before: Any, after: Any) -> Footprint:
        try:
            kernels = [_footprint_of(self.function, before[name], one) for name, one in after.functions.items()]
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
        def stop(before: Any, after: Any) -> None:
            raise _Merged(before, after)

        tilelang = internals.package()
        with _watching_merges(stop):
            try:
                with tilelang.tvm.transform.PassContext(opt_level=3, config=self.pass_configs), self.target:
                    tilelang.lower(self.function, target=self.target)
            except _Merged as merged:
                return merged.args
        raise RuntimeError(f"its buffers were never merged, as they are in TileLang {internals.KNOWN_TO_WORK}")

    @functools.cached_property
    def _sites(self) -> dict[str, tuple[str, int]]:
        """Returns the line that allocates each buffer, which the IR does not keep."""
        code = internals.written_code(self.function)
        if code is None:
            return {}
        nodes = [node for node in ast.walk(parse_file(code.co_filename)) if isinstance(node, ast.Assign)]
        found = {}
        for node in sorted(nodes, key=lambda one: (one.lineno >= code.co_firstlineno, -one.lineno)):
            if isinstance(node.value, ast.Call) and "alloc_" in ast.unparse(node.value.func):
                found[ast.unparse(node.targets[0])] = code.co_filename, node.lineno
        return found

    def _with_source(self, buffer: Buffer) -> Buffer:
        site = self._sites.get(buffer.name or "")
        if site is None:
            return buffer
        return replace(buffer, source="{}:{}".format(*site), code=linecache.getline(*site).strip())


def reason_of(error: Exception) -> str:
    """A stack of TVM's may come before the reason, and an excerpt of the source after it."""
    text = str(error).partition("\n  --> ")[0].strip()
    return f"{type(error).__name__}: {' '.join(text.splitlines()[-1:])[:400]}"
