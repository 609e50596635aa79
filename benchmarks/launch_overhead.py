"""What edits and healing add to a launch, in microseconds. With no GPU: Triton's launch path runs up to the driver."""

import contextlib
import functools
import io
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import torch
import triton
import triton.language as tl

import shmemdoctor


def kernel():
    @triton.jit
    def product(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
        rows, cols = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            inner = start + tl.arange(0, BK)
            total += tl.dot(tl.load(a + rows * K + inner[None, :]), tl.load(b + inner[:, None] * N + cols))
        tl.store(c + rows * N + cols, total)

    return product


def launches(device):
    """With kernels of their own, so that one set can be left without the fixes."""
    a = torch.randn(128, 128, dtype=torch.half, device=device)
    arguments = a, a, torch.empty(128, 128, device=device), 128, 128, 128
    configs = [triton.Config({"BM": 64, "BN": 64, "BK": 128}, num_stages=depth) for depth in (5, 6)]
    plain, tuned = kernel(), triton.autotune(configs, key=["M"])(kernel())
    return [plain, tuned], {
        "the fixed launch": lambda: plain[(2,)](*arguments, BM=64, BN=64, BK=128, num_stages=5),
        "the fixed launch, autotuned": lambda: tuned[(2,)](*arguments),
        "same kernel, other constexprs": lambda: plain[(2,)](*arguments, BM=32, BN=32, BK=32),
        "same kernel and constexprs, other sizes": lambda: plain[(2,)](
            *arguments[:3], 127, 128, 128, BM=64, BN=64, BK=128, num_stages=5
        ),
    }


class Unlaunched:
    function = packed_metadata = None

    def launch_metadata(self, *_):
        pass

    run = launch_metadata


def watched_launches():
    """Returns a launcher that does nothing, alone and behind the healer's test, each with a matmul's arguments."""
    from shmemdoctor.healing.grids import Folds

    bare = Unlaunched().run
    return [functools.partial(launch, *range(18)) for launch in (bare, Folds("cuda", print).around(bare))]


def main():
    from shmemdoctor.devices import find_device
    from shmemdoctor.languages.triton import compiler_shims, driver
    from shmemdoctor.system.monkeypatches import Monkeypatches

    with tempfile.TemporaryDirectory() as folder, Monkeypatches() as patches:
        fixes = Path(folder, "fixes.toml")
        report = shmemdoctor.check(__file__, ["workload"], devices="rtx4090")
        assert shmemdoctor.write_fixes(report, fixes, retile=True) == 2
        driver.install_driver(patches, find_device("rtx4090"))
        patches.enter_context(compiler_shims.intercept(lambda _: Unlaunched()))
        with contextlib.redirect_stderr(io.StringIO()):
            shmemdoctor.apply_fixes(fixes)
            (kernels, without), (_, applied) = launches("cpu"), launches("cpu")
            for layer in (*kernels, kernels[1].fn):
                vars(layer).pop("run", None)
            for launch in (*without.values(), *applied.values()):
                launch()
    print(f"{'':42}{'without':>9}{'with':>9}{'added':>9}")
    with Monkeypatches() as patches:
        driver.install_driver(patches, find_device("rtx4090"))
        for name in applied:
            pairs = [[timeit.timeit(side[name], number=2000) * 500 for side in (without, applied)] for _ in range(31)]
            before, after = (statistics.median(side) for side in zip(*pairs, strict=True))
            print(f"{name:42}{before:9.1f}{after:9.1f}{after - before:9.1f}")
    before, after = (min(timeit.repeat(launch, number=100_000, repeat=9)) * 10 for launch in watched_launches())
    print(f"{'the look at any grid, under run':42}{before:9.1f}{after:9.1f}{after - before:9.1f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["workload"]:
        for launch in list(launches("cuda")[1].values())[:2]:
            launch()
    else:
        main()
