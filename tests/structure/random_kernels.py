"""Makes random kernels, and checks each change that the code shows to be pure, at sizes and data that the decision never saw.

Run it as `random_kernels.py SEED COUNT`. It needs a process of its own, since the interpreter patches Triton.
"""

import collections
import contextlib
import functools
import json
import random
import runpy
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from shmemdoctor.languages.triton.interpreter import interpret
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, descend, grid_of
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.retiling import Retiling, facts_of
from shmemdoctor.model import Safety

WIDTH, PAGE, WINDOW, ROOM = 16, 8, 24, 512
SIZES = (5, 16, 31, 32, 64, 70, 97, 128, 150)

# Each way to find a program's tile: the lines, and the grid as a function of the number of tiles.
GRIDS = {
    "direct": (["m, b = tl.program_id(0), tl.program_id(1)"], lambda tiles: (tiles, 2)),
    "transposed": (["b, m = tl.program_id(0), tl.program_id(1)"], lambda tiles: (2, tiles)),
    "flat": (["m, b = tl.program_id(0) // 2, tl.program_id(0) % 2"], lambda tiles: (2 * tiles,)),
    "flat_by_count": (
        ["m, b = tl.program_id(0) % tl.cdiv(M, BM), tl.program_id(0) // tl.cdiv(M, BM)"],
        lambda tiles: (2 * tiles,),
    ),
    "persistent": (
        [
            "for piece in range(tl.program_id(0), 2 * tl.cdiv(M, BM), tl.num_programs(0)):",
            "m, b = piece // 2, piece % 2",
        ],
        lambda tiles: (3,),
    ),
}
# Each range: the loop's start and end as positions, and the mask that goes with them.
RANGES = {
    "whole": ("0", "K", "ks[None, :] < K"),
    "causal": ("0", "tl.minimum(K, (m + 1) * BM)", "(ks[None, :] < K) & (ks[None, :] <= rows[:, None])"),
    "window": (
        f"tl.maximum(0, m * BM - {WINDOW}) // BK * BK",
        "tl.minimum(K, (m + 1) * BM)",
        f"(ks[None, :] < K) & (ks[None, :] <= rows[:, None]) & (ks[None, :] > rows[:, None] - {WINDOW})",
    ),
}
LOOPS = {
    "stepping": ("for k in range({start}, {end}, BK):", "k", "k // BK"),
    "counting": ("for k in range({start} // BK, tl.cdiv({end}, BK)):", "k * BK", "k"),
}
LOADS = {
    "pointers": "tl.load(W + ks[:, None] * 16 + cols[None, :], mask=ks[:, None] < K, other=0.0)",
    "pages": f"tl.load(W + (tl.load(PAGES + ks // {PAGE}, mask=ks < K, other=0) * {PAGE} + ks % {PAGE})[:, None] * 16"
    " + cols[None, :], mask=ks[:, None] < K, other=0.0)",
    "descriptor": "tl.make_tensor_descriptor(W, [K, 16], [16, 1], [BK, 16]).load([{at}, 0])",
}
# Each way to combine tiles: the lines in the loop, and the result.
REDUCTIONS = {
    "sum": (["acc += tl.dot(tl.where(mask, x, 0.0), w)"], "acc"),
    "max": (["top = tl.maximum(top, tl.max(tl.where(mask, x, -9.0), 1))"], "acc + top[:, None]"),
    "softmax": (
        [
            "new = tl.maximum(top, tl.max(tl.where(mask, x, -9.0), 1))",
            "p = tl.where(mask, tl.exp(x - new[:, None]), 0.0)",
            "acc = acc * tl.exp(top - new)[:, None] + tl.dot(p, w)",
            "total = total * tl.exp(top - new) + tl.sum(p, 1)",
            "top = new",
        ],
        "acc / (total[:, None] + 1e-30)",
    ),
}
# Each impurity: the slots that it fills, and their code.
IMPURITIES = {
    "program_as_value": {"after": "y += m"},
    "program_as_address": {"after": "y *= tl.load(SCALES + m)"},
    "first_program_only": {"after": "y += tl.where(m == 0, 1.0, 0.0)"},
    "tile_as_value": {"after": "y *= 1.0 / BM"},
    "lane_as_value": {"after": "y += tl.arange(0, BM)[:, None]"},
    "position_within_tile": {"after": "y += (rows % BM)[:, None]"},
    "random_offset": {"after": "y += gate * tl.rand(7, m * 4096 + tl.arange(0, BM))[:, None]"},
    "mean_of_tile": {"after": "y -= tl.sum(tl.where(rows[:, None] < M, y, 0.0), 0)[None, :]"},
    "scan_of_tile": {"after": "y = tl.cumsum(y, 0)"},
    "start_of_tile": {"after": "y += tl.load(SCALES + m * BM)"},
    "counter_as_address": {"before": "x *= tl.load(SCALES + {count})"},
    "lane_of_loop": {"before": "x += gate * tl.arange(0, BK)[None, :]"},
    "maximum_of_tile": {"before": "x -= tl.max(x, 1)[:, None]"},
    "scan_of_loop": {"before": "x = tl.cumsum(x, 1)"},
    "added_each_trip": {"inside": "acc += gate"},
    "decayed_each_trip": {"inside": "acc *= 1.0 - gate"},
    "squashed_each_trip": {"inside": "acc = tl.minimum(acc, 4.0 - 3.9 * gate)"},
    "only_last_trip": {"before": "acc = tl.zeros((BM, 16), tl.float32)"},
    "one_trip": {"end": "BK"},
    "two_trips": {"end": "tl.minimum(K, 2 * BK)"},
    "first_trip_skipped": {"start": "BK"},
    "tail_dropped": {"end": "K // BK * BK"},
    "last_trip_dropped": {"end": "K - BK"},
    "causal_by_tile": {"range": ("0", "tl.minimum(K, (m + 1) * BM)", "ks[None, :] < K")},
    "window_by_tile": {"range": ("tl.maximum(0, m - 1) * BM", *RANGES["causal"][1:])},
}


def softmax(*lines, start="float('-inf')", fill="float('-inf')", mask="mask", span=None):
    """The lines work out `new`, `p` and `alpha` from the scores `s`."""
    lines = lines or ("new = tl.maximum(top, tl.max(s, 1))", "p, alpha = tl.exp(s - new[:, None]), tl.exp(top - new)")
    ending = ["acc, total, top = acc * alpha[:, None] + tl.dot(p, w), total * alpha + tl.sum(p, 1), new"]
    trip = [f"s = tl.where({mask}, x, {fill})", *lines, *ending]
    return {"top": start, "reduction": (trip, "acc / total[:, None]"), **({"range": span} if span else {})}


def padded_softmax(*lines, **options):
    return softmax(*lines, mask="mask & (tl.load(KEEP + ks) != 0)[None, :]", **options)


NEW = "new = tl.maximum(top, tl.max(s, 1))"
EXPONENTIALS = "p, alpha = tl.exp(s - {0}[:, None]), tl.exp(top - {0})"
PREFIX_MASK = "(ks[None, :] < K) & ((ks[None, :] <= rows[:, None]) | (ks[None, :] < P))"
LOOP_STORE = "tl.store(Z + (b * M + rows[:, None]) * 256 + ks[None, :], x + 1, {} & (rows[:, None] < M))"
EARLY_EXIT = "if m * BM < M: tl.store(Z + b * 256 + rows, 1.0, {})"
EXCHANGE = "tl.store(Z + b * 256 + rows, rows + 1.0); tl.debug_barrier(); y += tl.load(Z + b * 256 + {})[:, None]"
IN_PLACE = "tl.store(Z + b * 256 + rows, tl.load(ALSO_Z + b * 256 + {}) + 1, rows < M)"
PITCHED = "tl.store(Z + b * PITCH + rows, rows + 1.0, rows < M)"
ATOMIC = "tl.atomic_add(Z + (b * M + rows[:, None]) * 16 + cols[None, :], tl.dot(tl.where(mask, x, 0.0), w){}, rows[:, None] < M)"
ASSEMBLY = "y += tl.inline_asm_elementwise('mov.b32 $0, {};', '=r,r', [gate], tl.float32, True, 1)"
BIAS = "s += tl.log(tl.load(KEEP + ks).to(tl.float32))[None, :]"
BRANCH = "if P > 0: s = tl.where(tl.load(KEEP + ks)[None, :] != 0, s, float('-inf'))"
GUARD = "safe = tl.where(new == float('-inf'), 0.0, new)"
IMPURITIES |= {
    "bias_hides_first_tile": softmax(BIAS, NEW, EXPONENTIALS.format("new"), span=RANGES["whole"]),
    "padded_behind_branch": softmax(BRANCH, NEW, EXPONENTIALS.format("new"), span=RANGES["whole"]),
    "first_tile_padded": padded_softmax(),
    "first_tile_before_window": softmax(span=("0", *RANGES["window"][1:])),
    "half_guarded": padded_softmax(
        NEW, EXPONENTIALS.format("new"), "p = tl.where(new[:, None] == float('-inf'), 0.0, p)"
    ),
    "padding_counted": softmax(mask="ks[None, :] >= 0", span=RANGES["whole"]),
    "loop_fills_padding": {"inside": LOOP_STORE.format("True")},
    "exit_leaves_padding": {"after": EARLY_EXIT.format("None")},
    "prefix_beyond_diagonal": {"range": (*RANGES["causal"][:2], PREFIX_MASK)},
    "mask_looks_ahead": {"range": (*RANGES["causal"][:2], "(ks[None, :] < K) & (ks[None, :] <= rows[:, None] + P)")},
    "clamped_sum": {"reduction": (["acc += tl.minimum(tl.dot(tl.where(mask, x, 0.0), w), 99.0 - 196 * gate)"], "acc")},
    "rounded_sum": {"reduction": (["acc += (tl.dot(tl.where(mask, x, 0.0), w) * gate).to(tl.int32)"], "acc")},
    "squared_sum": {"inside": "part = tl.dot(tl.where(mask, x, 0.0), w); acc += tl.sum(part * part, 1)[:, None]"},
    "bias_in_each_atomic": {"inside": ATOMIC.format(" + gate")},
    "exchange_behind_barrier": {"after": EXCHANGE.format("(rows ^ 16)")},
    "in_place_across_rows": {"after": IN_PLACE.format("(rows ^ 16)")},
    "pitch_follows_tile": {"after": PITCHED, "pitch": "triton.cdiv(a['M'], a['BM']) * a['BM']"},
    "constant_follows_tile": {"after": PITCHED, "pitch": "max(a['M'], 4 * a['BM'])", "declared": ": tl.constexpr"},
    "assembly_reads_thread": {"after": ASSEMBLY.format("%tid.x"), "knobs": ["num_warps"]},
    "global_counts_warps": {"after": "y += WARPS", "knobs": ["num_warps"]},
}
# The safe forms of those kinds.
LOOKALIKES = {
    "plain": {},
    "unguarded_bounds": softmax(span=RANGES["whole"]),
    "unguarded_causal": softmax(span=RANGES["causal"]),
    "guarded_copy": padded_softmax(NEW, GUARD, EXPONENTIALS.format("safe")),
    "guarded_bias_and_branch": softmax(BIAS, BRANCH, NEW, GUARD, EXPONENTIALS.format("safe")),
    "guarded_maximum": padded_softmax(NEW, "new = tl.where(new > float('-inf'), new, 0.0)", EXPONENTIALS.format("new")),
    "guarded_tile": padded_softmax(
        "new = tl.maximum(top, tl.where(tl.max(s, 1) == float('-inf'), -1e20, tl.max(s, 1)))",
        EXPONENTIALS.format("new"),
    ),
    "guarded_exponentials": padded_softmax(
        NEW,
        EXPONENTIALS.format("new"),
        "p, alpha = tl.where(new[:, None] == float('-inf'), 0.0, p), tl.where(top == float('-inf'), 0.0, alpha)",
    ),
    "floored_maximum": padded_softmax(NEW, "new = tl.maximum(new, -1e30)", EXPONENTIALS.format("new")),
    "finite_start": padded_softmax(start="-1e30"),
    "finite_fill": softmax(fill="-1e30", span=RANGES["causal"]),
    "loop_store_masked": {"inside": LOOP_STORE.format("mask")},
    "exit_store_masked": {"after": EARLY_EXIT.format("rows < M")},
    "prefix_in_range": {"range": ("0", "tl.minimum(K, tl.maximum(P, (m + 1) * BM))", PREFIX_MASK)},
    "divided_sum": {"reduction": (["acc += tl.dot(tl.where(mask, x, 0.0), w) / (1 + gate)"], "acc")},
    "atomic_sum": {"inside": ATOMIC.format("")},
    "own_row_behind_barrier": {"after": EXCHANGE.format("rows").replace("1.0)", "1.0, rows < M)")},
    "in_place_by_row": {"after": IN_PLACE.format("rows")},
    "pitch_of_its_own": {"after": PITCHED, "pitch": "a['M'] + 3"},
    "even_flag": {"after": "y += PITCH * 0", "pitch": "a['K'] % a['BK'] == 0", "declared": ": tl.constexpr"},
    "assembly_of_values": {"after": ASSEMBLY.format("$1"), "knobs": ["num_warps"]},
}
HEAD = """\
import triton
import triton.language as tl

WARPS = tl.constexpr(4)

@triton.heuristics({{"PITCH": lambda a: {pitch}}})
@triton.jit
def kernel(X, W, Y, Z, ALSO_Z, SCALES, PAGES, KEEP, gate, P, M, K, PITCH{declared}, BM: tl.constexpr, BK: tl.constexpr):
"""


def source_of(grid, span, loop, load, reduction, slots):
    start, end, mask = slots.get("range", RANGES[span])
    header, at, count = LOOPS[loop]
    combining, result = slots.get("reduction", REDUCTIONS[reduction])
    trip = [
        f"ks = {at} + tl.arange(0, BK)",
        f"mask = {mask}",
        "x = tl.load(X + (b * M + rows[:, None]) * K + ks[None, :], (rows[:, None] < M) & (ks[None, :] < K), 0.0)",
        f"w = {LOADS[load].format(at=at)}",
        slots.get("before", "").format(count=count),
        *combining,
        slots.get("inside", ""),
    ]
    *around, place = GRIDS[grid][0]
    body = [
        place,
        "rows, cols = m * BM + tl.arange(0, BM), tl.arange(0, 16)",
        "acc = tl.zeros((BM, 16), tl.float32)",
        f"top, total = tl.full((BM,), {slots.get('top', -9.0)}, tl.float32), tl.zeros((BM,), tl.float32)",
        header.format(start=f"({slots.get('start', start)})", end=slots.get("end", end)),
        *(f"    {line}" for line in trip),
        f"y = {result}",
        slots.get("after", ""),
        "tl.store(Y + (b * M + rows[:, None]) * 16 + cols[None, :], y, mask=rows[:, None] < M)",
    ]
    head = HEAD.format(pitch=slots.get("pitch", 0), declared=slots.get("declared", ""))
    return head + "".join(f"    {line}\n" for line in [*around, *("    " * len(around) + line for line in body)])


def launch_of(kernel, grid, is_fixed, tiles, rng, *, is_idle):
    """An idle launch is the kind that hides a fault: no gate, prefix or padding, and scales that are all alike."""
    m, k = rng.choice(SIZES), rng.choice(SIZES)
    scales, scratch = torch.ones(ROOM) if is_idle else torch.rand(ROOM) + 0.5, torch.zeros(ROOM, 256)
    pages, keep = torch.randperm(ROOM // PAGE, dtype=torch.int32), (torch.arange(ROOM) >= (0 if is_idle else 20)).int()
    tensors = torch.randn(2, m, k), torch.randn(ROOM, WIDTH), torch.zeros(2, m, WIDTH), scratch, scratch, scales
    arguments = *tensors, pages, keep, *((0.0, 0) if is_idle else (0.5, 40)), m, k

    def follow(meta):
        return GRIDS[grid][1](triton.cdiv(m, meta["BM"]))

    return Call(kernel, arguments, {**tiles, "grid": follow(tiles) if is_fixed else follow})


def changed(call, change, retiling):
    new, grid = descend(call, None, change), grid_of(descend(call, None, {}))
    return replace(new, keywords={**new.keywords, "grid": retiling.grid(grid, bound_arguments(new))})


def output_of(call):
    copies = {id(value): value.clone() for value in call.arguments if torch.is_tensor(value)}
    arguments = tuple(copies.get(id(value), value) for value in call.arguments)
    interpret(replace(call, arguments=arguments), [copy.untyped_storage() for copy in copies.values()], 600)
    return torch.cat([arguments[2].flatten(), arguments[3].flatten()])


@dataclass
class Trial:
    description: str
    is_pure: bool
    launch: Callable
    change: dict
    retiling: Retiling
    facts: Safety

    @property
    def outcome(self):
        return {"pure": "accepted", "schedule_only": "accepted", "doubtful": "doubted"}.get(self.facts.kind, "refused")

    def agreements(self):
        if "num_warps" in self.change:  # the interpreter has no warps, so only the kernel's label can tell
            yield self.is_pure
            return
        for unseen in (self.launch(is_idle=False) for _ in range(3)):
            with contextlib.suppress(GridError):  # the fix would not be applied to this launch
                actual = output_of(changed(unseen, self.change, self.retiling))
                expected = output_of(descend(unseen, None, {}))
                yield bool((torch.isclose(expected, actual, rtol=1e-3, atol=1e-3) | expected.isnan()).all())


def trials_of(number, seed, folder):
    rng = random.Random(f"{seed} {number}")
    loads = [name for name in LOADS if name != "descriptor" or hasattr(triton.language, "make_tensor_descriptor")]
    shape = [rng.choice(list(table)) for table in (GRIDS, RANGES, LOOPS, loads, REDUCTIONS)]
    forms = [*LOOKALIKES.items(), *IMPURITIES.items()]
    form, slots = forms[number % len(forms)]
    path = folder / f"kernel_{number}.py"
    path.write_text(source_of(*shape, slots))
    kernel, tiles = runpy.run_path(str(path))["kernel"], {name: rng.choice((32, 64)) for name in ("BM", "BK")}
    launch = functools.partial(launch_of, kernel, shape[0], rng.random() < 0.5, tiles, rng)
    seen = launch(is_idle=True)
    for names in [slots["knobs"]] if "knobs" in slots else (["BM"], ["BK"], ["BM", "BK"]):
        change = {name: rng.choice((16, tiles[name] // 2)) if name in tiles else 8 for name in names}
        retiling = Retiling.of(functools.partial(descend, seen, None), change)
        description = f"kernel {number}, {shape} with {form}: {tiles} -> {change}, seen at {seen.arguments[-2:]}"
        facts = facts_of(retiling, descend(seen, None, {}))
        yield Trial(description, form in LOOKALIKES, launch, change, retiling, facts)


def main(seed, count, folder):
    torch.manual_seed(seed)
    # All the code is read first, since the interpreter replaces the functions that a reading knows.
    trials = [trial for number in range(count) for trial in trials_of(number, seed, folder)]
    counts, wrong = collections.Counter(), []
    for trial in trials:
        counts[f"{'pure' if trial.is_pure else 'impure'} kernel, {trial.outcome}"] += 1
        agreements = list(trial.agreements()) if trial.outcome == "accepted" else []
        counts["unseen launches"] += len(agreements)
        wrong += [] if all(agreements) else [trial.description]
    missed = [f"{one.description}: {one.facts.reason}" for one in trials if one.is_pure and one.outcome != "accepted"]
    print(json.dumps({"counts": counts, "wrong": wrong, "missed": missed}, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(scratch))
