"""What the analysis claims, against the concrete values of every thread."""

import itertools
import random
import re

import pytest
import triton
from ptx.evaluator import GENERIC_SHARED, SWAP_SPACE, Thread, read_program, wrap
from ptx.kernels import Case
from ptx.programs import THREADS, RandomProgram, module, only_a_window

from shmemdoctor.ptx import bounds, swap, window
from shmemdoctor.ptx.accesses import ENDLESS, _extent, find_accesses
from shmemdoctor.ptx.bounds import RegisterFlow
from shmemdoctor.ptx.syntax import parse

WIDTHS = {"%rs": 16, "%r": 32, "%rd": 64}


def covers(value, number):
    number = wrap(number, value.width, signed=True)
    bits = wrap(number, value.width)
    return value.low <= number <= value.high and bits & value.ones == value.ones and not bits & ~value.maybe


def accesses_of(ptx, shared=16384):
    kernel = parse(ptx).kernel
    return kernel, find_accesses(kernel, "global_smem", RegisterFlow(kernel, "global_smem"), shared)


def misjudged_operands(ptx, threads):
    """The registers whose value, when some thread reads them, is not among those that the analysis allows."""
    kernel, program = parse(ptx).kernel, read_program(ptx)
    assert [one.opcode for one in kernel.instructions] == [".".join(step.opcode) for step in program[0]]
    analysis = RegisterFlow(kernel, "global_smem")
    claims = [
        [
            (operand, analysis.value(operand, instruction, WIDTHS[operand.rstrip("0123456789")]))
            for operand in step.operands[1:]
            if re.fullmatch(r"%r[sd]?\d+", operand)
        ]
        for instruction, step in zip(kernel.instructions, program[0], strict=True)
    ]
    for number in threads:
        thread = Thread(number, THREADS)
        for position, step in thread.run(program):
            yield from ((step, name) for name, value in claims[position] if not covers(value, thread.registers[name]))


@pytest.mark.parametrize("seeds", [range(start, start + 25) for start in range(0, 100, 25)], ids=str)
def test_every_register_of_a_generated_program_is_within_its_bounds(seeds):
    for seed in seeds:
        assert not next(misjudged_operands(RandomProgram(seed).ptx, [0, 1, 8, 9, 22, 31, 47, 63]), None), seed


@pytest.mark.parametrize(
    "unsound",
    [
        lambda patch: patch.setitem(bounds._BINARY, "xor", bounds.either),
        lambda patch: patch.setitem(bounds._OPPOSITE, "lt", "gt"),
        lambda patch: patch.setattr(bounds, "_union", lambda candidates: candidates[0]),
        lambda patch: patch.setattr(bounds.Value, "bounds", lambda self, signed: (self.low, self.high)),
        lambda patch: patch.setattr(bounds, "multiply", bounds.add),
    ],
    ids=["xor as or", "a wrong opposite", "the first definition alone", "no unsigned numbers", "a product as a sum"],
)
def test_an_unsound_rule_is_caught(monkeypatch, unsound):
    unsound(monkeypatch)
    assert any(next(misjudged_operands(RandomProgram(seed).ptx, [0, 9, 22, 63]), None) for seed in range(100))


def test_each_rule_covers_every_result_at_a_small_width():
    generator = random.Random(0)

    def some_value():
        members = [generator.randrange(-16, 16) for _ in range(generator.randrange(1, 4))]
        value = bounds._union([bounds.constant(5, member) for member in members])
        assert all(covers(value, member) for member in members)
        return value, [number for number in range(-16, 16) if covers(value, number)]

    rules = {bounds.add: int.__add__, bounds.subtract: int.__sub__, bounds.multiply: int.__mul__}
    rules |= {bounds.both: int.__and__, bounds.either: int.__or__, bounds.differing: int.__xor__}
    for _ in range(1500):
        (a, some), (b, others), count = some_value(), some_value(), generator.randrange(7)
        for rule, concrete in rules.items():
            result = rule(a, b)
            assert all(covers(result, number) for number in {concrete(x, y) for x in some for y in others})
        for x, signed in itertools.product(some, (False, True)):
            assert covers(bounds.shift_left(a, count), x << count)
            assert covers(bounds.shift_right(a, count, signed), wrap(x, 5, signed) >> count)
            assert covers(bounds.resize(a, count + 2, signed), wrap(x, 5, signed))


def stores(ptx, number, base):
    """The address of each store of a generated program, as a generic one."""
    thread = Thread(number, THREADS, base)
    for _, step in thread.run(read_program(ptx)):
        if step.opcode[0] == "st" and step.operands[1] == "%r0":
            is_shared = step.opcode[1].startswith("shared")
            yield (
                GENERIC_SHARED + thread.address(step.operands[0]) if is_shared else thread.address(step.operands[0], 64)
            )


@pytest.mark.parametrize("seed", range(20))
def test_a_rewritten_program_stores_where_the_window_says(monkeypatch, seed):
    windows = []
    choose = window.choose_window
    monkeypatch.setattr(window, "choose_window", lambda *given: windows.append(choose(*given)) or windows[0])
    program = RandomProgram(seed)
    limit = random.Random(seed).randrange(16, program.SHARED)
    with only_a_window():
        swapped = swap(program.ptx, program.SHARED, limit, multiprocessors=1, capacity=limit)
    start, size = windows[0].start, windows[0].size

    def translated(address):
        if start <= address < start + size:
            return SWAP_SPACE + address - start
        assert address - size * (address >= start) < swapped.shared <= limit
        return GENERIC_SHARED + 1024 + address - size * (address >= start)

    for number in (0, 5, 40):
        expected = [translated(address - GENERIC_SHARED) for address in stores(program.ptx, number, 0)]
        assert list(stores(swapped.ptx, number, 1024)) == expected


def check_against_every_thread(ptx, shared):
    """Assert that each address lies in its access's span, and return the accesses."""
    kernel, accesses = accesses_of(ptx, shared)
    program = read_program(ptx)
    assert len(program[0]) == len(kernel.instructions)
    claims = [[access for access in accesses if access.instruction is one] for one in kernel.instructions]
    reached = set()
    for number in range(kernel.threads):
        thread = Thread(number, kernel.threads)
        for position, step in thread.run(program):
            assert claims[position] or not re.search(r"^(ld|st|atom|red|cp).*\.shared", ".".join(step.opcode))
            for access in claims[position]:
                operand = step.operands[access.operand]
                address = thread.read(operand, 14) * 16 if access.is_descriptor else thread.address(operand)
                assert address in access.span, (number, step)
                reached.add(access)
    assert len(reached) > len(accesses) / 2
    return accesses


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        (Case("matmul", "fp32", (16, 16, 16), warps=2), 75),
        (Case("matmul"), 86),
        (Case("attention", tile=(32, 32, 32), warps=2), 89),
        (Case("matmul", tile=(128, 64, 32), warps=8), 90),
        (Case("reduction", tile=(32, 32, 32)), 80),
        (Case("gather", tile=(32, 32, 32)), 86),
        (Case("histogram"), 86),
    ],
    ids=str,
)
def test_every_thread_of_a_real_kernel_stays_in_the_spans(case, arch):
    if case.kernel == "gather" and not hasattr(triton.language, "gather"):
        pytest.skip("this Triton cannot gather")
    kernel = case.compile(arch)
    accesses = check_against_every_thread(kernel.asm["ptx"], kernel.metadata.shared)
    assert sum(len(access.span) <= 2 * kernel.metadata.shared for access in accesses) > 0.9 * len(accesses)


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize(("flag", "tile"), [(False, (64, 128, 32)), (True, (128, 32, 64))])
def test_the_spans_of_descriptors_are_exactly_the_operands_buffers(arch, flag, tile):
    kernel = Case("matmul", tile=tile, flag=flag).compile(arch)
    _, accesses = accesses_of(kernel.asm["ptx"])
    spans = [access.span for access in accesses if access.is_descriptor]
    rows, columns, depth = tile
    assert (min(span.start for span in spans), max(span.stop for span in spans)) == (
        0,
        3 * 2 * (rows + columns) * depth,
    )


@pytest.mark.parametrize(("mode", "line"), [(0, 16), (1, 128), (2, 64), (3, 32)])
@pytest.mark.parametrize("rows", [8, 24, 64, 256])
@pytest.mark.parametrize(("leading", "stride"), [(16, 1024), (8192, 1024), (128, 4096)])
def test_an_extent_covers_every_element_of_the_canonical_layouts(mode, line, rows, leading, stride):
    descriptor = mode << 62 | stride // 16 << 32 | leading // 16 << 16
    elements = list(itertools.product(range(rows), range(16)))
    if mode:
        plain = [row % 8 * line + row // 8 * stride + 2 * k for row, k in elements]
        transposed = [
            2 * row % line + 2 * row // line * leading + k % 8 * line + k // 8 * stride for row, k in elements
        ]
    else:
        plain = [row % 8 * 16 + row // 8 * stride + k % 8 * 2 + k // 8 * leading for row, k in elements]
        transposed = [row % 8 * 2 + row // 8 * stride + k % 8 * 16 + k // 8 * leading for row, k in elements]
    assert max(plain) < _extent(descriptor, rows, False) < ENDLESS
    assert max(transposed) < _extent(descriptor, rows, True)


def test_a_long_chain_needs_no_recursion():
    chain = "add.s32 %r1, %r1, 1;\n" * 5000
    _, (access,) = accesses_of(module(f"mov.u32 %r1, global_smem; {chain} st.shared.b32 [%r1], %r1;"))
    assert access.span == range(5000, 5001)
