"""Has TileLang compile a function with swap: its host code asks for less memory, and nvcc's PTX is rewritten.

The compile is marked by a flag among nvcc's. That tells it from those of other threads, and gives it a key of its own
in TileLang's caches. nvcc itself refuses the flag, so a release that passes by the hook builds nothing.
"""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shmemdoctor.healing.remembered import key_of
from shmemdoctor.healing.room import Room, UnhealableError
from shmemdoctor.languages.tilelang import internals
from shmemdoctor.languages.tilelang.compilation import TileLangCompilation, static_part
from shmemdoctor.languages.tilelang.internals import kind_of, listed, operator_of, package, tir
from shmemdoctor.model import Heal
from shmemdoctor.ptx import Swapped, UnswappableError, swap_kernels
from shmemdoctor.system.monkeypatches import Monkeypatches

Compile = Callable[[TileLangCompilation], Any]

_MARK = "--shmemdoctor-swap="
_FLAGS, _COMPILER = "tl.device_compile_flags", "tl.cuda_compiler"
_NO_NVCC = "swap needs nvcc, and this machine has none. Where TileLang itself can compile, swap may serve"
_hooking = threading.RLock()


def swapped(compilation: TileLangCompilation, heal: Heal, room: Room, compile_: Compile) -> tuple[Heal, Any]:
    """Returns the heal with its figures of swap, and what `compile_` has made."""
    if not internals.has_nvcc():
        raise UnhealableError(_NO_NVCC)
    swap = _Swap(room, _MARK + key_of(room))
    options = {name: value for name, value in compilation.pass_configs.items() if name != _COMPILER}
    marked = replace(compilation, pass_configs={**options, _FLAGS: [*listed(options.get(_FLAGS)), swap.flag]})
    with _hooking, Monkeypatches() as patches:
        patches.wrap(package().transform, "LowerDeviceKernelLaunch", swap.resize_launches)
        patches.wrap(package().contrib.nvcc, "compile_cuda", swap.compile)
        try:
            made = compile_(marked)
            if not (swap.kernels or heal.space):  # one of TileLang's caches has the binary, and not its figures
                patches.set(type(package().env), "is_cache_enabled", lambda _: False)
                compile_for_device(marked)
        except Exception:
            if swap.refusal:  # TVM may have wrapped it in an error of its own
                raise UnhealableError(swap.refusal) from None
            raise
    if swap.kernels:
        most, space = max(one.swapped for one in swap.kernels), sum(one.space for one in swap.kernels)
        heal = replace(heal, swapped=most, space=space)
    return heal, made


def compile_for_device(compilation: TileLangCompilation) -> None:
    """Compiles as far as the kernels' binary, which needs no GPU."""
    options = dict(compilation.pass_configs)
    options[_FLAGS] = [*listed(options.get(_FLAGS)), *compilation.flags]
    with package().tvm.transform.PassContext(opt_level=3, config=options), compilation.target:
        package().lower(compilation.function, target=compilation.target, enable_device_compile=True)


def is_swapped(compilation: TileLangCompilation) -> bool:
    return any(flag.startswith(_MARK) for flag in listed(compilation.pass_configs.get(_FLAGS)))


class _Swap:
    """Holds the two hooks of one compile, and what they find."""

    def __init__(self, room: Room, flag: str) -> None:
        self._room, self.flag = room, flag
        self._oversized: dict[str, int] = {}
        """Each of these kernels was to be launched with so much dynamic memory."""
        self.kernels: list[Swapped] = []
        self.refusal: str | None = None

    def resize_launches(self, make_pass: Any) -> Any:
        options = package().tvm.transform.PassContext.current().config
        if self.flag not in listed(options.get(_FLAGS)):
            return make_pass()
        return lambda module: self._resized(make_pass()(module))

    def _resized(self, module: Any) -> Any:
        functions = dict(module.functions.items())
        for function in functions.values():
            dynamic = int(function.attrs.get("dyn_shared_memory_buf", 0))
            if dynamic and dynamic + static_part(function) > self._room.limit:
                self._oversized[str(function.attrs["global_symbol"])] = dynamic
        if not self._oversized:
            self.refusal = "its static arrays are too large, and its launch has no dynamic memory to put them in"
            raise UnhealableError(self.refusal)
        for name, function in functions.items():
            if "dyn_shared_memory_buf" not in function.attrs:
                module.update_func(name, internals.transformed(function, "Call", self._resized_launch))
        return module

    def _resized_launch(self, call: Any) -> Any:
        """A launch gives the kernel's name, its arguments, its grid and its block, and then its dynamic memory."""
        if not operator_of(call).endswith("tvm_call_packed") or call.args[0].value not in self._oversized:
            return None
        arguments, size = list(call.args), self._oversized[call.args[0].value]
        last = max(at for at, one in enumerate(arguments) if kind_of(one) == "IntImm" and one.value == size)
        arguments[last] = tir().IntImm(arguments[last].dtype, self._room.limit)
        return tir().Call(call.dtype, call.op, arguments)

    def compile(self, nvcc: Any, code: str, kind: str = "ptx", arch: Any = None, *rest: Any, **given: Any) -> Any:
        if self.flag not in (given.get("options") or ()):
            return nvcc(code, kind, arch, *rest, **given)
        options, room = [one for one in given["options"] if one != self.flag], self._room
        ptx = nvcc(code, "ptx", arch, options=options).decode()
        try:
            ptx, kernels = swap_kernels(
                ptx, self._oversized, room.limit, multiprocessors=room.multiprocessors, capacity=room.capacity
            )
            if kernels.keys() != self._oversized.keys():
                raise UnswappableError("its PTX has other static arrays than TileLang has planned")
        except UnswappableError as error:
            self.refusal = str(error)
            raise
        self.kernels = list(kernels.values())
        return _assembled(ptx, [f"--{kind}", "-O3", "-lineinfo", *arch, *options])


def _assembled(ptx: str, options: list[str]) -> bytearray:
    nvcc = package().contrib.nvcc.get_nvcc_compiler()
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "swapped.ptx"), Path(folder, "swapped.bin")
        source.write_text(ptx, encoding="utf-8")
        done = subprocess.run([nvcc, *options, "-o", binary, source], capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(os.fsdecode(done.stdout + done.stderr))
        return bytearray(binary.read_bytes())
