"""Works out which line of the user's code, or of their library, is running."""

import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CASES = _PACKAGE + "_cases" + os.sep
_LIBRARIES = [spec.origin for spec in map(importlib.util.find_spec, ("torch", "triton")) if spec and spec.origin]
_MACHINERY = (_PACKAGE, *(os.path.dirname(origin) + os.sep for origin in _LIBRARIES), "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_machinery(path: str) -> bool:
    """Tells whether the file belongs to Python, torch, Triton, pytest or this tool."""
    if "/_pytest/" in path or "/pluggy/" in path:
        return True
    if path.startswith(_STANDARD_LIBRARY) and "-packages" not in path:
        return True
    return path.startswith(_MACHINERY) and not path.startswith(_CASES)


def is_own(path: str) -> bool:
    return path.startswith(_PACKAGE) and not path.startswith(_CASES)


def frames() -> Iterator[FrameType]:
    """Yields the stack without this tool's own frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def user_frame() -> FrameType | None:
    return next((frame for frame in frames() if not is_machinery(frame.f_code.co_filename)), None)


@dataclass(frozen=True)
class Sites:
    root: str
    """Paths below this folder are shown relative to it."""

    def show(self, path: str, line: int | None) -> str:
        return self.shorten(f"{path}:{line}")

    def shorten(self, site: str) -> str:
        return site.removeprefix(self.root.rstrip(os.sep) + os.sep)

    def of(self, frame: FrameType | None) -> str:
        return self.show(frame.f_code.co_filename, frame.f_lineno) if frame else "unknown:0"

    def here(self) -> str:
        return self.of(user_frame())

    def caller(self) -> str | None:
        """Returns the nearest line of the project's own, if the running one is a library's."""
        paths = ((frame, frame.f_code.co_filename) for frame in frames())
        below = ((frame, path) for frame, path in paths if self.shorten(path) != path and not is_machinery(path))
        own = (frame for frame, path in below if "-packages/" not in self.shorten(path))
        frame = next(own, None)
        return None if frame is None or frame is user_frame() else self.of(frame)

    def of_error(self, error: BaseException) -> str | None:
        if isinstance(error, SyntaxError) and error.filename:
            return self.show(error.filename, error.lineno)
        own = [entry for entry in traceback.extract_tb(error.__traceback__) if not is_machinery(entry.filename)]
        return self.show(own[-1].filename, own[-1].lineno) if own else None
