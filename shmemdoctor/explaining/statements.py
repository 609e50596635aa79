"""Finds each error that one process has stated, once, whether by its wording or by its shape.

The shape serves where every library has its own words. An overflow names shared memory, complains, and gives up to
two sizes. A compiler crash is a traceback that ends in one of the compiler's stages.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from shmemdoctor.explaining.known_errors import REASONS, TOPICS, WORDINGS
from shmemdoctor.explaining.stream import Line
from shmemdoctor.explaining.tracebacks import EXCEPTION, frames_in
from shmemdoctor.model.device import WITHOUT_OPT_IN
from shmemdoctor.model.dtypes import MissingDtype, missing_dtype
from shmemdoctor.model.finding import Kind

_LOWER = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}
_NOISE = re.compile(r"[\s*`\ufffd\ufeff\u200b]+")
_REST_OF_A_NUMBER = re.compile(r"\s*\d{1,9}(?:,\d{3})*(?:[,.](?: |$)|\)| ?(?:B|bytes|Hard|Redu)|$)", re.IGNORECASE)
_NEAR, _ONE_MESSAGE, _ONE_CRASH = 3, 15, 40

_MEMORY = re.compile(r"shared[-_ ]?(?:mem|$)|(?<![a-z])(?:smem|shmem(?!doctor)|lds(?![a-z]))", re.IGNORECASE)
_HOSTS = re.compile(
    r"/dev/shm|\b(?:shm\w*(?<!shmem)(?<!shmemdoctor)|ipc|nccl|segment|pool|region|broadcast|object|plasma|mmap|dataloader|"
    r"postgres\w*|max_locks\w*|psycopg\d?|zone|ring buffer)\b",
    re.IGNORECASE,
)
_SOURCE = re.compile(r"\s*[-\d>|❱ ]{0,12}(?:raise |assert |if |#|//|print\(|TORCH_CHECK|File )|\s+f?[\"']|.*\{\w+=?\}")
_OVERFLOW = re.compile(
    r"(?<!not )(?<!n't )(?<!never )(?<!may )(?<!would )\b(?:exceed(?:s|ed)?|overflow(?:s|ed)?)\b|"
    r"\btoo (?:much|large|big|small)\b|"
    r"\binsufficient\b|(?:\bnot|n't) (?:have )?(?:enough|sufficient|fit)\b|\bout of (?:shared|smem|lds)|"
    r"\b(?:assertion (?:error|failed)|check failed).{0,200}?(?:smem|shared_?mem)\w{0,30} ?<=? ?[a-z]|"
    r"\b(?:more|larger|greater) (?:\w+ ){0,3}than (?:is |the )?(?:available|device|gpu|max)",
    re.IGNORECASE,
)
_FAILURE = re.compile(
    r"(?-i:Error|ERROR)\b|error ?:|\b(?:fail(?:s|ed|ure)?|cannot|can't|could not|unable|invalid)\b", re.IGNORECASE
)
_CONTRAST = re.compile(
    r"\b(?:but|only|than|over|above|beyond|exceeding|and the (?:GPU|device) has)\b| >=? |\d ?< ?\d", re.IGNORECASE
)
_SIZE = re.compile(
    r"(?<![\w.])(?<!\w:(?=\d+[:\]]))(?P<number>0x[0-9a-f]{3,8}|\d{1,3}(?:,\d{3})+(?!\d)|\d{1,12}(?:\.\d{1,3})?)"
    r"(?:[ -]?(?P<unit>[km]i?b|bytes?|b))?(?![\w-]|\.\d)",
    re.IGNORECASE,
)
_NEED = r"requir|request|\bneed|\bus(?:es|ed|ing|age)\b|allocat|\bwant|\bgot\b|\bask|demand|\b(?:to|for) $"
_LIMIT = (
    r"limit|max|avail|support|\bonly\b|\bha(?:s|ve)\b|capacity|allow|"
    r"exceed|budget|provid|offer|opt-?in|>|\bthan\b|\bvs\b"
)
_ROLE_BEFORE = re.compile(rf"(?P<need>{_NEED})|{_LIMIT}", re.IGNORECASE)
_ROLE_AFTER = re.compile(
    r"\)? (?:is |are )?(?:(?P<need>required|requested|needed|used)|available|allowed|max|limit)"
    r"(?=\s*(?:[,.;)]|$)| but)",
    re.IGNORECASE,
)
_OTHER_QUANTITY = re.compile(
    r"(?:\bline|\bpid|\bcode|\.\w{1,3}:|\b(?!\w*(?:mem|byte|size|lds|limit|max|requ|need|avail|alloc))\w+ ?=|"
    r"(?:block|tile|batch|chunk|hidden|vocab|head)_?(?:size|dim) ?[=:]?|(?:len|threads|tokens)\w* ?[=:]?) ?$",
    re.IGNORECASE,
)
_SMALLEST, _LARGEST_LIMIT = 8192, 1 << 19
# The lines that may hold the rest of a message, relative to the one that names the memory.
_WINDOWS = ((0, 0), (0, 1), (-1, 0), (0, 2), (-1, 1), (0, 3), (0, 4))
_TERMINAL_WIDTHS = (80, 100, 120)

_DTYPE = re.compile(r"bf16|bfloat16|fp8|e4m3|e5m2|_scaled_mm", re.IGNORECASE)
_STAGE = re.compile(r"make_(?!ir$|launcher|stub)\w+|\w+_to_(?:ttgir|llir|ptx|cubin|amdgcn\w*|hsaco)|optimize_tt\w+")
_NOT_THE_COMPILERS_FAULT = re.compile(r"Interrupt|FileNotFound|Permission|OSError|Import|ModuleNotFound|Memory")


class Statement(NamedTuple):
    """Describes what the lines from `first` to `last` say went wrong."""

    topic: str
    first: int
    last: int
    required: int | None = None
    available: int | None = None
    kernel: str | None = None
    dtype: MissingDtype | None = None

    @property
    def kind(self) -> Kind:
        return TOPICS[self.topic].kind


class _Size(NamedTuple):
    value: int
    role: Literal["need", "limit"] | None


def statements(lines: Sequence[Line]) -> list[Statement]:
    """Returns the errors in the order of the log. Where two say the same, the more exact reading is kept."""
    kept: list[Statement] = []

    def keep(reading: Iterable[Statement], *, is_loose: bool) -> None:
        for found in reading:
            at = bisect.bisect(kept, found.first, key=lambda one: one.first)
            others = kept[max(0, at - 3) : at + 3]
            if vaguer := next((other for other in others if is_loose and _completes(found, other)), None):
                kept.remove(vaguer)
                others.remove(vaguer)
                found = found._replace(topic=vaguer.topic)
            if not any(_repeats(found, other, is_loose) for other in others):
                bisect.insort(kept, found, key=lambda one: one.first)

    worded = list(_worded(lines))
    sure = [one for one in worded if one.kind != "unclear"]
    understood = {number for one in sure if one.available for number in range(one.first, one.last + 1)}
    keep(_missing_dtypes(lines), is_loose=False)
    keep(sure, is_loose=False)
    keep(_overflows(lines, understood), is_loose=True)
    keep((one for one in worded if one.kind == "unclear"), is_loose=False)
    keep(_compiler_tracebacks(lines), is_loose=True)
    return kept


def _distance(one: Statement, other: Statement) -> int:
    return max(0, one.first - other.last, other.first - one.last)


def _completes(found: Statement, other: Statement) -> bool:
    """Tells whether it gives figures that the other lacks."""
    if found.kind != other.kind or not found.required or other.available or _distance(found, other) > _NEAR:
        return False
    return other.required is None or (other.required == found.required and bool(found.available))


def _repeats(found: Statement, other: Statement, is_loose: bool) -> bool:
    """Tells whether it only says again, or more vaguely, what the other does."""
    distance = _distance(found, other)
    if found.kind == other.kind == "compiler_crash":
        return distance <= _ONE_CRASH
    if is_loose and (distance == 0 or (found.kind == "compiler_crash" and distance <= _ONE_MESSAGE)):
        return True
    if found.topic == "assembler" and other.topic in REASONS["assembler"]:
        return distance <= _ONE_MESSAGE
    if found.topic in ("invalid_argument", "grid") and other.kind == "shared_memory":
        return distance <= _ONE_MESSAGE  # this is how the driver refuses an overflow
    if found.required is not None:
        return is_loose and found.required == other.required and found.topic != other.topic and distance <= _NEAR
    if found.kind == other.kind:
        return distance <= (0 if found.topic == other.topic and not (is_loose or other.required) else _NEAR)
    return distance == 0 and found.kind in ("unclear", "shared_memory")


def _worded(lines: Sequence[Line]) -> Iterator[Statement]:
    """Yields the errors that have a known wording. White space is dropped, so that a line may be wrapped anywhere."""
    squeezed = {text: _NOISE.sub("", text) for text in {line.text for line in lines}}
    pieces = [squeezed[line.text] for line in lines]
    for number in range(1, len(lines)):
        if pieces[number][:1].isdigit() and pieces[number - 1][-1:].isdigit() and not _is_wrapped(lines, number):
            pieces[number - 1] += ";"
    starts = [0, *itertools.accumulate(map(len, pieces))]
    text = "".join(pieces)
    facts: dict[object, tuple[int | None, int | None, str | None]] = {}  # a log may repeat one error without end
    for topic, found in _matches(text.translate(_LOWER)):
        # A "B" after the last figure may be the start of the next line, and no unit.
        end = found.end() - bool(found.lastgroup and found[found.lastgroup] == found[0][-1] == "b")
        first, last = bisect.bisect(starts, found.start()) - 1, bisect.bisect(starts, end - 1) - 1
        key = found.re.pattern, text[found.start() : found.end() + len("...")]
        if key not in facts:
            need, extra = _figure(found, "need"), _figure(found, "extra")
            kernel = text[slice(*found.span("kernel"))] if found.groupdict().get("kernel") else None
            facts[key] = need + extra if need and extra else need, _figure(found, "limit"), kernel
        yield Statement(topic, first, last, *facts[key])


def _is_wrapped(lines: Sequence[Line], number: int) -> bool:
    """Tells whether a terminal broke one number in two, as opposed to a line that happens to start with another."""
    widest = max(line.width for line in lines[max(0, number - 3) : number + 2])
    return lines[number - 1].width == widest and bool(_REST_OF_A_NUMBER.match(lines[number].text))


def _matches(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    taken = bytearray(len(text))
    plain = text.replace("-", "").replace("_", "")
    for wording in WORDINGS:
        if not any(clue in plain for clue in wording.clues.split()):
            continue  # so its pattern is not even compiled
        for found in wording.regex.finditer(text):
            start, end = found.span()
            if taken.find(1, start, end) < 0:
                taken[start:end] = b"\1" * (end - start)
                yield wording.topic, found


def _figure(found: re.Match[str], name: str) -> int | None:
    text = found.groupdict().get(name)
    # Pytest's summary and many loggers cut a long line short, even within a number.
    if text is None or found.string.startswith(("...", "…"), found.end(name)):
        return None
    value = int(text, 16) if text.startswith("0x") else int(re.sub(r"\D", "", text))
    return value * 1024 if found[f"{name}_unit"].startswith("k") else value


def _missing_dtypes(lines: Sequence[Line]) -> Iterator[Statement]:
    for number, line in enumerate(lines):
        if not _DTYPE.search(line.text) or _SOURCE.match(line.text[:400]):
            continue
        rest = lines[number + 1 : number + 3]  # the message may be wrapped
        if dtype := missing_dtype(" ".join(one.text[:4000].strip() for one in (line, *rest))):
            is_below = not missing_dtype(line.text[:4000]) and missing_dtype(" ".join(one.text[:4000] for one in rest))
            if not is_below:
                yield Statement("dtype", number, number, dtype=dtype)


def _overflows(lines: Sequence[Line], understood: Container[int]) -> Iterator[Statement]:
    """Yields the overflows in a library's own words. `understood` numbers the lines that need no reading."""

    @functools.cache
    def complains(number: int) -> bool:
        text = lines[number].text if 0 <= number < len(lines) else ""
        return any(words.search(text) for words in (_OVERFLOW, _FAILURE, _CONTRAST))

    read_to, memory_in = -1, functools.cache(_MEMORY.search)
    for number, line in enumerate(lines):
        if number <= read_to or number in understood:
            continue
        memory = memory_in(line.text)
        if not memory or not any(map(complains, range(number - 1, number + _WINDOWS[-1][1] + 1))):
            continue
        start = max(0, memory.start() - 400)
        if _SOURCE.match(line.text[:400]) or _HOSTS.search(line.text[start : start + 900]):
            continue
        if found := _overflow_at(lines, number, start):
            read_to = found.last
            yield found


def _overflow_at(lines: Sequence[Line], number: int, start: int) -> Statement | None:
    vague = None
    for back, ahead in _WINDOWS:
        first, last = number + back, number + ahead
        if first < 0 or last >= len(lines) or any(_SOURCE.match(line.text[:400]) for line in lines[first : last + 1]):
            continue
        text = _joined(lines[first : last + 1], start if first == last else 0)
        if not re.search(r"shared[-_ ]?mem|s?h?mem|lds", text, re.IGNORECASE):
            continue
        sizes = list(_sizes(text))
        overflowed, failed = _OVERFLOW.search(text), _FAILURE.search(text)
        need = max((size.value for size in sizes if size.role == "need"), default=0)
        limit = max((size.value for size in sizes if size.role == "limit" and size.value != need), default=0)
        values = sorted({size.value for size in sizes})
        if 0 < need <= limit < _LARGEST_LIMIT and not (overflowed and failed):
            return None
        # Roles are often implied, as in "exceeds the limit: 131072 > 101376". The need is then the larger size.
        is_paired = need > limit > 0 or (len(values) > 1 and (first == last or vague))
        if is_paired and (overflowed or failed or (_CONTRAST.search(text) and limit)):
            below = [size.value for size in sizes if size.role == "limit" and size.value < values[-1]]
            available = below[0] if below else values[-2]
            if available < _LARGEST_LIMIT and (below or overflowed):
                return Statement("other", first, last, values[-1], available)
        is_one_sentence = first == last or (first == number and ahead == 1 and lines[first].text[-1:] not in ".!)")
        if is_one_sentence and (vague is None or (need and not vague.required)):
            need = need or max((size.value for size in sizes if size.role is None), default=0)
            if (overflowed and (first == last or sizes)) or (failed and max(limit, WITHOUT_OPT_IN) < need):
                is_refusal = re.search(r"\b(?:set|attribute|configure)\b", text, re.IGNORECASE) and not overflowed
                topic = "opt_in" if is_refusal else "other"
                vague = Statement(topic, first, last, need or None, limit or None)
    return vague


def _joined(lines: Sequence[Line], start: int) -> str:
    text = lines[0].text[start : start + 900]
    for above, line in itertools.pairwise(lines):
        # A terminal breaks a line in the middle of a word or a number.
        is_broken = above.width in _TERMINAL_WIDTHS and re.fullmatch(r"\d\d|[a-z]{2}", text[-1:] + line.text[:1])
        text += ("" if is_broken else " ") + line.text[:900].strip()
    return text


def _sizes(text: str) -> Iterator[_Size]:
    previous = 0
    for found in _SIZE.finditer(text):
        number, unit = found["number"].lower().replace(",", ""), (found["unit"] or "").lower()
        scale = {"k": 1 << 10, "m": 1 << 20}.get(unit[:1], 1)
        value = round((int(number, 16) if number.startswith("0x") else float(number)) * scale)
        before = text[max(previous, found.start() - 70) : found.start()]
        if value < _SMALLEST or (not unit and _OTHER_QUANTITY.search(before)):
            continue
        previous = found.end()
        told = _ROLE_AFTER.match(text, found.end()) or next(reversed(list(_ROLE_BEFORE.finditer(before))), None)
        if told:
            yield _Size(value, "need" if told["need"] else "limit")
        elif unit or _MEMORY.search(before + text[previous : previous + 30]):
            yield _Size(value, None)


def _compiler_tracebacks(lines: Sequence[Line]) -> Iterator[Statement]:
    innermost = None
    for number, line in enumerate(lines):
        sign = ".py" if innermost else "compiler.py"
        frames = frames_in([line.text]) if sign in line.text else []
        error = innermost and EXCEPTION.match(line.text)
        if frames:
            innermost = frames[0]
        elif innermost and error:
            is_stage = innermost.is_tritons and _STAGE.fullmatch(innermost.function)
            if is_stage and not _NOT_THE_COMPILERS_FAULT.search(error["name"]):
                yield Statement("compiler_crash", number, number)
            innermost = None
