"""Follows the values that leave the process and may come back: through a file, a pipe or a saved storage."""

import os
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.callees import is_log
from shmemdoctor.made_up.flow import HostRead, use_of_read
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origin, Origins
from shmemdoctor.virtual_gpu.reads import Reads, printed_to

_YES = frozenset([Origin("file", "a file")])
_OF_THE_DRIVER = ("/dev/nvidia", "/proc/driver/nvidia", "/dev/kfd", "/sys/class/kfd")


class FileWatcher:
    """Follows made-up values through the script's files and pipes, by which they could come back."""

    def __init__(self, context: Context, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._not_the_scripts = (context.plan.folder, context.plan.cache, "/dev/", "/proc/")

    def watch_files(self, patches: Monkeypatches) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in ("open", "os.rename") and not isinstance(arguments[0], int) and self._context.in_script:
                self._noticed(event, os.path.abspath(os.fsdecode(arguments[0])), arguments)

        def save(original: Any, *arguments: Any, **options: Any) -> Any:
            self._reads.ledger.add("checkpoint", _YES)
            return original(*arguments, **options)

        def load(original: Any, *arguments: Any, **options: Any) -> Any:
            """A checkpoint's tensors get their marks back, but any number in it may be made up."""
            loaded = original(*arguments, **options)
            filed = self._reads.ledger.get("filed")
            is_in_doubt = filed and self._reads.ledger.get("checkpoint")
            if is_in_doubt and any(isinstance(leaf, (int, float, str)) for leaf in tree_leaves(loaded)):
                self._reads.decide(filed)
            return loaded

        sys.addaudithook(audit)
        patches.wrap(torch, "save", save)
        patches.wrap(torch, "load", load)
        patches.wrap(subprocess.Popen, "__init__", self._start)
        patches.wrap(subprocess.Popen, "wait", self._wait)
        patches.when_imported("safetensors", lambda module: self._watch_safetensors(patches, module))

    def _start(self, start: Any, child: Any, *arguments: Any, **options: Any) -> None:
        start(child, *arguments, **options)
        child._virtual_pipes = [printed_to(pipe.fileno()) for pipe in (child.stdout, child.stderr) if pipe]

    def _wait(self, wait: Any, child: Any, *arguments: Any, **options: Any) -> Any:
        """What a child has printed into a pipe is followed from the line that gets it."""
        status = wait(child, *arguments, **options)
        keys = vars(child).pop("_virtual_pipes", ()) if self._context.in_script else ()
        if printed := EXACT.union(*map(self._reads.ledger.get, keys)):
            frames = list(sites.frames())
            index = next(n for n, frame in enumerate(frames) if frame.f_globals is not vars(subprocess))
            how = frames[index - 1].f_code.co_name if index else "wait"
            is_returned = how in ("run", "check_output", "getoutput", "communicate")
            use = self._reads.analysed(lambda: use_of_read(frames[index], HostRead(how), "held"), "decides")
            if use == "decides" or not is_returned:
                self._reads.decide(printed)
        return status

    def _watch_safetensors(self, patches: Monkeypatches, module: Any) -> None:
        """safetensors opens its files in compiled code."""

        def serialize(original: Any, tensors: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
            self._reads.ledger.add(f"wrote {os.path.abspath(filename)}", _YES)
            return original(tensors, filename, *arguments, **options)

        def safe_open(original: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
            opened = original(filename, *arguments, **options)
            filed = self._reads.ledger.get("filed") if self._is_written(os.path.abspath(filename)) else EXACT
            return _Marking(opened, filed, self._reads) if filed else opened

        patches.wrap(module, "serialize_file", serialize)
        patches.wrap(module, "safe_open", safe_open)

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
        if access != os.O_WRONLY and self._is_written(path):
            self._read_back(path)
        if access != os.O_RDONLY:
            self._reads.ledger.add(f"wrote {path}", _YES)

    def _read_back(self, path: str) -> None:
        if filed := self._reads.ledger.get("filed"):
            self._reads.decide(filed)
        if os.path.exists(path):
            logged = self._reads.shown if is_log(path) else EXACT
            if printed := logged | self._reads.ledger.get(printed_to(path)):
                self._reads.decide(printed)

    def _is_written(self, path: str) -> bool:
        return bool(self._reads.ledger.get(f"wrote {path}"))


class _Marking:
    """Stands for an open file of safetensors, or a slice of one, and marks the tensors that come from it."""

    def __init__(self, source: Any, origins: Origins, reads: Reads) -> None:
        self._source, self._origins, self._reads = source, origins, reads

    def __enter__(self) -> "_Marking":
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._marked(self._source[index])

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._source, name)
        if name == "get_slice":
            return lambda key: _Marking(method(key), self._origins, self._reads)
        return lambda *arguments, **options: self._marked(method(*arguments, **options))

    def _marked(self, result: Any) -> Any:
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                marks.add_origins(marks.storage_of(leaf), self._origins)
            elif isinstance(leaf, np.ndarray):
                self._reads.decide(self._origins)
        return result


def keep_marks_on_storages(patches: Monkeypatches, reads: Reads) -> None:
    """A tensor that is saved and loaded, or sent, is on its device again, and is still marked if it was."""

    # The file has no room for the marks, so they go to whatever is loaded with the same size.
    def tag(storage: Any) -> str | None:
        reads.ledger.add(f"saved {storage.nbytes()}", marks.origins_of([storage]))
        place = marks.first_place([storage])
        return None if place is None else f"cuda:{place}"

    def restore(storage: Any, location: str) -> Any:
        marks.add_origins(storage, reads.ledger.get(f"saved {storage.nbytes()}"))
        if not location.startswith("cuda"):
            return None
        marks.set_place(storage, marks.place_named(location))
        return storage

    def moved(_original: Any, storage: Any, device: Any = "cuda", *_: Any, **__: Any) -> Any:
        place = marks.place_named("cuda" if device is None else device)
        if place == marks.first_place([storage]):
            return storage
        copy = storage.clone()
        marks.set_place(copy, place)
        marks.set_origins(copy, marks.origins_of([storage]))
        return copy

    patches.wrap(torch.UntypedStorage, "cuda", moved)
    patches.wrap(torch.UntypedStorage, "to", moved)
    patches.wrap(torch.UntypedStorage, "cpu", lambda original, storage: moved(original, storage, "cpu"))
    registry = torch.serialization._package_registry
    patches.set(torch.serialization, "_package_registry", [(0, tag, restore), *registry])
    ForkingPickler.register(torch.UntypedStorage, _share)


def _share(storage: Any) -> tuple[Any, ...]:
    """multiprocessing moves a storage to memory that both processes see."""
    rebuild = torch.multiprocessing.reductions.reduce_storage(storage)
    storage._virtual_sent = True
    return _received, (*rebuild, marks.first_place([storage]), marks.origins_of([storage]))


def _received(rebuild: Any, arguments: tuple[Any, ...], place: int | None, origins: Origins) -> Any:
    storage = rebuild(*arguments)
    storage._virtual_sent = True
    marks.set_place(storage, place)
    marks.add_origins(storage, origins)
    return storage
