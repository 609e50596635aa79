"""`run` on a real H100 or H200, as itself and as an RTX 4090. Each script compares its results with torch's."""

import os
import subprocess
import sys

import pytest
from support import SCRIPTS, cli, write_script

pytestmark = pytest.mark.gpu
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "SHMEMDOCTOR_CACHE_DIR")
AS_RTX4090 = ("--device", "rtx4090")


@pytest.fixture
def caches(tmp_path):
    return {name: str(tmp_path / name) for name in CACHES}


@pytest.fixture
def run(tmp_path, caches):
    def run_(*words, **environment):
        result = cli("run", *words, cwd=tmp_path, **caches, **environment)
        assert result.code == 0, result.err[-4000:]
        return result

    return run_


@pytest.mark.parametrize(
    "kinds",
    [
        ("deep", "wide", "direct_run", "loop_depth", "kept_handle", "threads", "hooks", "gluon", "failing_backend"),
        ("no_config_fits", "one_config_fits", "own_fallback", "last_fallback"),
    ],
)
def test_each_way_to_launch_gives_the_right_product(run, kinds):
    assert run(*AS_RTX4090, SCRIPTS / "healed.py", *kinds).err.count("shmemdoctor: healed") >= 4


def test_hopper_falls_back_to_older_instructions(run):
    assert "older matrix instructions" in run(SCRIPTS / "healed.py", "descriptors").err


GRAPHS = """
    a, b, c, *sizes = operands(1024)
    for depth, stages, is_warmed_up in ((256, 6, True), (512, 1, False)):
        launch = lambda: matmul[tiles](a, b, c, *sizes, BM=64, BN=64, BK=depth, num_stages=stages)
        if is_warmed_up:
            launch()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch()
        for _ in range(2):
            a.normal_(); graph.replay()
            torch.testing.assert_close(c, a @ b, atol=0.2, rtol=0.02)
    print(torch.cuda.get_device_name())
"""


def test_it_heals_before_a_capture_and_swaps_inside_one(run, tmp_path):
    script = write_script(tmp_path, GRAPHS)
    for how in ("healed matmul: ", "healed matmul as remembered: "):
        result = run("--device", "a10", script)
        assert (result.out, result.err.count(how), result.err.count("B swapped")) == ("NVIDIA A10\n", 2, 1)


FULL = """
    given = operands(1024)
    launch = lambda: matmul[tiles](*given, BM=64, BN=128, BK=1024, num_stages=1, num_warps=8)
    copied(given[0])
    hoard, size = [], 1 << 36
    while size >= 1 << 21:
        try:
            hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size >>= 1
    try:
        launch()
    except triton.OutOfResources:
        print("refused")
    hoard.clear(); torch.cuda.empty_cache()
    launch()
    torch.testing.assert_close(given[2], given[0] @ given[1], atol=0.2, rtol=0.02)
"""


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it takes all of the GPU's memory: use -n 0")
def test_with_no_room_for_the_swap_space_the_error_stands_until_there_is(run, tmp_path):
    result = run(*AS_RTX4090, "--always", "matmul", write_script(tmp_path, FULL))
    assert (result.out, "of swap space, could not be loaded" in result.err) == ("refused\n", True), result.err


FLEX = """
    from torch._inductor.async_compile import AsyncCompile
    from torch.nn.attention.flex_attention import flex_attention

    AsyncCompile.wait_pool_ready()
    width, mode, options = int(sys.argv[1]), sys.argv[2], eval(sys.argv[3])
    q, k, v = (torch.randn(1, 2, 256, width, device="cuda", dtype=torch.half, requires_grad=True) for _ in range(3))
    wanted = (q.float() @ k.float().mT / width**0.5).softmax(-1) @ v.float()
    found = torch.compile(flex_attention, mode=mode)(q, k, v, kernel_options=options).float()
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0.01)
    if "backward" in sys.argv:
        gradients = [torch.autograd.grad(one.square().sum(), (q, k, v)) for one in (found, wanted)]
        torch.testing.assert_close(*gradients, atol=0.05, rtol=0.05)
"""
DEEP_TILES = "dict(BLOCK_M=128, BLOCK_N=128, num_stages=5, num_warps=8)"


def test_flex_attention_that_a_worker_compiled_for_another_gpu_is_healed(run, tmp_path):
    words = (*AS_RTX4090, write_script(tmp_path, FLEX), 256, "default", "None", "backward")
    assert "shmemdoctor: healed triton_" in run(*words, TORCHINDUCTOR_COMPILE_THREADS=2).err


@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_the_static_launcher_and_the_caches_serve_every_later_start(run, caches, tmp_path, mode):
    """The first start is the user's crash, which leaves its own entries in the caches."""
    words = [str(word) for word in (write_script(tmp_path, FLEX), 256, mode, DEEP_TILES)]

    def alone():
        return subprocess.run([sys.executable, *words], env=os.environ | caches, capture_output=True, text=True)

    if (crash := alone()).returncode == 0:
        pytest.skip("this torch tries one stage by itself")
    assert "out of resource" in crash.stderr
    assert "shmemdoctor: healed triton_" in run(*words, TORCHINDUCTOR_COMPILE_THREADS=2).err
    assert "as remembered" in run(*words).err
    assert "out of resource" in alone().stderr


HAND_WRITTEN = """
    tuned = triton.autotune([tile(64, 64, 512, 3), tile(64, 128, 512, 2)], key=[])(triton.jit(matmul.fn))

    @torch.compile(fullgraph=True, mode=sys.argv[1])
    def layer(a, b):
        c, d = torch.empty_like(a), torch.empty_like(a)
        matmul[(16, 16)](a, b, c, 1024, 1024, 1024, BM=64, BN=64, BK=128, num_stages=5)
        tuned[tiles](a, b, d, 1024, 1024, 1024)
        return c + d

    for _ in range(3):
        a, b, *_ = operands(1024)
        torch.testing.assert_close(layer(a, b), 2 * (a @ b), atol=0.5, rtol=0.02)
"""


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_hand_written_kernels_in_a_graph_are_healed_at_each_start(run, tmp_path, mode):
    script = write_script(tmp_path, HAND_WRITTEN)
    first, second = (run(*AS_RTX4090, script, mode).err for _ in range(2))
    assert ("B swapped" in first, "healed matmul: " in second, "as remembered" in second) == (True, False, True)


def test_execute_goes_on_with_the_heals_and_a_file_of_them_passes(tmp_path, caches):
    body = """
        for options in ({"BK": 256, "num_stages": 6}, {"BK": 512, "num_stages": 1}):
            a, b, c, *sizes = operands(1024)
            matmul[tiles](a, b, c, *sizes, BM=64, BN=64, **options)
            torch.testing.assert_close(c, a @ b, atol=0.2, rtol=0.02)
    """
    script, flags = write_script(tmp_path, body), ("check", "-d", "rtx4090", "--execute", "--format", "json")
    for fixes, verdict in (("--write-fixes", "fails"), ("--fixes", "fits")):
        (found,) = cli(*flags, fixes, "fixes.toml", script, cwd=tmp_path, **caches).json["runs"]
        seen = [(one["verdict"], one["observed"]["agrees"], one["heal"]["swapped"] > 0) for one in found["launches"]]
        assert (found["gaps"], seen) == ([], [(verdict, True, False), (verdict, True, True)])


def test_execute_goes_on_with_the_heal_of_flex_attention(tmp_path, caches):
    words = ("-d", "rtx4090", "--execute", "--format", "json", write_script(tmp_path, FLEX), 256, "default", DEEP_TILES)
    (found,) = cli("check", *words, cwd=tmp_path, **caches).json["runs"]
    assert (found["gaps"], [bool(one["heal"]) for one in found["launches"] if one["verdict"] == "fails"]) == (
        [],
        [True],
    )


def test_mla_runs_on_a_t4():
    (found,) = cli("reproduce", "mla-decode", "-d", "t4", "--execute", "--format", "json").json["runs"]
    (launch,) = found["launches"]
    assert (found["gaps"], launch["closest"], launch["heal"]["execution"]["correct"]) == ([], None, True)
