"""Holds the errors that `explain` knows: how each is worded, what it means, and what to do about it by hand.

A new error line is one row of `WORDINGS`. If no topic has its cause yet, add one to `TOPICS` too. An overflow in a
library's own words needs no row, since `statements.py` reads it by its shape.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from shmemdoctor.model.dtypes import BF16
from shmemdoctor.model.finding import Kind


class Topic(NamedTuple):
    """Describes one cause of errors."""

    kind: Kind
    meaning: str
    by_hand: str = ""
    """This is the remedy. Only shared memory may go without, since its remedy depends on what made the kernel."""


@dataclass(frozen=True)
class Wording:
    """Describes one way in which an error is printed."""

    topic: str
    clues: str
    """Every match holds one of these words, once its hyphens and underscores are gone.

    A large log is read only near a clue, so a clue must be rare in other text.
    """
    pattern: str
    """This is matched against text in lower case with no white space, so its own spaces are only for the reader.

    NEED and LIMIT stand for the two figures, and SHARED for "shared memory". Bound every repeat, so that no input
    is slow.
    """

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        pattern = self.pattern.replace(" ", "").replace("SHARED", _SHARED)
        for name in ("NEED", "EXTRA", "LIMIT"):
            pattern = pattern.replace(name, f"(?P<{name.lower()}>{_NUMBER})(?P<{name.lower()}_unit>{_UNIT})")
        return re.compile(pattern)


_NUMBER = r"(?:0x[0-9a-f]{1,12}?(?=bytes|max|[^0-9a-f])|\d{1,3}(?:[,.'_]\d{3}){1,4}(?!\d)|\d{1,15})"
_UNIT = r"(?:ki?b|bytes|b)?"
_SHARED = r"shared[-_]?mem(?:ory)?"
_PAUSE = r"[^\w]{0,4}"
_FIGURES = rf"required {_PAUSE} NEED {_PAUSE} (?:but|vs\.?)? hardware limit (?:ation|s)? (?:is|of)? {_PAUSE} LIMIT"
_RESOURCE = r"out of resources? [:(]? (?:out of resource:)?"
_CUDA_ERROR = r"cuda error \W? (?:code)? \W{0,2}"
_DRIVER_ERROR = r"(?:cuda|hip) (?:\]|_|driver|launch)? _? (?:error|:)"
_INVALID = r"(?:invalid argument|invalid_?value)"

# An earlier row wins where two meet.
WORDINGS = (
    Wording("tensor_memory", "hardwarelimit", rf"tensor memory {_PAUSE} {_FIGURES}"),
    Wording("threads", "hardwarelimit", rf"threads {_PAUSE} {_FIGURES}"),
    Wording("triton", "hardwarelimit", rf"SHARED {_PAUSE} {_FIGURES}"),
    Wording("inductor", "hardwarelimit", rf"out of resource: (?P<kernel>\w{{1,400}}?) {_PAUSE} {_FIGURES}"),
    Wording("triton", "hardwarelimit", _FIGURES),
    # These four are the words of `run`.
    Wording("tensor_memory", "thegpuhas", r"needs NEED columns of tensor memory , and the gpu has LIMIT"),
    Wording("threads", "thegpuhas", r"needs NEED threads in a block , and the gpu has LIMIT"),
    Wording("launch_resources", "thegpuhas", r"needs \d{1,3} registers for each of \d{1,4} threads"),
    Wording("long_grid", "longonaxis", r"which is too long on axis [12]"),
    Wording("tensor_memory", "ofresource", r"outofresources \( NEED , LIMIT , ['\"] tensor memory"),
    Wording("triton", "ofresource", r"outofresources \( NEED , LIMIT , ['\"] SHARED"),
    Wording("triton", "ofresource", rf"{_RESOURCE} SHARED (?:{_PAUSE} required:? NEED)?"),
    Wording(
        "static",
        "shareddata",
        r"(?:function ['\"](?P<kernel>[^'\"]{1,9000})['\"])? "
        r"uses too much shared data \( NEED (?:\+ EXTRA system)? , LIMIT max",
    ),
    Wording("static", "shareddata", r"uses too much shared data"),
    Wording("lds", "localmemory", r"local memory \( NEED \) exceeds limit \( LIMIT \)"),
    Wording("lds", "localmemory", r"local memory limit exceeded \( NEED \)"),
    Wording(
        "opt_in",
        "sharedmem",
        r"SHARED .{0,40}? tried to configure (?P<kernel>\w{1,200}?) kernel for NEED .{0,40}? available is LIMIT",
    ),
    Wording("opt_in", "sharedmem", r"failed to set the allowed dynamic SHARED size to NEED"),
    Wording("opt_in", "sharedmem", rf"{_INVALID} .{{0,400}}? max dynamic shared memory size"),
    Wording("opt_in", "sharedmem", rf"max dynamic shared memory size .{{0,200}}? {_INVALID}"),
    Wording("inference_server", "sharedmem", r"failed to increase the SHARED pool size"),
    Wording(
        "inference_server",
        "sharedmem",
        r"(?:unable|failed) to (?:open|register|map|initialize) (?:cuda|system)? SHARED (?:region|key)",
    ),
    Wording("nccl", "ncclerror ncclwarn", r"nccl error | nccl warn .{0,120}? (?:shm|SHARED|no space left)"),
    Wording("host", "sharedmem", r"insufficient SHARED \(shm\)"),
    Wording("host", "/dev/shm", r"/dev/shm .{0,120}? no space left | no space left .{0,120}? /dev/shm"),
    Wording("host", "sharedmem", r"leaked SHARED objects | workers are out of SHARED"),
    Wording("host", "sharedmem", r"unable to (?:allocate|open) SHARED (?:\(shm\)|object)"),
    Wording(
        "registers",
        "insufficientregisters",
        r"insufficient registers \( LIMIT \) (?:.{0,700}? register target of NEED)?",
    ),
    # No thread can have more than 255, so that count is no cap which a setting could lift.
    Wording("register_ceiling", "registerallocation", r"register allocation failed with register count of \W? 255"),
    Wording("registers", "registerallocation", r"register allocation failed (?:with register count of \W? LIMIT)?"),
    Wording("launch_resources", "manyresources", r"too many resources requested for launch"),
    Wording("launch_resources", "ofresource", r"error_?launch_?out_?of_?resources"),
    Wording("launch_resources", "cudaerror", rf"{_CUDA_ERROR} 701 (?!\d)"),
    Wording("address_space", "addressspace", r"not supported on global/shared address space"),
    Wording("address_space", "addressspace", r"error_?invalid_?address_?space"),
    Wording("address_space", "cudaerror", rf"{_CUDA_ERROR} 717 (?!\d)"),
    Wording("cooperative_grid", "cooperativelaunch", r"too many blocks in cooperative launch"),
    Wording("cooperative_grid", "cooperativelaunch", r"cooperative_?launch_?too_?large"),
    Wording("cooperative_grid", "cudaerror", rf"{_CUDA_ERROR} 720 (?!\d)"),
    Wording("cluster", "misconfiguration clustersize", r"cluster misconfiguration | invalid_?cluster_?size"),
    Wording("global_scratch", "noallocator", r"no allocator was set"),
    Wording(
        "grid",
        "tritonerror",
        r"triton error \[ (?:cuda|hip) \] : (?:code: \d{1,3} , mess{1,2}age:)? invalid (?:configuration)? argument",
    ),
    Wording("configuration", "invalidconfig", r"invalid configuration argument | error_?invalid_?configuration"),
    Wording("old_assembler", "'gpuname'", r"value ' \w{4,12} ' is not defined for option 'gpu-name'"),
    Wording("old_assembler", "unsupported.version", r"unsupported \.version [\d.]{3,5} ; current version"),
    Wording("old_gpu", "requires.target", r"' requires \.target sm_\d"),
    Wording("old_gpu", "supportedon.target", r"' not supported on \.target"),
    Wording("compiler_crash", "ptxas", r"ptxas \W? (?:raised sig | failed with error code (?:-11|-6|139|32212\d{5}))"),
    Wording("assembler", "ptxas", r"ptxas \W? failed with error code -?\d"),
    Wording("assembler", "ptxas", r"'--gpu-name= .{0,900}? returned non-zero exit status"),
    Wording("assembler", "codegenerror", r"(?<!f['\"]) internal triton ptx codegen error"),
    Wording("compiler_crash", "passmanager", r"passmanager::run failed"),
    Wording("compiler_crash", "unreachable", r"unreachable executed"),
    Wording(
        "compiler_crash",
        "'failed",
        r"(?:mlir|llvm|triton) (?:::|/) (?:(?!thread:\[).){0,900}? : assertion .{1,600}? ' failed",
    ),
    Wording("compiler_crash", "crashbacktrace", r"include the crash backtrace"),
    Wording("compiler_crash", "passpipeline", r"failures have been detected while processing an mlir pass pipeline"),
    Wording("compiler_crash", "llvmerror", r"llvm error:"),
    Wording(
        "compiler_crash",
        "fatalpython",
        r"fatal python error: .{0,2000}? current thread .{0,60}? first\): file \"[^\"]{0,400}? "
        r"triton [/\\]{1,2} (?:compiler|backends [/\\]{1,2} \w{1,20} [/\\]{1,2} compiler)",
    ),
    Wording(
        "device_memory",
        "outofmemory",
        r"(?:(?:cuda|hip) (?:error:)? | \[(?:cuda|hip)\]: | resource_exhausted:) out of memory",
    ),
    Wording("device_memory", "outofmemory", r"(?:cuda|hip)_error_out_of_memory"),
    Wording("illegal_access", "illegal", r"illegal memory access | error_?illegal_?address"),
    Wording("illegal_access", "cudaerror", rf"{_CUDA_ERROR} 700 (?!\d)"),
    Wording("invalid_argument", "invalidarg invalidvalue", rf"{_DRIVER_ERROR} .{{0,50}}? {_INVALID}"),
    Wording("invalid_argument", "invalidarg", r"launchkernel \( .{0,300}? failed with error: invalid argument"),
)
REASONS = {
    "assembler": ("dtype", "old_assembler", "old_gpu", "registers", "register_ceiling", "static"),
    "compiler_crash": ("dtype",),
}
"""An error of a key's topic gives no reason. One of these, elsewhere in the log, is its reason."""

_SCRATCH_SPACE = "Shared memory is a small scratch space on the chip, not the GPU's main memory (VRAM)."
_TILES = f"{_SCRATCH_SPACE} A kernel's tile sizes, pipeline stages and data types decide how much it needs."
_MORE_SHM = "Give the container a larger /dev/shm: `docker run --shm-size=8g`, or an emptyDir in a pod's memory."
_SPLIT = "Split the batch into parts, or have the kernel count its long dimension along the grid's first axis."
_ILLEGAL = (
    "A kernel touched memory that is not its own, which is usually an indexing bug. The error shows up later, so a "
    "traceback may point elsewhere."
)
_INVALID_LAUNCH = (
    "The log does not show the cause. Too much shared memory is one, and a grid or a block that is too large is "
    "another."
)
_SERIALLY = "Run the job again with AMD_SERIALIZE_KERNEL=3, so that the traceback shows the launch."
TOPICS = {
    "triton": Topic("shared_memory", _TILES),
    "inductor": Topic("shared_memory", _TILES),
    "other": Topic("shared_memory", _TILES),
    "lds": Topic(
        "shared_memory",
        f"{_SCRATCH_SPACE} AMD calls it local memory or LDS, and the kernel declares more than the GPU has.",
        "Make the kernel's __shared__ arrays smaller. If the same source used to build, try the ROCm that built it.",
    ),
    "static": Topic(
        "shared_memory",
        f"{_SCRATCH_SPACE} Arrays of a fixed size are capped when the kernel is compiled, on NVIDIA GPUs at 48 KiB.",
        "Make the kernel's __shared__ arrays smaller, or allocate them dynamically, which allows more.",
    ),
    "opt_in": Topic(
        "shared_memory",
        f"{_SCRATCH_SPACE} The kernel did ask the driver for more than the default 48 KiB, and the driver refused.",
    ),
    "no_opt_in": Topic(
        "shared_memory",
        f"{_SCRATCH_SPACE} A kernel gets only 48 KiB unless it asks for more, though this GPU has room for it.",
        "Raise the kernel's MaxDynamicSharedMemorySize with cudaFuncSetAttribute before the launch.",
    ),
    "tensor_memory": Topic(
        "tensor_memory",
        "Tensor memory holds the accumulators of Blackwell's tensor cores. It has 512 columns, and the tile sizes "
        "decide how many a kernel needs.",
        "Give the kernel smaller tiles.",
    ),
    "threads": Topic(
        "threads",
        "The block has more threads than the GPU, or its registers, allow.",
        "Launch the kernel with fewer warps, or drop its maxnreg.",
    ),
    "registers": Topic(
        "registers",
        "A block's threads share one set of registers, so more warps leave fewer for each. The assembler cannot fit "
        "the kernel in those that are left.",
        "Launch the kernel with fewer warps, or raise its register cap (maxnreg) if it sets one.",
    ),
    "register_ceiling": Topic(
        "registers",
        "The assembler cannot fit the kernel in 255 registers, which is the most that a thread can have on any GPU.",
        "Give the kernel smaller tiles, so that each thread holds fewer values.",
    ),
    "launch_resources": Topic(
        "launch_resources",
        "This is CUDA error 701. The block's threads together need more registers than a multiprocessor has.",
        "Launch fewer threads a block, or give the kernel __launch_bounds__ and build it again.",
    ),
    "address_space": Topic(
        "address_space",
        "This is CUDA error 717. An instruction, often an atomic, met memory of a kind that it cannot work on.",
        "Look for an atomic on a thread's local variable, and use a plain addition there.",
    ),
    "grid": Topic(
        "unclear",
        "The driver refused the launch. Triton checks shared memory itself, so the usual cause is a grid with more "
        "than 65,535 blocks along its second or third axis.",
        _SPLIT,
    ),
    "grid_on_amd": Topic(
        "unclear",
        "The driver refused the launch. On AMD's GPUs the usual cause is a block of more than 1,024 threads, since a "
        "warp may have 64. A grid that is too long is another.",
        "Launch the kernel with num_warps of 16 or less. If it has no more, split the batch into parts.",
    ),
    "long_grid": Topic("grid", "A grid may have only 65,535 blocks along its second and its third axis.", _SPLIT),
    "configuration": Topic(
        "unclear",
        "The driver refused the launch's shape. The usual cause is a large batch, which makes a grid of more than "
        "65,535 blocks along its second or third axis. An empty grid and a block of over 1,024 threads are others.",
        "Split the batch into parts. If it is small, look for an empty tensor among the inputs.",
    ),
    "cooperative_grid": Topic(
        "cooperative_grid",
        "This is CUDA error 720. All the blocks of a cooperative grid must run at once, and the GPU does not hold "
        "so many.",
        "Launch fewer blocks and let each loop over the work, or make the launch an ordinary one.",
    ),
    "cluster": Topic(
        "cluster",
        "The launch asks for a cluster of more blocks than the GPU allows, which is 8, or 16 on some.",
        "Use clusters of at most 8 blocks (num_ctas in Triton).",
    ),
    "global_scratch": Topic(
        "global_scratch",
        "The kernel needs scratch memory in VRAM, usually for a tensor descriptor, and Triton gets that from the "
        "program.",
        "Call triton.set_allocator before the launch, in the thread that makes it.",
    ),
    "compiler_crash": Topic(
        "compiler_crash",
        "The compiler stopped on this kernel. Such a fault usually depends on its version, the GPU and the data types.",
        "Try another release of the compiler, and report the crash to its authors.",
    ),
    "dtype": Topic("compiler_crash", "The kernel cannot be built, because {}.", "Use another data type."),
    "assembler": Topic(
        "compiler_crash",
        "NVIDIA's assembler, ptxas, refused the kernel, and this log lacks its reason. The usual ones are bf16 on a "
        "GPU from before the RTX 30 series, and a ptxas that is older than the GPU.",
        'Look above the error in the console for lines that start with "ptxas", and explain a log that has them. '
        'The error\'s "Repro command", if it has one, prints them again.',
    ),
    "assembler_before_bf16": Topic(
        "compiler_crash",
        "NVIDIA's assembler, ptxas, refused the kernel, and this log lacks its reason. On this GPU that is usually "
        'bf16, which it lacks. Lines in the console that start with "ptxas" would confirm it.',
        f"If the model is in bf16, {BF16.advice}. If only one feature needs Triton, as SageAttention and "
        "torch.compile do, you can turn that off instead.",
    ),
    "old_assembler": Topic(
        "compiler_crash",
        "NVIDIA's assembler, ptxas, is older than the GPU or than the code that it was given. The kernel is not at "
        "fault.",
        "Upgrade torch and Triton, or the CUDA toolkit that the ptxas came from. To keep your Triton, set "
        "TRITON_PTXAS_PATH to the ptxas of a newer toolkit.",
    ),
    "old_gpu": Topic(
        "compiler_crash",
        "The kernel has an instruction that the architecture for which it was compiled lacks.",
        "Choose another backend in the library, or try another release of it or of its compiler. If you build it "
        "yourself, name your GPU's own architecture as the target.",
    ),
    "refused_launch": Topic(
        "unclear",
        "The driver refused the launch itself. The usual cause is more shared memory than the GPU has, and a grid or "
        "a block that is too large is another.",
        "Give the kernel smaller tiles or fewer stages.",
    ),
    "invalid_argument_on_amd": Topic("unclear", _INVALID_LAUNCH, _SERIALLY),
    "invalid_argument": Topic(
        "unclear",
        _INVALID_LAUNCH,
        "Run the job again with CUDA_LAUNCH_BLOCKING=1, so that the traceback shows the launch.",
    ),
    "illegal_access_on_amd": Topic("unclear", _ILLEGAL, _SERIALLY),
    "illegal_access": Topic(
        "unclear",
        _ILLEGAL,
        "Run the job again under compute-sanitizer, which names the kernel and the access.",
    ),
    "device_memory": Topic(
        "unrelated",
        "This is the GPU's main memory (VRAM), not shared memory.",
        "Use a smaller batch or model, or free the GPU of other processes.",
    ),
    "host": Topic("unrelated", "This is the host's shared memory (/dev/shm), not the GPU's.", _MORE_SHM),
    "nccl": Topic(
        "unrelated",
        "This is NCCL, the library between GPUs, which often lacks room in the host's /dev/shm. No kernel's limit "
        "is involved.",
        "Run the job again with NCCL_DEBUG=INFO to see the cause, which is often a full /dev/shm.",
    ),
    "inference_server": Topic(
        "unrelated",
        "This is Triton Inference Server and the host's /dev/shm, not the Triton compiler or a GPU's limit.",
        _MORE_SHM,
    ),
}
