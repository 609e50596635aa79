"""Switches healing and fixes on in this process: for the API, for `shmemdoctor run`, and for `SHMEMDOCTOR_HEAL`.

Healing needs only the standard library and the job's own compiler. Fixes files and `--device` need more.
"""

import functools
import importlib
import json
import os
import pkgutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from shmemdoctor.errors import needing_packages, require_linux
from shmemdoctor.healing import telling
from shmemdoctor.healing.telling import Message
from shmemdoctor.languages import Abilities, all_abilities
from shmemdoctor.model import Choice
from shmemdoctor.options import Names, choice_named, names_in, require_known_channels
from shmemdoctor.system.monkeypatches import Monkeypatches
from shmemdoctor.system.startup.sitecustomize import ALWAYS, ON

if TYPE_CHECKING:
    from shmemdoctor.healing.healer import Healer, HealPolicy

_HOOKS_OF_TRITON = "shmemdoctor.healing.triton_hooks"


def attach(text: str) -> None:
    """Does what the flags of `run` ask for. The start-up hook gives them as JSON."""
    settings = json.loads(text)
    if settings["device"]:
        from shmemdoctor.running.edits import execute_as

        execute_as(settings["device"], settings["host"])
    if settings["fixes"]:
        _apply_fixes(Path(settings["fixes"]))
    if settings["heals"] or settings["always"] or settings["fixes"]:
        _heal_from_now_on(settings["write_fixes"], settings["prefer"], settings["always"], covers_all=settings["heals"])


def switch_on(value: str) -> None:
    """Does what `SHMEMDOCTOR_HEAL` asks for, if its value is not one of those that mean no."""
    if value in ON:
        _heal_from_now_on(None, None, ())
    else:
        telling.warn(Message.UNKNOWN_SWITCH.text(value=repr(value)))


def apply_fixes(path: str | Path) -> None:
    """From now on, in this process, the kernels that the file names are healed, or use their edits."""
    require_known_channels()
    with needing_packages("a fixes file"):
        _apply_fixes(Path(path))


def heal(*, write_fixes: str | Path | None = None, prefer: Choice | None = None, always: Names = ()) -> None:
    """From now on, in this process, a kernel that overflows is rebuilt to fit.

    The kernels in `always` are healed even where the program catches their error.
    """
    require_known_channels()
    prefer = choice_named(prefer, "")
    if write_fixes:
        with needing_packages("a fixes file"):
            from shmemdoctor.store.fixes import start_fixes
        start_fixes(Path(write_fixes))
    _heal_from_now_on(os.path.abspath(write_fixes) if write_fixes else None, prefer, names_in(always))
    if _HOOKS_OF_TRITON in sys.modules:  # in a notebook, the cell that has failed is run again in the same process
        importlib.import_module(_HOOKS_OF_TRITON).forget_failed_tunings()


def _apply_fixes(path: Path) -> None:
    from shmemdoctor.store.fixes import read_fixes

    fixes = read_fixes(path)
    if fixes.edits:
        require_linux("a fixes file with edits")
        from shmemdoctor.running.edits import apply_edits

        apply_edits(fixes.edits)
    if fixes.healed:
        _policy().named.update(fixes.healed)
        _policy().always.update(fixes.always_healed)


def _heal_from_now_on(
    write_fixes: str | None, prefer: Choice | None, always: Collection[str], *, covers_all: bool = True
) -> None:
    """What an earlier call has asked for still holds, so `heal()` under `run` keeps that command's flags."""
    policy = _policy()
    policy.covers_all |= covers_all
    policy.always.update(always, names_in(os.environ.get(ALWAYS, "")) if covers_all else ())
    policy.prefer = prefer or policy.prefer
    policy.write_fixes = write_fixes or policy.write_fixes


@functools.cache
def _policy() -> "HealPolicy":
    """Returns the one policy of this process. The first call installs the hooks, which are never undone."""
    from shmemdoctor.healing.healer import Healer, HealPolicy

    patches, healer = Monkeypatches(), Healer(HealPolicy())
    for abilities in all_abilities().values():
        for library, hook in abilities.healing_hooks.items():
            patches.when_imported(library, functools.partial(_install, abilities, hook, patches, healer))
    return healer.policy


def _install(abilities: Abilities, hook: str, patches: Monkeypatches, healer: "Healer", _library: object) -> None:
    """This happens within an import of the job's, which must not fail for it."""
    if abilities.compiles_with_triton:
        version = str(getattr(sys.modules.get("triton"), "__version__", ""))
        if version.startswith("2."):
            telling.say_once(Message.TRITON_TOO_OLD.text(version=version))
        if not version or version.startswith("2."):  # torch can do without Triton, and other things have its name
            return
    try:
        pkgutil.resolve_name(hook)(patches, healer)
    except Exception as error:
        telling.warn(Message.NOT_HOOKED.text(language=abilities.title, error=telling.brief(error)))
