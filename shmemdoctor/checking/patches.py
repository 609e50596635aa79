"""Writes a patch, once the patched program has been checked on every device."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shmemdoctor.analysis.merging import needs_change
from shmemdoctor.checking.packages import Toolchain
from shmemdoctor.checking.progress import Progress
from shmemdoctor.checking.reruns import run_again
from shmemdoctor.model import Launch, Patch, Run
from shmemdoctor.options import Options
from shmemdoctor.patching.drafts import STYLES, Draft, Style, drafts_for, edited_files, root_of
from shmemdoctor.patching.guards import Answer
from shmemdoctor.protocol import Rerun, Task
from shmemdoctor.store.files import write_bytes


def write_patch(
    path: Path,
    tasks: Sequence[Task],
    runs: Sequence[Run],
    options: Options,
    toolchains: Sequence[Toolchain],
    progress: Progress,
) -> Patch:
    """`runs` are those of `tasks`, with each Triton in turn."""
    working = Path.cwd().resolve()
    styles: dict[str, Style] = {}
    objections: dict[str, str] = {}
    while True:
        drafts, left = drafts_for(runs, working, styles)
        roots = Counter(root_of(file.path, working) for draft in drafts for file in draft.edits)
        root = working if working in roots else max(roots, key=roots.__getitem__, default=working)
        elsewhere = f"it lies outside {root}, and a patch is applied in one folder: apply this one, and write another"
        outside = (one for one in drafts if any(root_of(file.path, working) != root for file in one.edits))
        objections |= {one.kernel: elsewhere for one in outside}
        left += [draft.refused(objections[draft.kernel]) for draft in drafts if draft.kernel in objections]
        drafts = [draft for draft in drafts if draft.kernel not in objections]
        if not drafts:
            return Patch(str(path), "", (), tuple(left))
        patched = _runs_with(drafts, tasks, options, toolchains, progress)
        reasons = _objections(drafts, list(zip(runs, patched, strict=True)))
        if not any(reasons):
            break
        for draft, reason in zip(drafts, reasons, strict=True):
            if reason and (style := _next_style(draft, runs, working)):
                styles[draft.kernel] = style
            elif reason:
                objections[draft.kernel] = reason
    edited = edited_files(drafts).items()
    write_bytes(path, b"".join(file.diff(data, file.path.relative_to(root).as_posix()) for file, data in edited))
    place = (str(path), "") if root == working else (str(path.resolve()), str(root))
    changes = tuple(change for draft in drafts for change in draft.changes)
    return Patch(*place, tuple(one.kernel for one in drafts), tuple(left), changes)


def _next_style(draft: Draft, runs: Sequence[Run], working: Path) -> Style | None:
    """Returns the first that gives the kernel another edit."""
    for style in STYLES[STYLES.index(draft.style) + 1 :]:
        others = (one for one in drafts_for(runs, working, {draft.kernel: style})[0] if one.kernel == draft.kernel)
        if any([*other.edits.values()] != [*draft.edits.values()] for other in others):
            return style
    return None


def _runs_with(
    drafts: Sequence[Draft],
    tasks: Sequence[Task],
    options: Options,
    toolchains: Sequence[Toolchain],
    progress: Progress,
) -> list[Run]:
    with tempfile.TemporaryDirectory(prefix="shmemdoctor-") as overlay:
        for file, data in edited_files(drafts).items():
            copy = Path(f"{overlay}{file.path}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        reruns = dict.fromkeys(range(len(tasks)), Rerun(overlay=overlay))
        options = replace(options, finds_fastest=False, finds_heal=False, write_patch=None)
        runs: list[Run] = []
        for toolchain in toolchains:
            runs += run_again("the patched code", tasks, reruns, options.with_paths(toolchain.paths), progress).values()
        return runs


def _objections(drafts: Sequence[Draft], pairs: Sequence[tuple[Run, Run]]) -> list[str]:
    """Returns for each draft what the patched program has shown against it, or an empty text."""
    for before, after in pairs:
        known = Counter(gap.code for gap in before.gaps)
        new = Counter(gap.code for gap in after.gaps) - known
        if new:
            message = next(gap.message for gap in after.gaps if gap.code in new)
            return [f"the patched program could not be checked on {before.device.name}: {message}"] * len(drafts)
    return [next(filter(None, (_objection(draft, *pair) for pair in pairs)), "") for draft in drafts]


def _objection(draft: Draft, before: Run, after: Run) -> str:
    old = [one for one in before.launches if one.kernel == draft.kernel]
    new = [one for one in after.launches if one.kernel == draft.kernel]
    hopeless = sum(one.verdict != "fits" and not (one.survey and needs_change(one)) for one in old)
    if sum(one.verdict != "fits" for one in new) > hopeless or (old and not new):
        return f"with the edit it was not seen to fit {before.device.name}"
    chosen = (one for branch in draft.branches for one in branch.answers if any(one.launch is other for other in old))
    if not all(any(_is_as_fixed(answer, other) for other in new) for answer in chosen):
        return f"with the edit it does not get the setting and the grid that were found for {before.device.name}"
    is_untouched = not any(one.device == before.device for one in draft.failing)
    if is_untouched and draft.branches and not _settings(old) <= _settings(new):
        return f"the edit would change its setting on {before.device.name}, where it fits"
    return ""


def _settings(launches: Sequence[Launch]) -> set[str]:
    return {repr(config.setting) for launch in launches for config in launch.configs}


def _is_as_fixed(answer: Answer, patched: Launch) -> bool:
    wiring, changes = answer.fix.wiring, answer.changes("call") | answer.changes("heuristic")
    assert wiring is not None
    if not changes.items() <= {**patched.constants, **patched.configs[0].setting}.items():
        return False
    if answer.fix.is_led:
        return patched.grid == wiring.grid
    if answer.launch.autotuned or not any(turn.axes for turn in wiring.turns):
        return True
    # The search has cut up every old tile, and the host leaves out those parts of the last that lie beyond the end.
    sizes = zip(answer.launch.grid, patched.grid, wiring.grid, strict=True)
    return all(old <= new <= most for old, new, most in sizes)
