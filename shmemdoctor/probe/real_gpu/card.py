"""The local GPU: loading kernels on it, and making it pass for another device."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton.runtime.autotuner import OutOfResources

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import TritonCompilation
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.triton.compat.compiler import caches
from shmemdoctor.languages.triton.compat.launcher import loading
from shmemdoctor.languages.triton.compat.requests import Request
from shmemdoctor.model import Observation

_OVERSIZED_SECONDS = 120


class Card(Monkeypatches):
    """A context manager. It must be entered before anything has started CUDA."""

    def __init__(self, context: Context, folder: str) -> None:
        super().__init__()
        assert context.task.host is not None
        self._context, self._host, self._folder = context, context.task.host, folder
        self._compiled: dict[str, Any] = {}

    def __enter__(self) -> "Card":
        device, host = self._context.device, self._host
        variable = (
            "HIP_VISIBLE_DEVICES" if host.is_amd and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
        )
        os.environ[variable] = host.entry_in(os.environ.get(variable))
        caches.use_folder(self._folder)
        torch.cuda.init()
        loading.aim_driver(self, device)
        if device != host:
            self._describe_as_device()
        return self

    def _describe_as_device(self) -> None:
        """Libraries choose their tiles by these answers."""
        device, real = self._context.device, torch.cuda.get_device_properties(0)

        class Properties:
            name, (major, minor) = device.driver_name, device.capability
            shared_memory_per_block_optin = device.shared_memory
            shared_memory_per_multiprocessor = device.shared_per_multiprocessor

            def __getattr__(self, name: str) -> Any:
                return getattr(real, name)

        self.set(torch.cuda, "get_device_properties", lambda *_, **__: Properties())

    def compiled(self, kernel: TritonCompilation) -> Any:
        if kernel.key not in self._compiled:
            self._compiled[kernel.key] = self.compile(kernel.request)
        return self._compiled[kernel.key]

    def compile(self, request: Request) -> Any:
        caches.use_folder(self._folder)
        compiled = request.compile()
        if self._context.device.arch != self._host.arch:
            loading.load_from_ptx(compiled)
        return compiled

    def observe(self, kernel: TritonCompilation, *, is_oversized: bool) -> tuple[Observation, Exception | None]:
        """Loads the kernel with Triton's own checks, against the driver's limit."""
        if is_oversized:  # which can hang or crash the compiler, so a worker fills Triton's cache first
            plan = self._context.plan
            seconds = min(_OVERSIZED_SECONDS, plan.timeout)
            outcome = Pool(plan.folder, plan.jobs).run_alone(lambda: bool(self.compile(kernel.request)), seconds)
            if not outcome.value:
                return Observation(None, error=f"the full compile {outcome.detail.splitlines()[-1]}"), None
        compiled = self.compiled(kernel)
        try:
            compiled._init_handles()
        except OutOfResources as error:
            return Observation(False, error.required, error.limit, f"OutOfResources: {error}"), error
        return Observation(True, compiled.metadata.shared, self._context.device.shared_memory), None

    def milliseconds(self, launch: Any) -> float:
        with self._alone():
            return float(triton.testing.do_bench(launch, warmup=5, rep=20, return_mode="median"))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with open(os.path.join(self._context.plan.folder, f"gpu-{self._host.local_index}"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
