"""What a launch does is read from the real compiler's IR, with its real arguments and grid."""

import json

import pytest
from support import SCRIPTS, cli

pytestmark = [pytest.mark.quick, pytest.mark.xdist_group("workload")]
TILE = 64 * 4


@pytest.fixture(scope="module")
def found():
    result = cli("check", "-d", "h100", SCRIPTS / "counted.py")
    assert "FOUND" in result.err, result.err
    return json.loads(result.err.partition("FOUND")[2].splitlines()[0])


@pytest.mark.parametrize(
    ("how", "trips"),
    [
        ("plain", [8, 8, 8, 8]),
        ("early_return", [8, 8, 0, 0]),
        ("causal", [1, 2, 3, 4]),
        ("loaded", [1, 4, 0, 2]),
        ("while", [4, 4, 4, 4]),
        ("persistent", [0 + 4 + 8, 1 + 5 + 9, 2 + 6, 3 + 7]),
        ("branch", [6, 6, 6, 6]),
    ],
)
def test_each_program_makes_its_own_number_of_trips(found, how, trips):
    assert found[how]["loaded"] == [count * TILE for count in trips]


def test_a_product_has_its_shape_its_bytes_and_its_accumulator(found):
    work = found["matmul"]
    assert (work["programs"], work["products"]) == (8, [[4, 64, 128, 64, 2, 1]])
    assert (work["loaded"][0], work["stored"], work["held"]) == ((64 + 128) * 256 * 2, 64 * 128 * 2, 64 * 128 * 4)


def test_rows_shorter_than_a_cache_line_cost_a_whole_one(found):
    assert found["short_rows"]["loaded"][0] == (2 * 64 + 128) * 256 * 2


def test_only_a_loop_that_stores_is_kept_from_more_stages(found):
    assert [found[how]["hazard"] for how in ("plain", "stores", "in_place")] == [False, True, True]


def test_an_empty_grid_is_not_modelled(found):
    assert found["empty"] == "its grid is empty"
