"""Holds the errors that have a fixed wording. To add one, add a row; in a large log, one of CLUES must be near it.

An overflow in a library's own words needs no row, since `shapes.py` reads it.

A pattern is matched against text in lower case with no white space, so a wrapped line makes no difference, and its own
spaces are only for the reader. NEED and LIMIT stand for the two figures. Every repeat is bounded, so that no input is slow.
An earlier row wins where two meet.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from shmemdoctor.model.finding import Kind

# Without spaces, hyphens and underscores.
CLUES = (
    *(b"ofresource", b"hardwarelimit", b"sharedmem", b"shareddata", b"localmemory", b"/dev/shm", b"ptxas"),
    *(b"passmanager", b"unreachable", b"fatalpython", b"llvmerror", b"invalidarg", b"cudaerror", b"illegal"),
    *(b"outofmemory", b"ncclwarn", b"ncclerror", b"manyresources", b"addressspace"),
    *(b"cooperativelaunch", b"misconfiguration", b"clustersize", b"noallocator", b"invalidconfiguration"),
    *(b"compiler.py", b"assertion`", b"crashbacktrace", b"ldssize", b"ldsusage"),
)
_NUMBER = r"(?:0x[0-9a-f]{1,12}?(?=bytes|max|[^0-9a-f])|\d{1,3}(?:[,.'_]\d{3}){1,4}(?!\d)|\d{1,15})"
_UNIT = r"(?:ki?b|bytes|b)?"
_SHARED = r"shared[-_]?mem(?:ory)?"


class Statement(NamedTuple):
    """Describes what the lines from `first` to `last` say went wrong."""

    kind: Kind
    topic: str
    first: int
    last: int
    required: int | None = None
    available: int | None = None
    kernel: str | None = None


@dataclass(frozen=True)
class Recogniser:
    kind: Kind
    topic: str
    """Names the entry of `explanations.py` that says what it means."""
    clue: str
    """Every match holds this text. The pattern is not even compiled for a log without it."""
    pattern: str

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        pattern = self.pattern.replace(" ", "").replace("SHARED", _SHARED)
        for name in ("NEED", "EXTRA", "LIMIT"):
            pattern = pattern.replace(name, f"(?P<{name.lower()}>{_NUMBER})(?P<{name.lower()}_unit>{_UNIT})")
        return re.compile(pattern)


_PAUSE = r"[^\w]{0,4}"
_FIGURES = rf"required {_PAUSE} NEED {_PAUSE} (?:but|vs\.?)? hardware limit (?:ation|s)? (?:is|of)? {_PAUSE} LIMIT"
_RESOURCE = r"out of resources? [:(]? (?:out of resource:)?"
_ROWS: list[tuple[Kind, str, str, str]] = [
    ("tensor_memory", "tensor_memory", "tensormemory", rf"tensor memory {_PAUSE} {_FIGURES}"),
    ("threads", "threads", "threads", rf"threads {_PAUSE} {_FIGURES}"),
    ("shared_memory", "triton", "hardwarelimit", rf"SHARED {_PAUSE} {_FIGURES}"),
    ("shared_memory", "inductor", "hardwarelimit", rf"out of resource: (?P<kernel>\w{{1,400}}?) {_PAUSE} {_FIGURES}"),
    ("shared_memory", "triton", "hardwarelimit", _FIGURES),
    ("shared_memory", "triton", "outofresources(", r"outofresources \( NEED , LIMIT , ['\"] SHARED"),
    ("shared_memory", "triton", "outofresource", rf"{_RESOURCE} SHARED (?:{_PAUSE} required:? NEED)?"),
    (
        "shared_memory",
        "static",
        "shareddata",
        r"(?:function ['\"](?P<kernel>[^'\"]{1,9000})['\"])? uses too much shared data \( NEED (?:\+ EXTRA system)? , LIMIT max",
    ),
    ("shared_memory", "static", "shareddata", r"uses too much shared data"),
    ("shared_memory", "lds", "localmemory", r"local memory \( NEED \) exceeds limit \( LIMIT \)"),
    ("shared_memory", "lds", "localmemory", r"local memory limit exceeded \( NEED \)"),
    (
        "shared_memory",
        "opt_in",
        "triedtoconfigure",
        r"SHARED .{0,40}? tried to configure (?P<kernel>\w{1,200}?) kernel for NEED .{0,40}? available is LIMIT",
    ),
    ("shared_memory", "opt_in", "dynamicshared", r"failed to set the allowed dynamic SHARED size to NEED"),
    (
        "shared_memory",
        "opt_in",
        "maxdynamicshared",
        r"(?:invalid argument|invalid_?value) .{0,400}? max dynamic shared memory size",
    ),
    (
        "shared_memory",
        "opt_in",
        "maxdynamicshared",
        r"max dynamic shared memory size .{0,200}? (?:invalid argument|invalid_?value)",
    ),
    ("unrelated", "inference_server", "poolsize", r"failed to increase the SHARED pool size"),
    (
        "unrelated",
        "inference_server",
        "shared",
        r"(?:unable|failed) to (?:open|register|map|initialize) (?:cuda|system)? SHARED (?:region|key)",
    ),
    ("unrelated", "nccl", "nccl", r"nccl error | nccl warn .{0,120}? (?:shm|SHARED|no space left)"),
    (
        "unrelated",
        "host",
        "shm",
        r"insufficient SHARED \(shm\) | /dev/shm .{0,120}? no space left | no space left .{0,120}? /dev/shm",
    ),
    (
        "unrelated",
        "host",
        "shared",
        r"leaked SHARED objects | workers are out of SHARED | unable to (?:allocate|open) SHARED (?:\(shm\)|object)",
    ),
    (
        "registers",
        "registers",
        "insufficientregisters",
        r"insufficient registers \( LIMIT \) (?:.{0,700}? register target of NEED)?",
    ),
    # No thread can have more than 255, so that count is no cap which a setting could lift.
    (
        "registers",
        "register_ceiling",
        "registerallocation",
        r"register allocation failed with register count of \W? 255",
    ),
    (
        "registers",
        "registers",
        "registerallocation",
        r"register allocation failed (?:with register count of \W? LIMIT)?",
    ),
    (
        "launch_resources",
        "launch_resources",
        "resources",
        r"too many resources requested for launch | error_?launch_?out_?of_?resources",
    ),
    ("launch_resources", "launch_resources", "701", r"cuda ?error \W? (?:code)? \W{0,2} 701 (?!\d)"),
    (
        "address_space",
        "address_space",
        "address",
        r"not supported on global/shared address space | error_?invalid_?address_?space",
    ),
    ("address_space", "address_space", "717", r"cuda ?error \W? (?:code)? \W{0,2} 717 (?!\d)"),
    (
        "cooperative_grid",
        "cooperative_grid",
        "cooperative",
        r"too many blocks in cooperative launch | cooperative_?launch_?too_?large",
    ),
    ("cooperative_grid", "cooperative_grid", "720", r"cuda ?error \W? (?:code)? \W{0,2} 720 (?!\d)"),
    ("cluster", "cluster", "cluster", r"cluster misconfiguration | invalid_?cluster_?size"),
    ("global_scratch", "global_scratch", "noallocator", r"no allocator was set"),
    (
        "unclear",
        "grid",
        "tritonerror",
        r"triton error \[ (?:cuda|hip) \] : (?:code: \d{1,3} , mess{1,2}age:)? invalid (?:configuration)? argument",
    ),
    ("compiler_crash", "compiler_crash", "passmanager", r"passmanager::run failed"),
    ("compiler_crash", "compiler_crash", "unreachable", r"unreachable executed"),
    (
        "compiler_crash",
        "compiler_crash",
        "assertion",
        r"(?:mlir|llvm|triton) (?:::|/) (?:(?!thread:\[).){0,900}? : assertion .{1,600}? ' failed",
    ),
    ("compiler_crash", "compiler_crash", "crashbacktrace", r"include the crash backtrace"),
    (
        "compiler_crash",
        "compiler_crash",
        "passpipeline",
        r"failures have been detected while processing an mlir pass pipeline",
    ),
    ("compiler_crash", "compiler_crash", "llvmerror", r"llvm error:"),
    (
        "compiler_crash",
        "compiler_crash",
        "fatalpython",
        r"fatal python error: .{0,2000}? current thread .{0,60}? first\): file \"[^\"]{0,400}? triton [/\\]{1,2} (?:compiler|backends [/\\]{1,2} \w{1,20} [/\\]{1,2} compiler)",
    ),
    (
        "unrelated",
        "device_memory",
        "outofmemory",
        r"(?:cuda|hip) (?:error:)? out of memory | \[(?:cuda|hip)\]: out of memory | resource_exhausted: out of memory",
    ),
    ("unrelated", "device_memory", "out_of_memory", r"(?:cuda|hip)_error_out_of_memory"),
    ("unclear", "illegal_access", "illegal", r"illegal memory access | error_?illegal_?address"),
    ("unclear", "illegal_access", "700", r"cuda ?error \W? (?:code)? \W{0,2} 700 (?!\d)"),
    (
        "unclear",
        "invalid_argument",
        "invalid",
        r"(?:cuda|hip) \]? _? (?:error|:) .{0,50}? (?:invalid argument|invalid_?value)",
    ),
]
RECOGNISERS = tuple(Recogniser(*row) for row in _ROWS)


def figure(found: re.Match[str], name: str) -> int | None:
    text = found.groupdict().get(name)
    # Pytest's summary and many loggers cut a long line short, even within a number.
    if text is None or found.string.startswith(("...", "…"), found.end(name)):
        return None
    value = int(text, 16) if text.startswith("0x") else int(re.sub(r"\D", "", text))
    return value * 1024 if found[f"{name}_unit"].startswith("k") else value
