"""Chooses the steps for one failure, from what its language declares that the tool can do, and where the job ran."""

import re
import shlex
from collections.abc import Iterator, Sequence

from shmemdoctor.devices import examples_of
from shmemdoctor.explaining.by_hand import by_hand, inductors_kernel
from shmemdoctor.explaining.failures import Failure
from shmemdoctor.explaining.gpus import option_for
from shmemdoctor.explaining.jobs import ARGUMENTS
from shmemdoctor.explaining.systems import switching_step
from shmemdoctor.explaining.tracebacks import EXCEPTION
from shmemdoctor.healing.telling import Message
from shmemdoctor.model.device import MAX_THREADS_PER_BLOCK
from shmemdoctor.model.finding import Step

_SURVIVALS = {
    "skipped": "Nothing is needed. The autotuner tried a candidate that does not fit, and went on without it.",
    "fell_back": "Nothing is needed. The log says that the program went on another way, which may be slower.",
    "healed": "Nothing is needed. shmemdoctor rebuilt the kernel to fit, and the program went on.",
    "went_on": "Nothing is needed. The log shows that the program went on after it.",
}
_SEARCHED = ("shared_memory", "tensor_memory", "threads", "registers")
_AT_THE_LAUNCH = "When the launch fails, shmemdoctor"
_GOES_ON = 'prints "healed" with the change, and goes on'
_IMMOVABLE = " Some kernels' buffers cannot be moved, and then it says why."
_TRITON_2 = re.compile(r"triton\.(?:runtime\.autotuner|compiler)\.OutOfResources|triton[/\\]compiler\.py")
_OTHER_TRITON = "Try another Triton, newer or older, or other data types such as fp32."


class NextSteps:
    def __init__(self, failure: Failure, suspects: Sequence[str]) -> None:
        """`suspects` are the architectures that have the limit which the error gives."""
        self._failure, self._seen = failure, failure.seen
        devices = failure.devices or examples_of(suspects)
        self._devices = ["--device", ",".join(map(option_for, devices))] if devices else []
        self._guesses = 0 if failure.devices else len(devices)
        self._job = failure.job.words if failure.job else ("YOUR_COMMAND",)
        self._healing_failed = Message.NOT_HEALED in failure.background.told
        self._can_check = "windows" not in failure.systems

    def steps(self) -> Iterator[Step]:
        """Yields the remedy, and then its alternatives."""
        failure, outcome = self._failure, self._seen.outcome
        heal = self._heal()
        if outcome != "fatal":
            yield Step(_SURVIVALS[outcome])
            # Healing leaves an error to the code that catches it, unless it is told the kernel's name.
            if outcome == "fell_back" and failure.origin == "triton" and heal:
                yield self._insisting_step()
        elif failure.topic == "compiler_crash" and failure.abilities.compiles_with_triton:
            yield from self._after_a_crash()
        elif heal and not self._healing_failed:
            yield from self._with_a_heal(heal)
        elif heal and self._can_check and self._seen.said.kind in _SEARCHED:
            yield from self._check("It could not be healed, for the reason in the log. Look for an edit that fits")
        else:
            yield from map(Step, by_hand(failure))
            yield from self._without_a_heal()

    def _heal(self) -> str | None:
        """Returns the sentence that says what healing does about this failure, if it does anything."""
        failure, said, abilities = self._failure, self._seen.said, self._failure.abilities
        vendor, topic = failure.vendor, failure.topic
        if topic in ("static", "lds") or failure.is_librarys_guard or "/helion/autotuner/" in self._seen.frames_text:
            return None  # no launch is reached, or it is of Helion's reference config
        if topic == "grid" and vendor in abilities.folds_grids_on:
            return f"If the grid is the cause, shmemdoctor folds the long axis into the others, {_GOES_ON}."
        if topic == "refused_launch" and failure.origin == "cute":  # TileLang's overflow has words of its own
            return f"If shared memory is the cause, shmemdoctor rebuilds the kernel to fit, {_GOES_ON}.{_IMMOVABLE}"
        if said.kind == "shared_memory" and vendor in abilities.swap_on:
            may_be_amd = "amd" in failure.vendors and "amd" not in abilities.swap_on
            on_amd = "tries only fewer stages" if abilities.is_healed_on("amd") else "heals nothing"
            caveat = f" On an AMD GPU it {on_amd}." if may_be_amd else ""
            if not abilities.compiles_with_triton:  # their authors may write instructions that need real buffers
                caveat += _IMMOVABLE
            return f"{_AT_THE_LAUNCH} rebuilds the kernel to fit, {_GOES_ON}.{caveat}"
        if said.kind == "shared_memory" and vendor in abilities.fewer_stages_on:
            return f"{_AT_THE_LAUNCH} tries fewer stages. If those fit, it {_GOES_ON}."
        if said.kind == "tensor_memory" and abilities.heals_tensor_memory and "gluon" not in self._seen.context.lower():
            return f"{_AT_THE_LAUNCH} takes fewer stages or older matrix instructions, {_GOES_ON}."
        is_possible_block = (said.required or 0) <= MAX_THREADS_PER_BLOCK
        lacks_registers = topic == "launch_resources" or (topic == "threads" and is_possible_block)
        if lacks_registers and vendor in abilities.caps_registers_on:
            return f"{_AT_THE_LAUNCH} caps each thread's registers so that the block fits, {_GOES_ON}."
        return None

    def _with_a_heal(self, heal: str) -> Iterator[Step]:
        failure, kind = self._failure, self._seen.said.kind
        edits = [Step(text) for text in by_hand(failure)]
        healing = self._healing_step(heal)
        if _TRITON_2.search(self._seen.context):
            yield from edits
            yield Step(f"Upgrade to Triton 3.0 or later, which healing needs. {healing.text}", healing.commands)
        elif kind == "shared_memory" and failure.origin == "inductor" and "flex" in inductors_kernel(failure):
            yield from (*edits, healing)
        elif kind == "shared_memory" and failure.origin == "triton" and self._can_check:
            yield healing  # `check` has the exact edit, so a guess would only be in the way
        else:
            yield from (healing, *edits)
        if kind in _SEARCHED and failure.abilities.searches_edits:
            yield from self._check("To see the edit that fixes each failing launch, with no GPU needed")
        else:
            yield from self._without_a_heal()

    def _without_a_heal(self) -> Iterator[Step]:
        failure, kind = self._failure, self._seen.said.kind
        if failure.origin == "cuda" and failure.topic in ("static", "launch_resources") and self._can_check:
            file = "YOUR_KERNELS.cu" if failure.topic == "static" else "THE_LIBRARY.so"
            text = "To see what each kernel uses and how large a block it allows, name its file here:"
            yield Step(text, (shlex.join(["shmemdoctor", "inspect", *self._devices, file]),))
        if failure.vendor not in failure.abilities.measured_on or failure.topic.startswith("illegal_access"):
            return
        if kind in _SEARCHED and failure.abilities.searches_edits:
            yield from self._check("To find values that fit, with no GPU needed")
        elif kind in _SEARCHED:
            yield from self._check("To measure each kernel after a change, with no GPU needed")
        elif kind != "compiler_crash" or failure.topic == "assembler":  # the others have a cause outside the kernel
            yield from self._check("To find the launch and its cause, with no GPU needed")

    def _after_a_crash(self) -> Iterator[Step]:
        purpose = f"{_OTHER_TRITON} This downloads the newest and tells whether it compiles the kernel"
        yield next(self._check(purpose, "--confirm", "--triton", "latest"), Step(_OTHER_TRITON))
        # A compiler that aborts takes the process with it, and leaves nothing to heal.
        if EXCEPTION.match(self._seen.message) and not self._healing_failed:
            yield self._healing_step(f"Then shmemdoctor tries fewer stages. If those compile, it {_GOES_ON}.")
            return
        purpose = "To stay on this Triton, look for a setting that avoids the crash"
        if self._failure.systems or not self._failure.abilities.stores_edits:
            yield from self._check(purpose)
            return
        (check,) = self._check(f"{purpose}, then run the job with it", "--retile", "--write-fixes", "fixes.toml")
        yield Step(check.text, (*check.commands, self._run("--fixes", "fixes.toml")))

    def _healing_step(self, heal: str) -> Step:
        failure = self._failure
        if failure.may_be_tvm:
            heal += " That holds if TileLang made the kernel, and not if plain TVM did, whose error is the same."
        if not failure.systems and Message.OUT_OF_REACH in failure.background.told:
            return Step(f'Do as the log\'s line "healing does not reach" says, since `run` alone is not enough. {heal}')
        if not failure.systems:
            return Step(f"Run the job again like this, on the same GPU. {heal}{self._gaps()}", (self._run(),))
        return switching_step(failure.systems[0], self._seen, failure.background, heal)

    def _insisting_step(self) -> Step:
        failure = self._failure
        kernel = failure.kernel if failure.kernel and failure.kernel.isidentifier() else "THE_KERNEL"
        purpose = "You can still use this kernel."
        effect = "It is then healed though the program catches its error."
        if kernel != failure.kernel:
            effect += " The first such run prints the name to put for THE_KERNEL."
        if not failure.systems:
            return Step(f"{purpose} {effect}", (self._run("--always", kernel),))
        switch = switching_step(failure.systems[0], self._seen, failure.background, effect, always=kernel)
        return Step(f"{purpose} {switch.text}", switch.commands)

    def _check(self, purpose: str, *options: str) -> Iterator[Step]:
        """Yields nothing on Windows, where `check` does not run."""
        is_in_cell = "notebook" in self._failure.systems and self._failure.job is None
        program = ["YOUR_NOTEBOOK.ipynb"] if is_in_cell else ["--", *self._job]
        endings = {0: ":", 1: ". Change --device if yours is another:"}
        ending = endings.get(self._guesses, ". Each of these GPUs has that limit, so keep only yours:")
        if self._can_check:
            yield Step(purpose + ending, (shlex.join(["shmemdoctor", "check", *self._devices, *options, *program]),))

    def _run(self, *options: str) -> str:
        return shlex.join(["shmemdoctor", "run", *options, "--", *self._job])

    def _gaps(self) -> str:
        job = self._failure.job
        if job is None or job.is_whole or ARGUMENTS in job.words:
            return ""
        return " Add your usual launcher and arguments." if self._seen.own[0].speaker else " Add your usual arguments."
