"""Makes torch and Triton believe in a GPU. Its tensors are CPU tensors that claim to be `cuda`."""

import os

from shmemdoctor.analysis.space import Candidate
from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.interface import CapturedLaunch
from shmemdoctor.probe.program.background import BackgroundExaminers
from shmemdoctor.probe.program.children import Children
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.virtual_gpu import addresses, budget, subclasses
from shmemdoctor.probe.virtual_gpu.apis import (
    autocast,
    cuda_api,
    drivers,
    extensions,
    libraries,
    serialization,
    torch_compile,
)
from shmemdoctor.probe.virtual_gpu.files import Files
from shmemdoctor.probe.virtual_gpu.illusion import Illusion
from shmemdoctor.probe.virtual_gpu.kernels import Kernels
from shmemdoctor.probe.virtual_gpu.reads import Reads


def answer_for_device(patches: Monkeypatches, context: Context) -> None:
    """Makes torch and the languages describe the device when asked. That is enough to compile for it."""
    for language in context.languages.values():
        language.pretend(patches, context.device)
    cuda_api.install(patches, context.device)


class VirtualGpu:
    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._files = Files(context, round_, reads)
        self._illusion = Illusion(context, reads)
        self._kernels = Kernels(context, round_, reads)
        self._children = Children(context, round_)
        self._examiners = BackgroundExaminers(context, round_)

    def install(self, patches: Monkeypatches) -> None:
        _hide_real_gpus(patches)
        answer_for_device(patches, self._context)
        for api in (autocast, torch_compile, drivers, libraries, extensions, serialization):
            api.install(patches, self._context)
        addresses.install(patches, self._reads)
        for part in (subclasses, self._children, self._files, self._illusion):
            part.install(patches)

    def examine(self, index: int, launch: CapturedLaunch) -> None:
        self._examiners.examine(index, launch)

    def execute(self, index: int, launch: CapturedLaunch) -> None:
        if not self._illusion.is_active():
            message = f"{launch.name} is launched from code that torch runs outside the virtual GPU"
            advice = "it may be specialized otherwise on a real one"
            self._context.gap("outside-virtual-gpu", message, self._context.sites.here(), advice)
        with self._context.blame():
            self._kernels.execute(launch)

    def choose(self, index: int, *, is_choice: bool) -> Candidate:
        return Candidate(0)  # nothing is loaded, so the author's setting will do

    def finish(self) -> None:
        self._children.report()

    def renew(self) -> None:
        """Each test gets the allowances of a script, so that its result does not depend on those before it."""
        self._illusion.operators.budget = budget.Budget()
        self._kernels.pool.seconds_spent = 0


def _hide_real_gpus(patches: Monkeypatches) -> None:
    """Hides them from the driver only. The script still reads and writes its own value in `os.environ`."""
    names = (b"CUDA_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES", b"ROCR_VISIBLE_DEVICES")
    for name in names:
        os.putenv(name, b"-1")
    for function in ("putenv", "unsetenv"):
        patches.wrap(os, function, lambda change, name, *value: os.fsencode(name) in names or change(name, *value))
