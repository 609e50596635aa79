"""Stops the program's own compile of a kernel that the GPU will refuse, once its memory is allocated.

The program gets a kernel that knows its need and is refused at its load, as ever. If anything asks for more of it, it
is compiled to the end then, so a wrong guess at the GPU costs only time.

Triton's cache gets no entry for it. A note is left beside its IR, which Triton never reads, for the next start.
"""

import contextlib
import copy
import functools
import json
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.compiler import CompiledKernel

from shmemdoctor.healing import early_stop, kernels, twins
from shmemdoctor.system.monkeypatches import Monkeypatches

_COMPILER = sys.modules["triton.compiler.compiler"]
_NOTE = "allocation"
_ENTRY = re.compile(r'tt\.func public @"?([^"(]+)')
# With any of these, someone watches or changes the later stages.
_KNOBS = {
    "compilation": ("listener", "override", "dump_ir", "use_ir_loc", "always_compile"),
    "nvidia": ("dump_nvptx", "dump_ptxas_log"),
    "runtime": ("add_stages_inspection_hook",),
}
_VARIABLES = ("TRITON_KERNEL_OVERRIDE", "TRITON_KERNEL_DUMP", "USE_IR_LOC", "TRITON_ALWAYS_COMPILE")  # before 3.4


class _OnDemand:
    """Gives an attribute of the finished kernel. It never replaces what a heal has set meanwhile."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, kernel: Any, _owner: type) -> Any:
        return vars(kernel).setdefault(self._name, getattr(kernel.finished(), self._name)) if kernel else self


class _Metadata:
    def __init__(self, known: dict[str, Any], finished: Callable[[], Any]) -> None:
        vars(self).update(known, _finished=finished)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._finished().metadata, name)

    def __getitem__(self, index: int) -> Any:
        return self._finished().metadata[index]

    def __len__(self) -> int:
        return len(self._finished().metadata)

    def __repr__(self) -> str:
        return repr(self._finished().metadata)


class UnfinishedKernel(CompiledKernel):  # type: ignore[misc]
    asm, kernel, packed_metadata, metadata_group = (_OnDemand() for _ in range(4))

    def __init__(self, src: Any, known: dict[str, Any], code: dict[str, str], compile_: Callable[..., Any]) -> None:
        first_ir = code.get("source") or code[src.ext]
        variables = libtriton.get_cache_invalidating_env_vars()

        @functools.cache
        def finished() -> Any:
            # Other variables give another key in Triton's cache, where this IR does not belong.
            is_current = variables == libtriton.get_cache_invalidating_env_vars()
            return compile_(_with_ir(src, first_ir) if is_current else src, target=known["target"])

        self.finished = finished
        self.src, self.hash, self.name = src, known["hash"], known["name"]
        self.metadata = _Metadata(known, finished)
        self.module = self.function = self._run = None

        class Code(getattr(_COMPILER, "AsmDict", dict)):  # type: ignore[misc]
            def __missing__(self, stage: str) -> Any:
                if stage == "llir":
                    return finished().asm[stage]
                if not hasattr(super(), "__missing__"):  # before 3.2, no stage is made on demand
                    raise KeyError(stage)
                return super().__missing__(stage)

        self.so_far = types.SimpleNamespace(src=src, metadata=kernels.as_metadata(known), asm=Code())
        """This is all that a heal needs of it."""
        self.so_far.asm.update(code)


def _with_ir(source: Any, text: str) -> Any:
    """The front end does not run again: it would run the user's code twice, and see today's globals."""
    source = copy.copy(source)
    source.make_ir = lambda *given: early_stop.parsed(text, "mlir", context=given[-1])
    return source


class _Refused(BaseException):
    """Carries the metadata and the code so far out of the compiler, which would catch an Exception."""


@dataclass
class _Compile:
    """Follows one call of `triton.compile` that its cache has not answered."""

    source: Any
    target: Any = None
    cache: Any = None

    def watch(self, stages: dict[str, Any]) -> None:
        with contextlib.suppress(ValueError):  # there is no note, or a damaged one
            self._stop_if_refused(json.loads(self._read(_NOTE) or ""))
        stages["llir"] = functools.partial(self._lower, stages["llir"])
        twins.share_lowering(stages, self._read)

    def _lower(self, lower: Callable[..., Any], module: Any, metadata: dict[str, Any]) -> Any:
        def judge() -> None:
            known = {**metadata, **early_stop.figures_of(module, metadata)}
            self._stop_if_refused(known, module)

        if metadata.get("instrumentation_mode") or metadata.get("ir_override"):
            return lower(module, metadata)
        with early_stop.pausing(module, judge):
            return lower(module, metadata)

    def _stop_if_refused(self, known: dict[str, Any], module: Any = None) -> None:
        room = kernels.expected_room(self.target)
        if room is None or room.holds(known["shared"], known["tmem_size"] or 0):
            return
        code = {stage: text.decode() for stage in ("source", self.source.ext, "ttgir") if (text := self._read(stage))}
        entry = _ENTRY.search(code.get("source") or code.get(self.source.ext, ""))
        if entry is None:
            return
        note = json.dumps({**known, "name": entry[1]}, default=vars)
        if module is not None:
            self.cache.put(note, self._file(_NOTE), binary=False)
            early_stop.end_threads(module.context)
        raise _Refused({**json.loads(note), "target": self.target}, code)

    def _read(self, extension: str) -> bytes | None:
        with contextlib.suppress(OSError):  # someone may be clearing the cache
            if path := self.cache.get_file(self._file(extension)):
                return Path(path).read_bytes()
        return None

    def _file(self, extension: str) -> str:
        return f"{self.source.name[:150]}.{extension}"  # as Triton names it


class _Thread(threading.local):
    compile: _Compile | None = None
    finishes = False


_thread = _Thread()


def install(patches: Monkeypatches) -> None:
    def get_cache_manager(get: Any, key: str) -> Any:
        cache = get(key)
        if _thread.compile and _thread.compile.cache is None:
            _thread.compile.cache = cache
        return cache

    def watched(add_stages: Any) -> Any:
        @functools.wraps(add_stages)  # its parameters are read
        def add_watched_stages(backend: Any, stages: dict[str, Any], *others: Any, **keywords: Any) -> None:
            add_stages(backend, stages, *others, **keywords)
            current, _thread.compile = _thread.compile, None
            if current and current.cache and "llir" in stages and not _is_observed(backend):
                current.target = backend.target
                current.watch(stages)

        return add_watched_stages

    patches.wrap(_COMPILER, "get_cache_manager", get_cache_manager)
    for name in {"nvidia", "amd"} & set(triton.backends.backends):
        backend = triton.backends.backends[name].compiler
        patches.set(backend, "add_stages", watched(backend.add_stages))


def compile_unless_refused(compile_: Callable[..., Any], source: Any) -> Any:
    """Returns what `compile_` makes of the source, or an unfinished kernel."""
    if _thread.finishes or not hasattr(source, "fn") or early_stop.is_stopping():
        return compile_(source)
    _thread.compile = _Compile(source)
    try:
        return compile_(source)
    except _Refused as refused:
        known, code = refused.args
        return UnfinishedKernel(source, known, code, compile_)
    finally:
        _thread.compile = None


@contextlib.contextmanager
def finishing() -> Iterator[None]:
    """Inside this block every kernel is compiled to the end."""
    before, _thread.finishes = _thread.finishes, True
    try:
        yield
    finally:
        _thread.finishes = before


def _is_observed(backend: Any) -> bool:
    if knobs := getattr(triton, "knobs", None):
        settings = [getattr(getattr(knobs, group), name, None) for group, names in _KNOBS.items() for name in names]
        return any(settings) or bool(getattr(backend, "instrumentation", None))
    return any(os.environ.get(name, "0") != "0" for name in _VARIABLES)
