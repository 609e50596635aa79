"""Joins an error with what the rest of the log says: the GPU, the command, and the known case that it is."""

import contextlib
import functools
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Literal

from shmemdoctor.devices import architectures, find_device
from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.explaining.sightings import Sighting, origin_of
from shmemdoctor.explaining.stream import clean_lines
from shmemdoctor.explaining.tracebacks import Frame, frames_in
from shmemdoctor.healing import telling
from shmemdoctor.known_cases.registry import Case
from shmemdoctor.languages import abilities_of
from shmemdoctor.model import Device
from shmemdoctor.model.device import WITHOUT_OPT_IN, Vendor

_Source = Literal["product", "architecture", "passing"]

_REST = r"(?:[ _](?!On\b|Off\b|WDDM|TCC|CUDA|VRAM|\d\d?G\b)(?:[A-Z\d][A-Za-z\d+-]{0,20}|ti\b)){0,6}"
_BRANDED = re.compile(rf"(?<![A-Za-z])(?:NVIDIA|Tesla|Quadro|GeForce|(?:AMD[ _])?(?:Instinct|Radeon)){_REST}")
_SERIES = r"(?i:[RG]TX ?(?:PRO )?A?)|RX ?|MI|G?[ABH]|[LTVP]"
_BARE = re.compile(
    rf"(?<![\w/.-])(?:\dx)?((?:(?:{_SERIES})\d{{1,4}}(?: ?(?i:ti)|[A-Z])?|Xavier|Orin)(?!\w|\.\w){_REST})"
)
_MODEL = re.compile(r"\d|TITAN|Orin|Thor|Spark|Xavier")
_LABEL = re.compile(
    r"\b(?:GPUs?|device(?:[ _]name)?|hardware)(?: ?#?[\d,]+)?(?: models and configuration)? *[:=]", re.I
)
_ARCH = re.compile(
    r"(?<![\w/.])(?<!::)(?P<name>sm_?\d{2,3}[af]?|gfx\d{2,3}[\da])(?!\w|\.\w)|"
    r"(?:compute|cuda)[ _]capability\W{1,5}(?P<major>\d{1,2})(?:\.|, ?)(?P<minor>\d)\b|\bcuda:(?P<number>\d{2,3})\b",
    re.IGNORECASE,
)
_REQUIREMENT = re.compile(r">=|or (?:higher|newer|later|above)|\brequires? (?:\w+ ){0,2}(?:sm|compute)|arch_list", re.I)
_MOST_NAMES = 24

_PROMPT = (
    r"(?:\([^()]{1,60}\) ?)?(?:\[?[\w.-]{1,60}@[^$#%]{1,200}[$#%]|\S{0,120}\$|\+{1,3}|❯|(?i:command|cmd|running):) "
)
_PROGRAM = (
    r"(?:\S{0,200}/)?(?:python[\d.]{0,5} (?:-[uWXO]\S* )*(?:-m \w|\S+\.py\b)|torchrun [-\w]|deepspeed (?:-|\S+\.py)|"
    r"accelerate launch |(?:vllm|sglang|lmdeploy) serve |pytest (?:-|\S*test)|"
    r"uv run |mpirun -|swift sft |\w+-cli train )"
)
_SHELL_SCRIPT = r"(?:(?:ba)?sh |\./)\S+\.sh\b"
_VARIABLES = r"(?:[A-Z_][A-Z\d_]{0,60}=\S{0,300} ){0,12}"
_WRAPPER = r"(?:shmemdoctor run (?:\S+ ){0,8}?-- )?"
_COMMAND = re.compile(
    rf"\s{{0,8}}(?:{_PROMPT})?(?P<command>{_VARIABLES}{_WRAPPER}(?:{_PROGRAM}|{_SHELL_SCRIPT}).*)",
)
_CHORE = re.compile(r"collect_env|check_env|-m (?:pip|venv)\b|setup\.py|--version|--help| FAILED$")
_END = re.compile(r"\d?[<>]|[|&;#]")
_INSTALLED = re.compile(r".*-packages/(.+?)(?:/__main__)?\.py")
ARGUMENTS = "YOUR_ARGUMENTS"

_HEAD, _TAIL = 1 << 17, 1 << 17
_NAME_ENDS_TRIED, _MOST_REFERENCES = 16, 16
_DYNAMIC_SIZE = re.compile(r"\bshared_?mem ?= ?(\d{5,6})\b")


@dataclass(frozen=True)
class NamedGpu:
    name: str
    """This is how the log writes it."""
    device: Device | None
    source: _Source
    """A name without a maker or a label may be said in passing, as in "tuned for H100"."""


@dataclass(frozen=True)
class Job:
    """Holds the command that was run, from a shell's prompt or from the outermost frame of a traceback."""

    words: tuple[str, ...]
    is_whole: bool
    """A traceback shows the script, but neither its arguments nor its launcher."""


class Background:
    """Keeps both ends of a log, which tell of the whole run. Ask it nothing until the stream has ended."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def watching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            room = _HEAD - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-_TAIL:]
            yield chunk

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.text for line in clean_lines(self._head + self._tail)]

    @functools.cached_property
    def gpus(self) -> list[NamedGpu]:
        return _gpus_in(self._lines)

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return list(_jobs_in(self._lines))

    @functools.cached_property
    def healing_failed(self) -> bool:
        readings = filter(None, map(telling.read, self._lines))
        return any(reading.message is telling.Message.NOT_HEALED for reading in readings)


class Failure:
    """Holds an error with what the whole log adds to it. It happened on one of `gpus`."""

    def __init__(self, seen: Sighting, background: Background) -> None:
        said, symbol = seen.said, seen.caller.kernel
        self.seen, self.background = seen, background
        self.signature = symbol and _signature_of(symbol)
        self.kernel = self.signature and _name_in(self.signature)
        self.job = _job_behind(seen.frames, background.jobs)
        limit = said.available if said.kind == "shared_memory" else None
        self.gpus = _culprits(background.gpus, _gpus_in(seen.nearby.splitlines()), limit)
        self.devices = [gpu.device for gpu in self.gpus if gpu.device]
        self.origin = origin_of(seen)
        self.topic = "no_opt_in" if self.origin in ("cuda", None) and _lacks_opt_in(seen, self.gpus) else said.topic
        if self.origin == "cuda" and self.gpus and all(gpu.device and gpu.device.is_amd for gpu in self.gpus):
            self.origin = "hip"  # torch and llama.cpp say "CUDA error" on AMD GPUs too
        self.abilities = abilities_of(self.origin or "")

    @property
    def vendor(self) -> Vendor:
        if self.devices:
            return "amd" if all(device.is_amd for device in self.devices) else "nvidia"
        # TileLang compares with the limit itself only for HIP. On NVIDIA it lets the driver refuse.
        is_hips_check = self.origin == "tilelang" and self.topic == "other" and self.seen.said.available == 65536
        return "amd" if self.origin == "hip" or self.topic == "lds" or is_hips_check else "nvidia"


def _lacks_opt_in(seen: Sighting, culprits: list[NamedGpu]) -> bool:
    """Tells whether a launch was held to 48 KiB on a GPU that has room for it."""
    said = seen.said
    if said.topic == "other" and said.available == WITHOUT_OPT_IN and "static" not in seen.message.lower():
        need = said.required
    elif said.topic == "invalid_argument" and "max_dynamic" not in seen.nearby:
        asked = _DYNAMIC_SIZE.search(seen.nearby)
        need = int(asked[1]) if asked else None
    else:
        return False
    limits = [gpu.device.shared_memory if gpu.device else 0 for gpu in culprits]
    return bool(need and limits and WITHOUT_OPT_IN < need <= min(limits))


def is_case(failure: Failure, case: Case) -> bool:
    """Tells whether a failure is this known case. A figure is no evidence, since many kernels need the same bytes."""
    signs, seen = case.signs, failure.seen
    language = "triton" if failure.abilities.compiles_with_triton else failure.origin
    if seen.outcome == "skipped" or language not in (None, case.kind):
        return False
    is_of_kind = seen.said.kind in signs.kinds
    if is_of_kind and case.reported and case.reported.error and case.reported.error.lower() in seen.excerpt.lower():
        return True
    is_kernel = any(fnmatchcase((failure.kernel or "").lower(), name.lower()) for name in signs.kernels)
    is_library = bool(seen.caller.folders & set(signs.libraries))
    archs = [device.arch for device in failure.devices]
    around = " ".join([seen.nearby, failure.kernel or "", *(frame.path for frame in seen.frames), *archs]).lower()
    has_word = not signs.words or any(word in around for word in signs.words)
    return has_word and (failure.topic in signs.errors or (is_of_kind and (is_kernel or is_library)))


def option_for(device: Device) -> str:
    """Returns a name that `--device` takes, and if possible one that needs no quotes."""
    short = device.name.lower().replace(" ", "")
    return short if _lookup(short) else device.name


def _gpus_in(lines: Iterable[str]) -> list[NamedGpu]:
    names: dict[tuple[str, _Source], bool] = {}
    for line in (line[:1000] for line in lines):
        is_labelled = bool(_LABEL.search(line))
        branded = [name for name in _BRANDED.findall(line) if _MODEL.search(name)]
        names |= {(name, "product"): is_labelled for name in branded}
        if not branded:
            names |= {(name, "product" if is_labelled else "passing"): False for name in _BARE.findall(line)}
        # A line with several architectures lists what a build supports.
        found = set(map(_architecture_of, _ARCH.finditer(line)))
        if len(found) == 1 and not _REQUIREMENT.search(line):
            names[found.pop(), "architecture"] = False
    gpus = []
    for name, source in sorted(names, key=lambda key: key[1] == "passing")[:_MOST_NAMES]:
        known_as, device = _resolved(name)
        if device or names[name, source]:
            gpus.append(NamedGpu(known_as, device, source))
    return gpus


def _culprits(in_log: Sequence[NamedGpu], near_error: Sequence[NamedGpu], limit: int | None) -> list[NamedGpu]:
    """Returns the different GPUs that the error may have happened on. `limit` is the shared memory that it gives."""
    is_telling = limit != WITHOUT_OPT_IN and any(device.shared_memory == limit for device in architectures())

    def possible(gpus: Sequence[NamedGpu], source: _Source) -> list[NamedGpu]:
        fitting: dict[str, NamedGpu] = {}
        for gpu in (gpu for gpu in gpus if gpu.source == source):
            if not (is_telling and gpu.device) or gpu.device.shared_memory == limit:
                fitting.setdefault(gpu.device.name if gpu.device else gpu.name, gpu)
        return list(fitting.values())

    products = possible(near_error, "product") or possible(in_log, "product")
    compiled_for = possible(near_error, "architecture")
    targets = compiled_for or possible(in_log, "architecture")
    if len(products) == len(targets) == 1 and products[0].device is None:
        return [NamedGpu(products[0].name, targets[0].device, "product")]
    archs = {gpu.device.arch for gpu in compiled_for if gpu.device}
    agreeing = [gpu for gpu in products if gpu.device and gpu.device.arch in archs]
    likeliest = products if len(products) == 1 and is_telling else compiled_for
    if found := agreeing or likeliest or products or targets:
        return found
    return possible([*near_error, *in_log], "passing") if is_telling else []


def _architecture_of(found: re.Match[str]) -> str:
    if found["name"]:
        return re.sub(r"^sm_?", "sm_", found["name"].lower())
    return f"sm_{found['number'] or found['major'] + found['minor']}"


@functools.lru_cache(maxsize=256)
def _resolved(name: str) -> tuple[str, Device | None]:
    """Drops words from the end until the catalogue knows the rest. "H20-3e" is an H20, and keeps its suffix."""
    name = name if name.startswith("sm_") else name.replace("_", " ")
    for end in reversed([found.end() for found in re.finditer(r"[^ -]+", name)]):
        device = _MODEL.search(name[:end]) and _lookup(name[:end])
        if device:
            return name[:end] + name[end:].split(" ")[0], device
    return name, None


def _lookup(name: str) -> Device | None:
    with contextlib.suppress(UnknownDeviceError):
        return find_device(name)
    return None


def _jobs_in(lines: Sequence[str]) -> Iterator[Job]:
    for number, line in enumerate(lines):
        typed = len(line) < 4000 and _COMMAND.match(line)
        if typed and not _CHORE.search(line):
            command = typed["command"]
            for more in lines[number + 1 : number + 60]:
                if not command.endswith("\\"):
                    break
                command = f"{command[:-1]} {more.strip()}"
            if words := _words(command):
                yield Job(words, True)
        elif "most recent call last" in line[:200]:
            job = _started(frames_in(lines[number + 1 : number + 14]))
            if job:
                yield job


def _job_behind(frames: Sequence[Frame], jobs: Sequence[Job]) -> Job | None:
    """A worker's traceback lacks the script, which its parent's then has."""
    script = _started(frames) or next((job for job in jobs if not job.is_whole), None)
    typed = [job for job in reversed(jobs) if job.is_whole]
    wanted = _scripts(script) if script else set()
    # A log may hold several commands, and one that ran another script is not the one that failed.
    same = (job for job in typed if wanted & _scripts(job))
    possible = (job for job in typed if not (wanted and _scripts(job)))
    return next(itertools.chain(same, possible), script)


def _scripts(job: Job) -> set[str]:
    return {PurePosixPath(word).name for word in job.words if word.endswith(".py")}


def _words(command: str) -> tuple[str, ...]:
    """Returns nothing for a command that would mean something else once it is quoted."""
    try:
        words = list(itertools.takewhile(lambda word: not _END.match(word), shlex.split(command)))
    except ValueError:
        return ()
    if not command.isprintable() or any(re.search(r"[$`*;]|^~|=~|\.\.\.$", word) for word in words):
        return ()
    if "shmemdoctor" in words and "--" in words:
        del words[words.index("shmemdoctor") : words.index("--") + 1]
    return ("env", *words) if words and "=" in words[0] else tuple(words)


def _started(frames: Sequence[Frame]) -> Job | None:
    first = next((frame for frame in frames if "runpy" not in frame.path), None)
    is_script = first and first.function == "<module>" and not first.path.startswith("<") and not first.is_notebooks
    if not (first and is_script and first.path.isprintable()):
        return None
    if module := _INSTALLED.fullmatch(first.posix):
        is_main = "runpy" in frames[0].path
        return Job(("python", "-m", module[1].replace("/", "."), ARGUMENTS), False) if is_main else None
    if not first.path.endswith(".py"):
        return Job((PurePosixPath(first.posix).name, ARGUMENTS), False)
    return Job(("python", f"./{first.path}" if first.path.startswith("-") else first.path), False)


def _signature_of(symbol: str) -> str:
    """Gives a C++ symbol the name that its author wrote."""
    if not symbol.startswith("_Z") or not symbol.isascii():
        return symbol
    from shmemdoctor.cuda.binaries import demangled  # few logs have a C++ name

    # A symbol that was cut short, or is too long for the library, still has its name before its template arguments.
    heads = [symbol[: found.start()] for found in re.finditer("[IEP]", symbol)][:_NAME_ENDS_TRIED]
    attempts = [f"{head}E" for head in heads] if symbol.startswith("_ZN") else heads
    # Each reference to an earlier type can double the text, and the library sets no bound.
    if len(re.findall(r"[ST][\dA-Z]{0,2}_", symbol)) <= _MOST_REFERENCES:
        attempts.insert(0, symbol)
    for attempt in attempts:
        plain = demangled(attempt)
        if plain != attempt:
            return plain
    return symbol


def _name_in(signature: str) -> str:
    """Leaves out the return type, the template arguments and the parameters."""
    text, count = re.sub(r"\(anonymous namespace\)::|\[abi:[^\]]*\]", "", signature), 1
    while count:
        text, count = re.subn(r"<[^<>]*>|\([^()]*\)(?: const)?", "", text)
    return text.split()[-1] if text.strip() else signature
