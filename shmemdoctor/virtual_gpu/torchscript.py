"""TorchScript sees that its tensors are on the CPU. So a function stays Python, and a module must not ask."""

import functools
import inspect
import re
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.virtual_gpu.functions import placing

_QUESTIONS = ("prim::is_cuda", "prim::is_cpu", "aten::get_device", "prim::device")
_LOOKS_AT_A_DEVICE = ("prim::type", "prim::index", "aten::str", "aten::eq", "aten::ne")


def watch_torchscript(patches: Monkeypatches, context: Context) -> None:
    """TorchScript sees that its tensors are on the CPU. So a function is left as Python, and a module must not ask."""

    def call(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        place = marks.first_place(marks.storages_in(tree_leaves((args, kwargs))))
        if place is None:
            return original(code, *args, **kwargs)
        if _asks_for_the_device(code):
            message = f"TorchScript's {code.name} asks where a tensor is, and is told that it is on the CPU"
            context.gap("unsupported", message, context.sites.here(), "check the module without scripting it")
        with placing(place):  # for what it makes with `device=x.device`
            return original(code, *args, **kwargs)

    patches.wrap(torch.jit, "script", _script)
    for kind in (torch._C.ScriptMethod, torch._C.ScriptFunction):
        patches.wrap(kind, "__call__", call)


def _script(script: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if inspect.isfunction(obj) and "is_scripting" not in obj.__code__.co_names:
        return obj
    if not args:
        kwargs.setdefault("_frames_up", 2)
    return script(obj, *args, **kwargs)


@functools.lru_cache(maxsize=256)
def _asks_for_the_device(code: Any) -> bool:
    graph = code.inlined_graph  # which must outlive its nodes
    return any(_is_a_choice(node) for kind in _QUESTIONS for node in graph.findAllNodes(kind))


def _is_a_choice(node: Any) -> bool:
    """Torch's own modules only choose between its own kernels."""
    path = re.search(r'File "(/.+?)"', node.sourceRange())
    if path and sites.is_machinery(path[1]):
        return False
    return node.kind() != "prim::device" or any(_compares(use.user) for use in node.output().uses())


def _compares(node: Any) -> bool:
    """Two tensors that are on one device are so here too."""
    is_between_tensors = [one.node().kind() for one in node.inputs()] == ["prim::device"] * 2
    return node.kind() in _LOOKS_AT_A_DEVICE and not is_between_tensors
