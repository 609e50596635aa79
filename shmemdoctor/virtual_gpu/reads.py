"""Decides what happens when the host reads a value that was never computed: from a tensor, a file or a pipe."""

import contextlib
import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up import floats
from shmemdoctor.made_up.callees import is_log, is_output_kept
from shmemdoctor.made_up.decisions import has_fallback
from shmemdoctor.made_up.flow import Form, HostRead, Use, reading_frame, use_of_read
from shmemdoctor.made_up.libraries import Does, known_of_frame
from shmemdoctor.program.rounds import Round
from shmemdoctor.protocol import Abandoned
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origin, Origins

Answer = TypeVar("Answer")
_TRACEABLE = ("item", "tolist")
_CONTAINERS = ("tolist", "numpy", "__array__")
_OF_THE_DRIVER = ("/dev/nvidia", "/proc/driver/nvidia", "/dev/kfd", "/sys/class/kfd")
_YES = frozenset([Origin("file", "a file")])


class Ledger:
    """Carries the marks of values that travel through a file or to another process, where there is no room for them.

    Every process of the program sees what any has entered under a key.
    """

    def __init__(self, round_: Round) -> None:
        self._round, self._attempt, self._read = round_, 0, 0
        self._entries = defaultdict[str, Origins](frozenset)

    def add(self, key: str, origins: Origins) -> None:
        new = origins - self.get(key) if origins else EXACT
        if new:
            self._round.journal(f"marks-{self._attempt}").append(key, *map(astuple, new))

    def get(self, key: str) -> Origins:
        attempt = self._round.attempt
        if self._attempt != attempt:
            self._attempt, self._read = attempt, 0
            self._entries.clear()
        records = self._round.journal(f"marks-{attempt}").read()
        for name, *origins in records[self._read :]:
            self._entries[name] |= {Origin(*fields) for fields in origins}
        self._read = len(records)
        return self._entries.get(key, EXACT)


def _printed_to(file: int | str) -> str:
    """Returns the ledger's key for what a process has printed to this pipe or file."""
    return f"printed {os.stat(file).st_ino}"


class Reads:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self.shown = EXACT
        """The script was given made-up values from these origins, because it only shows them."""
        self.ledger = Ledger(round_)
        self._steered_at: set[str] = set()

    def install(self, patches: Monkeypatches) -> None:
        floats.receive_for(self, patches)

    def is_wanted(self, origin: Origin) -> bool:
        return origin.key in self._round.wanted

    def deliver(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value that the script gets from `tensor.item()` and the like."""
        frame = reading_frame()
        module = frame.f_globals.get("__name__")
        if module == "torch.nn.init" and how == "__bool__":
            return False  # no sample is rejected; the weights stay marked
        if type(value) is float and not math.isfinite(value) and not floats.is_assumed(origins):
            value = 0.0  # it is only made up
        return self._follow(frame, value, origins, how)

    def _follow(self, frame: FrameType, value: Any, origins: Origins, how: str) -> Any:
        traced = self._traced(value, origins, how)
        reading = HostRead(how, value)
        use = self._use(frame, reading, origins, is_traced=traced is not None)
        self._settle(use, origins)
        return traced if use.startswith("kept") else self._steered(value, reading, use)

    def _steered(self, value: Any, reading: HostRead, use: Use) -> Any:
        """A test that may go either way saves its checkpoint once, since later code expects the file."""
        may_turn = type(value) is bool and reading.would_save and not reading.would_raise and use != "decides"
        if not may_turn:
            return value
        site = self._context.sites.here()
        if site in self._steered_at:
            return value
        self._steered_at.add(site)
        return not value

    def show(self, origins: Origins, how: str) -> None:
        """The value becomes a text or a hash. This tool and Triton make those of a launch's arguments, as keys."""
        frame, caller = reading_frame(), sys._getframe(2).f_code
        is_own = sites.is_own(caller.co_filename) and caller.co_name != "__torch_function__"
        is_tritons = frame.f_globals.get("__name__", "").partition(".")[0] == "triton"
        if not self._context.in_script or is_tritons or (is_own and how != "data_ptr"):
            return
        is_saving = Does.SAVE_BY_ADDRESS in known_of_frame(frame)
        self._settle("filed" if is_saving else self._use(frame, HostRead(how), origins), origins)

    def compared(self, result: Any, origins: Origins, how: str) -> Any:
        """Returns what the script gets from comparing such a number, or from making an integer of it."""
        reading = HostRead(how, result)
        use = self._use(reading_frame(), reading, origins)
        self._settle(use, origins)
        return self._steered(result, reading, use)

    def size_by(self, origins: Origins) -> None:
        """An operator's result takes its shape, or a number that it is given, from such values."""
        self.decide(origins)

    def may_raise(self, origins: Origins, error: type[Exception]) -> None:
        """The true values could raise this error here, and the made-up ones do not."""
        if self._context.in_script and self.analysed(lambda: has_fallback(error), True):
            self.decide(origins)

    def written(self, storages: Iterable[Any], origins: Origins) -> None:
        """Marks the storages. One that the host can read without torch, as through a NumPy view, counts as read."""
        for storage in storages:
            new = origins - marks.origins_of([storage]) if marks.is_shared(storage) else EXACT
            if new:
                self.decide(new)
            marks.add_origins(storage, origins)

    def compute_next_round(self, origins: Origins) -> bool:
        """Abandons this round, if another can compute the values."""
        unasked = {origin.key: origin.label for origin in origins if not self.is_wanted(origin)}
        if not unasked or self._round.is_last or any(origin.obstacle for origin in origins):
            return False
        is_first = not self._round.is_abandoned and self._context.task.program.kind != "suite"
        if is_first:
            self._round.owe({origin.key: origin.label for origin in origins if origin.is_kernel})
        self._round.abandon(unasked)
        if is_first:
            self._context.channel.send(Abandoned(self._context.sites.here()))
        return True

    def decide(self, origins: Origins) -> None:
        """The script is about to branch on such a value, or to size something by it."""
        if not self.compute_next_round(origins):
            blocked = sorted((origin for origin in origins if origin.obstacle), key=lambda origin: origin.key)
            origin = blocked[0] if blocked else min(origins, key=lambda origin: origin.key)
            why = f" ({origin.obstacle})" if origin.obstacle else ""
            message = f"the script depends on a value from {origin.label}, which was not computed{why}"
            advice = "use smaller inputs, or give this value as a constant"
            self._context.gap("uncomputed-value", message, self._context.sites.here(), advice)

    def doubt(self, error: BaseException) -> None:
        """The script has died, perhaps of a value that it was given because it seemed to decide nothing."""
        if self.shown and isinstance(error, ZeroDivisionError):
            self.decide(self.shown)

    def _use(self, frame: FrameType, reading: HostRead, origins: Origins, *, is_traced: bool = False) -> Use:
        if reading.how == "__reduce__" and frame.f_globals.get("__name__") == "torch.serialization":
            return "filed"
        reading.value = reading.value if isinstance(reading.value, (int, float, np.bool_)) else None
        plain: Form = "held" if reading.how in _CONTAINERS else "plain"
        if floats.is_assumed(origins):
            plain = "assumed"
        use: Use = self.analysed(lambda: use_of_read(frame, reading, "traced" if is_traced else plain), "decides")
        if use != "decides" and not is_traced and self.analysed(is_output_kept, True):
            return "decides"
        if use != "decides" and (reading.assumes_finite or plain == "assumed"):
            self.note_assumption()
        return use

    def analysed(self, question: Callable[[], Answer], in_doubt: Answer) -> Answer:
        """Puts a question about the script's source. An error in that must not reach the script, which may catch it."""
        try:
            return question()
        except RecursionError:  # the code is nested too deeply to follow
            return in_doubt
        except Exception as error:
            self._context.fault(error)
            return in_doubt

    def note_assumption(self) -> None:
        message = "values that were not computed are assumed to be finite, so no guard for NaN or infinity fired"
        self._context.warn("assumed-finite", message)

    def _settle(self, use: Use, origins: Origins) -> None:
        if use == "decides":
            self.decide(origins)
        elif not origins <= self.shown:
            for descriptor in (1, 2):
                with contextlib.suppress(OSError):  # the script has closed it
                    self.ledger.add(_printed_to(descriptor), origins)
        self.shown |= origins
        if use.endswith("filed"):
            self.ledger.add("filed", origins)

    def _traced(self, value: Any, origins: Origins, how: str) -> Any:
        """Returns the value as floats that report their uses, or None if it has other parts."""
        if how not in _TRACEABLE:
            return None
        if isinstance(value, list):
            items = [self._traced(item, origins, how) for item in value]
            return None if any(item is None for item in items) else items
        return floats.Uncomputed(value, origins, self) if isinstance(value, float) else None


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
        child._virtual_pipes = [_printed_to(pipe.fileno()) for pipe in (child.stdout, child.stderr) if pipe]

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
            if printed := logged | self._reads.ledger.get(_printed_to(path)):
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
