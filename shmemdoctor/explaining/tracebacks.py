"""Reads a traceback: its frames, and the kernel, library, line and direction of the launch in it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

_FRAMES = (
    re.compile(
        r'File\s*"(?P<path>[^"]{1,400})",\s*line\s*(?P<line>\d{1,7}),?\s*in\s*(?P<function>[\w<>.]{1,200})',
        re.IGNORECASE,
    ),
    re.compile(r"^\s*File (?P<path>[^\"]{1,400}?):(?P<line>\d{1,7}), in (?P<function>[\w<>.]{1,200})", re.IGNORECASE),
    re.compile(r"^\s*(?P<path>Cell In ?\[\d{1,6}\]), line (?P<line>\d{1,7})(?P<function>)"),
    re.compile(r"^\s*(?P<path>\S{1,400}\.py):(?P<line>\d{1,7}):? in (?P<function>[\w<>.]{1,200})"),
    re.compile(r"^\s*(?P<path>\S{1,400}\.pyx?|<ipython-input-[\w-]{1,60}>) in (?P<function>[\w<>.]{1,200})(?P<line>)"),
    # Colab makes each path a link.
    re.compile(r"^\s*\[(?P<path>[^\]]{1,400})\]\(https?:\S{1,99}\) in (?P<function>[\w<>.]{1,200})(?P<line>)"),
)
_LAUNCH = re.compile(r"\b(?P<kernel>[A-Za-z_]\w{0,200})\s?\[(?!-?\d{1,3}\]|[ijk]\]|idx\]|[\"']).{1,300}?\]\s?\(")
# A grid that goes on in the next line, and the launcher that Helion generates.
_OPEN_LAUNCH = re.compile(r"^(?:\w{1,60}\.){0,5}(?=\w{1,200}\[\(?(?: |$))|\b_launcher\( ?")
_OPERATOR = re.compile(r"(?:\btorch\.ops\.\w{1,80}\.|\b(?=\w{0,80}(?:_C|_cuda)\.))([\w.]{1,200}?)(?:\.default)?\(")
EXCEPTION = re.compile(r"\s{0,40}(?P<name>[\w.]{0,120}(?:Error|Exception|Interrupt|Failed|Resources))(?::|$)")
_POINTED_AT = re.compile(r"^\s{0,40}(?:-{0,9}>|❱)\s{0,9}\d{0,7}")
_MACHINERY = re.compile(
    r"(?:^|-packages/)(?:triton|torch|IPython|_pytest|pluggy|tilelang|tvm|tvm_ffi|helion|jax|jaxlib|numba|numba_cuda|cupy|cupy_backends|nvidia_cutlass_dsl)/"
    r"|/triton/(?:runtime|compiler|backends)/|/torch/(?:nn|autograd|_\w+)/|/python/tvm/|/tilelang/(?:jit|engine|autotuner|cache)/|/helion/(?:runtime|autotuner)/"
    r"|/cutlass/(?:base_dsl|cutlass_dsl)/|/torchinductor_|/shmemdoctor/|\.p(?:yx|xi)$|^<|\bsubprocess\.py$|/python3[\d.]*/(?!(?:site|dist)-packages)"
)
_PACKAGE = re.compile(r"(?:site|dist)-packages/([\w.-]{1,80}?)(?:\.py)?(?:/|$)", re.IGNORECASE)
_LONGEST_LINE = 1200


@dataclass
class Frame:
    path: str
    line: int
    function: str
    code: list[str] = field(default_factory=list)

    @property
    def posix(self) -> str:
        return re.sub(r"\\+", "/", self.path)

    @property
    def is_machinery(self) -> bool:
        return bool(_MACHINERY.search(self.posix))

    @property
    def is_tritons(self) -> bool:
        return bool(re.search(r"(?:^|/)triton/(?:runtime|compiler|backends|testing|language)\b", self.posix))

    @property
    def is_notebooks(self) -> bool:
        return bool(re.search(r"^Cell In|ipython-input-|ipykernel_\d", self.path))


@dataclass(frozen=True)
class Caller:
    """Describes the code that made the launch."""

    kernel: str | None = None
    library: str | None = None
    site: str | None = None
    direction: Literal["forward", "backward"] | None = None
    folders: frozenset[str] = frozenset()
    """These are the names of the folders that the launching file lies in."""
    operator: str | None = None
    """The code called this function of a compiled extension."""


def frames_in(lines: Sequence[str]) -> list[Frame]:
    frames: list[Frame] = []
    skip = 0
    for number, line in enumerate(line[:_LONGEST_LINE] for line in lines):
        if skip:
            skip -= 1
            continue
        # A frame that a terminal has wrapped goes on in the next lines.
        for skip in range(6 if re.match(r"\s*File\b", line, re.IGNORECASE) else 1):
            joined = line + "".join(more[:_LONGEST_LINE].lstrip() for more in lines[number + 1 : number + 1 + skip])
            if found := next(filter(None, (pattern.search(joined) for pattern in _FRAMES)), None):
                frames.append(Frame(found["path"], int(found["line"] or 0), found["function"]))
                break
        else:
            skip = 0
            if frames:
                frames[-1].code.append(line)
                # IPython before 8 gives the line's number only at its arrow.
                arrow = re.match(r"\s*-+> *(\d{1,7})", line)
                if arrow and not frames[-1].line:
                    frames[-1].line = int(arrow[1])
    return frames


def caller_of(frames: Sequence[Frame]) -> Caller:
    """`frames` are outermost first."""
    own = [frame for frame in frames if not frame.is_machinery]
    # Triton 2.1 and older generate a launcher that has the kernel's name.
    generated = [frame.function for frame in frames if frame.path == "<string>" and frame.function != "<module>"]
    # Further out, `layers[i](x)` looks like a launch and is none.
    entering = [frame for frame, inner in itertools.pairwise(frames) if inner.is_tritons or "/helion/" in inner.posix]
    suspects = [*(frame for frame in reversed(entering) if not frame.is_tritons), *own[-1:]]
    launching = next(filter(_launched_in, suspects), None)
    kernel = _launched_in(launching) if launching else None
    if generated:
        kernel = generated[-1]
    if launching is None or launching.is_machinery:
        launching = own[-1] if own else None
    innermost = [frame.posix for frame in reversed(own)]
    package = next(filter(None, map(_PACKAGE.search, innermost[:2])), None)
    operator = _OPERATOR.search(" ".join(own[-1].code[:1])) if own else None
    return Caller(
        kernel=kernel,
        library=package[1] if package else None,
        site=f"{launching.path}:{launching.line}" if launching else None,
        direction=direction_of([kernel or "", *(frame.function for frame in reversed(frames))]),
        folders=frozenset(name.lstrip(".").lower() for path in innermost[:2] for name in path.split("/")[:-1]),
        operator=operator[1] if operator else None,
    )


def direction_of(names: Sequence[str]) -> Literal["forward", "backward"] | None:
    """Returns the pass of the first name that shows one."""
    for name in map(str.lower, names):
        if "bwd" in name or "backward" in name:
            return "backward"
        if "fwd" in name or "forward" in name:
            return "forward"
    return None


def _launched_in(frame: Frame) -> str | None:
    # A notebook shows several lines, and points at one.
    pointed = [line for line in frame.code if re.match(r"\s*(-+>|❱)", line)] or frame.code[:2]
    code = " ".join(_POINTED_AT.sub("", line).strip() for line in pointed)
    if opened := _OPEN_LAUNCH.search(code):
        return re.split(r"\W", code[opened.end() :])[0] or None
    found = _LAUNCH.search(code)
    return found["kernel"] if found else None
