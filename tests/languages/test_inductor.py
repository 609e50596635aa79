"""Programs that use torch.compile, with the real Dynamo and Inductor. Each start takes seconds, so few are made."""

import ast
import sys
from dataclasses import replace

import pytest
from support import Batch, cli, line_of, write_script

from shmemdoctor.checking.measurement import measure
from shmemdoctor.checking.packages import Toolchain
from shmemdoctor.checking.progress import Progress
from shmemdoctor.devices import find_device
from shmemdoctor.options import Options
from shmemdoctor.protocol import Program, Task

LIBRARY = """\
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

def attention(q, k, v):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device="cuda")
    return torch.compile(attend)(q, k, v, mask)

def attend(q, k, v, mask):
    return flex_attention(q, k, v, block_mask=mask)
"""
TRAINING = """
    sys.path.append("site-packages")
    import library
    q, k, v = (torch.randn(1, 2, 256, 256, device="cuda", dtype=torch.half, requires_grad=True) for _ in range(3))
    library.attention(q, k, v).sum().backward()
"""
MODEL = """
    from torch.nn.attention.flex_attention import flex_attention

    @torch.compile
    def model(x, weight):
        y = (x * weight).softmax(-1)
        torch._dynamo.graph_break()
        return y.cos().sum()

    weight = torch.nn.Parameter(torch.ones(64, device="cuda"))
    optimizer = torch.optim.SGD([weight], momentum=0.9)
    for rows in (8, 24):
        model(torch.ones(rows, 64, device="cuda"), weight).backward()  # calls
        torch.compile(optimizer.step)()
    torch.compile(lambda x: x.cos(), backend="cudagraphs")(weight).sum().backward()
    torch.export.export(torch.nn.Linear(4, 4).cuda(), (torch.ones(2, 4, device="cuda"),))

    q, slopes = torch.ones(1, 2, 256, 16, device="cuda", dtype=torch.half), torch.ones(2, device="cuda")
    torch.compile(flex_attention)(q, q, q, lambda score, b, h, i, j: score + slopes[h] * (i - j))
"""
READS = """
    ones = torch.ones(8, device="cuda")
    copied(ones, int(torch.compile(lambda x: x.sum() * 4)(ones)))
"""
LOGS = """
    import math
    from math import sqrt

    print(math.exp(copied(torch.ones(1, device="cuda")).item()))  # from here on, math is watched
    torch._dynamo.config.error_on_recompile = True
    scaled = torch.compile(lambda x: x[: math.ceil(len(x) / 2)] / math.sqrt(len(x)) * sqrt(2), fullgraph=True, dynamic=True)
    for size in (8, 12):
        print(scaled(torch.ones(size, device="cuda")).sum().item())
"""
ATTENDS = """
    attend = torch.nn.functional.scaled_dot_product_attention
    inputs, mask = torch.randn(3, 1, 2, 8, 16).half(), torch.rand(8, 8) > 0.3
    both = lambda q, k, v, mask: (attend(q, k, v, is_causal=True), attend(q, k, v, mask, scale=0.5))
    pairs = zip(torch.compile(both)(*inputs.cuda(), mask.cuda()), both(*inputs, mask))
    is_close = all((found.cpu() - wanted).abs().max() < 0.01 for found, wanted in pairs)
    copied(torch.ones(8, device="cuda"), 16 if is_close else 32)
"""
DROPS = """
    q = torch.ones(1, 2, 8, 16, device="cuda", dtype=torch.half)
    dropped = torch.compile(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5))(q)  # calls
    copied(torch.ones(8, device="cuda"), 16 if dropped.sum() > 0 else 32)
"""
TUNED = """
    a, b = (torch.ones(2048, 2048, device="cuda", dtype=torch.half) for _ in range(2))
    torch.compile(lambda a, b: (a @ b).relu(), mode="max-autotune-no-cudagraphs")(a, b)
"""
PARALLEL = """
    class Model(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).relu()

    torch.cuda.set_device(1)
    torch.distributed.init_process_group("nccl", rank=0, world_size=1, store=torch.distributed.HashStore())
    model = torch.nn.parallel.DistributedDataParallel(Model(64).cuda(), device_ids=[1])
    torch.compile(model)(torch.ones(4, 64, device="cuda")).sum().backward()
    torch.distributed.destroy_process_group()
"""
HAND_WRITTEN = """
    @torch.compile(fullgraph=True)
    def layer(a, b, c):
        matmul[(1, 1)](a.sin(), b, c, *SIZES, BM=128, BN=128, BK=64, num_stages=8)  # launches
        return c.relu()

    a, b, c, *SIZES = operands(128)
    layer(a, b, c)
"""
TIMED = """
    x = torch.ones(512, 512, device="cuda", dtype=torch.half)
    torch.compile(lambda x: x.softmax(-1), options={"triton.multi_kernel": 1})(x)  # either kernel
    combined = {"combo_kernels": True, "benchmark_combo_kernel": True}
    torch.compile(lambda x, y: (x.sin(), y.cos()), options=combined)(x, x[:100].clone())  # combined or not
    torch.compile(lambda x: x.exp(), options={"benchmark_fusion": True})(x)  # any fusion
    untimed = {"max_autotune": True, "benchmark_epilogue_fusion": False}
    torch.compile(lambda x, y: (x @ x) * y.T + y, options=untimed)(x, x.double())  # fused into the winner
    torch._inductor.runtime.benchmarking.benchmarker.benchmark_gpu(lambda: copied(x[0]))
"""
ALLOCATES = """
    import threading

    @triton.jit
    def described(x, SIZE: tl.constexpr):
        tile = tl.make_tensor_descriptor(x, [SIZE, SIZE], [SIZE, 1], [SIZE, SIZE])
        tile.store([0, 0], tile.load([0, 0]))

    doubled, x = torch.compile(lambda x: x * 2), torch.ones(32, 32, device="cuda")
    described[(1,)](doubled(x), 32)
    (thread := threading.Thread(target=lambda: described[(1,)](x, 16))).start()
    thread.join()
"""
DOUBLES = "torch.compile(lambda x: x * 2)(torch.ones(8, device='cuda'))"
WITHOUT_HOOK = f"""
    import torch._inductor.runtime.triton_helpers as helpers
    del helpers.set_driver_to_gpu
    assert {DOUBLES}.tolist() == [2] * 8
"""


def flex_launches(result):
    launches = result.json["runs"][0]["launches"]
    return [one for one in launches if (one["generated"] or {}).get("kind") == "flex_attention"]


def write_project(folder, library):
    (folder / "site-packages").mkdir()
    (folder / "site-packages/library.py").write_text(library)
    write_script(folder, TRAINING)


def library_line(folder, text):
    return "site-packages/" + line_of(folder / "site-packages/library.py", text)


def check(folder, *arguments, **environment):
    return cli("check", "-d", "rtx4090", "--format", "json", *arguments, "script.py", cwd=folder, **environment)


@pytest.fixture(scope="module")
def failure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flex")
    write_project(folder, LIBRARY)
    return folder, check(
        folder, "--retile", "--write-fixes", "fixes.toml", TORCHINDUCTOR_CACHE_DIR=folder / "own-cache"
    )


@pytest.mark.xdist_group("flex")
class TestFlexAttention:
    def test_it_fails_in_the_users_terms(self, failure):
        folder, result = failure
        backward = flex_launches(result)[-1]
        assert (result.code, result.json["runs"][0]["gaps"]) == (1, []), result.err
        assert (backward["verdict"], backward["generated"]["backward"]) == ("fails", True)
        assert backward["site"] == library_line(folder, "torch.compile")
        assert backward["generated"]["lines"] == [library_line(folder, "return flex_attention")]
        assert max(one["offset"] + one["size"] for one in backward["buffers"]) == backward["required"] > 101376
        assert "/inductor/" not in result.out
        assert not (folder / "own-cache").exists()

    def test_the_text_of_the_fix_passes_when_it_is_pasted(self, failure, tmp_path):
        failing = [one for one in flex_launches(failure[1]) if one["verdict"] == "fails"]
        (text,) = {one["closest"]["edits"][0]["text"].removeprefix("pass ") for one in failing}
        assert ast.literal_eval(text.removeprefix("kernel_options=")) == failing[-1]["closest"]["pastes"][0]["values"]
        write_project(tmp_path, LIBRARY.replace("block_mask=mask", f"block_mask=mask, {text}"))
        result = check(tmp_path)
        assert result.code == 0, result.out
        assert flex_launches(result)[-1]["required"] == failing[-1]["closest"]["shared"]

    def test_whoever_cannot_edit_the_library_is_told_another_way(self, failure):
        folder, result = failure
        assert flex_launches(result)[-1]["caller"].endswith(line_of(folder / "script.py", "library.attention"))
        (saved := folder / "saved.json").write_text(result.out)
        for name in ("text", "github"):
            assert "shmemdoctor run -- " in cli("report", "--format", name, saved).out, name

    def test_a_fixes_file_reaches_into_the_library(self, failure):
        result = check(failure[0], "--fixes", "fixes.toml")
        assert result.code == 0, result.out
        assert "to flex_attention_backward" in result.err

    def test_every_format_has_the_fix(self, failure):
        folder, result = failure
        (folder / "report.json").write_text(result.out)
        for name in ("text", "markdown", "html", "sarif"):
            assert "bwd_BLOCK_M1" in cli("report", "--format", name, folder / "report.json").out, name

    def test_run_heals_it(self, failure):
        folder, result = failure
        script = write_script(
            folder, f"    import stand_in_compiling as gpu{TRAINING}    print(gpu.launches)", "run.py"
        )
        healed = cli("run", "--", sys.executable, script, cwd=folder, TORCHINDUCTOR_CACHE_DIR=folder / "run-cache")
        assert healed.code == 0, healed.err
        backward = flex_launches(result)[-1]
        assert ast.literal_eval(healed.out)[backward["kernel"]] == backward["heal"]["shared"]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    bodies = {"model": MODEL, "reads": READS, "tuned": TUNED, "parallel": PARALLEL, "logs": LOGS, "attends": ATTENDS}
    bodies |= {"drops": DROPS, "timed": TIMED, "allocates": ALLOCATES}
    bodies |= {"hand_written": HAND_WRITTEN, "without_hook": WITHOUT_HOOK}
    return Batch(
        tmp_path_factory.mktemp("compiled"), bodies, devices={"allocates": "h100"}, gpus=2, thoroughness="quick"
    )


@pytest.mark.xdist_group("compiled")
class TestPrograms:
    def test_both_directions_of_each_graph_are_seen_at_the_calling_line(self, batch):
        site = batch.line("model", "# calls")
        seen = [one.generated for one in batch["model"].launches if one.site.endswith(site)]
        for operator, is_backward in (("_softmax", False), ("cos", False), ("sin", True)):
            assert any(operator in one.operators and one.backward == is_backward for one in seen), operator

    def test_a_model_with_its_optimizer_and_export_leaves_no_gap(self, batch):
        assert (batch["model"].verdict, list(batch["model"].gaps)) == ("fits", [])

    def test_a_second_shape_makes_dynamic_kernels(self, batch):
        generated = [one.generated for one in batch["model"].launches]
        assert len([one for one in generated if "_softmax" in one.operators and not one.backward]) == 2

    def test_an_output_that_is_read_is_computed_first(self, batch):
        (launch,) = [one for one in batch["reads"].launches if one.kernel == "copy"]
        assert (launch.configs[0].setting["BLOCK"], list(batch["reads"].gaps)) == (32, [])

    def test_printing_an_output_changes_nothing_for_dynamo(self, batch):
        assert (batch["logs"].verdict, list(batch["logs"].gaps)) == ("fits", [])

    def test_fused_attention_is_computed(self, batch):
        (launch,) = [one for one in batch["attends"].launches if one.kernel == "copy"]
        assert (launch.configs[0].setting["BLOCK"], list(batch["attends"].gaps)) == (16, [])

    def test_a_gap_inside_generated_code_names_the_users_line(self, batch):
        (gap,) = [one for one in batch["drops"].gaps if one.code == "uncomputed-value"]
        assert batch.line("drops", "# calls") in gap.message

    def test_a_candidate_that_overflows_is_no_failure(self, batch):
        launch = max(batch["tuned"].launches, key=lambda one: len(one.configs))
        assert batch["tuned"].verdict == "fits"
        assert len(launch.configs) > 10

    @pytest.mark.parametrize(("comment", "kernels"), [("# either kernel", 2), ("# combined or not", 3)])
    def test_each_kernel_that_timing_could_keep_is_measured(self, batch, comment, kernels):
        assert (
            len([one for one in batch["timed"].launches if one.site.endswith(batch.line("timed", comment))]) == kernels
        )

    def test_timing_that_could_hide_a_failure_is_a_gap(self, batch):
        any_fusion, fused = batch["timed"].gaps
        assert any_fusion.site.endswith(batch.line("timed", "# any fusion"))
        assert "overflows once operators are fused into it" in fused.message

    def test_what_inductors_timer_is_given_is_launched(self, batch):
        assert "copy" in [one.kernel for one in batch["timed"].launches]

    def test_a_compiled_kernel_leaves_its_thread_an_allocator(self, batch):
        assert [one.verdict for one in batch["allocates"].launches if one.kernel == "described"] == ["fits", "fails"]

    def test_data_parallel_is_followed_in_both_directions_on_the_second_gpu(self, batch):
        assert {one.generated.backward for one in batch["parallel"].launches} == {False, True}

    def test_a_hand_written_kernel_keeps_its_line(self, batch):
        (launch,) = [one for one in batch["hand_written"].launches if one.kernel.startswith("matmul")]
        assert launch.generated.lines[0].endswith(batch.line("hand_written", "# launches"))

    def test_a_missing_hook_is_a_gap_that_names_it(self, batch):
        (gap,) = [one for one in batch["without_hook"].gaps if one.code != "no-launch"]
        assert (batch["without_hook"].verdict, gap.code) == ("incomplete", "torch-compile")
        assert "lacks torch._inductor.runtime.triton_helpers.set_driver_to_gpu" in gap.message


def test_a_fused_kernel_is_fixed_by_an_option_of_inductor(tmp_path):
    """On a real device, this torch finds a way by itself, so the device is made smaller."""
    script = write_script(tmp_path, "torch.compile(lambda x: x + x.T)(torch.ones(1024, 1024, device='cuda'))")
    task = Task("transposes", Program("script", str(script)), replace(find_device("rtx4090"), shared_memory=2048))
    (run,) = measure([task], Options(), [Toolchain()], Progress()).runs
    (launch,) = run.launches
    (paste,) = launch.closest.pastes
    assert launch.closest.shared <= 2048 < launch.required
    assert (paste.keyword, paste.site.endswith(line_of(script, "torch.compile"))) == ("options", True)
