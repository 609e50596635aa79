"""Finds the command that started a job, from a shell's prompt or from a traceback."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from shmemdoctor.explaining.tracebacks import Frame, frames_in
from shmemdoctor.store.redaction import Redaction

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
    """Holds the command that was run, from a shell's prompt or from the outermost frame of a traceback."""

    words: tuple[str, ...]
    is_whole: bool
    """A traceback shows the script, but neither its arguments nor its launcher."""


def jobs_in(lines: Sequence[str]) -> Iterator[Job]:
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
    return Redaction(hides_variables=False).words(["env", *words] if words and "=" in words[0] else words)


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
