"""Intercepts torch's operators. Small ones run on the CPU, and large ones are skipped and marked."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up import floats
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import blank_result, lazy_zeros, named_arguments
from shmemdoctor.virtual_gpu import budget, distributed, extensions, library_types, precompiled
from shmemdoctor.virtual_gpu.library_types import CustomOps, only_calls_torch
from shmemdoctor.virtual_gpu.reads import Reads

_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_SHAPE_ONLY = (
    _BLANK | _ZEROS | {"ones_like", "full_like", "rand_like", "randn_like", "randint_like", "new_ones", "new_full"}
)
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_RANDOM = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_"}
_ALIASES = {"_unsafe_view", "set_", "lift_fresh"}
_BLOCK_SPARSE = {"mm", "addmm"}
_SIZED_BY_VALUES = ("_pack_padded_sequence", "_to_sparse", "_nested_tensor_from_mask", "_coalesce")  # and not tagged
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_EAGER = torch._C.DispatchKey.CompositeExplicitAutograd
_LAID_OUT_OTHERWISE = {"_linalg_svd", "linalg_eig", "_fft_c2c", "_fft_r2c", "_fft_c2r"}  # by CUDA's libraries
_NEED_ONE_DEVICE = {"mm", "bmm", "addmm", "baddbmm", "cat", "stack", "embedding", "gather", "convolution"}
_FUSED_ATTENTION = {f"_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")}
_INDEXING = {"index", "_unsafe_index"}


class _Operation(NamedTuple):
    """Describes one call of an operator, with the storages that it is given and the place of its results."""

    name: str
    func: Any
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Any]
    place: int | None

    def has_tag(self, tag: Any) -> bool:
        return tag in getattr(self.func, "tags", ())

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def blank(self) -> Any:
        return blank_result(self.func, self.args, self.kwargs)

    def written(self) -> list[Any]:
        args, kwargs = self.args, self.kwargs
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_parameters(self.func)]

    def skip(self) -> Any:
        """Returns what the operator would, with nothing computed."""
        written = self.written()
        if not written:
            return self.blank()
        if any(not tensor.numel() for tensor in marks.tensors_in([self.kwargs.get("out")])):
            raise NotImplementedError  # it would be resized
        returns = self.func._schema.returns
        if len(returns) > len(written) or any(one.alias_info is None for one in returns):
            if self.func.namespace == "aten":
                raise NotImplementedError
            return self.blank()
        if len(returns) > 1:
            return tuple(written)
        return written[0] if returns else None

    def compute(self) -> Any:
        """Gives the result CUDA's strides, as torch's meta kernels have them. A kernel is specialized by those."""
        if self.name in _FUSED_ATTENTION:
            return _fill_attention(self.blank(), self.func, self.args, self.kwargs)
        result = _run_on_cpu(self.name, self.func, self.args, self.kwargs)
        if self.place is None or self.name not in _LAID_OUT_OTHERWISE or _written_parameters(self.func):
            return result
        copy = self.blank()
        for target, source in zip(marks.tensors_in([copy]), marks.tensors_in([result]), strict=True):
            target.copy_(source)
        return copy

    def is_on_meta(self) -> bool:
        asked = getattr(self.kwargs.get("device"), "type", None)
        return asked == "meta" or any(tensor.is_meta for tensor in marks.tensors_in(self.args))

    def deciding(self, origins: marks.Origins) -> marks.Origins:
        """Returns those of the inputs' origins whose values reach the host, as a number or as the result's shape."""
        if self.name in _INDEXING:
            masks = [index for index in marks.tensors_in(self.args[1]) if index.dtype in (torch.bool, torch.uint8)]
            return marks.origins_of(marks.storages_in(masks))
        if self.name.startswith(_SIZED_BY_VALUES):
            return marks.origins_of(marks.storages_in(self.args[1:])) if "pack" in self.name else origins
        if self.has_tag(torch.Tag.dynamic_output_shape) and self.kwargs.get("output_size") is None:
            return origins
        return origins if self.has_tag(torch.Tag.data_dependent_output) else marks.EXACT


class Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, context: Context, reads: Reads, reentered: Callable[..., Any]) -> None:
        super().__init__()
        self._context, self._reads, self._reentered = context, reads, reentered
        self.budget = budget.Budget()
        self.custom = CustomOps(reentered)
        self._memory = budget.CardMemory(context, reads)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would silently compile nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_higher_order = _name_of(func), isinstance(func, torch._ops.HigherOrderOperator)
        if torch._C._get_dispatch_mode(_FAKE) is not None:  # only shapes are worked out, as DTensor has them
            # Flex attention traces the user's functions under a function mode of its own.
            with contextlib.nullcontext() if is_higher_order else torch._C.DisableTorchFunction():
                # Under inference_mode a move arrives whole, and that of a constant would really be made.
                return (func.decompose if name == "to" else func)(*args, **kwargs)
        if types and marks.thread.compiling and any(map(torch._subclasses.fake_tensor.is_fake, marks.tensors_in(args))):
            return NotImplemented
        if types and not all(map(library_types.is_plain, types)):
            if marks.thread.passing_on:
                marks.thread.passing_on = False
                return NotImplemented
            with self._reentered():
                return library_types.dispatch(func, types, args, library_types.with_claimed_device(name, kwargs))
        if is_higher_order and _EAGER in func.py_kernels:
            with self._reentered():
                return func.py_kernels[_EAGER](*args, **kwargs)
        # `to`, `reshape` and `contiguous` are declared as views, but may copy.
        if _is_plain_view(func) or name in _ALIASES:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if name == "_foreach_copy_":  # one by one, so that each keeps its own marks
            for pair in zip(*args[:2], strict=True):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, (), pair)
            return None
        inputs = marks.storages_in((*args, *kwargs.values()))
        place = marks.first_place(inputs) if inputs and not marks.thread.moving else marks.thread.place
        operation = _Operation(name, func, args, kwargs, inputs, place)
        namespace = getattr(func, "namespace", None)
        if namespace in distributed.NAMESPACES:
            with torch._C.DisableTorchFunction():
                return self._communicate(operation)
        if name in precompiled.ANSWERED:
            with torch._C.DisableTorchFunction():
                return precompiled.ANSWERED[name](self._context, *args)
        kernel = None if namespace == "aten" else self.custom.kernel_for(func, place)
        if kernel == "compiled":
            with torch._C.DisableTorchFunction():
                return self._skip_compiled(operation)
        if kernel:
            return self._call_custom(kernel, operation)
        if _is_composite(func):  # under inference_mode they arrive whole
            with self._reentered(functions=False):
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # in backward it is on, and would see every step taken here
            return self._call(operation)

    def _call(self, operation: _Operation) -> Any:
        name, func, args, kwargs, inputs, place = operation
        if place is not None and name in _BLOCK_SPARSE and any(map(_is_block_sparse, marks.tensors_in(args))):
            message = "torch multiplies block-sparse tensors with Triton kernels that it only calls on a real GPU"
            self._context.gap("unsupported", message, self._context.sites.here(), "use a dense tensor for this check")
        if place is not None and any(getattr(storage, "_virtual_device", None) is None for storage in inputs):
            self._check_devices(operation)
        origins = marks.EXACT if name in _SHAPE_ONLY else marks.origins_of(inputs)
        if origins:
            self._note_made_up_inputs(operation, origins)
        result, skipped = None, marks.EXACT
        if origins and floats.holds_uniform(inputs):
            result = floats.of_uniform(name, func, args, kwargs)
            if result is None:
                origins = floats.strengthened(origins)  # what such a tensor holds is not its value
        if result is None:
            result, skipped = self._evaluate(operation, origins)
        self._mark(operation, result, origins, skipped)
        return result

    def _note_made_up_inputs(self, operation: _Operation, origins: marks.Origins) -> None:
        if operation.name.lstrip("_").startswith(("linalg_check_errors", "cholesky")):
            self._reads.may_raise(origins, torch.linalg.LinAlgError)
        if marks.thread.operated is not None:
            marks.thread.operated.update(map(id, operation.inputs))
        if marks.thread.reading:
            marks.thread.read |= origins
        elif deciding := operation.deciding(origins):
            self._reads.size_by(deciding)

    def _check_devices(self, operation: _Operation) -> None:
        """A real GPU refuses a mixture. That only leads to another launch if the script catches the error."""
        if operation.name not in _NEED_ONE_DEVICE and not operation.has_tag(torch.Tag.pointwise):
            return
        places = {marks.place_of(one) for one in marks.tensors_in(operation.args) if one.dim() and one.numel()}
        if len(places) > 1 and self._reads.analysed(lambda: has_fallback(RuntimeError), True):
            refusal = f"{operation.name} is given a CPU tensor, which a real GPU refuses"
            message = f"{refusal}, and the script would then go another way"
            self._context.gap("host-tensor", message, self._context.sites.here(), "move it to the GPU")

    def _evaluate(self, operation: _Operation, origins: marks.Origins) -> tuple[Any, marks.Origins]:
        """Returns the result, and the mark for having skipped the operator, if that is new."""
        name, func, args, kwargs, _, place = operation
        # The host's data stays real. Only random numbers are skipped there: a model is often built before it is moved.
        if (place is None and not origins and name not in _RANDOM) or operation.is_on_meta():
            return operation.run(), marks.EXACT
        cost = budget.cost_of(name, func, args)
        affordable = self.budget.affords(cost)
        if name in _BLANK or name in _ZEROS:
            if not (affordable or "out" in kwargs):
                return operation.blank(), marks.EXACT
            result = operation.run()
            marks.storage_of(result).fill_(0)  # real ones hold whatever was there; zeros make every run the same
            return result, marks.EXACT
        if name == "resize_" and not marks.storage_of(args[0]).resizable():
            return _resize(*args[:2]), marks.EXACT
        if operation.has_tag(torch.Tag.inplace_view):
            return operation.run(), marks.EXACT
        skipped = marks.EXACT if affordable else self._unless_wanted(name, cost)
        sources = marks.origins_of(marks.storages_in(args[1:])) if name in _OVERWRITES else origins
        if skipped or (sources and not cost.is_tiny and not floats.is_assumed(sources)):  # they are made up anyway
            with contextlib.suppress(NotImplementedError, RuntimeError):  # its shape depends on the values
                return operation.skip(), skipped
        try:
            return operation.compute(), marks.EXACT
        except (NotImplementedError, RuntimeError, IndexError) as error:
            # Values that were never computed can be out of range; and the CPU lacks some of CUDA's operators.
            if not (origins or isinstance(error, NotImplementedError) or "not implemented" in str(error)):
                raise
            try:
                result = operation.skip()
            except (NotImplementedError, RuntimeError):
                raise error from None
            return result, marks.EXACT if origins else frozenset([self._origin(name, "the CPU does not have it")])

    def _call_custom(self, kernel: Any, operation: _Operation) -> Any:
        _, func, args, kwargs, inputs, _ = operation
        origins = marks.origins_of(inputs)
        if not origins or not self._reads.analysed(lambda: only_calls_torch(func.name(), kernel), False):
            return kernel(*args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                result = operation.skip() if func._schema.returns else None
        except (NotImplementedError, RuntimeError):  # it has no fake, or its shape depends on the values
            return kernel(*args, **kwargs)
        self._mark(operation, result, floats.strengthened(origins), marks.EXACT)
        return result

    def _skip_compiled(self, operation: _Operation) -> Any:
        """Going on with results of the right shape shows the kernels that follow."""
        func, inputs = operation.func, operation.inputs
        precompiled.require_code(self._context, self._reads, func.name())
        schema, skipped = func._schema, precompiled.origin_for(self._context, func.name())
        try:
            result = self._compiled_result(operation) if schema.returns else None
        except NotImplementedError:
            extensions.report_call(self._context, func.name())
            raise
        if not (schema.returns or schema.is_mutable):  # so it has left out which arguments it writes
            self._reads.written(inputs, skipped)
        elif not all("Tensor" in str(one.type) for one in schema.returns):  # a number cannot carry a mark
            self._reads.decide(skipped)
        self._reads.written(marks.storages_in([result]), skipped)
        self._mark(operation, result, floats.strengthened(marks.origins_of(inputs)), skipped)
        return result

    def _compiled_result(self, operation: _Operation) -> Any:
        try:
            return operation.skip()
        except (RuntimeError, TypeError):  # it has no fake, or one that is out of date or needs the values
            return precompiled.result_without_fake(operation.func, operation.args, operation.kwargs)

    def _communicate(self, operation: _Operation) -> Any:
        name, func, args, kwargs, _, place = operation
        call = distributed.Collective(func, args, kwargs)
        origins = marks.origins_of(marks.storages_in(call.inputs))
        if call.group is None:
            result = operation.run()
        else:
            cost = budget.cost_of(name, func, args)
            if place is not None and not self.budget.affords(cost):
                origins |= self._unless_wanted(name, cost)
            origins = call.exchange(origins, self._reads.ledger)
            if not origins:
                try:
                    result = call.run(args, kwargs)
                except NotImplementedError:
                    origins = frozenset([self._origin(name, "gloo does not have it")])
            if origins:
                result = operation.skip() if call.is_functional else call.as_if_done()
            for tensor in marks.tensors_in(call.outputs):
                self._write(tensor, origins, is_overwritten=True)
        self._mark(operation, result, origins, marks.EXACT)
        return result

    def _unless_wanted(self, name: str, cost: budget.Cost) -> marks.Origins:
        """Returns the mark for skipping a costly operator, or none if it must run."""
        origin = self._origin(name, None if cost.is_possible else "it is too large to run on the CPU")
        if self._reads.is_wanted(origin) and self.budget.is_exhausted():
            origin = replace(origin, obstacle="the memory for running on the CPU is used up")
        if self._reads.is_wanted(origin) and not origin.obstacle:
            return marks.EXACT
        self._reads.forecast.skipped_operator(origin, cost.seconds)
        return frozenset([origin])

    def _write(self, tensor: Any, origins: marks.Origins, *, is_overwritten: bool) -> None:
        storage = marks.storage_of(tensor)
        if is_overwritten and storage.nbytes() == tensor.numel() * tensor.element_size():
            marks.set_origins(storage, marks.EXACT)
        self._reads.written([storage], origins)

    def _origin(self, name: str, obstacle: str | None) -> marks.Origin:
        site = self._context.sites.here()
        return marks.Origin(f"{name} {site}", f"{name} at {site}", obstacle)

    def _mark(self, operation: _Operation, result: Any, origins: marks.Origins, skipped: marks.Origins) -> None:
        name, _, args, _, inputs, place = operation
        statistics = args[3:5] if name == "native_batch_norm" and args[5] else ()
        for tensor in marks.tensors_in([*operation.written(), *statistics]):
            new = marks.origins_of(inputs[1:]) if name in _OVERWRITES else origins
            self._write(tensor, marks.joined(new, skipped), is_overwritten=name in _OVERWRITES)
        if origins and name == "_amp_foreach_non_finite_check_and_unscale_":
            marks.set_origins(marks.storage_of(args[1].zero_()), marks.EXACT)  # so GradScaler's scale stays known
            self._reads.note_assumption()
        for storage in marks.storages_in([result]):
            if not any(storage is given for given in inputs):
                marks.set_place(storage, place)
                marks.set_origins(storage, marks.joined(origins, skipped))
                if place is not None:
                    self._memory.allocated(storage, place)


def _run_on_cpu(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most CPUs multiply 16-bit matrices a hundred times more slowly than 32-bit ones, and none has `out_dtype`."""
    if name == "histc" and not args[0].is_floating_point() and "out" not in kwargs:  # only CUDA counts integers
        return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    if name not in ("mm", "bmm", "addmm", "baddbmm"):
        return func(*args, **kwargs)
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    dtypes, out = {tensor.dtype for tensor in tensors}, kwargs.get("out")
    has_out_dtype = isinstance(args[-1], torch.dtype)
    if not has_out_dtype and (out is not None or dtypes not in ({torch.float16}, {torch.bfloat16})):
        return func(*args, **kwargs)
    factors = {key: value for key, value in kwargs.items() if key != "out"}
    result = func.overloadpacket.default(*(tensor.float() for tensor in tensors), **factors)
    result = result.to(args[-1] if has_out_dtype else tensors[0].dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _fill_attention(results: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Writes the output of a fused attention, and the log of each row's sum, into blank results."""
    given = named_arguments(func, args, kwargs)
    if given.get("dropout_p"):
        raise NotImplementedError
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"])
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    rows, columns = scores.shape[-2:]
    if given.get("is_causal"):
        shift = columns - rows if "flash" in func.name() else 0  # it alone aligns the mask with the last row
        scores.masked_fill_(torch.ones(rows, columns, dtype=torch.bool).triu(shift + 1), -torch.inf)
    results[0].copy_(scores.softmax(-1).nan_to_num() @ value)
    if results[1] is not None and results[1].numel():
        results[1].flatten(2)[..., :rows] = scores.logsumexp(-1)
    return results


def _is_block_sparse(tensor: Any) -> bool:
    return bool(tensor.layout in (torch.sparse_bsr, torch.sparse_bsc))


@functools.cache
def _name_of(func: Any) -> str:
    return str(func.__name__).partition(".")[0]


@functools.cache
def _is_composite(func: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    try:
        return bool(has_kernel(func.name(), "CompositeImplicitAutograd") and not has_kernel(func.name(), "CPU"))
    except RuntimeError:  # not an operator of the dispatcher
        return False


@functools.cache
def _is_plain_view(func: Any) -> bool:
    """A library's CUDA operator may be declared as a view too, if it sometimes returns its argument."""
    if not getattr(func, "is_view", False) or _is_composite(func):
        return False
    return func.namespace == "aten" or not torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CUDA")


@functools.cache
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    parameters = enumerate(func._schema.arguments) if hasattr(func, "_schema") else ()
    return [(index, one.name) for index, one in parameters if one.alias_info and one.alias_info.is_write]


def _resize(tensor: Any, shape: list[int]) -> Any:
    needed = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
    old = marks.storage_of(tensor)
    if needed > old.nbytes():
        new = lazy_zeros(needed)
        new[: old.nbytes()].copy_(old)
        vars(new).update(vars(old))
        tensor.set_(new, tensor.storage_offset(), shape)
    return tensor.resize_(shape)
