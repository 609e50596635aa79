"""What is recorded of a launch, with the real compiler."""

import pytest
from support import TRITON, Batch, cli, since_triton

BEST = """
        tuned = triton.autotune([tile(16, 16, 16, 2), tile(64, 16, 16, 2)], key=[])(matmul)
        tuned[tiles](*operands())
        best = tuned.best_config
"""
OWN_TUNER = """
        def launch(stages, depth=16, size=256):
            matmul[tiles](*operands(size), BM=64, BN=64, BK=depth, num_stages=stages)
        def benched(*setting):
            return triton.testing.do_bench(lambda: launch(*setting))
        def between_events(*setting):
            launch(*setting)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(); launch(*setting); end.record()
            return torch.tensor([start.elapsed_time(end)]).median().item()
        def handle(stages, depth=16, rows=64):
            kernel = matmul.warmup(*operands(), BM=rows, BN=64, BK=depth, num_stages=stages, grid=(4, 4))
            return lambda: kernel[(4, 4, 1)](*operands(), rows, 64, depth)
        def by_handle(stages=3, rows=64):
            return triton.testing.do_bench(handle(stages, rows=rows))
"""
STARRED = """
        @triton.jit
        def starred(a, b, c, *sizes, BK: tl.constexpr):
            rows, inner, total = tl.arange(0, 128), tl.arange(0, BK), tl.zeros((128, 128), tl.float32)
            for k in range(0, sizes[1], BK):
                x = tl.load(a + rows[:, None] * sizes[1] + (k + inner)[None, :])
                total = tl.dot(x, tl.load(b + (k + inner)[:, None] * sizes[0] + rows[None, :]), total)
            tl.store(c + rows[:, None] * sizes[0] + rows[None, :], total)
        a, b = torch.randint(2, (2, 128 * 512), device="cuda").half()
        starred[(1,)](a, b, c := torch.empty(128, 128, device="cuda"), 128, 512, BK=256, num_stages=1, num_warps=8)
"""
# These scripts need what came with a later Triton than the oldest.
SINCE = {
    "tensor_memory": (3, 3),
    "descriptor": (3, 4),
    "gluon": (3, 4),
    "starred_outputs": (3, 8),
    "starred_sizes": (3, 9),
}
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
    "unaligned_winner": """
        tuned = triton.autotune([tile(64, 64, 128, depth) for depth in (5, 2)], key=["M"])(matmul)
        a, b, c, *sizes = operands()
        shifted = [torch.randn(256 * 256 + 1, dtype=torch.float16, device="cuda")[1:] for _ in range(2)]
        for left, right in (shifted, (a, b)):
            tuned[tiles](left, right, c, *sizes)
    """,
    "pruned_to_one": """
        configs = [triton.Config({"BM": side, "BN": side}, num_stages=5) for side in (64, 128, 16)]
        prune = {"early_config_prune": lambda configs, _, **given: configs[:2] if given["BK"] == 16 else configs[2:]}
        tuned = triton.autotune(configs, key=["M"], prune_configs_by=prune)(matmul)
        for depth in (16, 128):
            tuned[tiles](*operands(), BK=depth)
    """,
    "winners_grid": """
        prune = {"early_config_prune": lambda configs, named, **_: configs if named["n"] < 999 else configs[1:]}
        configs = [triton.Config({"BLOCK": size}) for size in (2, 64)]
        tuned = triton.autotune(configs, key=[], prune_configs_by=prune)(copy)
        for n in (256, 1 << 18):
            tuned[lambda meta: (1, n // meta["BLOCK"])](*torch.ones(2, 256, device="cuda"), n)
    """,
    "short_lived_tuners": """
        configs = [triton.Config({"BM": 64, "BN": 64}, num_stages=depth) for depth in (5, 2)]
        for depth in (16, 128) * 4:  # a later one may get the address of an earlier
            triton.autotune(configs, key=["M"])(matmul)[tiles](*operands(), BK=depth)
    """,
    "loser_overflows": """
        configs = [triton.Config({"BM": 64, "BN": 64}, num_stages=depth) for depth in (5, 2)]
        tuned = triton.autotune(configs, key=["M"])(matmul)
        tuned[tiles](*operands(), BK=128)  # five stages cannot win here
        tuned[tiles](*operands(), BK=256)
    """,
    "best_config_launched": BEST
    + """
        depth = triton.cdiv(2048, best.kwargs["BM"])
        matmul[tiles](*operands(), BM=64, BN=64, BK=depth, num_stages=5, num_warps=best.num_warps)
    """,
    "best_config_branch": BEST + "        if best.kwargs['BM'] < 32: overflow()",
    "best_config_as_key": BEST + "        {16: overflow, 64: print}[best.kwargs['BM']]()",
    "best_config_divided": BEST + "        if divmod(100, best.kwargs['BM'])[0] > 1: overflow()",
    "own_winner": OWN_TUNER + "        launch(min((2, 5), key=benched), 128)",
    "own_winner_by_events": OWN_TUNER + "        launch(min((2, 5), key=between_events), 128)",
    "own_winner_timed_by_handle": OWN_TUNER + "        launch(min((2, 5), key=by_handle), 128)",
    "own_winner_launched_by_handle": OWN_TUNER + "        handle(min((2, 5), key=by_handle), 128)()",
    "own_winners_handle_reused": OWN_TUNER + "        handle(min((2, 5), key=by_handle))()",
    "own_tile_by_handle": OWN_TUNER + "        handle(3, 128, min((32, 256), key=lambda rows: by_handle(rows=rows)))()",
    "own_tiles_handle_reused": OWN_TUNER + "        handle(3, 16, min((32, 256), key=lambda n: by_handle(rows=n)))()",
    "own_winner_timed": OWN_TUNER
    + """
        best = min((2, 5), key=benched)
        print(triton.testing.do_bench(lambda: launch(best, 128)))
    """,
    "own_winners_all_fit": OWN_TUNER + "        launch(min((2, 5), key=benched), 32)",
    "own_tuner_for_each_size": OWN_TUNER
    + """
        def tried(*setting):
            try: return between_events(*setting)
            except triton.OutOfResources: return float("inf")
        for depth, size in ((16, 256), (128, 512)):
            launch(min((2, 5), key=lambda stages: tried(stages, depth, size)), depth, size)
    """,
    "own_tuner_in_two_passes": OWN_TUNER
    + """
        def tried(*setting):
            try: benched(*setting)
            except triton.OutOfResources: return float("inf")
            return between_events(*setting)
        for depth, size in ((16, 256), (128, 512)):
            launch(min((2, 5), key=lambda stages: tried(stages, depth, size)), depth, size)
    """,
    "tried_and_none_chosen": OWN_TUNER
    + """
        for stages in (2, 5, 2):
            try: launch(stages, 128)
            except triton.OutOfResources: pass
    """,
    "benchmark_of_chosen_settings": OWN_TUNER
    + """
        print([benched(*setting) for setting in ((2, 16), (5, 16), (2, 128))])
    """,
    "settings_timed_together": OWN_TUNER
    + """
        triton.testing.do_bench(lambda: (launch(2), launch(5)))
        launch(2, 128)
    """,
    "settings_never_timed": OWN_TUNER
    + """
        for setting in ((2, 16), (5, 16), (2, 128)):
            torch.cuda.Event().record()
            launch(*setting)
    """,
    "best_config_kept": BEST
    + """
        import copy, json, math, pickle
        print(best, json.dumps(best.kwargs), pickle.loads(pickle.dumps(best)).kwargs, copy.deepcopy(best).num_warps)
        assert best.kwargs["BM"] >= 32
        if best.kwargs["BM"] >= 16:
            copied(torch.ones(64, device="cuda")[: math.ceil(256 / best.kwargs["BM"])])
    """,
    "starred_outputs": """
        @triton.jit
        def raise_flags(*flags):
            tl.store(flags[0], 1)
            tl.store(flags[1], 1)
        first, second = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
        raise_flags[(1,)](first, second)
        if second.item():
            overflow()
    """,
    "starred_sizes": STARRED,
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
pytestmark = [pytest.mark.each_triton, pytest.mark.xdist_group("capture")]


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    tune = {"heuristics": ("BM",), "fixed_grid": ("BM",), "alignment": ("BKK",)}
    scripts = {name: body for name, body in SCRIPTS.items() if SINCE.get(name, TRITON) <= TRITON}
    return Batch(tmp_path_factory.mktemp("capture"), scripts, devices=DEVICES, tune=tune)


def needs(name):
    return since_triton(*SINCE[name])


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


def test_threads_are_checked(batch):
    (launch,) = batch["threads"].launches
    assert (launch.verdict, launch.resource, launch.required, launch.available) == ("fails", "threads", 2048, 1024)
    assert launch.closest.setting["num_warps"] <= 32


@needs("tensor_memory")
def test_tensor_memory_is_checked(batch):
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


@pytest.mark.parametrize(
    ("name", "count", "advice"),
    [
        ("cached_winner", "1 of the 2", "add BK"),
        ("unaligned_winner", "1 of the 2", "alignment"),
        ("pruned_to_one", "2 of the 2", "add BK"),
        ("winners_grid", "1 of the 2", "autotune key"),
    ],
)
def test_a_key_that_lets_a_winner_fail_later_is_a_gap(batch, name, count, advice):
    (gap,) = batch[name].gaps
    assert (batch[name].verdict, gap.code, count in gap.message, advice in gap.advice) == (
        "incomplete",
        "autotune-key",
        True,
        True,
    )


def test_the_gap_is_at_the_later_launch_also_under_quick(tmp_path):
    quick = Batch(tmp_path, {"later": SCRIPTS["cached_winner"]}, thoroughness="quick")
    (gap,) = quick["later"].gaps
    assert gap.site.endswith(quick.line("later", "BK=128"))


def test_two_autotuners_share_no_winner(batch):
    assert batch["short_lived_tuners"].verdict == "fits"


def test_a_config_that_cannot_win_may_overflow_later(batch):
    assert (batch["loser_overflows"].verdict, len(batch["loser_overflows"].launches)) == ("fits", 2)


def test_a_launch_that_takes_its_setting_from_best_config_is_checked_for_each_winner(batch):
    run = batch["best_config_launched"]
    _, other, chosen = run.launches
    assert [(one.configs[0].setting["BK"], one.verdict) for one in (other, chosen)] == [(128, "fails"), (32, "fits")]
    assert (other.causes[0].code, run.gaps) == ("other-winner", ())


@pytest.mark.parametrize("name", ["best_config_branch", "best_config_as_key", "best_config_divided"])
def test_a_branch_on_best_config_is_a_gap(batch, name):
    (gap,) = batch[name].gaps
    assert (gap.code, gap.site.endswith(batch.line(name, "overflow"))) == ("decided-by-timing", True)


@pytest.mark.parametrize(
    "name",
    [
        "own_winner",
        "own_winner_by_events",
        "own_winner_timed",
        "own_winner_timed_by_handle",
        "own_winner_launched_by_handle",
    ],
)
def test_a_winner_of_the_programs_own_tuner_that_can_overflow_later_is_a_gap(batch, name):
    (gap,) = batch[name].gaps
    assert (gap.code, "num_stages=5, which may be the fastest" in gap.message) == ("decided-by-timing", True)


@pytest.mark.parametrize(
    "name",
    [
        "own_winners_all_fit",
        "own_winners_handle_reused",
        "own_tiles_handle_reused",
        "own_tuner_for_each_size",
        "own_tuner_in_two_passes",
        "benchmark_of_chosen_settings",
        "settings_timed_together",
        "settings_never_timed",
    ],
)
def test_timing_that_cannot_lead_to_an_overflow_passes(batch, name):
    assert (batch[name].verdict, batch[name].gaps) == ("fits", ())


def test_a_tuned_tile_that_a_handle_cannot_be_rebuilt_with_is_a_gap(batch):
    (gap,) = batch["own_tile_by_handle"].gaps
    assert gap.message.endswith("BM=256, which may be the fastest there, could not be measured here")


def test_an_overflow_among_the_tried_settings_is_handled_only_if_one_is_then_chosen(batch):
    assert [warning.code for warning in batch["own_tuner_for_each_size"].warnings] == ["handled-overflow"]
    assert batch["tried_and_none_chosen"].verdict == "fails"


def test_best_config_may_be_printed_saved_and_used_where_all_winners_agree(batch):
    assert (batch["best_config_kept"].verdict, batch["best_config_kept"].gaps) == ("fits", ())
    assert '{"BM": 64, "BN": 16, "BK": 16}' in batch.output["best_config_kept"]


@needs("starred_outputs")
def test_every_starred_tensor_counts_as_written(batch):
    assert (batch["starred_outputs"].verdict, batch["starred_outputs"].gaps) == ("fails", ())


@needs("starred_sizes")
def test_a_tile_after_starred_arguments_is_turned_and_applied_by_name(batch, tmp_path):
    fix = batch["starred_sizes"].launches[0].closest
    assert (fix.changed_from, fix.setting["BK"], fix.evidence) == ({"BK": 256}, 128, "interpreted")
    script, fixes = batch.paths["starred_sizes"], tmp_path / "fixes.toml"
    cli("check", "-d", "rtx4090", "--retile", "--prefer", "closest", "--write-fixes", fixes, script)
    script.write_text(script.read_text() + "assert (c == a.view(128, 512).float() @ b.view(512, 128).float()).all()")
    assert cli("check", "-d", "rtx4090", "--quick", "--fixes", fixes, script).code == 0


@needs("descriptor")
def test_descriptors_are_specialized_after_each_configs_hook(batch):
    small, large = batch["descriptor"].launches[0].configs
    assert 32 * 32 * 2 <= small.shared < 64 * 64 * 2 <= large.shared


@needs("gluon")
def test_gluon_kernels_are_captured(batch):
    (launch,) = batch["gluon"].launches
    assert (launch.verdict, launch.required) == ("fails", 65536 * 4)


def test_a_script_that_launches_nothing_is_no_pass(batch):
    assert (batch["nothing"].verdict, batch["nothing"].gaps[0].code) == ("incomplete", "no-launch")


def test_the_tools_that_answer_a_script_are_not_taken_for_its_children(tmp_path):
    """Under --quick no examiner compiles the binary first, so the script's own worker must."""
    body = "print(copy.warmup(torch.int8, torch.int8, 8, BLOCK=2, num_warps=1, grid=(1,)).n_regs)"
    assert Batch(tmp_path, {"asks": body}, thoroughness="quick")["asks"].gaps == ()
