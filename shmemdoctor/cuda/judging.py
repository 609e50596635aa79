"""Works out from compiled code whether a CUDA C++ launch works on a device, and what would make it work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shmemdoctor.analysis.verdicts import (
    excess,
    max_threads,
    registers_of_block,
    why_less_shared,
)
from shmemdoctor.cuda import binaries
from shmemdoctor.cuda.binaries import Code, from_assembler
from shmemdoctor.cuda.kernel import Kernel
from shmemdoctor.model import Cause, Config, Depth, Device, Excess, Fix, Footprint, Launch, Problem, Resource, Usage
from shmemdoctor.model.device import MAX_THREADS_PER_BLOCK

_GENERIC_ATOMIC = re.compile(r"\b(?:atom|red)\.(?![\w.:]*(?:global|shared))[^;\[]*\[\s*(%\w+)")
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^;{]*\{(.*?)^\}\s*$(?!\s*\n[\t ])",
    re.DOTALL | re.MULTILINE,
)
_CALL = re.compile(r"\bcall[\w.]*\s+(?:\([^)]*\),\s*)?([\w$]+),\s*\(([^)]*)\)")
_PLACE = re.compile(r"%\w+|(?<=\[)[A-Za-z_$][\w$]*")
_HEAP_OVERHEAD = 2  # the allocator hands out well under all of its heap
_PASCAL = 6


def heap_requests(ptx: str) -> list[int | None]:
    """Returns the bytes of each call of malloc in the code, or None where they are computed at run time."""
    sizes = [
        _constant(call[2].strip(), body, call.start())
        for *_, body in _functions(ptx)
        for call in _CALL.finditer(body)
        if call[1] == "malloc"
    ]
    missed = len(re.findall(r"\),\s*malloc\b", ptx)) - len(sizes)
    return sizes + [None] * missed


def _functions(ptx: str) -> list[tuple[str, str, str]]:
    """Returns the name, the parameters and the body of each function."""
    return _FUNCTION.findall(re.sub(r"//.*", "", ptx))


def _constant(parameter: str, body: str, call: int) -> int | None:
    """Returns an argument of a call, if constant. Compilers differ in what they put between its store and the call."""
    stores = re.findall(rf"st\.param\.\w+\s+\[{re.escape(parameter)}(?:\+0)?\],\s*([^;]+);", body[:call])
    value = stores[-1] if stores else ""
    writes = re.findall(rf"([\w.]+)\s+{re.escape(value)},\s*([^;]+);", body) if value.startswith("%") else []
    if len(writes) == 1 and writes[0][0].startswith("mov."):
        value = writes[0][1]
    return int(value) if value.isdigit() else None


def has_atomic_on_local(ptx: str) -> bool:
    """Tells whether the address of a thread's own variable can reach an atomic.

    It follows registers and direct calls, and not an address that is stored, returned or passed indirectly.
    """
    functions = {
        name: (re.findall(r"([\w$]+)\s*(?:,|$)", parameters.strip()), body)
        for name, parameters, body in _functions(ptx)
    }
    pending: list[tuple[str, frozenset[str]]] = [(name, frozenset()) for name in functions]
    seen = set(pending)
    while pending:
        name, given = pending.pop()
        local = set(given)
        # Twice, so that what a loop carries round is seen too.
        for statement in functions[name][1].split(";") * 2:
            atomic, call = _GENERIC_ATOMIC.search(statement), _CALL.search(statement)
            if atomic and atomic[1] in local:
                return True
            if call and call[1] in functions:
                pairs = zip(functions[call[1]][0], re.findall(r"\w+", call[2]), strict=False)
                visit = call[1], frozenset(parameter for parameter, argument in pairs if argument in local)
                if visit not in seen:
                    seen.add(visit)
                    pending.append(visit)
            elif not re.search(r"\b(ld|st)\.(?!param)|\b(atom|red)\.", statement):
                target, *sources = _PLACE.findall(statement) or [""]
                if "cvta.local" in statement or local.intersection(sources):
                    local.add(target)
                elif "st.param" in statement:
                    local.discard(target)
    return False


def usage_on(code: Code, device: Device) -> Usage:
    largest = min(max_threads(code.registers, device), code.bound or MAX_THREADS_PER_BLOCK) if code.registers else None
    room = max(0, device.opt_in_shared - code.static_shared)
    return Usage(code.static_shared, code.registers, code.stack, code.spills, largest, room)


def footprint_of(code: Code, dynamic_shared: int, *, opt_in: bool) -> Footprint:
    return Footprint(
        shared=code.static_shared + dynamic_shared,
        static_shared=code.static_shared if code.static_limit else 0,  # whatever was assembled is within its limit
        is_specific_target=code.arch.endswith("a"),
        shared_mode="opt_in" if opt_in else "default",
    )


def excess_of(code: Code, device: Device, threads: int | None, dynamic_shared: int, *, opt_in: bool) -> Excess | None:
    if code.static_limit is not None:  # the assembler's own refusal counts, whatever the catalogue says
        return Excess("shared_memory", code.static_shared, code.static_limit)
    if passed := excess(footprint_of(code, dynamic_shared, opt_in=opt_in), device):
        return passed
    bound = code.bound or MAX_THREADS_PER_BLOCK
    if threads and threads > bound:
        return Excess("threads", threads, bound)
    if threads and code.registers and threads > max_threads(code.registers, device):
        needed = registers_of_block(code.registers, threads, device)
        return Excess("registers", needed, device.registers_per_multiprocessor or 0)
    return None


@dataclass(frozen=True)
class Assessment:
    code: Code | None = None
    shared: int | None = None
    resource: Resource | None = None
    excess: Excess | None = None
    problem: Problem | None = None
    heap: int = 0
    has_local_atomic: bool = False


def assess(kernel: Kernel, device: Device) -> Assessment:
    target = binaries.target_for(device.arch)
    if target is None:
        return Assessment(problem=Problem("fault", f"this NVRTC cannot compile for {device.arch}"))
    compiled = binaries.compile_source(kernel.source, target, kernel.macros)
    codes = from_assembler(compiled.log, target, compiled.ptx)
    code = next((one for one in codes if one.name == kernel.name), None)
    if code is None or not (compiled.cubin or code.static_limit):
        reason = f"there is no kernel named {kernel.name}" if compiled.cubin else binaries.first_errors(compiled.log)
        return Assessment(problem=Problem("error", reason))
    excess = excess_of(code, device, kernel.threads, kernel.dynamic_shared, opt_in=kernel.opt_in)
    shared = code.static_shared + kernel.dynamic_shared
    requests = heap_requests(compiled.ptx)
    heap = kernel.items * sum(size or 0 for size in requests)
    if not excess and heap > kernel.heap_limit:
        excess = Excess("device_heap", heap, kernel.heap_limit)
    elif not excess and (None in requests or heap * _HEAP_OVERHEAD > kernel.heap_limit):
        problem = Problem("fault", "whether the heap is enough cannot be told from the code")
        return Assessment(code, shared, problem=problem)
    resource = excess.resource if excess else None
    has_local_atomic = has_atomic_on_local(compiled.ptx)
    if not excess and has_local_atomic and device.capability[0] == _PASCAL:
        resource = "address_space"
    return Assessment(code, shared, resource, excess, None, heap, has_local_atomic)


def judge(kernel: Kernel, device: Device, site: str) -> tuple[Launch, Kernel | None]:
    """Returns the launch, and the kernel with its fix."""
    found = assess(kernel, device)
    code, resource, problem = found.code, found.resource, found.problem
    fits = None if problem and not problem.is_final else not (resource or problem)
    measured: Depth | None = "binary" if code else None
    config = Config(kernel.setting, found.shared, fits, measured, None, kernel.threads, resource, problem)
    launch = Launch(kernel.name, site, "fits", language="cuda", available=device.shared_memory, configs=(config,))
    if problem or not code:
        return replace(launch, verdict="incomplete" if fits is None else "broken", problem=problem), None
    launch = replace(launch, usage=usage_on(code, device), causes=tuple(_causes(kernel, code, found, device)))
    if resource is None:
        return replace(launch, required=found.shared), None
    launch = replace(launch, verdict="fails", resource=resource, search="complete", available=None)
    if found.excess:
        launch = replace(launch, required=found.excess.required, available=found.excess.available)
    for fixed in _candidates(kernel, found, device):
        again = assess(fixed, device)
        if again.code and not again.problem and not again.resource:
            changed = {name: value for name, value in kernel.setting.items() if fixed.setting[name] != value}
            registers, stack = again.code.registers, again.code.stack
            fix = Fix(fixed.setting, again.shared or 0, "compiled", changed, True, registers, stack)
            return replace(launch, closest=fix, smallest=fix), fixed
    return launch, None


def _candidates(kernel: Kernel, found: Assessment, device: Device) -> Iterator[Kernel]:
    for name, is_on in kernel.switches.items():
        if not is_on:
            yield replace(kernel, switches={**kernel.switches, name: 1})
    if found.resource == "device_heap":
        yield replace(kernel, heap_limit=1 << (found.heap * _HEAP_OVERHEAD).bit_length())
    elif found.resource in ("registers", "threads") and found.code:
        yield replace(kernel, threads=usage_on(found.code, device).max_threads or device.warp_size)
    elif found.resource == "shared_memory" and found.excess:
        if kernel.dynamic_shared:
            yield replace(kernel, opt_in=True)
        if "THREADS" in kernel.source:
            halvings = (-(-found.excess.required // found.excess.available) - 1).bit_length()
            yield replace(kernel, threads=max(1, kernel.threads >> halvings))


def _causes(kernel: Kernel, code: Code, found: Assessment, device: Device) -> Iterator[Cause]:
    resource = found.resource
    if code.arch != device.arch:
        yield Cause("inferred", f"inferred from the code for {code.arch}, the oldest target that this NVRTC has")
    if why := why_less_shared(footprint_of(code, kernel.dynamic_shared, opt_in=kernel.opt_in), device):
        yield why
    elif resource == "registers":
        text = f"{kernel.threads} threads of {code.registers} registers, handed out in fours of warps"
        yield Cause("block-registers", text)
    elif resource == "device_heap":
        text = f"{kernel.items} threads each hold {found.heap // kernel.items} B from malloc, which then returns null"
        yield Cause("heap-demand", text)
    if found.has_local_atomic:
        outcome = "Pascal's code has no path for that" if resource else "that fails only on Pascal, and not on this GPU"
        yield Cause("atomic-on-local", f"an atomic can reach a thread's local memory; {outcome}")
