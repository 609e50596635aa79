"""On a real GPU: compares edited launches, executed as an RTX 4090, with the unchanged ones.

fix_results.py [WORD ...]

The programs overflow on an RTX 4090, and run unchanged on an H100. Words select those that hold any of them.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

FOLDER = Path(__file__).with_name("launches")
CHECK = [sys.executable, "-m", "shmemdoctor", "check", "--no-config", "-d", "rtx4090"]
PROGRAMS = [
    "fla_kernels.py attention 192 bf16",
    "fla_kernels.py attention 128 fp32",
    "fla_kernels.py attention 256 bf16",
    "liger_kernels.py neighborhood_attention 128 fp32",
    "mamba_kernels.py mamba2 256 fp32",
]


def compare(words):
    script, *arguments = words.split()
    program = [FOLDER / script, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        fixes, fixed, native = (Path(folder, name) for name in ("fixes.toml", "fixed.pt", "native.pt"))
        with subprocess.Popen([sys.executable, *program, "--save", native]):
            found = subprocess.run(
                [*CHECK, "--retile", "--write-fixes", fixes, *program], capture_output=True, text=True
            )
            command = [*CHECK, "--execute", "--allow-write", folder, "--fixes", fixes, *program, "--save", fixed]
            done = subprocess.run(command, capture_output=True, text=True) if fixes.exists() else found
        lines = [line for line in done.stderr.splitlines() if line.startswith("shmemdoctor:")]
        if fixed.exists() and native.exists():
            pairs = [(a.double(), b.double()) for a, b in zip(torch.load(fixed), torch.load(native), strict=True)]
            errors = torch.stack([(a - b).norm() / b.norm() for a, b in pairs])
            lines.append(f"{len(pairs)} tensors, largest relative error {errors.max():.2g}")
        else:
            lines.append(f"not compared: {done.stdout[-1500:]}{done.stderr[-1500:]}")
    print(f"{words}: exit {done.returncode}", *lines, sep="\n  ", flush=True)


if __name__ == "__main__":
    chosen = [program for program in PROGRAMS if any(word in program for word in sys.argv[1:] or [""])]
    with ThreadPoolExecutor(len(PROGRAMS)) as pool:
        list(pool.map(compare, chosen))
