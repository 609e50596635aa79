"""What is recorded of a launch, with the real compiler."""

import pytest
from support import Batch

SCRIPTS = {
    "alignment": """
        a, b, c, *sizes = operands()
        shifted = [torch.randn(256 * 256 + 1, dtype=torch.float16, device="cuda")[1:] for _ in range(2)]
        for left, right in ((a, b), shifted, (a, b)):
            matmul[tiles](left, right, c, *sizes, BM=32, BN=32, BK=32, num_stages=4)
    """,
    "tuned": """
        def prune(configs, named, **_):
            return [config for config in configs if config.kwargs["BM"] <= named["M"]]
        configs = [tile(64, 64, 128, 5), tile(32, 32, 32, 2), tile(512, 32, 32, 2), tile(16, 16, 32, 2)]
        tuned = triton.autotune(configs, key=["M"], prune_configs_by={"early_config_prune": prune})(matmul)
        for _ in range(3):
            tuned[tiles](*operands())
        assert tuned.best_config in configs
    """,
    "subclass": """
        class Saving(triton.runtime.Autotuner):
            def run(self, *args, **kwargs):
                result = super().run(*args, **kwargs)
                print("saved", self.configs_timings)
                return result
        Saving(matmul, matmul.arg_names, [tile(16, 16, 16, 1), tile(32, 16, 16, 1)], ["M"], None, None)[tiles](*operands())
    """,
    "heuristics": """
        # One tile follows the other: a search that kept the old value would find nothing.
        inner = triton.heuristics({"BK": lambda meta: meta["BM"] * 8})(matmul)
        inner[tiles](*operands(64, torch.float32), BM=64, BN=16, num_stages=1)
    """,
    "fixed_grid": """
        matmul[(2, 16)](*operands(dtype=torch.float32), BM=128, BN=16, BK=256, num_stages=1)
    """,
    "threads": "copy[(1,)](*operands()[:2], 64, BLOCK=64, num_warps=64)",
    "tensor_memory": "matmul[tiles](*operands(), BM=256, BN=512, BK=16, num_stages=1, num_warps=8)",
    "assertion": """
        @triton.jit
        def picky(x, BLOCK: tl.constexpr):
            tl.static_assert(BLOCK < 64, "too wide")
            tl.store(x + tl.arange(0, BLOCK), 1.0)
        x = torch.empty(128, device="cuda")
        triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 32)], key=[])(picky)[(1,)](x)
        picky[(1,)](x, BLOCK=64)
    """,
    "warmup": """
        kernel = matmul.warmup(*[torch.float16] * 3, 256, 256, 256, BM=32, BN=32, BK=32, num_stages=3, grid=(1,))
        kernel._init_handles()
        print(kernel.metadata.shared, kernel.n_regs > 0, ".entry matmul" in kernel.asm["ptx"])
        kernel[(8, 8, 1)](*operands(), 32, 32, 32)
    """,
    "fallback": """
        for depth in (5, 2):
            try:
                matmul[tiles](*operands(), BM=64, BN=64, BK=128, num_stages=depth)
                break
            except triton.OutOfResources as error:
                print(error.required)
    """,
    "swallowed": """
        try:
            overflow()
        except triton.OutOfResources:
            pass
    """,
    "cached_winner": """
        configs = [triton.Config({"BM": 64, "BN": 64}, num_stages=depth) for depth in (5, 2)]
        tuned = triton.autotune(configs, key=["M"])(matmul)
        tuned[tiles](*operands(), BK=16)
        tuned[tiles](*operands(), BK=128)
    """,
    "descriptor": """
        from triton.tools.tensor_descriptor import TensorDescriptor
        @triton.jit
        def through(source, target, SIDE: tl.constexpr):
            target.store([0, 0], source.load([0, 0]))
        def shape(named):
            named["source"].block_shape = named["target"].block_shape = [named["SIDE"]] * 2
        configs = [triton.Config({"SIDE": side}, pre_hook=shape) for side in (32, 64)]
        pair = [TensorDescriptor.from_tensor(tensor, [16, 16]) for tensor in operands()[:2]]
        triton.autotune(configs, key=[])(through)[(1,)](*pair)
    """,
    "gluon": """
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl
        @gluon.jit
        def staged(x, N: gl.constexpr):
            at = gl.arange(0, N, layout=gl.BlockedLayout([1], [32], [4], [0]))
            shared = gl.allocate_shared_memory(gl.float32, [N], gl.SwizzledSharedLayout(1, 1, 1, [0]), gl.load(x + at))
            gl.store(x + at, shared.load(gl.BlockedLayout([1], [32], [4], [0])))
        staged[(1,)](torch.empty(65536, device="cuda"), 65536)
    """,
    "nothing": "torch.ones(3, device='cuda').sum()",
}
DEVICES = {"tensor_memory": "b200", "descriptor": "h100", "gluon": "h100"}
pytestmark = pytest.mark.xdist_group("capture")


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    tune = {"heuristics": ("BM",), "fixed_grid": ("BM",), "alignment": ("BKK",)}
    return Batch(tmp_path_factory.mktemp("capture"), SCRIPTS, devices=DEVICES, tune=tune)


def test_a_launch_keeps_its_real_specialization_and_appears_once(batch):
    aligned, shifted = batch["alignment"].launches
    assert aligned.required > 2 * shifted.required


def test_a_misspelt_name_to_tune_is_warned_of(batch):
    assert "BKK to tune; did you mean BK?" in batch["alignment"].warnings[0].message


def test_every_config_that_survives_pruning_is_measured_and_one_is_compiled(batch):
    (launch,) = batch["tuned"].launches
    assert batch["tuned"].verdict == "fits"
    assert [(config.setting["BM"], config.fits) for config in launch.configs] == [(64, False), (32, True), (16, True)]
    assert [config.measured for config in launch.configs] == ["allocation", "allocation", "binary"]
    assert launch.required == launch.configs[1].shared


def test_a_subclass_of_the_autotuner_never_sees_made_up_timings(batch):
    assert (batch["subclass"].verdict, len(batch["subclass"].launches[0].configs)) == ("fits", 2)
    assert "saved" not in batch.output["subclass"]


def test_heuristics_are_evaluated_anew_for_each_candidate(batch):
    fix = batch["heuristics"].launches[0].closest
    assert fix.shared == (fix.setting["BM"] + 16) * fix.setting["BK"] * 4
    smallest = batch["heuristics"].launches[0].smallest
    assert smallest.setting["BM"] == 16
    assert smallest.setting["BK"] <= 128


def test_a_fixed_grid_is_scaled_with_the_tile_that_it_counts(batch):
    (launch,) = batch["fixed_grid"].launches
    assert (launch.closest.changed_from, launch.closest.basis, launch.rejected) == ({"BM": 128}, "code_and_test", ())
    assert [edit.text for edit in launch.closest.edits] == [
        "pass BM=64",
        "compute axis 0 of the grid for tiles of 64, not 128",
    ]
    assert "fixed-grid" not in [cause.code for cause in launch.causes]


def test_threads_and_tensor_memory_are_checked(batch):
    (launch,) = batch["threads"].launches
    assert (launch.verdict, launch.resource, launch.required, launch.available) == ("fails", "threads", 2048, 1024)
    assert launch.closest.setting["num_warps"] <= 32
    (launch,) = batch["tensor_memory"].launches
    if batch["tensor_memory"].triton.startswith("3.6."):  # it aborts on such a tile
        assert (launch.verdict, "512" in launch.problem.message) == ("broken", True)
        return
    assert launch.verdict == "fails"
    assert launch.configs[0].tensor_memory > 512


def test_only_an_autotuner_swallows_a_failed_assertion(batch):
    tuned, plain = batch["assertion"].launches
    assert (tuned.verdict, [config.fits for config in tuned.configs]) == ("fits", [False, True])
    assert plain.verdict == "broken"
    assert "too wide" in plain.problem.message


def test_a_warmed_up_kernel_answers_with_real_figures(batch):
    (launch,) = batch["warmup"].launches
    assert (batch["warmup"].verdict, launch.problem) == ("fits", None), [str(gap) for gap in batch["warmup"].gaps]
    assert batch.output["warmup"] == f"{launch.required} True True\n"


def test_a_script_that_handles_the_error_gets_it(batch):
    run = batch["fallback"]
    assert (run.verdict, batch.output["fallback"]) == ("fits", "131072\n")
    assert [warning.code for warning in run.warnings] == ["handled-overflow"]


def test_an_error_that_is_caught_without_a_fallback_still_fails(batch):
    assert batch["swallowed"].verdict == "fails"


def test_a_key_that_lets_a_winner_overflow_later_is_warned_of(batch):
    (warning,) = batch["cached_winner"].warnings
    assert warning.site.endswith(batch.line("cached_winner", "BK=128"))
    assert "add BK" in warning.advice


def test_descriptors_are_specialized_after_each_configs_hook(batch):
    small, large = batch["descriptor"].launches[0].configs
    assert 32 * 32 * 2 <= small.shared < 64 * 64 * 2 <= large.shared


def test_gluon_kernels_are_captured(batch):
    (launch,) = batch["gluon"].launches
    assert (launch.verdict, launch.required) == ("fails", 65536 * 4)


def test_a_script_that_launches_nothing_is_no_pass(batch):
    assert (batch["nothing"].verdict, batch["nothing"].gaps[0].code) == ("incomplete", "no-launch")


def test_the_tools_that_answer_a_script_are_not_taken_for_its_children(tmp_path):
    """Under --quick no examiner compiles the binary first, so the script's own worker must."""
    body = "print(copy.warmup(torch.int8, torch.int8, 8, BLOCK=2, num_warps=1, grid=(1,)).n_regs)"
    assert Batch(tmp_path, {"asks": body}, thoroughness="quick")["asks"].gaps == ()
