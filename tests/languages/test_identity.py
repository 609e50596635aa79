"""The digest of a kernel changes with all that it reaches, and with nothing else."""

import runpy

import pytest

from shmemdoctor.languages.triton.kernel_source import describe_value, identity_of

pytestmark = pytest.mark.quick
SOURCE = """\
import os, triton, triton.language as tl
SIDE = tl.constexpr(32)
UNUSED = 1
@triton.jit
def finish(x):
    return x + 1
@triton.jit
def kernel(out):
    tl.store(out + tl.arange(0, SIDE), finish(0.0))
"""


def identity(path, source):
    path.write_text(source)
    names = runpy.run_path(str(path))
    names["kernel"].fn.__globals__.update(names)
    return identity_of(names["kernel"])


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("constexpr(32)", "constexpr(64)", False),
        ("x + 1", "x + 2", False),
        ("finish(0.0)", "finish(1.0)", False),
        ("UNUSED = 1", "UNUSED = 2", True),
        ("import os", "\n\nimport os", True),
    ],
)
def test_what_changes_the_digest(tmp_path, old, new, is_same):
    first, second = identity(tmp_path / "a.py", SOURCE), identity(tmp_path / "b.py", SOURCE.replace(old, new))
    assert (first.digest == second.digest, second.volatile) == (is_same, False)
    assert first.positions != second.positions


def test_a_kernel_that_consults_the_system_is_volatile(tmp_path):
    assert identity(tmp_path / "a.py", SOURCE.replace("x + 1", "x + os.getpid()")).volatile


def test_values_are_described_by_content():
    class Shape:
        def __init__(self, side):
            self.side = side

    assert describe_value([Shape(1), {2, 1}]) == describe_value([Shape(1), {1, 2}])
    assert describe_value(Shape(1)) != describe_value(Shape(2))
    assert describe_value(1) != describe_value(True)
