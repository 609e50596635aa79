"""What the code alone says of a tile. A line that ends in `# here` is the one that the reason must name."""

import functools
import runpy
import textwrap

import pytest
import torch
import triton

from shmemdoctor.languages.triton import tiles
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, descend
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.retiling import Retiling, facts_of

pytestmark = pytest.mark.quick
HEAD = """\
import triton
import triton.language as tl

@triton.jit
def lanes(index, SIZE: tl.constexpr):
    return index * SIZE + tl.arange(0, SIZE)

@triton.jit
def kernel(x, y, table, n, T: tl.constexpr):
    p = tl.program_id(0)
    rows = p * T + tl.arange(0, T)
"""
COPY = "tl.store(y + rows, tl.load(x + rows, rows < n), rows < n)"

PURE = {
    "grid": COPY,
    "helper": "at = lanes(p, T)\ntl.store(y + at, tl.load(x + at, at < n), at < n)",
    "position_as_value": "tl.store(y + rows, rows, rows < n)",
    "random_by_position": "tl.store(y + rows, tl.rand(1, rows), rows < n)",
    "gather": "tl.store(y + rows, tl.load(x + tl.load(table + rows // 8, rows < n, 0) * 8 + rows % 8), rows < n)",
    "pairs": """
        pairs = tl.load(x + rows[:, None] * 2 + tl.arange(0, 2)[None, :], rows[:, None] < n)
        real, imaginary = tl.split(pairs)
        tl.store(y + rows[:, None] * 2 + tl.arange(0, 2)[None, :], tl.join(-imaginary, real), rows[:, None] < n)
    """,
    "phases_of_a_window_that_is_off": """
        total, first, whole = tl.zeros((T,), tl.float32), 0, n // T
        for trip in range(first, tl.minimum(first, whole)):
            total += tl.load(x + lanes(trip, T))
        for trip in range(tl.maximum(first, 0), tl.cdiv(n, T)):
            total += tl.load(x + lanes(trip, T), lanes(trip, T) < n, 0.0)
        tl.store(y + p, tl.sum(total))
    """,
    "block_pointer": """
        source = tl.make_block_ptr(x, (n,), (1,), (p * T,), (T,), (0,))
        tl.store(y + rows, tl.load(source, boundary_check=(0,)), rows < n)
    """,
    "descriptor": """
        source = tl.make_tensor_descriptor(x, [n], [1], [T])
        tl.make_tensor_descriptor(y, [n], [1], [T]).store([p * T], source.load([p * T]))
    """,
    "stepping_loop": """
        total = 0.0
        for start in range(0, n, T):
            total += tl.sum(tl.load(x + start + tl.arange(0, T), start + tl.arange(0, T) < n, 0.0))
        tl.store(y + p, total)
    """,
    "advancing_pointer": """
        total, at = tl.zeros((T,), tl.float32), x + tl.arange(0, T)
        for trip in range(tl.cdiv(n, T)):
            total += tl.load(at, tl.arange(0, T) < n - trip * T, 0.0)
            at += T
        tl.store(y + p, tl.sum(total))
    """,
    "persistent": """
        for piece in range(p, tl.cdiv(n, T), tl.num_programs(0)):
            at = lanes(piece, T)
            tl.store(y + at, tl.load(x + at, at < n), at < n)
    """,
}
IMPURE = {
    "whole_row": ("at = tl.arange(0, T)\ntl.store(y + p * n + at, 1.0, at < n)  # here", "must cover a whole row"),
    "id_as_value": ("tl.store(y + rows, p, rows < n)  # here", "the program's id"),
    "id_as_address": ("scale = tl.load(table + p)  # here\ntl.store(y + rows, scale, rows < n)", "the program's id"),
    "tile_as_value": ("tl.store(y + rows, tl.load(x + rows) * T, rows < n)  # here", "by itself"),
    "lane_as_random_offset": ("tl.store(y + rows, tl.rand(1, tl.arange(0, T)), rows < n)  # here", "arange() alone"),
    "partial_sum": ("tl.store(y + rows, tl.load(x + rows) - tl.sum(tl.load(x + rows)))  # here", "reduced together"),
    "scan": ("sums = tl.cumsum(tl.load(x + rows), 0)  # here\ntl.store(y + rows, sums)", "cumsum starts again"),
    "page_size": (
        "at = tl.load(table + p) * T + tl.arange(0, T)\nvalues = tl.load(x + at)  # here\ntl.store(y + rows, values)",
        "a table of indexes",
    ),
    "counted_by_each_program": (f"{COPY}\ntl.atomic_add(table, 1)  # here", "how often a value is added"),
    "trips_from_the_host": (
        """
        for trip in range(n):  # here
            at = lanes(trip, T)
            tl.store(y + at, tl.load(x + at))
        """,
        "number of trips does not follow it",
    ),
    "last_tile_left_out": (
        """
        for start in range(0, n - T, T):  # here
            at = start + tl.arange(0, T)
            tl.store(y + at, 1.0, at < n)
        """,
        "how much a loop leaves out",
    ),
    "only_the_last_tile_counts": (
        """
        total = 0.0
        for start in range(0, n, T):
            total = tl.sum(tl.load(x + start + tl.arange(0, T), start + tl.arange(0, T) < n, 0.0))
        tl.store(y + p, total)  # here
        """,
        "by itself",
    ),
    "mean_of_means": (
        """
        total = 0.0
        for start in range(0, n, T):
            total += tl.sum(tl.load(x + start + tl.arange(0, T))) / T  # here
        tl.store(y + p, total)
        """,
        "by itself",
    ),
    "second_axis_is_not_followed": (
        """
        columns = tl.arange(0, T)[None, :]
        tl.store(y + rows[:, None] * n + columns, 1.0, (rows[:, None] < n) & (columns < n))  # here
        """,
        "neither the grid nor a loop follows",
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(body, grid=(4,), n=256, old=64):
        source = HEAD + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
        (path := tmp_path / "kernel.py").write_text(source)
        call = Call(runpy.run_path(str(path))["kernel"], (*torch.zeros(3, 4), n), {"T": old, "grid": grid})
        retiling = Retiling.of(functools.partial(descend, call, None), {"T": 16})
        marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# here")]
        return facts_of(retiling, call), lambda: retiling.grid((*grid, 1, 1)[:3], bound_arguments(call)), marked

    return read


@pytest.mark.parametrize("name", PURE)
def test_a_tile_that_only_cuts_up_a_range_is_pure(read, name):
    if name == "descriptor" and not hasattr(triton.language, "make_tensor_descriptor"):
        pytest.skip("this Triton has no descriptors")
    facts, _, _ = read(PURE[name])
    assert (facts.kind, facts.reason[:15]) == ("pure", "T only cuts up ")


@pytest.mark.parametrize("name", IMPURE)
def test_a_tile_that_means_more_is_refused_with_its_line(read, name):
    body, reason = IMPURE[name]
    facts, _, (line,) = read(body)
    assert (facts.kind, facts.knobs) == ("impure", ("T",))
    assert reason in facts.reason
    assert facts.reason.endswith(f", line {line}")


def test_what_is_not_understood_is_not_pure(read):
    facts, _, (line,) = read("counts = tl.histogram(rows, 16)  # here\ntl.store(y + tl.arange(0, 16), counts)")
    assert facts.kind == "unknown"
    assert f"`histogram` on line {line} is not understood" in facts.reason


def test_a_range_that_moves_with_the_tile_is_left_to_a_test(read):
    facts, _, (line,) = read("""
        total = tl.zeros((T,), tl.float32)
        for start in range(0, (p + 1) * T, 8):  # here
            keys = start + tl.arange(0, 8)[None, :]
            total += tl.sum(tl.where(keys <= rows[:, None], tl.load(x + keys), 0.0), 1)
        tl.store(y + rows, total, rows < n)
    """)
    assert facts.kind == "doubtful"
    assert f"on line {line}" in facts.reason


@pytest.mark.parametrize(
    ("body", "grid", "n", "expected"),
    [
        (COPY, (4, 3), 256, (16, 3, 1)),
        (COPY, (4,), 200, (13, 1, 1)),
        (COPY, (2,), 256, (8, 1, 1)),  # the author's grid covers only half, and so must the new one
        (PURE["stepping_loop"], (5,), 256, (5, 1, 1)),
        (PURE["persistent"], (3,), 256, (3, 1, 1)),
        (
            "at = lanes(p % tl.cdiv(n, T), T)\ntl.store(y + p // tl.cdiv(n, T) * n + at, 1.0, at < n)",
            (12,),
            200,
            (39, 1, 1),
        ),
    ],
)
def test_the_grid_covers_what_the_authors_did(read, body, grid, n, expected):
    assert read(body, grid, n)[1]() == expected


def test_a_grid_that_would_pass_the_drivers_limit_is_no_fix(read):
    facts, grid, _ = read("at = lanes(tl.program_id(1), T)\ntl.store(y + at, 1.0, at < n)", (1, 20000), 20000 * 64)
    assert facts.kind == "unsuitable"
    with pytest.raises(GridError, match="axis 1 of the grid would need 80000 programs"):
        grid()


def test_the_worked_example_is_true(tmp_path):
    path = tmp_path / "example.py"
    path.write_text(HEAD + textwrap.dedent(tiles.__doc__.partition("::\n")[2].split("\n\n")[0]) + "\n")
    arguments = (*torch.zeros(2, 4), 200, 64)
    call = Call(runpy.run_path(str(path))["row_sums"], arguments, {"ROWS": 64, "COLUMNS": 64, "grid": (4,)})
    rows, columns = (Retiling.of(functools.partial(descend, call, None), {name: 16}) for name in ("ROWS", "COLUMNS"))
    assert rows.grid((4, 1, 1), bound_arguments(call)) == (13, 1, 1)
    for retiling in (rows, columns):
        reason = facts_of(retiling, call).reason.partition(", line")[0]
        assert f'"{reason}"' in " ".join(tiles.__doc__.split())
