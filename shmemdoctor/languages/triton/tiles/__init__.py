"""Decides from a kernel's source whether a constexpr is a pure tile, which only cuts up a range that is covered anyway.

Can this kernel have 16 for either constexpr, in the place of 64, and give the same result? ::

    @triton.jit
    def row_sums(x, y, n, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        columns = tl.arange(0, COLUMNS)
        values = tl.load(x + rows[:, None] * stride + columns[None, :], rows[:, None] < n)
        tl.store(y + rows, tl.sum(values, 1), rows < n)

The source is read once for each constexpr, with that one as the symbol TILE and the other at its real value. Every
value becomes a polynomial. In it, `lane` stands for `arange(TILE)`, and an opaque atom such as `range64` for anything
that is no sum or product:

                         with ROWS as TILE                    with COLUMNS as TILE
    rows                 program * TILE + lane                program * 64 + range64
    columns              range64                              lane
    the load's address   x + position * stride + range64      x + (program * 64 + range64) * stride + lane

The rule is that a lane may only be used as `index * TILE + lane`, where the index comes from the grid or from a loop.
That sum is a *position*: as the index goes on, it takes the values 0, 1, 2, ... whatever the tile. Wherever a value is
used, each such sum is replaced by its position, and then neither TILE nor a lane may be left.

ROWS passes: "ROWS only cuts up the grid". With n = 200 the author's 4 programs become 13, which reach the same rows.

COLUMNS leaves a lane in the address, and 16 would sum a quarter of each row: "COLUMNS must cover a whole row, since
neither the grid nor a loop follows it". Such a finding is an *objection*. A *doubt* is code that is right only if
the data or the host keeps to some condition, such as two loops between which work moves with the tile.

The steps, and their modules:

1. `retiling` is the way in. It starts a reading for each constexpr that changes, and words the outcome.
2. `walker` runs the source on the polynomials of `algebra`. `operations` gives operators and Triton's functions their
   meaning. `loops` finds what a loop carries, and `merging` checks that this combines its tiles as if they were one.
3. `reading` applies the rule to each value that is used, and keeps the loops, masks and writes that were met.
4. `ranges` then checks that these cover the same range for either tile, and `memory` that no tile loads what another
   stores. `supposing` tells what a trip does where its masks are false.
5. `grids` works out the new grid, for each launch anew.
6. `surroundings` looks beyond the kernel: at heuristics, the host and sibling kernels, and at what knows the warps.
"""
