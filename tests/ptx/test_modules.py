"""Swap for the modules of other compilers, with several kernels and with static arrays."""

import re

import pytest
from ptx.assembler import assemble
from ptx.block import Block
from ptx.programs import THREADS, module

from shmemdoctor.ptx import UnswappableError, swap_kernels
from shmemdoctor.system import cuobjdump

# Each thread writes to both static arrays and to both ends of the dynamic one, and reads what its mirror has written.
EXCHANGE = """
.shared .align 8 .b8 inner[256];
mov.u32 %r0, %tid.x; shl.b32 %r1, %r0, 2; sub.s32 %r2, 252, %r1; ld.param.u64 %rd0, [out];
mov.u32 %r3, outer; mov.u32 %r4, inner; mov.u32 %r5, global_smem; add.s32 %r6, %r5, 7936;
""" + "".join(
    f"add.s32 %r1{at}, %r{at}, %r1; mad.lo.s32 %r2{at}, %r0, 8, {at}; st.shared.b32 [%r1{at}], %r2{at};\n"
    for at in range(3, 7)
)
READS = "bar.sync 0; ld.shared.b32 %r50, [inner+8];\n" + "".join(
    f"add.s32 %r3{at}, %r{at}, %r2; ld.shared.b32 %r4{at}, [%r3{at}]; mad.lo.s32 %r6{at}, %r4{at}, 1024, %r50;"
    f"mad.wide.u32 %rd{at}, %r1, 8, %rd0; st.global.b32 [%rd{at}+{4 * at}], %r6{at};\n"
    for at in range(3, 7)
)
OUTER = ".shared .align 4 .b32 outer[64];"
DYNAMIC = 8192


def swapped(ptx, limit, **dynamic):
    return swap_kernels(ptx, dynamic, limit, multiprocessors=1, capacity=limit)


def with_twin(ptx):
    return ptx + ptx[ptx.index(".visible") :].replace("kernel(", "twin(").replace("inner", "other")


@pytest.mark.parametrize("limit", [256, 2048, 8192])
def test_static_and_dynamic_arrays_stay_apart(limit):
    ptx, kernels = swapped(module(EXCHANGE + READS, OUTER), limit, kernel=DYNAMIC)
    assert kernels["kernel"].shared <= limit
    stored = Block(ptx.replace("__swap0_shared", "global_smem").replace("__swap0_", "__swap_"), limit).run()
    mirrored = [(8 * (THREADS - 1 - thread) + at) * 1024 + 2 * 8 + 4 for thread in range(THREADS) for at in range(3, 7)]
    assert sorted(stored.values()) == sorted(mirrored)


@pytest.mark.parametrize(("sizes", "expected"), [((8192, 64), ["kernel"]), ((8192, 4000), ["kernel", "twin"])])
def test_only_the_kernels_that_need_it_are_swapped_and_those_keep_no_static_memory(tmp_path, sizes, expected):
    ptx, kernels = swapped(with_twin(module(EXCHANGE + READS, OUTER)), 4096, kernel=sizes[0], twin=sizes[1])
    assert list(kernels) == expected
    static = {one.name: one.static_shared(9) for one in cuobjdump.usage_of(assemble(ptx, 90), str(tmp_path))}
    assert static == {"kernel": 0, "twin": 0 if "twin" in expected else 512}
    assert len(re.findall(r"\.b8 __swap\d_space", ptx)) == len(expected)


def test_the_static_arrays_count_against_the_limit():
    ptx = module(EXCHANGE + READS, OUTER)
    assert [bool(swapped(ptx, DYNAMIC + more, kernel=DYNAMIC)[1]) for more in (511, 512)] == [True, False]


@pytest.mark.parametrize(
    ("body", "before", "reason"),
    [
        (
            "",
            ".func (.param .b32 r) where() { .reg .b32 %a; mov.u32 %a, outer; st.param.b32 [r], %a; ret; }",
            "inlined",
        ),
        ("", ".global .u64 kept = generic(outer);", "inlined"),
        ("{ .shared .align 8 .b8 inner[512]; }", "", "same name"),
        ("cvta.shared.u64 %rd9, inner; st.b32 [%rd9], 1;", "", "cvta"),
    ],
)
def test_an_array_that_is_lost_from_sight_is_refused(body, before, reason):
    with pytest.raises(UnswappableError, match=reason):
        swapped(module(EXCHANGE + body + READS, OUTER + before), 4096, kernel=DYNAMIC)
