"""`explain` as a whole process: on one traceback, on a 1 GB log, and on one line of 100 MB."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ERROR = b"OutOfResources: out of resource: shared memory, Required: 254208, Hardware limit: 101376.\n"
TRAINING = b"".join(
    b"[rank%d]: INFO 01-28 03:21:01 trainer.py:387] step %d loss=%.4f memory allocated 12.3 GiB\n"
    % (step % 8, step, 9 / step)
    for step in range(1, 11_000)
)
INPUTS = {"1 GB log": (TRAINING, 1000), "100 MB line": (b"Required: 12345 " * 62_500, 100)}


def measure(block: bytes, repeats: int) -> tuple[float, float, float]:
    with tempfile.NamedTemporaryFile() as log:
        log.writelines([*[block] * repeats, ERROR])
        log.flush()
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "shmemdoctor", "explain", log.name], stdout=subprocess.PIPE)
        assert b"254208" in process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
        return time.perf_counter() - started, log.tell() / 1e6, usage.ru_maxrss / 1e3


if __name__ == "__main__":
    print(f"one error    {statistics.median(measure(b'', 0)[0] for _ in range(9)):6.2f} s")
    for name, source in INPUTS.items():
        seconds, megabytes, memory = measure(*source)
        print(f"{name:13}{seconds:6.2f} s {megabytes / seconds:5.0f} MB/s {memory:4.0f} MB of memory")
