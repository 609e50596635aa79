"""Whole logs against their right readings, which are model-labelled.

Those in data/reports have the shape of the public reports that expected.json links. A model wrote those in
data/written, data/wordings.jsonl and data/innocent.txt, after the shapes that other reports and tools have.
"""

import io
import json
from pathlib import Path

import pytest

from shmemdoctor import explain

DATA = Path(__file__).parent / "data"
READINGS = [
    pytest.param(index.parent / row["log"], row, id=row["log"])
    for index in sorted(DATA.glob("*/expected.json"))
    for row in json.loads(index.read_text())
]
FIELDS = ("kind", "required", "available", "fatal", "kernel", "case", "device", "origin")
FILLER = b"INFO waiting for a request\n" * 12_000
ERROR = "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.\n"


def read(text):
    return explain(io.BytesIO(text.encode())).findings


@pytest.mark.parametrize("filler", [b"", FILLER], ids=["alone", "in_a_large_log"])
@pytest.mark.parametrize(("log", "row"), READINGS)
def test_every_field_is_right(log, row, filler):
    findings = explain(io.BytesIO(filler + log.read_bytes())).findings
    assert {name: getattr(findings[0], name) for name in FIELDS} == {name: row[name] for name in FIELDS}
    assert len(findings) == row.get("findings", 1)
    assert list(findings[0].systems) == row.get("systems", [])


@pytest.mark.parametrize("prefix", ["[rank3]: ", "(Worker_TP0 pid=12) ", "2025-03-01T10:00:00.1234567Z ", "> "])
@pytest.mark.parametrize(("log", "row"), READINGS)
def test_a_prefix_and_a_web_pages_spaces_change_nothing(log, row, prefix):
    text = "".join(prefix + line for line in log.read_text().splitlines(keepends=True))
    found = read(text.replace(" ", "\xa0"))[0]
    assert {name: getattr(found, name) for name in FIELDS} == {name: row[name] for name in FIELDS}


@pytest.mark.parametrize("row", [json.loads(line) for line in (DATA / "wordings.jsonl").read_text().splitlines()])
def test_an_overflow_is_read_in_any_words(row):
    (found,) = read(row["text"])
    assert (found.kind, found.required, found.available) == ("shared_memory", row["required"], row["available"])


@pytest.mark.parametrize("text", (DATA / "innocent.txt").read_text().split("\n\n"), ids=lambda text: text[:30])
def test_an_innocent_log_has_no_finding(text):
    assert read(text) == ()


def test_a_header_far_above_the_error_still_names_the_gpu_and_the_command():
    (found,) = read(f"GPU 0: NVIDIA L4\n$ python train.py\n{FILLER.decode() * 3}{ERROR}{FILLER.decode()}")
    assert found.command == "shmemdoctor check --device l4 -- python train.py"


def test_of_two_gpus_with_the_same_limit_neither_is_blamed_and_both_are_checked():
    (found,) = read(f"GPU 0: NVIDIA GeForce RTX 3090\nGPU 1: NVIDIA GeForce RTX 4090\nGPU 2: NVIDIA H100\n{ERROR}")
    assert found.device is None
    assert "--device rtx3090,rtx4090 " in found.command


def test_a_gpu_that_the_catalogue_lacks_is_checked_by_its_architecture():
    (found,) = read(f"GPU 0: NVIDIA Z9000\nGPU 0 Compute Capability: 8.9\n{ERROR}")
    assert (found.device, "--device sm_89 " in found.command) == ("NVIDIA Z9000", True)


@pytest.mark.parametrize(
    "after", ["step 2 loss 0.4", "Prompt executed in 3 seconds", "Try using xformers instead.", "Falling behind"]
)
def test_what_follows_an_error_is_not_enough_to_excuse_it(after):
    assert [found.fatal for found in read(f"{ERROR}{after}")] == [True]


@pytest.mark.parametrize(
    "text",
    [
        "ptxas error : Entry function 'f' uses too much shared data (0x10000 bytes, 0xc000 max)",
        "CUDA error 717",
        "cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, n) failed: invalid argument",
    ],
)
def test_an_error_alone_names_no_case_that_is_only_one_of_its_causes(text):
    assert [found.case for found in read(text)] == [None]


def test_a_symbol_that_would_demangle_to_gigabytes_gives_its_name():
    doublings = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY")
    assert read(f"error: local memory limit exceeded (98304) in _Z1f1AIiiE{doublings}")[0].kernel == "f"


def test_a_symbol_that_was_cut_short_still_gives_its_name():
    text = "ptxas error : Entry function '_ZN7cutlass6KernelINS_4gemm6ker' uses too much shared data"
    assert [found.kernel for found in read(text)] == ["cutlass::Kernel"]


@pytest.mark.parametrize(
    ("text", "device"),
    [
        ("4060Ti 16G", "rtx4060ti"),
        ("laptop with rtx3080ti", "rtx3080ti"),
        ("7900xtx here", "rx7900xtx"),
        ("RX 9070 XT", "rx9070xt"),
        ("5090d", "rtx5090"),
        ("4070 Ti Super", "rtx4070tisuper"),
        ("显卡2080ti22g报错", "rtx2080ti"),
        ("2x4090", "rtx4090"),
        ("it fails on my 3090.", "rtx3090"),
        ("GPU: a100", "a100"),
        ("I have a 3090", "rtx3090"),
        ("#SBATCH --gres=gpu:a40:2", "a40"),
        ("a node with 4x a100-80gb", "a100"),
        ("the pool is g6e (l40s)", "l40s"),
        ("blocks of 8x h12", None),
        ("GPU 0: NVIDIA L4\nthe same with a 4060ti", "l4"),
        ("step 3090, pid=4090, port 5090", None),
        ("AUTOTUNE mm(8x2080, 1920x1080) at 0x3090", None),
        ("the kernels were tuned for RTX 4090", None),
    ],
)
def test_a_gpu_is_read_as_people_type_it(text, device):
    (found,) = read(f"{text}\nRuntimeError: Triton Error [CUDA]: too many resources requested for launch")
    assert found.command == f"shmemdoctor check {f'--device {device} ' if device else ''}-- YOUR_COMMAND"


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ('File "/src/tvm/python/tvm/runtime/module.py", line 2, in __call__\nTVMError: {}', "cuda"),
        ('File "/tilelang/3rdparty/tvm/python/tvm/runtime/module.py", line 2, in __call__\nTVMError: {}', "tilelang"),
        ("TVMError: {}", "tilelang"),
    ],
)
def test_tvms_own_frames_outweigh_a_kernel_that_is_named_as_tilelang_would(text, origin):
    assert read(text.format("CUDALaunch Error: CUDA_ERROR_INVALID_VALUE\n// func_name=main_kernel"))[0].origin == origin


@pytest.mark.parametrize("name", ["`ptxas`", "'ptxas'", '"ptxas"'])
def test_tritons_words_for_ptxas_are_known_in_any_quotes(name):
    error = f"{name} failed with error code 255"
    (found,) = read(f"{error}\nptxas fatal : Register allocation failed with register count of '64'")
    assert (found.kind, found.origin, read(error)[0].kind) == ("registers", "triton", "compiler_crash")


def test_a_failure_of_ptxas_is_known_by_its_command_and_an_autotuner_may_survive_one():
    command = "CalledProcessError: Command '['ptxas', '--gpu-name=sm_75', 'a.ptx']' returned non-zero exit status 255."
    assert [(found.kind, found.device) for found in read(command)] == [("compiler_crash", "sm_75")]
    tuning = (
        "Autotuning failed with PTXAS error: Internal Triton PTX codegen error\n`ptxas` stderr:\n"
        "ptxas fatal : Register allocation failed with register count of '128'\n"
        "ptxas fatal : Ptx assembly aborted due to errors\nbest config selected: BM: 64"
    )
    assert [(found.kind, found.fatal) for found in read(tuning)] == [("registers", False)]
