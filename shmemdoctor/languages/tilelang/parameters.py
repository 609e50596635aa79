"""Works out a launch's tensors from its function: the outputs that TileLang would allocate, and what it writes."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from shmemdoctor.languages.tilelang.internals import dtype_name, kind_of, nodes_of, operator_of, package, tir

_TAKES_ADDRESS = re.compile(r"address_of|access_ptr|atomic|copy|fill|region|extern|store|stg")
_READ_ONLY = 1


def with_outputs(function: Any, outputs: Sequence[int], given: Sequence[Any]) -> dict[str, Any]:
    """Returns every argument by name. An output's shape may depend on the sizes of the inputs."""
    inputs = [parameter for number, parameter in enumerate(function.params) if number not in outputs]
    if len(given) != len(inputs):
        raise ValueError(f"Kernel expected {len(inputs)} inputs, but {len(given)} are provided.")
    passed, sizes = dict(zip(map(_key, inputs), given, strict=True)), {}
    for parameter, value in zip(inputs, given, strict=True):
        if parameter not in function.buffer_map:
            sizes[parameter] = value
        elif isinstance(value, torch.Tensor):
            declared = zip(function.buffer_map[parameter].shape, value.shape, strict=False)
            sizes.update({size: actual for size, actual in declared if kind_of(size) in ("Var", "SizeVar")})
    named = {}
    for parameter in function.params:
        buffer = function.buffer_map.get(parameter)
        name = str((parameter if buffer is None else buffer).name)
        named[name] = passed[_key(parameter)] if _key(parameter) in passed else _allocated(buffer, sizes)
    return named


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


def _allocated(buffer: Any, sizes: dict[Any, Any]) -> Any:
    known = {size: tir().IntImm(size.dtype, value) for size, value in sizes.items() if type(value) is int}
    analyzer = package().tvm.arith.Analyzer()
    shape = [int(analyzer.simplify(tir().stmt_functor.substitute(size, known))) for size in buffer.shape]
    dtype = package().engine.param.KernelParam.from_buffer(buffer).torch_dtype()
    return torch.empty(shape, dtype=dtype, device="cuda")


def _key(parameter: Any) -> int:
    """Comparing two of TVM's variables builds an expression, so they are told apart by their hashes."""
    return hash(parameter)
