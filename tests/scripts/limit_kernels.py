"""Kernels that pass a limit other than shared memory's."""

import triton
import triton.language as tl


@triton.jit(noinline=not triton.__version__.startswith("3.2"))  # which crashes at such a call
def number_of_block():
    return (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def note_ids(out):
    """LLVM would work out the last three as if the ids and the counts had 16 bits."""
    y, z, row = tl.program_id(1), tl.program_id(2), out + 8 * number_of_block()
    tl.store(row, tl.program_id(0))
    tl.store(row + 1, y)
    tl.store(row + 2, z)
    tl.store(row + 3, tl.num_programs(1))
    tl.store(row + 4, tl.num_programs(2))
    tl.store(row + 5, y % 7 + z % 11)
    tl.store(row + 6, (y >> 16) + (z >> 16))
    tl.store(row + 7, (tl.num_programs(1) > 66000).to(tl.int32))


def ids_of(x, y, z, grid):
    """Returns what `note_ids` stores for a block."""
    return [x, y, z, grid[1], grid[2], y % 7 + z % 11, (y >> 16) + (z >> 16), int(grid[1] > 66000)]


@triton.jit
def softmax(x, y, COLUMNS: tl.constexpr):
    offsets = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + offsets)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + offsets, weights / tl.sum(weights))


@triton.jit
def accumulate(a, b, c, K, M: tl.constexpr, N: tl.constexpr):
    """On a B200, each 128 rows of the total take N columns of tensor memory."""
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 16)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, K, 16):
        total += tl.dot(
            tl.load(a + rows * K + start + inner[None, :]), tl.load(b + (start + inner[:, None]) * N + columns)
        )
    tl.store(c + rows * N + columns, total.to(tl.float16))


@triton.jit
def persistent(a, b, c, K, M: tl.constexpr, N: tl.constexpr):
    """A pipeline runs across its tiles, and so keeps two totals in tensor memory."""
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 16)
    for tile in tl.range(K, flatten=True):
        total = tl.zeros((M, N), tl.float32)
        for start in range(0, K, 16):
            left = tl.load(a + (tile * M + rows) * K + start + inner[None, :])
            total += tl.dot(left, tl.load(b + (start + inner[:, None]) * N + columns))
        tl.store(c + (tile * M + rows) * N + columns, total.to(tl.float16))


@triton.jit
def widen(x, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at).to(tl.float32))


@triton.jit
def doubled_by_hand(x, y):
    """Recent Tritons emulate bf16 on a T4, but not in the author's own PTX."""
    at = tl.arange(0, 128)
    for _ in range(2):
        values = tl.load(x + at)
        tl.store(
            y + at, tl.inline_asm_elementwise("fma.rn.bf16 $0, $1, $1, $1;", "=h,h", [values], tl.bfloat16, True, 1)
        )
