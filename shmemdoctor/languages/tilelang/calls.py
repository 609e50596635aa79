"""Reads from a TileLang function what a call of it takes and writes, and what it asks of the driver."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shmemdoctor.analysis.verdicts import shape_refusal
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation
from shmemdoctor.languages.tilelang.internals import dtype_name, kind_of, nodes_of, operator_of, package, tir
from shmemdoctor.model import (
    Device,
    Dispatch,
    Resource,
)

_TAKES_ADDRESS = re.compile(r"address_of|access_ptr|atomic|copy|fill|region|extern|store|stg")
_READ_ONLY = 1
_GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_ANY_REFUSAL: tuple[Resource, ...] = ("grid", "cluster", "cooperative_grid", "threads")


def with_outputs(function: Any, outputs: Sequence[int], given: Sequence[Any]) -> dict[str, Any]:
    """Returns every argument by name. An output's shape may depend on the sizes of the inputs."""
    inputs = [parameter for number, parameter in enumerate(function.params) if number not in outputs]
    if len(given) != len(inputs):
        raise ValueError(f"Kernel expected {len(inputs)} inputs, but {len(given)} are provided.")
    passed = {_name(function, parameter): value for parameter, value in zip(inputs, given, strict=True)}
    blanks = {_name(function, function.params[n]): _allocated(function, function.params[n], passed) for n in outputs}
    arguments, in_order = passed | blanks, (_name(function, one) for one in function.params)
    return {name: arguments[name] for name in in_order}


def _evaluated(size: Any, function: Any, arguments: Mapping[str, Any]) -> int | None:
    """Works out an expression of the function's scalars and dynamic shapes, or returns None if it needs more."""
    if not isinstance(size, int) and kind_of(size) != "IntImm":
        size = tir().stmt_functor.substitute(size, _variables(function, arguments))
        size = package().tvm.arith.Analyzer().simplify(size)
    return int(size) if isinstance(size, int) or kind_of(size) == "IntImm" else None


@functools.cache
def written_by(compilation: TileLangCompilation) -> set[str]:
    """Returns the arguments that the kernel may write to."""
    function, stored = compilation.function, set()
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
    shape = [_evaluated(size, function, arguments) for size in buffer.shape]
    dtype = package().engine.param.KernelParam.from_buffer(buffer).torch_dtype()
    return torch.empty(shape, dtype=dtype, device="cuda")


@dataclass
class _WrittenKernel:
    extents: dict[str, Any] = field(default_factory=dict)
    """These are expressions, by the name of their axis."""
    cluster: tuple[int, ...] = (1, 1, 1)
    is_cooperative: bool = False


def dispatch_of(compilation: TileLangCompilation, arguments: Mapping[str, Any] | None, device: Device) -> Dispatch:
    """Returns the dispatch of the kernel that is nearest to being refused. There are no `arguments` before a call."""

    def demand(dispatch: Dispatch) -> tuple[bool, bool, bool, int]:
        is_refused = shape_refusal(dispatch, device, threads=1) is not None
        return is_refused, dispatch.is_cooperative, bool(dispatch.unknown), math.prod(dispatch.grid)

    dispatches = [_dispatch(kernel, compilation, arguments) for kernel in kernels_of(compilation)]
    return max(dispatches, key=demand, default=Dispatch(unknown=("grid", "cluster", "cooperative_grid")))


def _dispatch(
    kernel: _WrittenKernel, compilation: TileLangCompilation, arguments: Mapping[str, Any] | None
) -> Dispatch:
    def size_of(axis: str) -> int | None:
        return _evaluated(kernel.extents.get(axis, 1), compilation.function, arguments or {})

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
def kernels_of(compilation: TileLangCompilation) -> list[_WrittenKernel]:
    """Inner nodes come first, and a kernel's outermost one is the first axis of its grid."""
    kernels, kernel = [], _WrittenKernel()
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
            kernel = _WrittenKernel()
    return kernels
