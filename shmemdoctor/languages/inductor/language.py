"""Defines Inductor's side of the language interface. Inductor is loaded only when the program compiles."""

import importlib
import os
from typing import Any

import torch

from shmemdoctor.languages.inductor import internals
from shmemdoctor.languages.inductor.capture import InductorCapture
from shmemdoctor.languages.inductor.generation import GENERATION
from shmemdoctor.languages.interface import CaptureOptions, Language, LaunchSink, Measure
from shmemdoctor.languages.stored_fixes import StoredFixes
from shmemdoctor.model import Device
from shmemdoctor.store.fixes import digest_of
from shmemdoctor.system.monkeypatches import Monkeypatches

_NO_WORKERS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # or a pool of them starts with Inductor


class Inductor(Language):
    name, version = "Inductor", str(torch.__version__)

    def obstacle(self) -> str | None:
        return internals.obstacle()

    def preload_torch_compile(self) -> None:
        os.environ.update(_NO_WORKERS)
        internals.import_ahead()

    def capture(self, patches: Monkeypatches, options: CaptureOptions, sink: LaunchSink) -> None:
        def follow(_: object) -> None:
            obstacle = self.obstacle()
            if not obstacle:
                InductorCapture(options, sink).install(patches)
            elif options.host:  # the virtual GPU says so when something is compiled
                sink.gap("torch-compile", f"the kernels of torch.compile cannot be seen, since {obstacle}")

        os.environ.update(_NO_WORKERS)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(options.folder, "inductor")
        GENERATION.places.sites = options.sites
        GENERATION.added.pastes = options.pastes
        GENERATION.start()
        patches.when_imported("torch._inductor.compile_fx", follow)

    def execute_as(self, patches: Monkeypatches, device: Device, host: Device) -> None:
        os.environ["TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"] = "0"  # that one cannot load PTX

    def apply(self, fixes: StoredFixes, measure: Measure) -> None:
        GENERATION.added.include(fixes)
        GENERATION.start()
        # Inductor's caches key a graph by this tag too, so only a process with the same edits gets a changed one.
        config: Any = importlib.import_module("torch.compiler.config")
        config.cache_key_tag = f"{getattr(config, 'cache_key_tag', '')} {digest_of(fixes.entries)}"


LANGUAGE = Inductor()
