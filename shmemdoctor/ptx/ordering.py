"""Orders the code of a large dot along K, so that each part of an operand is loaded when it is needed.

Triton loads both operands whole, and then multiplies. To save shared memory, it may even load the first before it
stores the second in the same place. With a tile that is too large for the GPU, an operand then fills thousands of
registers, and each thread spills its own copy. A load that comes late leaves the one copy in its buffer instead.

Every instruction keeps its inputs, so every sum keeps its order. Only `fma`, loads and their conversions move, and
never past a branch, or past an instruction or a phase that could change what they read.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from shmemdoctor.ptx.bounds import results
from shmemdoctor.ptx.buffers import Buffer
from shmemdoctor.ptx.stretches import Stretch
from shmemdoctor.ptx.syntax import Instruction

_CONVERSIONS = ("mov", "cvt", "prmt")
_LONG_RUN = 256  # so many products in a row are a dot without tensor cores

Line = tuple[Instruction, Instruction]  # the instruction in whose place another is written, and that other


def reorder(stretches: list[Stretch], buffers: list[Buffer]) -> list[Line]:
    """Change the order within the stretches that have loads to move, and return all their code."""
    uses = ((use, buffer) for buffer in buffers for use in buffer.uses)
    loads = {use.access.instruction: buffer for use, buffer in uses if use.phase not in buffer.written_in}
    changed = []
    for chain in _chains(stretches):
        home = {instruction: stretch for stretch in chain for instruction in stretch.instructions}
        if loads.keys().isdisjoint(home):
            continue
        lines = _sink_loads(_along_k(list(home)), home, loads)
        for stretch in chain:
            stretch.instructions = []
        for place, instruction in lines:
            home[place].instructions.append(instruction)
        changed += lines
    return changed


def _chains(stretches: list[Stretch]) -> Iterator[list[Stretch]]:
    """Stretches that only barriers separate."""
    chain = []
    for stretch in stretches:
        chain.append(stretch)
        if not stretch.after_barrier:
            yield chain
            chain = []


def _is_product(instruction: Instruction) -> bool:
    return instruction.family == "fma" and not (instruction.guard or instruction.is_scoped)


def _along_k(code: list[Instruction]) -> list[Line]:
    """Move each product up to the first long run that can take it, and there take one step of every sum in turn."""
    groups = [(is_product, list(group)) for is_product, group in groupby(code, _is_product)]
    runs: list[Instruction] = []  # the first instruction of each long run so far
    # From which run on, and from which step in it, each register may be read, and may be written again.
    readable: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    writable: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    steps = []
    for is_product, group in groups:
        if is_product and len(group) >= _LONG_RUN:
            runs.append(group[0])
        for instruction in group:
            names, written = instruction.names, results(instruction)
            run, step = len(runs), 0
            if is_product:
                run, step = max(writable[written[0]], *(readable[name] for name in names))
            steps.append((runs[run] if run < len(runs) else instruction, step, instruction))
            after = (run, step + 1) if run < len(runs) else (len(runs), 0)
            readable.update(dict.fromkeys(written, after))
            writable.update({name: max(writable[name], after) for name in names})
    steps.sort(key=lambda one: (one[0].start, one[1]))
    return [(place, instruction) for place, _, instruction in steps]


def _sink_loads(lines: list[Line], home: dict[Instruction, Stretch], loads: dict[Instruction, Buffer]) -> list[Line]:
    """Move each load of an operand, with its conversions, down to the first instruction that needs it."""
    movable = _operands(lines, loads)
    # Going backwards, these hold the nearest position that names or writes a register, or that each phase takes up.
    next_use: dict[str, int] = {}
    next_write: dict[str, int] = {}
    next_phase: dict[int, int] = {}
    targets: dict[int, int] = {}
    for position, (place, instruction) in reversed(list(enumerate(lines))):
        names, written = instruction.names, results(instruction)
        target = position
        if instruction in movable and any(name in next_use for name in written):
            limits = [next_use[name] for name in written if name in next_use]
            limits += [next_write[name] for name in names if name in next_write]
            if instruction in loads:
                limits += [next_phase[phase] - 1 for phase in loads[instruction].written_in if phase in next_phase]
            target = min(limits)
            # It is written before an instruction that stays, and that is not in braces.
            while target in targets or lines[target][0].is_scoped:
                target -= 1
        if target > position:
            targets[position] = target
        next_use.update({name: min(target, next_use.get(name, target)) for name in names})
        next_write.update({name: min(target, next_write.get(name, target)) for name in written})
        next_phase[home[place].phase] = position
    order = sorted(range(len(lines)), key=lambda position: targets.get(position, position))
    return [(lines[targets.get(position, position)][0], lines[position][1]) for position in order]


def _operands(lines: list[Line], loads: dict[Instruction, Buffer]) -> set[Instruction]:
    """The loads that feed a product, with their conversions. Any other would only keep its buffer for longer."""
    feeding = []
    multiplied: set[str] = set()
    for _, instruction in reversed(lines):
        may_move = (instruction in loads or instruction.family in _CONVERSIONS) and not instruction.is_scoped
        if may_move and not multiplied.isdisjoint(results(instruction)):
            feeding.append(instruction)
            multiplied.update(instruction.names)
        elif instruction.family in ("fma", "mma"):
            multiplied.update(instruction.names)
    movable = set()
    loaded: set[str] = set()
    for instruction in reversed(feeding):
        if instruction in loads or not loaded.isdisjoint(instruction.names):
            movable.add(instruction)
            loaded.update(results(instruction))
    return movable
