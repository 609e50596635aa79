"""Runs a whole block of a PTX kernel on the CPU, and returns what it stores. It shares no code with the package.

Integers and memory are real. Any other instruction gives a digest of its opcode and inputs, so two kernels store the
same only if each value has come the same way. A warp runs alone from one barrier to the next, which brings out races.
"""

import re
import zlib

from ptx.evaluator import SWAP_SPACE, Thread, read_program, wrap

SHARED = 1024
TABLE = 1 << 41
TOGETHER = ("bar", "ldmatrix", "stmatrix", "movmatrix", "shfl")


def digest(*parts):
    return zlib.crc32(repr(parts).encode())


def words_of(operand):
    return operand.strip("{}").split(",")


class Lane(Thread):
    def __init__(self, number, threads):
        super().__init__(number, threads, SHARED)
        self.registers |= {"__swap_table": TABLE, "%ctaid.x": 0, "%smid": 0}
        self.results = {}

    def arbitrary(self, name):
        return self.results[name] if name in self.results else digest(name)

    def compute(self, step):
        return None if step.opcode[0] in ("ld", *TOGETHER) else super().compute(step)


class Block:
    def __init__(self, ptx, shared, n=64):
        self.program, self.n, self.stored = read_program(ptx), n, {}
        self.threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
        space = re.search(r"%swap_slot, %index, (\d+)", ptx)
        self.ranges = range(SHARED, SHARED + shared), range(SWAP_SPACE, SWAP_SPACE + int(space[1] if space else 0))
        table = re.search(r"__swap_table\[\d+\] = \{(.*)\}", ptx)
        self.table = list(map(int, table[1].split(","))) if table else []
        self.memory = {}

    def run(self, order=list):
        warps = order([self.warp(first) for first in range(0, self.threads, 32)])
        while warps:
            warps = [warp for warp in warps if next(warp, None)]
        return self.stored

    def warp(self, first):
        """Yields at each barrier of the block."""
        lanes = [Lane(number, self.threads) for number in range(first, first + 32)]
        for steps in zip(*map(self.alone, lanes), strict=True):
            (step,) = {id(step): step for step in steps}.values()
            if step.opcode == ["bar", "sync"]:
                yield True
            elif step.opcode[0] != "bar":
                self.together(step, lanes)

    def alone(self, lane):
        """Yields each instruction that the warp makes together."""
        for _, step in lane.run(self.program, most_steps=10**7):
            if step.opcode[0] in TOGETHER:
                yield step
            elif step.opcode[0] in ("ld", "st"):
                self.access(step, lane)
            else:
                inputs = [lane.read(word, 32) for operand in step.operands[1:] for word in words_of(operand)]
                lane.results = {name: digest(step.opcode, inputs, at) for at, name in enumerate(step.names)}

    def access(self, step, lane):
        loads, size = step.opcode[0] == "ld", int(step.opcode[-1][1:]) // 8
        operand, words = step.operands[1 if loads else 0], words_of(step.operands[0 if loads else 1])
        if "param" in step.opcode:
            lane.results = {words[0]: self.n if re.search(r"(param_3|\[n)\]", operand) else digest(operand)}
            return
        start = lane.address(operand, 32 if "shared" in step.opcode[1] else 64)
        for at, word in enumerate(words):
            address = start + at * size
            is_memory = "shared" in step.opcode[1] or "%swap_global" in operand
            if loads and "%swap_column" in operand:
                lane.results[word] = self.table[(address - TABLE) // 4]
            elif loads:
                lane.results[word] = self.load(address, size) if is_memory else wrap(digest(address), 8 * size)
            elif is_memory:
                self.store(address, size, lane.read(word, 8 * size))
            else:
                self.stored[address] = lane.read(word, 8 * size)

    def bytes_at(self, address, size):
        assert address % size == 0
        assert any(address in one and address + size - 1 in one for one in self.ranges)
        return range(address, address + size)

    def load(self, address, size):
        return int.from_bytes(bytes(self.memory.get(at, 0) for at in self.bytes_at(address, size)), "little")

    def store(self, address, size, number):
        self.memory.update(zip(self.bytes_at(address, size), number.to_bytes(size, "little"), strict=True))

    def together(self, step, lanes):
        name, operands = step.opcode[0], step.operands
        if name == "shfl":
            values = [lane.read(operands[1], 32) for lane in lanes]
            for own, lane in enumerate(lanes):
                other = lane.read(operands[2], 5)
                source = {"idx": other, "bfly": own ^ other, "up": own - other if own >= other else own}
                lane.results = dict.fromkeys(step.names, values[source[step.opcode[2]]])
            return
        if name == "movmatrix":
            for lane, word in zip(lanes, transposed([lane.read(operands[1], 32) for lane in lanes]), strict=True):
                lane.results = {operands[0]: word}
            return
        loads, turn = name == "ldmatrix", transposed if "trans" in step.opcode else list
        rows = [lane.address(operands[1 if loads else 0]) for lane in lanes]
        for matrix, word in enumerate(words_of(operands[0 if loads else 1])):
            addresses = [rows[8 * matrix + own // 4] + own % 4 * 4 for own in range(32)]
            if loads:
                for lane, value in zip(lanes, turn([self.load(address, 4) for address in addresses]), strict=True):
                    lane.results[word] = value
            else:
                for address, value in zip(addresses, turn([lane.read(word, 32) for lane in lanes]), strict=True):
                    self.store(address, 4, value)


def transposed(words):
    halves = [word >> shift & 0xFFFF for word in words for shift in (0, 16)]
    turned = [halves[8 * column + row] for row in range(8) for column in range(8)]
    return [low | high << 16 for low, high in zip(turned[::2], turned[1::2], strict=True)]
