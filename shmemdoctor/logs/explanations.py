"""Holds why each kind of error happens, and what it means that a program went on after one."""

_SHARED = "Shared memory is a small scratch space on the chip, not the GPU's main memory (VRAM)."
_TILES = f"{_SHARED} A kernel's tile sizes, pipeline stages and data types decide how much it needs."
FUTILE = "Freeing VRAM or raising Docker's --shm-size cannot help."
SURVIVALS = {
    "skipped": "Nothing is needed. The autotuner tried a candidate that does not fit, and went on without it.",
    "fell_back": "Nothing is needed. The log says that the program went on another way, which may be slower.",
    "healed": "Nothing is needed. shmemdoctor rebuilt the kernel to fit, and the program went on.",
    "went_on": "Nothing is needed. The log shows that the program went on after it.",
}

MEANINGS = {
    **dict.fromkeys(("triton", "inductor", "other"), _TILES),
    "lds": f"{_SHARED} AMD calls it local memory or LDS, and the kernel declares more than the GPU has.",
    "static": f"{_SHARED} Arrays of a fixed size are capped when the kernel is compiled, on NVIDIA GPUs at 48 KiB.",
    "opt_in": f"{_SHARED} The kernel did ask the driver for more than the default 48 KiB, and the driver refused.",
    "no_opt_in": f"{_SHARED} A kernel gets only 48 KiB unless it asks for more, though this GPU has room for it.",
    "tensor_memory": "Tensor memory holds the accumulators of Blackwell's tensor cores. It has 512 columns, and the tile sizes decide how many a kernel needs.",
    "threads": "The block has more threads than the GPU, or its registers, allow.",
    "registers": "A block's threads share one set of registers, so more warps leave fewer for each. The assembler cannot fit the kernel in those that are left.",
    "register_ceiling": "The assembler cannot fit the kernel in 255 registers, which is the most that a thread can have on any GPU.",
    "launch_resources": "This is CUDA error 701. The block's threads together need more registers than a multiprocessor has.",
    "address_space": "This is CUDA error 717. An instruction, often an atomic, met memory of a kind that it cannot work on.",
    "grid": "The driver refused the launch. Triton checks shared memory itself, so the usual cause is a grid with more than 65,535 blocks along its second or third axis.",
    "cooperative_grid": "This is CUDA error 720. All the blocks of a cooperative grid must run at once, and the GPU does not hold so many.",
    "cluster": "The launch asks for a cluster of more blocks than the GPU allows, which is 8, or 16 on some.",
    "global_scratch": "The kernel needs scratch memory in VRAM, usually for a tensor descriptor, and Triton gets that from the program.",
    "compiler_crash": "The compiler stopped on this kernel. Such a fault usually depends on its version, the GPU and the data types.",
    "invalid_argument": "The log does not show the cause. Too much shared memory is one, and a grid or a block that is too large is another.",
    "illegal_access": "A kernel touched memory that is not its own, which is usually an indexing bug. The error shows up later, so a traceback may point elsewhere.",
    "device_memory": "This is the GPU's main memory (VRAM), not shared memory.",
    "host": "This is the host's shared memory (/dev/shm), not the GPU's.",
    "nccl": "This is NCCL, the library between GPUs, which often lacks room in the host's /dev/shm. No kernel's limit is involved.",
    "inference_server": "This is Triton Inference Server and the host's /dev/shm, not the Triton compiler or a GPU's limit.",
}
