"""Takes off what loggers, terminals and chat tools put around a line, and tells interleaved processes apart."""

import html
import re
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Line:
    text: str
    speaker: str
    """This is equal for the lines of one process."""
    width: int
    """The line had this width before anything was taken off."""
    prefix: str
    """This was taken off its front."""

    @property
    def level(self) -> str:
        """Returns the first letter of the level that a logger gave the line, or nothing."""
        found = _LEVEL.search(f"{self.prefix} {self.text[:60]}")
        return found[0][0] if found else ""


def clean_lines(data: bytes) -> list[Line]:
    lines = []
    for raw in data.decode(errors="replace").replace("\0", "").replace("\xa0", " ").splitlines():
        speaker = ""
        for text in _unescaped(raw):
            plain = _COLOR.sub("", text) if "[" in text else text
            stripped, own = _without_prefixes(plain)
            prefix = plain[: len(plain) - len(stripped)]
            speaker = own or speaker  # the lines within one record have its prefix only once
            stripped = html.unescape(stripped) if "&" in stripped and len(stripped) < _LONGEST_RECORD else stripped
            lines.append(Line(stripped.rstrip(" │"), speaker, len(text), prefix))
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


def _without_prefixes(text: str) -> tuple[str, str]:
    at = 0
    speakers: list[str] = []
    for _ in range(_MAX_PREFIXES):
        if not (found := _PREFIX.match(text, at)):
            break
        at = found.end()
        speakers += filter(None, found.group("speaker", "rank"))
    return text[at:], " ".join(dict.fromkeys(speakers))
