"""Takes off what loggers, terminals and chat tools put around a line, and tells interleaved processes apart."""

import functools
import html
import re
from typing import NamedTuple

_COLOR = re.compile(
    r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|\^\[|\u241b|\ufffd)\[[0-9;?]{0,40}[A-Za-z]|\[(?:\d{1,3}(?:;\d{1,3}){0,9})?m(?![a-z_]{2,}\.py:\d{1,6}\]|\w{0,40}\])|\[0;0m"
)
_IS_ESCAPED = re.compile(r'File \\"|\\n(?:\\?"|\s|[A-Z])|\\r\\n|\\u001[bB]|^\s*[{"].*\\n')
_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{4}|[\\"/nrt])')
_RECORD = re.compile(
    r'^\s*(?:\{(?:"\w{1,30}": ?(?:"[^"]{0,80}"|[\w.]{1,30}), ?){0,8}"(?:log|message|msg|text)": ?)?"(.*?)"(?:, ?"\w{1,30}": ?(?:"[^"]{0,80}"|[\w.]{1,30})){0,8}\}?,?\s*$'
)
_TIME = r"\d{1,2}:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d"
_SPEAKER = (
    r"\[(?:rank|default) ?\d{1,6}\]:?|\([^()]{0,80}\bpid=\d{1,9}[^()]{0,60}\)|\[pod/[^\]]{1,120}\]|\[\d{1,6},\d{1,6}\]<std\w{3}>:"
    r"|[\w.-]{1,60} {1,40}\|(?= |$)|\d{1,5}:(?= )"
)
_DECORATION = (
    rf"\[?(?:{_DATE}[ T])?{_TIME}(?: (?P<rank>(?:[A-Z]{{2,4}}\d{{1,4}} ?){{1,4}})(?=\]))?\]?|\[?[EWIF]\d{{4}} {_TIME} \d{{1,9}} \S{{1,200}}:\d{{1,6}}\]"
    r"|\[?(?:ERROR|WARNING|INFO|DEBUG|CRITICAL)\]?(?= |$)|\[?[\w./-]{1,80}\.py:\d{1,6}\]|\[\d{1,4}/\d{1,4}(?:_\d)?\]"
    r"|>|\||│|E(?=   )|-(?= )|`{3}\w{0,12}"
)
_PREFIX = re.compile(rf"[ \t]{{0,40}}(?:(?P<speaker>{_SPEAKER})|{_DECORATION})", re.IGNORECASE)
_LEVEL = re.compile(r"(?<!NCCL )\b(?:WARN(?:ING)?|ERROR|CRITICAL|INFO|DEBUG)\b|\b[EWI]\d{4}(?= \d\d:)")
_MAX_PREFIXES = 12
_LONGEST_RECORD = 1 << 14
_DIGITS, _ZEROS = bytes.maketrans(b"123456789", b"0" * 9), re.compile("0+")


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
    is_record = line.lstrip()[:1] in ("{", '"') and len(line) < _LONGEST_RECORD and (record := _RECORD.match(line))
    if is_record and record:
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
        if not (found := _PREFIX.match(text, at)):
            break
        at = found.end()
        speakers += [slice(*found.span(name)) for name in ("speaker", "rank") if found[name]]
    return at, speakers, _ZEROS.sub("0", text), "[" in text and ("\\" in text or bool(_COLOR.search(text)))
