"""Intercepts torch's operators. Small ones run on the CPU, and large ones are skipped and marked."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up import floats
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.lazy import blank_result, lazy_zeros
from shmemdoctor.virtual_gpu import budget, distributed, fake_cuda, libraries, library_types
from shmemdoctor.virtual_gpu.library_types import CustomOps, mapped_to_gpu, only_calls_torch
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
_INDEXING = {"index", "_unsafe_index"}


class Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, context: Context, reads: Reads, reentered: Callable[[], Any]) -> None:
        super().__init__()
        self._context, self._reads, self._reentered = context, reads, reentered
        self.budget = budget.Budget()
        self.custom = CustomOps(reentered)
        self._memory = budget.Memory(context, reads)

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
                return func(*args, **kwargs)
        if types and marks.thread.compiling and any(map(torch._subclasses.fake_tensor.is_fake, marks.tensors_in(args))):
            return NotImplemented
        if types and not all(map(library_types.is_plain, types)):
            if library_types.is_passing_on():
                return NotImplemented
            with self._reentered():
                return library_types.dispatch(func, types, args, library_types.with_claimed_device(name, kwargs))
        if is_higher_order and (eager := func.py_kernels.get(_EAGER)):
            with self._reentered():
                return eager(*args, **kwargs)
        # `to`, `reshape` and `contiguous` are declared as views, but may copy.
        if (getattr(func, "is_view", False) and not _is_composite(func)) or name in _ALIASES:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        inputs = marks.storages_in((*args, *kwargs.values()))
        place = marks.first_place(inputs) if inputs and not marks.thread.moving else marks.thread.place
        if getattr(func, "namespace", None) in distributed.NAMESPACES:
            with torch._C.DisableTorchFunction():
                return self._communicate(func, args, kwargs, inputs, place)
        if getattr(func, "namespace", None) != "aten" and (kernel := self.custom.kernel_for(func, place)):
            return self._call_custom(kernel, func, args, kwargs, inputs, place)
        if _is_composite(func):  # under inference_mode they arrive whole
            with self._reentered(functions=False):  # type: ignore[call-arg]
                return func.decompose(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # in backward it is on, and would see every step taken here
            return self._call(name, func, args, kwargs, inputs, place)

    def _call(
        self, name: str, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], place: int | None
    ) -> Any:
        if place is not None and name in _BLOCK_SPARSE and any(map(_is_block_sparse, marks.tensors_in(args))):
            message = "torch multiplies block-sparse tensors with Triton kernels that it only calls on a real GPU"
            self._context.gap("unsupported", message, self._context.sites.here(), "use a dense tensor for this check")
        if place is not None and any(getattr(storage, "_virtual_device", None) is None for storage in inputs):
            self._check_devices(name, func, args)
        origins = marks.EXACT if name in _SHAPE_ONLY else marks.origins_of(inputs)
        if origins and name.lstrip("_").startswith(("linalg_check_errors", "cholesky")):
            self._reads.may_raise(origins, torch.linalg.LinAlgError)
        if origins and marks.thread.operated is not None:
            marks.thread.operated.update(map(id, inputs))
        if origins and marks.thread.reading:
            marks.thread.read |= origins
        elif origins and (deciding := _deciding_origins(func, args, kwargs, origins)):
            self._reads.size_by(deciding)
        result, skipped = None, marks.EXACT
        if origins and floats.holds_uniform(inputs) and (result := floats.of_uniform(name, func, args, kwargs)) is None:
            origins = floats.strengthened(origins)  # what such a tensor holds is not its value
        if result is None:
            result, skipped = self._evaluate(func, args, kwargs, place, origins)
        self._mark(func, args, kwargs, result, inputs, place, origins, skipped)
        return result

    def _check_devices(self, name: str, func: Any, args: Any) -> None:
        """A real GPU refuses a mixture. That only leads to another launch if the script catches the error."""
        if name not in _NEED_ONE_DEVICE and torch.Tag.pointwise not in getattr(func, "tags", ()):
            return
        places = {marks.place_of(tensor) for tensor in marks.tensors_in(args) if tensor.dim() and tensor.numel()}
        if len(places) > 1 and self._reads.analysed(lambda: has_fallback(RuntimeError), True):
            message = (
                f"{name} is given a CPU tensor, which a real GPU refuses, and the script would then go another way"
            )
            self._context.gap("host-tensor", message, self._context.sites.here(), "move it to the GPU")

    def _evaluate(
        self, func: Any, args: Any, kwargs: dict[str, Any], place: int | None, origins: marks.Origins
    ) -> tuple[Any, marks.Origins]:
        name, uncertain = _name_of(func), bool(origins)
        # The host's data stays real. Only random numbers are skipped there: a model is often built before it is moved.
        if (place is None and not uncertain and name not in _RANDOM) or _is_on_meta(args, kwargs):
            return func(*args, **kwargs), marks.EXACT
        work = budget.work_of(name, func, args)
        affordable = self.budget.affords(work)
        if name in _BLANK or name in _ZEROS:
            if affordable or "out" in kwargs:
                # Real ones hold whatever was there; zeros make every run the same.
                result = func(*args, **kwargs)
                marks.storage_of(result).fill_(0)
                return result, marks.EXACT
            return blank_result(func, args, kwargs), marks.EXACT
        if name == "resize_" and not marks.storage_of(args[0]).resizable():
            return _resize(*args[:2]), marks.EXACT
        if torch.Tag.inplace_view in getattr(func, "tags", ()):
            return func(*args, **kwargs), marks.EXACT
        skipped = marks.EXACT if affordable else self._unless_wanted(name, work)
        sources = marks.origins_of(marks.storages_in(args[1:])) if name in _OVERWRITES else origins
        if skipped or (sources and not work.is_tiny and not floats.is_assumed(sources)):  # they are made up anyway
            with contextlib.suppress(NotImplementedError, RuntimeError):  # its shape depends on the values
                return _skip(func, args, kwargs), skipped
        try:
            if name in fake_cuda.OPERATORS:
                return fake_cuda.fill(blank_result(func, args, kwargs), func, args, kwargs), marks.EXACT
            result = budget.run_on_cpu(name, func, args, kwargs)
            is_laid_out_otherwise = place is not None and name in _LAID_OUT_OTHERWISE and not _written_parameters(func)
            return _as_on_gpu(result, func, args, kwargs) if is_laid_out_otherwise else result, marks.EXACT
        except (NotImplementedError, RuntimeError, IndexError) as error:
            # Values that were never computed can be out of range; and the CPU lacks some of CUDA's operators.
            if not (uncertain or isinstance(error, NotImplementedError) or "not implemented" in str(error)):
                raise
            try:
                result = _skip(func, args, kwargs)
            except (NotImplementedError, RuntimeError):
                raise error from None
            return result, marks.EXACT if uncertain else frozenset([self._origin(name, "the CPU does not have it")])

    def _call_custom(
        self, kernel: Any, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], place: int | None
    ) -> Any:
        origins, skipped = marks.origins_of(inputs), marks.EXACT
        if kernel == "compiled":  # going on with results of the right shape still shows the Triton kernels that follow
            libraries.report_call(self._context, func.name())
            if (view := mapped_to_gpu(func.name(), args)) is not None:
                return view
            skipped = frozenset([marks.Origin(func.name(), func.name(), "it is compiled CUDA code")])
        elif origins == marks.EXACT or not self._reads.analysed(lambda: only_calls_torch(func.name(), kernel), False):
            return kernel(*args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                result = _skip(func, args, kwargs) if func._schema.returns else None
        except (NotImplementedError, RuntimeError):  # it has no fake, or its shape depends on the values
            if skipped:
                raise
            return kernel(*args, **kwargs)
        self._mark(func, args, kwargs, result, inputs, place, floats.strengthened(origins), skipped)
        return result

    def _communicate(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], place: int | None) -> Any:
        call, name = distributed.Collective(func, args, kwargs), _name_of(func)
        origins = marks.origins_of(marks.storages_in(call.inputs))
        if call.group is None:
            result = func(*args, **kwargs)
        else:
            work = budget.work_of(name, func, args)
            is_affordable = place is None or self.budget.affords(work)
            origins |= marks.EXACT if is_affordable else self._unless_wanted(name, work)
            if not (origins := call.exchange(origins, self._reads.ledger)):
                try:
                    result = call.run(args, kwargs)
                except NotImplementedError:
                    origins = frozenset([self._origin(name, "gloo does not have it")])
            if origins:
                result = _skip(func, args, kwargs) if call.is_functional else call.as_if_done()
            for tensor in marks.tensors_in(call.outputs):
                self._write(tensor, origins, is_overwritten=True)
        self._mark(func, args, kwargs, result, inputs, place, origins, marks.EXACT)
        return result

    def _unless_wanted(self, name: str, work: budget.Work) -> marks.Origins:
        """Returns the mark for skipping a costly operator, or none if it must run."""
        origin = self._origin(name, None if work.is_possible else "it is too large to run on the CPU")
        if self._reads.is_wanted(origin) and self.budget.is_exhausted():
            origin = replace(origin, obstacle="the memory for running on the CPU is used up")
        return frozenset([origin]) if origin.obstacle or not self._reads.is_wanted(origin) else marks.EXACT

    def _write(self, tensor: Any, origins: marks.Origins, *, is_overwritten: bool) -> None:
        storage = marks.storage_of(tensor)
        if is_overwritten and storage.nbytes() == tensor.numel() * tensor.element_size():
            marks.set_origins(storage, marks.EXACT)
        self._reads.written([storage], origins)

    def _origin(self, name: str, obstacle: str | None) -> marks.Origin:
        site = self._context.sites.here()
        return marks.Origin(f"{name} {site}", f"{name} at {site}", obstacle)

    def _mark(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        inputs: list[Any],
        place: int | None,
        origins: marks.Origins,
        skipped: marks.Origins,
    ) -> None:
        statistics = args[3:5] if _name_of(func) == "native_batch_norm" and args[5] else ()
        for tensor in marks.tensors_in([*_written(func, args, kwargs), *statistics]):
            is_overwritten = _name_of(func) in _OVERWRITES
            new = marks.origins_of(inputs[1:]) if is_overwritten else origins
            self._write(tensor, marks.joined(new, skipped), is_overwritten=is_overwritten)
        if origins and _name_of(func) == "_amp_foreach_non_finite_check_and_unscale_":
            marks.set_origins(marks.storage_of(args[1].zero_()), marks.EXACT)  # so GradScaler's scale stays known
            self._reads.note_assumption()
        for storage in marks.storages_in([result]):
            if not any(storage is given for given in inputs):
                marks.set_place(storage, place)
                marks.set_origins(storage, marks.joined(origins, skipped))
                if place is not None:
                    self._memory.allocated(storage, place)


def _as_on_gpu(result: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Torch's meta kernels give the strides that CUDA's would, and a kernel is specialized by those."""
    copy = blank_result(func, args, kwargs)
    for target, source in zip(marks.tensors_in([copy]), marks.tensors_in([result]), strict=True):
        target.copy_(source)
    return copy


def _is_block_sparse(tensor: Any) -> bool:
    return bool(tensor.layout in (torch.sparse_bsr, torch.sparse_bsc))


def _is_on_meta(args: Any, kwargs: dict[str, Any]) -> bool:
    asked = getattr(kwargs.get("device"), "type", None)
    return asked == "meta" or any(tensor.is_meta for tensor in marks.tensors_in(args))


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
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    parameters = enumerate(func._schema.arguments) if hasattr(func, "_schema") else ()
    return [(index, one.name) for index, one in parameters if one.alias_info and one.alias_info.is_write]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_parameters(func)]


def _skip(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = _written(func, args, kwargs)
    if not written:
        return blank_result(func, args, kwargs)
    if any(not tensor.numel() for tensor in marks.tensors_in([kwargs.get("out")])):
        raise NotImplementedError  # it would be resized
    returns = len(func._schema.returns)
    if returns > len(written) or any(one.alias_info is None for one in func._schema.returns):
        if func.namespace == "aten":
            raise NotImplementedError
        return blank_result(func, args, kwargs)
    return None if not returns else written[0] if returns == 1 else tuple(written)


def _resize(tensor: Any, shape: list[int]) -> Any:
    needed = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
    old = marks.storage_of(tensor)
    if needed > old.nbytes():
        new = lazy_zeros(needed)
        new[: old.nbytes()].copy_(old)
        vars(new).update(vars(old))
        tensor.set_(new, tensor.storage_offset(), shape)
    return tensor.resize_(shape)


def _deciding_origins(func: Any, args: Any, kwargs: dict[str, Any], origins: marks.Origins) -> marks.Origins:
    """Returns those of the inputs whose values reach the host, as a number or as the shape of the result."""
    tags = getattr(func, "tags", ())
    if _name_of(func) in _INDEXING:
        masks = [index for index in marks.tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]
        return marks.origins_of(marks.storages_in(masks))
    if _name_of(func).startswith(_SIZED_BY_VALUES):
        return marks.origins_of(marks.storages_in(args[1:])) if "pack" in _name_of(func) else origins
    if torch.Tag.dynamic_output_shape in tags and kwargs.get("output_size") is None:
        return origins
    return origins if torch.Tag.data_dependent_output in tags else marks.EXACT
