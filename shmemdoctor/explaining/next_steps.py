"""Chooses what to do about a failure."""

import re
import shlex
from collections.abc import Iterator, Sequence

from shmemdoctor.devices import common_devices, find_device
from shmemdoctor.explaining.failures import Failure
from shmemdoctor.explaining.gpus import option_for
from shmemdoctor.explaining.jobs import ARGUMENTS
from shmemdoctor.explaining.known_errors import TOPICS
from shmemdoctor.explaining.tracebacks import EXCEPTION
from shmemdoctor.model.finding import Step
from shmemdoctor.model.footprint import HEALABLE

_SURVIVALS = {
    "skipped": "Nothing is needed. The autotuner tried a candidate that does not fit, and went on without it.",
    "fell_back": "Nothing is needed. The log says that the program went on another way, which may be slower.",
    "healed": "Nothing is needed. shmemdoctor rebuilt the kernel to fit, and the program went on.",
    "went_on": "Nothing is needed. The log shows that the program went on after it.",
}
_SMALLER_IN_JAX = (
    "Give the Pallas kernel smaller blocks or fewer stages. If XLA made the kernel, try "
    "XLA_FLAGS=--xla_gpu_enable_triton_gemm=false."
)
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
_SEARCHED = (*HEALABLE, "threads", "registers")
_TEMPLATE_NUMBER = re.compile(r"[<,] ?(?:\([\w ]+\))?(\d{1,9})[ul]{0,3}(?=[,>])")
_WIDEST_ELEMENT = 16


class NextSteps:
    """Chooses the steps for one failure, best first, from what its language declares that the tool can do."""

    def __init__(self, failure: Failure, suspects: Sequence[str]) -> None:
        """`suspects` are the architectures that have the limit which the error gives."""
        self._failure, self._seen = failure, failure.seen
        named = failure.devices
        # Each device takes a run of its own, so one that has this limit stands for the others.
        guess = [*(device for device in common_devices() if device.arch in suspects), *map(find_device, suspects)][:1]
        self._devices = ["--device", ",".join(map(option_for, named or guess))] if named or guess else []
        self._is_guess = bool(guess and not named)
        self._is_notebook = any(frame.is_notebooks for frame in self._seen.frames)
        self._is_windows = any(re.match(r"[A-Za-z]:[\\/]", frame.path) for frame in self._seen.frames)
        self._where = " (on Linux or in WSL)" if self._is_windows else ""
        self._job = failure.job.words if failure.job and not self._is_windows else ("YOUR_COMMAND",)

    def steps(self) -> Iterator[Step]:
        failure, kind, outcome = self._failure, self._seen.said.kind, self._seen.outcome
        is_measured = failure.vendor in failure.abilities.measured_on
        if outcome != "fatal":
            yield Step(_SURVIVALS[outcome])
            # Healing leaves an error to the code that catches it, unless it is told the kernel's name.
            if outcome == "fell_back" and failure.origin == "triton" and kind in HEALABLE:
                yield self._insisting_step()
        elif kind == "compiler_crash" and failure.abilities.compiles_with_triton:
            yield from self._after_a_crash()
        elif is_measured and kind in _SEARCHED:
            yield from self._for_a_measured_kernel()
        else:
            yield from map(Step, self._by_hand())
            if is_measured and failure.topic != "illegal_access":
                yield self._check_step("To find the launch and its cause, with no GPU needed")
            elif failure.origin == "cuda" and failure.topic in ("static", "launch_resources"):
                file = "YOUR_KERNELS.cu" if failure.topic == "static" else "THE_LIBRARY.so"
                text = "To see what each kernel uses and how large a block it allows, name its file here:"
                yield Step(text, (shlex.join(["shmemdoctor", "inspect", *self._devices, file]),))

    def _after_a_crash(self) -> Iterator[Step]:
        text = "Try another Triton, newer or older, or other data types such as fp32. This downloads the newest"
        yield self._check_step(f"{text} and tells whether it compiles the kernel", "--confirm", "--triton", "latest")
        # A compiler that aborts takes the process with it, and leaves nothing to heal.
        if EXCEPTION.match(self._seen.message) and not self._failure.background.healing_failed:
            yield self._healing_step()
        else:
            yield self._fixes_step("To stay on this Triton, look for a setting that avoids the crash")

    def _for_a_measured_kernel(self) -> Iterator[Step]:
        failure, kind = self._failure, self._seen.said.kind
        by_hand = [Step(text) for text in self._by_hand()]
        if not failure.abilities.searches_edits:
            yield from by_hand
            yield self._check_step("To measure each kernel after a change, with no GPU needed")
        elif failure.origin == "helion" and "/autotuner/" in self._paths():  # its reference config is not healed
            yield from by_hand
            yield self._check_step("To see which configs fit, with no GPU needed")
        elif failure.background.healing_failed:
            yield self._check_step("It could not be healed, for the reason in the log. Look for an edit that fits")
        elif kind not in HEALABLE or not failure.abilities.is_healed_on(failure.vendor):
            yield from by_hand
            yield self._check_step("To find values that fit, with no GPU needed")
        else:
            if self._is_windows or (failure.origin == "inductor" and "flex" in self._inductors_kernel()):
                yield from (*by_hand, self._healing_step())
            elif failure.origin == "triton" and kind == "shared_memory":
                yield self._healing_step()  # `check` has the exact edit, so a guess would only be in the way
            else:
                yield from (self._healing_step(), *by_hand)
            yield self._check_step("To see the edit that fixes each failing launch, with no GPU needed")

    def _by_hand(self) -> Iterator[str]:
        topic, origin, kernel = self._failure.topic, self._failure.origin, self._inductors_kernel()
        own_advice = _OWN_ADVICE.search(self._seen.message)
        if topic == "host" and "leaked" in self._seen.message:
            yield "Look for an earlier error, since a process that died leaves this behind."
        elif self._seen.said.kind != "shared_memory" or topic == "no_opt_in":
            yield TOPICS[topic].by_hand
        elif origin == "inductor" and ("flex" in kernel or re.match(r"triton_tem_(?!.*(?:mm|conv))", kernel)):
            flex = _FLEX_BACKWARD if self._seen.caller.direction == "backward" else _FLEX
            flex += " These values are an example, and were not compiled."
            yield flex if "flex" in kernel else f"{flex} A kernel with this name is usually flex attention's."
        elif origin == "inductor" and kernel.startswith("triton_per_"):
            yield (
                'Torch made this reduction, so it has no tile of yours. Give torch.compile options={"triton.'
                'persistent_reductions": False}, split it with torch._dynamo.graph_break(), or try another torch.'
            )
        elif self._failure.abilities.by_hand:
            yield self._failure.abilities.by_hand
        elif origin == "jax":
            yield _SMALLER_IN_JAX
        elif own_advice:
            yield f'Do as the error says: "{own_advice[0].strip()}".'
        else:
            yield from self._by_template()
            yield TOPICS[topic].by_hand or _SMALLER_IN_A_LIBRARY

    def _by_template(self) -> Iterator[str]:
        """A kernel that is compiled for each input has the input's size among its template arguments."""
        said = self._seen.said
        for number in filter(None, map(int, _TEMPLATE_NUMBER.findall(self._failure.signature or ""))):
            each, rest = divmod(said.required or 0, number)
            if said.available and not rest and 0 < each <= _WIDEST_ELEMENT:
                yield (
                    f"Lower the size that is {number} in this kernel's template arguments to {said.available // each} "
                    f"or less: the need is exactly {each} bytes for each. "
                    "If it counts rows or tokens, use a smaller batch."
                )
                return

    def _healing_step(self) -> Step:
        has_swap = self._seen.said.kind == "shared_memory" and self._failure.vendor in self._failure.abilities.swap_on
        how = "rebuilds the kernel to fit" if has_swap else "tries fewer stages"
        what = f'When the launch fails, it {how}, prints "healed" with the change, and goes on'
        if self._is_notebook:
            return Step(f"Run `import shmemdoctor; shmemdoctor.heal()` in the notebook's first cell. {what}.")
        text = f"Run the job again under shmemdoctor, on the same GPU{self._where}. {what}.{self._gaps()}"
        return Step(text, (shlex.join(["shmemdoctor", "run", "--", *self._job]),))

    def _check_step(self, purpose: str, *options: str) -> Step:
        program = ["YOUR_NOTEBOOK.ipynb"] if self._is_notebook else ["--", *self._job]
        ending = ". Change --device if yours is another:" if self._is_guess else ":"
        command = shlex.join(["shmemdoctor", "check", *self._devices, *options, *program])
        return Step(f"{purpose}{self._where}{ending}", (command,))

    def _insisting_step(self) -> Step:
        kernel, text = self._failure.kernel or "THE_KERNEL", "To use this kernel after all, have it healed"
        if self._is_notebook:
            return Step(f"{text}: run `import shmemdoctor; shmemdoctor.heal(always={kernel!r})` in the first cell.")
        command = shlex.join(["shmemdoctor", "run", "--always", kernel, "--", *self._job])
        return Step(f"{text}{self._where}:", (command,))

    def _fixes_step(self, purpose: str) -> Step:
        if self._is_notebook or not self._failure.abilities.stores_edits:
            return self._check_step(purpose)
        check = self._check_step(f"{purpose}, then run the job with it", "--retile", "--write-fixes", "fixes.toml")
        run = shlex.join(["shmemdoctor", "run", "--fixes", "fixes.toml", "--", *self._job])
        return Step(check.text, (*check.commands, run))

    def _gaps(self) -> str:
        job = self._failure.job
        if job is None or job.is_whole or ARGUMENTS in job.words or self._is_windows:
            return ""
        return " Add your usual launcher and arguments." if self._seen.own[0].speaker else " Add your usual arguments."

    def _inductors_kernel(self) -> str:
        is_in_flex = re.search(r"flex_(?:attention|decoding)", self._paths())
        kernel = self._failure.kernel or ""
        return "flex" if is_in_flex and not re.match(r"triton_(?:per|red|poi)_", kernel) else kernel

    def _paths(self) -> str:
        return " ".join(f"{frame.posix} {' '.join(frame.code[:1])}" for frame in self._seen.frames)
