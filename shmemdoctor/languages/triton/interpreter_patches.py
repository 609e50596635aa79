"""Makes Triton's CPU interpreter run kernels that were defined for the compiler. Importing this patches Triton.

Stops an interpreted kernel that leaves its tensors, or that cannot finish in time.

Supplies the common functions of libdevice, which the interpreter does not have.

Implements arithmetic on bf16 and fp8 for the interpreter.

It stores them as integers and, without a word, computes with those. Here every operation but a move of bits gets
fp32 operands, and its result is rounded back.
"""

import contextlib
import functools
import inspect
import re
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from shmemdoctor.languages.interface import InterpreterError, OutOfBoundsError
from shmemdoctor.source.syntax import scope_of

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


def is_narrow(handle: Any) -> bool:
    data = getattr(handle, "data", None)
    return isinstance(data, (np.ndarray, np.generic)) and handle.dtype.name in _TORCH_NAMES and data.dtype.kind == "u"


def widened(handle: Any) -> Any:
    if not is_narrow(handle):
        return handle
    return type(handle)(np.asarray(_values(handle.dtype.name)[handle.data]), tl.float32)


def narrowed(handle: Any, kind: Any) -> Any:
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


def install(interpreter: Any, builder: Any) -> None:
    for name in dir(builder):
        if name in (*_CASTS, *_NARROWING):
            setattr(builder, name, functools.partial(_cast, getattr(builder, name), builder.cast_impl))
        elif name.startswith("create_") and not _MOVES_BITS.search(name):
            setattr(builder, name, functools.partial(_compute, getattr(builder, name), name == "create_dot"))
    builder.get_bf16 = lambda value: narrowed(builder.get_fp32(value), tl.bfloat16)
    builder.create_atomic_rmw = functools.partial(_atomic, builder.create_atomic_rmw, builder)
    for kind in (interpreter.ReduceOps, interpreter.ScanOps):
        kind.apply = functools.partialmethod(_reduce, kind.apply)


def _cast(original: Any, plain_cast: Any, source: Any, target: Any, *rest: Any) -> Any:
    if target.scalar.name in _TORCH_NAMES:
        return narrowed(widened(source), target.scalar)
    return plain_cast(widened(source), target) if is_narrow(source) else original(source, target, *rest)


def _compute(original: Any, accumulates: bool, *args: Any, **kwargs: Any) -> Any:
    narrow = [operand for operand in args if is_narrow(operand)]
    if not narrow:
        return original(*args, **kwargs)
    result = original(*map(widened, args), **kwargs)
    if result is None or result.data.dtype.kind != "f" or (accumulates and not is_narrow(args[2])):
        return result
    return narrowed(result, narrow[-1].dtype)


def _atomic(original: Any, builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    if not is_narrow(value):
        return original(operation, pointers, value, mask, *rest)
    if operation.name != "FADD" or np.unique(pointers.data[mask.data]).size != np.count_nonzero(mask.data):
        raise NotImplementedError(f"this atomic on {value.dtype.name}")
    before = builder.create_masked_load(pointers, mask, None, None, None, False)
    builder.create_masked_store(pointers, builder.create_fadd(before, value), mask, None, None)
    return before


def _reduce(operations: Any, original: Any, operands: Any) -> Any:
    tensors = list(operands) if isinstance(operands, (tuple, list)) else [operands]
    narrow = next((tensor.dtype for tensor in tensors if is_narrow(getattr(tensor, "handle", None))), None)
    if narrow is None:
        return original(operations, operands)
    wide = tuple(tensor.to(tl.float32) if is_narrow(tensor.handle) else tensor for tensor in tensors)
    results = original(operations, wide if isinstance(operands, (tuple, list)) else wide[0])
    if not isinstance(results, (tuple, list)):
        return results.to(narrow)
    return tuple(result.to(given.dtype) for result, given in zip(results, tensors, strict=True))


_OPERATIONS: dict[str, Callable[..., Any]] = {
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


def _elementwise(operation: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any, **_: Any) -> Any:
        values = [
            widened(one.handle).data if isinstance(one, tl.tensor) else getattr(one, "value", one) for one in operands
        ]
        result = np.asarray(operation(*values))
        kind = tl.int1 if result.dtype == bool else tl.float32
        handle = interpreter.TensorHandle(result if kind is tl.int1 else result.astype(np.float32), kind)
        blocked = any(isinstance(one, tl.tensor) and one.type.is_block() for one in operands)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if blocked else kind)

    return function


FUNCTIONS = {name: _elementwise(operation) for name, operation in _OPERATIONS.items()}


_builder = interpreter.interpreter_builder
_chosen: dict[str, Any] = {}
_ACCESSES = {
    "create_masked_load": ("reads", 1),
    "create_masked_store": ("writes", 2),
    "create_atomic_rmw": ("writes", 2),
    "create_atomic_cas": ("writes", None),
}


def run(function: Any, arguments: dict[str, Any], grid: tuple[int, ...], programs: Sequence[Any] | None) -> None:
    """Runs these programs of the grid, or with None all of them."""
    _chosen.update(grid=grid, programs=programs)
    grid = grid if programs is None else (len(programs), 1, 1)
    constexprs = {function.arg_names[index] for index in function.constexprs}
    given = {name: value if name in constexprs else _as_runtime_value(value) for name, value in arguments.items()}
    executor = interpreter.GridExecutor(_with_plain_parameters(_rewritten(function)), function.arg_names, grid)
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


def before_access(check: Callable[[Any, int, str], None]) -> None:
    """`check` gets the addresses that are not masked, the width of an element, and a verb."""

    def guarded(access: Any, verb: str, mask_after: int | None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            at = next(index for index, value in enumerate(args) if isinstance(value, interpreter.TensorHandle))
            addresses = args[at].data
            if mask_after is not None:
                addresses = addresses[np.broadcast_to(args[at + mask_after].data, addresses.shape).astype(bool)]
            check(addresses, max(1, args[at].get_element_ty().primitive_bitwidth // 8), verb)
            return access(*args, **kwargs)

        return call

    for name, (verb, mask_after) in _ACCESSES.items():
        setattr(_builder, name, guarded(getattr(_builder, name), verb, mask_after))


def before_program(check: Callable[[], None]) -> None:
    enter = _builder.set_grid_idx

    def checked(*index: int) -> None:
        check()
        _builder.set_grid_dim(*_chosen["grid"])
        enter(*(index if _chosen["programs"] is None else _chosen["programs"][index[0]]))

    _builder.set_grid_idx = checked


def _as_runtime_value(value: Any) -> Any:
    """The interpreter leaves floats as Python's, which have no `.to`, and before 3.7 it mistypes booleans."""
    if isinstance(value, (bool, float)):
        kind, storage = (tl.int1, np.bool_) if isinstance(value, bool) else (tl.float32, np.float32)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=storage), kind), kind)
    return value


@functools.cache
def _rewritten_function(function: Any) -> Any:
    names = function.__globals__
    names.update({name: scope_of(function)[name] for name in function.__code__.co_freevars})
    # `exp = tl.exp` at import time still names the compiler's version.
    for name, value in list(names.items()):
        if inspect.isfunction(value) and (replacement := _interpreted_builtin(value)):
            names[name] = replacement
    interpreted = interpreter.InterpretedFunction(function)
    return interpreted.rewrite() if hasattr(interpreted, "rewrite") else function


def _rewritten(function: Any) -> Any:
    return _rewritten_function(function.fn)


def _interpreted_builtin(function: Any) -> Any:
    if "libdevice" in str(function.__module__):
        return FUNCTIONS.get(function.__name__)
    if not tl.core.is_builtin(function):
        return None
    return next((getattr(home, function.__name__) for home in (tl, tl.math) if hasattr(home, function.__name__)), None)


def works() -> bool:
    """Built against NumPy 1, the interpreters of 3.0 and 3.1 misread the arrays of NumPy 2, without a word."""
    memory, values = np.zeros(4, np.float32), np.arange(1, 5, dtype=np.float32)
    addresses = np.arange(4, dtype=np.uint64) * np.uint64(4) + np.uint64(memory.ctypes.data)
    interpreter._interpreter.store(addresses, values, np.ones(4, bool))
    return bool((memory == values).all())


def _patch_language() -> None:
    """Patches the language once, where Triton does it on every call of every function."""
    for language in (tl, tl.core):  # before 3.2 it takes one at a time
        interpreter._patch_lang(types.FunctionType((lambda: None).__code__, {"tl": language}))
    interpreter._patch_lang = lambda *_: types.SimpleNamespace(restore=lambda: None)
    JITFunction.__call__ = lambda function, *args, **kwargs: _rewritten(function)(*args, **kwargs)
    # NumPy 2.4 no longer makes an int of a one-element array, which Triton 3.6 and older rely on for loop bounds.
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
    install(interpreter, _builder)
    for name in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        with contextlib.suppress(ImportError):
            vars(__import__(name, fromlist=["_"])).update(FUNCTIONS)


_patch_language()


_SAMPLE_SECONDS = 1.5


class Observer(Protocol):
    def program_starts(self) -> None: ...

    def accessed(self, addresses: Any, width: int, *, writes: bool) -> None: ...


class Guards:
    def __init__(self) -> None:
        before_access(self._check_access)
        before_program(self._check_time)

    def watch(self, storages: Sequence[Any], programs: int, seconds: float, observer: Observer | None) -> None:
        self._observer = observer
        extents = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
        self._starts = np.array([0, *(start for start, _ in extents)], dtype=np.uint64)
        self._ends = np.maximum.accumulate(np.array([0, *(end for _, end in extents)], dtype=np.uint64))
        self._programs, self._done = programs, 0
        self._started, self._seconds = time.monotonic(), seconds

    def _check_access(self, addresses: Any, width: int, verb: str) -> None:
        if time.monotonic() - self._started > self._seconds:
            raise self._too_slow()
        if addresses.size:
            self._check_bounds(addresses, width, verb)
        if self._observer:
            self._observer.accessed(addresses, width, writes=verb == "writes")

    def _check_bounds(self, addresses: Any, width: int, verb: str) -> None:
        low, high = addresses.min(), addresses.max()
        if int(high) + width <= int(self._ends[np.searchsorted(self._starts, low, side="right") - 1]):
            return
        ends = self._ends[np.searchsorted(self._starts, addresses, side="right") - 1]
        if np.any((addresses >= ends) | (addresses + np.uint64(width) > ends)):
            raise OutOfBoundsError(f"{verb} out of bounds")

    def _check_time(self) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed > _SAMPLE_SECONDS and self._done > 1 and elapsed / self._done * self._programs > 2 * self._seconds:
            raise self._too_slow()
        self._done += 1
        if self._observer:
            self._observer.program_starts()

    def _too_slow(self) -> InterpreterError:
        return InterpreterError(f"it takes more than {self._seconds:g} s on the CPU interpreter")


guards = functools.cache(Guards)
