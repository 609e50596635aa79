"""Makes torch and Triton believe in a GPU. Its tensors are CPU tensors that claim to be `cuda`."""

import os
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.model import Launch
from shmemdoctor.program.recorder import BackgroundExaminers
from shmemdoctor.program.rounds import Round
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.startup.sitecustomize import GPU_LISTS, HIDDEN, NO_GPUS
from shmemdoctor.virtual_gpu import (
    budget,
    compiling,
    distributed,
    drivers,
    kernel_runs,
    libraries,
    library_types,
    saved_values,
    torch_cuda,
    torch_features,
)
from shmemdoctor.virtual_gpu.illusion import Illusion
from shmemdoctor.virtual_gpu.kernel_runs import Kernels
from shmemdoctor.virtual_gpu.reads import Reads
from shmemdoctor.virtual_gpu.saved_values import Files


def answer_for_device(patches: Monkeypatches, context: Context) -> None:
    """Makes torch and the languages describe the device when asked. That is enough to compile for it."""
    for language in context.languages.values():
        language.pretend(patches, context.device)
    torch_cuda.install(patches, context.device, context.gpus)


class VirtualGpu:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._files = Files(context, reads)
        self._illusion = Illusion(context, reads)
        self._kernels = Kernels(context, round_, reads)
        self._examiners = BackgroundExaminers(context, round_)

    def install(self, patches: Monkeypatches) -> None:
        context, reads = self._context, self._reads
        hide_real_gpus(patches)
        answer_for_device(patches, context)
        torch_features.install_autocast(patches, context)
        drivers.install(patches, context)
        libraries.install_libraries(patches, context)
        libraries.install(patches, context)
        torch_features.install(patches, context)
        kernel_runs.install(patches, reads)
        distributed.install_groups(patches, reads)
        saved_values.install(patches, reads)
        library_types.install(patches)
        self._files.install(patches)
        self._illusion.install(patches)
        compiling.install(patches, context, self._illusion.entered)

    def examine(self, index: int, launch: CapturedLaunch) -> None:
        self._examiners.examine(index, launch)

    def execute(self, index: int, launch: CapturedLaunch) -> None:
        if not self._illusion.is_active():
            message = f"{launch.name} is launched from code that torch runs outside the virtual GPU"
            advice = "it may be specialized otherwise on a real one"
            self._context.gap("outside-virtual-gpu", message, self._context.sites.here(), advice)
        with self._context.blame():
            self._kernels.execute(launch)

    def findings(self, index: int) -> Launch | None:
        return None  # nothing is loaded, so the script can go on as it is

    def renew(self) -> None:
        """Each test gets the allowances of a script, so that its result does not depend on those before it."""
        self._illusion.operators.budget = budget.Budget()
        self._kernels.pool.seconds_spent = 0


def hide_real_gpus(patches: Monkeypatches) -> None:
    """Hides them from the driver only. The script and its children still have their own value in `os.environ`."""
    put = os.putenv

    def change(original: Any, name: Any, *value: Any) -> None:
        if os.fsdecode(name) in GPU_LISTS:
            put(HIDDEN + os.fsdecode(name), "".join(f"={os.fsdecode(one)}" for one in value))
        else:
            original(name, *value)

    for name in GPU_LISTS:
        put(name, NO_GPUS)
        put(HIDDEN + name, f"={os.environ[name]}" if name in os.environ else "")
    for function in ("putenv", "unsetenv"):
        patches.wrap(os, function, change)
