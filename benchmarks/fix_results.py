"""On an NVIDIA card: compares each edit for launches/ with the healed original, at two lengths it was not made from.

fix_results.py [--reports FOLDER] [--jobs N] [--timeout SECONDS] [WORD ...]

It first does all that fix_rate.py does, so one run gives the count of edits too. A program that has an edit then runs
twice under as_device.py: as it was written, and with the fixes file that the check wrote. An edit agrees only if its
kernel was launched with it, and every output and gradient is finite and close. Otherwise the exit code is 1.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fix_rate
import torch

STRETCHES = ("0.41", "4.3")  # from 15 tokens, which is less than a tile, to 3,300
# A dot of float32 rounds its inputs to TF32.
EPSILONS = {"bf16": 2**-7, "fp16": 2**-10, "fp32": 2**-10}
WORST_ELEMENT = 8  # times the epsilon
AS_WANTED = "agrees with the healed original"
FAILURES = ("DIFFERS", "NOT APPLIED", "NOT RUN", "NOT CHECKED")


def errors_of(tensor, reference):
    """Returns the relative error of the whole, and that of the worst element."""
    if tensor.shape != reference.shape:
        return torch.inf, torch.inf
    tensor, reference = (torch.atleast_1d(one.double()) for one in (tensor, reference))
    difference, squares = (tensor - reference).abs(), reference.square()
    if not difference.any():
        return 0.0, 0.0
    # An element near zero is a sum that has cancelled, and has the error of those around it.
    typical = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt()
    return float(difference.norm() / reference.norm()), float((difference / (reference.abs() + typical)).max())


def compare(folder, stretch, epsilon):
    """Returns whether the two sides agree, and the figures."""
    edited, original = (torch.load(folder / f"{side}-{stretch}.pt") for side in ("edited", "original"))
    if len(edited) != len(original) or not any(tensor.any() for tensor in original):
        return False, "a tensor is missing, or all are zero"
    for side, tensors in (("original", original), ("edited program", edited)):
        if spoilt := [number for number, tensor in enumerate(tensors) if not tensor.isfinite().all()]:
            return False, f"the {side} has NaN or infinity in the tensors {spoilt}"
    whole, worst = map(max, zip(*map(errors_of, edited, original), strict=True))
    figures = f"{len(original)} tensors, error {whole / epsilon:.2g} ε, worst element {worst / epsilon:.2g} ε"
    return whole <= epsilon and worst <= WORST_ELEMENT * epsilon, figures


def is_applied(launch, failing, made):
    """Tells whether a binary with the edit's values was launched, and no launch of that kernel missed its edit.

    Where the host chooses other stages or warps at a length, they stay beside the edit's tiles.
    """
    fix = fix_rate.edit_of(launch)
    changed = fix["changed_from"].keys() - {"num_stages", "num_warps"} or fix["changed_from"]
    own = [one for one in made if one["kernel"] == launch["kernel"]]
    edited = [one["setting"] for one in own if one["is_edited"]]
    has_values = any(all(one.get(name) == fix["setting"][name] for name in changed) for one in edited)
    left_as_written = sum(one["kernel"] == launch["kernel"] and not fix_rate.edit_of(one) for one in failing)
    return has_values and len(own) - len(edited) <= left_as_written


def result_of(folder, side, stretch):
    path = folder / f"{side}-{stretch}.json"
    return json.loads(path.read_text()) if path.exists() else {"error": "it crashed, or ran out of time"}


def is_healed(launch, result):
    return any(one["is_healed"] for one in result["launches"] if one["kernel"] == launch["kernel"])


def judge(launches, failing, folder, stretch, epsilon):
    """Yields an outcome and its details for each launch with an edit, at one length."""
    sides = {side: result_of(folder, side, stretch) for side in ("original", "edited")}
    if errors := [f"{side}: {result['error']}" for side, result in sides.items() if "error" in result]:
        yield from [("NOT RUN", "; ".join(errors))] * len(launches)
        return
    agrees, figures = compare(folder, stretch, epsilon)
    for launch in launches:
        if not is_applied(launch, failing, sides["edited"]["launches"]):
            yield "NOT APPLIED", f"see {folder / 'edited.err'}"
            continue
        reference = "healed" if is_healed(launch, sides["original"]) else "unchanged"
        remark = ", healed itself" if is_healed(launch, sides["edited"]) else ""
        yield f"{'agrees with' if agrees else 'DIFFERS from'} the {reference} original{remark}", figures


def run_and_compare(entry, folder, failing, seconds):
    launches = [launch for launch in failing if fix_rate.edit_of(launch)]
    if not launches:
        return []

    def run(side, *flags):
        words = [Path(__file__).with_name("as_device.py"), entry["device"], folder / side, ",".join(STRETCHES), *flags]
        fix_rate.run_python([*words, fix_rate.FOLDER / entry["script"], *entry["args"]], folder / side, max(seconds, 0))

    with ThreadPoolExecutor() as pool:
        for side in (pool.submit(run, "original"), pool.submit(run, "edited", "--fixes", folder / "fixes.toml")):
            side.result()
    # Some kernels work in a narrower type than the program's.
    dtypes = [entry["args"][-1], *(dtype for launch in launches for dtype in launch["dtypes"])]
    epsilon = max(EPSILONS.get(dtype, 0) for dtype in dtypes)
    by_length = [list(judge(launches, failing, folder, stretch, epsilon)) for stretch in STRETCHES]
    if all(outcome.startswith("agrees") for results in by_length for outcome, _ in results):
        for tensors in folder.glob("*.pt"):  # they are large, and only a difference needs a look
            tensors.unlink()
    return [row_of(launch, results) for launch, *results in zip(launches, *by_length, strict=True)]


def row_of(launch, results):
    """An edit is counted once, by the worse of its outcomes."""
    details = "".join(f"\n    ×{stretch} {': '.join(one)}" for stretch, one in zip(STRETCHES, results, strict=True))
    outcome = min((outcome for outcome, _ in results), key=lambda one: (one.startswith("agrees"), one == AS_WANTED))
    return launch["kernel"], f"on the GPU, {outcome}", fix_rate.change_of(fix_rate.edit_of(launch)) + details


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = fix_rate.main(__doc__, run_and_compare)
    sys.exit(any(failure in outcome for failure in FAILURES for outcome in outcomes))
