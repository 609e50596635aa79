"""Tells from a log where the job ran, and gives the one step that switches healing on there."""

import itertools
import json
import re
import sys
from collections.abc import Mapping
from pathlib import PureWindowsPath

from shmemdoctor._version import __version__
from shmemdoctor.explaining.background import Background
from shmemdoctor.explaining.sightings import Sighting
from shmemdoctor.model.finding import Step, System

# No index has the package, so a bare name would install nothing, or somebody else's code.
_WHEEL = f"shmemdoctor-{__version__}-py3-none-any.whl"
_INSTALL = f"pip install --no-deps {_WHEEL}"
_MAKING_THE_WHEEL = "The wheel must be in the current folder: `pip wheel --no-deps .` makes it in shmemdoctor's clone."
_CONTAINERS_SHELL = r"root@(?:[\da-f]{12}|[a-z\d-]{1,60}-[\da-f]{8,10}-[a-z\d]{5}):"
_DOCKER = r"(?:docker|podman|nerdctl)[ -](?:run|exec|logs|compose)\b"
# The step of an earlier row works inside any later one, so it is the one that is given.
_SIGNS: dict[System, str] = {
    "ray": r"\bray::\w|RayTaskError|RayWorker\w{0,20} pid=|-packages[/\\]+ray[/\\]|local Ray instance|"
    r"to (?:existing )?Ray cluster|x across cluster\]|\(\S{1,80} pid=\d+, ip=",
    "notebook": r"Cell In ?\[|ipython-input-\d|ipykernel[_/\\]|^In ?\[\d+\]|^-+> +\d+ |\.ipynb Cell|^!\w+ |"
    r"(?<![\w.:/-])/(?:content|kaggle)/\S{0,200}\.py\b|google/colab/",
    # People also write "I tried docker run too", and a program may print the name of a picture.
    "container": rf"{_CONTAINERS_SHELL}|(?:^|[$#>+`] ?|sudo ){_DOCKER}|\b{_DOCKER} (?:[-\\]|up\b|\S+[/:]\w)|"
    r"^ +image: (?!\S*\.(?:png|jpe?g|webp)\b)\S|"
    r"\bkubectl \w|^\[pod/|Z std(?:out|err) [FP] |\"stream\": ?\"std(?:out|err)\"|CrashLoopBackOff|\.svc\.cluster\.|"
    r"\b(?:apptainer|singularity) (?:exec|run|shell)\b|--container-image|\bpyxis: |This container image and|"
    r"/(?:sgl|vllm)-workspace\b|/usr/local/lib/python[\d.]+/dist-packages/(?:vllm|sglang)/|\bpid=1\)",
    "slurm": r"\b(?:srun|sbatch|salloc|slurmstepd[\w-]{0,40}): |^#SBATCH |(?:^|[$+] )(?:srun|sbatch) \S|"
    r"\bSLURM_JOB_?ID\W{1,4}\d|/spool/slurm|\bslurm-\d[\d_]*\.(?:out|err)|Submitted batch job",
}
_COMPOSE_SERVICE = re.compile(r"(?!(?:info|warn|error|debug)\b)[a-z][\w.-]{0,60}(?:[-_]\d+ +| {2,})\|")

# Only Python's own files and tools prove a system. Any log may name a model's file on somebody's Windows.
_WINDOWS_PYTHON = (
    r"(?i:\\(?:site-packages|python_embed+ed)\\|\b[A-Z]:[\\/][^\"\n]{0,300}\.py[\":,]|\w\\\w+\.py[\":]|"
    r"\b(?:python|ptxas)\.exe\b)|\[MSC v\.|error code 4294967295"
)
_LINUX_PYTHON = r"File \"/[^\"\n]{0,300}\.py\"|/lib/python3"
_LINUX_WORDS = r"(?i)(?<!no )(?<!not )(?<!without )\b(?:WSL2?|Ubuntu|Debian|docker)\b|Platform\W{1,9}Linux|/mnt/[a-z]/"
_WINDOWS_WORDS = (
    r"(?i:\bwin(?:dows)? ?1[01]\b|\b(?:on|OS|platform|system)\W{1,9}(?:Windows|win32|nt)\b|triton-windows)|"
    r"\b[A-Z]:\\[^>\n]{0,200}>"
)
_POWERSHELL = r"\bPS [A-Z]:\\|NativeCommandError"
_INTERPRETER = r"Python executable:? ([A-Za-z]:\\[^\n]{1,200}?\.exe)"
_ENVIRONMENT = r"(?i)\b([A-Z]:[\\/][^\":\n]{0,200}?)[\\/]+Lib[\\/]+site-packages"
# A shell reads the first few even inside quotes, and people write the rest in place of their name.
_UNUSABLE_PATH = re.compile(r"[\"%$`!“”„<>*?|\ufffd]|\.\.\.|…")

_DOCKER_RUN = r"\b(?:docker|podman) run ((?:\\\n|[^\n]){1,2000})"
_DOCKER_SWITCH = re.compile(r"-[ditP]+|--(?:rm|init|privileged|detach|interactive|tty|read-only)|-.*=.*")
_IMAGE = r"[a-z0-9][A-Za-z0-9_./:@-]{1,200}"


def systems_of(seen: Sighting, log: Background) -> tuple[System, ...]:
    """Returns none for a plain Linux or WSL. The first one decides the step."""
    found = [
        system
        for system, sign in _SIGNS.items()
        if log.find(sign)
        or re.search(sign, seen.context, re.MULTILINE)
        or (system == "container" and _COMPOSE_SERVICE.match(seen.own[0].prefix))
        or (system == "slurm" and re.search(sign, log.file_name))
    ]
    if not _is_windows(seen, log):
        return tuple(found)
    return (*(system for system in found if system in ("ray", "notebook")), "windows")


def _is_windows(seen: Sighting, log: Background) -> bool:
    """What is near the error counts first, since a pasted thread may hold several people's logs."""
    near = (
        (seen.frames_text, _WINDOWS_PYTHON, True),
        (seen.context, _LINUX_PYTHON, False),
        (seen.context, _WINDOWS_PYTHON, True),
    )
    far = (_LINUX_PYTHON, False), (_WINDOWS_PYTHON, True), (_LINUX_WORDS, False), (_WINDOWS_WORDS, True)
    verdicts = itertools.chain(
        (verdict for text, sign, verdict in near if re.search(sign, text)),
        (verdict for sign, verdict in far if log.find(sign)),
    )
    return next(verdicts, sys.platform == "win32")


def switching_step(system: System, seen: Sighting, log: Background, effect: str, always: str | None = None) -> Step:
    """Returns the step that has kernels healed on a system. `always` names one whose error the program catches."""
    variables = {"SHMEMDOCTOR_HEAL": "1"} | ({"SHMEMDOCTOR_ALWAYS": always} if always else {})
    step = _switching(system, variables, seen, log)
    return Step(f"{step.text} {_MAKING_THE_WHEEL} {effect}", step.commands)


def _switching(system: System, variables: Mapping[str, str], seen: Sighting, log: Background) -> Step:
    settings = [f"{name}={value}" for name, value in variables.items()]
    exports = f"export {' '.join(settings)}"
    if system == "windows":
        return _on_windows(variables, seen, log)
    if system == "ray":
        text = (
            "Install shmemdoctor on every node, and give Ray's workers its variable. Where a library starts Ray for "
            f"you, set {' and '.join(settings)} on each node before Ray starts."
        )
        return Step(text, (_INSTALL, f"ray.init(runtime_env={json.dumps({'env_vars': variables})})"))
    if system == "notebook":
        # The variable serves the processes that a cell starts, as `!python` and vLLM do.
        for_children = [] if any(frame.is_notebooks for frame in seen.frames) else [f"%env {one}" for one in settings]
        always = variables.get("SHMEMDOCTOR_ALWAYS")
        call = f"import shmemdoctor; shmemdoctor.heal({f'always={always!r}' if always else ''})"
        return Step("Run this in a cell, and then the failing cell again.", (f"%{_INSTALL}", *for_children, call))
    if system == "slurm":
        text = "Run the first line once in the job's Python environment, and put the second in its batch script, above "
        return Step(f"{text}the line that starts the job.", (_INSTALL, exports))
    if log.find(_CONTAINERS_SHELL):
        return Step("Run these in the container's shell, and start the job again from there.", (_INSTALL, exports))
    text = (
        "Build an image from this Dockerfile, and start the job in it as before. In a shell inside the container, "
        "the pip command and an export of the variable are enough."
    )
    image = _image_in(log) or "YOUR_IMAGE"
    return Step(text, (f"FROM {image}", f"COPY {_WHEEL} .", f"RUN {_INSTALL}", f"ENV {' '.join(settings)}"))


def _image_in(log: Background) -> str | None:
    """In a `docker run`, it is the first word that is neither an option nor an option's value."""
    command = log.find(_DOCKER_RUN)
    words = iter(re.findall(r"(?:\"[^\"]*\"|'[^']*'|[^\s\\])+", command[1] if command else ""))
    for word in words:
        if not word.startswith("-"):
            return word if re.fullmatch(_IMAGE, word) else None
        if not _DOCKER_SWITCH.fullmatch(word):
            next(words, None)
    declared = log.find(rf"^ *image: [\"']?({_IMAGE})[\"']?$")
    return declared[1] if declared and not log.find(r"(?s)^ *image: .*^ *image: ") else None


def _on_windows(variables: Mapping[str, str], seen: Sighting, log: Background) -> Step:
    """A variable serves a job however it is started, and ComfyUI's embedded Python ignores what `run` sets."""
    python = _windows_python(seen, log)
    is_portable = bool(log.find(r"python_embeded") or "python_embeded" in (python or ""))
    in_powershell = bool(log.find(_POWERSHELL)) and not is_portable
    shell = "PowerShell" if in_powershell else "Command Prompt (not PowerShell)"
    if is_portable:
        where = shell if python else f"{shell}, in the portable folder"
        python = python or r"python_embeded\python.exe"
        text = f"Run the first line in {where}. Put the rest at the top of the .bat file that starts ComfyUI."
    else:
        where = shell if python else f"{shell}, with the job's own Python"
        text = f"Run these in {where}, and start the program again from that window."
    python = python or "python"
    if not re.fullmatch(r"[\w:\\.-]+", python):
        python = f'& "{python}"' if in_powershell else f'"{python}"'
    setting = '$env:{}="{}"' if in_powershell else "set {}={}"
    return Step(text, (f"{python} -m {_INSTALL}", *(setting.format(*one) for one in variables.items())))


def _windows_python(seen: Sighting, log: Background) -> str | None:
    """A job on Windows often has a Python of its own, which is not the one on the PATH."""
    environment = re.search(_ENVIRONMENT, seen.frames_text) or log.find(_ENVIRONMENT)
    folder = PureWindowsPath(environment[1] if environment else "")
    if named := log.find(_INTERPRETER):
        python = str(PureWindowsPath(named[1]))
    elif folder.parent.name == "envs" or re.fullmatch(r"(?i)python(?:_embed+ed|\d*)|\w*conda\d?", folder.name):
        python = str(folder / "python.exe")
    elif "venv" in folder.name.lower():
        python = str(folder / "Scripts" / "python.exe")
    else:
        return None
    return python if python.isprintable() and not _UNUSABLE_PATH.search(python) else None
