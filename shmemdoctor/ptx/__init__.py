"""Swap: rewrite a kernel's PTX so that part of its shared memory lives in global memory.

An attention kernel needs 112 KiB, and the GPU allows 99::

    swapped = swap(ptx, 114688, 101376, multiprocessors=128, capacity=102400)
    swapped.shared   # 98304: launch swapped.ptx with this much, and with the same arguments
    swapped.swapped  # 16384

Its queries take 64 KiB throughout. In each turn of its loop, the keys take 32 KiB, and then the weights and the values
take 48. `swap` finds that out from the PTX alone, and moves a quarter of the queries:

1. `syntax` reads the PTX into instructions, and `bounds` bounds their registers.
2. `accesses` lists each use of shared memory, and refuses a use that it does not know.
3. `threads` works out the exact address of each use in each thread.
4. `stretches` cuts the code at its barriers, and `buffers` joins each load with the stores that it may read.
5. `ordering` moves each load down to the product that needs it.
6. `placement` packs the buffers anew, and puts those that do not fit in global memory. `moving` writes their code.
7. `changes` adds the code with which a block borrows its `slot` of global memory.

Steps 3 and 4 fail for a pipeline, or for an address that depends on data. Then `window` moves one range of addresses
instead, which needs only the bounds, and is slower. `modules` brings it the kernels of TileLang and CuTe DSL.
"""

from shmemdoctor.ptx.changes import Swapped
from shmemdoctor.ptx.modules import swap_kernels
from shmemdoctor.ptx.rewrite import swap, with_all_registers, with_late_loads
from shmemdoctor.ptx.syntax import UnswappableError

__all__ = ["Swapped", "UnswappableError", "swap", "swap_kernels", "with_all_registers", "with_late_loads"]
