"""PTX that Triton would not write: seeded integer programs, and every form of copy and matrix access."""

import random
from unittest import mock

from shmemdoctor.ptx import rewrite
from shmemdoctor.ptx.syntax import UntraceableError

THREADS = 64
REGISTERS = {16: "%rs", 32: "%r", 64: "%rd"}


def module(body, before="", target="sm_90a", version="8.0", header=f".reqntid {THREADS}"):
    """A kernel with the parameters of those in `kernels`."""
    return f"""
.version {version}
.target {target}
.address_size 64
.extern .shared .align 16 .b8 global_smem[];
{before}
.visible .entry kernel(.param .u64 x, .param .u64 y, .param .u64 out, .param .u32 n)
{header}
{{
.reg .pred %p<40>;
.reg .b16 %rs<400>;
.reg .b32 %r<400>;
.reg .b64 %rd<400>;
{body}
ret;
}}
"""


def only_a_window():
    """In this block, swap takes the way of a kernel whose buffers cannot be traced."""
    return mock.patch.object(rewrite, "_move_buffers", side_effect=UntraceableError)


class RandomProgram:
    """Arithmetic of every width, with guards, loops, scopes and repeated definitions, that ends in accesses."""

    SHARED = 16384

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.defined = {16: ["%rs0"], 32: ["%r0", "%r1", "%r2"], 64: ["%rd0"]}
        self.lines = ["mov.u32 %r0, %tid.x; ld.param.u32 %r1, [n]; and.b32 %r2, %r1, 7;", "setp.lt.u32 %p0, %r0, 9;"]
        self.lines += ["cvt.u16.u32 %rs0, %r0;", "cvt.s64.s32 %rd0, %r2;", "mov.u32 %r399, global_smem;"]
        for loop in range(3):
            self.statements(12)
            self.lines += ["mov.u32 %r398, 0;", f"loop{loop}:"]
            self.statements(10)
            turns = self.random.choice([2, 5, 40])
            self.lines += [f"add.s32 %r398, %r398, 1; setp.lt.s32 %p39, %r398, {turns};", f"@%p39 bra loop{loop};"]
        self.ptx = module("\n".join(self.lines))

    def number(self, width):
        edge = 1 << self.random.choice([width - 1, width, self.random.randrange(width), self.random.randrange(12)])
        number = self.random.choice([edge, edge - 1, -edge, self.random.randrange(-3, 9), self.random.randrange(edge)])
        return str((number + (1 << width - 1)) % (1 << width) - (1 << width - 1))

    def register(self, width):
        return self.random.choice(self.defined[width][-6:] if self.random.random() < 0.7 else self.defined[width])

    def operand(self, width):
        return self.number(width) if self.random.random() < 0.5 else self.register(width)

    def define(self, opcode, width, *operands):
        guard = ""
        if self.random.random() < 0.2:
            target = self.register(width)
            guard = self.random.choice(["", "@%p0 ", "@!%p0 "])
        else:
            target = f"{REGISTERS[width]}{len(self.defined[width])}"
            self.defined[width].append(target)
        self.lines.append(f"{guard}{opcode} {target},\n  {', '.join(map(str, operands))}; // {{ a; comment")

    def statements(self, count):
        for _ in range(count):
            kinds = [self.arithmetic] * 6 + [self.selection, self.selection, self.scope, self.access, self.access]
            self.random.choice(kinds)(self.random.choice([16, 32, 32, 32, 64]), self.random.choice("su"))

    def arithmetic(self, width, sign):
        choose = self.random.choice
        a, b = self.register(width), self.operand(width)
        other, narrow, long = choose([16, 32, 64]), choose([16, 32]), choose([32, 64])
        count = choose([self.random.randrange(8), self.random.randrange(width + 3), self.register(32)])
        factors = self.register(narrow), self.operand(narrow)
        field = self.random.randrange(long), self.random.randrange(12)
        forms = [
            (f"mov.b{width}", width, b),
            (f"{choose(['add', 'sub', 'mul.lo', 'mul.hi', 'min'])}.{sign}{width}", width, a, b),
            (f"{choose(['and', 'and', 'or', 'xor'])}.b{width}", width, a, b),
            (f"and.b{width}", width, a, self.random.randrange(4096)),
            (f"{choose(['neg.s', 'not.b'])}{width}", width, a),
            (f"{choose(['shl.b', 'shr.u', 'shr.s'])}{width}", width, a, count),
            (f"bfe.{sign}{long}", long, self.register(long), *field),
            (f"mad.lo.{sign}{width}", width, a, b, self.operand(width)),
            (f"mul.wide.{sign}{narrow}", 2 * narrow, *factors),
            (f"mad.wide.{sign}{narrow}", 2 * narrow, *factors, self.operand(2 * narrow)),
            (f"cvt.{choose('su')}{other}.{sign}{choose([8, width])}", choose([other, 64]), a),
            (f"mov.b{2 * narrow}", 2 * narrow, f"{{{self.register(narrow)}, {self.register(narrow)}}}"),
        ]
        self.define(*choose(forms))

    def selection(self, width, sign):
        tested = self.register(width)
        comparison = self.random.choice(["lt", "le", "gt", "ge", "eq", "ne"])
        self.lines.append(f"setp.{comparison}.{sign}{width} %p1, {tested}, {self.operand(width)};")
        if self.random.random() < 0.3:  # the comparison is out of date by the time it is used
            self.lines.append(f"{self.random.choice(['', '@%p0'])} add.s{width} {tested}, {tested}, 100;")
        self.define(f"selp.b{width}", width, *self.random.sample([tested, self.operand(width)], 2), "%p1")

    def scope(self, width, sign):
        hidden = self.register(width)
        if self.random.random() < 0.3:
            self.lines.append(f"{{ .reg .b{width} {hidden}; mov.{sign}{width} {hidden}, 3; }}")

    def access(self, width, sign):
        self.lines.append(f"and.b32 %r397, {self.register(32)}, {self.random.choice([60, 1020, 3068, 8188])};")
        bias = self.random.choice([0, 0, 20000, -20000])
        self.lines += ["add.s32 %r397, %r397, %r399;", f"add.s32 %r397, %r397, {-bias};", "cvt.s64.s32 %rd397, %r397;"]
        address = f"[ {'%rd397' if width == 64 else '%r397'} + {self.random.randrange(0, 8192, 4) + bias} ]"
        guard = self.random.choice(["", "@%p0 ", "@!%p0 "])
        self.lines.append(f"{guard}st.shared::cta.{sign}32 {address}, %r0;")


FORMS_SHARED = 8192
COPIES = [
    "cp.async.ca.shared.global [%r10], [%rd4], 4;",
    "cp.async.ca.shared::cta.global [%r10+8], [%rd4+8], 8;",
    "cp.async.cg.shared.global.L2::128B [%r10], [%rd4], 16;",
    "cp.async.cg.shared.global [ %r10 + 0 ], [ %rd4 + 16 ], 0x10, %r11;",
    "cp.async.ca.shared.global [%r10], [%rd4], 8, 3;",
    "cp.async.cg.shared.global [%r10], [%rd4], 16, %r12;",
    "cp.async.cg.shared.global [%r10], [%rd4], 16, %p1;",
    "cp.async.cg.shared.global.L2::cache_hint [%r10], [%rd4], 16, %rd5;",
    "cp.async.cg.shared.global.L2::cache_hint [%r10], [%rd4], 16, %r11, %rd5;",
    "@%p1 cp.async.cg.shared.global [%r13], [%rd4], 16, %r12;",
    "@!%p1 cp.async.ca.shared.global [%r10], [%rd4], 4;",
]
PLAIN = [
    "ld.shared.u8 %r20, [%r10+3];",
    "ld.volatile.shared.s16 %r20, [%r10+6];",
    "@%p1 ld.shared.v4.b32 {%r20, %r21, %r22, %r23}, [%r13];",
    "cvt.u64.u32 %rd9, %r10; ld.shared.v2.b32 {%r20, %r21}, [%rd9+8];",
    "@%p1 st.shared.v2.b64 [%r13], {%rd6, %rd6};",
    "st.shared.b8 [%r10+1], %r0;",
    "atom.shared.exch.b32 %r20, [%r10], %r0;",
    "red.relaxed.cta.shared::cta.add.u32 [global_smem+5000], %r0;",
    "red.shared.max.u64 [%r10], %rd6;",
]


def matrix_forms(shapes):
    """Each shape with every number of matrices. Lanes that give no row have a wild address."""
    for family, shape, kind, words_each in shapes:
        for count in (1, 2, 4)[: 4 - words_each]:
            words = "{" + ", ".join(f"%r{20 + word}" for word in range(count * words_each)) + "}"
            operands = f"{words}, [%r14]" if family == "ldmatrix" else f"[%r14], {words}"
            address = f"setp.lt.u32 %p3, %r1, {8 * count * words_each}; selp.b32 %r14, %r10, 0x700000, %p3;"
            instruction = f"{family}.sync.aligned.{shape}.x{count}{kind} {operands};"
            yield f"{address} {instruction}"
            yield f"mov.b32 %r14, %r10; @%p2 {instruction}"


MATRICES = [
    *matrix_forms(
        (family, "m8n8", f"{transposed}.shared.b16", 1)
        for family in ("ldmatrix", "stmatrix")
        for transposed in ("", ".trans")
    )
]
BLACKWELL_MATRICES = [
    *matrix_forms(
        [
            ("ldmatrix", "m16n16", ".trans.shared.b8", 2),
            ("ldmatrix", "m8n16", ".shared.b8x16.b4x16_p64", 1),
            ("stmatrix", "m16n8", ".trans.shared.b8", 1),
        ]
    )
]


def exercise(forms, **options):
    """A kernel that fills shared memory, runs each form on rows all over it, and writes out a digest of all it sees."""
    steps = "".join(
        f"""
        add.s32 %r4, %r4, 37; and.b32 %r4, %r4, 511; mad.lo.s32 %r10, %r4, 16, %r2; selp.b32 %r13, %r10, -64, %p1;
        {form}
        {"cp.async.wait_all;" * ("cp.async" in form)}
        bar.sync 0;
        {" ".join(f"mad.lo.s32 %r9, %r9, 31, %r{word}; add.s32 %r{word}, %r9, {word};" for word in range(20, 24))}
        {" ".join(f"ld.shared.b32 %r8, [%r3+{at}]; mad.lo.s32 %r9, %r9, 31, %r8;" for at in range(0, 8192, 256))}
        bar.sync 0;"""
        for form in forms
    )
    body = f"""
        mov.u32 %r0, %tid.x; and.b32 %r1, %r0, 31; mov.u32 %r2, global_smem; mad.lo.s32 %r3, %r0, 4, %r2;
        mov.u32 %r5, %ctaid.x; mad.lo.s32 %r9, %r5, 1000003, %r0; mad.lo.s32 %r4, %r0, 7, %r5;
        ld.param.u64 %rd1, [x]; mad.wide.u32 %rd4, %r0, 32, %rd1; cvt.u64.u32 %rd6, %r9;
        {"createpolicy.fractional.L2::evict_first.b64 %rd5, 1.0;" * any("cache_hint" in form for form in forms)}
        rem.u32 %r11, %r0, 17; setp.lt.u32 %p1, %r11, 9; selp.b32 %r12, 16, 0, %p1; setp.lt.u32 %p2, %r0, 32;
        {" ".join(f"mad.lo.s32 %r9, %r9, 69069, 1; st.shared.b32 [%r3+{at}], %r9;" for at in range(0, 8192, 256))}
        {" ".join(f"add.s32 %r{word}, %r9, {word};" for word in range(20, 24))}
        bar.sync 0;
        {steps}
        ld.param.u64 %rd2, [out]; mad.lo.s32 %r5, %r5, {THREADS}, %r0; mad.wide.u32 %rd2, %r5, 4, %rd2;
        st.global.b32 [%rd2], %r9;
    """
    return module(body, **options)


class RandomExchange:
    """Threads pass data through buffers that overlap, outlive each other and are partly overwritten, with no race."""

    SHARED = 8192
    PARTS = range(0, SHARED, 1024)

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.labels, self.unused = [], 0, []
        self.fresh = (f"%r{number}" for number in range(20, 400))
        for part in self.PARTS:
            self.store(part, "")
        self.lines.append("bar.sync 0;")
        self.phases(2, depth=0)
        self.ptx = module(f"""
            mov.u32 %r0, %tid.x; mov.u32 %r2, global_smem; ld.param.u32 %r1, [n]; mov.u32 %r5, %ctaid.x;
            mad.lo.s32 %r9, %r5, 1000003, %r0; mov.b32 %r8, 0x3f800000; mov.b32 %r7, 0x3f000000;
            mad.lo.s32 %r10, %r0, 16, %r2; xor.b32 %r4, %r0, 37; mad.lo.s32 %r11, %r4, 16, %r2;
            and.b32 %r4, %r0, 32; shr.u32 %r3, %r0, 2; or.b32 %r4, %r4, %r3; mad.lo.s32 %r12, %r4, 16, %r2;
            xor.b32 %r4, %r0, 5; mad.lo.s32 %r13, %r4, 16, %r2;
            setp.lt.u32 %p1, %r0, 24; add.s32 %r4, %r0, %r1; and.b32 %r4, %r4, 4; setp.eq.u32 %p2, %r4, 0;
            setp.eq.u32 %p3, %r1, 1;
            {chr(10).join(self.lines)}
            ld.param.u64 %rd2, [out]; mad.lo.s32 %r5, %r5, {THREADS}, %r0; mad.wide.u32 %rd2, %r5, 8, %rd2;
            st.global.v2.b32 [%rd2], {{%r9, %r8}};
        """)

    def phases(self, count, depth):
        for _ in range(count):
            self.labels += 1
            label, kind = f"label{self.labels}", self.random.choice(["plain", "loop", "skipped"][: 3 - depth])
            if kind == "loop":
                counter = next(self.fresh)
                self.lines.append(f"mov.u32 {counter}, 0; {label}:")
                self.phases(2, depth + 1)
                self.lines.append(f"add.s32 {counter}, {counter}, 1; setp.lt.s32 %p9, {counter}, 2; @%p9 bra {label};")
            elif kind == "skipped":
                self.lines.append(f"@{self.random.choice(['', '!'])}%p3 bra {label};")
                self.phases(2, depth + 1)
                self.lines.append(f"{label}:")
            else:
                for _ in range(2):
                    self.phase()
                self.consume(len(self.unused))

    def phase(self):
        own, *parts = self.random.sample(self.PARTS, 5)
        steps = [
            (self.store, part, self.random.choice(["", "", "@%p1", "@!%p1", "@%p2", "branch"])) for part in parts[:2]
        ]
        steps += [(self.load, part) for part in parts[2:]] + [(self.consume, self.random.randrange(6))]
        steps += [(self.within_warp, own), (self.products,)][: self.random.choice([0, 0, 0, 0, 0, 1, 1, 2])]
        for step, *arguments in self.random.sample(steps, len(steps)):
            step(*arguments)
        self.lines.append("bar.sync 0;")

    def store(self, part, guard):
        words = [f"%r{16 + word}" for word in range(4)]
        self.lines += [f"mad.lo.s32 %r9, %r9, 69069, 1; mov.b32 {word}, %r9;" for word in words]
        address, vector = f"[{self.random.choice(['%r10', '%r11'])}+{part}]", "{" + ", ".join(words) + "}"
        self.labels += 1
        if guard == "branch":  # each side could write every row, but both write the same half, with the same words
            same = "{%r1, %r5, %r1, %r5}"
            self.lines += [f"@%p2 bra other{self.labels};", f"st.shared.v4.b32 [%r10+{part}], {same};"]
            self.lines += [f"bra both{self.labels};", f"other{self.labels}:"]
            self.lines += [f"st.shared.v4.b32 [%r11+{part}], {same};", f"both{self.labels}:"]
        elif guard or self.random.random() < 0.7:
            self.lines.append(f"{guard} st.shared.v4.b32 {address}, {vector};")
        else:
            self.lines.append(f"stmatrix.sync.aligned.m8n8.x4{self.turn()}.shared.b16 {address}, {vector};")

    def load(self, part, register=None):
        word, register = next(self.fresh), register or self.random.choice(["%r10", "%r11", "%r12"])
        forms = [f"ld.shared.b32 {word}, [{register}+{part + 4}];", f"ld.shared.u8 {word}, [{register}+{part + 13}];"]
        forms += [f"ldmatrix.sync.aligned.m8n8.x1{self.turn()}.shared.b16 {{{word}}}, [{register}+{part}];"]
        self.lines.append(self.random.choice(forms))
        self.unused.append(word)

    def within_warp(self, part):
        self.lines.append(f"st.shared.v4.b32 [%r10+{part}], {{%r9, %r0, %r9, %r9}}; bar.warp.sync -1;")
        self.load(part, "%r13")

    def consume(self, count):
        """A product makes the load an operand, which may move. The sum sees all its bits."""
        for word in self.unused[:count]:
            self.lines += [f"fma.rn.f32 %r8, {word}, 0f00000000, %r7;", f"mad.lo.s32 %r9, %r9, 31, {word};"]
        del self.unused[:count]

    def products(self):
        """Long enough to be reordered, on few registers that are written again and again."""
        registers = ["%r6", "%r7", "%r8", "%r14", "%r15"]
        self.lines += [f"and.b32 {one}, %r9, 0x3e7fffff; mad.lo.s32 %r9, %r9, 5, 1;" for one in registers]
        for _ in range(256):
            self.lines.append(f"fma.rn.f32 {', '.join(self.random.choices(registers, k=4))};")
        self.lines += [f"mad.lo.s32 %r9, %r9, 31, {one}; fma.rn.f32 {one}, %r6, %r7, %r8;" for one in registers]

    def turn(self):
        return self.random.choice(["", ".trans"])
