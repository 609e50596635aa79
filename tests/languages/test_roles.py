"""What a kernel does with each parameter, as read from its source."""

import pytest
import triton
import triton.language as tl
from scripts.kernels import copy, matmul

from shmemdoctor.languages.triton.kernel_source import roles_of

pytestmark = pytest.mark.quick


@triton.jit
def put(where, value):
    tl.store(where, value)


@triton.jit
def offsets(index, SIZE: tl.constexpr):
    return index * SIZE + tl.arange(0, SIZE)


@triton.jit
def through_helpers(source, target, BLOCK: tl.constexpr):
    at = offsets(tl.program_id(0), BLOCK)
    put(target + at, tl.load(source + at))


@triton.jit
def persistent(x, rows, programs, WIDTH: tl.constexpr, DEPTH: tl.constexpr, ALSO_A_SIZE: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, programs, num_stages=DEPTH):
        for _ in tl.range(0, 2, num_stages=ALSO_A_SIZE):
            tl.atomic_add(x + row * ALSO_A_SIZE + tl.arange(0, WIDTH), 1.0)


@triton.jit
def through_a_table(table, index, out):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)
    tl.store(out + tl.load(index), 1.0)


def test_the_constexprs_that_size_a_tensor_are_shapes():
    roles = roles_of(matmul)
    assert (roles.shapes, roles.follows_addresses) == ({"BM", "BN", "BK"}, False)


def test_a_pointer_that_is_only_loaded_is_not_written():
    assert roles_of(copy).written & {"source", "target"} == {"target"}


def test_roles_pass_through_the_functions_that_a_kernel_calls():
    roles = roles_of(through_helpers)
    assert (roles.written & {"source", "target"}, roles.shapes) == ({"target"}, {"BLOCK"})


def test_a_depth_is_a_constexpr_that_is_used_for_nothing_else():
    roles = roles_of(persistent)
    assert (roles.depths, "x" in roles.written) == ({"DEPTH"}, True)


def test_a_loaded_address_is_not_the_pointer_that_it_was_loaded_from():
    roles = roles_of(through_a_table)
    assert (roles.written, roles.follows_addresses) == ({"out"}, True)
