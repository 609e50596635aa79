"""Prints which block sizes of each kernel are doubted, and which change its result. Run it with TRITON_INTERPRET=1."""

import gc
import inspect
import json
import os
import sys

import helion
import helion.language as hl
import torch
import triton.language as tl
from torch._inductor.runtime.triton_compat import libdevice

from shmemdoctor.languages.helion.tiles import doubts_about

N = 48  # no multiple of the larger block size
KERNELS = {}

os.environ["HELION_DISABLE_AUTOTUNER_HEURISTICS"] = "1"  # in 1.4 they ask for a GPU
for missing in ("erf", "exp", "exp2", "log", "rsqrt"):  # the interpreter has no libdevice
    setattr(libdevice, missing, lambda value, name=missing: getattr(tl, name)(value))
helion.runtime.get_num_sm = lambda *_, **__: 1  # a barrier needs a persistent grid


def kernel(*changing, unproven=()):
    """`changing` block sizes change the result. `unproven` ones do not here, but no rule shows that."""

    def register(function):
        KERNELS[function.__name__] = function, list(changing), sorted([*changing, *unproven])
        return function

    return register


def argument(name):
    if name == "offsets":
        return torch.tensor([0, 5, 5, N])
    if name == "lengths":
        return torch.arange(N)
    if name == "order":
        return torch.randperm(N)
    if name == "scale":
        return 0.25
    return torch.zeros(N, N) if name == "out" else torch.randn(N, N)


# Any tiling gives these the same result.


@kernel()
def product_with_epilogue(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(N):
            total = torch.addmm(total, x[rows, depth], y[depth, cols])
        out[rows, cols] = torch.nn.functional.gelu(total + y[0, cols][None, :]) + out[rows, cols]


@kernel()
def gated_products(x, y, out, scale):
    for rows, cols in hl.tile(out.size()):
        gate, up = hl.zeros([rows, cols]), hl.zeros([rows, cols])
        for depth in hl.tile(N):
            gate += (x[rows, depth] @ y[depth, cols]) * scale
            up = hl.dot(x[rows, depth].half(), y[cols, depth].T.half(), acc=up)
        out[rows, cols] = torch.nn.functional.silu(gate) * up


@kernel()
def batched_product(x, y, out):
    a, b, c = x.view(3, 16, N), y.view(3, N, 16), out.view(3, 16, N)
    for batch, rows, cols in hl.tile([3, 16, 16]):
        total = hl.zeros([batch, rows, cols])
        for depth in hl.tile(N):
            total = torch.baddbmm(total, a[batch, rows, depth], b[batch, depth, cols])
        c[batch, rows, cols] = total


@kernel()
def split_product(x, y, out):
    for rows, cols, part in hl.tile([N, N, N], block_size=[None, None, 32]):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(part.begin, part.end):
            total = torch.addmm(total, x[rows, depth], y[depth, cols])
        if part.begin == 0:
            total = total + y[rows, cols]
        hl.atomic_add(out, [rows, cols], total)


@kernel()
def grouped_product(x, y, offsets, out):
    for group in hl.grid(3):
        start = offsets[group]
        count = offsets[group + 1] - start
        if count != 0:
            for rows, cols in hl.tile([count, N]):
                total = hl.zeros([rows, cols])
                for depth in hl.tile(N):
                    total = torch.addmm(total, x[start + rows.index, depth], y[depth, cols])
                out[start + rows.index, cols] = total


@kernel()
def product_of_nested_loops(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(N - 2):
            for tap in range(3):
                total = hl.dot(x[rows, depth.index + tap], y[depth, cols], acc=total)
        out[rows, cols] = total


@kernel()
def causal_attention(x, y, out, scale):
    for rows in hl.tile(N):
        top, weight, total = hl.full([rows], float("-inf")), hl.full([rows], 1.0), hl.zeros([rows, 16])
        for cols in hl.tile(N):
            scores = hl.dot(x[rows, :], y[cols, :].T)
            scores = torch.where(rows.index[:, None] >= cols.index[None, :], scores, float("-inf"))
            new = torch.maximum(top, scores.amax(-1) * scale)
            shares, decay = torch.exp2(scores * scale - new[:, None]), torch.exp2(top - new)
            weight = weight * decay + shares.sum(-1)
            total = hl.dot(shares, y[cols, hl.arange(16)], acc=total * decay[:, None])
            top = new
        out[rows, hl.arange(16)] = total / weight[:, None]


@kernel()
def online_softmax(x, out):
    height = hl.register_block_size(N)
    width = hl.register_block_size(N)
    for rows in hl.tile(N, block_size=height):
        top, weight = hl.full([rows, 1], float("-inf")), hl.zeros([rows, 1])
        for cols in hl.tile(N, block_size=width):
            new = torch.maximum(top, x[rows, cols].amax(1, keepdim=True))
            weight = weight * torch.exp(top - new) + torch.exp(x[rows, cols] - new).sum(1, keepdim=True)
            top = new
        for cols in hl.tile(N, block_size=width):
            out[rows, cols] = torch.exp(x[rows, cols] - top) / weight


@kernel()
def norms(x, y, out):
    for rows in hl.tile(N):
        row = x[rows, :]
        variance, mean = torch.var_mean(row, dim=-1, keepdim=True, correction=0)
        out[rows, :] = (row - mean) * torch.rsqrt(variance + 1e-5)
        y[rows, :] = row * torch.rsqrt((row * row).mean(-1, keepdim=True) + 1e-5)


@kernel()
def norm_in_two_passes(x):
    for rows in hl.tile(N):
        squares = hl.zeros([rows])
        for cols in hl.tile(N):
            squares += x[rows, cols].pow(2).sum(1) / N
        for cols in hl.tile(N):
            x[rows, cols] = x[rows, cols] * torch.rsqrt(squares)[:, None]


@kernel()
def cross_entropy(x, order, out):
    flat = x.view(-1)
    for rows in hl.tile(N):
        losses = -hl.load(flat, [rows.index * N + order[rows]]) + x[rows, :].exp().sum(-1).log()
        hl.atomic_add(out, [0, 0], losses.sum())


@kernel()
def work_along_whole_rows(x, y, out):
    for rows in hl.tile(N):
        out[rows, :] = torch.cumsum(torch.softmax(x[rows, :], 1), 1)
        y[rows, 0] = x[rows, :].amax(1)


@kernel()
def dropout(x, out):
    for cols in hl.tile(N):
        out[0, cols] = torch.where(hl.rand([cols], seed=7) > 0.5, x[0, cols], 0.0)


@kernel()
def scattered_rows(x, order, out):
    for rows, cols in hl.tile(x.size()):
        out[order[rows], cols] = x[rows, cols]


@kernel()
def flat_indices(x, y, out):
    source, sums, target = x.view(-1), y.view(-1), out.view(-1)
    for rows, cols in hl.tile(x.size()):
        places = rows.index[:, None] * N + cols.index[None, :]
        target[places] = source[places] + 1
        hl.atomic_add(sums, [places], source[places] + 1)


@kernel()
def stencil_after_a_barrier(x, y, out):
    for rows, cols in hl.tile(x.size()):
        y[rows, cols] = x[rows, cols] * 2
    hl.barrier()
    for rows, cols in hl.tile([N, N - 1]):
        out[rows, cols] = y[rows, cols] + y[rows, cols.index + 1]


@kernel()
def two_top_level_loops(x, y, out):
    for rows in hl.tile(N):
        for step in hl.static_range(2):
            out[rows, step] = x[rows, step]
    for rows, cols in hl.tile(y.size()):
        y[rows, cols] *= 2


@kernel()
def recurrence_in_fixed_chunks(x, y, out):
    for cols in hl.tile(N):
        state = hl.zeros([cols])
        for chunk in hl.tile(N, block_size=16):
            out[chunk.id, cols] = state
            state = state * 0.5 + x[chunk, cols].sum(0)


# These carry a value from trip to trip in a way that counts the trips.


@kernel(2)
def clamped_between_trips(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(N):
            total = torch.addmm(total.clamp(-4, 4), x[rows, depth], y[depth, cols])
        out[rows, cols] = total


@kernel(2)
def scaled_between_trips(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(N):
            total = hl.dot(x[rows, depth], y[depth, cols], acc=total) * 0.5
        out[rows, cols] = total


@kernel(2)
def bias_in_each_trip(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(N):
            total += x[rows, depth] @ y[depth, cols] + y[rows, cols]
        out[rows, cols] = total


@kernel(2)
def last_product_wins(x, y, out):
    for rows, cols in hl.tile(out.size()):
        total = hl.zeros([rows, cols])
        for depth in hl.tile(32):
            total = torch.addmm(y[rows, cols], x[rows, depth], y[depth, cols])
        out[rows, cols] = total


@kernel(1)
def rounded_between_trips(x, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows], dtype=torch.int32)
        for cols in hl.tile(N):
            total += x[rows, cols].sum(1).to(torch.int32)
        out[rows, 0] = total.float()


@kernel(1)
def floored_between_trips(x, y, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for cols in hl.tile(N):
            total = torch.maximum(total + x[rows, cols].sum(1), y[rows, 0])
        out[rows, 0] = total


@kernel(1)
def count_of_trips(x, out):
    for rows in hl.tile(N):
        total, count = hl.zeros([rows]), hl.zeros([rows])
        for cols in hl.tile(N):
            total += x[rows, cols].sum(1)
            count += 1e-12
        out[rows, 0] = total / count


@kernel(1)
def sign_flipped_in_each_trip(x, out):
    for rows in hl.tile(N):
        total = x[rows, 0]
        for _ in hl.tile(N):
            total = -total
        out[rows, 0] = total


@kernel(1)
def squares_of_sums(x, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for cols in hl.tile(N):
            part = x[rows, cols].sum(1)
            total += part * part
        out[rows, 0] = total


@kernel(1)
def largest_of_signed_maxima(x, y, out):
    for rows in hl.tile(N):
        top = hl.full([rows], float("-inf"))
        for cols in hl.tile(N):
            top = torch.maximum(top, x[rows, cols].amax(1) * y[rows, 0])
        out[rows, 0] = top


@kernel(1)
def softmax_never_rescaled(x, out):
    for rows in hl.tile(N):
        top, weight = hl.full([rows], float("-inf")), hl.zeros([rows])
        for cols in hl.tile(N):
            top = torch.maximum(top, x[rows, cols].amax(1))
            weight += torch.exp(x[rows, cols] - top[:, None]).sum(1)
        out[rows, 0] = weight


@kernel(1)
def state_fed_back(x, out):
    for rows in hl.tile(N):
        state = hl.zeros([rows])
        for cols in hl.tile(N):
            state += (x[rows, cols] - state[:, None] * 0.01).sum(1)
        out[rows, 0] = state


@kernel(1)
def stopped_when_large(x, out):
    for row in hl.tile(N):
        total = hl.zeros([row])
        for cols in hl.tile(N):
            total = total + torch.where(total[:, None] < 1, x[row, cols], 0.0).sum(1)
        out[row, 0] = total


@kernel(1)
def decay_in_a_branch(x, out, scale):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for cols in hl.tile(N):
            if scale > 0:
                total = total * scale
            total += x[rows, cols].sum(1)
        out[rows, 0] = total


@kernel(1)
def decay_in_an_outer_loop(x, y, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for outer in hl.tile(N):
            total = total * 0.5
            for inner in hl.tile(N):
                total += (x[rows, outer].sum(1)[:, None] * y[rows, inner]).sum(1)
        out[rows, 0] = total


# These show where a tile ends.


@kernel(1)
def sum_stored_with_each_element(x, out):
    for rows, cols in hl.tile(x.size()):
        out[rows, cols] = x[rows, cols] + x[rows, cols].sum(1)[:, None]


@kernel(1)
def running_sum_stored(x, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for cols in hl.tile(N):
            total += x[rows, cols].sum(1)
            out[rows, cols] = x[rows, cols] / total[:, None]


@kernel(0)
def best_of_each_tile(x, out):
    for cols in hl.tile(N):
        out[0, cols] = x[0, cols] + x[0, cols].argmax(0)


def _add(left, right):
    return left + right


@kernel(1)
def scan_of_each_tile(x, out):
    for rows, cols in hl.tile(x.size()):
        out[rows, cols] = hl.associative_scan(_add, x[rows, cols], 1)


@kernel(1)
def reduction_of_each_tile(x, out):
    for rows, cols in hl.tile(x.size()):
        out[rows, cols] = x[rows, cols] - hl.reduce(_add, x[rows, cols], 1, keep_dims=True)


@kernel(0)
def block_diagonal(x, out):
    for rows in hl.tile(N):
        out[rows, rows] = hl.dot(x[rows, :], x[rows, :].T)


@kernel(0)
def reshaped_across_rows(x, out):
    for rows in hl.tile(N):
        part = x[rows, hl.arange(16)]
        out[hl.arange(16), rows] = part.reshape(16, part.size(0))


@kernel(0)
def place_within_a_tile(x, out):
    for rows in hl.tile(N):
        out[rows, 0] = x[rows, 0] + hl.arange(rows.block_size)


@kernel(0)
def loop_over_a_tiles_size(x, out):
    for rows in hl.tile(N):
        total = x[rows, 0]
        for cols in hl.tile(total.size(0), block_size=16):
            total += x[rows, cols].sum(1)
        out[rows, 0] = total


@kernel(0)
def loop_to_the_tiles_longest(x, lengths, out):
    for rows in hl.tile(N):
        total = hl.zeros([rows])
        for cols in hl.tile(lengths[rows].amax()):
            total += x[rows, cols].sum(1)
        out[rows, 0] = total


@kernel(unproven=[0])
def jagged_sum(x, lengths, out):
    for rows in hl.tile(N):
        total, counts = hl.zeros([rows]), lengths[rows]
        for cols in hl.jagged_tile(counts):
            total = total + x[rows, cols].sum(1)
        out[rows, 0] = total


@kernel(0, 1)
def jagged_decay(x, lengths, out):
    for rows in hl.tile(N):
        total, counts = hl.zeros([rows]), lengths[rows]
        for cols in hl.jagged_tile(counts):
            total = total * 0.5 + x[rows, cols].sum(1)
        out[rows, 0] = total


@kernel(0)
def tiles_counted_by_the_host(x, out):
    height = hl.register_block_size(N)
    count = (N + height - 1) // height
    for rows in hl.tile(N, block_size=height):
        out[rows, 0] = x[rows, 0]
    out[0, 1] = count


# These pass values from tile to tile through memory.


@kernel(1)
def stencil_in_place(x):
    for rows in hl.tile(N):
        for cols in hl.tile(1, N):
            x[rows, cols] = x[rows, cols] + x[rows, cols.index - 1]


@kernel(1, unproven=[0])
def stencil_through_a_view(x):
    shifted = x[:, 1:]
    for rows in hl.tile(N):
        for cols in hl.tile(N - 1):
            shifted[rows, cols] = x[rows, cols] * 2


@kernel(1, unproven=[0])
def transposed_in_place(x):
    for rows, cols in hl.tile(x.size()):
        x[rows, cols] = x[cols, rows].T


@kernel(1)
def trips_counted_in_memory(x, y, out):
    for rows in hl.tile(N):
        for cols in hl.tile(N):
            out[rows, cols] = x[rows, cols]
            y[rows, 0] += 1


@kernel(1)
def overlapping_stores(x, y, out):
    for rows in hl.tile(N):
        for cols in hl.tile(N - 1):
            out[rows, cols] = x[rows, cols]
            out[rows, cols.index + 1] = y[rows, cols]


@kernel(1)
def store_that_overlaps_itself(x, out):
    for rows in hl.tile(N):
        for cols in hl.tile(N - 1):
            for shift in range(2):
                out[rows, cols.index + shift] = x[rows, cols]


@kernel(0)
def update_of_repeated_rows(x, lengths, out):
    for rows in hl.tile(N):
        target = lengths[rows] % 4
        out[target, 0] = out[target, 0] + x[target, 0]


@kernel(1)
def tiles_counted_atomically(x, out):
    for rows, cols in hl.tile(x.size()):
        hl.atomic_add(out, [rows, 0], x[rows, cols].sum(1) + 1)


@kernel(1, unproven=[0])
def atomic_result_used(x, y, out):
    for rows, cols in hl.tile(x.size()):
        before = hl.atomic_add(y, [rows, 0], x[rows, cols].sum(1))
        out[rows, cols] = x[rows, cols] + before[:, None]


def arguments_of(function):
    torch.manual_seed(0)
    return tuple(map(argument, inspect.signature(function).parameters))


def tensors_after(bound, function, sizes):
    arguments = arguments_of(function)
    grid = "persistent_blocked" if "barrier" in function.__name__ else "flat"
    bound.compile_config(helion.Config(block_sizes=sizes, pid_type=grid))(*arguments)
    return torch.cat([one.flatten().float() for one in arguments if torch.is_tensor(one)])


def changing_sizes(bound, function, suspects):
    """Compiling is slow, so only the suspects are doubled, or else all sizes at once."""
    places = range(len(bound.config_spec.block_sizes))
    first = tensors_after(bound, function, [16 for _ in places])
    changing = []
    for group in [[place] for place in suspects] or [places]:
        other = tensors_after(bound, function, [32 if place in group else 16 for place in places])
        changing += [] if torch.allclose(first, other, rtol=1e-3, atol=1e-3) else list(group)
    return changing


if __name__ == "__main__":
    gc.disable()  # collecting among the many objects of torch only takes time here
    found = {}
    for name in sys.argv[1:] or KERNELS:
        function, changing, doubted = KERNELS[name]
        bound = helion.kernel(function).bind(arguments_of(function))
        doubts = doubts_about(bound)
        found[name] = {
            "reasons": list(doubts.values()),
            "doubted": [list(doubts), [f"block_sizes[{place}]" for place in doubted]],
            "changing": [changing_sizes(bound, function, changing), changing],
        }
    print(json.dumps(found))
