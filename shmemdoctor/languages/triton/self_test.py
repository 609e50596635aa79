"""`shmemdoctor env` checks this script, to see what works here."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def store_one(pointer: "tl.tensor"):  # type: ignore[no-untyped-def]  # Triton 2.1 cannot read `-> None`
    tl.store(pointer, 1.0)


if __name__ == "__main__":
    store_one[(1,)](torch.empty(1, device="cuda"))
    torch.cuda.synchronize()
