"""The start-up hook calls this, in a process below `shmemdoctor run` that has just imported Triton."""

import json
import sys
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmemdoctor import languages

if TYPE_CHECKING:
    from shmemdoctor.languages.interface import Failure
    from shmemdoctor.model import Choice


def attach(text: str) -> None:
    settings = json.loads(text)
    if settings["device"]:
        from shmemdoctor.runtime.impersonation import execute_as

        execute_as(settings["device"], settings["host"])
    if settings["fixes"]:
        from shmemdoctor.runtime.applying import apply_fixes

        apply_fixes(settings["fixes"])
    if settings["heals"]:
        heal_from_now_on(settings["write_fixes"], settings["prefer"], settings["id"])


def heal_from_now_on(write_fixes: str | None, prefer: "Choice | None", run_id: str | None = None) -> None:
    """Nothing more is loaded until a launch fails. Processes with one `run_id` tell of each heal once between them."""
    healers: list[Any] = []

    def rescue(describe: Callable[[], "Failure"]) -> tuple[Any] | None:
        try:
            from shmemdoctor.runtime.healing import Healer

            healers[:] = healers or [Healer(write_fixes, run_id or uuid.uuid4().hex, prefer)]
            failure = describe()
        except Exception as error:
            advice = f"; install shmemdoctor for {sys.executable}" if isinstance(error, ImportError) else ""
            print(
                f"shmemdoctor: this launch cannot be healed ({type(error).__name__}: {error}){advice}", file=sys.stderr
            )
            return None
        result: tuple[Any] | None = healers[0].rescue(failure)
        return result

    languages.watch_failures(rescue)
