"""Works out where, from one Triton to the next, a launch starts or stops fitting."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from shmemdoctor.model import Launch, Run, VersionChange

_TORCH = {"2.1": "2.1", "2.2": "2.2", "2.3": "2.3", "3.0": "2.4", "3.1": "2.5", "3.2": "2.6", "3.3": "2.7"}
_TORCH |= {"3.4": "2.8", "3.5": "2.9", "3.6": "2.10/2.11", "3.7": "2.12/2.13", "3.8": "2.14", "3.9": "2.15/2.16"}


def torch_pinning(triton: str | None) -> str | None:
    return _TORCH.get(".".join(str(triton).split(".")[:2]))


def numbered(run: Run) -> dict[str, Launch]:
    """Returns a run's launches by the kernel's name. A second launch of one kernel is `kernel #2`."""
    seen: Counter[str] = Counter()
    launches = {}
    for launch in run.launches:
        seen[launch.kernel] += 1
        launches[launch.kernel if seen[launch.kernel] == 1 else f"{launch.kernel} #{seen[launch.kernel]}"] = launch
    return launches


def version_changes(runs: Sequence[Run]) -> Iterator[VersionChange]:
    """`runs` are in the order of their Triton."""
    histories: dict[tuple[str, str, str], list[tuple[Run, Launch]]] = {}
    for run in runs:
        for name, launch in numbered(run).items():
            if launch.verdict != "incomplete":
                histories.setdefault((run.subject, run.device.name, name), []).append((run, launch))
    for (subject, device, kernel), history in histories.items():
        for (old_run, old), (new_run, new) in itertools.pairwise(history):
            if (old.verdict == "fits") != (new.verdict == "fits"):
                working = new_run if new.verdict == "fits" else old_run
                yield VersionChange(
                    subject=subject,
                    device=device,
                    kernel=kernel,
                    change="starts_fitting" if new.verdict == "fits" else "stops_fitting",
                    before=str(old_run.triton),
                    after=str(new_run.triton),
                    fix=str(working.triton),
                    torch=torch_pinning(working.triton),
                    fixes_run=working.verdict == "fits",
                )
