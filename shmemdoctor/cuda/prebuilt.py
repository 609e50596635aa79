"""Works out which of a binary's kernels a device would run."""

import functools
from collections.abc import Iterable
from pathlib import Path

from shmemdoctor.cuda import binaries
from shmemdoctor.cuda.binaries import CodeError, number_of
from shmemdoctor.cuda.usage import Code
from shmemdoctor.model import Device, Notice

_SMALL_FILE = 1 << 24
_EXTRACT = "extract it with `cuobjdump -xptx all`, and inspect the .ptx files"


class Prebuilt:
    def __init__(self, path: Path, *, for_launch: bool) -> None:
        with_bounds = for_launch or path.stat().st_size < _SMALL_FILE  # they take a slow pass over everything
        self._binary, self._ptx = binaries.architectures_in(path)
        self._code_in = functools.cache(functools.partial(binaries.code_in, path, with_bounds=with_bounds))
        self._entries_in = functools.cache(functools.partial(binaries.ptx_entries_in, path))

    def code_for(self, device: Device) -> list[Code]:
        """A binary runs on its own major version, from its minor on."""
        usable = [arch for arch in _at_most(self._binary, device) if _major(arch) == _major(device.arch)]
        if not usable:
            held = sorted(self._binary, key=number_of)
            others = f"only for {', '.join(held)}" if held else "nor for any other"
            ptx = f"; its PTX was not measured: {_EXTRACT}" if _at_most(self._ptx, device) else ""
            raise CodeError(f"it holds no binary code for {device.arch}, {others}{ptx}")
        return list({code.name: code for arch in usable for code in self._code_in(arch)}.values())

    def gaps_on(self, device: Device) -> list[Notice]:
        """The driver would compile these kernels as it loads them."""
        entries = {name for arch in _at_most(self._ptx, device) for name in self._entries_in(arch)}
        if not (left := sorted(entries - {code.name for code in self.code_for(device)})):
            return []
        which = binaries.demangled(left[0])[:80] + (f" and {len(left) - 1} more" if len(left) > 1 else "")
        return [Notice("ptx-only", f"there is only PTX for {which}, which was not measured", advice=_EXTRACT)]


def _major(arch: str) -> int:
    return number_of(arch) // 10


def _at_most(architectures: Iterable[str], device: Device) -> list[str]:
    """Returns the architectures that are not too new, oldest first. `a` binds code to one, and `f` to one major."""
    own = number_of(device.arch)
    return [
        arch
        for arch in sorted(architectures, key=lambda arch: (number_of(arch), arch))
        if number_of(arch) == own
        or (number_of(arch) < own and arch[-1] != "a" and (arch[-1] != "f" or _major(arch) == own // 10))
    ]
