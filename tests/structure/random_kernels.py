"""Makes random kernels, and checks each accepted change of a tile at sizes and data that the decision never saw.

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

from shmemdoctor.languages.triton.experiment import Experiment
from shmemdoctor.languages.triton.interpreter import interpret
from shmemdoctor.languages.triton.launcher_shims import Call, bound_arguments, descend, grid_of
from shmemdoctor.languages.triton.tiles.grids import GridError
from shmemdoctor.languages.triton.tiles.retiling import Retiling, facts_of
from shmemdoctor.model import Safety
from shmemdoctor.store.cache import FootprintCache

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
# Each impurity: the slot that it fills, and its code.
IMPURITIES = {
    "program_as_value": ("after", "y += m"),
    "program_as_address": ("after", "y *= tl.load(SCALES + m)"),
    "first_program_only": ("after", "y += tl.where(m == 0, 1.0, 0.0)"),
    "tile_as_value": ("after", "y *= 1.0 / BM"),
    "lane_as_value": ("after", "y += tl.arange(0, BM)[:, None]"),
    "position_within_tile": ("after", "y += (rows % BM)[:, None]"),
    "random_offset": ("after", "y += gate * tl.rand(7, m * 4096 + tl.arange(0, BM))[:, None]"),
    "mean_of_tile": ("after", "y -= tl.sum(tl.where(rows[:, None] < M, y, 0.0), 0)[None, :]"),
    "scan_of_tile": ("after", "y = tl.cumsum(y, 0)"),
    "start_of_tile": ("after", "y += tl.load(SCALES + m * BM)"),
    "counter_as_address": ("before", "x *= tl.load(SCALES + {count})"),
    "lane_of_loop": ("before", "x += gate * tl.arange(0, BK)[None, :]"),
    "maximum_of_tile": ("before", "x -= tl.max(x, 1)[:, None]"),
    "scan_of_loop": ("before", "x = tl.cumsum(x, 1)"),
    "added_each_trip": ("inside", "acc += gate"),
    "decayed_each_trip": ("inside", "acc *= 1.0 - gate"),
    "squashed_each_trip": ("inside", "acc = tl.minimum(acc, 4.0 - 3.9 * gate)"),
    "only_last_trip": ("before", "acc = tl.zeros((BM, 16), tl.float32)"),
    "one_trip": ("end", "BK"),
    "two_trips": ("end", "tl.minimum(K, 2 * BK)"),
    "first_trip_skipped": ("start", "BK"),
    "tail_dropped": ("end", "K // BK * BK"),
    "last_trip_dropped": ("end", "K - BK"),
    "causal_by_tile": ("range", ("0", "tl.minimum(K, (m + 1) * BM)", "ks[None, :] < K")),
    "window_by_tile": ("range", ("tl.maximum(0, m - 1) * BM", *RANGES["causal"][1:])),
}


def source_of(grid, span, loop, load, reduction, impurity):
    slot, code = IMPURITIES.get(impurity, (None, None))
    start, end, mask = code if slot == "range" else RANGES[span]
    header, at, count = LOOPS[loop]
    trip = [
        f"ks = {at} + tl.arange(0, BK)",
        f"mask = {mask}",
        "x = tl.load(X + (b * M + rows[:, None]) * K + ks[None, :], (rows[:, None] < M) & (ks[None, :] < K), 0.0)",
        f"w = {LOADS[load].format(at=at)}",
        *([code.format(count=count)] if slot == "before" else []),
        *REDUCTIONS[reduction][0],
        *([code] if slot == "inside" else []),
    ]
    *around, place = GRIDS[grid][0]
    body = [
        place,
        "rows, cols = m * BM + tl.arange(0, BM), tl.arange(0, 16)",
        "acc = tl.zeros((BM, 16), tl.float32)",
        "top, total = tl.full((BM,), -9.0, tl.float32), tl.zeros((BM,), tl.float32)",
        header.format(start=f"({code if slot == 'start' else start})", end=code if slot == "end" else end),
        *(f"    {line}" for line in trip),
        f"y = {REDUCTIONS[reduction][1]}",
        *([code] if slot == "after" else []),
        "tl.store(Y + (b * M + rows[:, None]) * 16 + cols[None, :], y, mask=rows[:, None] < M)",
    ]
    head = "import triton\nimport triton.language as tl\n\n@triton.jit\n"
    head += "def kernel(X, W, Y, SCALES, PAGES, gate, M, K, BM: tl.constexpr, BK: tl.constexpr):\n"
    return head + "".join(f"    {line}\n" for line in [*around, *("    " * len(around) + line for line in body)])


def launch_of(kernel, grid, is_fixed, tiles, rng, *, is_idle):
    """An idle launch is the kind that hides a fault: its gate is zero and its scales are all alike."""
    m, k = rng.choice(SIZES), rng.choice(SIZES)
    scales = torch.ones(ROOM) if is_idle else torch.rand(ROOM) + 0.5
    tensors = torch.randn(2, m, k), torch.randn(ROOM, WIDTH), torch.zeros(2, m, WIDTH), scales
    arguments = *tensors, torch.randperm(ROOM // PAGE, dtype=torch.int32), 0.0 if is_idle else 0.5, m, k

    def follow(meta):
        return GRIDS[grid][1](triton.cdiv(m, meta["BM"]))

    return Call(kernel, arguments, {**tiles, "grid": follow(tiles) if is_fixed else follow})


def changed(call, change, retiling):
    new = descend(call, None, change)
    return replace(new, keywords={**new.keywords, "grid": retiling.grid(grid_of(call), bound_arguments(new))})


def output_of(call):
    arguments = [value.clone() if torch.is_tensor(value) else value for value in call.arguments]
    storages = [value.untyped_storage() for value in arguments if torch.is_tensor(value)]
    interpret(replace(call, arguments=tuple(arguments)), storages, 600)
    return arguments[2]


@dataclass
class Trial:
    description: str
    is_pure: bool
    launch: Callable
    seen: Call
    change: dict
    retiling: Retiling
    facts: Safety

    def is_accepted(self, cache):
        """A tile that the code shows to be pure is not tested here, so that a test cannot cover for the analysis."""
        if self.facts.kind != "doubtful":
            return self.facts.kind == "pure"
        changes = [self.change, *({name: self.change[name]} for name in self.facts.knobs)]
        return all(self._passes(change, cache) for change in changes)

    def _passes(self, change, cache):
        retiling = Retiling.of(functools.partial(descend, self.seen, None), change)
        experiment = Experiment(self.seen, changed(self.seen, change, retiling), retiling)
        return experiment.conclude(cache, f"{self.description} {change}").kind == "tested"

    def agreements(self):
        for unseen in (self.launch(is_idle=False) for _ in range(3)):
            with contextlib.suppress(GridError):  # the fix would not be applied to this launch
                actual = output_of(changed(unseen, self.change, self.retiling))
                yield torch.allclose(output_of(unseen), actual, rtol=1e-3, atol=1e-3)


def trials_of(number, seed, folder):
    rng = random.Random(f"{seed} {number}")
    loads = [name for name in LOADS if name != "descriptor" or hasattr(triton.language, "make_tensor_descriptor")]
    shape = [rng.choice(list(table)) for table in (GRIDS, RANGES, LOOPS, loads, REDUCTIONS)]
    impurity = list(IMPURITIES)[number // 2 % len(IMPURITIES)] if number % 2 else None
    path = folder / f"kernel_{number}.py"
    path.write_text(source_of(*shape, impurity))
    kernel, tiles = runpy.run_path(str(path))["kernel"], {name: rng.choice((32, 64)) for name in ("BM", "BK")}
    launch = functools.partial(launch_of, kernel, shape[0], rng.random() < 0.5, tiles, rng)
    seen = launch(is_idle=True)
    for names in (["BM"], ["BK"], ["BM", "BK"]):
        change = {name: rng.choice((16, tiles[name] // 2)) for name in names}
        retiling = Retiling.of(functools.partial(descend, seen, None), change)
        description = f"kernel {number}, {shape} with {impurity}: {tiles} -> {change}, seen at {seen.arguments[-2:]}"
        yield Trial(description, impurity is None, launch, seen, change, retiling, facts_of(retiling, seen))


def main(seed, count, folder):
    torch.manual_seed(seed)
    # All the code is read first, since the interpreter replaces the functions that a reading knows.
    trials = [trial for number in range(count) for trial in trials_of(number, seed, folder)]
    counts, wrong = collections.Counter(), []
    for trial in trials:
        is_accepted = trial.is_accepted(FootprintCache(folder, folder))
        counts[f"{'pure' if trial.is_pure else 'impure'} kernel, {'accepted' if is_accepted else 'refused'}"] += 1
        agreements = list(trial.agreements()) if is_accepted else []
        counts["unseen launches"] += len(agreements)
        wrong += [] if all(agreements) else [trial.description]
    print(json.dumps({"counts": counts, "wrong": wrong}, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]), int(sys.argv[2]), Path(scratch))
