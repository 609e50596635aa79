"""Prints the lines with which `run` says what it does. They go to standard error, and can never end the program."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shmemdoctor.source import sites

if TYPE_CHECKING:
    from shmemdoctor.model import Heal

_MEBIBYTE = 1 << 20
_MOST_OF_AN_ERROR = 200


class _Thread(threading.local):
    held: list[str] | None = None


_thread = _Thread()


@contextlib.contextmanager
def afterwards() -> Iterator[None]:
    """Holds the lines back until the block has ended, for a library that swallows all output in it."""
    lines: list[str] = []
    _thread.held = lines
    try:
        yield
    finally:
        _thread.held = None
        for text in lines:
            say(text)


def say(text: str) -> None:
    if _thread.held is not None:
        _thread.held.append(text)
        return
    line = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
        sys.stderr.write(f"shmemdoctor: {line}\n")  # in one piece, since other ranks write too
        sys.stderr.flush()


def started(kernel: str, trouble: str) -> None:
    say(f"{_located(kernel)} {trouble}. Healing it")


def healed(kernel: str, heal: "Heal", *, is_remembered: bool = False) -> None:
    text = f"healed {kernel}{' as remembered' if is_remembered else ''}: {summary_of(heal)}"
    if heal.has_older_instructions:
        text += ". The last bits may differ"
    if heal.swapped:
        text += ". `shmemdoctor check` may find a faster edit"
    say(text)


def summary_of(heal: "Heal") -> str:
    text = ", ".join([f"now {heal.shared} B", *heal.changes])
    return f"{text} ({heal.space / _MEBIBYTE:.1f} MiB of global memory)" if heal.swapped else text


@functools.cache
def gave_up(kernel: str, reason: str) -> None:
    say(f"{kernel} was not healed, because {reason}. `shmemdoctor check -- COMMAND` looks for an edit")


@functools.cache
def left_to_caller(kernel: str, name: str) -> None:
    """`name` is the one that `--always` takes for this kernel."""
    way = f"`shmemdoctor run --always {name}`"
    say(f"{_located(kernel)} does not fit, and its caller catches that. If the program gives up, use {way}")


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:_MOST_OF_AN_ERROR]}"


def _located(kernel: str) -> str:
    frame = next((one for one in sites.frames() if sites.is_authored(one.f_code.co_filename)), None)
    if frame is None:  # as on autograd's thread, for a kernel that Inductor has generated
        return kernel
    site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    with contextlib.suppress(OSError):  # the working folder may be gone
        site = sites.Sites(os.getcwd()).shorten(site)
    return f"{kernel} at {site.rpartition('-packages' + os.sep)[2]}"
