"""Lets `torch.compile` run on the virtual GPU. It traces fake CUDA tensors, and its code runs on virtual ones."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.system.monkeypatches import Monkeypatches


def install(patches: Monkeypatches, context: Context, entered: Callable[[], Any]) -> None:
    """Nothing is loaded until the script loads Dynamo, which takes seconds."""

    @functools.cache
    def frames() -> Any:
        return importlib.import_module("shmemdoctor.virtual_gpu.dynamo").Frames(patches, context, entered)

    # Any of these may be the one that imports the others.
    patches.when_imported("torch._dynamo", lambda module: frames().watch_dynamo(module))
    patches.when_imported("torch._inductor.compile_fx", lambda module: frames().watch_inductor(module))
    patches.when_imported("torch._inductor.cudagraph_trees", lambda module: frames().watch_graph_trees(module))
    patches.when_imported("torch.export._trace", lambda module: frames().watch_export(module))
    patches.when_imported("helion.runtime.kernel", lambda _: frames().allow_fake_cuda())
