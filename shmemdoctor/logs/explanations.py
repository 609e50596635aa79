"""Holds what each kind of error means, and what to do next."""

_SHARED = (
    "Shared memory is a small scratch space on each of the GPU's multiprocessors, not its VRAM. "
    "The compiler fixes a kernel's need from its tile sizes, pipeline stages and data types."
)
FUTILE = "A smaller batch, freeing VRAM, more GPUs and Docker's --shm-size cannot help."
SKIPPED = "Harmless: the autotuner tried this candidate, and went on without it."

MEANINGS = {
    **dict.fromkeys(("triton", "inductor", "other", "lds"), _SHARED),
    "static": f"{_SHARED} Arrays of a fixed size are capped when the kernel is compiled, on NVIDIA GPUs at 48 KiB.",
    "opt_in": f"{_SHARED} Beyond 48 KiB a kernel must ask for it, and the driver refused.",
    "tensor_memory": "Tensor memory holds the accumulators of Blackwell's tensor cores: 512 columns, which the tile sizes decide.",
    "threads": "The block has more threads than the GPU, or its registers, allow.",
    "registers": "The assembler cannot fit the kernel in the registers that a thread may have.",
    "launch_resources": "CUDA error 701: the block's threads times the kernel's registers are more than a multiprocessor has.",
    "address_space": "CUDA error 717: an instruction, often an atomic, met memory of a kind that it cannot work on.",
    "grid": "The driver refused the launch. Triton checks shared memory itself, so the usual cause is a grid with more than 65,535 blocks along its second or third axis.",
    "cooperative_grid": "CUDA error 720: all the blocks of a cooperative grid must run at once, and the GPU does not hold so many.",
    "cluster": "The launch asks for a cluster of more blocks than the GPU allows: 8, or 16 on some.",
    "global_scratch": "The kernel needs scratch memory in VRAM, usually for a tensor descriptor, and Triton gets that from the program.",
    "compiler_crash": "The compiler crashed. That is a bug in it, and one such config ends a whole autotune.",
    "invalid_argument": "Too much shared memory is one cause of this error; a grid or a block that is too large is another.",
    "illegal_access": "A kernel touched memory that is not its own. That is usually an indexing bug, and rarely a full device heap.",
    "device_memory": "This is the GPU's main memory (VRAM), not shared memory: here a smaller batch does help.",
    "host": "This is the host's shared memory (/dev/shm), not the GPU's: give the container more with --shm-size.",
    "nccl": "This is NCCL, the library between GPUs, which often lacks room in the host's /dev/shm. No kernel's limit is involved.",
    "inference_server": "This is Triton Inference Server and the host's /dev/shm, not the Triton compiler or a GPU's limit.",
}
NEXT_STEPS = {
    "static": "Make the shared arrays smaller, or allocate them dynamically and opt in to the GPU's larger limit.",
    "lds": "Make the shared arrays, which AMD calls local memory, smaller.",
    "opt_in": "Use smaller tiles or fewer stages in that library.",
    "other": "Use smaller tiles or fewer stages in that library, or a build of it for this GPU.",
    "threads": "Use fewer warps, or drop maxnreg.",
    "registers": "Use smaller tiles or fewer warps, or raise maxnreg.",
    "launch_resources": "Launch fewer threads a block, or compile with launch bounds.",
    "address_space": "Look for an atomic on a thread's local variable, and use a plain addition there.",
    "grid": "If it is the grid, count that dimension along the grid's first axis, or split the input over several launches.",
    "cooperative_grid": "Launch fewer blocks and let each loop over the work, or make the launch an ordinary one.",
    "cluster": "Use a num_ctas of at most 8.",
    "global_scratch": "Call triton.set_allocator before the launch, in the thread that makes it.",
    "compiler_crash": "Find the config that crashes, and whether another Triton does.",
    "invalid_argument": "To find out, rerun with CUDA_LAUNCH_BLOCKING=1 to see the kernel, and check its need.",
    "illegal_access": "To find out, rerun with CUDA_LAUNCH_BLOCKING=1 under compute-sanitizer.",
}
CHECKABLE = (
    "triton",
    "inductor",
    "tensor_memory",
    "threads",
    "registers",
    "compiler_crash",
    "invalid_argument",
    "grid",
    "cooperative_grid",
    "cluster",
    "global_scratch",
)
