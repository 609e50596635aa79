"""Helion, TileLang and CuTe DSL on a real H100 or H200, where they are installed."""

import importlib.util

import pytest
from support import SCRIPTS, cli, write_script

pytestmark = pytest.mark.gpu
with_helion, with_tilelang, with_cute = (
    pytest.mark.skipif(importlib.util.find_spec(name) is None, reason=f"{name} is not installed")
    for name in ("helion", "tilelang", "cutlass")
)
HELION = """
    os.environ["HELION_AUTOTUNE_BENCHMARK_SUBPROCESS"] = "0"  # which would import this script again
    import helion, helion_kernels as k
    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.half) / 8
    config = helion.Config(block_sizes=[256, 128, 256], num_stages=2, num_warps=8)
    kernel = helion.kernel(k.doubled_product, config=config)
    for _ in range(2):
        wanted = 2 * a @ b
        torch.testing.assert_close(kernel(a, b), wanted, atol=0.5, rtol=0.02)
    listed = [helion.Config(block_sizes=[128, 256, 64], num_stages=stages, num_warps=8) for stages in (6, 3)]
    torch.testing.assert_close(helion.kernel(k.matmul, configs=listed)(a, b), a @ b, atol=0.5, rtol=0.02)
"""
HELION_SIZED_BY_CONFIG = """
    import helion, helion_kernels as k
    x = torch.randn(256, 256, device="cuda")
    listed = [helion.Config(block_sizes=[rows, 64], num_warps=warps) for rows, warps in ((128, 1), (16, 8))]
    torch.testing.assert_close(helion.kernel(k.partial_sums, configs=listed)(x).sum(0), x.sum(0), atol=1e-3, rtol=1e-3)
    listed = [helion.Config(block_sizes=[rows, 64], num_warps=warps) for rows, warps in ((128, 1), (16, 8))]
    kernel = helion.kernel(k.scaled, configs=listed)
    for scale in (2.0, 3.0):
        assert torch.equal(kernel(x, scale), x * scale)
"""
HELION_COMPILED = """
    import helion, helion_kernels as k
    a, b = torch.randn(2, 512, 512, device="cuda", dtype=torch.half) / 8
    kernel = helion.kernel(k.matmul, config=helion.Config(block_sizes=[64, 64, 32]))
    for function in (kernel, torch.compile(lambda a, b: kernel(a, b), fullgraph=True)):
        torch.testing.assert_close(function(a, b), a @ b, atol=0.05, rtol=0.02)
"""
TILELANG = """
    import tilelang
    from tiled import *
    a, b = halves(128)
    configs = [dict(depth=256, stages=4), dict(depth=256, stages=5)]
    tuned = tilelang.autotune(configs=configs, supply_prog=lambda _: [a, b], ref_prog=torch.matmul, atol=0.2)(product)
    for kernel in (product(1024, stages=2), product(1024, tile=128, depth=128, stages=4), tuned(1024)):
        for _ in range(2):
            torch.testing.assert_close(kernel(a, b), a @ b, atol=0.2, rtol=0.02)
    x = torch.randn(512, 128, device="cuda")
    assert torch.equal(reversed_rows(x), x.flip(1))
"""
TILELANG_UNDECORATED = """
    from tiled import *
    a, b = halves(128)
    tuner = tilelang.autotuner.AutoTuner.from_kernel(undecorated, [dict(n=1024, stages=5)]).set_compile_args(out_idx=[-1])
    tuned = tuner.set_profile_args(supply_prog=lambda _: [a, b], ref_prog=torch.matmul, atol=0.2).run().kernel
    for kernel in (tuned, tilelang.compile(undecorated(1024, stages=4), out_idx=[-1])):
        torch.testing.assert_close(kernel(a, b), a @ b, atol=0.2, rtol=0.02)
"""
TILELANG_TILES = """
    from tiled import *
    x = torch.randn(1024, 128, device="cuda")
    results = [copier(1024)(512)(x), staged_copy(1024, 128, rows=512)(x), reversed_rows(x, 512).flip(1)]
    assert "blind" in sys.argv or all(torch.equal(one, x) for one in results)
"""
TILELANG_SWAPPED = """
    from tiled import *
    a, b = halves(128)
    kernel = tilelang.compile(product.get_tir(1024, depth=1024, stages=1), out_idx=[-1], execution_backend=sys.argv[1])
    kernel.get_profiler().assert_allclose(torch.matmul, [a, b], atol=0.2)
    graph, wanted = torch.cuda.CUDAGraph(), kernel(a, b)
    with torch.cuda.graph(graph):
        replayed = kernel(a, b)
    graph.replay()
    assert torch.equal(replayed, wanted)
    x, calls = torch.randn(512, 128, device="cuda"), torch.zeros(32, device="cuda", dtype=torch.int32)
    counted_copy(512)(x, y := torch.empty_like(x), calls)
    assert torch.equal(y, x.flip(0, 1)) and calls.tolist() == [1] * 32
"""
CUTE_SWAPPED = """
    from cute_kernels import *
    from cutlass.cute.runtime import from_dlpack
    x = torch.randn(600, 80000, device="cuda")
    y = torch.empty_like(x)
    for _ in range(2):
        reverse(from_dlpack(x), from_dlpack(y.zero_()))
        assert torch.equal(y, x.flip(1))
    given = [from_dlpack(one, enable_tvm_ffi=True) for one in (x[:300], y[:300])]
    cute.compile(reverse, *given, options="--enable-tvm-ffi")(x[:300], y[:300].zero_())
    assert torch.equal(y, x.flip(1))
    values = torch.arange(64.0, device="cuda")
    flip_static(from_dlpack(values), 2048, 240000)
    assert values.tolist() == list(range(63, -1, -1))
"""
TILELANG_WRONG = """
    import tilelang
    from tiled import *
    configs = [dict(stages=int(stages)) for stages in sys.argv[1:]]
    tilelang.autotune(configs=configs, supply_prog=lambda _: halves(128), ref_prog=lambda a, b: 9 + a @ b)(product)(1024)
"""


@pytest.fixture
def isolated(tmp_path):
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR", "SHMEMDOCTOR_CACHE_DIR")
    return lambda *words: cli(*words, cwd=tmp_path, **{name: tmp_path / name for name in names})


def executed(isolated, script):
    (run,) = isolated("check", "--execute", "--retile", "--format", "json", "--write-fixes", "fixes.toml", script).json[
        "runs"
    ]
    assert run["gaps"] == []
    assert all(launch["observed"]["agrees"] for launch in run["launches"])
    return run["launches"]


@with_helion
def test_execute_goes_on_with_helions_timed_fix_and_run_applies_it(tmp_path, isolated):
    script = write_script(tmp_path, HELION)
    failing, listed = executed(isolated, script)
    assert [(one["language"], one["verdict"]) for one in (failing, listed)] == [("helion", "fails"), ("helion", "fits")]
    assert failing["fastest"]["speed"]["method"] == "timed"
    result = isolated("run", "--fixes", "fixes.toml", script)
    assert (result.code, "doubled_product is launched with" in result.err) == (0, True), result.err


@with_helion
def test_execute_launches_the_config_for_which_helions_host_code_has_run(tmp_path, isolated):
    assert [one["verdict"] for one in executed(isolated, write_script(tmp_path, HELION_SIZED_BY_CONFIG))] == [
        "fits"
    ] * 2


@with_helion
def test_run_heals_helion_and_leaves_an_autotuner_that_has_a_config(tmp_path, isolated):
    script = write_script(tmp_path, HELION)
    for how in ("healed doubled_product: ", " as remembered: "):
        result = isolated("run", script)
        assert (result.code, result.err.count("shmemdoctor: healed"), how in result.err) == (0, 1, True), result.err


@with_helion
@pytest.mark.parametrize("kind", ["deep", "wide", "own_launcher", "no_config_fits", "own_list"])
def test_run_heals_helion_as_another_gpu(isolated, kind):
    result = isolated("run", "--device", "rtx4090", SCRIPTS / "helion_healed.py", kind)
    assert (result.code, "shmemdoctor: healed" in result.err) == (0, True), result.err


@with_helion
@pytest.mark.parametrize("command", [("run",), ("check", "--execute")])
def test_torch_compile_can_still_trace_helion(tmp_path, isolated, command):
    result = isolated(*command, write_script(tmp_path, HELION_COMPILED))
    assert result.code == 0, result.out + result.err


@with_tilelang
def test_execute_sees_what_tilelangs_driver_does_and_goes_on(tmp_path, isolated):
    launches = executed(isolated, write_script(tmp_path, TILELANG))
    assert sorted(one["verdict"] for one in launches) == ["fails", "fails", "fits", "fits"]


@with_tilelang
def test_tiles_that_were_found_on_a_virtual_gpu_are_applied_on_the_real_one(tmp_path, isolated):
    script = write_script(tmp_path, TILELANG_TILES)
    isolated("check", "--tune", "rows", "--tune", "tile", "--write-fixes", "fixes.toml", script, "blind")
    result = isolated("run", "--fixes", "fixes.toml", script)
    assert (result.code, result.err.count(" is built with ")) == (0, 3), result.err


@with_tilelang
@pytest.mark.parametrize(("body", "heals"), [(TILELANG, 3), (TILELANG_UNDECORATED, 2)], ids=["jit", "undecorated"])
def test_run_heals_a_tilelang_kernel_and_an_autotuner_with_no_config(tmp_path, isolated, body, heals):
    script = write_script(tmp_path, body)
    first, second = (isolated("run", script) for _ in range(2))
    assert (first.code, first.err.count("shmemdoctor: healed")) == (0, heals), first.err
    assert (second.code, second.err.count("shmemdoctor: healed")) == (0, second.err.count("as remembered")), second.err


@with_tilelang
@pytest.mark.parametrize(("stages", "told"), [((1, 2), False), ((4, 5), True)])
def test_a_result_that_the_authors_reference_refuses_still_ends_the_program(tmp_path, isolated, stages, told):
    result = isolated("run", write_script(tmp_path, TILELANG_WRONG), *stages)
    assert (result.code, "Auto-tuning failed" in result.err, "stages 4 -> 3" in result.err) == (1, True, told), (
        result.err
    )


@with_tilelang
@pytest.mark.parametrize("backend", ["tvm_ffi", "cython", "nvrtc"])
def test_run_swaps_tilelang_and_launches_no_kernel_twice(tmp_path, isolated, backend):
    script = write_script(tmp_path, TILELANG_SWAPPED)
    for remembered in (0, 2):
        result = isolated("run", script, backend)
        assert (result.code, result.err.count("B swapped"), result.err.count("as remembered")) == (0, 2, remembered), (
            result.err
        )


@with_cute
def test_run_swaps_cute(tmp_path, isolated):
    script = write_script(tmp_path, CUTE_SWAPPED)
    for remembered in (0, 3):
        result = isolated("run", script)
        assert (result.code, result.err.count("B swapped"), result.err.count("as remembered")) == (0, 3, remembered), (
            result.err
        )
        assert "Error" not in result.out


@with_tilelang
def test_execute_goes_on_with_tilelangs_heal_and_launches_no_kernel_twice(tmp_path, isolated):
    body = TILELANG_SWAPPED.partition("    x, calls")[2]
    product = (
        "a, b = halves(128); torch.testing.assert_close(product(1024, depth=1024)(a, b), a @ b, atol=0.2, rtol=0.02)"
    )
    script = write_script(tmp_path, f"    from tiled import *\n    {product}\n    x, calls{body}")
    (run,) = isolated("check", "--execute", "--format", "json", script).json["runs"]
    assert (run["gaps"], [bool(launch["heal"]["swapped"]) for launch in run["launches"]]) == ([], [True, True])
