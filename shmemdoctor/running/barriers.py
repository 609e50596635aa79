"""Finds the program in a command that would not pass healing on to the job, and writes the command that does.

    sudo docker run image python train.py
    sudo docker run -e SHMEMDOCTOR_HEAL=1 image python train.py

The innermost such program gets the variable, so those around it no longer matter.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from shmemdoctor.system.command_lines import ASSIGNMENT, ShellText, after_options, with_commands_changed, without_option
from shmemdoctor.system.startup.sitecustomize import FOLDER, HEAL

SWITCH = f"{HEAL}=1"
Words = list[str]
_IS_SERVED = re.compile(rf'{HEAL}[="]|\bshmemdoctor(?:\.exe)? run\b')
_HAS_HOOK = "import sys; print(any(hasattr(finder, 'is_shmemdoctors') for finder in sys.meta_path))"
_IN_ITS_SHELL = f"export {SWITCH} in its shell"


class Barrier(NamedTuple):
    target: str
    reason: str
    way: Words | str
    """This is the command that heals, or what to do where no flag can bring the variable in."""


def barrier_in(words: Words) -> Barrier | None:
    name = _name_of(words[0]) if words else ""
    return next((find(name, words) for pattern, find in _PROGRAMS.items() if re.fullmatch(pattern, name)), None)


def _name_of(program: str) -> str:
    return PureWindowsPath(program).name.removesuffix(".exe")


def _own(words: Words, target: str, reason: str, way: Words | str) -> Barrier | None:
    return None if _IS_SERVED.search(" ".join(words)) else Barrier(target, reason, way)


def _closed(name: str, words: Words, way: Words | str) -> Barrier | None:
    return _own(words, "the job", f"{name} does not pass on this environment", way)


def _without_files(name: str, words: Words, way: Words, place: str = "container") -> Barrier | None:
    target = f"a {place} that neither has shmemdoctor nor sees {Path(FOLDER).parents[1]}"
    return _own(words, target, f"{name} passes on at most the variables", way)


def _with(words: Words, index: int, *added: str) -> Words:
    return [*words[:index], *added, *words[index:]]


def _behind(words: Words, start: int) -> Barrier | None:
    """Looks at the command that starts at this word."""
    while start < len(words) and ASSIGNMENT.match(words[start]):
        start += 1
    found = barrier_in(words[start:])
    return found._replace(way=[*words[:start], *found.way]) if found and isinstance(found.way, list) else found


def _in_text(before: Words, text: str, after: Words) -> Barrier | None:
    """Looks at each command of a shell's line."""
    found: list[Barrier] = []

    def change(words: Words) -> Words:
        barrier = _behind(words, 0)
        found.extend([barrier] if barrier else [])
        return barrier.way if barrier and isinstance(barrier.way, list) else words

    changed = with_commands_changed(text, change)
    if not found or isinstance(found[0].way, str):
        return next(iter(found), None)
    way = [*before, ShellText(changed), *after] if changed else f"set {SWITCH} where the job starts"
    return found[0]._replace(way=way)


def _wrapper(short: str = "", long: str = "", operands: int = 0) -> Callable[[str, Words], Barrier | None]:
    """Describes a program that passes all on, by its options that take a value and the operands before the command."""
    return lambda _, words: _behind(words, after_options(words, short, long) + operands)


def _with_flag(verbs: str, *flag: str) -> Callable[[str, Words], Barrier | None]:
    """Describes a program that passes on only what a flag after its verb names."""
    return lambda name, words: (
        _closed(name, words, _with(words, 2, *flag)) if re.fullmatch(verbs, "".join(words[1:2])) else None
    )


def _runner(_: str, words: Words) -> Barrier | None:
    long = "name|prefix|cwd|python|with|extra|group|project|directory|env-file|environment"
    return _behind(words, after_options(words, "npe", long, start=2)) if words[1:2] == ["run"] else None


def _shell(_: str, words: Words) -> Barrier | None:
    at = after_options(words, "oO")
    has_text = at < len(words) and any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words[1:at])
    return _in_text(words[:at], words[at], words[at + 1 :]) if has_text else None


def _env(name: str, words: Words) -> Barrier | None:
    at = after_options(words, "uCS", "unset|chdir|split-string")
    if found := _behind(words, at):
        return found
    if any(re.fullmatch(r"-|-[0v]*i.*|--ignore-environment", word) for word in words[1:at]):
        return _closed(f"{name} -i", words, _with(words, at, SWITCH))
    start = next((index for index in range(at, len(words)) if "=" not in words[index]), len(words))
    drops_path = any(re.fullmatch(r"(-u|--unset=)?PYTHONPATH(=.*)?", word) for word in words[1:start])
    if drops_path and start < len(words) and _lacks_package(words[start]):
        return Barrier(words[start], "PYTHONPATH is replaced", _with(words, at, SWITCH))
    return None


def _sudo(name: str, words: Words) -> Barrier | None:
    at = after_options(words, "CDgpRrTtUu", "user|group|chdir|chroot|prompt|role|type|close-from|command-timeout")
    takes_variables = name == "sudo" and words[at - 1] != "--"
    way = _with(words, at, *([SWITCH] if takes_variables else ["env", SWITCH]))
    if any(re.fullmatch(r"-[HnSb]*E.*|--preserve-env", word) for word in words[1:at]):
        return _behind(words, at) or _own(words, "a Python that lacks shmemdoctor", "sudo drops PYTHONPATH", way)
    return _behind(words, at) or _closed(name, words, way if at < len(words) else _IN_ITS_SHELL)


def _su(name: str, words: Words) -> Barrier | None:
    others, text = without_option(words, "-c")
    if text and (found := _in_text([*others, "-c"], text, [])):
        return found
    way = [*others, "-c", f"export {SWITCH}; {text}"] if text else _IN_ITS_SHELL
    return _closed(f"{name} --login", words, way) if {"-", "-l", "--login"} & set(others) else None


def _ssh(name: str, words: Words) -> Barrier | None:
    valued = "BbcDEeFIiJLlmOoPpQRSWw" if name == "ssh" else "wxlfRtu"
    at = after_options(words, valued, start=after_options(words, valued) + (name == "ssh"))  # both sides of the host
    way = [*words[:at], f"export {SWITCH};", *map(ShellText, words[at:])] if at < len(words) else _IN_ITS_SHELL
    # The other host's shell gets the words joined, and there may be several commands in them.
    return _in_text(words[:at], " ".join(words[at:]), []) or _closed(name, words, way)


def _wsl(name: str, words: Words) -> Barrier | None:
    at = after_options(words, "du", "distribution|distribution-id|user|cd|shell-type")
    way = _with(words, at, "env", SWITCH) if at < len(words) else _IN_ITS_SHELL
    return _behind(words, at) or _closed(name, words, way)


def _docker(name: str, words: Words) -> Barrier | None:
    long = "host|context|config|log-level|tls(?:cacert|cert|key)|(?:run)?root|url|connection|namespace|address|runtime"
    long += "|storage-driver|cgroup-manager|file|profile|project-name|project-directory|env-file|ansi|progress|parallel"
    at = after_options(words, "Hclnafp", long)
    if words[at : at + 1] in (["container"], ["compose"]):
        at = after_options(words, "fp", long, start=at + 1)
    verb = "".join(words[at : at + 1])
    is_compose = "compose" in name or "compose" in words[:at]
    if is_compose and verb in ("up", "create", "start", "restart"):
        return _closed(name, words, f"add {SWITCH} to the service's `environment` in the compose file")
    if verb in ("start", "restart"):
        return _closed(name, words, f"create the container again with -e {SWITCH}")
    if verb not in ("run", "create", "exec"):
        return None
    way = _with(words, at + 1, "-e", SWITCH)
    return _without_files(name, words, way) if "--env-host" in words else _closed(name, words, way)


def _apptainer(name: str, words: Words) -> Barrier | None:
    at = after_options(words, "c", "config")
    at += words[at : at + 1] == ["instance"]
    if words[at : at + 1] not in (["exec"], ["run"], ["shell"], ["start"]):
        return None
    way = _with(words, at + 1, "--env", SWITCH)
    options = words[: after_options(words, "BHoSW", "bind|home|overlay|env|env-file|mount|pwd|cwd|workdir", at + 1)]
    if any(re.fullmatch(r"-[a-z]*[eC][a-zA-Z]*|--(cleanenv|containall|compat)", word) for word in options):
        return _closed(name, words, way)
    return _without_files(name, words, way)


def _kubectl(name: str, words: Words) -> Barrier | None:
    at = after_options(words, "ns", "namespace|context|kubeconfig|cluster|user|server|token|as|kube-context")
    verb = "".join(words[at : at + 1])
    if verb == "exec" and "--" in words:
        start = words.index("--") + 1
        return _behind(words, start) or _closed(name, words, _with(words, start, "env", SWITCH))
    if verb == "run":
        return _closed(name, words, _with(words, at + 1, f"--env={SWITCH}"))
    starts_pods = verb in ("apply", "create", "replace", "install", "upgrade")
    return _closed(name, words, f'add {{name: {HEAL}, value: "1"}} to the container\'s `env`') if starts_pods else None


def _slurm(name: str, words: Words) -> Barrier | None:
    switches = "contiguous|exact|exclusive|hold|label|multi-prog|nice|no-[\\w-]+|overcommit|overlap|oversubscribe"
    switches += "|parsable|preserve-env|pty|quiet|requeue|spread-job|test-only|unbuffered|verbose|kill-on-bad-exit|x11"
    switches += "|get-user-env|(?:no-)?container-(?:mount-home|remap-root|writable|readonly|entrypoint)"
    switches += "|wait" if name == "sbatch" else ""
    valued = "AaBbCcDdeFGiJLMmNnopqrSTtwx" + ("" if name == "sbatch" else "W")
    at = after_options(words, valued, f"(?!(?:{switches})$)[\\w-]+")
    if name != "sbatch" and (found := _behind(words, at)):
        return found
    others, wrapped = without_option(words[:at], "--wrap")
    if wrapped and (found := _in_text([*others, "--wrap"], wrapped, [])):
        return found
    script = _text_of(words[at]) if name == "sbatch" and at < len(words) else ""
    if name == "salloc" or _IS_SERVED.search(script):
        return None
    options, given = without_option([*others, "--wrap", ShellText(wrapped)] if wrapped else others, "--export")
    exported = given or _export_by_default(name, script)
    kept = [] if exported.upper() in ("NONE", "NIL") else [exported]
    way = [options[0], f"--export={','.join([*kept, SWITCH])}", *options[1:], *words[at:]]
    if "ALL" not in exported.upper().split(","):
        return _closed(f"{name} with --export={exported}", words, way)
    if any(word.startswith("--container") for word in options):
        return _without_files(name, words, way)
    return _without_files(name, words, way, "node") if name == "sbatch" else None  # srun's job prints here


def _text_of(path: str) -> str:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)  # a pipe can be read only once
    return Path(path).read_text(errors="replace") if is_readable else ""


def _export_by_default(name: str, script: str) -> str:
    if name == "srun":
        return os.environ.get("SRUN_EXPORT_ENV") or os.environ.get("SLURM_EXPORT_ENV") or "ALL"
    head = re.split(r"(?m)^[ \t]*[^#\s]", script)[0]  # sbatch reads no directive after the first command
    directives = re.findall(r"""(?m)^#SBATCH[^#\n]*?\s--export[= ]+['"]?([^\s'"]+)""", head)
    return os.environ.get("SBATCH_EXPORT") or ["ALL", *directives][-1]


def _qsub(name: str, words: Words) -> Barrier | None:
    others, listed = without_option(words, "-v")
    return _without_files(name, words, _with(others, 1, "-v", f"{listed},{SWITCH}" if listed else SWITCH), "node")


def _mpirun(name: str, words: Words) -> Barrier | None:
    """Each MPI has other options, so its command is taken to start at the first Python or container."""
    starts = (at for at, word in enumerate(words) if re.fullmatch(_STARTS_RANK, os.path.basename(word)))
    if found := _behind(words, next(starts, len(words))):
        return found
    if not any(re.fullmatch(r"-H|--?(host|hostfile|machinefile)(=.*)?", word) for word in words):
        return None
    reason = f"its {name} passes on only the variables that -x names"
    return _own(words, "Open MPI's ranks on other hosts", reason, _with(words, 1, "-x", SWITCH))


def _systemd_run(name: str, words: Words) -> Barrier | None:
    return None if "--scope" in words else _closed(name, words, _with(words, 1, f"--setenv={SWITCH}"))


def _ray(name: str, words: Words) -> Barrier | None:
    way: Words | str = f'add {HEAL}: "1" to the `env_vars` of the job\'s runtime environment'
    if words[1:3] != ["job", "submit"]:
        return _closed(name, words, way) if words[1:2] in (["submit"], ["exec"]) else None
    end = words.index("--") if "--" in words else len(words)
    options, given = without_option(words[:end], "--runtime-env-json")
    if not without_option(options, "--runtime-env")[1]:  # Ray takes a file or JSON, and not both
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            runtime = json.loads(given or "{}")
            runtime["env_vars"] = {**(runtime.get("env_vars") or {}), HEAL: "1"}
            way = [*_with(options, 3, "--runtime-env-json", json.dumps(runtime)), *words[end:]]
    return _closed("ray job submit", words, way)


def _python(_: str, words: Words) -> Barrier | None:
    letters = ""
    for word in words[1 : after_options(words, "WX")]:
        letters += re.sub(r"^--.*|^[^-].*|(?<=[WXcm]).*", "", word)
        if letters.endswith(("c", "m")):  # the rest is the program's
            break
    if "S" in letters:
        return Barrier(words[0], "-S leaves out Python's start-up hooks", "leave out -S, or call `shmemdoctor.heal()`")
    is_embedded = any(Path(shutil.which(words[0]) or words[0]).parent.glob("python*._pth"))
    if (is_embedded or "I" in letters or "E" in letters) and _lacks_package(words[0]):
        return Barrier(words[0], "it ignores PYTHONPATH", "start it in the same way again")
    return None


def _lacks_package(program: str) -> bool:
    """Asks a Python whether it loads the start-up hook without PYTHONPATH. No other program is started."""
    if not re.fullmatch(_PYTHON, _name_of(program)):
        return False
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = [shutil.which(program) or program, "-E", "-c", _HAS_HOOK]
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
        return answer.rstrip().endswith(b"False")
    return False


_PYTHON = r"python[\d.]*t?"
_STARTS_RANK = f"{_PYTHON}|apptainer|singularity|docker|podman|enroot"
_PROGRAMS: dict[str, Callable[[str, Words], Barrier | None]] = {
    "nohup|setsid|command|exec|winpty|if|then|else|do|!|{": _wrapper(),
    "time": _wrapper("fo", "format|output"),
    "nice|ionice": _wrapper("nc", "adjustment|class|classdata"),
    "stdbuf": _wrapper("ioe", "input|output|error"),
    "numactl": _wrapper("CNimp", "physcpubind|cpunodebind|interleave|membind|preferred"),
    "timeout": _wrapper("sk", "signal|kill-after", operands=1),
    "taskset|chrt|flock": _wrapper("wE", "timeout|wait", operands=1),
    "uv|conda|mamba|micromamba|poetry|pixi|pdm": _runner,
    "(?:ba|da|z|k)?sh": _shell,
    "env": _env,
    "sudo|doas": _sudo,
    "su|runuser": _su,
    "ssh|pdsh": _ssh,
    "wsl": _wsl,
    "(?:docker|podman)(?:-compose)?|nerdctl|nvidia-docker|finch": _docker,
    "apptainer|singularity": _apptainer,
    "enroot": _with_flag("start|exec", "--env", SWITCH),
    "kubectl|oc|helm": _kubectl,
    "sbatch|srun|salloc": _slurm,
    "qsub": _qsub,
    "mpirun|mpiexec": _mpirun,
    "systemd-run": _systemd_run,
    "sky": _with_flag("launch|exec", "--env", SWITCH),
    "ray": _ray,
    _PYTHON: _python,
}
