"""Heals TileLang's programs as on an RTX 4090, and compares them on an H100. Usage: tilelang_swap.py PATH...

Each script runs with the code of an RTX 4090, assembled for this card. A kernel that needs more than 99 KiB is launched
as it was written and as `run` heals it, on copies of the same arguments, and every bit is compared. To try swap on more
kinds of code, a smaller kernel is given half of what it needs. A script ends after three kernels or SECONDS_EACH. A
folder stands for the scripts named example_*.py below it, such as those in TileLang's source distribution.
"""

import collections
import fcntl
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIMIT, LEAST, KERNELS_EACH = 101376, 8192, 3
SECONDS, MARK = int(os.environ.get("SECONDS_EACH", 90)), "outcome: "


def pass_for_rtx4090(tilelang, torch):
    compile_cuda = tilelang.contrib.nvcc.compile_cuda

    def for_this_card(code, kind, _arch, **given):
        return compile_cuda(code, kind, ["-gencode", "arch=compute_89,code=sm_90"], **given)

    from shmemdoctor.languages.tilelang import swapping

    assembled = swapping._assembled
    swapping._assembled = lambda ptx, options: assembled(ptx, [one.replace("sm_89", "sm_90") for one in options])
    tilelang.contrib.nvcc.compile_cuda = for_this_card
    tilelang.contrib.nvcc.get_target_compute_version = lambda *_: "8.9"
    import triton

    triton.runtime.driver.active.get_current_target()  # references in Triton stay this card's own
    torch.cuda.get_device_capability = lambda *_: (8, 9)


def copies_of(torch, arguments):
    return [one.detach().clone() if isinstance(one, torch.Tensor) else one for one in arguments]


def results_of(torch, launch, arguments):
    """Every tensor that a launch takes or gives."""
    copies = copies_of(torch, arguments)
    torch.use_deterministic_algorithms(True)  # which fills new outputs, since a kernel may leave a part unwritten
    given = launch(*copies)
    torch.use_deterministic_algorithms(False)
    tensors = [*copies, *(given if isinstance(given, list | tuple) else [given])]
    return [one.contiguous().flatten() for one in tensors if isinstance(one, torch.Tensor)]


def difference(torch, wanted, actual):
    for one, other in zip(wanted, actual, strict=True):
        if not torch.equal(one.view(torch.uint8), other.view(torch.uint8)):
            errors = (one.float() - other.float()).nan_to_num(0).abs()
            largest = one.float().nan_to_num(0, 0, 0).abs().max()
            return f"{errors.count_nonzero()} of {one.numel()} differ by {errors.max() / largest:.1g} of the largest"
    return "same bits"


def milliseconds(torch, launch, arguments):
    times = []
    for _ in range(5):
        before, after = torch.cuda.Event(True), torch.cuda.Event(True)
        torch.cuda._sleep(2_000_000)  # the host is ahead of the card when the launch begins
        before.record()
        launch(*arguments)
        after.record()
        after.synchronize()
        times.append(before.elapsed_time(after))
    return min(times)


def compare(torch, kernel, need, arguments):
    from shmemdoctor.healing.room import Room, UnhealableError
    from shmemdoctor.languages.tilelang import building

    written, card = building.Written.of(kernel), torch.cuda.get_device_properties(0)
    limit = LIMIT if need > LIMIT else need // 2
    room = Room.of(89, limit, card.multi_processor_count, card.shared_memory_per_block_optin)
    try:
        heal, healed = building.build(written.compilation, room, None, building.measure_now, written.compile)
    except UnhealableError as error:
        return {"need": need, "outcome": "no heal", "reason": str(error)}
    found = {"need": need, "heal": ", ".join(heal.changes), "how": "swap" if heal.swapped else "stages"}
    actual = results_of(torch, healed.adapter.func, arguments)
    if heal.swapped:  # against the same stages in real shared memory
        _, unswapped = building.rebuild(written.compilation, heal, room, written.compile, swaps=False)
        wanted, again = (results_of(torch, unswapped.adapter.func, arguments) for _ in range(2))
        is_steady = difference(torch, wanted, again) == "same bits"
        found["by swap"] = difference(torch, wanted, actual) if is_steady else "varies as written"
    if need > card.shared_memory_per_block_optin:
        return {**found, "outcome": "is too large for this card as written"}
    wanted, again = (results_of(torch, kernel.adapter.func, arguments) for _ in range(2))
    is_steady = difference(torch, wanted, again) == "same bits"
    with Path(tempfile.gettempdir(), "shmemdoctor-timing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        native, slower = (
            milliseconds(torch, one.adapter.func, copies_of(torch, arguments)) for one in (kernel, healed)
        )
    outcome = difference(torch, wanted, actual) if is_steady else "varies as written"
    return {**found, "outcome": outcome, "ratio": round(slower / native, 2)}


def run_one(script, *words):
    import tilelang
    import torch

    pass_for_rtx4090(tilelang, torch)
    create = tilelang.JITKernel._compile_and_create_adapter
    compared, comparing = [], threading.local()

    def watched(kernel, *given):
        adapter = create(kernel, *given)
        functions = kernel.artifact.device_mod.functions.values()
        need, launch = max(int(one.attrs.get("dyn_shared_memory_buf", 0)) for one in functions), adapter.func

        def first_launch(*arguments):
            kernel.torch_function = adapter.func = launch
            comparing.now = True
            compared.append(compare(torch, kernel, need, arguments))
            comparing.now = False
            print(f"\n{MARK}{json.dumps(compared[-1])}", flush=True)
            if len(compared) == KERNELS_EACH:
                os._exit(0)
            return launch(*arguments)

        if need >= LEAST and not vars(comparing).get("now"):
            adapter.func = first_launch
        return adapter

    tilelang.JITKernel._compile_and_create_adapter = watched
    sys.argv[:], sys.path[0] = [script, *words], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


def outcomes_of(script):
    command = ["timeout", "-sKILL", str(SECONDS), sys.executable, __file__, "--one", str(script.resolve())]
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"TILELANG_DISABLE_CACHE": "1"}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    found = [json.loads(line.removeprefix(MARK)) for line in done.stdout.splitlines() if line.startswith(MARK)]
    ending = done.stderr.strip().rpartition("\n")[2][:150] if done.returncode > 0 else ""
    print(script.name, found, f"exit code {done.returncode}", ending, flush=True)
    return found


def main(*paths):
    scripts = [one for path in map(Path, paths) for one in (sorted(path.rglob("example_*.py")) or [path])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [one for outcomes in pool.map(outcomes_of, scripts) for one in outcomes]
    for title, is_oversized in (("over 99 KiB", True), ("given half", False)):
        group = [one for one in found if (one["need"] > LIMIT) == is_oversized]
        print(title, dict(collections.Counter((one.get("by swap"), one["outcome"]) for one in group)))
        for how in ("stages", "swap"):
            if ratios := [one["ratio"] for one in group if one.get("how") == how and "ratio" in one]:
                print(f"  {how}: {statistics.geometric_mean(ratios):.2f} times as long, and {max(ratios)} at worst")


if __name__ == "__main__":
    run_one(*sys.argv[2:]) if sys.argv[1] == "--one" else main(*sys.argv[1:])
