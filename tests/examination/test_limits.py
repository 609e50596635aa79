"""`check` shows the heals that `run` makes of long grids, registers and tensor memory, and names a missing dtype."""

import pytest
from support import Batch

from shmemdoctor.report import advice

pytestmark = pytest.mark.xdist_group("checked limits")
KERNELS = "from limit_kernels import *\nx = torch.empty(1 << 17, device='cuda')\n"
TUNED = "triton.autotune([triton.Config({'BLOCK': 64}), triton.Config({'BLOCK': 32})], key=[])(widen)"
BODIES = {
    "grids": "for grid in ((1, 70000), (1, 1, 70000), (65535, 65537)): widen[grid](x, x, 64)",
    "one_config": TUNED + "[lambda meta: (1, 3_000_000 // meta['BLOCK'])](x, x)",
    "overflows_too": "matmul[(1, 70000)](*operands(), BM=16, BN=16, BK=256, num_stages=9)",
    "caught": "try: widen[(1, 70000)](x, x, 64)\nexcept RuntimeError: widen[(70000,)](x, x, 64)",
    "amd": "widen[(1, 70000)](x, x, 64)",
    "fp8": TUNED + "[(1,)](x.to(torch.float8_e4m3fn), x)",
    "bf16": "doubled_by_hand[(1,)](x.bfloat16(), x.bfloat16())",
}
REGISTERS = "softmax[(2,)](x, x, 65536, num_warps=32, maxnreg=255)"
HEAVY = {
    "tensor_memory": "persistent[(1,)](*[x.half()] * 3, 32, 256, 256, num_warps=8, num_stages=2)",
    "large_total": "accumulate[(1,)](*[x.half()] * 3, 32, 256, 512, num_warps=8, num_stages=2)",
    "compiled_fp8": "torch.compile(lambda x: widen[(1,)](x, y := torch.empty(64, device='cuda'), 64) and None or y)"
    "(x.to(torch.float8_e4m3fn))",
    "compiled_bf16": "torch.compile(lambda x: x.sin())(x.bfloat16()); widen[(1,)](x, x, 64)",
    "flex": "from torch.nn.attention.flex_attention import flex_attention\n"
    "torch.compile(flex_attention, dynamic=True)(*[x.new_empty(70000, 1, 16, 16).half() for _ in range(3)])",
}
DEVICES = {"amd": "mi300x", "fp8": "a100", "compiled_fp8": "a100", "bf16": "t4", "compiled_bf16": "t4"}
DEVICES |= dict.fromkeys(("tensor_memory", "large_total"), "b200")


def checked(folder, bodies, **options):
    return Batch(
        folder, {name: KERNELS + body for name, body in bodies.items()}, devices=DEVICES, heals=True, **options
    )


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return checked(tmp_path_factory.mktemp("limits"), BODIES)


def test_each_long_axis_has_its_heal_or_its_reason(batch):
    second, third, huge = batch["grids"].launches
    assert [(one.verdict, one.heal.folded_axis, one.search) for one in (second, third)] == [
        ("fails", axis, "skipped") for axis in (1, 2)
    ]
    text = advice.brief(second, [batch["grids"].device])
    assert "axis 1 of its grid folded into axis 0. Each block sees" in text
    assert "edit: count that dimension along axis 0" in text
    assert (huge.heal, "2147483647 blocks" in huge.unhealed) == (None, True)
    assert "only on NVIDIA's GPUs" in batch["amd"].launches[0].unhealed


def test_the_config_that_is_refused_is_the_one_that_is_healed(batch):
    (launch,) = batch["one_config"].launches
    assert (launch.heal.config, launch.heal.folded_axis) == (1, 1)


def test_one_heal_serves_an_overflow_and_the_grid_behind_it(batch):
    (launch,) = batch["overflows_too"].launches
    assert (launch.resource, launch.heal.folded_axis, launch.is_refused_when_healed) == ("shared_memory", 1, False)
    assert launch.heal.stages < 9


def test_it_knows_when_run_would_leave_the_error_to_the_program(batch):
    assert batch["caught"].launches[0].heal.is_caught


def test_a_fixes_file_makes_a_launch_fit_only_if_it_is_healed(tmp_path):
    batch = checked(tmp_path, {"grids": BODIES["grids"], "registers": REGISTERS}, healed=("widen", "softmax"))
    assert [launch.verdict for launch in batch["grids"].launches] == ["fits", "fits", "fails"]
    assert [(launch.remedy, launch.causes) for launch in batch["grids"].launches[:2]] == [(None, ())] * 2
    assert (batch["registers"].verdict, batch["registers"].launches[0].heal.registers) == ("fits", 64)


@pytest.mark.parametrize("dtype", ["fp8", "bf16"])
def test_a_missing_dtype_is_named_and_nothing_is_searched(batch, dtype):
    (launch,) = batch[dtype].launches
    assert (launch.verdict, launch.search, launch.unhealed) == ("broken", "skipped", None)
    text = advice.brief(launch, [batch[dtype].device])
    assert f"{launch.kernel} uses {dtype}" in text
    assert "fix: use torch.float16" in text


@pytest.mark.download
@pytest.mark.exhaustive
def test_the_heals_that_take_long_to_compile(tmp_path):
    batch = checked(tmp_path, HEAVY, healed=("persistent", "accumulate"))  # which spares the search for edits
    assert batch["tensor_memory"].launches[0].heal.changes == ["stages 2 -> 1"]
    assert batch["large_total"].launches[0].heal.changes == ["older matrix instructions"]
    assert batch["compiled_fp8"].launches[0].causes[0].code == "missing-dtype"
    assert (batch["compiled_bf16"].verdict, batch["compiled_bf16"].warnings[0].code) == ("fits", "missing-dtype")
    assert batch["flex"].launches[-1].heal.folded_axis
