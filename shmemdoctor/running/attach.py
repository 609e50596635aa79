"""Switches healing and fixes on, in a process below `shmemdoctor run` that has just imported Triton, or by the API."""

import functools
import importlib
import json
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from shmemdoctor.healing import telling
from shmemdoctor.languages import all_abilities
from shmemdoctor.system.monkeypatches import Monkeypatches

if TYPE_CHECKING:
    from shmemdoctor.healing.healer import HealPolicy
    from shmemdoctor.model import Choice


def attach(text: str) -> None:
    """Does what the flags of `run` ask for. The start-up hook gives them as JSON."""
    settings = json.loads(text)
    if settings["device"]:
        from shmemdoctor.running.edits import execute_as

        execute_as(settings["device"], settings["host"])
    if settings["fixes"]:
        apply_fixes(Path(settings["fixes"]))
    if settings["heals"] or settings["always"] or settings["fixes"]:
        heal_from_now_on(settings["write_fixes"], settings["prefer"], settings["always"], covers_all=settings["heals"])


def apply_fixes(path: Path) -> None:
    from shmemdoctor.store.fixes import read_fixes

    fixes = read_fixes(path)
    if fixes.edits:
        from shmemdoctor.running.edits import apply_edits

        apply_edits(fixes.edits)
    if fixes.healed:
        _policy().named.update(fixes.healed)
        _policy().always.update(fixes.always_healed)


def heal_from_now_on(
    write_fixes: str | None, prefer: "Choice | None", always: Collection[str], *, covers_all: bool = True
) -> None:
    """What an earlier call has asked for still holds, so `heal()` under `run` keeps that command's flags."""
    policy = _policy()
    policy.covers_all |= covers_all
    policy.always.update(always)
    policy.prefer = prefer or policy.prefer
    policy.write_fixes = write_fixes or policy.write_fixes


def forget_failures() -> None:
    """In a notebook, the cell that has failed is run again in the same process."""
    importlib.import_module("shmemdoctor.healing.triton_hooks").forget_failed_tunings()


@functools.cache
def _policy() -> "HealPolicy":
    """Returns the one policy of this process. The first call installs the hooks, which are never undone."""
    from shmemdoctor.healing.healer import (
        Healer,
        HealPolicy,  # this imports Triton, which the rest of the API does without
    )

    patches, healer = Monkeypatches(), Healer(HealPolicy())
    version = importlib.import_module("triton").__version__
    if version.startswith("2."):
        telling.say(telling.Message.TRITON_TOO_OLD.text(version=version))
        return healer.policy

    def install(hook: str, _library: object) -> None:
        pkgutil.resolve_name(hook)(patches, healer)

    for abilities in all_abilities().values():
        for library, hook in abilities.healing_hooks.items():
            patches.when_imported(library, functools.partial(install, hook))
    return healer.policy
