"""A GPU test suite. Each `checks_*` test ends in a launch that is seen only if its checks let it through."""

import functools
import math
import os
import time
import unittest

import numpy as np
import pytest
import torch
from kernels import copied, matmul, operands, tiles
from triton.runtime.errors import OutOfResources

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def large():
    """Too large for the CPU interpreter, so that no check can pass by being computed after all."""
    x = torch.ones(1 << 27, device="cuda")
    return x[:8], copied(x, 1024)[:8]


def last_launch():
    copied(torch.ones(8, device="cuda"), 16)


def largest_error(a, b):
    return (a - b).abs().max().item()


def expect_near(a, b):
    error, ratio = largest_error(a, b), largest_error(a, b) / (a.abs().max().item() + 1e-8)
    if error <= 1e-6:
        return
    assert ratio < 0.01, f"{error:.3f}"


def expect_no_mismatch(a, b):
    wrong = torch.logical_or((a - b).abs() > 1e-3, b.isnan())
    places, count = torch.nonzero(wrong), wrong.sum().item()
    if count:
        lines = [f"{count} differ"]
        lines.append(str(places[0].tolist()))
        raise AssertionError("\n".join(lines))


def test_checks_of_torch(large):
    x, y = large
    torch.testing.assert_close(y, x)
    assert torch.allclose(y, x) and torch.equal(x, y)
    assert not torch.isnan(y).any()
    assert not torch.allclose(y, 2 * x)
    assert (y > 0).all()
    torch.testing.assert_close(y[y > 0], x)
    is_same = y.allclose(x)
    assert is_same
    last_launch()


def test_checks_of_numbers(large):
    x, y = large
    error = largest_error(x, y)
    assert error < 1e-3
    assert y.sum().item() == pytest.approx(8)
    assert math.isclose(y.sum().item(), 8)
    assert y.tolist() == [1.0] * 8
    assert (x != y).sum().item() == 0
    np.testing.assert_allclose(y.cpu().numpy(), 1)
    assert np.allclose(y.cpu().numpy(), 1)
    if y.min() < 1:
        pytest.fail("too small")
    last_launch()


def test_checks_in_helpers(large):
    expect_near(*large)
    expect_no_mismatch(*large)
    last_launch()


class TestUnit(unittest.TestCase):
    def test_checks_of_unittest(self):
        y = copied(torch.ones(1 << 27, device="cuda"), 1024)[:8]
        self.assertTrue(y.all())
        self.assertFalse(y.isnan().any())
        self.assertGreater(y.sum().item(), 1)
        last_launch()

    def test_stops_in_unittest(self):
        self.assertEqual(1, 2)


def test_checks_that_need_the_values():
    assert copied(torch.ones(8, dtype=torch.int32, device="cuda")).tolist() == [1] * 8
    last_launch()


def assert_then_launch(y):
    if y.sum() == 8:
        last_launch()


def test_checks_by_name_only():
    assert_then_launch(copied(torch.ones(8, device="cuda")))


def test_branches_on_what_cannot_be_computed(large):
    assert_then_launch(large[1])


def test_stops():
    last_launch()
    raise RuntimeError("boom")


@pytest.mark.xfail
def test_stops_as_expected():
    raise RuntimeError("known")


@pytest.fixture
def broken():
    raise OSError("no data")


def test_stops_in_a_fixture(broken):
    last_launch()


def test_crashes():
    os.abort()


def test_hangs():
    time.sleep(600 if os.environ.get("HANG") else 0)


@pytest.mark.parametrize("again", [0, 1])
def test_compiles(again):
    torch.compile(torch.sin)(torch.ones(8, device="cuda"))


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper")
def test_skipped():
    last_launch()


def test_expects_the_overflow():
    with pytest.raises(OutOfResources):
        matmul[tiles](*operands(64), BM=64, BN=64, BK=128, num_stages=5)


def test_without_a_launch(request):
    assert request.config.getoption("size") == 3


@functools.cache
def cached_sum():
    return int(copied(torch.ones(8, device="cuda")).sum())


@pytest.fixture(scope="module")
def is_positive():
    return bool(copied(torch.ones(8, device="cuda")).sum() > 0)


def test_checks_through_a_cache():
    if cached_sum() == 8:
        last_launch()


def test_checks_through_a_fixture(is_positive):
    if is_positive:
        last_launch()


def skip_if_zero(y):
    if y.abs().max().item() == 0:
        pytest.skip("nothing to compare")


def test_checks_that_may_skip():
    skip_if_zero(copied(torch.ones(8, device="cuda")))
    last_launch()


def test_checks_that_are_caught():
    y = copied(torch.ones(8, device="cuda"))
    try:
        torch.testing.assert_close(y, 2 * y)
    except AssertionError:
        last_launch()


class Backend:
    def matmul(self):
        last_launch()


def multiply(backend):
    backend.matmul()


def launch_if_positive(y, backend):
    if y.sum() > 0:
        multiply(backend)


def test_checks_before_a_method():
    launch_if_positive(copied(torch.ones(8, device="cuda")), Backend())


def test_skips_halfway():
    last_launch()
    pytest.skip("enough")


def test_skips_on_an_error():
    try:
        torch.ops.missing.operator()
    except Exception:
        pytest.skip("not built")


class TestSkipping(unittest.TestCase):
    def test_skipped_by_unittest(self):
        self.skipTest("not here")
