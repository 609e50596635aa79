"""Follows a made-up value through the files that exist, or are missing, because of it.

    if accuracy > 0.9:
        Path("good").touch()
    if os.path.exists("good"):  # this reads `accuracy`
        distil(model)

Only the project's own questions count. A library that looks for its checkpoints is keeping books.
"""

import io
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from shmemdoctor.examination.context import Context
from shmemdoctor.made_up.file_names import ANY_NAME
from shmemdoctor.made_up.uses import HostRead
from shmemdoctor.source import sites
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.tensors.marks import EXACT, Origin, Origins
from shmemdoctor.virtual_gpu.reads import Reads

_LISTERS = ("os", "glob", "pathlib")


class ChosenFiles:
    def __init__(self, context: Context, reads: Reads) -> None:
        self._context, self._reads, self._ledger = context, reads, reads.ledger
        self._weights: set[Path] = set()
        self._own: set[str] = set()
        """This process has changed these. What else is there is its data, unless a branch names it."""

    def watch_questions(self, patches: Monkeypatches) -> None:
        for name in ("exists", "lexists", "isfile", "isdir", "getsize"):
            patches.wrap(os.path, name, self._ask)
            question = getattr(os.path, name)
            question.__module__, question.__qualname__ = os.path.__name__, name  # so that a pool can pickle it
        for name in ("exists", "is_file", "is_dir", "stat"):
            patches.wrap(Path, name, self._ask)

    @property
    def choosers(self) -> Origins:
        """Values from these origins have decided whether a file is changed."""
        return self._ledger.get("chose files")

    def note_choice(self, origins: Origins, reading: HostRead) -> None:
        if reading.chooses_files:
            self._ledger.add("chose files", origins)
        for name in () if reading.can_be_steered else reading.skipped_names:  # a steered branch does run once
            self._ledger.add("skipped names", frozenset([Origin(name, name)]))
            self._ledger.add(f"skipped {name}", origins)

    def changed(self, path: str, *, with_contents: bool = False) -> None:
        self._own.add(path)
        choosers = self.choosers
        self._ledger.add(f"chose {path}", choosers)
        self._ledger.add(f"chose in {os.path.dirname(path)}", choosers)
        if with_contents:
            self._ledger.add(f"chose all in {path}", choosers)

    def saved_weights(self, destination: Any) -> None:
        """torch and safetensors open a path in compiled code, which Python does not announce."""
        path = getattr(destination, "name", None) if isinstance(destination, io.IOBase) else destination
        if isinstance(path, (str, os.PathLike)):
            self._weights.add(Path(os.path.abspath(path)))
            self.changed(os.path.abspath(path))

    def listed(self, folder: str, frame: FrameType, callee: str) -> None:
        """The frame calls `callee` to list the folder, for itself or for its caller."""
        while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LISTERS:
            frame, callee = frame.f_back, frame.f_code.co_name
        if not sites.is_projects(frame.f_code.co_filename):
            return
        keys = [f"chose in {folder}", *(f"skipped {name}" for name in self._skipped_names() if folder in self._own)]
        if origins := self._behind(folder).union(*map(self._ledger.get, keys)):
            self._reads.returned(frame, callee, origins, "chosen")

    def opened(self, path: str) -> None:
        """The project's code opens the file to read it, or torch does so for it, and may look in many places."""
        origins = self._behind(path, only_by_name=True)
        if origins and os.path.exists(path):
            self._reads.may_raise(origins, FileNotFoundError)
        elif origins:
            self._reads.decide(origins)

    def _ask(self, original: Any, *arguments: Any, **options: Any) -> Any:
        answer = original(*arguments, **options)
        frame = sys._getframe(2)
        names_a_path = arguments and isinstance(arguments[0], (str, bytes, os.PathLike))
        if not (names_a_path and sites.is_projects(frame.f_code.co_filename) and self._context.in_script):
            return answer
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if origins := self._behind(path):
            # Some step is always the best, so a checkpoint that is there may be loaded and tested.
            is_sure = answer is True and self._is_checkpoint(Path(path))
            self._reads.returned(frame, original.__name__, origins, "assumed" if is_sure else "chosen", answer)
        return answer

    def _is_checkpoint(self, path: Path) -> bool:
        """The best one is often a copy of the last."""
        return any(one.is_relative_to(path) or one.suffix == path.suffix != "" for one in self._weights)

    def _behind(self, path: str, *, only_by_name: bool = False) -> Origins:
        """Returns the origins of the values on which it may depend whether the path exists."""
        if not self.choosers:
            return EXACT
        keys = [f"chose {path}", *(f"chose all in {folder}" for folder in Path(path).parents)]
        names = self._skipped_names() - ({ANY_NAME} if only_by_name else set())
        is_data = path not in self._own and os.path.exists(path)
        matching = names & {os.path.basename(path)} if is_data else filter(Path(path).match, names)
        keys += [f"skipped {name}" for name in matching]
        return EXACT.union(*map(self._ledger.get, keys))

    def _skipped_names(self) -> set[str]:
        return {one.key for one in self._ledger.get("skipped names")}
