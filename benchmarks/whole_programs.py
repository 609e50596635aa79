"""Times the check of training loops on two cores, each beside one bare forward and backward pass of its model.

It needs fla, from `benchmarks/install-libraries`, and those of `benchmarks/libraries/requirements.txt`.
The fine-tune also needs trl, peft, datasets, pandas and tensorboard.
Further arguments are commands to time too, each in quotes.
"""

import json
import os
import shlex
import sys
import tempfile

from speed import HERE, check, row, timed


def cold_and_warm(name: str, words: list, bare: list[float] | None = None, device: str = "rtx4090") -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (timed(check(["--", *words], devices=device), cache) for _ in range(2))
    (run,) = json.loads(cold.output)["runs"]
    found = f"starts: {cold.starts}; {len(run['launches'])} launches, {len(run['gaps'])} gaps, {run['verdict']}"
    ratios = f"; {cold.wall / bare[0]:.1f} and {warm.wall / bare[1]:.1f} times the bare pass" if bare else ""
    row(name[:33], cold, f"warm {warm.wall:.1f} s; {found}{ratios}")
    return [cold.wall, warm.wall]


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["USE_HUB_KERNELS"] = "NO"
    for command in sys.argv[1:]:
        cold_and_warm(command, shlex.split(command))
    cold_and_warm("guarded loop", [HERE / "programs/guarded_loop.py"])
    cold_and_warm("TRL fine-tune", [HERE / "programs/fine_tune.py"], device="t4")
    for model in ("smollm2", "qwen3-next"):
        bare = cold_and_warm(f"{model}, bare", [HERE / "programs/trainer.py", model, "bare"])
        cold_and_warm(f"{model}, Trainer", [HERE / "programs/trainer.py", model], bare)


if __name__ == "__main__":
    main()
