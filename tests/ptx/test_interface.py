"""What swap returns with a window, and what it refuses."""

import re

import pytest
from ptx.programs import RandomProgram, module, only_a_window

from shmemdoctor.ptx import Swapped, UnswappableError, swap

pytestmark = pytest.mark.quick
BASE = "mov.u32 %r0, %tid.x; mov.u32 %r1, global_smem; cvt.u64.u32 %rd1, %r1;"
STORE = f"{BASE} st.shared.b32 [%r1], %r0;"


def swapped(ptx, shared=16384, limit=8192, multiprocessors=10, capacity=65536):
    with only_a_window():
        return swap(ptx, shared, limit, multiprocessors=multiprocessors, capacity=capacity)


def wgmma(address):
    """A product whose operand b covers 1,024 bytes at `address`."""
    return f"""{BASE} add.s32 %r2, %r1, {address}; bfe.u32 %r2, %r2, 4, 14; cvt.u64.u32 %rd2, %r2;
        or.b64 %rd2, %rd2, 0x4000004000000000;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r4,%r5,%r6,%r7}}, {{%r0,%r0,%r0,%r0}}, %rd2, 1, 1, 1, 0;"""


def test_a_kernel_that_fits_is_left_alone():
    assert swapped("anything", 100, 100) == Swapped("anything", 100, 0, 0)


def test_the_worked_example_is_true():
    below, inside, above, top = (f"ld.shared.b32 %r2, [%r1+{kib * 1024}];" for kib in (15, 20, 48, 80))
    body = f"{BASE} {inside} ld.shared.b32 %r2, [%r9]; again: {below} {above} {top} @%p0 bra again;"
    result = swapped(module(body), 98304, 65536, multiprocessors=40)
    assert (result.shared, result.swapped) == (65536, 32768)
    assert f"ld.shared.b32 %r2, [%swap_a0+{15 * 1024}]" in result.ptx
    assert f"ld.global.b32 %r2, [%swap_global+{(20 - 16) * 1024}]" in result.ptx
    assert f"ld.shared.b32 %r2, [%swap_a0+{(48 - 32) * 1024}]" in result.ptx
    assert "ld.b32 %r2, [%swap_generic]" in result.ptx


def test_the_result_is_the_same_every_time():
    ptx = RandomProgram(0).ptx
    assert swapped(ptx) == swapped(ptx)


@pytest.mark.parametrize(
    ("threads", "capacity", "blocks"), [(64, 65536, 8), (1024, 65536, 2), (32, 1 << 20, 32), (64, 100, 1)]
)
def test_the_space_has_a_slot_and_a_lock_for_each_resident_block(threads, capacity, blocks):
    result = swapped(module(STORE, header=f".reqntid {threads}"), capacity=capacity)
    assert (result.shared, result.swapped, result.space) == (8192, 8192, 10 * blocks * (8192 + 128))


def test_every_end_of_a_thread_gives_back_its_share_under_the_same_guard():
    lines = [line.strip() for line in swapped(module(f"{STORE} @%p1 ret;\n@!%p2 exit;\n")).ptx.splitlines()]
    for guard, end in [("@%p1 ", "ret"), ("@!%p2 ", "exit"), ("", "ret")]:
        assert f"{guard}red.release.gpu" in lines[lines.index(f"{guard}{end} ;") - 1]


def test_the_window_avoids_a_buffer_that_is_used_in_a_loop():
    body = f"{BASE} st.shared.b32 [%r1+9000], %r0; again: st.shared.b32 [%r1+100], %r0; @%p0 bra again;"
    assert "st.shared.b32 [%swap_a0+100]" in swapped(module(body), limit=1024).ptx


def test_a_matrix_above_the_window_shifts_with_its_alignment():
    result = swapped(module(wgmma(15360)), limit=5000)
    assert result.swapped % 1024 == 0
    assert f"sub.s64 %swap_d0, %swap_d0, {result.swapped // 16};" in result.ptx


@pytest.mark.parametrize("address", ["%r1", "%r1+16000", "%r9"])
def test_no_copy_keeps_the_cache_hint_that_ptxas_can_miscompile(address):
    copy = f"cp.async.cg.shared.global.L2::cache_hint [{address}], [%rd2], 16, %r3, %rd7;"
    assert not re.search("cache_hint|%rd7", swapped(module(BASE + copy)).ptx)


def test_ptxas_may_use_all_registers_unless_the_kernel_shares_them_out():
    assert ".minnctapersm 1" in swapped(module(STORE)).ptx
    assert ".minnctapersm" not in swapped(module(f"{STORE} setmaxnreg.dec.sync.aligned.u32 40;")).ptx


REFUSED = {
    "cvta.shared.u64": module(f"{BASE} cvta.shared.u64 %rd2, %rd1;"),
    "cvta.to.shared.u64": module("cvta.to.shared.u64 %rd2, %rd1;"),
    "ld.shared::cluster.b32": module(f"{BASE} ld.shared::cluster.b32 %r2, [%r1];"),
    "st.bulk": module(f"{BASE} st.bulk.weak.shared::cta [%r1], 64, 0;"),
    "st.async": module(f"{BASE} st.async.shared::cta.b32 [%r1], %r0, [%r1];"),
    "wmma.load": module(f"{BASE} wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {{%r2}}, [%r1];"),
    "ldmatrix.sync": module("ldmatrix.sync.aligned.m8n8.x1.b16 {%r2}, [%rd1];"),
    "mbarrier.init.b64": module("mbarrier.init.b64 [%rd1], 1;"),
    "passes an address in shared memory to ld.b32": module("ld.b32 %r2, [global_smem];"),
    "passes an address in shared memory to st.global": module(f"{BASE} st.global.b64 [%rd2], %rd1;"),
    "passes an address in shared memory to novel": module(f"{BASE} xor.b32 %r2, %r1, 16; novel.b32 %r2, %r2;"),
    "passes an address in shared memory to prod": module(f"{BASE} prod.b32 %r1;"),
    "its address .1024.": module("st.shared.b32 [1024], %r0;"),
    "its address .%r1.4.4.": module(f"{BASE} st.shared.b32 [%r1+4*4], %r0;"),
    "declares shared memory in another way": module(f".shared .b32 counter; {STORE}"),
    "as one dynamic array": module(STORE, before=".extern .shared .align 16 .b8 second[];"),
    "in a variable": module(STORE, before=".global .u64 kept = generic(global_smem);"),
    "asks for the size": module("mov.u32 %r0, %dynamic_smem_size;"),
    "runs in clusters": module(STORE, header=".reqntid 64\n.reqnctapercluster 2, 1, 1"),
    "clusters of blocks": module(f"{BASE} mapa.shared::cluster.u32 %r2, %r1, 1;"),
    "how many threads": module(STORE, header=""),
    "not inlined": module("call helper;", before=".func helper() { st.shared.b32 [global_smem], 1; ret; }"),
    "can end the thread": module("call helper;", before=".func helper() { @%p0 trap; exit; }"),
    "not in its PTX": module("call elsewhere;", before=".extern .func elsewhere();"),
    "exactly one whole kernel": module(STORE, before=".entry other() { ret; }"),
    "one whole kernel": module(STORE).rstrip("}\n"),
    "could not be read": module("#define X"),
    "already swapped": swapped(module(STORE)).ptx,
    "for wgmma must stay": module(wgmma(4096) + wgmma(10240)),
    "buffers for wgmma": module(wgmma("%r9")),
    "for mbarriers must stay": module("mbarrier.init.shared.b64 [%r9], 1;"),
    "for atomic sums must stay": module("red.shared.add.f32 [%r9], %r0;"),
    "for bulk copies must stay": module(f"{BASE} cp.async.bulk.tensor.1d.global.shared::cta [%rd2, {{%r0}}], [%r1];"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_followed_is_refused(reason):
    with pytest.raises(UnswappableError, match=reason):
        swapped(REFUSED[reason])


def test_a_descriptor_that_has_lost_the_top_of_its_address_is_refused():
    assert swapped(module(wgmma(1024)), 300_000, 200_000).shared <= 200_000
    with pytest.raises(UnswappableError, match="beyond the reach"):
        swapped(module(wgmma(1024 + (1 << 18))), 300_000, 200_000)


def test_a_limit_too_small_for_the_prologue_is_refused():
    with pytest.raises(UnswappableError, match="needs 16 bytes"):
        swapped(module(STORE), limit=15)


def test_a_function_that_fails_an_assertion_is_allowed():
    helper = ".extern .func __assertfail(); .func helper() { call.uni __assertfail; exit; }"
    assert swapped(module(f"{STORE} call helper;", before=helper)).swapped
