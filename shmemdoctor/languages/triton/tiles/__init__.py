"""Decides from a kernel's source whether a constexpr is a pure tile, which only cuts up a range that is covered anyway.

The kernel is read with the tile as a symbol, and every value as a polynomial. The lanes of `arange(TILE)` may only be
used as `index * TILE + lane`, a position, which is the same whatever the tile. `retiling.py` is the way in.
"""
