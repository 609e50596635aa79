"""The swap space: an array in the module, of which each running block holds one slot.

A slot's lock counts the threads that may still use it. One thread takes a free slot for its whole block, and every
thread gives up its own share as it ends, so early returns need no barrier. The locks are all zero again after a launch.
The multiprocessor's number is only where the search begins, since a block can move when it is preempted.
"""

from dataclasses import dataclass

_LOCK_BYTES = 128  # a cache line for each
# No multiprocessor from sm_70 on holds more.
_MOST_BLOCKS = 32
_MOST_THREADS = 2048

# Releasing here and acquiring in `Slots.take` orders one block's accesses before the next one's, on any multiprocessor.
GIVE_BACK = "red.release.gpu.global.add.s32 [%swap_lock], -1;"
MAILBOX_BYTES = 16  # the shared memory through which a block's threads learn their slot


def resident_blocks(threads: int, shared: int, capacity: int) -> int:
    """An upper bound on the blocks that one multiprocessor runs at a time."""
    return max(1, min(_MOST_BLOCKS, _MOST_THREADS // threads, capacity // shared))


@dataclass(frozen=True)
class Slots:
    """The layout of the swap space."""

    multiprocessors: int
    blocks_each: int
    size: int

    @property
    def count(self) -> int:
        """How many blocks can run without waiting."""
        return self.multiprocessors * self.blocks_each

    @property
    def space(self) -> int:
        """The bytes of all slots and locks."""
        return self.count * (self.size + _LOCK_BYTES)

    def declarations(self) -> str:
        """The module's arrays, which the driver fills with zeros when it loads them."""
        return (
            f".global .align 128 .b8 __swap_locks[{self.count * _LOCK_BYTES}];\n"
            f".global .align 128 .b8 __swap_space[{self.count * self.size}];\n"
        )

    def take(self, base: str) -> str:
        """The kernel's first code. It sets %swap_slot, and %swap_thread to the thread's number in its block.

        The kernel's own code has not begun, so barrier 0 and the start of the shared array `base` are free.
        """
        return f"""
    .reg .b64 %swap_slot, %swap_lock;
    .reg .b32 %swap_thread;
    {{
    .reg .b32 %x, %y, %z, %width, %height, %depth, %threads, %index, %holders;
    .reg .pred %skip, %busy;
    mov.u32 %x, %tid.x;
    mov.u32 %y, %tid.y;
    mov.u32 %z, %tid.z;
    mov.u32 %width, %ntid.x;
    mov.u32 %height, %ntid.y;
    mov.u32 %depth, %ntid.z;
    mad.lo.u32 %swap_thread, %z, %height, %y;
    mad.lo.u32 %swap_thread, %swap_thread, %width, %x;
    setp.ne.u32 %skip, %swap_thread, 0;
    @%skip bra $swap_taken;
    mul.lo.u32 %threads, %width, %height;
    mul.lo.u32 %threads, %threads, %depth;
    mov.u32 %index, %smid;
    mul.lo.u32 %index, %index, {self.blocks_each};
$swap_seek:
    rem.u32 %index, %index, {self.count};
    mov.u64 %swap_lock, __swap_locks;
    mad.wide.u32 %swap_lock, %index, {_LOCK_BYTES}, %swap_lock;
    atom.acquire.gpu.global.cas.b32 %holders, [%swap_lock], 0, %threads;
    setp.ne.u32 %busy, %holders, 0;
    @%busy add.u32 %index, %index, 1;
    @%busy bra $swap_seek;
    st.shared.b32 [{base}], %index;
$swap_taken:
    bar.sync 0;
    ld.shared.b32 %index, [{base}];
    bar.sync 0;
    mov.u64 %swap_lock, __swap_locks;
    mad.wide.u32 %swap_lock, %index, {_LOCK_BYTES}, %swap_lock;
    mov.u64 %swap_slot, __swap_space;
    mad.wide.u32 %swap_slot, %index, {self.size}, %swap_slot;
    }}
"""
