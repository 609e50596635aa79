"""`explain` knows where the job ran, and its step works there."""

import io
import re
import subprocess
from pathlib import Path

import pytest

from shmemdoctor import __version__, explain
from shmemdoctor.report import View
from shmemdoctor.report.explanation import as_text

pytestmark = pytest.mark.quick
LOGS = {path.stem: path for path in sorted((Path(__file__).parent / "data").glob("*/*.log"))}
ERROR = "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376."
WHEEL = f"shmemdoctor-{__version__}-py3-none-any.whl"
INSTALL = f"pip install --no-deps {WHEEL}"
EXPORT = "export SHMEMDOCTOR_HEAL=1"
HEAL = "import shmemdoctor; shmemdoctor.heal()"


def first(text):
    return explain(io.BytesIO(text.encode())).findings[0]


def frame(folder, separator="\\"):
    return f'  File "{separator.join([folder, "triton", "runtime", "jit.py"])}", line 3, in run\n'


def dockerfile(image):
    return [f"FROM {image}", f"COPY {WHEEL} .", f"RUN {INSTALL}", "ENV SHMEMDOCTOR_HEAL=1"]


@pytest.mark.parametrize(
    ("log", "commands"),
    [
        (
            "comfyui-portable-with-spaces",
            [
                rf'"E:\AI Tools\ComfyUI_windows_portable\python_embeded\python.exe" -m {INSTALL}',
                "set SHMEMDOCTOR_HEAL=1",
            ],
        ),
        (
            "windows-powershell-venv",
            [rf'& "C:\Users\Jo Lee\tts\.venv\Scripts\python.exe" -m {INSTALL}', '$env:SHMEMDOCTOR_HEAL="1"'],
        ),
        ("freetoken-windows-launcher", [f"python -m {INSTALL}", "set SHMEMDOCTOR_HEAL=1"]),
        ("windows-notebook", [f"%{INSTALL}", HEAL]),
        ("colab-linked-frames", [f"%{INSTALL}", HEAL]),
        ("colab-shell-command", [f"%{INSTALL}", "%env SHMEMDOCTOR_HEAL=1", HEAL]),
        ("wsl-is-linux", [r"shmemdoctor run -- python parse.py --model 'D:\models\ocr'"]),
        ("docker-run-vllm", dockerfile("vllm/vllm-openai:v0.11.0")),
        ("docker-desktop-compose", dockerfile("YOUR_IMAGE")),
        ("kubernetes-cri", dockerfile("YOUR_IMAGE")),
        ("container-under-slurm", dockerfile("YOUR_IMAGE")),
        ("container-shell", [INSTALL, EXPORT]),
        ("slurm-labelled-tasks", [INSTALL, EXPORT]),
        ("ray-worker", [INSTALL, 'ray.init(runtime_env={"env_vars": {"SHMEMDOCTOR_HEAL": "1"}})']),
    ],
)
def test_each_system_gets_its_own_step_first(log, commands):
    assert list(explain(LOGS[log]).findings[0].steps[0].commands) == commands


@pytest.mark.parametrize("log", LOGS)
def test_no_error_sends_a_windows_user_to_a_command_that_needs_linux(log):
    text = re.sub(r"""(?m)(^|["\[])/""", r"\1C:/", LOGS[log].read_text()).replace("/lib/python3", "/Lib/python")
    explanation = explain(io.BytesIO(f"Python 3.12 [MSC v.1942 64 bit]\n{text}".encode()))
    assert all("windows" in finding.systems and finding.steps for finding in explanation.findings)
    shown = " ".join(as_text(explanation, View()).split())
    assert [name for name in ("check", "inspect", "reproduce") if f"shmemdoctor {name}" in shown] == []


@pytest.mark.parametrize(
    ("context", "systems"),
    [
        (r"loading C:\Users\a\model.safetensors", ()),
        ("Windows 11, Ubuntu 24.04 in WSL2", ()),
        ("Windows 11, no WSL", ("windows",)),
        ("- **OS:** nt", ("windows",)),
        ("Windows 11\n" + frame("/env/lib/python3.12/site-packages", "/"), ()),
        ("I tried docker run too\n" + frame(r"C:\py\Lib\site-packages"), ("windows",)),
        ("It runs in WSL. I tried docker run too, with no luck", ()),
        ("inputs:\n  image: photos/cat.png", ()),
        ("I start it with docker run --gpus all lab", ("container",)),
        ("$ docker logs server", ("container",)),
        ("sliding window 10 of 12", ()),
        ("The `srun` command is available on your system but is not used.", ()),
        ("[pip3] ray==2.49.0\n[pip3] ipykernel==6.29.5\ndocker 7.1.0", ()),
        ('"GET /content/index.html HTTP/1.1" 404', ()),
        ("(Worker_TP0 pid=12) loading", ()),
        ("(APIServer pid=1) loading", ("container",)),
        ("+ srun apptainer exec --nv a.sif python a.py", ("container", "slurm")),
        ("SLURM_JOB_ID=4417\nStarted a local Ray instance.", ("ray", "slurm")),
    ],
)
def test_a_system_is_not_mistaken(context, systems):
    assert first(f"{context}\n{ERROR}").systems == systems


def test_run_is_not_advised_again_where_it_has_said_that_it_does_not_reach():
    warning = "shmemdoctor: warning: healing does not reach the job, since sudo does not pass on this environment. Use"
    step = first(f"{warning}\n{ERROR}").steps[0]
    assert (step.commands, "does not reach" in step.text) == ((), True)


def test_the_logs_name_and_format_show_the_system(tmp_path):
    (log := tmp_path / "slurm-4417.out").write_text(ERROR)
    assert explain(log).findings[0].systems == ("slurm",)
    assert first(f'{{"log":"{ERROR}\\n","stream":"stderr"}}').systems == ("container",)
    cell = f'{{"cell_type": "code", "outputs": [{{"output_type": "stream", "text": "{ERROR}"}}]}}'
    assert first(f'{{"cells": [{cell}]}}').systems == ("notebook",)


def test_a_log_that_shows_no_system_is_taken_for_this_machines(monkeypatch):
    first(ERROR)  # nothing is to be imported as if on Windows
    monkeypatch.setattr("sys.platform", "win32")
    assert first(ERROR).systems == ("windows",)
    assert first(frame("/env/lib/python3.12/site-packages", "/") + ERROR).systems == ()


@pytest.mark.parametrize(
    ("environment", "python"),
    [
        (r"C:\conda\envs\my_venv", r"C:\conda\envs\my_venv\python.exe"),
        (r"C:\Python312", r"C:\Python312\python.exe"),
        (r"D:\R&D\venv", r'"D:\R&D\venv\Scripts\python.exe"'),
        (r"D:\app\env", "python"),
        (r"D:\%TEMP%\venv", "python"),
        (r"D:\$(calc)\venv", "python"),
        (r"C:\Users\...\python_embeded", r"python_embeded\python.exe"),
    ],
)
def test_the_jobs_own_python_is_named_where_a_shell_would_read_it_as_text(environment, python):
    assert first(frame(rf"{environment}\Lib\site-packages") + ERROR).steps[0].commands[0] == f"{python} -m {INSTALL}"


def test_a_kernel_whose_error_is_caught_is_insisted_on_by_a_variable():
    log = f"srun: job 12 queued\nError running attention: {ERROR}, using pytorch attention instead"
    line = first(log).steps[1].commands[1]
    shown = subprocess.run(["sh", "-c", f"{line}; env"], capture_output=True, text=True, check=True).stdout
    assert {"SHMEMDOCTOR_HEAL=1", "SHMEMDOCTOR_ALWAYS=THE_KERNEL"} <= set(shown.splitlines())


@pytest.mark.parametrize(
    ("context", "image"),
    [
        ("services:\n  llm:\n    image: lab/server:1.2", "lab/server:1.2"),
        ("  db:\n    image: redis\n  llm:\n    image: lab/server", "YOUR_IMAGE"),
        ("docker run --name a -d $IMAGE serve", "YOUR_IMAGE"),
    ],
)
def test_an_image_is_named_only_where_there_is_no_doubt(context, image):
    assert first(f"{context}\n{ERROR}").steps[0].commands[0] == f"FROM {image}"
