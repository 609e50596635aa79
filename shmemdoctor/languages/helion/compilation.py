"""Gets the Triton kernel of one Helion config, by running the host function that Helion generates up to its launch.

The kernel is keyed by its code, and its results give the user's lines in place of Helion's temporary file.
"""

import contextlib
import functools
import inspect
import linecache
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from shmemdoctor.languages.common import assigned
from shmemdoctor.languages.helion import configs, internals
from shmemdoctor.languages.interface import CaptureOptions
from shmemdoctor.languages.triton import capture
from shmemdoctor.languages.triton.capture import BoundConfig
from shmemdoctor.languages.triton.compilation import ModuleCompilation, TritonCompilation
from shmemdoctor.languages.triton.compiler_shims import Request
from shmemdoctor.languages.triton.kernel_source import SourceDigest
from shmemdoctor.languages.triton.launcher_shims import Call, dispatch_of, grid_of
from shmemdoctor.model import Buffer, Dispatch, Problem, Setting
from shmemdoctor.system.digests import digest
from shmemdoctor.tensors import marks
from shmemdoctor.tensors.arguments import map_tensors, tensors_of

_ORIGIN = re.compile(r"\s*# src\[(.+?):(\d+)")
_ALIGNMENT = 16


@dataclass(frozen=True)
class HelionCompilation(ModuleCompilation):
    definition: tuple[str, int]
    ignores_errors: bool
    """The program has told the autotuner to skip a config whatever its error."""

    @classmethod
    def of_code(cls, request: Request, code: str, kernel: Any, options: CaptureOptions) -> "HelionCompilation":
        """`kernel` is the user's own. The code may call helpers of Helion and of torch, so their versions count."""
        definition = kernel.fn.__code__.co_filename, kernel.fn.__code__.co_firstlineno
        ignores_errors, warp_size = kernel.settings.autotune_ignore_errors, options.device.warp_size
        code_digest = digest(f"{internals.version()} {torch.__version__}\n{code}")
        source = SourceDigest(code_digest, f"{definition} {ignores_errors}", volatile=False)
        key = TritonCompilation.keyed(request, warp_size, options.run_id, source).key
        return cls(request, key, warp_size, code, definition, ignores_errors)

    def _is_skipped(self, problem: Problem) -> bool:
        return self.ignores_errors or internals.is_skipped(problem.message)

    def _located(self, buffer: Buffer) -> Buffer:
        file, _, number = (buffer.source or "").rpartition(":")
        # Equal code may have been loaded from another round's folder.
        if os.path.basename(file) != os.path.basename(self._file):
            return buffer
        path, line = self.definition[0], self._origin_of(int(number))
        text = linecache.getline(path, line).strip() if line else None
        return replace(buffer, source=f"{path}:{line or self.definition[1]}", code=text)

    def _origin_of(self, number: int) -> int | None:
        """Helion quotes the user's statement in a block of comments, above the code that comes from it."""
        first = None
        for line in reversed(self.code.splitlines()[:number]):
            if found := _ORIGIN.match(line):
                first = found
            elif first:
                break
        return int(first[2]) if first and first[1] == os.path.basename(self.definition[0]) else None


class _ClaimedDevice(TorchFunctionMode):  # type: ignore[misc]
    """Helion asks a real argument for its device in fake mode, where the virtual GPU has stepped aside."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks_device = func == torch.Tensor.device.__get__ and not torch._subclasses.fake_tensor.is_fake(args[0])
        place = marks.place_of(args[0]) if asks_device else None
        if place is not None:
            return torch.device("cuda", place)
        return func(*args, **(kwargs or {}))


class _WithoutMemory(TorchFunctionMode):  # type: ignore[misc]
    """Has meta tensors stand for the program's own and for new ones on the GPU, and claim to be there."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._claims = {torch.Tensor.device.__get__: device, torch.Tensor.is_cuda.__get__: device.type == "cuda"}
        self._kind, self._made = device.type, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._moved, (args, kwargs or {}))
        if func in self._claims and args[0].is_meta:
            return self._claims[func]
        result = args[0].to("meta") if func is torch.Tensor.cuda else func(*args, **kwargs)
        self._made.update((tensor, None) for tensor in tensors_of([result]))
        return result

    def _moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.is_meta or value in self._made else _blank(value, "meta")
        return "meta" if isinstance(value, (str, torch.device)) and str(value).startswith(self._kind) else value


@contextlib.contextmanager
def traced() -> Iterator[None]:
    """Lets Helion trace a kernel on tensors that only claim to be on the GPU."""
    with assigned(marks.thread, compiling=True), _ClaimedDevice():
        yield


@contextlib.contextmanager
def blanks_of(arguments: tuple[Any, ...], device: Any) -> Iterator[tuple[Any, ...]]:
    """Yields arguments that compile alike, and share no memory with these.

    Nothing in the block reaches a real GPU: a fork must not use it, and a blank index would break it.
    """
    if any(marks.place_of(tensor) is not None for tensor in tensors_of(arguments)):  # on the virtual GPU
        yield tuple(map_tensors(arguments, lambda tensor: _blank(tensor, tensor.device)))
        return
    given = tuple(map_tensors(arguments, lambda tensor: _blank(tensor, "meta")))
    with _WithoutMemory(device):
        yield given


def _blank(tensor: Any, device: Any) -> Any:
    offset = tensor.storage_offset() % _ALIGNMENT
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.empty(offset + span, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


class _HostState(threading.local):
    running: "HostFunction | None" = None
    report: "Callable[[HelionVariant], None] | None" = None


class _LaunchReached(BaseException):
    """Ends a rehearsal at its launch, which it carries."""


_thread = _HostState()


@dataclass(frozen=True)
class HelionVariant:
    """Describes the launch that one config gives for one call."""

    host: "HostFunction"
    launch: BoundConfig
    compilation: HelionCompilation

    @property
    def dispatch(self) -> Dispatch:
        return dispatch_of(self.compilation.request.options, self.launch.grid)


class HostFunction:
    """Holds the code that Helion generates for one config, whose function launches the Triton kernel."""

    def __init__(self, bound: Any, config: Any, generate: Callable[[Any, Any], Any], options: CaptureOptions) -> None:
        self.bound, self.config, self._generate, self._options = bound, config, generate, options
        self.function = inspect.unwrap(generate(bound, config))  # under `run` it is watched
        self.code = Path(self.function.__code__.co_filename).read_text(encoding="utf-8")
        self._compilations: dict[str, HelionCompilation] = {}

    @functools.cached_property
    def setting(self) -> Setting:
        return configs.setting_of(self.bound, self.config)

    def changed(self, changes: dict[str, int]) -> "HostFunction":
        config = configs.changed(self.bound, self.config, changes)
        return HostFunction(self.bound, config, self._generate, self._options)

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any], report: Callable[[HelionVariant], None]) -> Any:
        with assigned(_thread, running=self, report=report):
            return self.function(*arguments, **keywords)

    def rehearse(self, arguments: tuple[Any, ...]) -> HelionVariant:
        """Stops at the launch. The host's own code may write to its arguments, so it is given blank ones."""

        def stop(variant: HelionVariant) -> None:
            raise _LaunchReached(variant)

        try:
            with blanks_of(arguments, self.bound.env.device) as blanks:
                self.run(blanks, keywords={}, report=stop)
        except _LaunchReached as reached:
            variant: HelionVariant = reached.args[0]
            return variant
        raise RuntimeError("the kernel launches nothing with this config")

    def launch_of(self, launch: BoundConfig) -> HelionVariant:
        key = launch.kernel.hash
        if key not in self._compilations:
            request, kernel = launch.kernel.request, self.bound.kernel
            self._compilations[key] = HelionCompilation.of_code(request, self.code, kernel, self._options)
        return HelionVariant(self, launch, self._compilations[key])


def divert(run: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Wraps Triton's launcher, so that the launch of a running host is not reported as Triton's too."""
    host, report = _thread.running, _thread.report
    if not (host and report and function.fn.__globals__ is host.function.__globals__):
        return run(function, *arguments, **keywords)
    with capture.muted():
        kernel = run(function, *arguments, **keywords)
    if not keywords.get("warmup"):
        call = Call(function, arguments, keywords)
        report(host.launch_of(BoundConfig(kernel, None, call, grid_of(call))))
    return kernel


def with_tensors_of(real: Call, rehearsed: Call) -> Call | None:
    """Gives one config's launch the tensors of another's. Returns None unless their other arguments agree."""

    def layouts(value: Any) -> list[object]:
        return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors_of([value])]

    known = real.named
    wanted = {name: value for name, value in rehearsed.named.items() if layouts(value)}
    if any(layouts(value) != layouts(known.get(name)) for name, value in wanted.items()):
        return None
    variables = {one.name for one in rehearsed.layer.params if not one.is_constexpr} - wanted.keys()
    if any(rehearsed.named.get(name) != known[name] for name in variables & known.keys()):
        return None
    values = {**rehearsed.named, **{name: known[name] for name in wanted}}
    positional = rehearsed.layer.arg_names[: len(rehearsed.arguments)]
    keywords = {name: values[name] for name in rehearsed.keywords}
    return Call(rehearsed.layer, tuple(map(values.get, positional)), keywords)
