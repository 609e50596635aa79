"""Imports once what every run would import for itself, which takes longer than a small program does."""

import gc
import importlib
from collections.abc import Mapping
from typing import Any, cast

from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import Language
from shmemdoctor.model import Device
from shmemdoctor.probe.virtual_gpu import hide_real_gpus
from shmemdoctor.probe.virtual_gpu.apis import cuda_api
from shmemdoctor.protocol import Plan
from shmemdoctor.tensors.meta_kernels import run_without_dynamo


def preload(plan: Plan, languages: Mapping[str, Language]) -> None:
    for language in languages.values():
        language.preload()
    run_without_dynamo()
    if len(plan.tasks) > plan.jobs:  # torch's rules for shapes use it, but not every program gets to them
        importlib.import_module("sympy")


def preload_torch_compile(device: Device, languages: Mapping[str, Language]) -> bool:
    """Returns whether this process can now serve any virtual GPU of the same vendor. If not, it can serve none."""
    questions: list[str] = []
    gc.disable()
    with Monkeypatches() as patches:
        hide_real_gpus(patches)
        for language in languages.values():
            language.pretend(patches, cast(Device, _Watched(device, questions)))
        cuda_api.install(patches, device, 1)
        patches.set(cuda_api.machine, "facts", _Watched(cuda_api.machine.facts, questions))
        questions.clear()
        try:
            for language in languages.values():
                language.preload_torch_compile()
        except Exception:  # each run then meets it for itself, and reports it
            return False
    gc.freeze()
    gc.enable()
    return not questions  # a module may have kept the answer


class _Watched:
    def __init__(self, target: object, questions: list[str]) -> None:
        self._target, self._questions = target, questions

    def __getattr__(self, name: str) -> Any:
        self._questions.append(name)
        return getattr(self._target, name)
