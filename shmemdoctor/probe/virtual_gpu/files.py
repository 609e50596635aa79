"""Watches the script's files, through which a made-up value could come back."""

import os
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.hooks.monkeypatches import Monkeypatches
from shmemdoctor.probe.virtual_gpu.reads import Reads
from shmemdoctor.tensors.marks import Origin

_OF_THE_DRIVER = ("/dev/nvidia", "/proc/driver/nvidia", "/dev/kfd", "/sys/class/kfd")
_YES = frozenset([Origin("file", "a file")])


class Files:
    def __init__(self, context: Context, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._not_the_scripts = (context.plan.folder, context.plan.cache, "/dev/", "/proc/")

    def install(self, patches: Monkeypatches) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in ("open", "os.rename") and not isinstance(arguments[0], int) and self._context.in_script:
                self._noticed(event, os.path.abspath(os.fsdecode(arguments[0])), arguments)

        def save(original: Any, *arguments: Any, **options: Any) -> Any:
            self._reads.ledger.add("checkpoint", _YES)
            return original(*arguments, **options)

        def load(original: Any, *arguments: Any, **options: Any) -> Any:
            """A checkpoint's tensors get their marks back, but any number in it may be made up."""
            loaded = original(*arguments, **options)
            is_in_doubt = (filed := self._reads.ledger.get("filed")) and self._reads.ledger.get("checkpoint")
            if is_in_doubt and any(isinstance(leaf, (int, float, str)) for leaf in tree_leaves(loaded)):
                self._reads.decide(filed)
            return loaded

        sys.addaudithook(audit)
        patches.wrap(torch, "save", save)
        patches.wrap(torch, "load", load)

    def _noticed(self, event: str, path: str, arguments: tuple[Any, ...]) -> None:
        if path.startswith(_OF_THE_DRIVER) and self._context.device.is_amd == ("kfd" in path):
            self._context.unanswered(path)
        if path.startswith(self._not_the_scripts) or "__pycache__" in path:
            return
        if event == "os.rename":
            if self._is_written(path):
                self._reads.ledger.add(f"wrote {os.path.abspath(os.fsdecode(arguments[1]))}", _YES)
            return
        access = arguments[2] & os.O_ACCMODE
        if access != os.O_WRONLY and (filed := self._reads.ledger.get("filed")) and self._is_written(path):
            self._reads.decide(filed)
        if access != os.O_RDONLY:
            self._reads.ledger.add(f"wrote {path}", _YES)

    def _is_written(self, path: str) -> bool:
        return bool(self._reads.ledger.get(f"wrote {path}"))
