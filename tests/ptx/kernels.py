"""Triton kernels that use shared memory in every way that the compiler knows, and seeded choices of their settings."""

import random
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# Every kernel reads the first ELEMENTS of x and y, and each block writes its own PART of out.
ELEMENTS = 1 << 17
PART = 1 << 14


@triton.jit
def tile(rows: tl.constexpr, columns: tl.constexpr, stride):
    return tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]


@triton.jit
def write(out, values):
    tl.store(out + tl.program_id(0) * 16384 + tile(values.shape[0], values.shape[1], values.shape[1]), values)


@triton.jit
def start():
    return tl.program_id(0) % 61 * 512


@triton.jit
def matmul(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    total = tl.zeros((M, N), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for k in range(0, n, K):
        a = tl.load(x + start() + k + tile(M, K, 512), mask=k + tl.arange(0, K)[None, :] < n, other=0.0)
        if FLAG:
            b = tl.trans(tl.load(y + k + tile(N, K, 512)))
        else:
            b = tl.load(y + k * N + tile(K, N, N), mask=k + tl.arange(0, K)[:, None] < n, other=0.0)
        total += tl.dot(a, b, input_precision="ieee" if M == 16 else None)  # Triton 3.2 fails with tf32 on sm_75
    write(out, total.to(out.dtype.element_ty))


@triton.jit
def attention(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    queries = tl.load(x + start() + tile(M, K, K))
    total = tl.zeros((M, K), tl.float32)
    for at in range(0, n, N):
        keys = tl.load(y + at * K + tile(N, K, K))
        scores = tl.dot(queries, tl.trans(keys))
        weights = tl.exp2(scores - tl.max(scores, 1)[:, None]).to(keys.dtype)
        total += tl.dot(weights, tl.load(x + at * K + tile(N, K, K)))
    write(out, total.to(out.dtype.element_ty))


@triton.jit
def transpose(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    if FLAG and tl.program_id(0) % 3 == 1:
        return
    values = tl.load(x + start() + tile(M, N, N), mask=tl.arange(0, N)[None, :] < n, other=0.0)
    write(out, tl.trans(values))


@triton.jit
def reduction(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    values = tl.load(x + start() + tile(M, N, N)).to(tl.float32)
    sums = tl.sum(values, 0)[None, :] + tl.argmax(values, 1)[:, None]
    write(out, tl.trans(sums + tl.cumsum(values, 0 if FLAG else 1)).to(out.dtype.element_ty))


@triton.jit
def gather(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    values = tl.load(x + start() + tile(M, N, N))
    rows = (tl.load(y + tile(M, N, N)).to(tl.float32) * 977).to(tl.int32) & (M - 1)
    write(out, tl.gather(values, rows, 0))


@triton.jit
def histogram(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    values = (tl.load(x + start() + tl.arange(0, 512)).to(tl.float32) * 977).to(tl.int32) & (K * 16 - 1)
    write(out, tl.histogram(values, K * 16)[None, :].to(out.dtype.element_ty))


@triton.jit(noinline=True)
def offset_of(block):
    return block % 7 * 64


@triton.jit
def calls(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    tl.device_assert(n > 0, "n is positive")
    values = tl.load(x + offset_of(tl.program_id(0)) + tile(M, N, N))
    corner = tl.extra.cuda.libdevice.tan(tl.load(y).to(tl.float64)).to(tl.float32)
    write(out, (tl.trans(values).to(tl.float32) + corner).to(out.dtype.element_ty))


@triton.jit
def descriptors(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    left = tl.make_tensor_descriptor(x + start(), [M, 512], [512, 1], [M, K])
    right = tl.make_tensor_descriptor(y, [N, 512], [512, 1], [N, K])
    total = tl.zeros((M, N), tl.float32)
    for k in tl.range(0, n, K, warp_specialize=FLAG):
        total += tl.dot(left.load([0, k]), right.load([0, k]).T)
    write(out, total.to(out.dtype.element_ty))


@triton.jit
def product_and_transpose(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    """The buffers of the product are small beside that of the transposition."""
    right = tl.trans(tl.load(y + tile(N, K, K))) if FLAG else tl.load(y + tile(K, N, N))
    product = tl.dot(tl.load(x + start() + tile(M, K, K)), right)
    values = tl.load(x + start() + tile(128, 128, 128)).to(tl.float32)
    write(out, (tl.trans(tl.cumsum(values, 0)) + tl.sum(product)).to(out.dtype.element_ty))


@triton.jit
def descriptors_and_transpose(x, y, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLAG: tl.constexpr):
    """The buffers of the copies are alive during the transposition, and so lie above its buffer."""
    left = tl.make_tensor_descriptor(x + start(), [64, 512], [512, 1], [64, K])
    right = tl.make_tensor_descriptor(y, [32, 512], [512, 1], [32, K])
    product = tl.zeros((64, 32), tl.float32)
    for k in range(0, n, K):
        product += tl.dot(left.load([0, k]), right.load([0, k]).T)
        values = tl.load(x + k + tile(128, 128, 128)).to(tl.float32)
        write(out, (tl.trans(tl.cumsum(values, 0)) + tl.sum(product)).to(out.dtype.element_ty))


@dataclass(frozen=True)
class Case:
    """One kernel with its settings."""

    kernel: str
    dtype: str = "fp16"
    tile: tuple[int, int, int] = (64, 64, 32)
    flag: bool = False
    warps: int = 4
    stages: int = 3

    def __str__(self):
        return "-".join(map(str, [self.kernel, self.dtype, *self.tile, int(self.flag), self.warps, self.stages]))

    @property
    def output(self):
        return "fp16" if self.kernel == "matmul" and self.dtype.startswith("fp8") else self.dtype

    def compile(self, arch):
        """Compile for sm_`arch`, which needs no GPU."""
        constants = dict(zip(("M", "N", "K", "FLAG"), (*self.tile, self.flag), strict=True))
        signature = {"x": f"*{self.dtype}", "y": f"*{self.dtype}", "out": f"*{self.output}", "n": "i32"}
        if triton.__version__.startswith("3.2"):
            aligned = triton.backends.compiler.AttrsDescriptor.from_hints(dict.fromkeys(range(4), 16))
        else:
            signature |= dict.fromkeys(constants, "constexpr")
            aligned = {(at,): [["tt.divisibility", 16]] for at in range(4)}
        source = ASTSource(globals()[self.kernel], signature, constants, aligned)
        options = {"num_warps": self.warps, "num_stages": self.stages, "debug": self.kernel == "calls"}
        return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def random_case(seed, arch):
    """A case that suits sm_`arch`."""
    choose = random.Random(f"{seed} {arch}").choice
    kernels = ["matmul", "attention", "transpose", "reduction", "matmul", "gather", "histogram", "calls"]
    kernel = kernels[seed % len(kernels)]
    dtypes = ["fp16", "fp32"] + ["bf16"] * (arch >= 80)
    if kernel == "matmul":
        dtypes += ["i8"] * (arch >= 80) + ["fp8e4nv"] * (arch >= 89)
    elif kernel != "attention":
        dtypes += ["i8", "fp64"]
    sides = [32, 64] if arch < 80 or kernel != "matmul" else [32, 64, 128]
    tile = choose(sides), choose(sides), choose([32, 64])
    return Case(kernel, choose(dtypes), tile, choose([False, True]), choose([2, 4, 4, 8]), choose([1, 2, 3, 4]))
