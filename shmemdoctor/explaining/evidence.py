"""Gathers what a log says about the whole run. That stands at its start or its end, often far from the error.

Finds the GPU that an error happened on, among those that the log names.

Finds the command that was run, from a shell's prompt or from the outermost frame of a traceback.

Tells what made the kernel, which decides the remedy.

Tells whether the program went on after an error. Without evidence that it did, the error is fatal.

Finds the kernel that an error names, and gives a C++ symbol the name that its author wrote.
"""

import contextlib
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from shmemdoctor.devices import architectures, find_device
from shmemdoctor.errors import UnknownDeviceError
from shmemdoctor.explaining.lines import Line, clean_lines
from shmemdoctor.explaining.statements import Scene
from shmemdoctor.explaining.tracebacks import Frame, frames_in
from shmemdoctor.model import Device
from shmemdoctor.model.device import WITHOUT_OPT_IN
from shmemdoctor.model.finding import Origin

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


@dataclass(frozen=True)
class Gpu:
    name: str
    """This is how the log writes it."""
    device: Device | None
    source: Literal["product", "architecture", "passing"]
    """A name without a maker or a label may be said in passing, as in "tuned for H100"."""


def option_for(device: Device) -> str:
    """Returns a name that `--device` takes, and if possible one that needs no quotes."""
    short = device.name.lower().replace(" ", "")
    return short if _lookup(short) else device.name


def named_in(lines: Iterable[str]) -> list[Gpu]:
    names: dict[tuple[str, Literal["product", "architecture", "passing"]], bool] = {}
    for line in (line[:1000] for line in lines):
        is_labelled = bool(_LABEL.search(line))
        branded = [name for name in _BRANDED.findall(line) if _MODEL.search(name)]
        names |= {(name, "product"): is_labelled for name in branded}
        if not branded:
            names |= {(name, "product" if is_labelled else "passing"): False for name in _BARE.findall(line)}
        # A line with several architectures lists what a build supports.
        if len(found := set(_architectures_in(line))) == 1 and not _REQUIREMENT.search(line):
            names[found.pop(), "architecture"] = False
    gpus = []
    for name, source in sorted(names, key=lambda key: key[1] == "passing")[:_MOST_NAMES]:
        known_as, device = _resolved(name)
        if device or names[name, source]:
            gpus.append(Gpu(known_as, device, source))
    return gpus


def culprits(in_log: Sequence[Gpu], near_error: Sequence[Gpu], limit: int | None) -> list[Gpu]:
    """Returns the different GPUs that the error may have happened on. `limit` is the shared memory that it gives."""
    is_telling = limit != WITHOUT_OPT_IN and any(device.shared_memory == limit for device in architectures())

    def possible(gpus: Sequence[Gpu], source: str) -> list[Gpu]:
        fitting: dict[str, Gpu] = {}
        for gpu in (gpu for gpu in gpus if gpu.source == source):
            if not (is_telling and gpu.device) or gpu.device.shared_memory == limit:
                fitting.setdefault(gpu.device.name if gpu.device else gpu.name, gpu)
        return list(fitting.values())

    products = possible(near_error, "product") or possible(in_log, "product")
    compiled_for = possible(near_error, "architecture")
    targets = compiled_for or possible(in_log, "architecture")
    if len(products) == len(targets) == 1 and products[0].device is None:
        return [Gpu(products[0].name, targets[0].device, "product")]
    archs = {gpu.device.arch for gpu in compiled_for if gpu.device}
    agreeing = [gpu for gpu in products if gpu.device and gpu.device.arch in archs]
    if found := agreeing or (products if len(products) == 1 and is_telling else compiled_for) or products or targets:
        return found
    return possible([*near_error, *in_log], "passing") if is_telling else []


def _architectures_in(line: str) -> Iterator[str]:
    for found in _ARCH.finditer(line):
        if found["name"]:
            yield re.sub(r"^sm_?", "sm_", found["name"].lower())
        else:
            yield f"sm_{found['number'] or found['major'] + found['minor']}"


@functools.lru_cache(maxsize=256)
def _resolved(name: str) -> tuple[str, Device | None]:
    """Drops words from the end until the catalogue knows the rest. "H20-3e" is an H20, and keeps its suffix."""
    name = name if name.startswith("sm_") else name.replace("_", " ")
    for end in reversed([found.end() for found in re.finditer(r"[^ -]+", name)]):
        if _MODEL.search(name[:end]) and (device := _lookup(name[:end])):
            return name[:end] + name[end:].split(" ")[0], device
    return name, None


def _lookup(name: str) -> Device | None:
    with contextlib.suppress(UnknownDeviceError):
        return find_device(name)
    return None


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


@dataclass(frozen=True)
class Job:
    words: tuple[str, ...]
    is_whole: bool
    """A traceback shows the script, but neither its arguments nor its launcher."""


def jobs_in(lines: Sequence[str]) -> Iterator[Job]:
    for number, line in enumerate(lines):
        if len(line) < 4000 and (found := _COMMAND.match(line)) and not _CHORE.search(line):
            command = found["command"]
            for more in lines[number + 1 : number + 60]:
                if not command.endswith("\\"):
                    break
                command = f"{command[:-1]} {more.strip()}"
            if words := _words(command):
                yield Job(words, True)
        elif "most recent call last" in line[:200] and (job := _started(frames_in(lines[number + 1 : number + 14]))):
            yield job


def job_behind(frames: Sequence[Frame], jobs: Sequence[Job]) -> Job | None:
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
    if first is None or first.function != "<module>" or first.path.startswith("<") or first.is_notebooks:
        return None
    if not first.path.isprintable():
        return None
    if module := _INSTALLED.fullmatch(first.posix):
        is_main = "runpy" in frames[0].path
        return Job(("python", "-m", module[1].replace("/", "."), ARGUMENTS), False) if is_main else None
    if not first.path.endswith(".py"):
        return Job((PurePosixPath(first.posix).name, ARGUMENTS), False)
    return Job(("python", f"./{first.path}" if first.path.startswith("-") else first.path), False)


_HEAD, _TAIL = 1 << 17, 1 << 17


class Background:
    """It keeps both ends of a stream, and reads them only when it is asked, after the stream has ended."""

    def __init__(self) -> None:
        self._head = self._tail = b""

    def watching(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            room = _HEAD - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-_TAIL:] if len(chunk) - room < _TAIL else chunk[-_TAIL:]
            yield chunk

    @functools.cached_property
    def _lines(self) -> list[str]:
        return [line.text for line in clean_lines(self._head + self._tail)]

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        return named_in(self._lines)

    @functools.cached_property
    def jobs(self) -> list[Job]:
        return list(jobs_in(self._lines))

    @functools.cached_property
    def healing_failed(self) -> bool:
        return any("was not healed" in line for line in self._lines)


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
    "tilelang": r"tilelang|set the allowed dynamic shared memory|set max dynamic shared memory size to",
    "cute": r"cute ?dsl|\bDSL\w*Error|CompilerDiagnosticError|launch shared memory exceeds|"
    r"Compatible SM archs|smem size in",
    "jax": r"(?:xla|jax)RuntimeError|\bjax\b|pallas|mosaic|RESOURCE_EXHAUSTED|\bxla\b|(?-i:INTERNAL: )",
    "triton": r"\b(?:lib)?triton(?:gpu)?\b|\bttg?\.\w|PassManager::run|OutOfResources\b(?<!LaunchOutOfResources)",
    "hip": r"\bhip(?:cc|Error|_error|\b)|\brocm|\bgfx\d|\blds\b|\bamdgpu",
    "cuda": r"cuda|nvcc|nvrtc|ptxas|nvlink|\.cuh?\b|cutlass|numba|cupy|tensorrt|\bsm_?\d\d",
}
_TRITONS_TOPICS = ("triton", "inductor", "tensor_memory", "threads", "global_scratch", "grid")
_BUILT_ON_TRITON: tuple[Origin, ...] = ("helion", "inductor")


def origin_of(scene: Scene) -> Origin | None:
    topic = scene.statement.topic
    if scene.statement.kind == "unrelated":
        return None
    if origin := _by_frames(scene):
        return origin
    own = scene.own[0].prefix + scene.message
    if topic in _TRITONS_TOPICS:
        # With a traceback, the lines above are frames, and those further out say nothing of this kernel.
        above = "" if scene.frames else "\n".join(line.text[:400] for line in scene.before[-2:])
        found = _by_words(f"{above}\n{own}", _BUILT_ON_TRITON)
        return found or ("inductor" if topic == "inductor" else "triton")
    own_word = _by_words(own, tuple(_WORDS)) or ("hip" if topic == "lds" else None)
    if own_word and (own_word not in ("cuda", "hip") or scene.frames):
        return own_word
    # A list of packages or a start-up message may name any compiler, so only the words of errors count.
    errors = "\n".join(
        re.findall(r"(?im)^.{0,400}?(?:error|fail|compatible|repro|\.so\b|\.py\b|\.cuh?\b|\.jl\b).*", scene.nearby)
    )
    is_extension = scene.frames and scene.statement.kind != "compiler_crash"
    if scene.frames:
        errors = scene.frames[-1].posix
    nearby_word = _by_words(errors, tuple(_WORDS))
    if nearby_word in (None, "cuda", "hip"):
        is_cudas = is_extension or scene.statement.kind in ("launch_resources", "address_space") or topic == "static"
        return own_word or nearby_word or ("cuda" if is_cudas else None)
    return nearby_word


def _by_frames(scene: Scene) -> Origin | None:
    """The innermost frames decide, since a compiled graph may call a kernel of any kind."""
    outside = [frame for frame in scene.frames if not frame.is_tritons and frame.path != "<string>"]
    is_triton = any(frame.is_tritons for frame in scene.frames[-4:])
    for frame in reversed(outside):
        if origin := next((name for name, path in _FOLDERS.items() if re.search(path, frame.posix)), None):
            return origin
        if not frame.is_machinery:
            break
    return "triton" if is_triton else None


def _by_words(text: str, among: tuple[Origin, ...]) -> Origin | None:
    return next((name for name in among if re.search(_WORDS[name], text, re.IGNORECASE)), None)


Outcome = Literal["fatal", "skipped", "fell_back", "healed", "went_on"]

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
_HEALED_BELOW = re.compile(r"\s*healed(?: as remembered)?: ")  # as version 0.1 has printed it
_HEALING = re.compile(r"shmemdoctor: (\w+) at ")
_TEST_EXCUSED = re.compile(r"\b(?:SKIPPED|XFAIL)\b")
_TUNERS_LOGGER = re.compile(r"select_algorithm\.py|autotune\w*\.py|coordinate_descent")
_TUNING_ENDED = re.compile(r"AUTOTUNE \w+\(|best config selected|Autotuning complete|Best config")
_PROGRESS = re.compile(
    r"\b(?:step|epoch|iter\w*)\W{1,3}\d|\bloss\W{1,4}\d|\d ?(?:it/s|s/it|tokens?/s|toks/s)|startup complete|200 OK|"
    r"\b(?:ready|finished|completed|succeeded|successfully)\b",
    re.IGNORECASE,
)
_ENDING = re.compile(
    r"most recent call|Aborted|core dumped|\b(?:Killed|exit(?:ed|ing|code)?|shut(?:ting )?down|died|terminat\w+)\b",
    re.IGNORECASE,
)
_OUTERMOST = ("<module>", "_bootstrap", "_bootstrap_inner", "_run_module_as_main")


def outcome_of(scene: Scene) -> Outcome:
    line, after = scene.own[0], [line for line in scene.after if line.text.strip()]
    if (after and _HEALED_BELOW.match(after[0].text)) or _ends_healed(scene):
        return "healed"
    if any("autotune_process" in frame.path for frame in scene.frames) and _SKIPPED.search(_squeezed(scene.later)):
        return "skipped"  # Inductor prints a candidate's traceback, and only afterwards that it ignores it
    # Another error's lines may lie next to this one's, so a neighbour counts only if it is of the same message.
    above = [one for one in scene.before[-1:] if one.text.endswith(":")]
    below = list(itertools.takewhile(lambda one: not _ENDING.search(one.text[:600]), after[:2]))
    if len(scene.after) <= 2 < len(scene.later):
        below = [one for one in below if not one.text.endswith(":")]
    words = _squeezed([*_introduction(scene), *above, *scene.own, *below])
    if _SKIPPED.search(words) or (line.level == "W" and _TUNERS_LOGGER.search(line.prefix)):
        return "skipped"
    if _FELL_BACK.search(words) or any("WON'T CONVERT" in one.text for one in scene.heading):
        return "fell_back"
    if _TEST_EXCUSED.search(scene.message):
        return "went_on"
    later = "\n".join(one.text[:600] for one in scene.later)
    if not scene.frames and _comes_first(_TUNING_ENDED, later):
        return "skipped"
    # Progress alone may be another process's, or the next request's. After a mere warning, it is evidence.
    return "went_on" if line.level == "W" and _comes_first(_PROGRESS, later) else "fatal"


def _ends_healed(scene: Scene) -> bool:
    """Other ranks print too while a kernel is being healed, so the line that tells of its end may come much later."""
    start = _HEALING.search(scene.own[0].text)
    return bool(start and any(re.search(rf"shmemdoctor: healed {start[1]}\b", line.text) for line in scene.later))


def _comes_first(sign: re.Pattern[str], text: str) -> bool:
    """Tells whether the text has the sign before any line that tells of an end."""
    found = sign.search(text)
    return found is not None and not _ENDING.search(text[: found.end()] + text[found.end() :].partition("\n")[0])


def _introduction(scene: Scene) -> Sequence[Line]:
    """Returns the line with which a program announces a traceback that it has caught."""
    # A traceback starts where its error was caught. If it was not, the line above is about something else.
    if not scene.frames or scene.frames[0].function in _OUTERMOST:
        return []
    lines = scene.heading[-2:]
    return lines if re.search("fail|error|exception", _squeezed(lines)) else []


def _squeezed(lines: Sequence[Line]) -> str:
    return re.sub(r"[\s`*]", "", "".join(line.text[:4000] for line in lines)).lower()


Demangler = Callable[[str], str]
"""It returns a symbol that it cannot read unchanged."""

# A bare word counts only if it looks like an identifier, so that "kernel launch" names no kernel.
_IDENTIFIER = r"(?=[\w:]*(?:_|[a-z][A-Z]|::))[A-Za-z_]\w{0,200}(?:::\w{1,200}){0,9}"
_NAMINGS = (
    r"\b(_Z\w{3,4000})",
    r"\b(?:[Kk]ernel|(?<!rror in )[Ff]unction):? ['\"`]([^'\"`]{1,2000})['\"`]",
    r"\) in ['\"`]([^'\"`]{1,2000})['\"`]",
    rf"\b[Kk]ernel:? ({_IDENTIFIER})(?![\w=.(])",
    rf"(?:\) in|\d in function) ({_IDENTIFIER})(?![\w.])",
    rf"(?<![\w./])({_IDENTIFIER}) kernel\b",
    r"\bshmemdoctor: (\w{1,200}) at ",
)
_NAME_ENDS_TRIED, _MOST_REFERENCES = 16, 16


def kernel_named(scene: Scene) -> str | None:
    if scene.statement.kind not in ("shared_memory", "registers") or scene.statement.topic == "triton":
        return None
    return next((found[1] for naming in _NAMINGS if (found := re.search(naming, scene.message))), None)


def signature_of(symbol: str, demangle: Demangler) -> str:
    if not symbol.startswith("_Z") or not symbol.isascii():
        return symbol
    # A symbol that was cut short, or is too long for the library, still has its name before its template arguments.
    heads = [symbol[: found.start()] for found in re.finditer("[IEP]", symbol)][:_NAME_ENDS_TRIED]
    attempts = [head + "E" * head.startswith("_ZN") for head in heads]
    # Each reference to an earlier type can double the text, and the library sets no bound.
    if len(re.findall(r"[ST][\dA-Z]{0,2}_", symbol)) <= _MOST_REFERENCES:
        attempts.insert(0, symbol)
    return next((plain for attempt in attempts if (plain := demangle(attempt)) != attempt), symbol)


def name_in(signature: str) -> str:
    """Leaves out the return type, the template arguments and the parameters."""
    text, count = re.sub(r"\(anonymous namespace\)::|\[abi:[^\]]*\]", "", signature), 1
    while count:
        text, count = re.subn(r"<[^<>]*>|\([^()]*\)(?: const)?", "", text)
    return text.split()[-1] if text.strip() else signature


def template_numbers(signature: str) -> list[int]:
    return [int(number) for number in re.findall(r"[<,] ?(?:\([\w ]+\))?(\d{1,9})[ul]{0,3}(?=[,>])", signature)]
