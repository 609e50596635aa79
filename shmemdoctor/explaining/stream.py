"""Turns a log of any size and format into clean lines, in constant memory.

`chunks` reads it as UTF-8, whether it is text, a notebook or compressed. `passages` keeps the parts that may hold an
error. `clean_lines` takes off what loggers, terminals and chat tools have put around each line.
"""

import contextlib
import functools
import gzip
import html
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import webencodings

from shmemdoctor.errors import UsageError
from shmemdoctor.explaining.known_errors import WORDINGS

_CHUNK = 1 << 18
_LARGEST_NOTEBOOK = 12 << 20  # a larger one is read as text, which takes no memory
_LARGEST_HOLE_GIB = 4
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x89PNG", b"%PDF", b"\xff\xd8\xff", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")

_BLOCK, _BEFORE, _AFTER = 1 << 15, 3 << 15, 1 << 13
_READ_WHOLE, _MARGIN, _LONGEST_BODY = 1 << 18, 512, 1 << 20
_LOWER = bytes(range(256)).lower()
# These lead to the errors that are read by their shape, and so have no wording to give a clue.
_SHAPES_CLUES = "sharedmem ldssize ldsusage compiler.py"
_DTYPES_CLUES = "thisarchitecture onlysupportedon supportbfloat16 oncudaarch"
_CLUES = set(" ".join([_SHAPES_CLUES, _DTYPES_CLUES, *(one.clues for one in WORDINGS)]).encode().split())

_COLOR = re.compile(
    r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|\^\[|\u241b|\ufffd)\[[0-9;?]{0,40}[A-Za-z]"
    r"|\[(?:\d{1,3}(?:;\d{1,3}){0,9})?m(?![a-z_]{2,}\.py:\d{1,6}\]|\w{0,40}\])|\[0;0m"
)
_IS_ESCAPED = re.compile(r'File \\"|\\n(?:\\?"|\s|[A-Z])|\\r\\n|\\u001[bB]|^\s*[{"].*\\n')
_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{4}|[\\"/nrt])')
_RECORD = re.compile(
    r'^\s*(?:\{(?:"\w{1,30}": ?(?:"[^"]{0,80}"|[\w.]{1,30}), ?){0,8}"(?:log|message|msg|text)": ?)?"(.*?)"'
    r'(?:, ?"\w{1,30}": ?(?:"[^"]{0,80}"|[\w.]{1,30})){0,8}\}?,?\s*$'
)
_TIME = r"\d{1,2}:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d"
_SPEAKER = (
    r"\[(?:rank|default) ?\d{1,6}\]:?|\([^()]{0,80}\bpid=\d{1,9}[^()]{0,60}\)|\[pod/[^\]]{1,120}\]"
    r"|\[\d{1,6},\d{1,6}\]<std\w{3}>:|[\w.-]{1,60} {1,40}\|(?= |$)|\d{1,5}:(?= )"
)
_DECORATION = (
    rf"\[?(?:{_DATE}[ T])?{_TIME}(?: (?P<rank>(?:[A-Z]{{2,4}}\d{{1,4}} ?){{1,4}})(?=\]))?\]?"
    rf"|\[?[EWIF]\d{{4}} {_TIME} \d{{1,9}} \S{{1,200}}:\d{{1,6}}\]"
    r"|\[?(?:ERROR|WARNING|INFO|DEBUG|CRITICAL)\]?(?= |$)|\[?[\w./-]{1,80}\.py:\d{1,6}\]|\[\d{1,4}/\d{1,4}(?:_\d)?\]"
    r"|std(?:out|err) [FP](?= |$)|>|\||│|E(?=   )|-(?= )|`{3}\w{0,12}"
)
_PREFIX = re.compile(rf"[ \t]{{0,40}}(?:(?P<speaker>{_SPEAKER})|{_DECORATION})", re.IGNORECASE)
_LEVEL = re.compile(r"(?<!NCCL )\b(?:WARN(?:ING)?|ERROR|CRITICAL|INFO|DEBUG)\b|\b[EWI]\d{4}(?= \d\d:)")
_MAX_PREFIXES = 12
_LONGEST_RECORD = 1 << 14
_DIGITS, _ZEROS = bytes.maketrans(b"123456789", b"0" * 9), re.compile("0+")


class LogPassage(NamedTuple):
    before: bytes
    body: bytes
    """Errors that start here belong to this passage."""
    after: bytes


class Line(NamedTuple):
    text: str
    speaker: str
    """This is equal for the lines of one process."""
    width: int
    """The line had this width before anything was taken off."""
    prefix: str
    """This was taken off its front."""
    shape: str
    """This is equal for lines that differ only in their numbers, such as a time or a rank."""

    @property
    def level(self) -> str:
        """Returns the first letter of the level that a logger gave the line, or nothing."""
        found = _LEVEL.search(f"{self.prefix} {self.text[:60]}")
        return found[0][0] if found else ""


def chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    try:
        head = file.read(_CHUNK)
        rest = iter(lambda: file.read(_CHUNK), b"")
        if head.startswith(b"\x1f\x8b"):
            rest = _unzipped(head, file)
            head = next(rest, b"")
        yield from _as_utf8(head, _without_holes(rest, name), name)
    except (OSError, zlib.error) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def _without_holes(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """A log that was cut short while it was open has zeros where its start was. A device may give them for ever."""
    zeros, hole = bytes(_CHUNK), 0
    for chunk in chunks:
        hole = hole + _CHUNK if chunk == zeros else 0
        if hole > _LARGEST_HOLE_GIB << 30:
            raise UsageError(f"{name} is not a log: it has more than {_LARGEST_HOLE_GIB} GiB of zero bytes in a row")
        if not hole:
            yield chunk


class _Rewound(io.RawIOBase):
    """Standard input cannot seek."""

    def __init__(self, head: bytes, file: IO[bytes]) -> None:
        self._head, self._file = io.BytesIO(head), file

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._file.read(size)


def _unzipped(head: bytes, file: IO[bytes]) -> Iterator[bytes]:
    # A log that is still being written ends early: what there is, is read.
    with gzip.GzipFile(fileobj=_Rewound(head, file)) as archive, contextlib.suppress(EOFError):
        yield from iter(lambda: archive.read1(_CHUNK), b"")


def _as_utf8(head: bytes, rest: Iterator[bytes], name: str) -> Iterator[bytes]:
    is_binary = head.startswith(_MAGIC)
    texts = webencodings.iter_decode(itertools.chain([head], rest), "utf-8")[0]
    first = next(texts, "")
    sample = first[:8192].strip("\0")
    if is_binary or len(_CONTROL.findall(sample)) > max(8, len(sample) / 16):
        hint = "" if is_binary else "; if it is UTF-16 with no byte-order mark, save it as UTF-8"
        raise UsageError(f"{name} is a binary file, not a log{hint}")
    head, rest = first.encode(), map(str.encode, texts)
    if re.match(rb'\s*\{\s*"(cells|metadata|nbformat\w*)"', head):
        for more in rest:
            head += more
            if len(head) >= _LARGEST_NOTEBOOK:
                break
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            head = "\n".join(_outputs(json.loads(head))).encode(errors="replace")
    yield head
    yield from rest


def _outputs(notebook: Any) -> Iterator[str]:
    """Yields what the cells printed, and the notes in which people paste errors, but not their code."""
    for cell in notebook["cells"]:
        if cell.get("cell_type") != "code":
            yield "".join(cell.get("source", ""))
        else:
            yield "In [1]:"  # as Jupyter heads a cell, so that its output is known for a notebook's
        for output in cell.get("outputs", ()):
            if output.get("output_type") == "error":
                yield from output.get("traceback") or [f"{output['ename']}: {output['evalue']}"]
            else:
                yield "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def passages(chunks: Iterable[bytes]) -> Iterator[LogPassage]:
    """Joins neighbouring blocks, or a log that is full of errors would be read again as each one's surroundings."""
    last, last_end = None, 0
    for start, block in _blocks(chunks):
        if last and start == last_end and len(last.body) < _LONGEST_BODY:
            last = LogPassage(last.before, last.body + block.body, block.after)
        else:
            if last:
                yield last
            last = block
        last_end = start + len(block.body)
    if last:
        yield last


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[int, LogPassage]]:
    """Most of a large log is passed over, by a search for a few words that costs far less than reading it."""
    buffer, dropped, start, is_small = b"", 0, 0, True
    for chunk in itertools.chain(chunks, [None]):
        buffer += chunk or b""
        is_small = is_small and len(buffer) <= _READ_WHOLE
        if is_small and chunk is None:
            yield 0, LogPassage(b"", buffer, b"")
        if is_small:
            continue
        while len(buffer) - start > (0 if chunk is None else _BLOCK + _AFTER):
            end = _boundary(buffer, start)
            if _has_clue(buffer[max(0, start - _MARGIN) : end + _MARGIN]):
                before = buffer[max(0, start - _BEFORE) : start]
                yield dropped + start, LogPassage(before, buffer[start:end], buffer[end : end + _AFTER])
            start = end
        kept = max(0, start - _BEFORE)
        buffer, dropped, start = buffer[kept:], dropped + kept, start - kept


def _has_clue(block: bytes) -> bool:
    squeezed = block.translate(_LOWER, b" \t\r\n_-")
    # Without its spaces, "process memory" would pass for "smem".
    return any(clue in squeezed for clue in _CLUES) or (b"smem" in squeezed and b"smem" in block.lower())


def _boundary(buffer: bytes, start: int) -> int:
    limit = start + _BLOCK
    if limit >= len(buffer):
        return len(buffer)
    cuts = (buffer.rfind(separator, limit - _BLOCK // 2, limit) for separator in (b"\n", b"\r", b" "))
    return next((cut + 1 for cut in cuts if cut >= 0), limit)


def clean_lines(data: bytes) -> list[Line]:
    lines, front_of = [], functools.cache(_front_of)
    for raw in data.decode(errors="replace").replace("\0", "").replace("\xa0", " ").splitlines():
        speaker = ""
        for text in _unescaped(raw):
            plain = text
            size, speakers, shape, may_have_colors = front_of(text.encode(errors="surrogatepass").translate(_DIGITS))
            if may_have_colors:
                plain = _COLOR.sub("", text)
                size, speakers, shape, _ = front_of(plain.encode(errors="surrogatepass").translate(_DIGITS))
            if speakers:  # the lines within one record have its prefix only once
                speaker = " ".join(dict.fromkeys(map(plain.__getitem__, speakers)))
            stripped = plain[size:]
            stripped = html.unescape(stripped) if "&" in stripped and len(stripped) < _LONGEST_RECORD else stripped
            lines.append(Line(stripped.rstrip(" │"), speaker, len(text), plain[:size], shape))
    return lines


def _unescaped(line: str) -> list[str]:
    may_be_record = line.lstrip()[:1] in ("{", '"') and len(line) < _LONGEST_RECORD
    record = may_be_record and _RECORD.match(line)
    if record:
        line = record[1]
    elif "\\" not in line or not _IS_ESCAPED.search(line):
        return [line]

    def unescape(found: re.Match[str]) -> str:
        code = found[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)

    return _ESCAPE.sub(unescape, line).splitlines() or [""]


def _front_of(zeroed: bytes) -> tuple[int, list[slice], str, bool]:
    """Reads what no digit changes: the prefixes' length, where they name the speaker, the shape, and any colours."""
    text, at = zeroed.decode(errors="surrogatepass"), 0
    speakers: list[slice] = []
    for _ in range(_MAX_PREFIXES):
        found = _PREFIX.match(text, at)
        if not found:
            break
        at = found.end()
        speakers += [slice(*found.span(name)) for name in ("speaker", "rank") if found[name]]
    return at, speakers, _ZEROS.sub("0", text), "[" in text and ("\\" in text or bool(_COLOR.search(text)))
