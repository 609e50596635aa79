"""Takes a kernel from its first IR through Triton's own stages, at any depth of its pipelines.

That runs none of the user's code, and gives the very program that has overflowed even if a global has changed since.
Triton's cache is neither read nor written.
"""

import contextlib
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import triton
from triton._C import libtriton
from triton.compiler import make_backend

from shmemdoctor.healing import block_ids, early_stop
from shmemdoctor.healing.room import UnhealableError

_LOOP_DEPTH = re.compile(r"(?<=tt\.num_stages = )\d+")
# A dot whose operands have a plain layout gets no tensor cores.
_PLAIN_DOT = re.compile(r"tt\.dot .*: tensor<(\d+)x(\d+)x.*parent = #blocked.*\* tensor<\d+x(\d+)x")
_OWN_WARPS = re.compile(r'\.num-warps" = (\d+)')
_OWN_REGISTERS = re.compile(r"(?<=\.maxnreg = )\d+")  # only Gluon's first IR has them
_OWN_LIBRARIES = ("libdevice", "ocml", "ockl")
_FIRST_WITH_PIPELINES = 80


class Need(NamedTuple):
    shared: int
    tensor_memory: int

    @classmethod
    def of(cls, metadata: dict[str, Any]) -> "Need":
        return cls(metadata["shared"], metadata.get("tmem_size") or 0)


@dataclass(frozen=True)
class FirstIr:
    """Holds a kernel as the IR that its front end gives, with all else that decides its binary."""

    text: str
    stage: str
    """This is `ttir`, or for Gluon `ttgir` (from 3.9 `glir`), whose buffers are the author's own."""
    target: Any
    options: dict[str, Any]
    metadata: dict[str, Any] = field(compare=False)
    written: str | None = None
    """This is the PTX, or the assembly for AMD, that Triton has made of it, if it has come that far."""

    @classmethod
    def of_kernel(cls, kernel: Any) -> "FirstIr":
        kernel = getattr(kernel, "so_far", kernel)  # an unfinished one stays so
        metadata, code, stage = kernel.metadata._asdict(), kernel.asm, kernel.src.ext
        target, given = metadata["target"], {name: _hashable(value) for name, value in metadata.items()}
        if warps := _OWN_WARPS.search(code.get("ttgir", "")):
            given["num_warps"] = int(warps[1])  # the metadata also counts those that specialization has added
        # Triton's cache may have been filled by another environment or container, whose own libraries are not here.
        libraries = given.get("extern_libs") or ()
        given["extern_libs"] = tuple(one for one in libraries if one[0] not in _OWN_LIBRARIES or os.path.exists(one[1]))
        if stage not in code:
            return cls._of_bare_binary(kernel, given)
        options = vars(make_backend(target).parse_options(given))
        written = code.get("ptx" if target.backend == "cuda" else "amdgcn")
        # Where the user has replaced some stage's result, an earlier one is not their program.
        return cls(code[stage], "ptx" if _is_overridden(metadata) else stage, target, options, metadata, written)

    @classmethod
    def _of_bare_binary(cls, kernel: Any, given: dict[str, Any]) -> "FirstIr":
        """With TRITON_STORE_BINARY_ONLY, Triton keeps at most what its front end has given."""
        metadata, text, stage = kernel.metadata._asdict(), kernel.asm.get("source", ""), kernel.src.ext
        if not text or "warp_specialize" in text or _is_overridden(metadata):
            raise UnhealableError("TRITON_STORE_BINARY_ONLY leaves too little of it to build it again")
        backend = make_backend(metadata["target"])
        options = backend.parse_options(given)
        with _context_of(backend) as context:
            text = str(_stages_of(backend, options, stage)[stage](early_stop.parsed(text, stage, context), metadata))
        return cls(text, stage, metadata["target"], vars(options), metadata)

    @classmethod
    def of_source(cls, source: Any, target: Any, given: dict[str, Any]) -> "FirstIr":
        backend = make_backend(target)
        options = backend.parse_options({**given, **source.parse_options()})
        metadata = {"hash": source.hash(), "target": target, **vars(options), "triton_version": triton.__version__}
        with _context_of(backend) as context:
            known = {"target": target, "options": options, "context": context}
            known["codegen_fns"] = _call(backend.get_codegen_implementation, known)
            known["module_map"] = getattr(backend, "get_module_map", dict)()
            module = _call(source.make_ir, known)
            first_stage = _stages_of(backend, options, source.ext)[source.ext]
            text = str(first_stage(module, metadata))
        return cls(text, source.ext, target, vars(options), metadata)

    @property
    def depth(self) -> int:
        """Returns the most stages that the option, or a `tl.range`, gives to any loop."""
        return max([1, self.options["num_stages"], *map(int, _LOOP_DEPTH.findall(self.text))])

    @property
    def identity(self) -> tuple[object, ...]:
        """Returns all that decides a binary: the kernel, and the compiler's build and variables."""
        build = triton.__version__, os.path.getsize(libtriton.__file__), sys.prefix
        variables = sorted(libtriton.get_cache_invalidating_env_vars().items())
        overridden = self.written if self.written and self.stage == "ptx" else ""
        return self.text, overridden, self.target, sorted(self.options.items()), build, variables

    @property
    def can_be_recompiled(self) -> bool:
        return self.stage == "ttir"

    def with_registers(self, registers: int) -> "FirstIr":
        """Triton then shares this budget among specialised warps itself, which no change to the PTX could."""
        text = _OWN_REGISTERS.sub(str(registers), self.text)
        return replace(self, text=text, options={**self.options, "maxnreg": registers}, written=None)

    @property
    def has_pipelines(self) -> bool:
        """Tells whether its depth can change anything. Only `for` loops are pipelined, on NVIDIA from Ampere on."""
        is_too_old = self.target.backend == "cuda" and self.target.arch < _FIRST_WITH_PIPELINES
        return self.can_be_recompiled and "scf.for" in self.text and not is_too_old


class Lowering:
    def __init__(self, program: FirstIr, older_arch: int | None = None, long_axis: int = 0) -> None:
        """With `older_arch`, the kernel gets that architecture's instructions, in a binary for its own.

        With a `long_axis`, its assembly is fit to be folded.
        """
        self.program, self.older_arch, self.long_axis = program, older_arch, long_axis
        self.is_older = older_arch is not None
        self._own = self._early = make_backend(program.target)
        if older_arch:
            self._early = make_backend(replace(program.target, arch=older_arch))
        self._allocated: dict[int, tuple[Any, dict[str, Any]]] = {}
        """The module and the metadata at each depth that has been measured wait here, to be taken further."""

    def need(self, depth: int) -> Need:
        """Returns what the kernel needs at this depth. The compiler is stopped once it has allocated memory."""

        def stop() -> None:
            raise early_stop.Allocated

        if self.is_as_written(depth) and "shared" in self.program.metadata:
            return Need.of(self.program.metadata)
        with self._laid_out(depth) as (module, metadata), early_stop.pausing(module, stop):
            try:
                self._stages(self._early, depth)["llir"](module, metadata)
            except early_stop.Allocated:
                self._allocated[depth] = module, metadata
                return Need.of(early_stop.figures_of(module, metadata))
        return Need.of(metadata)

    def unrolled_products(self) -> int:
        """Returns how many multiplications each thread does in straight code, for dots without tensor cores."""
        with self._laid_out(1) as (module, _):
            products = sum(math.prod(map(int, sizes)) for sizes in _PLAIN_DOT.findall(str(module)))
        return int(products // (self.program.options["num_warps"] * self.program.target.warp_size))

    def assembly(self, depth: int) -> tuple[str, dict[str, Any]]:
        """Returns the assembly at this depth, and what its launcher must know."""
        if self.is_as_written(depth) and self.program.written and not self.long_axis:
            return self.program.written, self.program.metadata
        if self.program.stage in ("llir", "ptx"):
            raise UnhealableError("its code is overridden, or given as assembly, and cannot be compiled again")
        lower = self._stages(self._early, depth)["llir"]
        if self.long_axis:
            with self._laid_out(depth) as (module, metadata):
                llvm_ir = block_ids.lowered_with_hidden_ids(lambda: lower(module, metadata))
        elif depth in self._allocated:
            module, metadata = self._allocated.pop(depth)
            with early_stop.pausing(module, None):
                llvm_ir = lower(module, metadata)
        else:
            with self._laid_out(depth) as (module, metadata):
                llvm_ir = lower(module, metadata)
        *_, to_assembly, _ = self._stages(self._own, depth).values()
        return to_assembly(llvm_ir, metadata), metadata

    def binary(self, assembly: str, metadata: dict[str, Any]) -> bytes:
        *_, to_binary = self._stages(self._own, self.program.depth).values()
        return bytes(to_binary(assembly, metadata))

    def is_as_written(self, depth: int) -> bool:
        return depth == self.program.depth and not self.is_older

    @contextlib.contextmanager
    def _laid_out(self, depth: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields the IR with its layouts and pipelines, and the metadata so far."""
        program, stages = self.program, self._stages(self._early, depth)
        metadata = {**program.metadata, **vars(self._options(self._own, depth))}
        text = _LOOP_DEPTH.sub(lambda found: str(min(int(found[0]), depth)), program.text)
        with _context_of(self._early) as context:
            module = early_stop.parsed(text, program.stage, context)
            if self.is_older:
                module = stages["ttir"](module, metadata)  # this turns tensor descriptors into pointers
            if program.stage != "ttgir":
                module = stages["ttgir"](module, metadata)
            yield module, metadata

    def _options(self, backend: Any, depth: int) -> Any:
        options = {**self.program.options, "num_stages": min(depth, self.program.options["num_stages"])}
        if backend is not self._own:
            options.pop("arch", None)
        return backend.parse_options(options)

    def _stages(self, backend: Any, depth: int) -> dict[str, Any]:
        return _stages_of(backend, self._options(backend, depth), self.program.stage)


def _stages_of(backend: Any, options: Any, first: str) -> dict[str, Any]:
    stages: dict[str, Any] = {}
    known = {"stages": stages, "options": options}
    if languages := getattr(triton.backends.compiler, "Language", None):  # from 3.4
        known["language"] = languages.TRITON if first == "ttir" else languages.GLUON
    _call(backend.add_stages, known)
    return stages


def _call(function: Callable[..., Any], known: dict[str, Any]) -> Any:
    """Passes the arguments that this release of Triton takes."""
    return function(*(known[name] for name in inspect.signature(function).parameters))


@contextlib.contextmanager
def _context_of(backend: Any) -> Iterator[Any]:
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    try:
        yield context
    finally:
        early_stop.end_threads(context)


def _is_overridden(metadata: dict[str, Any]) -> bool:
    knobs = getattr(triton, "knobs", None)
    is_on = knobs.compilation.override if knobs else os.environ.get("TRITON_KERNEL_OVERRIDE") == "1"
    return bool(is_on or metadata.get("ir_override"))


def _hashable(value: Any) -> Any:
    """The metadata has been through JSON, which has made lists of the options' tuples."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
