"""`inspect`: the kernels of a source file, a binary or a Triton cache, judged for each device."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor.analysis.verdicts import run_verdict
from shmemdoctor.cuda import binaries, nvrtc
from shmemdoctor.cuda.binaries import CodeError
from shmemdoctor.cuda.usage import WITHOUT_OPT_IN, Code, excess_of, from_assembler, usage_on
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Config, Device, Excess, Launch, Notice, Problem, Run, Setting
from shmemdoctor.textfiles import read_text

_OPT_IN = Notice("needs-opt-in", "past 48 KiB a launch fits only after cuFuncSetAttribute has asked for that much")
_UNREADABLE = Problem("fault", "its metadata cannot be read")
_SMALL_FILE = 1 << 24  # launch bounds and the list of all architectures each take a pass over everything
Reader = Callable[[Device], list[Launch]]


def inspect_path(path: Path, devices: Sequence[Device], threads: int | None, dynamic_shared: int) -> list[Run]:
    if not path.exists():
        raise UsageError(f"there is no file {path}")
    if path.is_dir() and (threads or dynamic_shared):
        raise UsageError(
            "a Triton cache holds each launch's own threads and bytes: leave out --threads and --dynamic-shared"
        )
    read = _cache_reader(path) if path.is_dir() else _file_reader(path, threads, dynamic_shared)
    runs = []
    for device in devices:
        if device.is_amd and not path.is_dir():
            runs.append(Run(str(path), device, None, "not_applicable"))
            continue
        try:
            launches, reason = read(device), f"it holds no kernel for {device.arch}"
        except CodeError as error:
            launches, reason = [], str(error)
        gaps = () if launches else (Notice("no-code", reason),)
        opts_in = dynamic_shared and any(
            one.verdict == "fits" and (one.required or 0) > WITHOUT_OPT_IN for one in launches
        )
        verdict, warnings = run_verdict(launches, gaps), (_OPT_IN,) if opts_in else ()
        runs.append(Run(str(path), device, None, verdict, gaps=gaps, warnings=warnings, launches=tuple(launches)))
    if all(run.verdict == "not_applicable" for run in runs):
        gaps = (Notice("no-code", "CUDA code does not run on an AMD GPU, so nothing was read"),)
        return [replace(run, verdict="incomplete", gaps=gaps) for run in runs]
    return runs


def _file_reader(path: Path, threads: int | None, dynamic_shared: int) -> Reader:
    if path.suffix in (".cu", ".cuh", ".ptx"):
        text = read_text(path)
        code_for = functools.partial(_assembled if path.suffix == ".ptx" else _compiled, path, text)
    else:
        small = path.stat().st_size < _SMALL_FILE
        read = functools.cache(functools.partial(binaries.code_in, path, with_bounds=bool(threads) or small))
        listed = functools.cache(functools.partial(binaries.architectures_in, path))
        code_for = functools.partial(_prebuilt, listed, read, small)
    return lambda device: [_launch(code, device, path.name, threads, dynamic_shared) for code in code_for(device)]


def _compiled(path: Path, source: str, device: Device) -> list[Code]:
    if device.arch not in nvrtc.targets():
        raise CodeError(f"this NVRTC cannot compile for {device.arch}")
    compiled = nvrtc.compile_source(source, device.arch, (), (str(path.absolute().parent),))
    codes = list(from_assembler(compiled.log, device.arch, compiled.ptx))
    if not compiled.cubin and not any(code.static_limit for code in codes):
        raise CodeError(
            f"it does not compile as device code: {nvrtc.first_errors(compiled.log).replace('kernel.cu', path.name)}"
        )
    return codes


def _assembled(path: Path, ptx: str, device: Device) -> list[Code]:
    specific = re.search(rf"^\.target\s+({device.arch}[af])\b", ptx, re.MULTILINE)
    return binaries.assemble(path, ptx, specific[1] if specific else device.arch)


def _prebuilt(
    listed: Callable[[str | None], set[str]], read: Callable[[str], list[Code]], small: bool, device: Device
) -> list[Code]:
    """A binary runs on its own major version, from its minor on; one with the suffix `a` on that architecture alone."""
    own = binaries.number_of(device.arch)
    family = range(own - own % 10, own + 1)
    held = listed(None) if small else {arch for number in family for arch in listed(f"sm_{number}")}
    usable = [
        arch
        for arch in held
        if (number := binaries.number_of(arch)) == own
        or (number // 10 == own // 10 and number < own and arch[-1] != "a")
    ]
    if not usable:
        others = f"only for {', '.join(sorted(held, key=binaries.number_of))}" if held else "nor for any other"
        scope = f", {others}" if small else " that cuobjdump can read"
        raise CodeError(f"it holds no binary code for {device.arch}{scope}; any PTX in it was not measured")
    usable.sort(key=lambda arch: (binaries.number_of(arch), arch))
    return list({code.name: code for arch in usable for code in read(arch)}.values())


def _launch(code: Code, device: Device, site: str, threads: int | None, dynamic: int, tensor_memory: int = 0) -> Launch:
    excess = excess_of(code, device, threads, dynamic, opt_in=True)
    if not excess and tensor_memory > device.tensor_memory_columns:
        excess = Excess("tensor_memory", tensor_memory, device.tensor_memory_columns)
    shared, resource = code.static_shared + dynamic, excess.resource if excess else None
    setting: Setting = {name: value for name, value in (("threads", threads), ("dynamic_shared", dynamic)) if value}
    return Launch(
        kernel=binaries.demangled(code.name),
        site=site,
        verdict="fails" if excess else "fits",
        resource=resource,
        required=excess.required if excess else shared,
        available=excess.available if excess else device.shared_memory,
        configs=(Config(setting, shared, not excess, "binary", threads=threads, resource=resource),),
        usage=usage_on(code, device),
    )


def _cache_reader(folder: Path) -> Reader:
    entries = sorted(path for path in folder.rglob("*.json") if not path.name.startswith("__grp__"))
    return lambda device: [launch for path in entries for launch in _cached(folder, path, device)]


def _cached(folder: Path, path: Path, device: Device) -> Iterator[Launch]:
    """An entry says nothing of any architecture but the one that it was compiled for."""
    site, cubin = str(path.relative_to(folder)), path.with_suffix(".cubin")
    try:
        metadata = json.loads(path.read_bytes())
        target = metadata["target"]
        arch = target["arch"] if isinstance(target, dict) else target[1]
        shared, threads = int(metadata["shared"]), int(metadata["num_warps"]) * device.warp_size
    except (OSError, ValueError, LookupError, TypeError):
        if cubin.exists() or path.with_suffix(".hsaco").exists():
            yield Launch(path.stem, site, "incomplete", configs=(Config({}),), problem=_UNREADABLE)
        return
    if device.arch == (f"sm_{arch}" if isinstance(arch, int) else arch):
        built = (
            [
                code
                for held in binaries.architectures_in(cubin)
                for code in binaries.code_in(cubin, held, with_bounds=False)
            ]
            if cubin.exists()
            else []
        )
        code = built[0] if built else Code(str(metadata.get("name", path.stem)), device.arch, 0)
        yield _launch(code, device, site, threads, shared, metadata.get("tmem_size") or 0)
