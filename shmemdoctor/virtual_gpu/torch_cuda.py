"""Makes `torch.cuda` and `torch.accelerator` answer for the virtual GPU."""

import collections
import contextlib
import functools
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch

from shmemdoctor.model import Device
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import place_named
from shmemdoctor.virtual_gpu import budget
from shmemdoctor.virtual_gpu.cuda_objects import (
    AnyGenerator,
    CUDAGraph,
    Event,
    MemPool,
    Stream,
    answering,
    capturing,
    for_any_device,
    tensor_type,
)

# These functions give the same answer whatever they are asked.
_CONSTANT_ANSWERS = {
    "init _lazy_init _lazy_call synchronize empty_cache ipc_collect set_stream set_sync_debug_mode": None,
    "manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all set_per_process_memory_fraction": None,
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats": None,
    "empty_host_cache _sleep": None,
    "utilization memory_usage temperature power_draw device_memory_used get_sync_debug_mode": 0,
    "is_available is_initialized": True,
    "memory_summary": "",
    "memory_snapshot": (),
    "current_blas_handle": 0,
    "get_allocator_backend": "native",
    "graph_pool_handle": (0, 0),
}
_POOLS = "beginAllocateCurrentThreadToPool beginAllocateToPool endAllocateToPool releasePool clearCublasWorkspaces"
_USED = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached"
_NVTX = ("range_push", "range_pop", "range_start", "range_end", "mark")
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_INSTINCT = ":sramecc+:xnack-"
_INTEGRATED = ("sm_72", "sm_87", "sm_110", "sm_121", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153")
machine = types.SimpleNamespace()
"""The machine's `facts` are all that differs between devices."""


class Properties(types.SimpleNamespace):
    """Stands for what `get_device_properties` returns."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def answer_in_torch(patches: Monkeypatches, device: Device, count: int) -> None:
    patches.set(machine, "facts", _facts_of(device, count))
    for home, name, stand_in in _stand_ins():
        patches.set(home, name, stand_in)
    patches.set(torch.cuda, "default_generators", (AnyGenerator("cuda"),) * max(8, count))
    patches.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    patches.set(torch.version, "hip", (torch.version.hip or "7.0.0") if device.is_amd else None)
    patches.set(torch.version, "cuda", None if device.is_amd else torch.version.cuda or "12.8")


@functools.cache
def _stand_ins() -> list[tuple[Any, str, Any]]:
    """Every device has the same stand-ins, since Dynamo keeps those that it finds when it is imported."""
    shared = _shared_stand_ins()
    cuda = {
        **shared,
        **{f"{name}Tensor": tensor_type(name) for name in _TENSOR_TYPES},
        "get_device_properties": _fact("properties"),
        "get_device_name": _fact("name"),
        "get_device_capability": _fact("capability"),
        "get_arch_list": _fact("architectures"),
        "is_bf16_supported": lambda including_emulation=True: machine.facts.has_bf16 or including_emulation,
        "is_tf32_supported": _fact("has_tf32"),
        "can_device_access_peer": lambda device, peer_device: place_named(device) != place_named(peer_device),
        "current_device": _current_device,
        "set_device": _set_device,
        "device": _OnDevice,
        "device_of": lambda tensor: _OnDevice(marks.place_of(tensor)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
    }
    accelerator = {
        **shared,
        "current_accelerator": answering(torch.device("cuda")),
        "get_memory_info": _free_and_total,
        "device_index": _OnDevice,
        **dict.fromkeys(("current_device_index", "current_device_idx"), _current_device),
        **dict.fromkeys(("set_device_index", "set_device_idx"), _set_device),
    }
    where_present = {
        torch.cuda: cuda,
        torch.cuda.memory: shared,
        torch.cuda.random: shared,
        torch.cuda.streams: shared,
        torch.accelerator: {name: _twin(one) for name, one in accelerator.items()},
    }
    return [
        *((home, name, table[name]) for home, table in where_present.items() for name in table if hasattr(home, name)),
        *((torch.cuda.nvtx, name, answering(0)) for name in _NVTX),
        (torch, "Stream", for_any_device(torch.Stream, Stream)),
        (torch, "Event", for_any_device(torch.Event, Event)),
        (torch, "Generator", AnyGenerator),
        (torch._C, "_cuda_getCurrentRawStream", answering(0)),
        *((torch._C, f"_cuda_{name}", answering(None)) for name in _POOLS.split()),
        (torch._C, "_cuda_isCurrentStreamCapturing", _twin(shared["is_current_stream_capturing"])),
        (torch._C, "_cuda_getDevice", _twin(_current_device)),
        (torch._C, "_accelerator_getAccelerator", answering(torch.device("cuda"))),
        (torch._C, "_get_accelerator", answering(torch.device("cuda"))),
        (torch.backends.cuda, "is_built", answering(True)),
        (torch.backends.cudnn, "is_acceptable", answering(False)),
    ]


def _shared_stand_ins() -> dict[str, Any]:
    """Returns those that `torch.cuda`, its submodules and `torch.accelerator` have under the same names."""
    stream = Stream()
    return {
        **{name: answering(value) for names, value in _CONSTANT_ANSWERS.items() for name in names.split()},
        **{name: _twin(budget.memory_used) for name in _USED.split()},
        "device_count": _fact("count"),
        "mem_get_info": _free_and_total,
        "memory_stats": lambda *_, **__: collections.defaultdict(int),
        "initial_seed": lambda: torch.initial_seed(),
        "get_rng_state": lambda *_, **__: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        "get_rng_state_all": lambda: [torch.cuda.get_rng_state()],
        "Stream": Stream,
        "ExternalStream": Stream,
        "current_stream": answering(stream),
        "default_stream": answering(stream),
        "stream": lambda *_, **__: contextlib.nullcontext(),
        "get_stream_from_external": answering(stream),
        "MemPool": MemPool,
        "use_mem_pool": contextlib.contextmanager(lambda *_, **__: (yield)),  # Dynamo unwraps it
        "Event": Event,
        "CUDAGraph": CUDAGraph,
        "graph": capturing,
        "is_current_stream_capturing": lambda: bool(marks.recordings),
    }


def _fact(name: str) -> Callable[..., Any]:
    return lambda *_, **__: getattr(machine.facts, name)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    return max(0, machine.facts.memory - budget.memory_used(device)), machine.facts.memory


def _twin(answer: Any) -> Any:
    """Dynamo has a rule for each name, and asserts that two with different rules are not one object."""
    return (lambda *args, **kwargs: answer(*args, **kwargs)) if isinstance(answer, types.FunctionType) else answer


def _facts_of(device: Device, count: int) -> types.SimpleNamespace:
    major, minor = device.capability
    features = _INSTINCT if device.warp_size == 64 else ""
    properties = Properties(
        name=device.driver_name,
        major=major,
        minor=minor,
        multi_processor_count=device.multiprocessors,
        total_memory=device.memory,
        warp_size=device.warp_size,
        shared_memory_per_block=device.shared_memory if device.is_amd else 49152,
        shared_memory_per_block_optin=device.opt_in_shared,
        shared_memory_per_multiprocessor=device.shared_per_multiprocessor or device.shared_memory,
        regs_per_multiprocessor=device.registers_per_multiprocessor or 65536,
        max_threads_per_multi_processor=device.threads_per_multiprocessor or 2048,
        max_threads_per_block=1024,
        gcnArchName=device.arch + features if device.is_amd else device.driver_name,
        L2_cache_size=32 << 20,
        clock_rate=1_500_000,
        memory_clock_rate=1_500_000,
        memory_bus_width=4096,
        is_integrated=int(device.arch in _INTEGRATED),
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=0),
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
    )
    for name in _absent_properties(device):
        delattr(properties, name)
    modern = device.is_amd or major >= 8
    return types.SimpleNamespace(
        count=count,
        memory=device.memory,
        properties=properties,
        name=device.driver_name,
        capability=device.capability,
        architectures=[device.arch],
        has_bf16=modern,
        has_tf32=device.arch.startswith(("gfx94", "gfx95")) if device.is_amd else modern,
    )


def _absent_properties(device: Device) -> list[str]:
    """A script may test for the fields that its torch lacks, and fall back to something else."""
    if torch.__version__ < "2.7.0a0":
        return ["shared_memory_per_block", "shared_memory_per_block_optin", "shared_memory_per_multiprocessor"]
    return ["shared_memory_per_block_optin"] if device.is_amd else []


def _current_device() -> int:
    return marks.thread.device


def _set_device(device: Any) -> None:
    _exchange_device(device)


def _exchange_device(device: Any) -> int:
    before = marks.thread.device
    place = None if device is None else place_named(getattr(device, "idx", device))
    if place is not None and place >= 0:
        marks.thread.device = place
    return before


class _OnDevice:
    def __init__(self, device: Any) -> None:
        self.idx = device

    def __enter__(self) -> None:
        self._before = _exchange_device(self.idx)

    def __exit__(self, *_: object) -> None:
        marks.thread.device = self._before


def _set_default_tensor_type(set_type: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    set_type(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)
