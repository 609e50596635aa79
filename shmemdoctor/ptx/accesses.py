"""Finds the bytes of shared memory that each use by a kernel can touch.

The list of uses is closed: a kernel with any other is refused.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from shmemdoctor.ptx.bounds import RegisterFlow, results
from shmemdoctor.ptx.syntax import NAME, Function, Instruction, Module, UnswappableError, integer

UNIT = 16
REACH = UNIT << 14  # the address has 14 bits
ENDLESS = 1 << 32  # the size of a buffer whose end is not known
ROW_BYTES = 16  # of every matrix that ldmatrix and stmatrix know
LOOP_TURNS = 16  # a guess, by which an access in a loop counts more
_DENSE_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.")
_DENSE_TCGEN05 = re.compile(r"tcgen05\.mma\.cta_group::1\.kind::(f16|tf32|i8|f8f6f4)")
_ABSOLUTE_LEADING = 1 << 52  # the leading offset is a second address, which is not translated
_WIDE_ATOMS = 1 << 61  # a swizzle that only tcgen05 has
_SWIZZLE_BYTES = (16, 128, 64, 32)
_ARRAY = re.compile(r"\.extern\s+\.shared\s+(?:\.align\s+\d+\s+)?\.b8\s+([\w$]+)\s*\[\s*\]\s*;")
_ADDRESS = re.compile(r"\[([\w$%]+)(?:\+?([-+]\w+))?\]")
_CLUSTER = re.compile(r"^(mapa|getctarank|barrier\.cluster|clusterlaunchcontrol)|multicast|cta_group::2")
_SUSPECT = re.compile(
    r"shared|^(wgmma|tcgen05|mbarrier|ldmatrix|stmatrix|cp\.|tensormap|st\.async|st\.bulk|red\.async)"
)
_HARMLESS = re.compile(
    r"(cp\.async(\.bulk)?|wgmma)\.(commit_group|wait_group|wait_all|fence)|fence\.|cp\.async\.bulk\.prefetch"
    r"|tcgen05\.(ld|st|wait|fence|dealloc|relinquish_alloc_permit)\b"
)
_MOVABLE = re.compile(
    r"(ld|st|atom|red|ldmatrix|stmatrix|cp\.async\.c[ag])(\.(?!async|bulk)\w+)*\.shared(::cta)?(\.[\w:]+)*"
)
_MATRICES = re.compile(r"wgmma\.mma_async\.|tcgen05\.(mma|cp)\.")
# The instructions that need real shared memory: their name for a user, and the bytes at each address in turn.
# The size of a tensor copy is in a map that only exists at run time. None marks an address in global memory.
_PINNED: list[tuple[str, str, list[int | None]]] = [
    (r"(cp\.async\.)?mbarrier\..*shared|tcgen05\.commit\.", "mbarriers", [8]),
    (r"tcgen05\.alloc\..*shared", "tcgen05", [4]),
    (r"tensormap\.replace\..*shared", "tensor maps", [128]),
    (r"tensormap\.cp_fenceproxy\.global\.shared", "tensor maps", [None, 128]),
    (r"cp\.async\.bulk(\.tensor\.\dd)?(\.[\w:]+)?\.shared::\w+\.global", "bulk copies", [ENDLESS, None, 8]),
    (r"cp(\.reduce)?\.async\.bulk(\.tensor\.\dd)?(\.[\w:]+)?\.global\.shared", "bulk copies", [None, ENDLESS]),
    # In global memory, these would flush subnormal numbers to zero.
    (r"(atom|red)(\.\w+)*\.shared(::cta)?(\.\w+)*\.f32", "atomic sums", [4]),
]
_CARRIERS = frozenset(
    {"mov", "cvt", "add", "sub", "neg", "mul", "mad", "div", "rem", "min", "max", "selp", "shfl"}
    | {"not", "and", "or", "xor", "lop3", "shl", "shr", "shf", "bfe", "bfi", "prmt"}
)


@dataclass(frozen=True)
class Access:
    """One operand that points into shared memory."""

    instruction: Instruction
    operand: int  # its position
    register: str  # "0" for the array itself
    offset: int
    span: range  # the bytes that it can touch; an aligned access of a few bytes is represented by its first
    pinned_by: str = ""  # what needs these bytes to be real shared memory
    is_descriptor: bool = False

    def operands_at(self, address: str) -> list[str]:
        """The operands of its instruction, with another address."""
        operands = self.instruction.operands
        operands[self.operand] = address
        return operands


def shared_array(module: Module) -> str:
    """The name of the kernel's dynamic shared memory, after refusing a module that has any other."""
    arrays = [_ARRAY.fullmatch(line) for line in module.directives if re.match(r"[^\"]*\.shared\b", line)]
    if len(arrays) != 1 or not arrays[0]:
        raise UnswappableError("it declares shared memory in another way than as one dynamic array")
    name = arrays[0][1]
    if sum(name in NAME.findall(line) for line in module.directives if name in line) > 1:
        raise UnswappableError("it keeps the address of its shared memory in a variable")
    if re.search(r"%(dynamic|total|aggr)_smem_size|%reserved_smem_offset", module.text):
        raise UnswappableError("it asks for the size of its shared memory")
    if re.search(r"\.(reqnctapercluster|maxclusterrank)\s[1,\s]*([02-9]|1\d)", module.kernel.header):
        raise UnswappableError("it runs in clusters of blocks")
    _check_calls(module, name)
    return name


def find_accesses(kernel: Function, base: str, flow: RegisterFlow, shared: int) -> list[Access]:
    """Every access of a kernel to shared memory, in order."""
    opcodes = dict.fromkeys(instruction.opcode for instruction in kernel.instructions)
    if any(_CLUSTER.search(opcode) for opcode in opcodes):
        raise UnswappableError("it runs in clusters of blocks")
    users = {opcode for opcode in opcodes if _uses_shared(opcode)}
    accesses = []
    for instruction in kernel.instructions:
        if instruction.opcode in users:
            accesses += _accesses_of(instruction, base, flow)
    pointers = _follow_base(kernel, base, users)
    for access in accesses:
        if access.is_descriptor and shared > REACH:
            _check_reach(access.register, access.instruction, flow, pointers)
    return accesses


def _uses_shared(opcode: str) -> bool:
    """Whether an instruction may touch shared memory."""
    return bool(_SUSPECT.search(opcode)) and not _HARMLESS.match(opcode)


def _check_calls(module: Module, base: str) -> None:
    """Refuse device functions that could touch shared memory, or end a thread that still has a share in a slot."""
    known = {"vprintf", "__assertfail", "malloc", "free"} | {helper.name for helper in module.helpers}
    for function in (module.kernel, *module.helpers):
        for call in (instruction for instruction in function.instructions if instruction.opcode.startswith("call")):
            if next(operand for operand in call.operands if not operand.startswith("(")) not in known:
                raise UnswappableError("it calls a function whose code is not in its PTX")
    for helper in module.helpers:
        if any(_uses_shared(one.opcode) or base in NAME.findall(one.arguments) for one in helper.instructions):
            raise UnswappableError("it calls a function that uses shared memory and is not inlined")
        unreached = {second for first, second in pairwise(helper.instructions) if _ends_launch(first, second)}
        if any(one.family == "exit" and one not in unreached for one in helper.instructions):
            raise UnswappableError("it calls a function that can end the thread")


def _ends_launch(instruction: Instruction, following: Instruction) -> bool:
    """Whether an instruction ends the whole launch, and is the only way to the one that follows it."""
    if instruction.guard or instruction.block != following.block:
        return False
    return instruction.opcode == "trap" or (instruction.family == "call" and "__assertfail" in instruction.operands)


def _accesses_of(instruction: Instruction, base: str, flow: RegisterFlow) -> list[Access]:
    """The accesses of an instruction that uses shared memory."""
    opcode, operands = instruction.opcode, instruction.operands
    if _MATRICES.match(opcode):
        # The operands are d, a and b. Matrix a may be in registers or tensor memory, and then has no descriptor.
        descriptors = [at for at in (1, 2) if at < len(operands) and operands[at][0] not in "{["]
        spans = {at: _span(instruction, at, flow) for at in descriptors}
        return [Access(instruction, at, operands[at], 0, span, instruction.family, True) for at, span in spans.items()]
    addresses = [at for at, operand in enumerate(operands) if operand.startswith("[")]
    for pattern, reason, sizes in _PINNED:
        if re.match(pattern, opcode) and len(sizes) == len(addresses):
            sized = zip(addresses, sizes, strict=True)
            return [_access(instruction, at, base, flow, size, reason) for at, size in sized if size]
    if _MOVABLE.fullmatch(opcode) and addresses:
        return [_access(instruction, addresses[0], base, flow, 1, "")]
    raise UnswappableError(f"it uses shared memory through {opcode}, which cannot be followed")


def _access(instruction: Instruction, operand: int, base: str, flow: RegisterFlow, size: int, pinned_by: str) -> Access:
    """The access of an operand such as `[%r1+4]`."""
    found = _ADDRESS.fullmatch(instruction.operands[operand])
    offset = integer((found[2] or "0").removeprefix("+")) if found else None
    if not found or not NAME.fullmatch(found[1]) or offset is None or abs(offset) >= 1 << 30:
        raise UnswappableError(f"its address {instruction.operands[operand]} in shared memory cannot be followed")
    value = flow.value(found[1], instruction, 32)
    # A sum that wraps around is far outside shared memory either way.
    span = range(value.low + offset, value.high + offset + size)
    return Access(instruction, operand, "0" if found[1] == base else found[1], offset, span, pinned_by)


def _follow_base(kernel: Function, base: str, users: set[str]) -> set[str]:
    """The registers that are computed from the array's address, after refusing a kernel that lets one escape."""
    readers = defaultdict(list)
    for instruction in kernel.instructions:
        for name in NAME.findall(instruction.arguments):
            readers[name].append(instruction)
    pointers = {base}
    unvisited = [base]
    while unvisited:
        pointer = unvisited.pop()
        for reader in readers[pointer]:
            if reader.family in _CARRIERS:
                unvisited += set(results(reader)) - pointers
                pointers.update(results(reader))
            elif _escapes(pointer, reader, users):
                raise UnswappableError(f"it passes an address in shared memory to {reader.opcode}")
    return pointers


def _escapes(pointer: str, reader: Instruction, users: set[str]) -> bool:
    """Whether an address is lost from sight. No callee uses it, and one that comes back is placed at run time."""
    if reader.family == "ld" and pointer in results(reader) and NAME.findall(reader.arguments).count(pointer) == 1:
        return False  # it is only overwritten
    return reader.opcode not in users and not reader.opcode.startswith(("setp.", "st.param.", "st.local."))


def _check_reach(descriptor: str, at: Instruction, flow: RegisterFlow, pointers: set[str]) -> None:
    """Refuse a descriptor that may be made from an address too large for it, since its top bits are then lost."""
    for step in flow.history(descriptor, at):
        if step.family not in ("mov", "add", "or", "selp"):
            addresses = pointers.intersection(NAME.findall(step.arguments.partition(",")[2]))
            if any(flow.value(address, step, 32).bounds(signed=False)[1] >= REACH for address in addresses):
                raise UnswappableError(f"its buffers for {at.family} lie beyond the reach of that instruction")


def _span(instruction: Instruction, position: int, flow: RegisterFlow) -> range:
    """The bytes that the matrix of one descriptor can cover.

    A descriptor of 64 bits holds, in units of 16 bytes, an address at bit 0, a leading offset at bit 16 and a stride
    at bit 32. The layouts are those of "Canonical Layouts" in the PTX ISA.
    """
    low, high = flow.value(instruction.operands[position], instruction, 64).bounds(signed=False)
    if low >> 16 != high >> 16 or (high & 0xFFFF) * UNIT >= REACH or low & _ABSOLUTE_LEADING:
        return range(ENDLESS)
    first, last = (low & 0xFFFF) * UNIT, (high & 0xFFFF) * UNIT
    shape = _shape(instruction, position, flow)
    return range(first, last + _extent(low, *shape) if shape and not low & _WIDE_ATOMS else ENDLESS)


def _shape(instruction: Instruction, position: int, flow: RegisterFlow) -> tuple[int, bool] | None:
    """The rows of a dense matrix and whether it is transposed. None leaves only the start of a matrix known."""
    operands = instruction.operands
    if found := _DENSE_WGMMA.match(instruction.opcode):
        # Only elements of 16 bits can be transposed. The last two operands say so, for a and then for b.
        transposed = found[2] == "16" and integer(operands[position - 3]) != 0
        return 64 if position == 1 else int(found[1]), transposed
    found = _DENSE_TCGEN05.fullmatch(instruction.opcode)
    settings = flow.value(operands[3], instruction, 32).exact if found else None
    if found and settings is not None:
        rows = (settings >> 24 & 0x1F) * 16 if position == 1 else (settings >> 17 & 0x3F) * 8
        transposed = bool(settings >> (15 if position == 1 else 16) & 1)
        if found[1] == "f16" or not transposed:
            return rows, transposed
    return None


def _extent(descriptor: int, rows: int, transposed: bool) -> int:
    """The distance from the address of a matrix to its end, apart from the swizzle within 128 bytes."""
    leading = (descriptor >> 16 & 0x3FFF) * UNIT
    stride = (descriptor >> 32 & 0x3FFF) * UNIT
    line = _SWIZZLE_BYTES[descriptor >> 62]
    if line == UNIT:  # no swizzle: cores of 128 bytes, two along K
        return (rows // 8 - 1) * stride + leading + 128
    if transposed:  # 16 lines along K in two groups, each with as many rows as fit
        return (2 * rows - 1) // line * leading + stride + 7 * line + min(line, 2 * rows)
    return (rows // 8 - 1) * stride + 7 * line + 32  # a line for each row, of which K takes 32 bytes


def round_up(number: int, unit: int) -> int:
    """The least multiple of `unit` that is not below `number`."""
    return -(-number // unit) * unit
