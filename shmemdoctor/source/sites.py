"""Tells whose each file and frame is, and names and quotes the user's lines."""

import functools
import importlib.util
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from shmemdoctor.model import Excerpt, Launch


def _plain(path: str) -> str:
    """Returns the form in which paths are compared. Windows has two separators, and ignores case."""
    return os.path.normcase(path).replace(os.sep, "/")


_PACKAGE = _plain(os.path.dirname(os.path.dirname(__file__))) + "/"
_SCRIPTS = (_PACKAGE + "_cases/", _PACKAGE + "engines/drivers/")  # these are checked like a user's own
_LIBRARIES = [
    spec.origin
    for spec in map(importlib.util.find_spec, ("torch", "triton", "tilelang", "tvm_ffi", "cutlass"))
    if spec and spec.origin
]
_MACHINERY = (_PACKAGE, *(_plain(os.path.dirname(origin)) + "/" for origin in _LIBRARIES), "<")
_STANDARD_LIBRARY = _plain(sysconfig.get_path("stdlib")) + "/"
_RUNNERS = tuple(map(_plain, ("/_pytest/", "/pluggy/", "/IPython/")))
_GENERATED = re.compile(r"[/\\]\w\w[/\\]c[a-z2-7]{51}\.py$")  # as Inductor names what it writes
_HELION = re.compile(r"/helion/(runtime|autotuner|_compiler)/")
_PIECE = re.compile(r"(:cell \d+)#\d+")
_OWN_SUBPACKAGE = re.compile(r"shmemdoctor\.[a-z]\w*")  # which leaves `_cases` out
_LINES_AROUND, _LONGEST_LINE, _MOST_SITES = 3, 300, 40


@functools.lru_cache(maxsize=4096)
def is_machinery(path: str) -> bool:
    """Tells whether the file belongs to Python, torch, a kernel language, pytest, IPython or this tool."""
    path = _plain(path)
    if any(runner in path for runner in _RUNNERS):
        return True
    if path.startswith(_STANDARD_LIBRARY) and not is_installed(path):
        return True
    return path.startswith(_MACHINERY) and not path.startswith(_SCRIPTS)


def is_authored(path: str) -> bool:
    """Tells whether the user or their library has written the file, and no code generator or language."""
    return not (is_machinery(path) or _GENERATED.search(path) or _HELION.search(_plain(path)))


def is_installed(path: str) -> bool:
    return "-packages/" in _plain(path)


@functools.lru_cache(maxsize=4096)
def is_projects(path: str) -> bool:
    """Tells whether the file is one that the user can edit."""
    return not (is_machinery(path) or is_installed(path))


@functools.lru_cache(maxsize=4096)
def is_own(path: str) -> bool:
    """Tells whether the file is this tool's. A known case or a driver counts as the user's."""
    path = _plain(path)
    return path.startswith(_PACKAGE) and not path.startswith(_SCRIPTS)


def names_own(text: str) -> bool:
    """Tells whether a message names one of this tool's files, modules or patches."""
    names_module = any(name in sys.modules for name in _OWN_SUBPACKAGE.findall(text))
    return names_module or text.count(_PACKAGE) > sum(map(text.count, _SCRIPTS)) or "Monkeypatches." in text


def cell_name(notebook: str, number: int) -> str:
    """Returns the file name under which a notebook's cell is shown."""
    return f"{notebook}:cell {number}"


def piece_name(cell: str, number: int) -> str:
    """Returns the file name of some code of a cell, as IPython has rewritten it."""
    return f"{cell}#{number}"


def without_piece(site: str) -> str:
    return _PIECE.sub(r"\1", site) if "#" in site else site


def frames() -> Iterator[FrameType]:
    """Yields the stack without this tool's own frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def path_of(frame: FrameType) -> str:
    """Returns the frame's file with forward slashes, so that it can be recognised on Windows too."""
    return frame.f_code.co_filename.replace(os.sep, "/")


def paths() -> Iterator[str]:
    return map(path_of, frames())


def user_frames() -> Iterator[FrameType]:
    """Yields the frames of the user and of their libraries, innermost first."""
    return (frame for frame in frames() if not is_machinery(frame.f_code.co_filename))


def authored_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if is_authored(frame.f_code.co_filename))


def user_frame(*libraries: str) -> FrameType | None:
    """Returns the innermost of the user's frames. The packages in `libraries` count as machinery too."""
    folders = tuple(folder + os.sep for name in libraries for folder in getattr(sys.modules.get(name), "__path__", ()))

    def is_librarys(frame: FrameType) -> bool:
        is_written_by_helion = "helion" in libraries and "_default_launcher" in frame.f_globals
        return is_written_by_helion or frame.f_code.co_filename.startswith(folders)

    return next(itertools.filterfalse(is_librarys, user_frames()), None)


def user_frame_above(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller and is_machinery(caller.f_code.co_filename):
        caller = caller.f_back
    return caller


@dataclass(frozen=True)
class Sites:
    root: str
    """Paths below this folder are shown relative to it."""

    def show(self, path: str, line: int | None) -> str:
        return self.shorten(f"{path}:{line}")

    def shorten(self, site: str) -> str:
        return without_piece(site).removeprefix(self.root.rstrip(os.sep) + os.sep)

    def of(self, frame: FrameType | None) -> str:
        """Generated code is in a temporary file, so the line that led to it stands for it."""
        if frame and _GENERATED.search(frame.f_code.co_filename):
            return self.of(user_frame_above(frame))
        return self.show(frame.f_code.co_filename, frame.f_lineno) if frame else "unknown:0"

    def here(self) -> str:
        return self.of(user_frame())

    def caller(self) -> str | None:
        """Returns the line of a notebook that leads here, or the project's nearest if this one is a library's."""
        paths = {frame: frame.f_code.co_filename for frame in frames()}
        cells = (frame for frame, path in paths.items() if without_piece(path) != path)
        projects = (frame for frame, path in paths.items() if self._is_projects(path))
        frame = next(itertools.chain(cells, projects), None)
        return None if frame is None or frame is user_frame() else self.of(frame)

    def _is_projects(self, path: str) -> bool:
        shown = self.shorten(path)
        return shown != path and not is_machinery(path) and not is_installed(shown)

    def of_error(self, error: BaseException) -> str | None:
        if isinstance(error, SyntaxError) and error.filename:
            return self.show(error.filename, error.lineno)
        own = [entry for entry in traceback.extract_tb(error.__traceback__) if not is_machinery(entry.filename)]
        own = [entry for entry in own if not _GENERATED.search(entry.filename)]
        return self.show(own[-1].filename, own[-1].lineno) if own else None


def excerpts_for(launch: Launch, sites: Sites) -> tuple[Excerpt, ...]:
    """Returns the lines around the launch, and around those that make its largest buffers."""
    largest = sorted(launch.buffers, key=lambda buffer: -buffer.size)[:_MOST_SITES]
    wanted: dict[str, set[int]] = {}
    for site in (*(buffer.source for buffer in largest), launch.site):
        file, _, line = (site or "").rpartition(":")
        if line.isdigit():
            first, last = max(1, int(line) - _LINES_AROUND), int(line) + _LINES_AROUND
            wanted.setdefault(file, set()).update(range(first, last + 1))
    excerpts = []
    for file, numbers in wanted.items():
        lines = linecache.getlines(os.path.join(sites.root, file))
        present = sorted(number for number in numbers if number <= len(lines))
        for _, stretch in itertools.groupby(enumerate(present), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in stretch]
            excerpts.append(Excerpt(file, run[0], "\n".join(lines[n - 1].rstrip()[:_LONGEST_LINE] for n in run)))
    return tuple(excerpts)
