"""Makes torch and Triton believe in a GPU. Its tensors are CPU tensors that claim to be `cuda`."""

import os

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.triton.capture import BoundConfig
from shmemdoctor.languages.triton.compat.launcher.driver import install_driver
from shmemdoctor.probe.program.children import Children
from shmemdoctor.probe.program.rounds import Round
from shmemdoctor.probe.virtual_gpu import budget, subclasses
from shmemdoctor.probe.virtual_gpu.apis import autocast, cuda_api, extensions, nvml, serialization, torch_compile
from shmemdoctor.probe.virtual_gpu.illusion import Illusion
from shmemdoctor.probe.virtual_gpu.kernels import Kernels
from shmemdoctor.probe.virtual_gpu.reads import Reads


class VirtualGpu(Monkeypatches):
    """A context manager."""

    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        super().__init__()
        self._context = context
        self._illusion = Illusion(context, reads)
        self._kernels = Kernels(context, round_, reads)
        self._children = Children(context, round_)

    def __enter__(self) -> "VirtualGpu":
        _hide_real_gpus(self)
        install_driver(self, self._context.device)
        cuda_api.install(self, self._context.device)
        nvml.install(self, self._context.device)
        autocast.install(self, self._context)
        torch_compile.install(self, self._context)
        extensions.install(self, self._context)
        serialization.install(self, self._context)
        subclasses.install(self)
        self._children.install(self)
        self._illusion.install(self)
        return self

    def execute(self, variant: BoundConfig) -> None:
        """Stands for the run of a kernel."""
        if not self._illusion.is_active():
            self._context.gap(
                "outside-virtual-gpu",
                f"{variant.kernel.name} is launched from code that torch runs outside the virtual GPU",
                self._context.sites.here(),
                "it may be specialized otherwise on a real one",
            )
        self._kernels.execute(variant)

    def finish(self) -> None:
        self._children.report()

    def renew(self) -> None:
        """Each test gets the allowances of a script, so that its result does not depend on those before it."""
        self._illusion.operators.budget = budget.Budget()
        self._kernels.pool.seconds_spent = 0


def _hide_real_gpus(patches: Monkeypatches) -> None:
    """Hidden from the driver only: the script still reads and writes its own value in `os.environ`."""
    names = (b"CUDA_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES", b"ROCR_VISIBLE_DEVICES")
    for name in names:
        os.putenv(name, b"-1")
    for function in ("putenv", "unsetenv"):
        patches.wrap(os, function, lambda change, name, *value: os.fsencode(name) in names or change(name, *value))
