"""Whether this Triton can compile for a device at all. The early stop gives numbers even where it cannot."""

from typing import Any

import torch
import triton

from shmemdoctor.examination.context import Context
from shmemdoctor.examination.measuring import Measurer, TritonCompilation
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.languages.triton.compat import requests
from shmemdoctor.languages.triton.compat.launcher.driver import install_driver
from shmemdoctor.languages.triton.compat.launcher.stand_in import StandIn
from shmemdoctor.languages.triton.self_test import store_one
from shmemdoctor.model import Notice
from shmemdoctor.probe.virtual_gpu.apis import cuda_api
from shmemdoctor.protocol import Noticed


def check_target(context: Context) -> None:
    device = context.device
    nothing: Any = None
    with Monkeypatches() as patches:
        install_driver(patches, device)
        cuda_api.install(patches, device)
        patches.enter_context(requests.intercept(lambda request: StandIn(request, "", nothing)))
        try:
            request = store_one.warmup(torch.float32, grid=(1,)).request
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        else:
            measurer = Measurer(context)
            problem = measurer.measure_one(TritonCompilation.of(request, context), "binary").problem
            measurer.pool.close()
            if not problem or not problem.is_final:
                return
            reason = problem.message
    message = f"Triton {triton.__version__} cannot compile for {device.arch} ({' '.join(reason.split())[:300]})"
    context.channel.send(Noticed(Notice("no-target", message, advice="try another Triton version"), "no_target"))
