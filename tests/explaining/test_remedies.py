"""The remedy suits where the kernel came from, and its commands can be pasted."""

import io
import os
import shlex
from pathlib import Path

import pytest
import typer.main

from shmemdoctor import explain
from shmemdoctor.cli import app
from shmemdoctor.devices import products, resolve_devices
from shmemdoctor.report import View
from shmemdoctor.report.explanation import as_text

pytestmark = pytest.mark.quick
DATA = Path(__file__).parent / "data"
LOGS = {path.stem: path for path in sorted(DATA.glob("*/*.log"))}
ERROR = "OutOfResources: out of resource: shared memory, Required: 300000, Hardware limit: {}.\n"


def first(text):
    return explain(io.BytesIO(text.encode())).findings[0]


def commands(finding):
    return [command for step in finding.steps for command in step.commands]


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        ("server", "shmemdoctor run -- python /srv/app/server.py", "kernel_options"),
        ("flex-attention-default-config", "kernel_options", "--execute"),
        ("flex-attention-a10g", "--device a10g", "usually"),
        ("flex-attention-a10g", "were not compiled", "--execute"),
        ("inductor-fused-reduction", "graph_break", "kernel_options"),
        ("inductor-autotune-warning", "Nothing is needed", "shmemdoctor"),
        ("comfyui-sage-fallback", "run --always", "shmemdoctor run -- "),
        ("comfyui-windows-crash", "WSL", "C:\\ComfyUI\\execution"),
        ("tilelang-mamba3-backward", "T.alloc_shared", "FuncSetAttribute"),
        ("tilelang-hip-limit", "T.Pipelined", "shmemdoctor"),
        ("cute-dsl-launch", "--device sm_89", "shmemdoctor run"),
        ("helion-launch", "helion.Config", "--write-fixes"),
        ("gsplat-tile-size", "lowering tile_size", "shmemdoctor"),
        ("ptxas-deepgemm-jit", "to 12288 or less", "shmemdoctor run"),
        ("ptxas-registers", "--device sm_90 ", "num_stages"),
        ("llama-cpp-attribute", "another backend", "FuncSetAttribute"),
        ("cupy-without-opt-in", "cudaFuncSetAttribute", "shmemdoctor run"),
        ("triton-assertion", "--triton latest", "shmemdoctor run -- "),
        ("unsloth-banner", "shmemdoctor.heal()", "shmemdoctor run"),
        (
            "sglang-ranks-and-smi",
            "-- python -m sglang.launch_server --model-path '/models/GLM 4.5' --tp-size 2",
            "YOUR",
        ),
        ("vllm-collect-env-mi300x", "--device mi300x -- vllm serve deepseek-ai/DeepSeek-V3", "tee"),
    ],
)
def test_the_remedy_suits_the_origin(log, wanted, unwanted):
    finding = explain(LOGS[log]).findings[0]
    said = " ".join([*(step.text for step in finding.steps), *commands(finding)])
    assert wanted in said
    assert unwanted not in said


def test_healing_that_has_failed_is_not_advised_again():
    log = "$ shmemdoctor run -- python a.py\nshmemdoctor: k at a.py:3 overflows, and was not healed\n"
    (command,) = commands(first(log + ERROR.format(101376)))
    assert command == "shmemdoctor check --device rtx3090 -- python a.py"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("(env) me@box:~/src$ A=1 torchrun --nproc-per-node 2 a.py > out", "env A=1 torchrun --nproc-per-node 2 a.py"),
        ("+ python a.py --name 'x y' && rm -rf out", "python a.py --name 'x y'"),
        ("$ python a.py --model $MODEL", "YOUR_COMMAND"),
        ("$ python a.py `reboot`", "YOUR_COMMAND"),
        ("$ python -m pip list", "YOUR_COMMAND"),
    ],
)
def test_a_typed_command_is_repeated_only_as_far_as_quoting_keeps_its_sense(typed, words):
    assert commands(first(f"{typed}\n{ERROR.format(101376)}"))[0] == f"shmemdoctor run -- {words}"


def test_every_gpu_of_the_catalogue_is_found_by_its_drivers_name():
    for device in products():
        finding = first(f"GPU 0: {device.driver_name}\n{ERROR.format(device.shared_memory)}")
        (chosen,) = resolve_devices([shlex.split(finding.command)[3]], list)
        assert (finding.device is not None, chosen.arch) == (True, device.arch), device.driver_name


@pytest.mark.parametrize("log", LOGS)
def test_the_text_fits_80_columns_and_each_command_is_whole_and_valid(log):
    explanation = explain(LOGS[log])
    lines = [line.strip() if "  shmemdoctor " in line else line for line in as_text(explanation, View()).splitlines()]
    suggested = [command for finding in explanation.findings for command in commands(finding)]
    assert set(suggested) <= set(lines)
    assert [line for line in lines if len(line) > 80 and line not in suggested and " " in line.strip(" ->")] == []
    for command in suggested:
        _, name, *words = shlex.split(command)
        own = words[: words.index("--")] if "--" in words else words
        flags = {flag for option in typer.main.get_command(app).commands[name].params for flag in option.opts}
        assert {word for word in own if word.startswith("-")} <= flags
        if "--device" in own:
            assert resolve_devices([own[own.index("--device") + 1]], list)


def test_the_text_gives_what_failed_then_the_fix_then_why():
    golden, text = DATA / "server.text", as_text(explain(LOGS["server"]), View())
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()


def test_an_overflow_inside_helions_autotuner_is_not_sent_to_run():
    log = LOGS["helion-launch"].read_text().replace("helion/runtime/kernel.py", "helion/autotuner/base_search.py")
    assert [command.split()[1] for command in commands(first(log))] == ["check"]
