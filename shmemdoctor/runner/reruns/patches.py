"""Writes a patch, once the patched program has been checked on every device."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor.analysis.answers import needs_change
from shmemdoctor.files.writing import write_bytes
from shmemdoctor.model import Launch, Patch, Run
from shmemdoctor.patching.calls import passed_by
from shmemdoctor.patching.drafts import Draft, drafts_for, edited_files
from shmemdoctor.patching.roots import root_of
from shmemdoctor.protocol import Task
from shmemdoctor.runner.progress import Progress, Quiet
from shmemdoctor.runner.session import Effort, run_tasks
from shmemdoctor.runner.toolchains import Toolchain


def write_patch(
    path: Path,
    tasks: Sequence[Task],
    runs: Sequence[Run],
    effort: Effort,
    toolchains: Sequence[Toolchain],
    progress: Progress,
) -> Patch:
    """`runs` are those of `tasks`, with each Triton in turn."""
    working = Path.cwd().resolve()
    drafts, left = drafts_for(runs, working)
    roots = Counter(root_of(file.path, working) for draft in drafts for file in draft.edits)
    root = working if working in roots else max(roots, key=roots.__getitem__, default=working)
    elsewhere = f"it lies outside {root}, and a patch is applied in one folder: apply this one, and write another"
    objections = [elsewhere * any(root_of(file.path, working) != root for file in one.edits) for one in drafts]
    while True:
        left += [draft.refused(reason) for draft, reason in zip(drafts, objections, strict=True) if reason]
        if not (drafts := [draft for draft, reason in zip(drafts, objections, strict=True) if not reason]):
            return Patch(str(path), "", (), tuple(left))
        patched = _runs_with(drafts, tasks, effort, toolchains, Quiet(progress, "the patched code"))
        objections = _objections(drafts, list(zip(runs, patched, strict=True)))
        if not any(objections):
            break
    edited = edited_files(drafts).items()
    write_bytes(path, b"".join(file.diff(data, file.path.relative_to(root).as_posix()) for file, data in edited))
    place = (str(path), "") if root == working else (str(path.resolve()), str(root))
    return Patch(*place, tuple(one.kernel for one in drafts), tuple(left))


def _runs_with(
    drafts: Sequence[Draft], tasks: Sequence[Task], effort: Effort, toolchains: Sequence[Toolchain], progress: Progress
) -> list[Run]:
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-") as overlay:
        for file, data in edited_files(drafts).items():
            (copy := Path(f"{overlay}{file.path}")).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        again = [replace(task, overlay=overlay, host=None, finds_fastest=False, finds_heal=False) for task in tasks]
        efforts = (replace(effort, paths=(*toolchain.paths, *effort.paths)) for toolchain in toolchains)
        return [run for own in efforts for run in run_tasks(again, own, progress)]


def _objections(drafts: Sequence[Draft], pairs: Sequence[tuple[Run, Run]]) -> list[str]:
    """Returns for each draft what the patched program has shown against it, or an empty text."""
    for before, after in pairs:
        known = Counter(gap.code for gap in before.gaps)
        if code := next(iter(Counter(gap.code for gap in after.gaps) - known), None):
            message = next(gap.message for gap in after.gaps if gap.code == code)
            return [f"the patched program could not be checked on {before.device.name}: {message}"] * len(drafts)
    return [next(filter(None, (_objection(draft, *pair) for pair in pairs)), "") for draft in drafts]


def _objection(draft: Draft, before: Run, after: Run) -> str:
    old, new = ([one for one in run.launches if one.kernel == draft.kernel] for run in (before, after))
    hopeless = sum(one.verdict != "fits" and not (one.fix and needs_change(one)) for one in old)
    if sum(one.verdict != "fits" for one in new) > hopeless or (old and not new):
        return f"with the edit it was not seen to fit {before.device.name}"
    chosen = [one.launch for one in draft.chosen if one.device == before.device and any(one.launch is o for o in old)]
    if not all(any(_is_as_fixed(launch, other) for other in new) for launch in chosen):
        return f"with the edit it does not get the setting and the grid that were found for {before.device.name}"
    is_untouched = not any(one.device == before.device for one in draft.failing)
    if is_untouched and draft.sites and not _settings(old) <= _settings(new):
        return f"the edit would change its setting on {before.device.name}, where it fits"
    return ""


def _settings(launches: Sequence[Launch]) -> set[str]:
    return {repr(config.setting) for launch in launches for config in launch.configs}


def _is_as_fixed(launch: Launch, patched: Launch) -> bool:
    assert launch.fix is not None and launch.fix.wiring is not None
    wiring, has = launch.fix.wiring, {**patched.constants, **patched.configs[0].setting}
    is_regridded = any(turn.axes for turn in wiring.turns) and not launch.autotuned
    return passed_by(launch.fix).items() <= has.items() and (patched.grid == wiring.grid or not is_regridded)
