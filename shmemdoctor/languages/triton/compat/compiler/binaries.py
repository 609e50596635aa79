"""Reads the figures of a kernel that was compiled to the end."""

import re
import subprocess
import tempfile
from typing import Any

from shmemdoctor.cuda.tools import tools
from shmemdoctor.errors import UnsupportedSystemError
from shmemdoctor.model import Footprint

_TENSOR_INSTRUCTION = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)")


def footprint_of(kernel: Any, warp_size: int) -> Footprint:
    metadata = kernel.metadata
    assembly = kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]
    registers, spills = _amd_usage(assembly) if "amdgcn" in kernel.asm else nvidia_usage(kernel.asm["cubin"])
    return Footprint(
        shared=metadata.shared,
        tensor_memory=getattr(metadata, "tmem_size", None),
        threads=metadata.num_warps * warp_size,
        measured="binary",
        registers=registers,
        spills=spills,
        scratch=getattr(metadata, "global_scratch_size", None),
        uses_tensor_cores=bool(_TENSOR_INSTRUCTION.search(assembly)),
    )


def nvidia_usage(cubin: bytes) -> tuple[int | None, int | None]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            listing = subprocess.run(
                [tools("cuobjdump")[0], "-res-usage", file.name], capture_output=True, text=True
            ).stdout
        except (OSError, UnsupportedSystemError):
            return None, None
    return _largest(r"\bREG:(\d+)", listing), _largest(r"\bSTACK:(\d+)", listing)


def _amd_usage(assembly: str) -> tuple[int | None, int | None]:
    return _largest(r"\.vgpr_count:\s*(\d+)", assembly), _largest(r"\.private_segment_fixed_size:\s*(\d+)", assembly)


def _largest(pattern: str, text: str) -> int | None:
    return max(map(int, re.findall(pattern, text)), default=None)
