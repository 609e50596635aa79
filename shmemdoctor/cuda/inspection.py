"""Implements `inspect`, which judges the kernels of a source file, a binary or a Triton cache for each device."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor.analysis import verdicts
from shmemdoctor.cuda import binaries
from shmemdoctor.cuda.binaries import Code, CodeError, from_assembler
from shmemdoctor.cuda.judging import excess_of, usage_on
from shmemdoctor.errors import UsageError
from shmemdoctor.model import Config, Device, Footprint, Launch, Notice, Problem, Run, Setting
from shmemdoctor.model.device import WITHOUT_OPT_IN
from shmemdoctor.store.files import read_text
from shmemdoctor.system import cuobjdump

_SMALL_FILE = 1 << 24
_EXTRACT = "extract it with `cuobjdump -xptx all`, and inspect the .ptx files"
_OPT_IN = Notice("needs-opt-in", "past 48 KiB a launch fits only after cuFuncSetAttribute has asked for that much")
_UNREADABLE = Problem("fault", "its metadata cannot be read")
_Inspector = Callable[[Device], tuple[list[Launch], list[Notice]]]


def inspect_path(path: Path, devices: Sequence[Device], threads: int | None, dynamic_shared: int) -> list[Run]:
    if not path.exists():
        raise UsageError(f"there is no file {path}")
    if path.is_dir() and (threads or dynamic_shared):
        raise UsageError(
            "a Triton cache holds each launch's own threads and bytes: leave out --threads and --dynamic-shared"
        )
    read = _cache_reader(path) if path.is_dir() else _file_reader(path, threads, dynamic_shared)
    runs = [_inspected(path, device, read, dynamic_shared) for device in devices]
    if all(run.verdict == "not_applicable" for run in runs):
        gaps = (Notice("no-code", "CUDA code does not run on an AMD GPU, so nothing was read"),)
        return [replace(run, verdict="incomplete", gaps=gaps) for run in runs]
    return runs


def _inspected(path: Path, device: Device, read: _Inspector, dynamic_shared: int) -> Run:
    if device.is_amd and not path.is_dir():
        return Run(str(path), device, None, "not_applicable")
    try:
        launches, gaps = read(device)
    except CodeError as error:
        launches, gaps = [], [Notice("no-code", str(error))]
    if not launches and not gaps:
        gaps = [Notice("no-code", f"it holds no kernel for {device.arch}")]
    is_large = any(one.verdict == "fits" and (one.required or 0) > WITHOUT_OPT_IN for one in launches)
    warnings = (_OPT_IN,) if dynamic_shared and is_large else ()
    verdict = verdicts.run_verdict(launches, gaps)
    return Run(str(path), device, None, verdict, gaps=tuple(gaps), warnings=warnings, launches=tuple(launches))


def _file_reader(path: Path, threads: int | None, dynamic_shared: int) -> _Inspector:
    def judged(codes: list[Code], device: Device) -> list[Launch]:
        return [_launch(code, device, path.name, threads, dynamic_shared) for code in codes]

    if path.suffix in (".cu", ".cuh", ".ptx"):
        source, build = read_text(path), binaries.assemble if path.suffix == ".ptx" else _compiled
        return lambda device: (judged(build(path, source, device.arch), device), [])
    with_bounds = bool(threads) or path.stat().st_size < _SMALL_FILE  # they take a slow pass over everything
    built_for, ptx_for = cuobjdump.architectures_in(path)
    code_in = functools.cache(functools.partial(binaries.code_in, path, with_bounds=with_bounds))
    entries_in = functools.cache(functools.partial(cuobjdump.ptx_entries_in, path))

    def read(device: Device) -> tuple[list[Launch], list[Notice]]:
        codes = {code.name: code for arch in _runnable(built_for, ptx_for, device) for code in code_in(arch)}
        entries = {name for arch in cuobjdump.at_most(ptx_for, device.arch) for name in entries_in(arch)}
        return judged(list(codes.values()), device), _ptx_gaps(sorted(entries - codes.keys()))

    return read


def _runnable(built_for: set[str], ptx_for: set[str], device: Device) -> list[str]:
    """Returns the architectures of a binary that a device runs: those of its major version, up to its minor."""
    if usable := cuobjdump.runnable(built_for, device.arch):
        return usable
    others = f"only for {', '.join(sorted(built_for, key=cuobjdump.number_of))}" if built_for else "nor for any other"
    ptx = f"; its PTX was not measured: {_EXTRACT}" if cuobjdump.at_most(ptx_for, device.arch) else ""
    raise CodeError(f"it holds no binary code for {device.arch}, {others}{ptx}")


def _ptx_gaps(names: list[str]) -> list[Notice]:
    """Tells of the kernels that have only PTX, which the driver would compile as it loads them."""
    if not names:
        return []
    which = binaries.demangled(names[0])[:80] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    return [Notice("ptx-only", f"there is only PTX for {which}, which was not measured", advice=_EXTRACT)]


def _compiled(path: Path, source: str, arch: str) -> list[Code]:
    if arch not in binaries.targets():
        raise CodeError(f"this NVRTC cannot compile for {arch}")
    compiled = binaries.compile_source(source, arch, (), (str(path.absolute().parent),))
    codes = from_assembler(compiled.log, arch, compiled.ptx)
    if not compiled.cubin and not any(code.static_limit for code in codes):
        errors = binaries.first_errors(compiled.log).replace("kernel.cu", path.name)
        raise CodeError(f"it does not compile as device code: {errors}")
    return codes


def _launch(code: Code, device: Device, site: str, threads: int | None, dynamic: int, tensor_memory: int = 0) -> Launch:
    excess = excess_of(code, device, threads, dynamic, opt_in=True)
    excess = excess or verdicts.excess(Footprint(tensor_memory=tensor_memory), device)
    shared, resource = code.static_shared + dynamic, excess.resource if excess else None
    setting: Setting = {name: value for name, value in (("threads", threads), ("dynamic_shared", dynamic)) if value}
    return Launch(
        language="cuda",
        kernel=binaries.demangled(code.name),
        site=site,
        verdict="fails" if excess else "fits",
        resource=resource,
        required=excess.required if excess else shared,
        available=excess.available if excess else device.shared_memory,
        configs=(Config(setting, shared, not excess, "binary", threads=threads, resource=resource),),
        usage=usage_on(code, device),
        unchecked=("grid", "cluster") if setting and not excess else (),  # a file does not say how it is launched
    )


def _cache_reader(folder: Path) -> _Inspector:
    entries = sorted(path for path in folder.rglob("*.json") if not path.name.startswith("__grp__"))
    return lambda device: ([launch for path in entries for launch in _cached(folder, path, device)], [])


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
        held = cuobjdump.architectures_in(cubin)[0] if cubin.exists() else ()
        built = [code for one in held for code in binaries.code_in(cubin, one, with_bounds=False)]
        code = built[0] if built else Code(str(metadata.get("name", path.stem)), device.arch, 0)
        yield _launch(code, device, site, threads, shared, metadata.get("tmem_size") or 0)
