"""A Gluon kernel whose own buffer is 128 KiB."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def staged(x, out):
    stored: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    loaded: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    buffer = gl.allocate_shared_memory(gl.float32, [32768], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffer.store(gl.load(x + gl.arange(0, 32768, stored)))
    gl.store(out + gl.arange(0, 32768, loaded), buffer.load(loaded))
