"""Generated kernels, configs and targets: the early stop equals the full compile, and the map explains all of it."""

import random

import pytest
from support import Batch

pytestmark = pytest.mark.xdist_group("properties")
TARGETS = ["t4", "a100", "rtx4090", "h100", "b200", "rtx5090", "mi300x", "mi355x", "rx7900xtx"]
STEPS = [
    "acc += tl.dot(left, right)",
    "acc = tl.dot(left, right, acc * tl.max(acc, 1)[:, None])",
    "acc += tl.dot(left, tl.trans(tl.load(b + tl.trans(inner[:, None] + cols * K))))",
    "acc += tl.sum(left.to(tl.float32), 1)[:, None] + tl.sum(right.to(tl.float32), 0)[None, :]",
]
ENDINGS = [
    "pass",
    "acc = tl.cumsum(acc, 0)",
    "acc += tl.argmax(acc, 1)[:, None]",
    "acc += tl.sum(acc)",
    "tl.store(c + tl.trans(rows + cols * K), tl.trans(acc))",
    "acc += tl.atomic_add(c, 1.0)",
    "acc = tl.dot(acc.to(a.dtype.element_ty), tl.load(b + tl.trans(cols) * K + cols))",
]
KERNEL = """
    @triton.jit
    def generated(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        rows, cols = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
        acc = tl.zeros((BM, BN), tl.float32)
        for start in tl.range(0, K, BK, num_stages={depth}):
            inner = start + tl.arange(0, BK)
            left, right = tl.load(a + rows * K + inner[None, :]), tl.load(b + inner[:, None] * K + cols)
            {step}
        {ending}
        tl.store(c + rows * K + cols, acc)
    a, b = torch.empty(2, 256, 256, dtype=torch.{dtype}, device="cuda")
    kernel = generated[(1,)](a, b, torch.empty(256, 256, device="cuda"), {k}, {m}, {n}, {inner}, num_warps={warps})
    print(kernel.metadata.shared)
"""
SEEDS = [f"seed{seed}" for seed in range(36)]


def generate(seed):
    pick = random.Random(seed).choice
    return KERNEL.format(
        step=pick(STEPS), ending=pick(ENDINGS), depth=pick([1, 2, 3]), dtype=pick(["float16", "bfloat16", "float32"]),
        k=pick([256, 256, 255]), m=pick([16, 32, 64]), n=pick([32, 64]), inner=pick([16, 32]), warps=pick([2, 4, 8]),
    )  # fmt: skip


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    devices = {seed: TARGETS[index % len(TARGETS)] for index, seed in enumerate(SEEDS)}
    return Batch(
        tmp_path_factory.mktemp("properties"), {seed: generate(seed) for seed in SEEDS}, devices=devices, verbose=True
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_early_stop_and_the_map_equal_the_full_compile(batch, seed):
    (launch,) = batch[seed].launches
    (config,) = launch.configs
    assert (launch.verdict, config.measured) == ("fits", "binary")
    assert int(batch.output[seed].split()[-1]) == config.shared
    assert max((buffer.offset + buffer.size for buffer in launch.buffers), default=0) == config.shared
    assert [buffer for buffer in launch.buffers if buffer.kind == "unattributed"] == []
