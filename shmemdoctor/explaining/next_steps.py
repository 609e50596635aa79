"""Says what to do about a failure. The first step is the one to take, and each offers only what the tool can do.

Holds why each kind of error happens, and what it means that a program went on after one.

Turns a log into findings: each failure once, with its GPU, its case and its remedy.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from shmemdoctor.devices import architectures, common_devices, find_device
from shmemdoctor.explaining.evidence import ARGUMENTS, Background, Demangler, option_for, template_numbers
from shmemdoctor.explaining.failures import Failure, case_of, failure_of
from shmemdoctor.explaining.sightings import Sighting, sightings
from shmemdoctor.explaining.stream import chunks, passages
from shmemdoctor.explaining.tracebacks import EXCEPTION
from shmemdoctor.known_cases.registry import Case
from shmemdoctor.model.device import WITHOUT_OPT_IN
from shmemdoctor.model.finding import Explanation, Finding, Step
from shmemdoctor.model.footprint import HEALABLE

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


_MORE_SHM = "Give the container a larger /dev/shm, as with `docker run --shm-size=8g`."
_BY_HAND = {
    "static": "Make the kernel's __shared__ arrays smaller, or allocate them dynamically, which allows more.",
    "lds": "Make the kernel's __shared__ arrays smaller. If the same source used to build, try the ROCm that built it.",
    "no_opt_in": "Raise the kernel's MaxDynamicSharedMemorySize with cudaFuncSetAttribute before the launch.",
    "threads": "Launch the kernel with fewer warps, or drop its maxnreg.",
    "tensor_memory": "Give the kernel smaller tiles.",
    "registers": "Launch the kernel with fewer warps, or raise its register cap (maxnreg) if it sets one.",
    "register_ceiling": "Give the kernel smaller tiles, so that each thread holds fewer values.",
    "launch_resources": "Launch fewer threads a block, or give the kernel __launch_bounds__ and build it again.",
    "address_space": "Look for an atomic on a thread's local variable, and use a plain addition there.",
    "grid": "If the grid is that large, count that dimension along its first axis, or split the input into parts.",
    "cooperative_grid": "Launch fewer blocks and let each loop over the work, or make the launch an ordinary one.",
    "cluster": "Use clusters of at most 8 blocks (num_ctas in Triton).",
    "global_scratch": "Call triton.set_allocator before the launch, in the thread that makes it.",
    "compiler_crash": "Try another release of the compiler, and report the crash to its authors.",
    "invalid_argument": "Run the job again with CUDA_LAUNCH_BLOCKING=1, so that the traceback shows the launch.",
    "illegal_access": "Run the job again under compute-sanitizer, which names the kernel and the access.",
    "device_memory": "Use a smaller batch or model, or free the GPU of other processes.",
    "nccl": "Run the job again with NCCL_DEBUG=INFO to see the cause, which is often a full /dev/shm.",
    "host": _MORE_SHM,
    "inference_server": _MORE_SHM,
}
_SMALLER = {
    "triton": "Lower num_stages where the kernel is launched or in its autotune configs.",
    "inductor": "Leave that part uncompiled with torch.compiler.disable, or try another release of torch.",
    "helion": "Lower num_stages or block_sizes in the kernel's helion.Config.",
    "tilelang": "Give the kernel fewer stages in T.Pipelined, or fewer or smaller T.alloc_shared buffers. "
    "In a library, try a smaller head or chunk size; otherwise it takes a change by its authors, or a larger GPU.",
    "cute": "Give the kernel a smaller tile or fewer stages. In a library, try a smaller head size or another backend.",
    "jax": "Give the Pallas kernel smaller blocks or fewer stages. If XLA made the kernel, try "
    "XLA_FLAGS=--xla_gpu_enable_triton_gemm=false.",
}
_SMALLER_IN_A_LIBRARY = "Use a smaller tile or head size if the library has such a setting, or else another backend."
_FLEX = 'Pass smaller tiles to flex_attention, as in kernel_options={"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1}.'
_FLEX_BACKWARD = (
    'Pass smaller tiles to flex_attention, as in kernel_options={"BLOCK_M1": 32, "BLOCK_N1": 32, "BLOCK_M2": 32, '
    '"BLOCK_N2": 32, "bwd_num_stages": 1}.'
)
_OWN_ADVICE = re.compile(
    r"(?:\b(?:try|consider|please) (?:to )?|(?<=[.;,] ))"
    r"(?:lower|reduc|decreas|us(?:e|ing) (?:a )?smaller)\w* [^.;(]{1,80}",
    re.IGNORECASE,
)
_MEASURED = ("triton", "inductor", "helion", "tilelang", "cute")
_SEARCHED = (*HEALABLE, "threads", "registers")
_WIDEST_ELEMENT = 16


class Remedy:
    def __init__(self, failure: Failure, suspects: Sequence[str]) -> None:
        """`suspects` are the architectures that have the limit which the error gives."""
        self._failure, self._scene = failure, failure.seen.scene
        self._kind, self._origin = failure.seen.said.kind, failure.origin
        named = [gpu.device for gpu in failure.gpus if gpu.device]
        # Each device takes a run of its own, so one that has this limit stands for the others.
        guess = [*(device for device in common_devices() if device.arch in suspects), *map(find_device, suspects)][:1]
        self._devices = ["--device", ",".join(map(option_for, named or guess))] if named or guess else []
        self._is_guess = bool(guess and not named)
        self._is_notebook = any(frame.is_notebooks for frame in self._scene.frames)
        self._is_windows = any(re.match(r"[A-Za-z]:[\\/]", frame.path) for frame in self._scene.frames)
        self._where = " (on Linux or in WSL)" if self._is_windows else ""
        self._job = failure.job.words if failure.job and not self._is_windows else ("YOUR_COMMAND",)

    def steps(self) -> tuple[Step, ...]:
        outcome = self._failure.seen.outcome
        if outcome == "fatal":
            return tuple(self._steps())
        # Healing leaves an error to the code that catches it, unless it is told the kernel's name.
        if outcome == "fell_back" and self._origin == "triton" and self._kind in HEALABLE:
            return Step(SURVIVALS[outcome]), self._insisting_step()
        return (Step(SURVIVALS[outcome]),)

    def command(self) -> str | None:
        """Returns the command that examines the failure with no GPU, where there is one."""
        commands = (command for step in self.steps() for command in step.commands)
        return next((command for command in commands if not command.startswith("shmemdoctor run")), None)

    def _steps(self) -> Iterator[Step]:
        is_measured = self._origin in _MEASURED and not (self._failure.is_amd and self._origin == "tilelang")
        if self._kind == "compiler_crash" and self._origin in ("triton", "inductor", "helion"):
            yield from self._after_a_crash()
        elif is_measured and self._kind in _SEARCHED:
            yield from self._for_a_measured_kernel()
        else:
            yield from map(Step, self._by_hand())
            if is_measured and self._failure.topic != "illegal_access":
                yield self._check_step("To find the launch and its cause, with no GPU needed")
            elif self._origin == "cuda" and self._failure.topic in ("static", "launch_resources"):
                file = "YOUR_KERNELS.cu" if self._failure.topic == "static" else "THE_LIBRARY.so"
                inspect = shlex.join(["shmemdoctor", "inspect", *self._devices, file])
                yield Step(
                    "To see what each kernel uses and how large a block it allows, name its file here:", (inspect,)
                )

    def _after_a_crash(self) -> Iterator[Step]:
        text = "Try another Triton, newer or older, or other data types such as fp32. This downloads the newest"
        yield self._check_step(f"{text} and tells whether it compiles the kernel", "--confirm", "--triton", "latest")
        # A compiler that aborts takes the process with it, and leaves nothing to heal.
        if EXCEPTION.match(self._scene.message) and not self._failure.healing_failed:
            yield self._healing_step()
        else:
            yield self._fixes_step("To stay on this Triton, look for a setting that avoids the crash")

    def _for_a_measured_kernel(self) -> Iterator[Step]:
        by_hand = [Step(text) for text in self._by_hand()]
        if self._origin == "cute":
            yield from by_hand
            yield self._check_step("To measure each kernel after a change, with no GPU needed")
        elif self._origin == "helion" and "/autotuner/" in self._paths():  # its reference config is not healed
            yield from by_hand
            yield self._check_step("To see which configs fit, with no GPU needed")
        elif self._failure.healing_failed:
            yield self._check_step("It could not be healed, for the reason in the log. Look for an edit that fits")
        elif self._kind not in HEALABLE:
            yield from by_hand
            yield self._check_step("To find values that fit, with no GPU needed")
        else:
            if self._is_windows or (self._origin == "inductor" and "flex" in self._inductors_kernel()):
                yield from (*by_hand, self._healing_step())
            elif self._origin == "triton" and self._kind == "shared_memory":
                yield self._healing_step()  # `check` has the exact edit, so a guess would only be in the way
            else:
                yield from (self._healing_step(), *by_hand)
            yield self._check_step("To see the edit that fixes each failing launch, with no GPU needed")

    def _by_hand(self) -> Iterator[str]:
        topic, kernel = self._failure.topic, self._inductors_kernel()
        if self._kind != "shared_memory" or topic == "no_opt_in":
            is_leak = topic == "host" and "leaked" in self._scene.message
            yield (
                "Look for an earlier error, since a process that died leaves this behind."
                if is_leak
                else _BY_HAND[topic]
            )
        elif self._origin == "inductor" and ("flex" in kernel or re.match(r"triton_tem_(?!.*(?:mm|conv))", kernel)):
            flex = _FLEX_BACKWARD if self._failure.seen.caller.direction == "backward" else _FLEX
            flex += " These values are an example, and were not compiled."
            yield flex if "flex" in kernel else f"{flex} A kernel with this name is usually flex attention's."
        elif self._origin == "inductor" and kernel.startswith("triton_per_"):
            yield (
                'Torch made this reduction, so it has no tile of yours. Give torch.compile options={"triton.'
                'persistent_reductions": False}, split it with torch._dynamo.graph_break(), or try another torch.'
            )
        elif self._origin in _SMALLER:
            yield _SMALLER[self._origin]
        else:
            if advice := _OWN_ADVICE.search(self._scene.message):
                yield f'Do as the error says: "{advice[0].strip()}".'
                return
            yield from self._by_template()
            yield _BY_HAND.get(topic, _SMALLER_IN_A_LIBRARY)

    def _by_template(self) -> Iterator[str]:
        """A kernel that is compiled for each input has the input's size among its template arguments."""
        said = self._failure.seen.said
        for number in filter(None, template_numbers(self._failure.signature or "")):
            each, rest = divmod(said.required or 0, number)
            if said.available and not rest and 0 < each <= _WIDEST_ELEMENT:
                yield (
                    f"Lower the size that is {number} in this kernel's template arguments to {said.available // each} "
                    f"or less: the need is exactly {each} bytes for each. "
                    "If it counts rows or tokens, use a smaller batch."
                )
                return

    def _healing_step(self) -> Step:
        has_swap = not (self._origin == "tilelang" or self._failure.is_amd or self._kind != "shared_memory")
        how = "rebuilds the kernel to fit" if has_swap else "tries fewer stages"
        what = f'When the launch fails, it {how}, prints "healed" with the change, and goes on'
        if self._is_notebook:
            return Step(f"Run `import shmemdoctor; shmemdoctor.heal()` in the notebook's first cell. {what}.")
        text = f"Run the job again under shmemdoctor, on the same GPU{self._where}. {what}.{self._gaps()}"
        return Step(text, (shlex.join(["shmemdoctor", "run", "--", *self._job]),))

    def _check_step(self, purpose: str, *options: str) -> Step:
        program = ["YOUR_NOTEBOOK.ipynb"] if self._is_notebook else ["--", *self._job]
        ending = ". Change --device if yours is another:" if self._is_guess else ":"
        return Step(
            f"{purpose}{self._where}{ending}",
            (shlex.join(["shmemdoctor", "check", *self._devices, *options, *program]),),
        )

    def _insisting_step(self) -> Step:
        kernel, text = self._failure.kernel or "THE_KERNEL", "To use this kernel after all, have it healed"
        if self._is_notebook:
            return Step(f"{text}: run `import shmemdoctor; shmemdoctor.heal(always={kernel!r})` in the first cell.")
        command = shlex.join(["shmemdoctor", "run", "--always", kernel, "--", *self._job])
        return Step(f"{text}{self._where}:", (command,))

    def _fixes_step(self, purpose: str) -> Step:
        if self._is_notebook:
            return self._check_step(purpose)
        check = self._check_step(f"{purpose}, then run the job with it", "--retile", "--write-fixes", "fixes.toml")
        run = shlex.join(["shmemdoctor", "run", "--fixes", "fixes.toml", "--", *self._job])
        return Step(check.text, (*check.commands, run))

    def _gaps(self) -> str:
        job = self._failure.job
        if job is None or job.is_whole or ARGUMENTS in job.words or self._is_windows:
            return ""
        return " Add your usual launcher and arguments." if self._scene.own[0].speaker else " Add your usual arguments."

    def _inductors_kernel(self) -> str:
        is_in_flex = re.search(r"flex_(?:attention|decoding)", self._paths())
        kernel = self._failure.kernel or ""
        return "flex" if is_in_flex and not re.match(r"triton_(?:per|red|poi)_", kernel) else kernel

    def _paths(self) -> str:
        return " ".join(f"{frame.posix} {' '.join(frame.code[:1])}" for frame in self._scene.frames)


_MAX_FINDINGS = 200


class _Key(NamedTuple):
    kind: str
    fatal: bool
    topic: str | None
    required: int | None
    available: int | None
    kernel: str | None


def explain_stream(file: IO[bytes], name: str, cases: Sequence[Case], demangle: Demangler = str) -> Explanation:
    background = Background()
    stream = background.watching(chunks(file, name))
    counted, omitted = _count(found for passage in passages(stream) for found in sightings(passage))
    findings = [_finding(failure_of(found, background, demangle), count, cases) for found, count in counted]
    findings.sort(key=lambda finding: (not finding.fatal, finding.kind == "unrelated", finding.kind == "unclear"))
    matched = tuple(case.note for case in cases if any(finding.case == case.name for finding in findings))
    return Explanation(tuple(findings), matched, omitted)


def _count(found: Iterable[Sighting]) -> tuple[list[tuple[Sighting, int]], int]:
    seen: dict[_Key, tuple[Sighting, int]] = {}
    omitted = 0
    for one in found:
        said = one.said
        topic = said.topic if said.required is None else None
        key = _Key(said.kind, one.fatal, topic, said.required, said.available, one.caller.kernel)
        # Skipped candidates come by the hundred, and must not crowd out the error that ends the log.
        if key not in seen and len(seen) >= _MAX_FINDINGS * (1 + one.fatal):
            omitted += 1
            continue
        first, count = seen.get(key, (one, 0))
        seen[key] = (first if first.scene.frames or not one.scene.frames else one), count + 1
    # An error that is raised again, cut short, or logged without its traceback is the same failure.
    for key in list(seen):
        if twin := next((other for other in seen if _says_less(key, other, seen[other][0].said.topic)), None):
            seen[twin] = seen[twin][0], seen[twin][1] + seen.pop(key)[1]
    return list(seen.values()), omitted


def _says_less(key: _Key, other: _Key, others_topic: str) -> bool:
    if key == other or (key.kind, key.fatal) != (other.kind, other.fatal) or key.topic not in (None, others_topic):
        return False
    facts = (key.required, other.required), (key.available, other.available), (key.kernel, other.kernel)
    return all(own in (None, theirs) for own, theirs in facts)


def _finding(failure: Failure, count: int, cases: Sequence[Case]) -> Finding:
    seen, said, caller = failure.seen, failure.seen.said, failure.seen.caller
    limits = _limits(failure)
    suspects = tuple(arch for arch, limit in limits.items() if limit == said.available)
    remedy = Remedy(failure, suspects)
    steps, case = remedy.steps(), case_of(failure, cases)
    return Finding(
        kind=said.kind,
        required=said.required,
        available=said.available,
        kernel=failure.kernel,
        fatal=seen.fatal,
        architectures=suspects,
        case=case.name if case else None,
        count=count,
        library=caller.library,
        site=caller.site,
        direction=caller.direction,
        config=seen.config,
        room=tuple(arch for arch, limit in limits.items() if said.required and limit >= said.required),
        message=seen.scene.excerpt,
        meaning=MEANINGS[failure.topic],
        advice=steps[0].text,
        command=remedy.command(),
        device=failure.gpus[0].name if len(failure.gpus) == 1 else None,
        origin=failure.origin,
        steps=steps,
    )


def _limits(failure: Failure) -> dict[str, int]:
    """Returns each architecture's limit on the resource, where that says something about the GPU."""
    said = failure.seen.said
    field = {"shared_memory": "shared_memory", "tensor_memory": "tensor_memory_columns"}.get(said.kind)
    if field is None or (failure.topic in ("static", "no_opt_in") and said.available == WITHOUT_OPT_IN):
        return {}
    return {device.arch: getattr(device, field) for device in architectures() if device.is_amd or not failure.is_amd}
