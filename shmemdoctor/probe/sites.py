"""Which line of the user's code, or of their library, is running."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import torch
import triton

import shmemdoctor

_PACKAGE = os.path.dirname(shmemdoctor.__file__) + os.sep
_CASES = _PACKAGE + "_cases" + os.sep
_MACHINERY = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep, os.path.dirname(triton.__file__) + os.sep, "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_machinery(path: str) -> bool:
    """Whether the file belongs to Python, torch, Triton or this tool."""
    if path.startswith(_STANDARD_LIBRARY) and "-packages" not in path:
        return True
    return path.startswith(_MACHINERY) and not path.startswith(_CASES)


def frames() -> Iterator[FrameType]:
    """The stack without this tool's own frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(_PACKAGE) or path.startswith(_CASES):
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
