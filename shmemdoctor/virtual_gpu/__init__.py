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
from shmemdoctor.virtual_gpu import autocast, budget, distributed, drivers, kernel_runs, libraries, torch_cuda
from shmemdoctor.virtual_gpu.dynamo import follow_torch_compile
from shmemdoctor.virtual_gpu.illusion import Illusion, watch_torchscript
from shmemdoctor.virtual_gpu.library_types import keep_wrappers_on_host
from shmemdoctor.virtual_gpu.reads import Reads
from shmemdoctor.virtual_gpu.saved_values import FileWatcher, keep_marks_on_storages


def answer_for_device(patches: Monkeypatches, context: Context) -> None:
    """Makes torch and the languages describe the device when asked. That is enough to compile for it."""
    for language in context.languages.values():
        language.pretend(patches, context.device)
    torch_cuda.install(patches, context.device, context.gpus)


class VirtualGpu:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._illusion = Illusion(context, reads)
        self._kernels = kernel_runs.Kernels(context, round_, reads)
        self._examiners = BackgroundExaminers(context, round_)

    def install(self, patches: Monkeypatches) -> None:
        """Applies every patch. Where two wrap one function, as with ctypes, the later one is called first."""
        context, reads, illusion = self._context, self._reads, self._illusion
        hide_real_gpus(patches)
        answer_for_device(patches, context)
        autocast.watch_autocast(patches, context)
        drivers.answer_through_ctypes(patches, context)
        drivers.answer_through_bindings(patches, context)
        libraries.watch_gpu_libraries(patches, context)
        libraries.watch_compiled_calls(patches, context)
        watch_torchscript(patches, context)
        kernel_runs.install(patches, reads)
        distributed.run_groups_on_gloo(patches, reads)
        keep_marks_on_storages(patches, reads)
        keep_wrappers_on_host(patches)
        FileWatcher(context, reads).watch_files(patches)
        illusion.operators.custom.watch_registrations(patches)
        illusion.switch_on(patches)
        follow_torch_compile(patches, context, illusion.entered)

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
    """Only the driver finds no GPU. The script and its children still have their own value in `os.environ`."""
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
