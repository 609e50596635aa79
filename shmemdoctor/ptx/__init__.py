"""Swap: rewrite a kernel's PTX so that one window of its shared memory lives in global memory.

A kernel needs 96 KiB, and the GPU allows 64::

    swapped = swap(ptx, 98304, 65536, multiprocessors=40, capacity=65536)
    swapped.shared   # 65536: launch swapped.ptx with this much, and with the same arguments
    swapped.swapped  # 32768

The kernel goes on computing the addresses of all 96 KiB, counted from 0, and each access translates its own. `base` is
where the real shared memory starts. If the window is from 16 to 48 KiB, then `ld.shared.b32 %r2, [%r1]` becomes, by
what is known of %r1:

    below 16 KiB    ld.shared.b32 %r2, [base + %r1]
    in the window   ld.global.b32 %r2, [slot + %r1 - 16 KiB]
    from 48 KiB on  ld.shared.b32 %r2, [base + %r1 - 32 KiB]
    not known       a test at run time, and then one of these

`swap` takes these steps:

1. `syntax` reads the PTX into instructions.
2. `bounds` works out the values that a register such as %r1 can have, in any thread.
3. `accesses` lists each use of shared memory with the bytes that it can touch, and refuses a use that it does not know.
4. It then chooses the window. That avoids the bytes that the hardware needs in shared memory, as for a barrier.
5. `rewrite` writes the new accesses, and the code with which a block borrows its `slot` of global memory.
"""

from shmemdoctor.ptx.rewrite import Swapped, swap
from shmemdoctor.ptx.syntax import UnswappableError

__all__ = ["Swapped", "UnswappableError", "swap"]
