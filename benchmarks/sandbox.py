"""Measures what the sandbox costs: each program is checked with and without it, in turns.

python benchmarks/sandbox.py [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import shmemdoctor

TIMED = """
import os, time
{before}
started = time.perf_counter()
{work}
print("took", time.perf_counter() - started, flush=True)
os._exit(0)
"""
WRITE = "open('log', 'w').close()"  # a layer with a change costs more
LOOKS = "for _ in range(10_000): os.stat('log')"
PRODUCT = [str(Path(__file__).parent / "timed" / "matmul.py"), "float16", "BM=64", "BN=64", "BK=32"]


class Clock(shmemdoctor.Progress):
    text = ""

    def printed(self, run: str, text: str) -> None:
        self.text += text


def inside(work: str, before: str = "") -> Callable[[bool], float]:
    def seconds(sandbox: bool) -> float:
        command, clock = [sys.executable, "-c", TIMED.format(before=before, work=work)], Clock()
        shmemdoctor.check(command, devices="a100", sandbox=sandbox, progress=clock)
        return float(clock.text.rpartition("took")[2])

    return seconds


def whole(program: str, arguments: list[str], *, is_cached: bool) -> Callable[[bool], float]:
    def seconds(sandbox: bool) -> float:
        os.environ["SHMEMDOCTOR_CACHE_DIR"] = os.path.abspath("cache" if is_cached else tempfile.mkdtemp(dir="."))
        started = time.perf_counter()
        report = shmemdoctor.check(
            program if program.endswith(".py") else [program], arguments, devices="a100", sandbox=sandbox
        )
        assert report.is_complete, report.runs[0].gaps
        return time.perf_counter() - started

    return seconds


def compare(name: str, seconds: Callable[[bool], float], rounds: int) -> None:
    seconds(True)
    pairs = []
    for number in range(rounds):
        times = {sandbox: seconds(sandbox) for sandbox in ((True, False) if number % 2 else (False, True))}
        pairs.append((times[False], times[True]))
    without = statistics.median(bare for bare, _ in pairs)
    added = statistics.median(kept - bare for bare, kept in pairs)
    print(f"{name:<32} {without:6.2f} s without, {added:+.3f} s ({added / without:+.1%}) with the sandbox", flush=True)


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 15
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        compare("import torch", inside("import torch"), rounds)
        compare("import torch after a write", inside("import torch", WRITE), rounds)
        compare("check a script, cached", whole(PRODUCT[0], PRODUCT[1:], is_cached=True), rounds)
        compare("check a script, not cached", whole(PRODUCT[0], PRODUCT[1:], is_cached=False), rounds)
        compare("check a command, cached", whole(sys.executable, PRODUCT, is_cached=True), rounds)
        compare("10,000 looks at a file", inside(LOOKS, WRITE), min(rounds, 3))


if __name__ == "__main__":
    main()
