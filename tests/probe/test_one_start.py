"""A program starts again only for a value that can decide a launch, and that the next start can compute."""

import textwrap

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("one_start")

HEAD = """
@triton.jit
def opaque(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, 7;", "=r", [], tl.int32, True, 1))
@triton.jit
def count(out, TURNS: tl.constexpr = 1):
    for _ in range(TURNS):
        tl.store(out, tl.load(out) + 1)
n = torch.zeros(1, device="cuda")
"""
READ = "\nif n.item(): copied(n, 32)"
# Each has the words of its gap.
BEYOND_THE_CPU = {
    "inline_assembly": ("opaque[(1,)](n)", "inline_asm"),
    "behind_another_kernel": ("opaque[(1,)](n); n = copied(n)", "from opaque"),
    "large_grid": ("count[(1 << 24,)](n)", "more than 20 s"),
    "long_programs": ("count[(400,)](n, 2000)", "more than 20 s"),
    "many_launches": ("for _ in range(400): count[(1,)](n)", "launches behind it take more than 30 s"),
    "large_output": ("count[(1,)](n := torch.zeros(1 << 27, device='cuda')); n = n[0]", "output is too large"),
    "many_operators": (
        "x = torch.ones(2048, 2048, device='cuda')\nfor _ in range(200): x = x @ x\nn = x[0, 0]",
        "within the time limit",
    ),
    "much_memory": (
        "held = [torch.ones(1 << 26, device='cuda') for _ in range(20)]\nn = held[0][0]",
        "more than 4 GiB",
    ),
}
WITHIN_REACH = {
    "small": "count[(4,)](n)",
    "beside_what_is_not": "opaque[(1,)](n.clone()); count[(1,)](n)",
    "zeros_mislead": """
        @triton.jit
        def back(out, offset):
            tl.device_assert(tl.load(offset) > 0)
            tl.store(out + tl.load(offset) - 1, 1)
        back[(1,)](n, torch.ones(1, dtype=torch.int32, device="cuda"))
    """,
}
IN_A_LIBRARY = """
sys.path.insert(0, os.path.dirname(__file__) + '/site-packages')
import decoding
opaque[(1,)](n)
decoding.generate(n, copied)
"""


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecasts")
    (folder / "site-packages").mkdir()
    (folder / "site-packages/decoding.py").write_text("def generate(n, step):\n    if n.item(): step(n)")
    bodies = {**{name: body for name, (body, _) in BEYOND_THE_CPU.items()}, **WITHIN_REACH}
    bodies = {name: HEAD + textwrap.dedent(body) + READ for name, body in bodies.items()}
    return Batch(folder, {**bodies, "library": HEAD + IN_A_LIBRARY}, thoroughness="capture", timeout=30)


@pytest.mark.parametrize("name", BEYOND_THE_CPU)
def test_a_value_that_cannot_be_computed_is_a_gap_at_once(forecasts, name):
    (gap,) = forecasts[name].gaps
    assert gap.code == "uncomputed-value"
    assert BEYOND_THE_CPU[name][1] in gap.message
    assert ("smaller inputs" in gap.advice) == ("opaque" not in gap.message)
    assert not forecasts.starts_again(name)


@pytest.mark.parametrize("name", WITHIN_REACH)
def test_one_that_can_is_computed(forecasts, name):
    assert forecasts[name].gaps == ()
    assert forecasts.starts_again(name)
    assert forecasts[name].launches[-1].kernel == "copy"


def test_nobody_is_told_to_edit_an_installed_library(forecasts):
    (gap,) = forecasts["library"].gaps
    assert "constant" not in gap.advice
    assert "switch off what decoding needs the value for" in gap.advice
