"""A kernel whose buffers are packed anew, moved and reordered stores the very values that it stored before."""

import dataclasses
import itertools
import random
import re

import pytest
from ptx.assembler import assemble
from ptx.block import Block
from ptx.evaluator import Thread, read_program, wrap
from ptx.kernels import Case
from ptx.programs import THREADS, RandomExchange, RandomProgram, module

from shmemdoctor.languages.triton.buffers import nvidia_usage
from shmemdoctor.ptx import buffers, ordering, rewrite, swap, with_late_loads
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.syntax import parse
from shmemdoctor.ptx.threads import ThreadValues

ORDERS = list, lambda warps: warps[::-1]
OWN_ROW = "mov.u32 %r0, %tid.x; mov.u32 %r2, global_smem; mad.lo.s32 %r1, %r0, 16, %r2;"


def swapped(ptx, shared, limit):
    result = swap(ptx, shared, limit, multiprocessors=1, capacity=limit)
    assert result.shared <= limit
    return result


def is_window(result):
    return "%swap_inside" in result.ptx


def differs(seed):
    ptx, shared = RandomExchange(seed).ptx, RandomExchange.SHARED
    expected = Block(ptx, shared).run()
    assert len(expected) == 2 * THREADS
    result = swapped(ptx, shared, random.Random(seed).randrange(16, shared))
    assert not is_window(result)
    return any(Block(result.ptx, result.shared).run(order) != expected for order in ORDERS)


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_exchange_stores_the_same(seed):
    assert not differs(seed)


def changed_uses(patch, **changes):
    uses_of = rewrite.uses_of
    patch.setattr(
        rewrite, "uses_of", lambda *given: {k: dataclasses.replace(v, **changes) for k, v in uses_of(*given).items()}
    )


def all_stretches_common(patch):
    stretches_of = rewrite.stretches_of
    patch.setattr(rewrite, "stretches_of", lambda k: [vars(s).update(is_common=True) or s for s in stretches_of(k)])


def nothing_held(patch):
    clashing = buffers.Tracer._clashing
    patch.setattr(buffers.Tracer, "_clashing", lambda self, held: clashing(self, {one: {} for one in held}))


UNSOUND = {
    "a guarded store covers": lambda patch: changed_uses(patch, is_certain=True),
    "a store in a branch covers": all_stretches_common,
    "held data may be overwritten": nothing_held,
    "a load may pass a store": lambda patch: patch.setattr(buffers.Buffer, "written_in", set()),
    "a register may be written early": lambda patch: patch.setattr(ordering, "results", lambda one: one.names[-1:]),
}


@pytest.mark.parametrize("rule", UNSOUND)
def test_an_unsound_rule_is_caught(monkeypatch, rule):
    UNSOUND[rule](monkeypatch)
    assert any(map(differs, range(12)))


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        (Case("attention", tile=(16, 16, 16), warps=2, stages=1), 75),
        (Case("attention", tile=(32, 32, 32), warps=2, stages=1), 89),
        (Case("matmul", "fp32", (32, 32, 32), warps=2, stages=1), 86),
        (Case("reduction", tile=(16, 32, 32), warps=2), 80),
        (Case("transpose", tile=(32, 32, 32), warps=2), 90),
    ],
    ids=str,
)
@pytest.mark.each_triton
def test_a_real_kernel_stores_the_same(case, arch):
    kernel = case.compile(arch)
    ptx, shared = kernel.asm["ptx"], kernel.metadata.shared
    expected = Block(ptx, shared, n=2 * case.tile[1]).run()
    assert len(set(expected.values())) > 100
    for limit, order in zip((shared * 3 // 4, 16), ORDERS, strict=True):
        result = swapped(ptx, shared, limit)
        assert not is_window(result)
        assert Block(result.ptx, result.shared, n=2 * case.tile[1]).run(order) == expected
    assert result.swapped  # with more room, packing alone may do
    assert Block(with_late_loads(ptx, shared), shared, n=2 * case.tile[1]).run() == expected


def test_an_exact_value_is_the_one_that_each_thread_has():
    checked = 0
    for seed in range(60):
        ptx = RandomProgram(seed).ptx
        kernel, program = parse(ptx).kernel, read_program(ptx)
        values = ThreadValues(kernel, "global_smem", RegisterFlow(kernel, "global_smem"))
        for number in (0, 9, 47):
            thread = Thread(number, THREADS)
            for position, step in itertools.islice(thread.run(program), 400):
                for name in filter(re.compile(r"%r[sd]?\d+").fullmatch, step.operands[1:]):
                    width = {"%rs": 16, "%rd": 64}.get(name[:3], 32)
                    if claimed := values.of(name, kernel.instructions[position], width):
                        assert claimed[number] == wrap(thread.registers[name], width), (seed, step)
                        checked += 1
    assert checked > 10000


def test_bytes_are_picked_with_or_without_their_sign():
    kernel = parse(module("prmt.b32 %r1, 0x33228100, 0x77665544, 0x7291U; mov.b32 %r2, %r1;")).kernel
    values = ThreadValues(kernel, "global_smem", RegisterFlow(kernel, "global_smem"))
    assert set(values.of("%r1", kernel.instructions[1], 32)) == {0x7722FF81}


def exchange(offset):
    return f"""st.shared.b32 [%r1+{offset}], %r0; bar.sync 0; ld.shared.b32 %r3, [%r1+{offset}];
        st.global.b32 [%rd1], %r3; bar.sync 0;"""


def test_buffers_that_never_meet_share_their_memory_and_need_no_swap():
    result = swapped(module(OWN_ROW + exchange(0) + exchange(8192)), 16384, 8192)
    assert (result.shared, result.swapped, result.space, "atom" in result.ptx) == (1024, 0, 0, False)


def test_a_load_that_feeds_no_product_stays_and_keeps_no_buffer_alive():
    step = "st.shared.b32 [%r1], %r0; bar.sync 0; ld.shared.b32 %r{}, [%r1]; bar.sync 0;"
    rounds = "".join(map(step.format, range(20, 24))) + "st.global.v4.b32 [%rd1], {%r20, %r21, %r22, %r23};"
    assert not swapped(module(OWN_ROW + rounds), 2048, 1024).swapped


def test_the_buffer_with_less_traffic_moves():
    stores = "st.shared.b32 [%r1], %r0; st.shared.b32 [%r1+1024], %r5; bar.sync 0;"
    loads = "again: ld.shared.b32 %r3, [%r1+1024]; @%p0 bra again; ld.shared.b32 %r4, [%r1];"
    result = swapped(module(OWN_ROW + stores + loads), 2048, 1024)
    assert re.findall(r"ld\.(\w+)\.b32 (%r\d)", result.ptx) == [("shared", "%r3"), ("global", "%r4")]


def test_a_matrix_that_is_written_once_takes_one_line():
    rows = "mov.u32 %r0, %tid.x; mov.u32 %r2, global_smem; mad.lo.s32 %r1, %r0, 128, %r2;"
    stores = "".join(f"st.shared.v4.b32 [%r1+{at}], {{%r0,%r0,%r0,%r0}};" for at in range(0, 128, 16))
    loads = "again: ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4,%r5,%r6,%r7}, [%r1]; @%p0 bra again;"
    result = swapped(module(f"{rows} {stores} bar.sync 0; {loads}"), 8192, 16)
    row, offset = re.search(r"%swap_column\+(\d+)\];[^\[]*ld\.global\.b32 \S+ \[\S+\+(\d+)\]", result.ptx).groups()
    first_warp = Block(result.ptx, 16).table[int(row) // 4 :][:32]
    assert [int(offset) % 128 + entry for entry in first_warp] == list(range(0, 128, 4))
    assert "shfl" not in result.ptx


@pytest.mark.parametrize(
    "code",
    [
        "ld.param.u32 %r4, [n]; ld.shared.b32 %r3, [%r4];",
        "bar.sync 1, 32;",
        ".reg .f32 late;",
        "mul.lo.s32 %r4, %r0, 1024; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [%r4];",
        "@%p1 exit;",
        "red.shared.add.u32 [%r1], 1;",
        "ld.volatile.shared.b32 %r3, [%r1];",
        "cp.async.cg.shared.global [%r1], [%rd1], 16;",
        "ld.shared.b32 %r3, [%r1+16000];",
        pytest.param("ld.shared.b32 %r3, [%r1+4096];" * 1001, id="too many buffers"),
    ],
)
def test_what_cannot_be_traced_gets_a_window(code):
    assert is_window(swapped(module(OWN_ROW + exchange(0) + code), 16384, 8192))
    assert with_late_loads(ptx := module(OWN_ROW + exchange(0) + code), 16384) == ptx


def test_a_block_of_two_dimensions_gets_a_window():
    assert is_window(swapped(module(OWN_ROW + exchange(0), header=".reqntid 32, 2"), 16384, 8192))


def test_a_dot_without_tensor_cores_no_longer_spills():
    kernel = Case("attention", "fp16", (128, 64, 64), warps=8, stages=1).compile(75)
    result = swapped(kernel.asm["ptx"], kernel.metadata.shared, kernel.metadata.shared * 3 // 4)
    before, after = (nvidia_usage(assemble(ptx, 75))[1] for ptx in (kernel.asm["ptx"], result.ptx))
    assert before > 1000 > 200 > after
