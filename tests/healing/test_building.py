"""Which binary a heal chooses, for its speed."""

import pytest
from ptx.kernels import Case

from shmemdoctor.healing.building import build
from shmemdoctor.healing.lowering import FirstIr, Lowering
from shmemdoctor.healing.room import Room

HINT = ".minnctapersm 1"


def healed(case, limit, prefer=None):
    return build(FirstIr.of_kernel(case.compile(89)), Room.of(89, limit, 4), prefer)


def need(case, depth):
    return Lowering(FirstIr.of_kernel(case.compile(89))).need(depth).shared


def test_it_swaps_at_one_stage_though_two_need_no_more():
    case = Case("matmul", stages=2)
    assert need(case, 2) <= need(case, 1)
    built = healed(case, need(case, 2) * 3 // 4)
    assert (built.heal.stages, "__swap_table" in built.assembly, "cp.async" in built.assembly) == (1, True, False)


def test_one_stage_that_fits_gets_late_loads_and_no_swap():
    case = Case("attention", stages=2)
    built = healed(case, need(case, 1))
    assert (built.heal.stages, built.heal.swapped, built.heal.shared) == (1, 0, need(case, 1))
    assert ("%swap_base" in built.assembly, "__swap_space" in built.assembly) == (True, False)


@pytest.mark.parametrize(("prefer", "has_hint"), [(None, True), ("smallest", False)])
def test_a_heal_may_use_all_registers_unless_that_could_cost_a_resident_block(prefer, has_hint):
    case = Case("matmul", stages=5)
    assert (HINT in healed(case, need(case, 4), prefer).assembly) == has_hint


def test_a_kernel_that_another_environment_has_cached_is_built_with_this_ones_library():
    kernel = Case("attention", stages=2).compile(89)
    kernel.metadata = kernel.metadata._replace(extern_libs=[["libdevice", "/gone/libdevice.10.bc"]])
    assert build(FirstIr.of_kernel(kernel), Room.of(89, 101376, 4), None, grid=(1, 70000, 1)).heal.folded_axis == 1
