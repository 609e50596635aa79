"""Describes each error in a passage by the lines around it: its kernel, what made that, and how the job fared."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shmemdoctor.explaining.known_errors import REASONS
from shmemdoctor.explaining.statements import Statement, statements
from shmemdoctor.explaining.stream import Line, LogPassage, clean_lines
from shmemdoctor.explaining.tracebacks import EXCEPTION, Caller, Frame, caller_of, direction_of, frames_in
from shmemdoctor.healing import telling
from shmemdoctor.healing.telling import Message
from shmemdoctor.languages import abilities_of
from shmemdoctor.model import Setting
from shmemdoctor.model.finding import Origin

Outcome = Literal["fatal", "skipped", "fell_back", "healed", "went_on"]

_TRACEBACK, _AFTER, _LONGEST_MESSAGE, _NEARBY = 300, 60, 25, 12
_LONGEST_LINE = 4000
_TUNING = re.compile(r"Autotuning kernel (\w{1,200}) with config (.*)")
_DIGITS = re.compile(r"\d+")
_KNOB = re.compile(r"\b([A-Z][A-Z0-9_]{0,40}|num_[a-z]{1,20})(?:=|: )(\d{1,9})\b")

# A bare word counts only if it looks like an identifier, so that "kernel launch" names no kernel.
_IDENTIFIER = r"(?=[\w:]*(?:_|[a-z][A-Z]|::))[A-Za-z_]\w{0,200}(?:::\w{1,200}){0,9}"
_NAMINGS = (
    r"\b(_Z\w{3,4000})",
    r"\b(?:[Kk]ernel|(?<!rror in )[Ff]unction):? ['\"`]([^'\"`]{1,2000})['\"`]",
    r"\) in ['\"`]([^'\"`]{1,2000})['\"`]",
    rf"\b[Kk]ernel:? ({_IDENTIFIER})(?![\w=.(])",
    rf"(?:\) in|\d in function) ({_IDENTIFIER})(?![\w.])",
    rf"(?<![\w./])({_IDENTIFIER}) kernel\b",
)

_FOLDERS: dict[Origin, str] = {
    "helion": r"(?:^|/)helion/(?:runtime|autotuner|_compiler)/",
    "inductor": r"torch/_inductor/|/torchinductor_",
    "tilelang": r"(?:^|-packages/)tilelang/|/tilelang/(?:jit|engine|autotuner|cache)/",
    "cute": r"/cutlass/(?:base_dsl|cutlass_dsl)/|/cute(?:_?dsl)?/|nvidia_cutlass_dsl/",
    "jax": r"(?:^|/)jax(?:lib)?/_?\w+/",
    "cuda": r"(?:^|/)(?:numba|numba_cuda|cupy|cupy_backends|pycuda)/",
}
# An earlier row wins: Helion and Inductor generate Triton, and all of them end in CUDA or HIP.
_WORDS: dict[Origin, str] = {
    "helion": r"\bhelion\.\w|/helion/",
    "inductor": r"_inductor\b|InductorError|no valid triton configs|\btriton_(?:tem|per|red|poi|flex|b?mm)_",
    "tilelang": r"tilelang|set the allowed dynamic shared memory|set max dynamic shared memory size to|"
    r"Requested dynamic shared memory \d+ exceeds device limit|ROCM HIP Error: hipModuleLaunchKernel",
    "cute": r"cute ?dsl|\bDSL\w*Error|CompilerDiagnosticError|launch shared memory exceeds|"
    r"Compatible SM archs|smem size in",
    "jax": r"(?:xla|jax)RuntimeError|\bjax\b|pallas|mosaic|RESOURCE_EXHAUSTED|\bxla\b|(?-i:INTERNAL: )",
    "triton": r"\b(?:lib)?triton(?:gpu)?\b|\bttg?\.\w|PassManager::run|OutOfResources\b(?<!LaunchOutOfResources)",
    "hip": r"\bhip(?:cc|Error|_error|\b)|\brocm|\bgfx\d|\blds\b|\bamdgpu",
    "cuda": r"cuda|nvcc|nvrtc|ptxas|nvlink|\.cuh?\b|cutlass|numba|cupy|tensorrt|\bsm_?\d\d",
}
_TRITONS_TOPICS = ("triton", "inductor", "tensor_memory", "threads", "global_scratch", "grid", "assembler")
_TRITONS_REFUSAL = r"Internal Triton|\bfp8e|ptxas\W? failed with error code"
_BUILT_ON_TRITON: tuple[Origin, ...] = tuple(
    name for name in _WORDS if name != "triton" and abilities_of(name).compiles_with_triton
)

# These two are matched without white space, since a line may be wrapped anywhere.
_SKIPPED = re.compile(
    r"ignoring(?:this)?(?:choice|config)|forbenchmarkchoice|autotuningfailedwith|errorduringautotuning|"
    r"(?:skipp|prun|discard)(?:ing|ed)(?:this|the|failing|\d+|invalid|triton|autotune)*(?:config|candidate|choice|tactic)|"
    r"(?:config|candidate|choice|tactic).{0,300}[,.;:)-](?:skipping|skipped|pruned)"
)
# Only what the program says that it does counts. "You can fall back to eager" and "try using X instead" are advice.
_FELL_BACK = re.compile(
    r"(?<!not)(?<!try)(?<!consider)(?<!by)(?<!without)(?:"
    r"fallingback|fellback|willfallback|[,.;]fallback(?:s)?to|using[\w.'()-]{1,50}(?:instead|fallback)|usingfallback|"
    r"(?:retrying|retried)(?:with|using)|switch(?:ing|ed)to|revertingto)"
)
_TEST_EXCUSED = re.compile(r"\b(?:SKIPPED|XFAIL)\b")
_TUNERS_LOGGER = re.compile(r"select_algorithm\.py|autotune\w*\.py|coordinate_descent")
_TUNING_ENDED = re.compile(r"AUTOTUNE \w+\(|best config selected|Autotuning complete|Best config")
_PROGRESS = re.compile(
    r"\b(?:step|epoch|iter\w*)\W{1,3}\d|\bloss\W{1,4}\d|\d ?(?:it/s|s/it|tokens?/s|toks/s)|startup complete|200 OK|"
    r"\b(?:ready|finished|completed|succeeded|successfully)\b",
    re.IGNORECASE,
)
_ENDING = re.compile(
    r"most recent call|(?<!assembly )Aborted|core dumped|"
    r"\b(?:Killed|exit(?:ed|ing|code)?|shut(?:ting )?down|died|terminat\w+)\b",
    re.IGNORECASE,
)
_OUTERMOST = ("<module>", "_bootstrap", "_bootstrap_inner", "_run_module_as_main")


@dataclass(frozen=True)
class Sighting:
    """Sets an error among the lines of its process that belong to it."""

    said: Statement
    before: Sequence[Line]
    """These go back no further than the last error."""
    own: Sequence[Line]
    after: Sequence[Line]
    """These end at the next error."""
    later: Sequence[Line]
    """These go on past it."""
    is_healed: bool = False
    reason: str = ""
    """This is the text of another error, which says why this one happened."""

    @functools.cached_property
    def message(self) -> str:
        return _text(self.own, " ")

    @functools.cached_property
    def nearby(self) -> str:
        return _text([*self.before[-_NEARBY:], *self.own, *self.after[:_NEARBY]], "\n")

    @functools.cached_property
    def frames_text(self) -> str:
        return "\n".join(f'File "{frame.posix}": {" ".join(frame.code[:1])}' for frame in self.frames)

    @functools.cached_property
    def context(self) -> str:
        """Returns the frames, the error's prefix and the lines around it."""
        return "\n".join([self.frames_text, self.own[0].prefix, self.nearby])

    @property
    def excerpt(self) -> str:
        if self.reason:
            return self.reason
        # LLVM gives the reason in the line above.
        reason = self.before[-1:] if "UNREACHABLE" in self.message else []
        return " ".join(" ".join(line.text[:400] for line in [*reason, *self.own][:4]).split())[:400]

    @functools.cached_property
    def frames(self) -> list[Frame]:
        """Returns the frames of the error's traceback, outermost first."""
        frames, _ = _traceback_above(self)
        if frames or self.said.kind != "compiler_crash":
            return frames
        # A compiler prints its complaint first, and Python its frames afterwards.
        below = [line.text[:_LONGEST_LINE] for line in [*self.own, *self.later]]
        frames = frames_in(below)
        return frames[::-1] if any("most recent call first" in text for text in below) else frames

    @functools.cached_property
    def caller(self) -> Caller:
        caller = caller_of(self.frames)
        if kernel := self.said.kernel or _kernel_named(self):
            caller = replace(caller, kernel=kernel, direction=direction_of([kernel]) or caller.direction)
        tuning = _TUNING.search(_text(self.before[-1:], ""))
        return replace(caller, kernel=tuning[1]) if tuning else caller

    @property
    def config(self) -> Setting:
        tuning = _TUNING.search(_text(self.before[-1:], ""))
        settings = tuning[2] if tuning else self.message
        knobs = _KNOB.findall(settings) if "num_stages" in settings.replace("`num_stages`", "") else []
        return {name: int(value) for name, value in knobs}

    @functools.cached_property
    def outcome(self) -> Outcome:
        return "healed" if self.is_healed else _outcome_of(self)


def sightings(passage: LogPassage) -> Iterator[Sighting]:
    body, after = clean_lines(passage.body), clean_lines(passage.after)
    # A traceback may start just before the body. The rest of what came before is read only if there is an error.
    is_short = len(passage.body) < len(passage.before)
    if is_short and not any(map(statements, _by_speaker([*clean_lines(passage.before[-999:]), *body, *after]))):
        return
    inside = set(map(id, body))
    all_lines, healed = _without_notices([*clean_lines(passage.before), *body, *after])
    known: dict[object, Sighting] = {}
    for lines in _by_speaker(all_lines):
        for seen in _sightings_in(lines):
            if id(seen.own[0]) not in inside:
                continue
            first = _first_like(seen, known)
            # A compiler prints its complaint some way above the line of `run`.
            is_complaint = seen.said.kind == "compiler_crash" and not first.frames
            stating = [*seen.own, *seen.after] if is_complaint else seen.own
            yield first if healed.isdisjoint(map(id, stating)) else replace(first, is_healed=True)


def _without_notices(lines: Sequence[Line]) -> tuple[list[Line], set[int]]:
    """Drops the lines of `run` that tell of no failure. Also returns the ids of those whose failure was then healed.

    Other ranks print while a kernel is being healed, and `run` names no rank, so this looks across all speakers.
    """
    kept: list[Line] = []
    healed: set[int] = set()
    healed_later: set[str | None] = set()
    for line in reversed(lines):
        reading = telling.read(line.text)
        if reading is None or reading.message is Message.NOT_HEALED:
            kept.append(line)
        elif reading.message is Message.HEALING:
            kept.append(line)
            if healed_later & {reading.kernel, None}:
                healed.add(id(line))
            healed_later.discard(None)  # a heal that names no kernel is of the failure just above it
        elif reading.message in (Message.HEALED, Message.HEALED_AS_REMEMBERED):
            healed_later.add(reading.kernel)
    return kept[::-1], healed


def _first_like(seen: Sighting, known: dict[object, Sighting]) -> Sighting:
    """An error is read once, if its repeats and their surroundings differ only in numbers that are not its figures."""
    said, lines = seen.said, [*seen.before, *seen.own, *seen.later]
    facts = said.topic, said.required, said.available, said.kernel
    key = facts, len(seen.before), len(seen.own), len(seen.after), *[line.shape for line in lines]
    first = known.setdefault(key, seen)
    kernel = first.caller.kernel
    if first is seen or not (kernel and _DIGITS.search(kernel)):
        return first
    naming = lines if said.kind == "compiler_crash" else [*seen.before, *seen.own]  # its traceback may come below
    text = "\n".join(line.text for line in naming)
    # `kernel_1` and `kernel_2` have one shape. Where the name is wrapped, only the whole text tells them apart.
    names = re.findall(r"\d+".join(map(re.escape, _DIGITS.split(kernel))), text) or [text]
    return known.setdefault((key, *names), seen)


def _by_speaker(lines: Sequence[Line]) -> list[list[Line]]:
    streams: dict[str, list[Line]] = {}
    speaker = ""
    for line in lines:
        speaker = line.speaker or speaker  # the rest of a wrapped line has no prefix
        streams.setdefault(speaker, []).append(line)
    return list(streams.values())


def _sightings_in(lines: Sequence[Line]) -> Iterator[Sighting]:
    found = statements(lines)
    for index, said in enumerate(found):
        start = found[index - 1].last + 1 if index else 0
        next_error = found[index + 1].first if index + 1 < len(found) else len(lines)
        end = said.last + 1
        before = lines[max(start, said.first - _TRACEBACK) : said.first]
        after = lines[end : min(next_error, end + _AFTER)]
        yield Sighting(said, before, lines[said.first : end], after, lines[end : end + _AFTER])


def _text(lines: Sequence[Line], separator: str) -> str:
    return separator.join(line.text[:_LONGEST_LINE].strip() for line in lines)


def _traceback_above(seen: Sighting) -> tuple[list[Frame], Sequence[Line]]:
    """Returns the frames above an error, and the lines that lead up to them."""
    before = seen.before
    starts = [number for number, line in enumerate(before) if "most recent call last" in line.text[:200].lower()]
    start = starts[-1] if starts else 0
    frames = frames_in([line.text for line in before[start:]])
    rest = frames[-1].code if frames else []
    ended = next((number for number, text in enumerate(rest) if EXCEPTION.match(text)), None)
    # A traceback that has ended in another error is this one's only while that error's message goes on.
    if ended is not None:
        since = [*before[ended - len(rest) :], seen.own[0]]
        is_logged_anew = any(line.prefix and line.level != since[0].level for line in since)
        if len(since) > _LONGEST_MESSAGE or is_logged_anew:
            return [], []
    return frames, before[max(0, start - 6) : start + 1] if starts else []


def _kernel_named(seen: Sighting) -> str | None:
    reading = telling.read(seen.message)
    if reading and reading.kernel:
        return reading.kernel
    if seen.said.kind not in ("shared_memory", "registers") or seen.said.topic == "triton":
        return None
    for naming in _NAMINGS:
        if found := re.search(naming, seen.message):
            return found[1]
    return None


def origin_of(seen: Sighting) -> Origin | None:
    """Tells what made the kernel, which decides the remedy."""
    topic = seen.said.topic
    if seen.said.kind == "unrelated":
        return None
    if origin := _by_frames(seen):
        return origin
    own = seen.own[0].prefix + seen.message
    is_tritons_reason = topic in REASONS["assembler"] and re.search(_TRITONS_REFUSAL, seen.nearby)
    is_healed_only_in_triton = topic in ("long_grid", "launch_resources") and telling.read(seen.message)
    if topic in _TRITONS_TOPICS or is_tritons_reason or is_healed_only_in_triton:
        # With a traceback, the lines above are frames, and those further out say nothing of this kernel.
        above = "" if seen.frames else "\n".join(line.text[:400] for line in seen.before[-2:])
        found = _by_words(f"{above}\n{own}", _BUILT_ON_TRITON)
        return found or ("inductor" if topic == "inductor" else "triton")
    own_word = _by_words(own, tuple(_WORDS)) or ("hip" if topic == "lds" else None)
    if own_word and (own_word not in ("cuda", "hip") or seen.frames):
        return own_word
    # A list of packages or a start-up message may name any compiler, so only the words of errors count.
    errors = "\n".join(
        re.findall(r"(?im)^.{0,400}?(?:error|fail|compatible|repro|\.so\b|\.py\b|\.cuh?\b|\.jl\b).*", seen.nearby)
    )
    is_extension = seen.frames and seen.said.kind != "compiler_crash"
    if seen.frames:
        errors = seen.frames[-1].posix
    nearby_word = _by_words(errors, tuple(_WORDS))
    if nearby_word in (None, "cuda", "hip"):
        is_cudas = is_extension or seen.said.kind in ("launch_resources", "address_space") or topic == "static"
        return own_word or nearby_word or ("cuda" if is_cudas else None)
    return nearby_word


def _by_frames(seen: Sighting) -> Origin | None:
    """The innermost frames decide, since a compiled graph may call a kernel of any kind."""
    outside = [frame for frame in seen.frames if not frame.is_tritons and frame.path != "<string>"]
    is_triton = any(frame.is_tritons for frame in seen.frames[-4:])
    for frame in reversed(outside):
        if origin := next((name for name, path in _FOLDERS.items() if re.search(path, frame.posix)), None):
            return origin
        if not frame.is_machinery:
            break
    return "triton" if is_triton else None


def _by_words(text: str, among: tuple[Origin, ...]) -> Origin | None:
    return next((name for name in among if re.search(_WORDS[name], text, re.IGNORECASE)), None)


def _outcome_of(seen: Sighting) -> Outcome:
    """Tells whether the program went on by itself. Without evidence that it did, the error is fatal."""
    line, after = seen.own[0], [line for line in seen.after if line.text.strip()]
    if any("autotune_process" in frame.path for frame in seen.frames) and _SKIPPED.search(_squeezed(seen.later)):
        return "skipped"  # Inductor prints a candidate's traceback, and only afterwards that it ignores it
    # Another error's lines may lie next to this one's, so a neighbour counts only if it is of the same message.
    above = [one for one in seen.before[-1:] if one.text.endswith(":")]
    below = list(itertools.takewhile(lambda one: not _ENDING.search(one.text[:600]), after[:2]))
    if len(seen.after) <= 2 < len(seen.later):
        below = [one for one in below if not one.text.endswith(":")]
    _, heading = _traceback_above(seen)
    # A program announces a traceback that it has caught. Above one that it has not, the line is about something else.
    is_caught = seen.frames and seen.frames[0].function not in _OUTERMOST
    introduction = heading[-2:] if is_caught and re.search("fail|error|exception", _squeezed(heading[-2:])) else []
    words = _squeezed([*introduction, *above, *seen.own, *below])
    if _SKIPPED.search(words) or (line.level == "W" and _TUNERS_LOGGER.search(line.prefix)):
        return "skipped"
    if _FELL_BACK.search(words) or any("WON'T CONVERT" in one.text for one in heading):
        return "fell_back"
    if _TEST_EXCUSED.search(seen.message):
        return "went_on"
    later = "\n".join(one.text[:600] for one in seen.later)
    if not seen.frames and _comes_first(_TUNING_ENDED, later):
        return "skipped"
    # Progress alone may be another process's, or the next request's. After a mere warning, it is evidence.
    return "went_on" if line.level == "W" and _comes_first(_PROGRESS, later) else "fatal"


def _comes_first(sign: re.Pattern[str], text: str) -> bool:
    """Tells whether the text has the sign before any line that tells of an end."""
    found = sign.search(text)
    return found is not None and not _ENDING.search(text[: found.end()] + text[found.end() :].partition("\n")[0])


def _squeezed(lines: Sequence[Line]) -> str:
    return re.sub(r"[\s`*]", "", "".join(line.text[:4000] for line in lines)).lower()
