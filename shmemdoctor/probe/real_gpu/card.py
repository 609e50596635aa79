"""Loads kernels on the local GPU, and makes it pass for another device."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.isolation.pool import Pool
from shmemdoctor.languages.interface import CapturedLaunch, Loader
from shmemdoctor.model import Fix, Observation
from shmemdoctor.runtime.impersonation import describe_as

_OVERSIZED_SECONDS = 120


def select_card(context: Context) -> None:
    """Leaves only the host visible, before anything has started CUDA. A launcher needs the other GPUs too."""
    host = context.task.host
    assert host is not None
    if host.local_index or not (context.gpus > 1 or context.task.program.kind == "command"):
        is_hip = host.is_amd and "HIP_VISIBLE_DEVICES" in os.environ
        variable = "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"
        os.environ[variable] = host.entry_in(os.environ.get(variable))


class Card:
    def __init__(self, context: Context, folder: Path) -> None:
        assert context.task.host is not None
        self._context, self._host, self._folder = context, context.task.host, folder
        self.loaders: dict[str, Loader] = {}

    def install(self, patches: Monkeypatches) -> None:
        torch.cuda.init()
        for name, language in self._context.languages.items():
            if loader := language.loader(patches, self._context.capture_options(self._folder)):
                self.loaders[name] = loader
        if self._context.device != self._host:
            describe_as(patches, self._context.device)

    def observe(
        self, launch: CapturedLaunch, config: int, *, is_oversized: bool, heals: bool
    ) -> tuple[Observation, Exception | None]:
        """Loads one config, and returns what the driver did."""
        loader, compilation, plan = self.loaders[launch.language], launch.configs[config], self._context.plan
        if is_oversized:  # which can hang or crash the compiler, so a worker builds it first
            seconds = min(_OVERSIZED_SECONDS, plan.timeout)
            outcome = Pool(plan.folder, plan.jobs).run_alone(lambda: bool(loader.build(compilation)), seconds)
            if not outcome.value:
                return Observation(None, error=f"the full compile {outcome.detail.splitlines()[-1]}"), None
        return loader.load(compilation, heals=heals)

    def launcher(self, launch: CapturedLaunch, candidate: Candidate, fix: Fix | None) -> Callable[[], None] | None:
        loader = self.loaders.get(launch.language)
        return loader.launcher(launch, candidate, fix) if loader else launch.launcher(candidate)

    def milliseconds(self, launcher: Callable[[], None]) -> float:
        with self.alone():
            return self.loaders["triton"].milliseconds(launcher)  # its timer serves any language

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits until no other run of this probe is timing a launch on the same GPU."""
        with open(os.path.join(self._context.plan.folder, f"gpu-{self._host.local_index}"), "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
