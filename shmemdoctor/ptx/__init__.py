"""Swap: rewrite a kernel's PTX so that one window of its shared memory lives in global memory.

A kernel needs 96 KiB, and the GPU allows 64::

    swapped = swap(ptx, 98304, 65536, multiprocessors=40, capacity=65536)
    swapped.shared   # 65536: launch swapped.ptx with this much, and with the same arguments
    swapped.swapped  # 32768

The kernel goes on computing the addresses of all 96 KiB, counted from 0, and each access translates its own. If the
window is from 16 to 48 KiB, then `ld.shared.b32 %r2, [%r1]` becomes, by what is known of %r1:

    below 16 KiB    ld.shared.b32 %r2, [base + %r1]
    in the window   ld.global.b32 %r2, [slot + %r1 - 16 KiB]
    from 48 KiB on  ld.shared.b32 %r2, [base + %r1 - 32 KiB]
    not known       a test at run time, and then one of these

`syntax` reads the PTX. `flow` bounds its registers with the arithmetic of `values`. `accesses` lists the uses of shared
memory, helped by `descriptors`. `window` chooses what moves, `translation` writes the new accesses, `slots` lends each
block its global memory, and `rewrite` joins these steps.
"""

from shmemdoctor.ptx.rewrite import Swapped, swap
from shmemdoctor.ptx.syntax import UnswappableError

__all__ = ["Swapped", "UnswappableError", "swap"]
