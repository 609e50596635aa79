import pytest

from shmemdoctor.analysis.causes import completed
from shmemdoctor.model import Buffer

pytestmark = pytest.mark.quick


def outline(buffers):
    return [(buffer.offset, buffer.size, buffer.kind, buffer.shares_space) for buffer in buffers]


def test_buffers_that_overlap_are_shown_as_sharing():
    buffers = [Buffer(64, 64, "scan"), Buffer(0, 16, "reduction"), Buffer(0, 64, "dot_operand")]
    assert outline(completed(buffers, 128)) == [
        (0, 64, "dot_operand", True),
        (0, 16, "reduction", True),
        (64, 64, "scan", False),
    ]


def test_what_cannot_be_attributed_is_shown_as_such():
    buffers = [Buffer(0, 0, "function_call"), Buffer(32, 8, "reduction")]
    assert outline(completed(buffers, 100)) == [
        (0, 32, "unattributed", False),
        (32, 8, "reduction", False),
        (40, 60, "unattributed", False),
    ]
