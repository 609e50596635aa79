"""Stands in for the CUDA operators that a library brings ready-made. They are listed as not measured, and do not run.

What such an operator needs was fixed by the library's makers, and neither a heal nor an edit can change it. Its outputs
are made up, like a kernel's, so it is a gap only if the program depends on one.
"""

import ctypes
import functools
import importlib.machinery
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.program.gpu_tools import attributes_of, holds_kernels
from shmemdoctor.protocol import PRECOMPILED
from shmemdoctor.system import cuobjdump
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import blank, named_arguments
from shmemdoctor.virtual_gpu import extensions
from shmemdoctor.virtual_gpu.reads import Reads

_Named = dict[str, Any]
_OPT_IN_SHARED = 97
_SECONDS_TO_LOOK = 60
_RESULTS_OF_FA3 = 4
_files: dict[str, str] = {}
_LARGEST_TABLE = 1 << 20
_ATTENDS = re.compile("flashinfer::(batch|single)_")


def origin_for(context: Context, name: str) -> marks.Origins:
    """Lists the operator as not measured, and returns the mark for what it writes."""
    context.warn(PRECOMPILED, name)
    return frozenset([marks.Origin(name, name, "it is compiled CUDA code")])


def watch_libraries(patches: Monkeypatches) -> None:
    """Notes which file registers each operator."""

    def load(original: Any, loader: Any, what: Any, *rest: Any, **options: Any) -> Any:
        path = str(getattr(what, "origin", what))
        if not holds_kernels(path):
            return original(loader, what, *rest, **options)
        before = set(torch._C._dispatch_get_all_op_names())
        loaded = original(loader, what, *rest, **options)
        _files.update(dict.fromkeys(set(torch._C._dispatch_get_all_op_names()) - before, path))
        return loaded

    patches.wrap(importlib.machinery.ExtensionFileLoader, "create_module", load)
    patches.wrap(ctypes.CDLL, "__init__", load)


def require_code(context: Context, reads: Reads, name: str) -> None:
    """Raises the error of a real GPU, if the operator's file holds nothing that this one can run."""
    arch = context.device.arch
    if name in _files and not context.device.is_amd and (others := _only_built_for(_files[name], arch, reads)):
        raise RuntimeError(f"no kernel image is available for {arch}: {name} was built only for {', '.join(others)}")


@functools.cache
def _only_built_for(path: str, arch: str, reads: Reads) -> list[str]:
    def look() -> list[str]:
        built_for, ptx_for = cuobjdump.architectures_in(Path(path), until=arch)
        can_run = cuobjdump.runnable(built_for, arch) or cuobjdump.at_most(ptx_for, arch)
        return [] if can_run else sorted(built_for, key=cuobjdump.number_of)

    return reads.forecast.pool.run_alone(look, _SECONDS_TO_LOOK).value or []


def _mapped_to_gpu(_: Context, host: Any) -> Any:
    """Kernels can work on pinned memory where it lies."""
    view = torch.from_dlpack(host) if host.numel() else torch.empty_like(host)
    marks.set_place(marks.storage_of(view), marks.thread.device)
    marks.set_origins(marks.storage_of(view), marks.origins_of([marks.storage_of(host)]))
    return view


def _attribute(context: Context, number: int, _device: int) -> int:
    value = attributes_of(context.device).get(number)
    if value is None:
        context.unanswered(f"attribute {number} of the device")
    return value or 0


# These launch no kernel, so they have true answers.
ANSWERED: dict[str, Callable[..., Any]] = {
    "get_cuda_view_from_cpu_tensor": _mapped_to_gpu,
    "weak_ref_tensor": lambda _, tensor: tensor.detach(),
    **dict.fromkeys(("set_pdl", "set_num_sms", "set_tc_util"), lambda *_: None),  # DeepGEMM's
    "get_num_sms": lambda context: context.device.multiprocessors,
    "get_device_attribute": _attribute,
    "get_max_shared_memory_per_block_device_attribute": lambda context, one: _attribute(context, _OPT_IN_SHARED, one),
}


def _attention(given: _Named) -> list[Any]:
    """Returns the output and the log of each row's sum. Any further results are the operator's own scratch."""
    query, out = given["q"], given.get("out", given.get("out_"))
    width = given.get("head_size_v") or given.get("d_v") or given["v" if "v" in given else "vcache"].shape[-1]
    *batch, tokens, heads, _ = query.shape
    if out is None:
        out = blank((*query.shape[:-1], width), query.dtype if query.element_size() > 1 else torch.bfloat16)
    return [out, blank((*batch, heads, tokens), torch.float32)]


def _routing(given: _Named) -> list[Any]:
    shape = (next(iter(given.values())).shape[0], given["topk"])
    return [blank(shape, torch.float32), blank(shape, torch.int32)]


# An operator that has no fake does not say what it returns. These are the layouts that its callers count on.
_LAYOUTS: dict[str, Callable[[_Named], list[Any]]] = {
    r"(varlen_|dense_decode_|sparse_decode_)?fwd(_kvcache(_mla\w*)?)?": _attention,
    "get_scheduler_metadata": lambda given: [blank((given["batch_size"] + 1,), torch.int32)],
    r"grouped_topk|\w*moe_fused_gate": _routing,
    r"\w+_scaled_mm": lambda given: [blank((given["mat_a"].shape[0], given["mat_b"].shape[1]), given["out_dtype"])],
    # Only DeepGEMM itself reads these scales again.
    r"transform_sf_\w+|get_mn_major_tma_aligned_tensor": lambda given: [blank(given["sf"].shape, given["sf"].dtype)],
    "moe_wna16(_marlin)?_gemm": lambda given: [given["output" if "output" in given else "c_or_none"].detach()],
}


def result_without_fake(func: Any, args: Any, kwargs: _Named) -> Any:
    """Returns blank results, or raises NotImplementedError if their layout is not known."""
    schema = func._schema
    given = named_arguments(func, args, kwargs)
    name = schema.name.partition("::")[2]
    try:
        tensors = next(layout for names, layout in _LAYOUTS.items() if re.fullmatch(names, name))(given)
    except (StopIteration, LookupError, AttributeError, ValueError):
        raise NotImplementedError(f"{schema.name} needs a real GPU to tell what it returns") from None
    count = _RESULTS_OF_FA3 if name == "fwd" else len(schema.returns)
    tensors += (blank((0,), torch.int32) for _ in range(count - len(tensors)))
    if schema.returns[1:]:
        return tuple(tensors[: len(schema.returns)])
    return tensors if isinstance(schema.returns[0].type, torch.ListType) else tensors[0]


def skip_builds(patches: Monkeypatches, context: Context, reads: Reads) -> None:
    """FlashInfer and SGLang build most of their operators at first use, which takes nvcc and minutes for each."""

    def of_flashinfer(build: Any, spec: Any) -> Any:
        is_cuda_cpp = hasattr(spec, "write_ninja")  # the others are CuTe DSL, which is measured
        return _Unbuilt(context, reads, "flashinfer", str(spec.name).split("_dtype")[0]) if is_cuda_cpp else build(spec)

    def of_sglang(build: Any, name: str, *markers: Any, **options: Any) -> Any:
        if not options.get("cuda_files"):
            return build(name, *markers, **options)
        return _Unbuilt(context, reads, "sglang", name)

    patches.wrap_when_imported("flashinfer.jit.core:JitSpec", "build_and_load", of_flashinfer)
    # It would open the library that was not built.
    patches.wrap_when_imported("flashinfer.jit.cubin_loader", "setup_cubin_loader", lambda *_: None)
    for module in ("sglang.jit_kernel.utils", "sglang.kernels.jit.utils.compile.loader"):
        patches.wrap_when_imported(module, "load_jit", of_sglang)


class _Unbuilt:
    """Stands for a module of operators. They have no schema, so each may write what it is given."""

    def __init__(self, context: Context, reads: Reads, library: str, name: str) -> None:
        self._context, self._reads, self._name = context, reads, f"{library}::{name}"

    def __getattr__(self, function: str) -> Any:
        if function.startswith("__"):
            raise AttributeError(function)
        return functools.partial(self._call, function)

    def _call(self, function: str, *args: Any) -> Any:
        written = marks.storages_in(filter(self._may_write, marks.tensors_in(args)))
        self._reads.written(written, origin_for(self._context, self._name))
        if function == "init":  # it makes an object whose methods are the operators
            return self
        if function.endswith("workspace_size"):  # only they would use that memory
            return 0
        return _Unknown(self._context, f"{self._name}.{function}")

    def _may_write(self, tensor: Any) -> bool:
        """A table of lengths or places that the host has filled in is an input."""
        if marks.place_of(tensor) is None or tensor.dtype not in (torch.int32, torch.int64):
            return marks.place_of(tensor) is not None
        if _ATTENDS.match(self._name):
            return False
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return tensor.numel() > _LARGEST_TABLE or not (tensor > 0).any()


class _Unknown:
    """Stands for what such an operator returns. It can be handed on, as a plan is, and any other use is a gap."""

    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name

    def _used(self, *_: object) -> NoReturn:
        extensions.report_call(self._context, self._name)
        raise NotImplementedError(f"{self._name} needs a real GPU to tell what it returns")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._used()

    __bool__ = __index__ = __float__ = __len__ = __iter__ = __getitem__ = _used
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __mul__ = __rmul__ = _used
