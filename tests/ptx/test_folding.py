"""Each block of a folded launch stores what it would have stored. The PTX is run by the tests' own evaluator."""

import itertools

import pytest
import triton
import triton.language as tl
from ptx.evaluator import Thread, read_program
from triton.backends.compiler import GPUTarget

from shmemdoctor.healing.building import build
from shmemdoctor.healing.lowering import FirstIr
from shmemdoctor.healing.room import Room, UnhealableError
from shmemdoctor.ptx.folding import UnfoldableError, fold

READS = [f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"]
HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


class Block(Thread):
    def compute(self, step):
        if step.opcode[0] == "div":
            return self.read(step.operands[1], 32) // self.read(step.operands[2], 32)
        return super().compute(step)


def stored(ptx, grid, axis, number):
    """Returns what the block stores that is the `number`th to start."""
    launched = list(grid)
    launched[0], launched[axis] = launched[axis], launched[0]
    block = Block(0, 32)
    block.registers |= dict(zip(READS, [*ids_in(launched, number), *launched], strict=True))
    steps = (step for _, step in block.run(read_program(ptx)) if step.opcode[0] == "st")
    return [block.read(step.operands[1].strip("{}"), 32) for step in steps]


def ids_in(grid, number):
    return [number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])]


def kernel_reading(*registers):
    body = "".join(f"mov.u32 %r0, {name}; st.global.u32 [%rd0], %r0;\n" for name in registers)
    return f"{HEADER}.visible .entry k() {{\n.reg .b32 %r0;\n{body}ret;\n}}"


@pytest.mark.quick
@pytest.mark.parametrize("axis", [1, 2])
def test_blocks_see_their_own_ids_and_counts_and_start_in_their_own_order(axis):
    ptx = fold(kernel_reading(*READS, "%clusterid.y"), axis)
    for grid in itertools.permutations((2, 3, 5)):
        for number in range(30):
            ids = ids_in(grid, number)
            assert stored(ptx, grid, axis, number) == [*ids, *grid, ids[1]]


@pytest.mark.quick
def test_a_device_function_works_out_the_ids_for_itself():
    helper = ".func helper() {\n.reg .b32 %r0;\nmov.u32 %r0, %ctaid.y;\nret;\n}\n.visible .entry"
    ptx = fold(kernel_reading("%tid.x").replace(".visible .entry", helper), 1)
    helper, kernel = ptx.split(".entry")
    assert ("mov.u32 %r0, %fold_id_y;" in helper, "%nctaid" in helper, "%fold" in kernel) == (True, True, False)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("instruction", "reason"),
    [("mov.v4.u32 {%a, %b, %c, %d}, %ctaid;", "as a whole"), ("clusterlaunchcontrol.try_cancel [%a];", "other blocks")],
)
def test_what_cannot_be_folded_is_refused(instruction, reason):
    with pytest.raises(UnfoldableError, match=reason):
        fold(kernel_reading().replace("ret;", instruction), 1)


@triton.jit
def narrow(out):
    y, z = tl.program_id(1), tl.program_id(2)
    tl.store(out, y % 7 + z % 11)
    tl.store(out + 1, (y >> 16) + (z >> 16))
    tl.store(out + 2, (tl.num_programs(1) + tl.num_programs(2)) >> 17)


def built(grid, target=("cuda", 89, 32)):
    program = FirstIr.of_source(triton.compiler.ASTSource(narrow, {"out": "*i32"}), GPUTarget(*target), {})
    return build(program, Room.of(target[1], 65536, 4), None, grid=grid)


@pytest.mark.each_triton
@pytest.mark.parametrize(("grid", "axis"), [((3, 200000, 2), 1), ((3, 2, 200000), 2)])
def test_the_compiler_does_not_take_an_id_to_have_16_bits(grid, axis):
    ptx = built(grid).assembly
    for number in (0, 4, 3 * 65536, 6 * 65536 + 1, 1_199_999):
        _, y, z = ids_in(grid, number)
        assert stored(ptx, grid, axis, number) == [y % 7 + z % 11, (y >> 16) + (z >> 16), 1]


def test_amd_has_no_fold():
    with pytest.raises(UnhealableError, match="only on NVIDIA's GPUs"):
        built((1, 70000, 1), ("hip", "gfx942", 64))
