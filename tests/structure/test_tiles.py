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
SOFTMAX = """
    top, total = float("-inf"), 0.0
    for start in range(0, n, T):  # here
        at = start + tl.arange(0, T)
        scores = {}
        new = tl.maximum(top, tl.max(scores))
        top, total = new, total * tl.exp(top - new) + tl.sum(tl.exp(scores - new))
    tl.store(y + p, total)
"""
SUM = """
    total = 0.0
    for start in range(0, n, T):  # here
        values = tl.load(x + start + tl.arange(0, T), start + tl.arange(0, T) < n, 0.0)
        total += {}
    tl.store(y + p, total)
"""
CAUSAL = """
    total = tl.zeros((T,), tl.float32)
    for start in range(0, (p + 1) * T, 8):  # here
        keys = start + tl.arange(0, 8)[None, :]
        total += tl.sum(tl.where({}, tl.load(x + keys), 0.0), 1)
    tl.store(y + rows, total, rows < n)
"""
KEPT = "tl.where(tl.load(table + at) != 0, tl.load(x + at), float('-inf'))"
BOUNDED = SOFTMAX.format("tl.load(x + at, at < n, float('-inf'))")
PRODUCT = "tl.sum(tl.load(x + at[:, None] + tl.arange(0, 8)[None, :]), 1)"
WHILE = "start = 0\n" + textwrap.dedent(SUM.replace("for start in range(0, n, T)", "while start < n"))
PERSISTENT = """
    for piece in range(p, tl.cdiv(n, T), tl.num_programs(0)):
        at = lanes(piece, T)
        tl.store(y + at, tl.load(x + at, at < n), {})  # here
"""

PURE = {
    "maximum_by_where": BOUNDED.replace("tl.maximum(top, tl.max(scores))", "tl.where(top < own, own, top)").replace(
        "new = ", "own = tl.max(scores); new = "
    ),
    "softmax_with_a_scale_for_each_key": SOFTMAX.format(
        f"tl.where(at < n, {PRODUCT} * tl.load(table + at), float('-inf'))"
    ),
    "guarded_differences": SOFTMAX.format(KEPT)
    .replace("exp(top - new)", "exp(tl.where(new == float('-inf'), float('-inf'), top - new))")
    .replace("exp(scores - new)", "exp(tl.where(new == float('-inf'), float('-inf'), scores - new))"),
    "guarded_correction": SOFTMAX.format(KEPT)
    .replace("tl.exp(top - new)", "tl.where(new == float('-inf'), 1.0, tl.exp(top - new))")
    .replace("tl.exp(scores - new)", "tl.where(scores == float('-inf'), 0.0, tl.exp(scores - new))"),
    "halves_swapped_in_place": """
        first = x + rows * tl.load(table)
        one, other = tl.load(first), tl.load(first + n)
        tl.store(first, other)
        tl.store(first + n, one)
    """,
    "counting_while": WHILE.format("tl.sum(values); start += T"),
    "fused_sum": SUM.replace("+=", "=").format("tl.fma(tl.sum(values), n, total)"),
    "narrowed_count": SUM.format("tl.sum(tl.arange(0, T) < n - start).to(tl.int32)"),
    "softmax_with_bounds": BOUNDED,
    "softmax_with_negated_bounds": SOFTMAX.format("tl.where(at >= n, float('-inf'), tl.load(x + at))"),
    "scaled_sum": SUM.format("tl.sum(values) / n"),
    "widened_count": SUM.format("tl.sum(values).to(tl.int64)"),
    "causal": CAUSAL.format("keys <= rows[:, None]"),
    "early_exit": f"if p >= tl.cdiv(n, T):\n    return\n{COPY}",
    "atomic": "tl.atomic_add(y, tl.sum(tl.load(x + rows, rows < n, 0.0)))",
    "in_place": "tl.store(x + rows // 2, tl.load(x + rows // 2, rows < n) * 2, rows < n)",
    "in_place_within_rows": "tl.store(x + rows * n, tl.load(x + rows * n + 1))",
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
    "persistent": PERSISTENT.format("at < n"),
}
DOUBTFUL = {
    "mask_looks_ahead": (CAUSAL.format("keys <= rows[:, None] + n"), "the masks must hide all that lies beyond"),
    "mask_on_the_diagonal_only": (
        """
        total = tl.zeros((T,), tl.float32)
        for start in range(0, n, 8):
            values = tl.load(x + start + tl.arange(0, 8)[None, :] + rows[:, None])
            if p * T >= start:  # here
                values = tl.where(start + tl.arange(0, 8)[None, :] >= rows[:, None], values, 0.0)
            total += tl.sum(values, 1)
        tl.store(y + rows, total)
        """,
        "other tiles take a branch",
    ),
    "padding_counts": (SUM.format("tl.sum(tl.exp(values))"), "past the end must count for nothing"),
    **{
        name: (body, "first tile may be wholly masked")
        for name, body in {
            "fill_from_the_host": SOFTMAX.format("tl.where((at < n) & (tl.load(table + at) != 0), tl.load(x + at), n)"),
            "loaded_bias": SOFTMAX.format(f"{PRODUCT} + tl.load(table + at)"),
            "scaled_bias_in_a_mask": SOFTMAX.format(f"tl.where(at < n, {PRODUCT} - tl.load(table + at) * n, -1e39)"),
            "mask_behind_a_branch": SOFTMAX.format(f"{KEPT} if n > 8 else tl.load(x + at)"),
            "product_of_masks": SOFTMAX.format("tl.where((at < n) * (at > 20), tl.load(x + at), float('-inf'))"),
            "loaded_maximum": SOFTMAX.format(KEPT).replace('float("-inf"), 0.0', "tl.load(table), 0.0"),
        }.items()
    },
    "guard_drops_first_tile": (
        BOUNDED.replace("sum(tl.exp(scores - new))", "sum(tl.where(top == float('-inf'), 0.0, tl.exp(scores - new)))"),
        "must shrink with the running maximum",
    ),
    "other_base": (BOUNDED.replace("exp(top", "exp2(top"), "must shrink with the running maximum"),
    "entropy": (BOUNDED.replace("sum(tl.exp(", "sum(new * tl.exp("), "must shrink with the running maximum"),
    "rounded_probabilities": (
        BOUNDED.replace("(scores - new))", "(scores - new).to(tl.int8))"),
        "must shrink with the running maximum",
    ),
    "truncated_sum": (SUM.replace("  # here", "").format("tl.sum(values).to(tl.int32)  # here"), "a whole number"),
    "lanes_start_from_one": (
        """
        total = tl.full((T,), 1.0, tl.float32)
        for trip in range(n // T):
            total += tl.load(x + lanes(trip, T))
        tl.store(y + p, tl.sum(total))  # here
        """,
        "the lanes' results",
    ),
    "bound_from_a_whole_tile": (
        "for trip in range(tl.max(tl.load(table + rows))):  # here\n    tl.store(y + rows * n + trip, 1.0)",
        "bounds come from a whole tile",
    ),
    "persistent_fills_padding": (PERSISTENT.format("at < n + 40"), "the grid's last tile"),
    "flat_grid_adds_padding": (
        "at = lanes(p % tl.cdiv(n, T), T)\ntl.atomic_add(y, tl.sum(tl.load(x + at, at < n, 1.0)))  # here",
        "the grid's last tile",
    ),
    "row_before": ("tl.store(x + rows * n, tl.load(x + rows * n - 16))  # here", "though x is stored to"),
    "ring_in_place": ("tl.store(x + rows % 32, tl.load(x + rows % 32) + 1)  # here", "though x is stored to"),
    "stores_overlap": ("tl.store(y + rows, 1.0)\ntl.store(y + rows + 1, 2.0)  # here", "overwrite"),
    "grid_fills_padding": ("tl.store(y + rows, tl.load(x + rows, rows < n, 0.0))  # here", "a store has no mask"),
    "other_part_of_the_output": ("tl.store(x + rows, tl.load(x + n + rows))  # here", "though x is stored to"),
    "first_program_adds": (
        "tl.atomic_add(y, tl.sum(tl.load(x + rows)) + tl.where(p == 0, 1.0, 0.0))  # here",
        "must not matter",
    ),
}
IMPURE = {
    "softmax_with_padding": (
        SOFTMAX.format("tl.where((at < n) & (tl.load(table + at) != 0), tl.load(x + at), float('-inf'))"),
        "first tile is wholly masked",
    ),
    "subtracted_infinity": (
        SOFTMAX.format("tl.load(x + at) - tl.where(tl.load(table + at) != 0, 0, float('inf'))"),
        "first tile is wholly masked",
    ),
    "bits_of_a_sum": (SUM.format("tl.sum(values).to(tl.int32, bitcast=True)"), "before a function is applied"),
    "while_with_a_function": (WHILE.format("tl.abs(tl.sum(values)); start += T"), "before a function is applied"),
    "sum_of_maxima": (SUM.format("tl.max(values)"), "before a function is applied"),
    "sum_within_a_sum": (SUM.format("tl.sum(values * tl.sum(values))"), "before a function is applied"),
    "narrowed_sum": (SUM.format("tl.sum(values).to(tl.int8)"), "before a function is applied"),
    "causal_with_prefix": (CAUSAL.format("(keys <= rows[:, None]) | (keys < n)"), "admits more than that"),
    "exit_before_a_whole_store": (
        "if p * T >= n:\n    return\ntl.store(y + rows, tl.load(x + rows, rows < n, 0.0))  # here",
        "no mask of its own",
    ),
    "neighbour_in_place": ("tl.store(x + rows, tl.load(x + rows + 1))  # here", "another tile's store"),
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

PHASES = """
    whole, first = n // T * T, 0
    if n >= T:
        for start in range(0, whole, T):
            tl.store(y + start + tl.arange(0, T), 1.0)
        first = whole
    if n % T:
        for start in range(first, n, T):  # here
            tl.store(y + start + tl.arange(0, T), 1.0, start + tl.arange(0, T) < n)
"""
UNKNOWN = {
    "no_rule": ("counts = tl.histogram(rows, 16)  # here\ntl.store(y + tl.arange(0, 16), counts)", "`histogram`"),
    "loops_under_branches": (PHASES, "one that a branch may skip"),
    "split_by_start": (SUM.replace("0, n, T", "p * T, n, 4 * T").format("tl.sum(values)"), "the grid and a loop"),
    "split_by_step": (
        "for trip in range(tl.cdiv(n, 4 * T)):\n    tl.store(y + rows + trip * 4 * T, 1.0)  # here",
        "the grid and a loop",
    ),
    "while_on_a_tile": ("while tl.max(rows) < n:  # here\n    tl.store(y + rows, 1.0)", "a reduction over one tile"),
    "shuffle": (
        "tl.inline_asm_elementwise('shfl.sync.up.b32 $0, $1, 1, 0, -1;', '=r,r', [rows], tl.int32, True, 1)  # here",
        "another thread",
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


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_is_not_understood_is_neither_pure_nor_refused(read, name):
    body, what = UNKNOWN[name]
    facts, _, (line,) = read(body)
    assert facts.kind == "unknown"
    assert f"{what} on line {line} is not understood" in facts.reason


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_says_what_to_watch_for_and_where(read, name):
    body, reason = DOUBTFUL[name]
    facts, _, (line,) = read(body)
    assert facts.kind == "doubtful"
    assert reason in facts.reason
    assert facts.reason.endswith(f"(line {line})")


@pytest.mark.parametrize(("rows", "kind"), [(64, "unsuitable"), (16, "doubtful")])
def test_a_softmax_from_each_tiles_own_maximum_needs_a_tile_as_wide_as_its_rows(read, rows, kind):
    facts, _, _ = read(f"""
        queries = p * {rows} + tl.arange(0, {rows})
        top, total = tl.full(({rows},), float("-inf"), tl.float32), tl.zeros(({rows},), tl.float32)
        for start in range(0, (p + 1) * {rows}, T):
            keys = start + tl.arange(0, T)[None, :]
            scores = tl.where(keys <= queries[:, None], tl.load(x + keys), float("-inf"))
            own = tl.max(scores, 1)
            new = tl.maximum(top, own)
            total = total * tl.exp(top - new) + tl.exp(own - new) * tl.sum(tl.exp(scores - own[:, None]), 1)
            top = new
        tl.store(y + queries, total)
    """)
    assert (facts.kind, "NaN" in facts.reason) == (kind, True)


def facts_in(tmp_path, source, change, tensors=None, **constants):
    """The source names the kernel that is launched `kernel`."""
    (path := tmp_path / "kernel.py").write_text(textwrap.dedent(source))
    scope = {"__file__": str(path), "__name__": "kernel", "triton": triton, "tl": triton.language}
    exec(compile(path.read_text(), path, "exec"), scope)
    call = Call(scope["kernel"], (*(tensors or torch.zeros(3, 4)), 256), {"grid": (4,), **constants})
    config = getattr(call.layer, "configs", [None])[0]
    return facts_of(Retiling.of(functools.partial(descend, call, config), change), descend(call, config, {}))


@pytest.mark.parametrize(
    ("host", "tile", "kind"),
    [
        ("", 16, "pure"),
        ("def after(): return kernel.best_config.kwargs", 32, "pure"),
        ("def after(): return kernel.best_config.kwargs", 16, "unsuitable"),
        ("def after(tuned): return tuned.best_config.kwargs", 16, "doubtful"),
        ("def after(): return lanes.best_config.kwargs", 16, "pure"),
    ],
)
def test_a_host_that_reads_the_best_config_gets_only_listed_tiles(tmp_path, host, tile, kind):
    tuned = "@triton.autotune([triton.Config({'T': size}) for size in (64, 32)], [])\n@triton.jit\ndef kernel"
    source = HEAD.replace("@triton.jit\ndef kernel", tuned) + f"    {COPY}\n{host}\n"
    assert facts_in(tmp_path, source, {"T": tile}).kind == kind


SIBLINGS = """
    @triton.jit
    def product(x, n, T: tl.constexpr):
        at, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
        for start in range(0, n, T):
            part = tl.load(x + at[:, None] * n + start + tl.arange(0, T)[None, :])
            total += tl.dot(part, tl.trans(part))
        return total

    @triton.jit
    def kernel(x, y, table, n, T: tl.constexpr):
        tl.store(y + tl.arange(0, 16), tl.max(product(x, n, T), 1))

    @triton.jit
    def backward(x, y, n, T: tl.constexpr):
        best = tl.load(y + tl.arange(0, 16))[:, None]
        tl.store(x, tl.sum({}))
"""


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        ("product(x, n, T) == best", "impure"),
        ("tl.dot(best, best) == best", "doubtful"),
        ("product(x, n, T) - best", "pure"),
        ("product(x, n, T) == 0", "pure"),
    ],
)
def test_the_order_of_a_sum_stays_where_another_kernel_compares_its_bits(tmp_path, test, kind):
    assert facts_in(tmp_path, SIBLINGS.format(test), {"T": 16}, T=64).kind == kind


@pytest.mark.parametrize(("warps", "kind"), [(8, "doubtful"), (2, "schedule_only")])
def test_a_constexpr_that_repeats_the_warps_is_a_doubt(tmp_path, warps, kind):
    source = HEAD.replace("n, T:", "n, N_WARPS: tl.constexpr, T:") + "    tl.store(y + rows * N_WARPS, 1.0)\n"
    assert facts_in(tmp_path, source, {"num_warps": 4}, T=64, N_WARPS=8, num_warps=warps).kind == kind


@pytest.mark.parametrize(
    ("assembly", "kind"),
    [
        ("tanh.approx.f32 $0, $0;", "schedule_only"),
        ("mov.u32 $0, %laneid;", "impure"),
        ("v_mov_b32_dpp $0, $0 row_shr:1", "impure"),
        ("ld.shared.b32 $0, [0];", "impure"),
    ],
)
def test_assembly_is_found_in_a_function_that_is_only_passed_on(tmp_path, assembly, kind):
    source = f"""
        @triton.jit
        def inner():
            "It needs no shfl.sync."
            return tl.inline_asm_elementwise({assembly!r}, "=r", [], tl.int32, True, 1)

        @triton.jit
        def outer(function):
            return function()

        @triton.jit
        def kernel(x, y, table, n):
            tl.store(y, outer(inner))
    """
    assert facts_in(tmp_path, source, {"num_warps": 8}).kind == kind


@pytest.mark.parametrize(
    ("derived", "change"),
    [
        ("a['n'] % a['T'] == 0", {"T": 16}),
        ("{64: 1, 16: 2}[a['T']]", {"T": 16}),
        ("a['x'].new_zeros(a['n'] // a['T'])", {"T": 16}),
        ("a['num_warps']", {"num_warps": 8}),
    ],
)
def test_a_heuristic_that_is_no_constexpr_is_seen_to_follow(tmp_path, derived, change):
    head = f"@triton.heuristics({{'F': lambda a: {derived}}})\n@triton.jit\ndef kernel(x, y, table, n, F,"
    source = HEAD.replace("@triton.jit\ndef kernel(x, y, table, n,", head) + f"    {COPY}\n"
    assert "how F follows it" in facts_in(tmp_path, source, change, T=64, num_warps=4).reason


@pytest.mark.parametrize(
    ("views", "body", "kind"),
    [
        (lambda x: (x, x), COPY, "pure"),
        (lambda x: (x, x.view(torch.float16)), COPY, "doubtful"),
        (lambda x: ((x[:4], x[4:]), x), COPY.replace("x +", "x[0] +").replace("y +", "x[1] +"), "pure"),
        (lambda x: ((x, x[1:]), x), COPY.replace("x +", "x[0] +").replace("y +", "x[1] +"), "doubtful"),
    ],
)
def test_views_of_one_storage_must_hold_the_same_elements(tmp_path, views, body, kind):
    tensors = *views(torch.zeros(8)), torch.zeros(1)
    assert facts_in(tmp_path, f"{HEAD}    {body}\n", {"T": 16}, tensors, T=64).kind == kind


@pytest.mark.parametrize(
    "body",
    [
        "tl.store(y + lanes(p % tl.cdiv(n, T), T), 0.0)",
        "for start in range(0, tl.cdiv(n, T) * T, T):\n    tl.store(y + start + tl.arange(0, T), 0.0)",
    ],
)
def test_tiles_that_the_kernel_counts_and_never_masks_must_be_whole(read, body):
    assert [read(body, n=n)[0].kind for n in (256, 200)] == ["pure", "unsuitable"]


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
