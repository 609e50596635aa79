"""Says what to do about a failure. The first step is the one to take, and each offers only what the tool can do."""

import re
import shlex
from collections.abc import Iterator, Sequence

from shmemdoctor.devices import common_devices, find_device
from shmemdoctor.logs.evidence.gpus import option_for
from shmemdoctor.logs.evidence.jobs import ARGUMENTS
from shmemdoctor.logs.evidence.symbols import template_numbers
from shmemdoctor.logs.explanations import SURVIVALS
from shmemdoctor.logs.failures import Failure
from shmemdoctor.logs.frames import EXCEPTION
from shmemdoctor.model.finding import Step
from shmemdoctor.model.heal import HEALABLE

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
