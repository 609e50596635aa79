"""Every Python below `check` or `run`, or with `SHMEMDOCTOR_HEAL`, loads this. It waits for a GPU library's import.

It is loaded by `shmemdoctor.pth`, or through PYTHONPATH where the package is not installed. Any Python may load it, so
until then it imports next to nothing, and nothing of the package.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

ROUND, SITE, HIDDEN = "SHMEMDOCTOR_ROUND", "SHMEMDOCTOR_SITE", "SHMEMDOCTOR_HIDDEN_"
RUN, _PATH, OVERLAY, DRIVER = "SHMEMDOCTOR_RUN", "SHMEMDOCTOR_PATH", "overlay", "driver"
HEAL, ALWAYS = "SHMEMDOCTOR_HEAL", "SHMEMDOCTOR_ALWAYS"
ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_AROUND_A_VALUE = " \t\r\n\"'"  # cmd's `set` and Docker's --env-file keep quotes and spaces
_NEEDED = ("packaging", "psutil", "tomli", "tomli_w", "webencodings")
GPU_LISTS, NO_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "-1"
_KILLS, _STOPS = ("os.kill", "os.killpg"), (1, 2, 3, 9, 15)  # HUP, INT, QUIT, KILL and TERM
FOLDER = os.path.dirname(os.path.abspath(__file__))
_INDUCTOR = ("compile_fx", "select_algorithm", "runtime.triton_heuristics")
_AWAITED = ("shmemdoctor.", *(f"torch._inductor.{name}" for name in _INDUCTOR))
_LANGUAGES = ("triton", "tilelang", "cutlass.cute")
_IMPORTERS = ("torch", "cutlass")  # these may import a language before they are whole themselves
_OTHERS = ("cupy", "jax", "numba.cuda", "cuda.bindings", "cuda.core", "pycuda", "pynvml")
_GPU_LIBRARIES = ("torch", "triton", "tilelang", *_OTHERS)


def append_record(path: str, *record: object) -> None:
    """Writes a line of a journal. The first newline ends any line that a killed writer left unfinished."""
    import json

    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, f"\n{json.dumps(record)}\n".encode())
    finally:
        os.close(descriptor)


def _tell(folder: str, journal: str, *record: object) -> None:
    import contextlib

    with contextlib.suppress(OSError):
        append_record(os.path.join(folder, journal), *record)


def note_ends(folder: str) -> None:
    """A process that the program itself ends has not died."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.exec":
            _tell(folder, "ended-on-purpose", os.getpid())
        elif event in _KILLS and arguments[1] in _STOPS and (event, arguments[0]) != ("os.kill", os.getpid()):
            _tell(folder, "ended-on-purpose", abs(arguments[0]) or os.getpgrp())

    sys.addaudithook(audit)


def note_clusters(folder: str) -> None:
    _hook("outlets").watch_clusters(lambda library, address: _tell(folder, "clusters", library, address))


def variables(given: Mapping[str, str], *, lends: bool = True) -> dict[str, str]:
    """Returns what makes a new Python load this file. Only what goes beyond healing needs packages to be lent."""
    lent = {_PATH: os.environ.get(_PATH) or os.pathsep.join(sys.path)} if lends else {}
    return {"PYTHONPATH": first_on(given.get("PYTHONPATH", ""), FOLDER), **lent}


def first_on(path: str, folder: str) -> str:
    return os.pathsep.join(dict.fromkeys([folder, *(path.split(os.pathsep) if path else ())]))


class _Watcher:
    """Calls `join` after an import of one of the libraries, until it says that it is done."""

    is_shmemdoctors = True

    def __init__(self, libraries: tuple[str, ...], join: Callable[[], bool]) -> None:
        self._libraries, self._join, self._importing = libraries, join, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        # Joining imports these libraries, this package and Inductor, so it waits until none of them is half imported.
        if not (name in self._libraries or (self._libraries and name.startswith(_AWAITED))):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._join_after(execute, module)
        return spec

    def _join_after(self, execute: Any, module: Any) -> None:
        self._importing += 1
        try:
            execute(module)
        finally:
            self._importing -= 1
        self.join_if_due()

    def is_due(self) -> bool:
        return not self._importing and any(name in sys.modules for name in self._libraries)

    def join_if_due(self) -> None:
        if self.is_due():
            self.join_now()

    def join_now(self) -> bool:
        """Returns whether this was the moment to join."""
        if self._importing or not self._libraries:
            return False
        libraries, self._libraries = self._libraries, ()
        self._libraries = () if self._join() else libraries
        return True


class _Lender:
    """The process may belong to another environment. What this package needs and that lacks comes from its own."""

    @staticmethod
    def find_spec(name: str, _path: Any = None, _target: Any = None) -> Any:
        return _spec_in(os.environ.get(_PATH, "").split(os.pathsep), name) if name in _NEEDED else None


def _attach(module: str, function: str, argument: str) -> str | None:
    """Returns what went wrong, if anything did."""
    try:
        if _PATH in os.environ:
            sys.meta_path.append(_Lender())
        if "shmemdoctor" not in sys.modules:
            sys.modules["shmemdoctor"] = package = _found("shmemdoctor", [os.path.normpath(f"{FOLDER}/../../..")])
            package.__loader__.exec_module(package)
        getattr(__import__(f"shmemdoctor.{module}", fromlist=[function]), function)(argument)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _watch_for_check(folder: str) -> _Watcher:
    import atexit
    import mmap

    def join() -> bool:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))  # it must outlast Python's own shutdown
        if problem := _attach("probe.setup", "attach", folder):
            _tell(folder, "unwatched", sys.executable, problem, os.environ.get(SITE))
        return True

    with open(os.path.join(folder, "state"), "rb") as state:  # the supervisor knows a watched process by this
        mark = mmap.mmap(state.fileno(), 0, access=mmap.ACCESS_READ)
    for name in GPU_LISTS:  # the parent has hidden the real GPUs from its own driver
        own = os.environ.pop(HIDDEN + name, None)
        if own is not None and os.environ.get(name) == NO_GPUS:
            del os.environ[name]
            os.environ.update({name: own[1:]} if own else {})
    note_ends(folder)
    watcher, problem = _Watcher(_GPU_LIBRARIES, join), "another import hook came first"
    atexit.register(lambda: _tell(folder, "unwatched", sys.executable, problem, None) if watcher.is_due() else None)
    note_clusters(folder)
    if os.path.isdir(os.path.join(folder, DRIVER)):
        _hook("outlets").watch_driver(watcher.join_now)
    return watcher


def _watch_for_job(function: str, argument: str) -> _Watcher:
    def join() -> bool:
        import json

        has_language = any(name in sys.modules for name in _LANGUAGES)
        has_device = function == "attach" and json.loads(argument)["device"]  # torch alone must describe that
        if not (has_language or has_device):
            return False
        if problem := _attach("running.attach", function, argument):
            text = f"it does nothing in this process ({problem}); install shmemdoctor for {sys.executable}"
            print(f"shmemdoctor: {text}", file=sys.stderr)
        return True

    return _Watcher((*_IMPORTERS, *_LANGUAGES), join)


def _spec_in(path: list[str], name: str) -> Any:
    from importlib.machinery import PathFinder

    return PathFinder.find_spec(name, path)


def _found(name: str, path: list[str]) -> Any:
    spec = _spec_in(path, name)
    if not (spec and spec.loader):
        return None
    from importlib.util import module_from_spec

    return module_from_spec(spec)


def _hook(name: str) -> Any:
    module = _found(name, [os.path.dirname(FOLDER)])
    module.__loader__.exec_module(module)
    return module


def install() -> None:
    if any(hasattr(finder, "is_shmemdoctors") for finder in sys.meta_path):
        return
    if os.path.isdir(folder := os.environ.get(ROUND, "")):
        if os.path.exists(os.path.join(folder, "shortcut")):
            _hook("shortcut").install(folder)
        if os.path.islink(link := os.path.join(folder, OVERLAY)):
            overlay = _hook("overlay")
            overlay.restart_if_patched(os.readlink(link))
            overlay.install(os.readlink(link))
        watcher = _watch_for_check(folder)
    elif RUN in os.environ:
        watcher = _watch_for_job("attach", os.environ[RUN])
    elif (switch := os.environ.get(HEAL, "").strip(_AROUND_A_VALUE).lower()) not in _OFF:
        watcher = _watch_for_job("switch_on", switch)
    else:
        return
    sys.meta_path.insert(0, watcher)
    watcher.join_if_due()  # another `.pth` file may have imported torch


if __name__ == "sitecustomize":
    install()
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(os.path.join("shmemdoctor", "system", "startup"))]
    if hidden := _found("sitecustomize", sys.path):  # the user's own, which this one stands in front of
        _own, sys.modules["sitecustomize"] = sys.modules["sitecustomize"], hidden
        hidden.__loader__.exec_module(hidden)
