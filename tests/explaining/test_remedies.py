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
        ("windows-pytest-skipped", "halve a tile", "Lower num_stages"),
        ("comfyui-windows-ptxas", "torch.float16", "shmemdoctor"),
        ("mlc-tvm-not-tilelang", "TVM has built", "T.Pipelined"),
        ("tilelang-gb10-wrapped", "not if plain TVM did", "TVM has built"),
        ("tilelang-mamba3-backward", "shmemdoctor run", "TVM"),
        ("tilelang-rocm-invalid-argument", "T.alloc_shared", "LAUNCH_BLOCKING"),
        ("vllm-lora-align-cuda", "operator moe_lora_align_block_size", "head size"),
        ("vllm-moe-lora-pytest", "--device t4,mi250x,mi300x,rx6900xt,", "rtx"),
        ("sglang-fp8-moe-under-load", "--device rtx3090,rtx4090,rtx5090,gb10 ", "AMD"),
        ("wan2gp-reworded", "--device rtx5070ti ", "keep only"),
        ("flex-large-batch", "folds the long axis", "that large"),
        ("inductor-static-launcher", "folds the long axis", "LAUNCH_BLOCKING"),
        ("tvm-prints-its-grid", "Split the batch", "shmemdoctor"),
        ("ptxas-older-than-the-gpu", "TRITON_PTXAS_PATH", "shmemdoctor"),
        ("flash-attention-cute-guard", "smaller head size", "shmemdoctor run"),
        ("numbered-lines-old-triton", "Upgrade to Triton 3.0", "AMD"),
        ("tilelang-mamba3-backward", "T.alloc_shared", "FuncSetAttribute"),
        ("tilelang-hip-limit", "T.Pipelined", "shmemdoctor"),
        ("cute-dsl-launch", "--device sm_89", "T.Pipelined"),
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
    assert command == "shmemdoctor check --device rtx3090,rtx4090,rtx5090,gb10 -- python a.py"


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


def test_a_secret_in_the_typed_command_is_not_repeated():
    typed = "$ HF_TOKEN=abc RANK=0 python train.py --api-key xyz"
    words = shlex.split(commands(first(f"{typed}\n{ERROR.format(101376)}"))[0])
    assert words[3:] == ["env", "HF_TOKEN=***", "RANK=0", "python", "train.py", "--api-key", "***"]


def test_every_gpu_of_the_catalogue_is_found_by_its_drivers_name():
    for device in products():
        finding = first(f"GPU 0: {device.driver_name}\n{ERROR.format(device.shared_memory)}")
        (chosen,) = resolve_devices([shlex.split(finding.command)[3]], list)
        assert (finding.device is not None, chosen.arch) == (True, device.arch), device.driver_name


@pytest.mark.parametrize("log", LOGS)
def test_the_text_fits_80_columns_and_each_command_is_whole_and_valid(log):
    explanation = explain(LOGS[log])
    suggested = [command for finding in explanation.findings for command in commands(finding)]
    lines = [line.strip() if line.strip() in suggested else line for line in as_text(explanation, View()).splitlines()]
    assert set(suggested) <= set(lines)
    assert [line for line in lines if len(line) > 80 and line not in suggested and " " in line.strip(" ->")] == []
    for command in (command for command in suggested if command.startswith("shmemdoctor ")):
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


def advice(text):
    return " ".join(f"{step.text} {' '.join(step.commands)}" for step in first(text).steps)


@pytest.mark.parametrize(
    ("log", "heal"),
    [
        ("GPU 0: NVIDIA L4\n" + ERROR.format(101376), "rebuilds the kernel"),
        ("GPU 0: AMD Instinct MI300X\n" + ERROR.format(65536), "tries fewer stages"),
        ("torch 2.9.0+rocm6.4\n" + ERROR.format(65536), "tries fewer stages"),
        (ERROR.format(163840), "tries fewer stages"),
        (ERROR.format(65536), "On an AMD GPU it tries only fewer stages"),
        ("out of resource: threads, Required: 1024, Hardware limit: 768", "caps each thread's registers"),
        ("RuntimeError: Triton Error [CUDA]: too many resources requested for launch", "caps each thread's registers"),
        ("OutOfResources(576, 512, 'tensor memory')", "older matrix instructions"),
        ("out of resource: threads, Required: 2048, Hardware limit: 1024", None),
        ("gfx942\nout of resource: threads, Required: 1024, Hardware limit: 512", None),
        ("gluon kernel failed: out of resource: tensor memory, Required: 576, Hardware limit: 512", None),
        ("RuntimeError: Triton Error [HIP]:  Code: 1, Messsage: invalid argument", None),
        ("RuntimeError: CUDA error: too many resources requested for launch", None),
        (
            "/src/tvm/src/runtime/cuda_module.cc:179: Failed to set the allowed dynamic shared memory size to 81920",
            None,
        ),
        ("RuntimeError: CUDA error: invalid configuration argument", None),
        ("DSLCudaRuntimeError: CUDA_ERROR_INVALID_VALUE (error code: 1)", "If shared memory is the cause"),
        ("RuntimeError: Requested dynamic shared memory 141312 exceeds device limit 65536 for main_kernel", None),
        ("tilelang: ptxas error : Entry function 'f' uses too much shared data (0x10000 bytes, 0xc000 max)", None),
        (
            "mlc_llm serve m\ntvm.error.InternalError: Failed to set the allowed dynamic shared memory size to 73728",
            None,
        ),
    ],
)
def test_a_heal_is_promised_only_where_there_is_one(log, heal):
    assert heal in advice(log) if heal else "shmemdoctor run" not in advice(log)


@pytest.mark.parametrize(
    ("log", "dtype", "instead"),
    [
        (LOGS["ptxas-bf16"].read_text(), "bf16", "torch.float16"),
        (LOGS["windows-bf16-far-above"].read_text(), "bf16", "torch.float16"),
        (LOGS["fp8-on-ampere"].read_text(), "fp8", "torch.bfloat16"),
        ("ValueError: Bfloat16 is only supported on GPUs\nwith compute capability of at least 8.0.", "bf16", "float16"),
        (
            "Conversion from/to f8e4m3nv is only supported on compute capability >= 89\n"
            + "%1 = tt.load %0\n" * 99
            + "RuntimeError: PassManager::run failed",
            "fp8",
            "float16",
        ),
    ],
    ids=["ptxas", "far_above", "frontend", "wrapped", "backend"],
)
def test_a_missing_dtype_is_one_finding_with_no_setting_or_heal(log, dtype, instead):
    (found,) = explain(io.BytesIO(log.encode())).findings
    (step,) = found.steps
    assert (found.dtype.split()[0], instead in step.text, step.commands) == (dtype, True, ())


@pytest.mark.parametrize(
    ("context", "reason", "wanted"),
    [
        ("", "", "Repro command"),
        ("GPU 0: NVIDIA L4", "", "Repro command"),
        ("on my 2080ti", "", "If the model is in bf16"),
        ("on my 2080ti", "ptxas a.ptx, line 9; error   : Unknown symbol 'x'", "Try another Triton"),
        ("", "ptxas a.ptx, line 5; fatal   : Unsupported .version 8.8; current version is '8.7'", "TRITON_PTXAS_PATH"),
        ("", "ptxas a.ptx, line 9; error   : Feature 'cp.async' requires .target sm_80 or higher", "another backend"),
        ("", "ptxas fatal   : (C7600) Register allocation failed with register count of '128'", "fewer warps"),
    ],
)
def test_a_failure_of_ptxas_gets_the_advice_for_its_reason(context, reason, wanted):
    log = f"{context}\nRuntimeError: `ptxas` failed with error code 1\n`ptxas` stderr:\n{reason}\n"
    (found,) = explain(io.BytesIO(log.encode())).findings
    assert wanted in found.advice
