"""A Gluon kernel whose twelve warps pass registers to each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def first_half(x, y):
    at = gl.arange(0, 256, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(y + at, gl.load(x + at) + 1)


@gluon.jit
def second_half(x, y):
    at = 256 + gl.arange(0, 256, gl.BlockedLayout([1], [32], [8], [0]))
    gl.store(y + at, gl.load(x + at) + 1)


@gluon.jit
def halves(x, y):
    gl.warp_specialize([(first_half, (x, y)), (second_half, (x, y))], [8], [128])
