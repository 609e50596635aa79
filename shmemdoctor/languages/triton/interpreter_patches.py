"""Makes Triton's CPU interpreter run kernels that were defined for the compiler. Importing this patches Triton.

The patches add what the interpreter lacks: arithmetic on bf16 and fp8, the common functions of libdevice, and a watch
that stops a kernel which leaves its tensors or cannot finish in time.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
import math
import re
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.languages.triton.launcher_shims import constexpr_names
from shmemdoctor.source.syntax import scope_of
from shmemdoctor.system import debug

_TORCH_NAMES = {
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}
_MOVES_BITS = re.compile(
    r"load|store|scatter|gather|bitcast|ptr|atomic|splat|broadcast|reshape|trans|expand|select|cat|join|split|scaled"
)
_CASTS = ("create_si_to_fp", "create_ui_to_fp", "create_fp_to_si", "create_fp_to_ui", "create_fp_ext")
_NARROWING = ("create_fp_trunc", "create_fp_to_fp")
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rint")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "fmod", "copysign")},
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "fast_tanhf": np.tanh,
    "fast_dividef": np.divide,
    "div_rn": np.divide,
    "pow": np.power,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: torch.erf(torch.tensor(x)).numpy(),
}
# Each way to reach memory, with what it does and how many arguments after the pointers its mask comes.
_ACCESSES = {
    "create_masked_load": ("reads", 1),
    "create_masked_store": ("writes", 2),
    "create_atomic_rmw": ("writes", 2),
    "create_atomic_cas": ("writes", None),
}
_SAMPLE_SECONDS = 1.5
_builder = interpreter.interpreter_builder


class AccessObserver(Protocol):
    def program_starts(self) -> None: ...

    def accessed(self, addresses: Any, width: int, *, writes: bool) -> None: ...


class Watch:
    """Watches one launch. Of its grid only `programs` run, or with None all of them."""

    current: ClassVar["Watch"]

    def __init__(
        self,
        grid: tuple[int, ...],
        programs: Sequence[tuple[int, ...]] | None,
        storages: Sequence[torch.UntypedStorage],
        seconds: float,
        observer: AccessObserver | None,
    ) -> None:
        self.grid, self.programs, self._observer = grid, programs, observer
        extents = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
        self._starts = np.array([0, *(start for start, _ in extents)], dtype=np.uint64)
        self._ends = np.maximum.accumulate(np.array([0, *(end for _, end in extents)], dtype=np.uint64))
        self._count = math.prod(grid) if programs is None else len(programs)
        self._done, self._started, self._seconds = 0, time.monotonic(), seconds

    def program_starts(self) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed > _SAMPLE_SECONDS and self._done > 1 and elapsed / self._done * self._count > 2 * self._seconds:
            raise self._too_slow()
        self._done += 1
        if self._observer:
            self._observer.program_starts()

    def accessed(self, addresses: Any, width: int, verb: str) -> None:
        if time.monotonic() - self._started > self._seconds:
            raise self._too_slow()
        if addresses.size and not self._holds(addresses, width):
            raise OutOfBoundsError(f"{verb} out of bounds")
        if self._observer:
            self._observer.accessed(addresses, width, writes=verb == "writes")

    def _holds(self, addresses: Any, width: int) -> bool:
        low, high = addresses.min(), addresses.max()
        if int(high) + width <= int(self._ends[np.searchsorted(self._starts, low, side="right") - 1]):
            return True  # all are in one storage
        ends = self._ends[np.searchsorted(self._starts, addresses, side="right") - 1]
        return not np.any((addresses >= ends) | (addresses + np.uint64(width) > ends))

    def _too_slow(self) -> InterpreterError:
        return InterpreterError(f"it takes more than {self._seconds:g} s on the CPU interpreter")


def run(function: Any, arguments: dict[str, Any], watch: Watch) -> None:
    """Runs the programs that the watch has chosen."""
    _patch_accesses()
    Watch.current = watch
    grid = watch.grid if watch.programs is None else (len(watch.programs), 1, 1)
    constexprs = set(constexpr_names(function))
    given = {name: value if name in constexprs else _as_runtime_value(value) for name, value in arguments.items()}
    executor = interpreter.GridExecutor(_with_plain_parameters(_rewritten(function.fn)), function.arg_names, grid)
    executor.constexprs = constexprs
    # The tensors are on the CPU already: no copies there and back.
    executor._init_args_hst = lambda args, kwargs=None: args if kwargs is None else (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    executor(**given)


def _with_plain_parameters(function: Any) -> Any:
    """The interpreter knows no `*args` or keyword-only parameters. All are given by name, so each can be plain."""
    code = function.__code__
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    if count == code.co_argcount:
        return function
    code = code.replace(co_flags=code.co_flags & ~inspect.CO_VARARGS, co_argcount=count, co_kwonlyargcount=0)
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def _as_runtime_value(value: Any) -> Any:
    """The interpreter leaves floats as Python's, which have no `.to`, and before 3.7 it mistypes booleans."""
    if isinstance(value, (bool, float)):
        return _scalar(value, tl.int1, np.bool_) if isinstance(value, bool) else _scalar(value, tl.float32, np.float32)
    return value


def _scalar(value: float, kind: Any, storage: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=storage), kind), kind)


def _counter(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """Stands for `range`. The interpreter counts with Python's integers, which have no `.to` and round downward."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    counts = range(start, end, 1 if step is None else step)
    is_wide = any(getattr(one, "dtype", None) == tl.int64 for one in (start, end, step)) or abs(counts.stop) >= 2**31
    return (_scalar(count, *((tl.int64, np.int64) if is_wide else (tl.int32, np.int32))) for count in counts)


@functools.cache
def _rewritten(function: Any) -> Any:
    names = function.__globals__
    names.update({name: scope_of(function)[name] for name in function.__code__.co_freevars})
    # `exp = tl.exp` at import time still names the compiler's version.
    for name, value in list(names.items()):
        if inspect.isfunction(value):
            names[name] = _interpreted_builtin(value) or value
    interpreted = interpreter.InterpretedFunction(function)
    rewritten = interpreted.rewrite() if hasattr(interpreted, "rewrite") else function
    # The host's code in that module keeps Python's own range.
    scope = {"range": _counter, **rewritten.__globals__}
    counting = types.FunctionType(rewritten.__code__, scope, None, rewritten.__defaults__, rewritten.__closure__)
    counting.__kwdefaults__ = rewritten.__kwdefaults__
    return counting


def _interpreted_builtin(function: Any) -> Any:
    if "libdevice" in str(function.__module__):
        return _libdevice_function(function.__name__) if function.__name__ in _LIBDEVICE else None
    if not tl.core.is_builtin(function):
        return None
    return next((getattr(home, function.__name__) for home in (tl, tl.math) if hasattr(home, function.__name__)), None)


def _can_store() -> bool:
    """Tells whether the interpreter can store. Those of 3.0 and 3.1 misread the arrays of NumPy 2, without a word."""
    memory, values = np.zeros(4, np.float32), np.arange(1, 5, dtype=np.float32)
    addresses = np.arange(4, dtype=np.uint64) * np.uint64(4) + np.uint64(memory.ctypes.data)
    interpreter._interpreter.store(addresses, values, np.ones(4, bool))
    return bool((memory == values).all())


def _memory_at(addresses: Any, dtype: Any) -> tuple[Any, Any]:
    """Returns an array with an element at every byte from the lowest address on, and the addresses' places in it."""
    low, width = int(addresses.min()), np.dtype(dtype).itemsize
    places = (addresses - np.uint64(low)).astype(np.int64)
    count = int(places.max()) + 1
    return np.ndarray(count, dtype, (ctypes.c_char * (count - 1 + width)).from_address(low), strides=(1,)), places


def _load(addresses: Any, mask: Any, other: Any, dtype: Any) -> Any:
    values, mask = np.broadcast_to(other, addresses.shape).astype(dtype), np.broadcast_to(mask, addresses.shape) != 0
    if mask.any():
        memory, places = _memory_at(addresses[mask], dtype)
        values[mask] = memory[places]
    return values


def _store(addresses: Any, values: Any, mask: Any) -> None:
    values, mask = np.broadcast_to(values, addresses.shape), np.broadcast_to(mask, addresses.shape) != 0
    if mask.any():
        memory, places = _memory_at(addresses[mask], values.dtype)
        memory[places] = values[mask]


def _add_atomically(operation: Any, addresses: Any, values: Any, mask: Any, _order: Any) -> Any:
    if operation.name not in ("ADD", "FADD"):
        raise NotImplementedError(f"this atomic with NumPy {np.__version__}")
    values, before = np.broadcast_to(values, addresses.shape), np.zeros(addresses.shape, values.dtype)
    for at in map(tuple, np.argwhere(np.broadcast_to(mask, addresses.shape))):
        memory, _ = _memory_at(addresses[at], values.dtype)
        before[at] = memory[0]
        memory[0] += values[at]
    return before


def _patch_language() -> None:
    """Patches the language once, where Triton does it on every call of every function."""
    debug.log("patch", "triton.language, for the CPU interpreter")
    for language in (tl, tl.core):  # before 3.2 it takes one at a time
        interpreter._patch_lang(types.FunctionType((lambda: None).__code__, {"tl": language}))
    interpreter._patch_lang = lambda *_: types.SimpleNamespace(restore=lambda: None)
    tl.range = tl.core.range = _counter
    JITFunction.__call__ = lambda function, *args, **kwargs: _rewritten(function.fn)(*args, **kwargs)
    # NumPy 2.4 no longer makes an int of a one-element array, which Triton 3.6 and older rely on for loop bounds.
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
    if not _can_store():
        interpreter._interpreter = types.SimpleNamespace(load=_load, store=_store, atomic_rmw=_add_atomically)
    _patch_narrow_floats()
    for name in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        with contextlib.suppress(ImportError):
            vars(importlib.import_module(name)).update({one: _libdevice_function(one) for one in _LIBDEVICE})


@functools.cache
def _patch_accesses() -> None:
    """Tells the current watch of each access and each program, and gives a chosen program its place in the grid."""
    enter = _builder.set_grid_idx

    def enter_chosen(*index: int) -> None:
        watch = Watch.current
        watch.program_starts()
        _builder.set_grid_dim(*watch.grid)
        enter(*(index if watch.programs is None else watch.programs[index[0]]))

    _builder.set_grid_idx = enter_chosen
    for name, (verb, mask_after) in _ACCESSES.items():
        setattr(_builder, name, functools.partial(_watched, getattr(_builder, name), verb, mask_after))


def _watched(access: Any, verb: str, mask_after: int | None, *args: Any, **kwargs: Any) -> Any:
    at = next(index for index, value in enumerate(args) if isinstance(value, interpreter.TensorHandle))
    addresses = args[at].data
    if mask_after is not None:
        addresses = addresses[np.broadcast_to(args[at + mask_after].data, addresses.shape).astype(bool)]
    Watch.current.accessed(addresses, max(1, args[at].get_element_ty().primitive_bitwidth // 8), verb)
    return access(*args, **kwargs)


def _libdevice_function(name: str) -> Callable[..., Any]:
    def function(*operands: Any, **_: Any) -> Any:
        values = [
            _widened(one.handle).data if isinstance(one, tl.tensor) else getattr(one, "value", one) for one in operands
        ]
        result = np.asarray(_LIBDEVICE[name](*values))
        kind = tl.int1 if result.dtype == bool else tl.float32
        handle = interpreter.TensorHandle(result if kind is tl.int1 else result.astype(np.float32), kind)
        blocked = any(isinstance(one, tl.tensor) and one.type.is_block() for one in operands)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if blocked else kind)

    return function


def _patch_narrow_floats() -> None:
    """Implements arithmetic on bf16 and fp8, which the interpreter stores as integers and computes with as such.

    Every operation but a move of bits gets fp32 operands, and its result is rounded back.
    """
    for name in dir(_builder):
        if name in (*_CASTS, *_NARROWING):
            setattr(_builder, name, functools.partial(_cast, getattr(_builder, name)))
        elif name.startswith("create_") and not _MOVES_BITS.search(name):
            setattr(_builder, name, functools.partial(_compute, getattr(_builder, name), name == "create_dot"))
    _builder.get_bf16 = lambda value: _narrowed(_builder.get_fp32(value), tl.bfloat16)
    _builder.create_atomic_rmw = functools.partial(_atomic, _builder.create_atomic_rmw)
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        kind.apply = functools.partialmethod(_reduce, kind.apply)


def _is_narrow(handle: Any) -> bool:
    data = getattr(handle, "data", None)
    return isinstance(data, (np.ndarray, np.generic)) and handle.dtype.name in _TORCH_NAMES and data.dtype.kind == "u"


def _widened(handle: Any) -> Any:
    if not _is_narrow(handle):
        return handle
    return type(handle)(np.asarray(_values(handle.dtype.name)[handle.data]), tl.float32)


def _narrowed(handle: Any, kind: Any) -> Any:
    dtype = getattr(torch, _TORCH_NAMES[kind.name])
    values = torch.tensor(np.asarray(handle.data, dtype=np.float32))
    if dtype.itemsize == 1:  # the GPU saturates
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    bits = values.to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    return type(handle)(bits.view(f"u{dtype.itemsize}"), kind)


@functools.cache
def _values(name: str) -> Any:
    """Returns the value of each pattern of bits."""
    dtype = getattr(torch, _TORCH_NAMES[name])
    patterns = np.arange(1 << 8 * dtype.itemsize).astype(f"i{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy()


def _cast(original: Any, source: Any, target: Any, *rest: Any) -> Any:
    if target.scalar.name in _TORCH_NAMES:
        return _narrowed(_widened(source), target.scalar)
    return _builder.cast_impl(_widened(source), target) if _is_narrow(source) else original(source, target, *rest)


def _compute(original: Any, accumulates: bool, *args: Any, **kwargs: Any) -> Any:
    narrow = [operand for operand in args if _is_narrow(operand)]
    if not narrow:
        return original(*args, **kwargs)
    result = original(*map(_widened, args), **kwargs)
    if result is None or result.data.dtype.kind != "f" or (accumulates and not _is_narrow(args[2])):
        return result
    return _narrowed(result, narrow[-1].dtype)


def _atomic(original: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    if not _is_narrow(value):
        return original(operation, pointers, value, mask, *rest)
    if operation.name != "FADD" or np.unique(pointers.data[mask.data]).size != np.count_nonzero(mask.data):
        raise NotImplementedError(f"this atomic on {value.dtype.name}")
    before = _builder.create_masked_load(pointers, mask, None, None, None, False)
    _builder.create_masked_store(pointers, _builder.create_fadd(before, value), mask, None, None)
    return before


def _reduce(operations: Any, original: Any, operands: Any) -> Any:
    tensors = list(operands) if isinstance(operands, (tuple, list)) else [operands]
    narrow = next((tensor.dtype for tensor in tensors if _is_narrow(getattr(tensor, "handle", None))), None)
    if narrow is None:
        return original(operations, operands)
    wide = tuple(tensor.to(tl.float32) if _is_narrow(tensor.handle) else tensor for tensor in tensors)
    results = original(operations, wide if isinstance(operands, (tuple, list)) else wide[0])
    if not isinstance(results, (tuple, list)):
        return results.to(narrow)
    return tuple(result.to(given.dtype) for result, given in zip(results, tensors, strict=True))


_patch_language()
