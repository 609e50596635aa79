"""Run one thread of a PTX kernel on concrete integers. It shares no code with the package that it checks.

An instruction that it does not know, such as a load, gives arbitrary bits, which depend only on the thread, the
register, and how often that was written.
"""

import collections
import operator
import re
import zlib

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
BINARY = {"add": operator.add, "sub": operator.sub, "and": operator.and_, "or": operator.or_, "xor": operator.xor}
BINARY |= {"min": min, "max": max, "rem": lambda a, b: a % b if b else 0}
GENERIC_SHARED = 1 << 48  # where shared memory lies among the generic addresses
SWAP_SPACE = 1 << 40

Step = collections.namedtuple("Step", "guard opcode operands names")


def read_program(ptx):
    """The kernel's instructions in order, and the position of each label. Inner scopes get names of their own."""
    text = re.sub(r"//.*|\.loc\s.*", "", ptx)
    text = text[text.index("{", text.index(".entry")) :]
    steps, labels, scopes = [], {}, []
    for number, token in enumerate(re.findall(r"[{}]|[\w$]+:(?!:)|[@.a-z][^;]*;", text)):
        if token == "{":
            scopes.append({})
        elif token == "}":
            scopes.pop()
            if not scopes:
                break
        elif token.endswith(":"):
            if token[:-1] in labels:  # inline assembly uses one label again and again
                scopes[-1][token[:-1]] = f"{token[:-1]}_{number}"
            labels[scopes[-1].get(token[:-1], token[:-1])] = len(steps)
        elif token.startswith(".reg") and len(scopes) > 1:
            scopes[-1] |= {name: f"{name}_{number}" for name in re.findall(r"[\s,]([%a-z]\w*)", token)}
        elif not token.startswith("."):
            for scope in reversed(scopes[1:]):
                token = re.sub(r"(?<![\w.])[%$\w]+", lambda found, scope=scope: scope.get(found[0], found[0]), token)
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)(.*);", token, re.DOTALL).groups()
            operands = re.findall(r"\[.*?\]|\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
            written = re.findall(r"[%a-z]\w*", operands[0]) if operands and operands[0][0] != "[" else []
            steps.append(Step(guard, opcode.split("."), operands, written))
    return steps, labels


class Thread:
    """The registers of one thread, of a block whose shared memory begins at `base`."""

    def __init__(self, number, threads, base=0):
        self.number = number
        self.writes = collections.Counter()
        self.registers = {"%tid.x": number, "%tid.y": 0, "%tid.z": 0, "%laneid": number % 32, "%ntid.x": threads}
        self.registers |= {"%ntid.y": 1, "%ntid.z": 1, "global_smem": base, "__swap_space": SWAP_SPACE}

    def run(self, program, most_steps=20000):
        """Yield the position and the step of each instruction that its guard lets through, just before it runs."""
        steps, labels = program
        position = 0
        for _ in range(most_steps):
            if position == len(steps):
                return
            step = steps[position]
            position += 1
            if step.guard and not self.holds(step.guard):
                continue
            yield position - 1, step
            if step.opcode[0] in ("ret", "exit", "trap"):
                return
            if step.opcode[0] == "bra":
                position = labels[step.operands[0]]
            elif step.names and step.opcode[0] not in ("bar", "barrier", "brx"):
                result = self.compute(step) if len(step.names) == 1 else None
                for name in step.names:
                    self.writes[name] += 1
                    self.registers[name] = self.arbitrary(name) if result is None else result

    def arbitrary(self, name):
        bits = zlib.crc32(f"{self.number} {name} {self.writes[name]}".encode())
        return [bits * 0x9E3779B97F4A7C15, bits % 8 - 4, (1 << 31) - bits % 3, bits >> 16][bits % 7 % 4]

    def holds(self, predicate):
        return self.read(predicate.lstrip("!"), 1) != predicate.startswith("!")

    def read(self, operand, width, signed=False):
        if operand in self.registers:
            number = self.registers[operand]
        elif re.fullmatch(r"-?(0x[\dA-Fa-f]+|\d+)", operand):
            number = int(operand, 0)
        else:
            number = self.arbitrary(operand)
        return wrap(number, width, signed)

    def address(self, operand, width=32):
        register, _, offset = operand.strip("[]").partition("+")
        return wrap(self.read(register, width) + int(offset or "0", 0), width, signed=True)

    def compute(self, step):
        """The result of an integer instruction, or None."""
        name, *modifiers = step.opcode
        operands = step.operands[1:]
        kind = re.fullmatch(r"([bsu])(\d+)|pred", modifiers[-1]) if modifiers else None
        if not kind or "sat" in modifiers:
            return None
        width, signed = int(kind[2] or 1), kind[1] == "s"
        if name == "ld" and modifiers[0] == "param" and operands[0].endswith("param_3]"):
            return 160  # the kernels' `n`, which gives a pipeline time to wrap around
        if name == "atom" and "cas" in modifiers:
            return 0
        if name == "ld" and step.operands[0].startswith("%index"):
            return 0  # the block has the first slot
        if name == "mov" and operands[0].startswith("{"):
            parts = operands[0][1:-1].split(",")
            size = width // len(parts)
            return sum(self.read(part, size) << size * at for at, part in enumerate(parts))
        a, b, c = [*(self.read(operand, width, signed) for operand in operands), 0, 0, 0][:3]
        if name in BINARY:
            return BINARY[name](a, b)
        match name:
            case "mov":
                return a
            case "shfl" if "idx" in modifiers:
                return a  # as if it had asked for its own lane
            case "cvta":
                return a + GENERIC_SHARED * ("shared" in modifiers)
            case "cvt" if re.fullmatch(r"[su]\d+", modifiers[0]):
                return wrap(a, int(modifiers[0][1:]), modifiers[0][0] == "s")
            case "neg":
                return -a
            case "not":
                return ~a
            case "shl":
                return a << min(self.read(operands[1], 32), width)
            case "shr":
                return a >> min(self.read(operands[1], 32), width)
            case "bfe":
                position, length = self.read(operands[1], 8), self.read(operands[2], 8)
                return wrap(a >> position, length, signed) if length else 0
            case "mul" | "mad":
                product = a * b >> width * ("hi" in modifiers)
                return product + (self.read(operands[2], 64) if name == "mad" else 0)
            case "selp":
                return a if c & 1 else b
            case "setp" if modifiers[0] in COMPARISONS and len(operands) == 2:
                return int(COMPARISONS[modifiers[0]](a, b))
        return None


def wrap(number, width, signed=False):
    number %= 1 << width
    return number - (1 << width) if signed and number >> width - 1 else number
