"""Loads kernels on the local GPU, and makes it pass for another device."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.interface import CapturedLaunch, Loader
from shmemdoctor.model import Observation

_OVERSIZED_SECONDS = 120


class Card:
    def __init__(self, context: Context, folder: Path) -> None:
        assert context.task.host is not None
        self._context, self._host, self._folder = context, context.task.host, folder
        self.loaders: dict[str, Loader] = {}

    def install(self, patches: Monkeypatches) -> None:
        """This must come before anything has started CUDA."""
        is_hip = self._host.is_amd and "HIP_VISIBLE_DEVICES" in os.environ
        variable = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
        os.environ[variable] = self._host.entry_in(os.environ.get(variable))
        torch.cuda.init()
        for name, language in self._context.languages.items():
            if loader := language.loader(patches, self._context.capture_options(self._folder)):
                self.loaders[name] = loader
        if self._context.device != self._host:
            self._describe_as_device(patches)

    def _describe_as_device(self, patches: Monkeypatches) -> None:
        """Libraries choose their tiles by these answers."""
        device, real = self._context.device, torch.cuda.get_device_properties(0)

        class Properties:
            name, (major, minor) = device.driver_name, device.capability
            shared_memory_per_block_optin = device.shared_memory
            shared_memory_per_multiprocessor = device.shared_per_multiprocessor

            def __getattr__(self, name: str) -> Any:
                return getattr(real, name)

        patches.set(torch.cuda, "get_device_properties", lambda *_, **__: Properties())

    def observe(
        self, launch: CapturedLaunch, config: int, *, is_oversized: bool
    ) -> tuple[Observation, Exception | None]:
        """Loads one config, and returns what the driver did."""
        loader, compilation, plan = self.loaders[launch.language], launch.configs[config], self._context.plan
        if is_oversized:  # which can hang or crash the compiler, so a worker builds it first
            seconds = min(_OVERSIZED_SECONDS, plan.timeout)
            outcome = Pool(plan.folder, plan.jobs).run_alone(lambda: bool(loader.build(compilation)), seconds)
            if not outcome.value:
                return Observation(None, error=f"the full compile {outcome.detail.splitlines()[-1]}"), None
        return loader.load(compilation)

    def milliseconds(self, language: str, launcher: Callable[[], None]) -> float:
        """Times a launch while no other run of this probe does so on the same GPU."""
        with open(os.path.join(self._context.plan.folder, f"gpu-{self._host.local_index}"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            return self.loaders[language].milliseconds(launcher)
