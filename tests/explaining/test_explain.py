"""The rows of data/ are lines that real tools printed, with their sources; their readings are model-labelled."""

import gzip
import io
import json
import shlex
import textwrap
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli

from shmemdoctor import explain
from shmemdoctor.errors import UsageError
from shmemdoctor.explaining.known_errors import TOPICS, WORDINGS

ROWS = [json.loads(line) for line in (Path(__file__).parent / "data/error-messages.jsonl").read_text().splitlines()]
ERROR = "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 254208, Hardware limit: 101376. Reducing block sizes or `num_stages` may help."
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def traceback(path="/env/site-packages/mamba_ssm/ops/triton/ssd.py", kernel="_chunk_state_bwd_db_kernel", error=ERROR):
    return f"""Traceback (most recent call last):
  File "/home/my work/train.py", line 9, in <module>
    loss.backward()
  File "{path}", line 944, in backward
    {kernel}[grid](
  File "/env/site-packages/triton/runtime/jit.py", line 330, in <lambda>
    return lambda *args, **kwargs: self.run(grid=grid, warmup=False, *args, **kwargs)
  File "/env/site-packages/triton/compiler/compiler.py", line 374, in _init_handles
    raise OutOfResources(self.metadata.shared, max_shared, "shared memory")
{error}
"""


def read(data):
    return explain(io.BytesIO(data if isinstance(data, bytes) else data.encode())).findings


def essence(data):
    return [
        (found.kind, found.required, found.available, found.kernel, found.case, found.count) for found in read(data)
    ]


MAMBA = [("shared_memory", 254208, 101376, "_chunk_state_bwd_db_kernel", "mamba2-chunk-state-bwd", 1)]


@pytest.mark.parametrize("filler", ["", "step 1 loss 0.5\n" * 30_000], ids=["alone", "in_a_large_log"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["text"][:30])
def test_every_known_line(row, filler):
    (found,) = read(f"{filler}{row['text']}\n{filler}")
    assert (found.kind, found.required, found.available) == (row["kind"], row["required"], row["available"])
    assert (found.fatal, found.count) == (row.get("fatal", True), 1)
    assert found.case not in ("mamba2-chunk-state-bwd", "ninetoothed-gemm", "ring-attention-bwd", "layer-norm-bwd")


def test_the_traceback_gives_the_rest():
    (found,) = read(traceback())
    assert (found.library, found.direction, found.site) == (
        "mamba_ssm",
        "backward",
        "/env/site-packages/mamba_ssm/ops/triton/ssd.py:944",
    )
    assert (found.architectures, found.room) == (("sm_86", "sm_89", "sm_120", "sm_121"), ("sm_107", "gfx1250"))
    assert shlex.split(found.command)[-3:] == ["--", "python", "/home/my work/train.py"]


DUMP = """Fatal Python error: Aborted

Current thread 0x00007f (most recent call first):
  File "/env/site-packages/triton/compiler/compiler.py", line 107 in ttgir_to_llir
  File "<string>", line 63 in backward
  File "/src/trident/operation/layer_norm.py", line 80 in backward
"""


@pytest.mark.parametrize(
    ("log", "case"),
    [
        (traceback(), "mamba2-chunk-state-bwd"),
        (traceback("/root/.ninetoothed/9f3a.py", "application"), "ninetoothed-gemm"),
        (
            traceback(r"C:\py\Lib\site-packages\ring_attention_pytorch\triton_flash_attn.py", "_fwd_kernel"),
            "ring-attention-bwd",
        ),
        (DUMP, "layer-norm-bwd"),
        (
            "getElemsPerThread is not supported for shared layout\nUNREACHABLE executed at Dialect.cpp:554!\n" + DUMP,
            "layer-norm-bwd",
        ),
        (traceback("/env/site-packages/other/attention.py", "_fwd_kernel"), None),
    ],
)
def test_a_case_is_matched_on_kernel_or_library_and_never_on_the_number(log, case):
    assert [found.case for found in read(log)] == [case]


PREFIXES = [
    "",
    "> ",
    "[rank{0}]: ",
    "[rank{0}]:[rank{0}]:E1017 11:45:13.024000 6387 torch/_inductor/select_algorithm.py:3255] [2/0] ",
    "ERROR 01-28 03:21:01 engine.py:387] ",
    "(VllmWorkerProcess pid=1457{0}) ERROR 10-17 12:17:31 multiproc_worker_utils.py:231] ",
    "\x1b[1;36m(VllmWorker rank={0} pid=24210{0})\x1b[0;0m ERROR 07-29 14:10:52 [multiproc_executor.py:590] ",
    "[1;36m(VllmWorker rank={0} pid=24210{0})[0;0m ",
    "[2024-12-07 02:54:42 TP{0}] ",
    "sglang-kimi-k2-{0}  | ",
    "2025-03-01T10:00:00.1234567Z ",
]
SAVED = [
    str.encode,
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: ("\ufeff" + text).encode("utf-16-be"),
    lambda text: gzip.compress(text.encode()),
    lambda text: b"caf\xe9 \xff\n" + text.encode(),
    lambda text: json.dumps({"level": "error", "message": text}).encode(),
    lambda text: "\n".join(json.dumps({"log": f"{line}\n", "stream": "stderr"}) for line in text.splitlines()).encode(),
    lambda text: json.dumps(
        {"cells": [{"cell_type": "code", "outputs": [{"output_type": "error", "traceback": text.splitlines()}]}]}
    ).encode(),
]


@SEEDED
@given(st.sampled_from(PREFIXES), st.sampled_from(SAVED), st.integers(40, 200), st.booleans(), st.booleans())
def test_a_wrapped_prefixed_and_reencoded_error_gives_the_same_finding(prefix, save, width, at_words, is_retyped):
    def wrapped(line):
        return textwrap.wrap(line, width) if at_words else [line[at : at + width] for at in range(0, len(line), width)]

    text = traceback().replace("254208", "254,208").replace("101376", "101,376").lower() if is_retyped else traceback()
    lines = [prefix.format(3) + piece for line in text.splitlines() for piece in wrapped(line)]
    assert essence(save("\n".join(lines))) == MAMBA


@pytest.mark.parametrize("prefix", [prefix for prefix in PREFIXES if "{0}" in prefix])
def test_eight_interleaved_ranks_are_one_finding(prefix):
    log = "\n".join(prefix.format(rank) + line for line in traceback().splitlines() for rank in range(8))
    assert essence(log) == [(*MAMBA[0][:-1], 8)]


def test_utf16_with_no_byte_order_mark_is_refused_with_its_cause():
    with pytest.raises(UsageError, match="UTF-16 with no byte-order mark"):
        read(traceback().encode("utf-16-le"))


def test_a_notebooks_frames():
    log = f"""File /env/site-packages/lib/ops.py:12, in Scan.forward(ctx, x)
     11 other[0](x)
---> 12 scan_kernel[grid](
File /env/site-packages/triton/runtime/jit.py:330, in <lambda>()
{ERROR}"""
    assert [(found.kernel, found.library, found.direction) for found in read(log)] == [
        ("scan_kernel", "lib", "forward")
    ]


def test_a_skipped_candidate_does_not_excuse_the_real_failure():
    skipped = "Autotuning kernel k with config BM: 128, num_warps: 4, num_stages: 3\nAutotuning failed with " + ERROR
    fatal, harmless = read(f"{skipped}\n{traceback()}")
    assert (fatal.fatal, harmless.fatal, harmless.kernel) == (True, False, "k")
    assert harmless.config == {"BM": 128, "num_warps": 4, "num_stages": 3}


@pytest.mark.parametrize("offset", range(0, 700, 50))
def test_an_error_on_the_edge_of_a_block_is_counted_once(offset):
    assert (
        essence("x" * 99 + "\n" + ("y" * 63 + "\n") * 16373 + "z" * offset + "\n" + traceback() + "w\n" * 9999) == MAMBA
    )


@SEEDED
@given(
    st.lists(
        st.binary()
        | st.sampled_from([ERROR.encode(), b"\x1f\x8b", b"\xff\xfe", b'{"cells":', b'File "', b"\\u", b"\n"])
    )
)
def test_arbitrary_bytes_never_crash(pieces):
    try:
        assert all(found.count > 0 for found in read(b"".join(pieces)))
    except UsageError as error:
        assert "binary file" in str(error) or "cannot read" in str(error)


def test_repeats_are_counted_apart_by_kernel_figure_and_outcome():
    def repeat(number):
        text = traceback(kernel=f"kernel_{number % 2}", error=ERROR.replace("254208", f"25420{number % 3}"))
        return "".join(f"[rank{number % 7}]: 03:21:{number % 60:02} {line}\n" for line in text.splitlines())

    skipped = "".join(f"[rank9]: W0128 03:21:01 7 select_algorithm.py:{n}] {ERROR}\n" for n in range(500))
    found = read("".join(map(repeat, range(2400))) + skipped)
    expected = {(f"kernel_{kernel}", 254200 + size, True, 400) for kernel in range(2) for size in range(3)}
    assert {(one.kernel, one.required, one.fatal, one.count) for one in found} == {
        *expected,
        (None, 254208, False, 500),
    }


def test_a_hole_in_a_log_is_passed_over_and_endless_zeros_are_refused():
    assert essence(bytes(3 << 20) + traceback().encode()) == essence(traceback())
    with pytest.raises(UsageError, match="4 GiB of zero bytes"):
        explain("/dev/zero")


def test_one_endless_line_is_read_in_constant_memory():
    log = io.BytesIO(b"1234567 " * 5_000_000 + ERROR.encode())
    tracemalloc.start()
    try:
        assert explain(log).findings[0].required == 254208
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


def test_the_command_keeps_the_logs_text_as_text(tmp_path):
    log = traceback("/a/[red]\x1b]0;x\x07/k.py").replace("my work", "$(reboot)")
    result = cli("explain", stdin=log.encode())
    assert result.code == 0
    assert "\x1b" not in result.out
    assert "[red]" in result.out
    assert "'/home/$(reboot)/train.py'" in result.out
    (found,) = cli("explain", "-", "--format", "json", stdin=log.encode()).json["findings"]
    assert {"kind", "required", "available", "kernel", "fatal", "architectures", "case"} <= found.keys()


def test_nothing_recognised_exits_3_and_what_is_no_log_is_refused(tmp_path):
    quiet = (
        'raise OutOfResources(self.metadata.shared, max_shared, "shared memory")\nOSError: [Errno 22] Invalid argument'
    )
    assert cli("explain", stdin=quiet.encode()).code == 3
    (binary := tmp_path / "weights").write_bytes(bytes(range(256)) * 99)
    for path, cause in ((binary, "binary file"), (tmp_path, "is a folder"), (tmp_path / "none", "No such file")):
        result = cli("explain", path)
        assert (result.code, cause in result.err) == (2, True)


def test_every_wording_has_its_topic_and_every_topic_a_remedy():
    assert {wording.topic for wording in WORDINGS} <= TOPICS.keys()
    assert [name for name, topic in TOPICS.items() if not topic.by_hand and topic.kind != "shared_memory"] == []


@pytest.mark.parametrize(
    "text",
    ["error: Failures have been detected while processing an MLIR pass pipeline", "HIP error: hipErrorInvalidValue"],
)
def test_a_row_of_the_table_is_enough_for_a_large_log(text):
    assert essence("step 1 loss 0.5\n" * 30_000 + text) == essence(text) != []
