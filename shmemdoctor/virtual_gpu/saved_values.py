"""Follows the values that leave the process and may come back: through a file, a pipe or a saved storage."""

import contextlib
import itertools
import os
import shutil
import stat
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.callees import is_log
from shmemdoctor.made_up.callers import fetching_call, reading_frame
from shmemdoctor.made_up.libraries import Does, known_of_frame
from shmemdoctor.made_up.uses import HostRead
from shmemdoctor.program.rounds import Round
from shmemdoctor.source import sites
from shmemdoctor.system.journal import Journal
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.marks import EXACT, Origin, Origins
from shmemdoctor.virtual_gpu.chosen_files import ChosenFiles
from shmemdoctor.virtual_gpu.reads import Reads, printed_to

_YES = frozenset([Origin("file", "a file")])
_GIVES_ANOTHER_NAME = ("os.rename", "os.link", "os.symlink")
_REMOVES = ("os.remove", "os.rmdir", "shutil.rmtree")
_LISTS = ("os.listdir", "os.scandir")
_ABOUT_A_FILE = frozenset(["open", "os.mkdir", "shutil.copyfile", *_GIVES_ANOTHER_NAME, *_REMOVES, *_LISTS])
_MOST_RENAMINGS = 4
_OF_THE_DRIVER = ("/dev/nvidia", "/proc/driver/nvidia", "/dev/kfd", "/sys/class/kfd")


class FileWatcher:
    """Follows made-up values through the script's files and pipes, by which they could come back."""

    def __init__(self, context: Context, round_: Round, reads: Reads) -> None:
        self._context, self._reads = context, reads
        self._not_the_scripts = (context.plan.folder, context.plan.cache, "/dev/", "/proc/")
        self._filed = EXACT
        """This process has written values from these origins, or is about to."""
        self._real_files = Journal(Path(context.plan.folder, "real-files"))
        """These hold made-up values, and outlast the start that has written them."""
        self._start_name = round_.folder.name
        self._readers: set[str] = set()
        """These were opened for reading. A library that also writes is left out, since it does so with every lock."""
        self._chosen = ChosenFiles(context, reads)

    def watch_files(self, patches: Monkeypatches) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _ABOUT_A_FILE and not isinstance(arguments[0], int) and self._context.in_script:
                self._noticed(event, os.path.abspath(os.fsdecode(arguments[0] or ".")), arguments)

        def save(original: Any, obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
            self._reads.ledger.add("checkpoint", _YES)
            self._chosen.saved_weights(f)
            return original(obj, f, *arguments, **options)

        def load(original: Any, *arguments: Any, **options: Any) -> Any:
            """A checkpoint's tensors get their marks back, but anything else in it may be made up."""
            loaded = original(*arguments, **options)
            filed = self._reads.ledger.get("filed") if self._reads.ledger.get("checkpoint") else EXACT
            if filed and not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in tree_leaves(loaded)):
                self._reads.returned(next(sites.frames()), "load", filed, "chosen")
            return loaded

        self._reads.on_filing = self._filing
        sys.addaudithook(audit)
        self._chosen.watch_questions(patches)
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
            if how in ("run", "check_output", "getoutput", "communicate"):
                self._reads.returned(frames[index], how, printed, "held")
            else:
                self._reads.decide(printed)
        return status

    def _watch_safetensors(self, patches: Monkeypatches, module: Any) -> None:
        """safetensors opens its files in compiled code."""

        def serialize(original: Any, tensors: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
            self._reads.ledger.add(f"wrote {os.path.abspath(filename)}", _YES)
            self._chosen.saved_weights(filename)
            return original(tensors, filename, *arguments, **options)

        def safe_open(original: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
            opened = original(filename, *arguments, **options)
            is_written = any(map(self._is_written, self._names_of(os.path.abspath(filename))))
            filed = self._reads.ledger.get("filed") if is_written else EXACT
            return _Marking(opened, filed, self._reads) if filed else opened

        patches.wrap(module, "serialize_file", serialize)
        patches.wrap(module, "safe_open", safe_open)

    def _noticed(self, event: str, path: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and path.startswith(_OF_THE_DRIVER) and self._context.device.is_amd == ("kfd" in path):
            self._context.unanswered(path)
        if path.startswith(self._not_the_scripts) or "__pycache__" in path:
            return
        if event in _LISTS:
            self._chosen.listed(path, sys._getframe(2), event.removeprefix("os."))
        elif event in _REMOVES:
            self._chosen.changed(path, with_contents=True)
        elif event == "os.mkdir":
            if not os.path.exists(path):  # as with `exist_ok`
                self._chosen.changed(path)
        elif event == "shutil.copyfile":
            copy = os.path.abspath(os.fsdecode(arguments[1]))
            self._may_hold(f"holds {copy}", copy, self._all_held_by(path))
        elif event in _GIVES_ANOTHER_NAME:
            self._renamed(event, path, arguments)
        else:
            self._opened(path, arguments[2])

    def _renamed(self, event: str, path: str, arguments: tuple[Any, ...]) -> None:
        new = os.path.abspath(os.fsdecode(arguments[1]))
        if event == "os.symlink":
            path = os.path.abspath(os.path.join(os.path.dirname(new), os.fsdecode(arguments[0])))
        self._reads.ledger.add("renamed", frozenset([Origin(f"{path}\0{new}", new)]))
        self._chosen.changed(new, with_contents=True)
        if event == "os.rename":
            self._chosen.changed(path, with_contents=True)

    def _opened(self, path: str, flags: int) -> None:
        ledger, access, frame = self._reads.ledger, flags & os.O_ACCMODE, sites.user_frame()
        is_projects = frame is not None and sites.is_projects(frame.f_code.co_filename)
        if access == os.O_RDONLY or (access == os.O_RDWR and is_projects):
            self._readers.add(os.path.realpath(path) if is_projects else path)  # resolving all would slow imports
        if access == os.O_RDONLY and is_projects:
            self._chosen.opened(path)
        if access != os.O_WRONLY and not flags & os.O_TRUNC:
            self._read_back(path)
        if access != os.O_RDONLY:
            self._chosen.changed(path)
            ledger.add(f"wrote {path}", _YES)
            ledger.add(f"emptied {path}", _YES if flags & os.O_TRUNC and self._is_real(path) else EXACT)
            if saver := _saver_of_settings():
                ledger.add(f"settings {path}", frozenset([Origin(saver, saver)]))
            else:
                self._may_hold(f"holds {path}", path, self._filed)

    def _filing(self, origins: Origins, reading: HostRead) -> None:
        """The values may go to any file that is open, or that is opened from now on."""
        ledger = self._reads.ledger
        ledger.add("filed", origins)
        self._chosen.note_choice(origins, reading)
        if reading.how != "data_ptr" and (saver := _saver_of_settings()):
            ledger.add(f"filed by {saver}", origins)
        if origins <= self._filed:
            return
        self._filed |= origins
        for link, path in _open_files(stat.S_IWUSR).items():
            with contextlib.suppress(OSError):  # another thread may have closed it
                self._may_hold(printed_to(link), path, origins)

    def _may_hold(self, key: str, path: str, origins: Origins) -> None:
        self._reads.ledger.add(key, origins)
        if not origins:
            return
        resolved = os.path.realpath(path)
        if {path, resolved} & self._readers and resolved in _open_files(stat.S_IRUSR).values():
            self._reads.decide(origins)  # a reader that is already open can take them unseen
        if self._is_real(path):
            self._real_files.append(resolved, self._start_name)

    def _is_real(self, path: str) -> bool:
        options = self._context.options
        is_allowed = (Path(os.path.realpath(path)).is_relative_to(one) for one in options.allow_write)
        return (not options.sandbox or any(is_allowed)) and not path.startswith(self._not_the_scripts)

    def _is_left_over(self, path: str) -> bool:
        """Tells whether another start has written made-up values into the file, and this one has kept them."""
        writers = {start for one, start in self._real_files.read() if one == os.path.realpath(path)}
        is_emptied = bool(self._reads.ledger.get(f"emptied {path}"))
        return bool(writers - {self._start_name}) and not is_emptied and os.path.exists(path)

    def _read_back(self, path: str) -> None:
        origins = self._all_held_by(path)
        if not origins:
            return
        frames = list(sites.frames())
        if frames[0].f_code is shutil.copyfile.__code__:
            return  # the copy has the marks
        if frames[0].f_globals is vars(torch.serialization) and self._reads.ledger.get("checkpoint"):
            return  # what it loads is followed
        if _saver_of_settings():
            self._reads.settle("filed", origins, HostRead("open"))
            return
        frame = reading_frame(Does.STAY_ON_HOST)
        if callee := self._reads.analysed(lambda: fetching_call(frame), None):
            self._reads.returned(frame, callee, origins, "plain")
        else:
            self._reads.decide(origins)

    def _all_held_by(self, path: str) -> Origins:
        return EXACT.union(*(self._held_by(name, path) for name in self._names_of(path)))

    def _names_of(self, path: str) -> set[str]:
        """A file may have been written under another name, if it or a folder above it was renamed or linked."""
        names, moves = {path}, [one.key.split("\0") for one in self._reads.ledger.get("renamed")]
        for _ in range(_MOST_RENAMINGS):
            names |= {
                old + name[len(new) :] for name in names for old, new in moves if f"{name}/".startswith(f"{new}/")
            }
        return names

    def _held_by(self, path: str, now: str) -> Origins:
        """Returns the origins of all that may be in the file that was written at `path`, and lies at `now`."""
        ledger, found = self._reads.ledger, EXACT
        if self._is_real(path) and self._is_left_over(path):
            found = frozenset([Origin(path, path, "an earlier start has left made-up values in this file")])
        if not self._is_written(path):
            return found
        savers = [f"filed by {saver.key}" for saver in ledger.get(f"settings {path}")]
        found = found.union(*map(ledger.get, savers)) if savers else found | self._chosen.choosers
        found |= ledger.get(f"holds {path}") | (self._reads.shown if is_log(path) else EXACT)
        return found | ledger.get(printed_to(now)) if os.path.exists(now) else found

    def _is_written(self, path: str) -> bool:
        return bool(self._reads.ledger.get(f"wrote {path}"))


def _open_files(access: int) -> dict[str, str]:
    """Returns the path of each file that this process may read, or write, by its link in /proc."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # that of the listing is closed by now
            if link.lstat().st_mode & access and link.is_file():
                found[str(link)] = str(link.readlink())
    return found


def _saver_of_settings() -> str | None:
    """Names the function of a library that saves a model here, unless that has called the program's own code."""
    inside = itertools.takewhile(lambda frame: sites.is_installed(frame.f_code.co_filename), sites.user_frames())
    return next((frame.f_code.co_name for frame in inside if Does.SAVE_SETTINGS in known_of_frame(frame)), None)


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
