"""Describes a GPU, as far as a kernel's launch depends on it."""

from dataclasses import dataclass
from typing import Literal

Vendor = Literal["nvidia", "amd"]
WITHOUT_OPT_IN = 49152
"""Every NVIDIA GPU gives a block this much, so it is the limit of no particular one."""
MAX_THREADS_PER_BLOCK = 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)
HIP_BLOCKS_ON_OTHER_AXES = 65536  # hipModuleLaunchKernel checks this, though other ways to launch do not
_PORTABLE_CLUSTER = 8


@dataclass(frozen=True)
class Device:
    """Sizes are bytes. A limit that is None is not known for this architecture."""

    name: str
    arch: str
    """It is written as `sm_89` or `gfx942`."""
    shared_memory: int
    """This is the most that one block may use, in whichever mode gives most."""
    warp_size: int = 32
    tensor_memory_columns: int = 0
    shared_per_multiprocessor: int | None = None
    reserved_per_block: int = 0
    registers_per_multiprocessor: int | None = None
    threads_per_multiprocessor: int | None = None
    blocks_per_multiprocessor: int | None = None
    oversized_shared: int = 0
    """So much of `shared_memory` takes the oversized mode, and not only the opt-in."""
    static_shared: int = WITHOUT_OPT_IN
    static_shared_specific_target: int | None = None
    """This replaces `static_shared` in code for a target such as `sm_90a`."""
    cluster_blocks: int = _PORTABLE_CLUSTER

    # What the virtual GPU tells a script that asks. Only a cooperative grid is judged by one, the multiprocessors.
    driver_name: str = ""
    multiprocessors: int = 1
    memory: int = 0

    # One multiprocessor does this much in a cycle. Only estimates of speed use these, and 0 is "none" or "not known".
    tensor_flops: int = 0
    vector_flops: int = 0
    memory_bytes_per_cycle: int = 0

    local_index: int | None = None
    """A GPU of this machine has this number among those that are visible."""

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def vendor(self) -> Vendor:
        return "amd" if self.is_amd else "nvidia"

    @property
    def kind(self) -> tuple[str, int]:
        """Is shared by the GPUs that neither a fixes file nor a patch tells apart."""
        return self.arch, self.shared_memory

    @property
    def opt_in_shared(self) -> int:
        return self.shared_memory - self.oversized_shared

    @property
    def capability(self) -> tuple[int, int]:
        """Returns what `torch.cuda.get_device_capability` returns; ROCm derives it from the gfx number."""
        if self.is_amd:
            return int(self.arch[3:-2]), int(self.arch[-2], 16)
        return divmod(int(self.arch.removeprefix("sm_")), 10)

    def entry_in(self, visible: str | None) -> str:
        """Returns the value of CUDA_VISIBLE_DEVICES that leaves only this local GPU, given the present value."""
        index = self.local_index or 0
        return visible.split(",")[index] if visible else str(index)

    @property
    def label(self) -> str:
        return self.name if self.name == self.arch else f"{self.name} ({self.arch})"
