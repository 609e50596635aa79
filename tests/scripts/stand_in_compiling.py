"""Stands in for an RTX 4090 under torch.compile: Inductor compiles and loads as ever, and a launch is only noted.

The tensors are the virtual GPU's, but nothing captures the kernels.
"""

import os
import tempfile

os.environ.update(TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0", TORCHINDUCTOR_COMPILE_THREADS="1")

import triton

from shmemdoctor import languages
from shmemdoctor.devices import find_device
from shmemdoctor.examination.context import Context
from shmemdoctor.program.rounds import Round
from shmemdoctor.protocol import Channel, Plan, Program, Task
from shmemdoctor.source.sites import Sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.virtual_gpu import VirtualGpu
from shmemdoctor.virtual_gpu.reads import Reads

launches = {}
"""Holds each kernel's shared memory."""


def _launcher(source, metadata):
    return lambda *_: launches.update({metadata.name: metadata.shared})


_folder, _patches = tempfile.mkdtemp(dir=os.getcwd()), Monkeypatches()
_task = Task("", Program("script", ""), find_device("rtx4090"))
_plan = Plan((_task,), _folder, _folder, 1)
_context = Context(_plan, _task, Channel(_folder), Sites(os.getcwd()), languages.load_all())
_context.scope.pid, _round = os.getpid(), Round(_folder, {}, is_last=True)
VirtualGpu(_context, _round, Reads(_context, _round)).install(_patches)
vars(triton.runtime.driver.active).update(
    launcher_cls=_launcher, load_binary=lambda *_: (1, 1, 0, 0, 1024), unload_module=lambda _: None
)
_patches.when_imported(
    "torch._inductor.runtime.triton_helpers", lambda module: setattr(module, "set_driver_to_gpu", lambda: None)
)
