"""Gives Triton a driver for a device that is not there, and the script a stand-in for each compiled kernel."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import triton
import triton.testing

from shmemdoctor.languages.triton.compilation import TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import target_of
from shmemdoctor.made_up.timed import timer
from shmemdoctor.model import Depth, Device, Footprint
from shmemdoctor.source.sites import user_frame
from shmemdoctor.system.monkeypatches import Monkeypatches

_DRIVER_HOMES = (("_obj",), ("_active", "_default"))
_FIXED_ANSWERS: dict[str, object] = {
    "is_active": True,
    "get_current_device": 0,
    "get_current_stream": 0,
    "get_device_interface": torch.cuda,
    "set_current_device": None,
    "clear_cache": None,
    "fill_1d_tma_descriptor": None,  # 3.2 and 3.3 have these two
    "fill_2d_tma_descriptor": None,
}


def install_driver(patches: Monkeypatches, device: Device) -> None:
    config = triton.runtime.driver
    driver = _VirtualDriver(device)
    # Reading the driver would look for the real one. It moved in 3.0, and became a property in 3.4.
    homes = next((names for names in _DRIVER_HOMES if names[0] in vars(config)), ("active", "default"))
    for name in homes:
        patches.set(config, name, driver)
    for name in ("do_bench", "do_bench_cudagraph"):
        patches.set(triton.testing, name, _run_once)


def _run_once(fn: Callable[[], object], *_: Any, quantiles: Any = None, return_mode: str = "", **__: Any) -> Any:
    timer.time_once(fn, user_frame())
    if quantiles:
        return [1.0] * len(quantiles) if len(quantiles) > 1 else 1.0
    return [1.0] if return_mode == "all" else 1.0


class _VirtualDriver:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.utils = self
        answers = {**_FIXED_ANSWERS, "get_benchmarker": _run_once}
        vars(self).update({name: lambda *_, _answer=answer: _answer for name, answer in answers.items()})

    def get_current_target(self, *_: Any) -> Any:
        return target_of(self._device)

    def get_device_capability(self, *_: Any) -> tuple[int, int]:
        return self._device.capability

    def get_device_properties(self, _index: int = 0) -> dict[str, Any]:
        device = self._device
        properties = {
            "max_shared_mem": device.shared_memory,
            "max_num_regs": device.registers_per_multiprocessor or 65536,
            "multiprocessor_count": device.multiprocessors,
            "warpSize": device.warp_size,
            "sm_clock_rate": 1_500_000,
            "mem_clock_rate": 1_500_000,
            "mem_bus_width": 4096,
        }
        return {**properties, "arch": device.arch, "max_threads_per_sm": 2048} if device.is_amd else properties

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", torch.cuda.current_device())

    def get_empty_cache_for_benchmark(self) -> Any:
        return torch.empty(1, dtype=torch.int32, device="cuda")

    def assemble_tensormap_to_arg(self, _maps: Any, arguments: Any) -> Any:  # 2.3
        return arguments


class KernelHost(Protocol):
    @property
    def is_launching(self) -> bool: ...

    def footprint(self, kernel: "StandIn", depth: Depth) -> Footprint: ...

    def artifacts(self, kernel: "StandIn") -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the metadata and the code of each stage, from a full compile."""

    def load(self, kernel: "StandIn") -> None: ...

    def launch(self, kernel: "StandIn", grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None: ...


class StandIn:
    """Takes the place of a compiled kernel. It compiles only if the script asks for what needs the compiler."""

    function = module = packed_metadata = None

    def __init__(self, compilation: TritonCompilation, host: KernelHost) -> None:
        self.compilation, self._host = compilation, host
        self.request, self.hash = compilation.request, compilation.key
        self.name, self.src = self.request.name, self.request.source
        self.metadata = _Metadata(self, host)

    @property
    def asm(self) -> dict[str, Any]:
        return self._host.artifacts(self)[1]

    @property
    def n_regs(self) -> int:
        return self._host.footprint(self, "binary").registers or 0

    @property
    def n_spills(self) -> int:
        return (self._host.footprint(self, "binary").spills or 0) // 4  # Triton counts words

    def _init_handles(self) -> None:
        self._host.load(self)

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, *arguments: Any) -> None:
        # The grid, then the stream, the function, two kinds of metadata and two hooks.
        self._host.launch(self, arguments[:3], arguments[9:])

    # Triton 2.x reads these at every launch.
    cu_function = None
    clusterDims = cluster_dims = (1, 1, 1)
    num_ctas = 1
    c_wrapper = run

    @property
    def num_warps(self) -> int:
        return int(self.request.options["num_warps"])

    @property
    def shared(self) -> int | None:
        return None if self._host.is_launching else self._host.footprint(self, "allocation").shared

    def assemble_tensormap_to_arg(self, arguments: Any) -> Any:
        return arguments

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self._host.launch(self, grid, arguments)


class _Metadata:
    def __init__(self, kernel: StandIn, host: KernelHost) -> None:
        self._kernel, self._host = kernel, host
        self.name, self.target, self.hash = kernel.name, kernel.request.target, kernel.hash

    def __getitem__(self, name: str) -> Any:  # a dict in Triton 2.x
        return [] if name == "tensormaps_info" else getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "shared":
            return self._host.footprint(self._kernel, "allocation").shared
        if name in self._kernel.request.options:
            return self._kernel.request.options[name]
        metadata = self._host.artifacts(self._kernel)[0]
        if name == "_asdict":
            return metadata.copy
        if name not in metadata:
            raise AttributeError(name)
        return metadata[name]
